"""A model's total variation in autograd, on a GPU's kernels or on the reference."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fusefield.backend import forced_backend, kernel_device
from fusefield.base import capture
from fusefield.base.live_levels import LiveLevels
from fusefield.base.tensors import as_dense, is_batched
from fusefield.base.tracing import uncompiled
from fusefield.cuda.encodings.variation import VariationKernels
from fusefield.reference.variation import PlainVariation
from fusefield.specs.model import ModelSpec

# By their modules' levels, so that they are neither copied nor pickled with them, and go with them.
_known: WeakKeyDictionary[LiveLevels, dict[object, _Variation]] = WeakKeyDictionary()


def total_variation(
    spec: ModelSpec, levels: LiveLevels, n_active: int, params: Tensor, draws: Tensor
) -> Tensor:
    """`draws` come from `Vertices.draw`."""
    device = params.device
    known, key = _known.get(levels, {}), (len(draws), device, params.dtype, forced_backend())
    if key not in known:
        known = _known[levels] = {k: each for k, each in known.items() if each.is_in_a_graph}
        known[key] = _Variation(spec, len(draws), params)
    if spec.grids and capture.is_capturing(device):
        known[key].is_in_a_graph = True
        return known[key](params, levels.on(device), draws)
    return known[key](params, n_active, draws)


class _Variation:
    """Of one module, for one number of samples and one kind of `params`."""

    def __init__(self, spec: ModelSpec, n_samples: int, params: Tensor) -> None:
        self.is_in_a_graph = False  # whose replays read the reference's constants
        self._spec, self._n_samples = spec, n_samples
        self._gpu = kernel_device(params.device) if params.dtype is torch.float32 else None
        self._kernels: dict[object, VariationKernels] = {}
        self._plain: PlainVariation | None = None

    def __call__(self, params: Tensor, n_active: int | Tensor, draws: Tensor) -> Tensor:
        """`n_active` may be a live count."""
        if self._gpu and self._spec.grids and (kernels := self._kernels_for(n_active)).fit:
            value: Tensor = _Value.apply(as_dense(params), draws.contiguous(), kernels)  # type: ignore[no-untyped-call]
            return value
        if self._plain is None:
            with torch.inference_mode(False):  # later calls may need its tensors for a gradient
                self._plain = PlainVariation(self._spec, self._n_samples, params.device)
        return self._plain(params, n_active, draws)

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
