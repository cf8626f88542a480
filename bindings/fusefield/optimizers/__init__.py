"""Optimizers as trees of update rules over one flat parameter vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.optimizers.composite import Composite
from fusefield.optimizers.leaves import Adam, Novograd, Sgd
from fusefield.optimizers.rule import Rule
from fusefield.optimizers.shampoo import Shampoo
from fusefield.optimizers.wrappers import Average, Batched, Ema, ExponentialDecay, Lookahead
from fusefield.specs import optimizer as specs
from fusefield.specs.param_layout import ParamLayout

__all__ = ["Adam", "Rule", "create", "deferred_adam"]

_LEAVES: dict[type, Callable[[Any, ParamLayout, Tensor], Rule]] = {
    specs.AdamSpec: Adam,
    specs.SgdSpec: Sgd,
    specs.NovogradSpec: Novograd,
    specs.ShampooSpec: Shampoo,
}
_WRAPPERS: dict[type, Callable[[Any, Rule, Tensor], Rule]] = {
    specs.EmaSpec: Ema,
    specs.AverageSpec: Average,
    specs.BatchedSpec: Batched,
    specs.LookaheadSpec: Lookahead,
    specs.ExponentialDecaySpec: ExponentialDecay,
}


def create(
    spec: specs.OptimizerSpec, n_params: int, matrices: Sequence[tuple[int, int]], params: Tensor
) -> Rule:
    """The rule for a vector that begins with `matrices`, given as (rows, columns).

    Its state lies on the device of `params`: in float64 if they are, and else in float32.
    """
    if params.shape != (n_params,):
        raise ValueError(f"params has shape {tuple(params.shape)}, but must have ({n_params},)")
    spec.check_size(n_params)
    params = params.detach().to(torch.promote_types(params.dtype, torch.float32))
    return _create(spec, ParamLayout(n_params, tuple(matrices)), params)


def deferred_adam(rule: Rule) -> Adam:
    """The one leaf of a rule that accepts a deferred gradient."""
    return next(each for _, each in rule.named_rules() if isinstance(each, Adam))


def _create(spec: specs.OptimizerSpec, layout: ParamLayout, params: Tensor) -> Rule:
    if isinstance(spec, specs.CompositeSpec):
        children = [
            _create(p.spec, layout.restricted(p.begin, p.end), params[p.begin : p.end])
            for p in spec.parts
        ]
        return Composite(spec, layout, params, children)
    if isinstance(spec, specs.WrapperSpec):
        return _WRAPPERS[type(spec)](spec, _create(spec.nested, layout, params), params)
    return _LEAVES[type(spec)](spec, layout, params)
