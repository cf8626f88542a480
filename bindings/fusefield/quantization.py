"""Models with 8-bit weights and tables, for inference."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from fusefield.backend import choose_quantized_kernels, forced_backend
from fusefield.base.tensors import as_dense, as_rows
from fusefield.base.torch_internals import is_dynamo_compiling
from fusefield.base.tracing import needs_plain_operations
from fusefield.cuda.layered.quantized import QuantizedKernels
from fusefield.modules import Module
from fusefield.reference import quantized as reference
from fusefield.reference.calibration import calibrate
from fusefield.reference.model import evaluate
from fusefield.reference.quantized import Quantized

CANNOT_TRAIN = (
    "a quantised model has no gradients: train the model that it was made from, and quantize that"
    " again. To use its outputs as constants, call it under torch.no_grad()"
)

# Named so that the two types' checkpoints cannot be confused.
_BUFFER_NAMES = {
    dtype: [f"{str(dtype).removeprefix('torch.')}_{name}" for name in Quantized._fields]
    for dtype in reference.LARGEST_CODE
}


def quantize(
    model: Module, calibration_inputs: Tensor, dtype: torch.dtype, max_error: float | None = 0.1
) -> QuantizedModel:
    """An 8-bit copy of a model, for inference.

    Args:
        model: A trained Fusefield module.
        calibration_inputs: Some thousands of typical inputs. They set each neuron's range, beyond
            which it saturates. The copy's `error` is its relative L2 error on them.
        dtype: torch.int8 or torch.float8_e4m3fn.
        max_error: A larger `error` raises a ValueError. None allows any.

    Example:
        >>> model = fusefield.Network(2, 1, {"n_neurons": 32, "n_hidden_layers": 2})
        >>> points = torch.rand(4096, 2, device=model.params.device)
        >>> small = fusefield.quantize(model, points, torch.int8)
        >>> small.error < 0.1
        True
    """
    if max_error is not None and not max_error >= 0:
        raise ValueError(f"max_error is {max_error!r}, but must be None or a share such as 0.1")
    quantized = QuantizedModel(model, dtype)
    params = model.params.detach().float()
    x = as_rows(calibration_inputs, model.n_input_dims, params.device, "calibration_inputs")
    if not len(x):
        raise ValueError("calibration_inputs is empty, but must hold typical inputs")
    for name, values in (("calibration_inputs", x), ("the model's params", params)):
        if not values.isfinite().all():
            raise ValueError(f"{name} must be finite")
    x, tensors = x.detach().float(), quantized._tensors()
    with torch.autocast(x.device.type, enabled=False):
        calibrate(model._spec, params, x, tensors)
        wanted = evaluate(model._spec, x, params, torch.float32).double()
        distance = (reference.evaluate(quantized._spec, x, tensors) - wanted).norm()
    quantized.error = float(distance / wanted.norm()) if distance else 0.0
    if max_error is not None and not quantized.error <= max_error:
        other = (
            "Try torch.int8, which has more digits"
            if dtype is not torch.int8
            else "Keep the model as it is"
        )
        raise ValueError(
            f"in {dtype} the model is {quantized.error:.1%} off on calibration_inputs, and the"
            f" limit is {100 * max_error:g}%. {other}, or allow more with max_error"
        )
    return quantized


class QuantizedModel(torch.nn.Module):
    """What `quantize` returns. Construct one yourself only to load a state dict into it.

    Args:
        model: A module of the configuration that was quantised. Its values are not read.
        dtype: torch.int8 or torch.float8_e4m3fn.

    Example:
        >>> model = fusefield.Network(2, 1, {"n_neurons": 32, "n_hidden_layers": 2})
        >>> points = torch.rand(4096, 2, device=model.params.device)
        >>> state = fusefield.quantize(model, points, torch.int8).state_dict()
        >>> fusefield.QuantizedModel(model, torch.int8).load_state_dict(state)
        <All keys matched successfully>
    """

    error: float | None = None  # as `quantize` measured it; a state_dict does not hold it

    def __init__(self, model: Module, dtype: torch.dtype) -> None:
        super().__init__()
        if not isinstance(model, Module):
            raise TypeError(f"model must be one Fusefield module, not {type(model).__name__}")
        if dtype not in reference.LARGEST_CODE:
            raise ValueError(f"dtype is {dtype!r}, but must be torch.int8 or torch.float8_e4m3fn")
        if model._spec.attentions:
            raise ValueError("a model with an Attention encoding cannot be quantised")
        # Levels that are not active get tables of zeros, so that the state alone says what counts.
        self._spec = model._spec.with_active_levels(model._spec.n_levels)
        self.dtype = dtype
        self.n_input_dims, self.n_output_dims = model.n_input_dims, model.n_output_dims
        self._kernels: dict[object, QuantizedKernels | None] = {}
        self._layout = {}
        tensors = reference.allocate(self._spec, dtype, model.params.device)
        for name, tensor in zip(_BUFFER_NAMES[dtype], tensors, strict=True):
            if tensor is not None:
                self._layout[name] = tensor.dtype
                self.register_buffer(name, tensor.view(torch.uint8))  # which .half() leaves alone

    @property
    def backend(self) -> str:
        """What a call would run on now: "cuda" or "reference"."""
        return "cuda" if self._kernels_for(self._stored().weights.device) else "reference"

    def forward(self, x: Tensor) -> Tensor:
        """float32 outputs for the points `x`. They have no gradient."""
        stored = self._stored()
        rows = as_rows(x, self.n_input_dims, stored.weights.device, "the input")
        if is_dynamo_compiling():  # a break in the graph keeps the kernels
            outputs: Tensor = torch.compiler.disable(self._infer)(rows, stored)
        else:
            outputs = self._infer(rows, stored)
        if rows is not x:
            outputs = outputs.reshape(*x.shape[:-1], self.n_output_dims)
        if torch.is_grad_enabled():
            outputs = _RefuseGradient.apply(outputs.requires_grad_())  # type: ignore[no-untyped-call]
        return outputs

    def extra_repr(self) -> str:
        sizes = f"n_input_dims={self.n_input_dims}, n_output_dims={self.n_output_dims}"
        return f"{sizes}, dtype={self.dtype}"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kernels": {}}  # loaded kernels belong to this process

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.error = None

    def _infer(self, rows: Tensor, stored: Quantized) -> Tensor:
        kernels = None if needs_plain_operations() else self._kernels_for(rows.device)
        if kernels:
            return kernels.infer(as_dense(rows.detach() if rows.requires_grad else rows), stored)
        with torch.autocast(rows.device.type, enabled=False):
            rows = rows.detach().float()
            outputs = reference.evaluate(self._spec, rows, self._tensors())
            return reference.mark_non_finite(outputs, rows)

    def _stored(self) -> Quantized:
        """As bytes. Views of them would take longer than a small batch's kernels."""
        return Quantized._make(map(self._buffers.get, _BUFFER_NAMES[self.dtype]))

    def _tensors(self) -> Quantized:
        start = len(str(self.dtype).removeprefix("torch.")) + 1
        return Quantized(
            **{name[start:]: getattr(self, name).view(kind) for name, kind in self._layout.items()}
        )

    def _kernels_for(self, device: torch.device) -> QuantizedKernels | None:
        key = device, forced_backend()
        if key not in self._kernels:
            self._kernels[key] = choose_quantized_kernels(self._spec, self.dtype, device)
        return self._kernels[key]


class _RefuseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, outputs: Tensor) -> Tensor:
        return outputs.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> NoReturn:
        raise RuntimeError(CANNOT_TRAIN)
