"""One differentiable interface over the back ends."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from fusefield.autograd import differentiable_forward, differentiable_value_and_gradient
from fusefield.fused_step import FusedStep
from fusefield.kernels import Kernels
from fusefield.optimizers import Rule
from fusefield.reference.model import draw_seed, evaluate
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec
from fusefield.tensors import as_dense, as_rows
from fusefield.tracing import is_transforming, needs_plain_operations


class Runner:
    """Evaluates a model. This base class does so with the reference."""

    backend = "reference"

    def __init__(self, spec: ModelSpec, dtype: torch.dtype) -> None:
        self.spec = spec
        self.dtype = dtype

    def __call__(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, differentiable: bool = True
    ) -> Tensor:
        """From [..., inputs] to [..., outputs]."""
        rows = as_rows(x, self.spec.n_inputs, params.device, "the input")
        if is_transforming():
            outputs = Runner._evaluate(self, rows, params, output_dtype)
        elif differentiable and torch.is_grad_enabled():
            outputs = self._evaluate(rows, params, output_dtype)
        else:
            outputs = self._infer(rows, params, output_dtype)
        return outputs if rows is x else outputs.view(*x.shape[:-1], outputs.shape[1])

    def value_and_gradient(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, output: int
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and the derivative of one of them by `x`."""
        rows = as_rows(x, self.spec.n_inputs, params.device, "the input")
        shape = rows.shape[0], self.spec.n_outputs
        upstream = torch.full(shape, float(shape[1] == 1), dtype=output_dtype, device=params.device)
        if shape[1] > 1:
            upstream[:, int(output)] = 1  # a bool would be a mask
        kind = Runner if is_transforming() else type(self)
        outputs, gradient = kind._value_and_gradient(self, rows, params, upstream)
        if rows is x:
            return outputs, gradient
        return outputs.view(*x.shape[:-1], shape[1]), gradient.view(x.shape)

    def fused_step(self, loss: LossSpec, rule: Rule) -> FusedStep | None:
        """A whole training step, if this back end has a faster one than autograd's."""
        return None

    def _infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        return self._evaluate(x.detach(), params.detach(), output_dtype)

    def _evaluate(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        wide = torch.promote_types(self.dtype, torch.float32)
        x = x if x.dtype is wide else x.float()
        seed = draw_seed(self.spec, x.device)
        with _without_autocast(x):
            outputs = evaluate(self.spec, x, params.to(wide), self.dtype, seed)
        return outputs.to(output_dtype)

    def _value_and_gradient(
        self, x: Tensor, params: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        def at(rows: Tensor) -> Tensor:
            return Runner._evaluate(self, rows, params, upstream.dtype)

        if torch.is_inference_mode_enabled():  # where autograd would give zeros
            with torch.inference_mode(False), torch.no_grad():
                return Runner._value_and_gradient(self, x.clone(), params.clone(), upstream.clone())
        x = x if x.dtype is self.dtype is torch.float64 else x.float()
        with _without_autocast(x):
            if needs_plain_operations():
                outputs, pull_back, *_ = torch.func.vjp(at, x)
                return outputs, pull_back(upstream)[0]
            # torch.func refuses the hooks on saved tensors that activation checkpointing sets.
            keeps_graph = torch.is_grad_enabled() and (x.requires_grad or params.requires_grad)
            if not keeps_graph:
                x, params = x.detach(), params.clone() if params.is_inference() else params.detach()
            with torch.enable_grad():
                x = x.clone().requires_grad_()
                outputs = at(x)
                (gradient,) = torch.autograd.grad(outputs, x, upstream, create_graph=keeps_graph)
        return outputs if keeps_graph else outputs.detach(), gradient


def _without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


class KernelRunner(Runner):
    """Evaluates a model with a back end's kernels."""

    kernels: Kernels

    def _infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        return self.kernels.infer(as_dense(x), as_dense(params), output_dtype)

    def _evaluate(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        if not (params.requires_grad or x.requires_grad):
            return self._infer(x, params, output_dtype)
        return differentiable_forward(as_dense(x), as_dense(params), self.kernels, output_dtype)

    def _value_and_gradient(
        self, x: Tensor, params: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        return differentiable_value_and_gradient(
            as_dense(x), as_dense(params), upstream, self.kernels
        )
