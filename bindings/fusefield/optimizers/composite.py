"""Different rules for consecutive slices of the parameters."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fusefield.optimizers.rule import Gradient, Rule
from fusefield.specs.optimizer import CompositeSpec
from fusefield.specs.param_layout import ParamLayout


class Composite(Rule):
    spec: CompositeSpec

    def __init__(
        self, spec: CompositeSpec, layout: ParamLayout, params: Tensor, children: Sequence[Rule]
    ) -> None:
        super().__init__(spec, layout, params, children)
        self._parts = [
            (child, slice(part.begin, part.end))
            for child, part in zip(children, spec.parts, strict=True)
        ]
        initial_rates = [part.spec.initial_rate for part in spec.parts]
        self.state["rate"] = self._scalar(1)
        self.state["base_rates"] = self.state["rate"].new_tensor(initial_rates)
        self._workspace["params"] = params.detach()  # an alias, so it shows later writes

    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        params = self._workspace["params"] = self._checked(params).detach()
        gradient = self._checked(gradient)
        for child, owned in self._parts:
            child.step(params[owned], gradient[owned], enabled)

    def set_undecayed_rate(self, rate: float | Tensor) -> None:
        self.state["rate"].fill_(rate)
        for child, child_rate in zip(self.children, self.state["base_rates"] * rate, strict=True):
            child.set_undecayed_rate(child_rate)

    def separate_weights(self, params: Tensor | None, once_trained: bool) -> Tensor | None:
        params = self._workspace["params"] if params is None else params.detach()
        joined = None
        for child, owned in self._parts:
            weights = child.separate_weights(params[owned], once_trained)
            if weights is not None:
                if joined is None:
                    joined = torch.empty_like(params, dtype=self.dtype).copy_(params)
                joined[owned] = weights
        return joined
