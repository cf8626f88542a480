"""Holds each timed path to the float64 reference, on the batch that is timed."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

import fusefield
from fusefield import optimizers
from fusefield.reference.model import evaluate
from fusefield.specs.optimizer import parse_optimizer

NETWORK_TOLERANCE = 5e-3
GRID_TOLERANCE = 1e-3
_ROWS_AT_ONCE = 2**18


class WrongResult(Exception):
    pass


def largest_error(timed: Any, config: dict[str, Any], x: Tensor, targets: Tensor) -> float:
    """The largest relative L2 error of any path. Raises if it is beyond the stated accuracy."""
    model = copy.deepcopy(timed)
    spec = model._spec
    model.params.data[spec.n_network_params :] *= 1e4  # fresh tables hardly affect the outputs
    wide = model.params.detach().double().requires_grad_()
    upstream = (targets * 1e-3).to(model.dtype)
    loss_fn = fusefield.Loss(config["loss"])

    parts, gradient, loss_gradient = [], torch.zeros_like(wide), torch.zeros_like(wide)
    for rows, ups, wanted in zip(
        *(t.split(_ROWS_AT_ONCE) for t in (x, upstream, targets)), strict=True
    ):
        outputs = evaluate(spec, rows, wide, model.dtype)
        gradient += torch.autograd.grad(outputs, wide, ups.double(), retain_graph=True)[0]
        loss = loss_fn(outputs, wanted.double()) * (len(rows) / len(x))
        loss_gradient += torch.autograd.grad(loss, wide)[0]
        parts.append(outputs.detach())
    outputs = torch.cat(parts)

    with torch.no_grad():
        errors = {"module_inference": _error(model(x), outputs)}
    (found,) = torch.autograd.grad(model(x), model.params, upstream)
    errors["module_forward_backward"] = _error(found, gradient)
    if spec.network:
        trainer = fusefield.Trainer(model, config["loss"], config["optimizer"])
        errors["trainer_predict"] = _error(trainer.predict(x), outputs)
        trainer.step(x, targets)
        # Adam's first update is the gradient's sign, but its first moments show the size too.
        start = wide.detach().clone()
        rule = optimizers.create(
            parse_optimizer(config["optimizer"]), len(start), spec.matrices, start
        )
        rule.step(start, loss_gradient)
        moments = rule.state["first_moments"]
        errors["trainer_step"] = _error(trainer._training._rule.state["first_moments"], moments)
        errors["trainer_step's update"] = _error(model.params.detach() * moments, start * moments)

    tolerance = NETWORK_TOLERANCE if spec.network else GRID_TOLERANCE
    for path, error in errors.items():
        if not error <= tolerance:
            raise WrongResult(f"{path} is off by {error:.2g}, more than {tolerance:g}")
    return max(errors.values())


def _error(found: Tensor, wanted: Tensor) -> float:
    return float((found.double() - wanted).norm() / wanted.norm())
