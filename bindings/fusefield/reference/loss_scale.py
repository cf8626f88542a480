"""How the power of two that keeps float16 gradients in range follows the steps."""

import math
from typing import NamedTuple

from torch import Tensor

from fusefield.reference.step_status import N_SKIPPED_IN_A_ROW, WAS_TAKEN
from fusefield.specs.param_layout import ParamLayout


class LossScaleRule(NamedTuple):
    steps_to_grow: int = 100
    least_share: float = 2.0**-20  # of the limit


def adapt_loss_scale(
    spec: LossScaleRule, layout: ParamLayout, loss: Tensor, status: Tensor, scale: Tensor
) -> None:
    """`scale` holds its value, the inverse, its limit, and the steps taken since it last grew.

    It halves when a finite loss gives a gradient that is not, from the second such step in a row:
    a single one is more likely a bad sample. It grows back, but never beyond the limit, so that no
    step is lost in trying.
    """
    value, _, limit, n_taken = scale.tolist()
    if status[WAS_TAKEN]:
        n_taken = (n_taken + 1) % spec.steps_to_grow
        if not n_taken and value < limit:
            value *= 2
    elif status[N_SKIPPED_IN_A_ROW] > 1 and math.isfinite(loss.item()):
        value = max(value / 2, limit * spec.least_share)
    scale.copy_(scale.new_tensor([value, 1 / value, limit, n_taken]))
