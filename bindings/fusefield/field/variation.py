"""A model's total variation in autograd, on a GPU's kernels or on the reference."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fusefield.backend import kernel_device
from fusefield.base.tensors import as_dense, is_batched
from fusefield.base.tracing import uncompiled
from fusefield.cuda.encodings.variation import VariationKernels
from fusefield.reference.variation import PlainVariation
from fusefield.specs.model import ModelSpec


class TotalVariation:
    """Of one module, for one number of samples and one kind of `params`."""

    def __init__(self, spec: ModelSpec, n_samples: int, params: Tensor) -> None:
        self.is_in_a_graph = False  # whose replays read the reference's constants
        self._spec, self._n_samples = spec, n_samples
        self._gpu = kernel_device(params.device) if params.dtype is torch.float32 else None
        self._kernels: dict[object, VariationKernels] = {}
        self._plain: PlainVariation | None = None

    def __call__(
        self, params: Tensor, n_active: int | Tensor, generator: torch.Generator | None
    ) -> Tensor:
        """`n_active` may be a live count."""
        if self._gpu and self._spec.grids and (kernels := self._kernels_for(n_active)).fit:
            value: Tensor = _Value.apply(  # type: ignore[no-untyped-call]
                as_dense(params), kernels.draw(generator, params.device), kernels
            )
            return value
        if self._plain is None:
            with torch.inference_mode(False):  # later calls may need its tensors for a gradient
                self._plain = PlainVariation(self._spec, self._n_samples, params.device)
        return self._plain(params, n_active, generator)

    def _kernels_for(self, n_active: int | Tensor) -> VariationKernels:
        assert self._gpu
        key = None if isinstance(n_active, Tensor) else n_active
        if key not in self._kernels:
            if isinstance(n_active, Tensor):
                spec = self._spec.with_all_levels(n_active)
            else:
                spec = self._spec.with_active_levels(n_active)
            self._kernels[key] = VariationKernels(spec, self._n_samples, self._gpu)
        return self._kernels[key]


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, params: Tensor, draws: Tensor, kernels: VariationKernels) -> Tensor:
        ctx.save_for_backward(params, draws)
        ctx.kernels = kernels
        return kernels.value(params, draws)

    @staticmethod
    @uncompiled
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        params, draws = ctx.saved_tensors
        if torch.is_grad_enabled() or is_batched(upstream):
            return upstream * _Gradient.apply(params, draws, ctx.kernels), None, None  # type: ignore[no-untyped-call]
        return ctx.kernels.gradient(params, draws, as_dense(upstream)), None, None


class _Gradient(torch.autograd.Function):
    """That of a sum of squares is linear and symmetric, and so its own backward pass."""

    @staticmethod
    def forward(ctx: Any, params: Tensor, draws: Tensor, kernels: VariationKernels) -> Tensor:
        ctx.draws, ctx.kernels = draws, kernels
        return kernels.gradient(params, draws, params.new_ones(()))

    @staticmethod
    @uncompiled
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return _Gradient.apply(as_dense(upstream), ctx.draws, ctx.kernels), None, None  # type: ignore[no-untyped-call]
