"""The three int64 of `StepStatus` in verdicts.cuh."""

import math

from torch import Tensor

from fusefield.specs.param_layout import ParamLayout

WAS_TAKEN, N_SKIPPED, N_SKIPPED_IN_A_ROW = range(3)


def note_step(status: Tensor, is_taken: bool) -> None:
    status[WAS_TAKEN] = is_taken
    if is_taken:
        status[N_SKIPPED_IN_A_ROW] = 0
    else:
        status[N_SKIPPED:] += 1


def judge_step(
    spec: None, layout: ParamLayout, gradient: Tensor, loss: Tensor, found: Tensor, status: Tensor
) -> None:
    """A step is taken if its loss and gradient are finite. `found` tells of other gradients."""
    # A sum is the quickest look, but can overflow where its terms do not.
    is_finite = math.isfinite(loss.item()) and (
        math.isfinite(gradient.sum().item()) or bool(gradient.isfinite().all())
    )
    note_step(status, is_finite and not found)
    found.zero_()


def choose_factor(
    spec: None, layout: ParamLayout, loss: Tensor, found: Tensor, wanted: Tensor, factor: Tensor
) -> None:
    factor.fill_(wanted if math.isfinite(loss.item()) and not found else math.nan)
    found.zero_()
