"""Adam, SGD and Novograd. Each lists its state in the order that its step takes it."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from fusefield.cpu import adam as native
from fusefield.cuda.updates import optimizer as kernels
from fusefield.kernels import AdamState
from fusefield.optimizers.rule import Gradient, Leaf
from fusefield.reference import optimizer as reference
from fusefield.specs.optimizer import AdamSpec, NovogradSpec
from fusefield.specs.param_layout import ParamLayout

UNMEASURED = -1.0


class Adam(Leaf):
    spec: AdamSpec
    _for_kernels: AdamState | None

    def __init__(self, spec: AdamSpec, layout: ParamLayout, params: Tensor) -> None:
        super().__init__(spec, layout, params)
        counter = torch.int16 if spec.has_short_counters else torch.int32
        self.state["first_moments"] = self._zeros(layout.n_params)
        self.state["second_moments"] = self._zeros(layout.n_params)
        self.state["n_updates"] = self._zeros(layout.n_params, dtype=counter)
        # AdaBound reads the step count while it updates, so the same kernel cannot advance it.
        self.accepts_deferred_gradient = not spec.adabound

    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        if callable(gradient) and self.accepts_deferred_gradient:
            gradient(self)
        else:
            state = self.state.values()
            self._run(
                reference.adam,
                kernels.adam,
                enabled,
                (params, gradient),
                *state,
                native=native.adam,
            )

    def for_kernels(self) -> AdamState:
        if self._for_kernels is None:
            addresses = tuple(tensor.data_ptr() for tensor in self.state.values())
            self._for_kernels = AdamState(self.spec, self.layout, addresses)
        return self._for_kernels

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_for_kernels": None}

    def _forget_cached(self) -> None:
        super()._forget_cached()
        self._for_kernels = None


class Sgd(Leaf):
    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        self._run(reference.sgd, kernels.sgd, enabled, (params, gradient), *self.state.values())


class Novograd(Leaf):
    """Each matrix is a layer, and all the non-matrix parameters together are one more."""

    def __init__(self, spec: NovogradSpec, layout: ParamLayout, params: Tensor) -> None:
        super().__init__(spec, layout, params)
        sizes = layout.layer_sizes
        self.state["first_moments"] = self._zeros(layout.n_params)
        self.state["second_moments"] = self._zeros(len(sizes)).fill_(UNMEASURED)
        bounds = [0, *itertools.accumulate(sizes)]
        self._workspace["layer_bounds"] = torch.tensor(bounds, device=self.device)
        self._workspace["shares"] = self._zeros(len(sizes), kernels.NOVOGRAD_MAX_BLOCKS)

    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        tensors = (*self.state.values(), *self._workspace.values())
        self._run(reference.novograd, kernels.novograd, enabled, (params, gradient), *tensors)
