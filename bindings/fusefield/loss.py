"""The configured losses, for a hand-written training loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.autodiff.operation import Operation
from fusefield.backend import Implementations
from fusefield.cuda.device import Device
from fusefield.cuda.updates import loss as kernels
from fusefield.reference import loss as reference
from fusefield.specs.loss import LossSpec, parse_loss

_Results = tuple[Tensor, Tensor]


class Loss(torch.nn.Module):
    """The mean of a configured loss over all elements, as a 0-d float32 tensor.

    Denominators of the relative losses count as constants in every derivative.

    Args:
        config: An "otype", such as "L2", "L1", "RelativeL2" or "MAPE".

    Example:
        >>> loss = fusefield.Loss({"otype": "L1"})
        >>> loss(torch.ones(8, 3), torch.zeros(8, 3))
        tensor(1.)
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.spec = parse_loss(config)

    def forward(self, prediction: Tensor, target: Tensor, pdf: Tensor | None = None) -> Tensor:
        """The loss of one batch.

        Args:
            prediction: Its last dimension holds a sample's outputs.
            target: Of the same shape.
            pdf: Of the same shape. It divides each element's loss.
        """
        _check(self.spec, prediction, target, pdf)
        return _LOSS(prediction, target, pdf, self.spec.otype)

    def extra_repr(self) -> str:
        return self.spec.otype


def value_and_gradient(
    spec: LossSpec, prediction: Tensor, target: Tensor, pdf: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The loss and its gradient with respect to the prediction, in float32, outside autograd."""
    _check(spec, prediction, target, pdf)
    with torch.no_grad():
        value, gradient = _LOSS.run(prediction, target, pdf, spec.otype)
    return value, gradient.float()


def _by_reference(prediction: Tensor, target: Tensor, pdf: Tensor | None, otype: str) -> _Results:
    value, gradient = reference.value_and_gradient(LossSpec(otype), prediction, target, pdf)
    return value.float(), gradient.contiguous()


def _on_a_gpu(
    gpu: Device, prediction: Tensor, target: Tensor, pdf: Tensor | None, otype: str
) -> _Results:
    return kernels.value_and_gradient(gpu, LossSpec(otype), prediction, target, pdf)


def _gradients(
    upstream: Tensor, kept: Sequence[Tensor], prediction: Tensor, *_: object
) -> tuple[Tensor]:
    # A loss scale comes in before the rounding, so small gradients survive in half.
    return ((kept[0] * upstream).to(prediction.dtype),)


_LOSS = Operation(
    "loss",
    "(Tensor prediction, Tensor target, Tensor? pdf, str otype) -> (Tensor, Tensor)",
    Implementations(_by_reference, _on_a_gpu),
    _gradients,
    n_differentiable=1,
)


def _check(spec: LossSpec, prediction: Tensor, target: Tensor, pdf: Tensor | None) -> None:
    _check_like_prediction("prediction", prediction, prediction)
    if not prediction.is_floating_point():
        raise TypeError(f"prediction is {prediction.dtype}, but must be a floating-point tensor")
    if prediction.ndim == 0:
        raise ValueError("prediction has no dimensions, but its last must hold the outputs")
    _check_like_prediction("target", target, prediction)
    if pdf is not None:
        _check_like_prediction("pdf", pdf, prediction)
    spec.check_width(prediction.shape[-1])


def _check_like_prediction(name: str, tensor: object, prediction: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a torch.Tensor")
    if tensor.shape != prediction.shape:
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, "
            f"but the prediction has shape {tuple(prediction.shape)}"
        )
    if tensor.device != prediction.device:
        raise ValueError(
            f"{name} is on {tensor.device}, but the prediction is on {prediction.device}"
        )
