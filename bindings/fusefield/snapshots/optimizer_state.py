"""Optimizer state as tiny-cuda-nn's snapshots hold it: a tree with little-endian binary leaves."""

from __future__ import annotations

import copy
from typing import Any

import torch

from fusefield.optimizers.composite import Composite
from fusefield.optimizers.leaves import UNMEASURED, Adam, Novograd, Sgd
from fusefield.optimizers.rule import Rule
from fusefield.optimizers.wrappers import Average, Batched, Ema, ExponentialDecay, Lookahead
from fusefield.snapshots.node import FLOAT, HALF, UINT32, Node, to_bytes

# tiny-cuda-nn stores gradients as it holds them: multiplied by 128 in a half build.
_HALF_LOSS_SCALE = 128

_WEIGHTS_KEYS = {Ema: "weights_ema_binary", Lookahead: "weights_lookahead_binary"}
# tiny-cuda-nn's Novograd leaves non-matrix parameters alone, so this key is ours.
_NON_MATRIX_MOMENT = "non_matrix_second_moment_binary"


def to_snapshot(rule: Rule, dtype: torch.dtype = torch.float16) -> dict[str, Any]:
    """The snapshot's "optimizer" tree. `dtype`, float16 or float32, is that of its weights."""
    if dtype not in (torch.float16, torch.float32):
        raise ValueError(f"dtype is {dtype}, but a snapshot holds torch.float16 or torch.float32")
    return _export(rule, HALF if dtype == torch.float16 else FLOAT)


def from_snapshot(rule: Rule, tree: object) -> None:
    """Loads such a tree, of either precision. On a ValueError, `rule` is as it was."""
    draft = copy.deepcopy(rule)
    _import(draft, Node(tree, "optimizer"))
    rule.load_state_dict(draft.state_dict())


def _export(rule: Rule, precision: str) -> dict[str, Any]:
    state, n_steps = rule.state, int(rule.n_steps)
    rate = rule.rates()[0].item()
    nested = [_export(child, precision) for child in rule.children]
    match rule:
        case Adam():
            return {
                "current_step": n_steps,
                "base_learning_rate": rate,
                "first_moments_binary": to_bytes(state["first_moments"], FLOAT),
                "second_moments_binary": to_bytes(state["second_moments"], FLOAT),
                "param_steps_binary": to_bytes(
                    state["n_updates"].int() & rule.spec.max_updates, UINT32
                ),
            }
        case Sgd():
            return {"current_step": n_steps, "learning_rate": rate}
        case Novograd():
            moments = state["second_moments"]
            return {
                "current_step": n_steps,
                "base_learning_rate": rate,
                "first_moments_binary": to_bytes(state["first_moments"], FLOAT),
                "per_layer_second_moments_binary": to_bytes(moments[:-1].clamp(min=0), FLOAT),
                _NON_MATRIX_MOMENT: to_bytes(moments[-1:], FLOAT),
            }
        case Ema() | Lookahead():
            weights = to_bytes(state["weights"], precision)
            return {"nested": nested[0], _WEIGHTS_KEYS[type(rule)]: weights}
        case Average():
            samples = state["ring"][:, : rule.layout.n_params]
            return {
                "nested": nested[0],
                "weights_samples_binary": to_bytes(samples, precision),
                "weights_average_binary": to_bytes(state["weights"], precision),
            }
        case Batched():
            scaled = state["mean_gradient"] * (_HALF_LOSS_SCALE if precision == HALF else 1)
            return {
                "nested": nested[0],
                "current_step": n_steps,
                "averaged_gradients_binary": to_bytes(scaled, FLOAT),
                "averaged_gradients_half_binary": to_bytes(scaled, precision),
            }
        case ExponentialDecay():
            factor = state["factor"].item()
            undecayed = rate / factor if factor else rule.spec.initial_rate
            return {"nested": nested[0], "learning_rate": undecayed, "learning_rate_factor": factor}
        case Composite():
            base_rates = state["base_rates"].tolist()
            return {
                "nested": nested,
                "base_learning_rates": base_rates,
                "learning_rate_factor": rate,
            }
    raise _no_format(rule)


def _import(rule: Rule, node: Node) -> None:
    state, n_params = rule.state, rule.layout.n_params
    match rule:
        case Adam():
            _import_progress(rule, node, "base_learning_rate")
            for name in ("first_moments", "second_moments"):
                state[name].copy_(node.array(f"{name}_binary", n_params, FLOAT))
            state["n_updates"].zero_()
            if "param_steps_binary" in node:
                counts = node.array("param_steps_binary", n_params, UINT32)
                state["n_updates"].copy_(counts.clamp(max=rule.spec.max_updates))
        case Sgd():
            _import_progress(rule, node, "learning_rate")
        case Novograd():
            _import_progress(rule, node, "base_learning_rate")
            state["first_moments"].copy_(node.array("first_moments_binary", n_params, FLOAT))
            moments = state["second_moments"].fill_(UNMEASURED)
            per_layer = node.array("per_layer_second_moments_binary", len(moments) - 1, FLOAT)
            if rule.n_steps > 0:
                moments[:-1].copy_(per_layer)
            if _NON_MATRIX_MOMENT in node:
                moments[-1:].copy_(node.array(_NON_MATRIX_MOMENT, 1, FLOAT))
        case Ema() | Lookahead():
            _import(rule.nested, node.child("nested"))
            state["weights"].copy_(node.array(_WEIGHTS_KEYS[type(rule)], n_params, HALF, FLOAT))
        case Average():
            _import(rule.nested, node.child("nested"))
            _import_average(rule, node)
        case Batched():
            _import(rule.nested, node.child("nested"))
            state["n_steps"].fill_(node.count("current_step"))
            rounded = node.array("averaged_gradients_half_binary", n_params, HALF, FLOAT)
            scale = _HALF_LOSS_SCALE if rounded.dtype == torch.float16 else 1
            scaled = node.array("averaged_gradients_binary", n_params, FLOAT)
            state["mean_gradient"].copy_(scaled / scale)
        case ExponentialDecay():
            _import(rule.nested, node.child("nested"))
            factor = node.real("learning_rate_factor") if "learning_rate_factor" in node else 1.0
            state["factor"].fill_(factor)
            rule.learning_rate = node.real("learning_rate") * factor
        case Composite():
            n_children = len(rule.children)
            for child, branch in zip(
                rule.children, node.children("nested", n_children), strict=True
            ):
                _import(child, branch)
            state["base_rates"].copy_(torch.tensor(node.reals("base_learning_rates", n_children)))
            state["rate"].fill_(node.real("learning_rate_factor"))
        case _:
            raise _no_format(rule)


def _import_progress(rule: Rule, node: Node, rate_key: str) -> None:
    rule.state["n_steps"].fill_(node.count("current_step"))
    rule.state["rate"].fill_(node.real(rate_key))


def _import_average(rule: Average, node: Node) -> None:
    n_samples, n_params = rule.spec.n_samples, rule.layout.n_params
    samples = node.array("weights_samples_binary", n_samples * n_params, HALF, FLOAT)
    ring = rule.state["ring"][:, :n_params].copy_(samples.view(n_samples, n_params))
    # tiny-cuda-nn's stored average is offset by its initial weights, so the samples decide.
    stored = node.array("weights_average_binary", n_params, HALF, FLOAT)
    n_held = min(int(rule.n_steps), n_samples)
    rule.state["weights"].copy_(ring.sum(0) / n_held if n_held else stored)


def _no_format(rule: Rule) -> ValueError:
    return ValueError(
        f"tiny-cuda-nn's snapshots cannot hold the state of {type(rule).__name__}: "
        "leave the optimizer out, or use Trainer.save"
    )
