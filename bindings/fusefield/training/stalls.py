"""Why a Trainer skips step after step."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield.autodiff.evaluator import Evaluator
from fusefield.errors import StalledError
from fusefield.kernels import Batch
from fusefield.optimizers.guard import MAX_SKIPPED_IN_A_ROW
from fusefield.specs.loss import LossSpec

_LOSSES_OF_POSITIVE_OUTPUTS = ("CrossEntropy", "Variance")
_LARGEST_TARGET = 1e12  # a batch's sum of squares passes the limit of verdicts.cuh soon after


def stalled_error(
    evaluator: Evaluator,
    loss: LossSpec,
    params: Tensor,
    batch: Batch,
    has_ranks: bool,
) -> StalledError:
    """`batch` is that of the last skipped step."""
    with torch.no_grad():
        cause = _fault_in_batch(*batch[:3]) or _fault_in_model(evaluator, loss, params, batch.x)
    if not cause:
        cause = f"the loss or its gradient is beyond the network's range. {_remedy(evaluator)}"
        if has_ranks:
            cause = f"another rank's batch is at fault, which that rank reports, or {cause}"
    return stalled_because(cause)


def stalled_because(cause: str) -> StalledError:
    return StalledError(
        f"the last {MAX_SKIPPED_IN_A_ROW} steps were all skipped and changed nothing, as {cause}"
    )


def _fault_in_batch(x: Tensor, targets: Tensor, pdf: Tensor | None) -> str | None:
    for name, values in (("inputs", x), ("targets", targets)):
        if n_bad := int((~values.isfinite()).sum()):
            return (
                f"the {name} hold NaN or Inf, in {n_bad:,} of {values.numel():,} values."
                " Leave those samples out"
            )
    if pdf is not None and (n_bad := int((~pdf.reciprocal().isfinite()).sum())):
        return f"pdf is zero or NaN in {n_bad:,} values. Leave those samples out"
    if _largest(targets) > _LARGEST_TARGET:
        return f"the targets reach {_largest(targets):.3g}. Scale them to about [0, 1]"
    return None


def _fault_in_model(evaluator: Evaluator, loss: LossSpec, params: Tensor, x: Tensor) -> str | None:
    if not params.isfinite().all():
        return "the model's params hold NaN or Inf. Load a checkpoint, or call reset_parameters()"
    outputs = evaluator(x, params, torch.float32)
    if outputs.isfinite().all():
        if loss.otype in _LOSSES_OF_POSITIVE_OUTPUTS and (outputs <= 0).any():
            return (
                f"the {loss.otype} loss needs outputs above zero."
                ' Give the network an "output_activation" such as "Exponential"'
            )
        return None
    if _largest(x) > 1 and evaluator(x / _largest(x), params, torch.float32).isfinite().all():
        return (
            f"the inputs reach {_largest(x):.3g}, too much for this model in {evaluator.dtype}."
            " Scale them to about [0, 1]"
        )
    return f"the outputs are not finite: the network's range is exceeded. {_remedy(evaluator)}"


def _remedy(evaluator: Evaluator) -> str:
    wider = ", or set dtype to torch.float32" if evaluator.dtype is torch.float16 else ""
    return f"Start again with a lower learning rate or with data scaled to about [0, 1]{wider}"


def _largest(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0
