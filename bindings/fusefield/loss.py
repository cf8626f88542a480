"""The configured losses, for a hand-written training loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusefield import backend
from fusefield.cuda import loss as kernels
from fusefield.reference import loss as reference
from fusefield.specs.loss import LossSpec, parse_loss
from fusefield.tracing import needs_plain_operations


class Loss(torch.nn.Module):
    """The mean over all elements of the loss that `config` names, as a 0-d float32 tensor.

    The last dimension holds a sample's outputs. `pdf` has the target's shape and divides each
    element's loss. Denominators of the relative losses count as constants in every derivative.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self.spec = parse_loss(config)

    def forward(self, prediction: Tensor, target: Tensor, pdf: Tensor | None = None) -> Tensor:
        _check(self.spec, prediction, target, pdf)
        # The kernels differentiate with respect to the prediction alone.
        wants_others = target.requires_grad or (pdf is not None and pdf.requires_grad)
        if wants_others or needs_plain_operations():
            return reference.value_and_gradient(self.spec, prediction, target, pdf)[0].float()
        loss: Tensor = _LossFunction.apply(self.spec, prediction, target, pdf)  # type: ignore[no-untyped-call]
        return loss

    def extra_repr(self) -> str:
        return self.spec.otype


def value_and_gradient(
    spec: LossSpec, prediction: Tensor, target: Tensor, pdf: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The loss and its gradient with respect to the prediction, in float32, outside autograd."""
    _check(spec, prediction, target, pdf)
    with torch.no_grad():
        value, gradient = _evaluate(spec, prediction, target, pdf)
    return value, gradient.float()


class _LossFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: LossSpec, prediction: Tensor, target: Tensor, pdf: Tensor | None
    ) -> Tensor:
        value, gradient = _evaluate(spec, prediction, target, pdf)
        ctx.spec = spec
        ctx.save_for_backward(prediction, target, pdf, gradient)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None, None]:
        prediction, target, pdf, gradient = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative may follow
            gradient = reference.value_and_gradient(ctx.spec, prediction, target, pdf)[1]
        # A loss scale comes in before the rounding, so small gradients survive in half.
        return None, (gradient * upstream).to(prediction.dtype), None, None


def _evaluate(
    spec: LossSpec, prediction: Tensor, target: Tensor, pdf: Tensor | None
) -> tuple[Tensor, Tensor]:
    gpu = backend.kernel_device(prediction.device)
    if gpu is not None and prediction.dtype != torch.float64 and prediction.numel() > 0:
        return kernels.value_and_gradient(gpu, spec, prediction, target, pdf)
    value, gradient = reference.value_and_gradient(spec, prediction, target, pdf)
    return value.float(), gradient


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
