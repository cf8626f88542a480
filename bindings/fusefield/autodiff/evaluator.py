"""A model as a differentiable function, on a back end's kernels or on the reference."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.autodiff.functions import differentiable_forward, differentiable_value_and_gradient
from fusefield.autodiff.jets import Jets
from fusefield.autodiff.stages import Stages
from fusefield.backend import choose_kernels
from fusefield.base.tensors import as_dense, as_rows, first_rows
from fusefield.base.tracing import is_transforming, needs_plain_operations
from fusefield.kernels import Kernels
from fusefield.reference.forward_mode import evaluate_with_derivatives
from fusefield.reference.model import draw_seed, evaluate
from fusefield.specs.model import ModelSpec


@dataclass(frozen=True, eq=False)
class Evaluator:
    spec: ModelSpec
    dtype: torch.dtype
    kernels: Kernels | None = None
    stages: Stages | None = None  # in place of the reference

    @classmethod
    def on(cls, device: torch.device, spec: ModelSpec, dtype: torch.dtype) -> Evaluator:
        if spec.attentions:
            return cls(spec, dtype, stages=Stages(spec, dtype, lambda s: cls.on(device, s, dtype)))
        return cls(spec, dtype, choose_kernels(spec, dtype, device))

    @property
    def backend(self) -> str:
        serving = self.kernels or self.stages
        return serving.backend if serving else "reference"

    def within(self, count: Tensor | None) -> Evaluator:
        """The same for the first `count` rows of a matrix, with zeros for the others."""
        if count is None:
            return self
        kernels = self.kernels.within(count) if self.kernels and not is_transforming() else None
        if kernels:
            return Evaluator(self.spec, self.dtype, kernels)
        return _OnFirstRows(self.spec, self.dtype, whole=self, count=count)

    def __call__(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, differentiable: bool = True
    ) -> Tensor:
        """From [..., inputs] to [..., outputs]."""
        rows, kernels = as_rows(x, self.spec.n_inputs, params.device, "the input"), self.kernels
        if kernels is None or is_transforming():
            tensors = (rows, params) if differentiable else (rows.detach(), params.detach())
            outputs = self._by_reference(*tensors, output_dtype)
        elif (
            differentiable and torch.is_grad_enabled() and (params.requires_grad or x.requires_grad)
        ):
            outputs = differentiable_forward(
                as_dense(rows), as_dense(params), kernels, output_dtype
            )
        else:
            outputs = kernels.infer(as_dense(rows), as_dense(params), output_dtype)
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
        if self.kernels is None or is_transforming():
            outputs, gradient = self._both_by_reference(rows, params, upstream)
        else:
            tensors = as_dense(rows), as_dense(params), upstream
            outputs, gradient = differentiable_value_and_gradient(*tensors, self.kernels)
        if rows is x:
            return outputs, gradient
        return outputs.view(*x.shape[:-1], shape[1]), gradient.view(x.shape)

    def jets(self, x: Tensor, params: Tensor, summed: tuple[int, ...]) -> Tensor:
        """As `JetPasses` has them, with a Laplacian if any inputs are `summed`."""
        rows, kernels = as_rows(x, self.spec.n_inputs, params.device, "the input"), self.kernels
        if kernels and kernels.jet_passes and not is_transforming():
            jets: Tensor = Jets.apply(as_dense(rows), as_dense(params), kernels, summed)  # type: ignore[no-untyped-call]
            return jets
        wide = torch.promote_types(self.dtype, torch.float32)
        rows = rows if rows.dtype is wide else rows.float()
        with _without_autocast(x):
            return evaluate_with_derivatives(self.spec, rows, params.to(wide), self.dtype, summed)

    def _by_reference(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        wide = torch.promote_types(self.dtype, torch.float32)
        x = x if x.dtype is wide else x.float()
        with _without_autocast(x):
            if self.stages:
                outputs = self.stages(x, params.to(wide))
            else:
                seed = draw_seed(self.spec, x.device)
                outputs = evaluate(self.spec, x, params.to(wide), self.dtype, seed)
        return outputs.to(output_dtype)

    def _both_by_reference(
        self, x: Tensor, params: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor]:
        def at(rows: Tensor) -> Tensor:
            return self._by_reference(rows, params, upstream.dtype)

        if torch.is_inference_mode_enabled():  # where autograd would give zeros
            with torch.inference_mode(False), torch.no_grad():
                return self._both_by_reference(x.clone(), params.clone(), upstream.clone())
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


@dataclass(frozen=True, eq=False)
class _OnFirstRows(Evaluator):
    """Where no kernel reads the count. A CPU leaves the other rows out, and a GPU masks them."""

    whole: Evaluator = field(kw_only=True)
    count: Tensor = field(kw_only=True)

    def __call__(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, differentiable: bool = True
    ) -> Tensor:
        return self._all_rows(self.whole(self._counted(x), params, output_dtype, differentiable), x)

    def value_and_gradient(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, output: int
    ) -> tuple[Tensor, Tensor]:
        both = self.whole.value_and_gradient(self._counted(x), params, output_dtype, output)
        return self._all_rows(both[0], x), self._all_rows(both[1], x)

    def _counted(self, x: Tensor) -> Tensor:
        return x[: max(int(self.count), 0)] if self._cuts else first_rows(x, self.count)

    def _all_rows(self, results: Tensor, x: Tensor) -> Tensor:
        if self._cuts:
            return pad(results, (0, 0, 0, len(x) - len(results)))
        return first_rows(results, self.count)

    @property
    def _cuts(self) -> bool:
        return self.count.is_cpu and not needs_plain_operations()


def _without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)
