"""A network with the weights of a chain of ordinary layers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fusefield.base.torch_internals import has_forward_hooks
from fusefield.field.module_tools import ModuleTools
from fusefield.plain.layers import SkipNetwork, activation_layer
from fusefield.reference.network import split_layers
from fusefield.specs.activations import ACTIVATIONS

Model = TypeVar("Model", bound=ModuleTools)


@dataclass
class _Stage:
    """A Linear layer, and what follows it up to the next one."""

    name: str
    linear: nn.Linear
    followers: dict[str, nn.Module] = field(default_factory=dict)


def network_from_torch(
    create: Callable[..., Model], sequential: nn.Module, dtype: torch.dtype | None
) -> Model:
    """`create` is the class of the result. Narrower hidden layers are widened with zeros."""
    stages = _stages(sequential)
    skips = sequential.skip_connections if isinstance(sequential, SkipNetwork) else ()
    linears = [stage.linear for stage in stages]
    n_inputs = linears[0].in_features // (2 if 0 in skips else 1)
    widths = [n_inputs, *(linear.out_features for linear in linears)]
    for i, stage in enumerate(stages):
        n_given = widths[i] + n_inputs * (i in skips)
        if stage.linear.in_features != n_given:
            raise ValueError(
                f"{stage.name} takes {stage.linear.in_features} inputs, but gets {n_given}"
            )

    config = {"n_hidden_layers": len(stages) - 1, "n_neurons": max(widths[1:-1], default=16)}
    config |= _activation_keys(stages)
    config["bias"] = any(linear.bias is not None for linear in linears)
    keys: dict[str, Any] = {**config, "skip_connections": list(skips)} if skips else config
    model = create(n_inputs, widths[-1], keys, dtype=dtype)

    first = linears[0].weight
    model.to(first.device, torch.promote_types(first.dtype, torch.float32))
    spec = model._spec.network
    assert spec
    layers = split_layers(spec, model.params.detach().zero_())
    for i, (linear, (matrix, biases)) in enumerate(zip(linears, layers, strict=True)):
        weight, rows = linear.weight.detach(), matrix[: linear.out_features]
        rows[:, : widths[i]] = weight[:, : widths[i]]
        if i in skips:
            rows[:, -spec.n_inputs :][:, :n_inputs] = weight[:, widths[i] :]
        if biases is not None and linear.bias is not None:
            biases[: linear.out_features] = linear.bias.detach()
    return model


def _stages(sequential: nn.Module) -> list[_Stage]:
    if isinstance(sequential, SkipNetwork):
        leaves = _leaves(nn.Sequential(*sequential.layers), "layers")
    elif _acts_as(sequential, nn.Sequential) or _acts_as(sequential, nn.Linear):
        leaves = _leaves(sequential, "sequential")
    else:
        raise TypeError(
            "from_torch takes a torch.nn.Sequential without a forward of its own,"
            f" not a {type(sequential).__name__}"
        )
    stages: list[_Stage] = []
    for name, module in leaves:
        if isinstance(module, nn.Linear) and _acts_as(module, nn.Linear):
            stages.append(_Stage(name, module))
        elif next(module.parameters(), None) is not None:
            raise ValueError(f"{name} has parameters, but only a plain Linear layer may")
        elif stages:
            stages[-1].followers[name] = module
        elif not _acts_as(module, nn.Identity):
            raise ValueError(f"{name} comes first, but a network starts with a Linear layer")
    if not stages:
        raise ValueError("sequential has no Linear layer")
    return stages


def _acts_as(module: object, kind: type[nn.Module]) -> bool:
    return isinstance(module, kind) and type(module).forward is kind.forward


def _leaves(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    name = f"{path} ({type(module).__name__})"
    if has_forward_hooks(module):
        raise ValueError(f"{name} has forward hooks, which a network cannot keep; remove them")
    if isinstance(module, nn.Sequential) and _acts_as(module, nn.Sequential):
        for i, child in enumerate(module):
            yield from _leaves(child, f"{path}[{i}]")
    else:
        yield name, module


def _activation_keys(stages: list[_Stage]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for stage in stages:
        name, gain = _recognise(stage)
        found: dict[str, Any] = {"output_activation" if stage is stages[-1] else "activation": name}
        if setting := ACTIVATIONS[name].gain:
            found[setting.key] = gain
        for key, value in found.items():
            if keys.setdefault(key, value) != value:
                raise ValueError(
                    f"{key} is {value} after {stage.name} and {keys[key]} before it,"
                    " but a network has only one"
                )
    return keys


def _recognise(stage: _Stage) -> tuple[str, float | None]:
    """By values and not by class, since everyone writes a Sine of their own."""
    names = " then ".join(stage.followers)
    function = copy.deepcopy(nn.Sequential(*stage.followers.values())).to("cpu", torch.float64)
    steps = torch.logspace(-3, 5, 60, dtype=torch.float64, device="cpu")
    tiny = 2.0**-60
    points = torch.cat((steps.new_tensor([0, tiny]), steps, -steps))
    x = torch.stack([points.roll(i) for i in range(stage.linear.out_features)], dim=1)
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            y = function(x.clone())
    except Exception as error:
        raise ValueError(f"{names} is no activation: it raises {error!r}") from error

    if isinstance(y, Tensor) and y.shape == x.shape:
        at_zero, at_tiny = y[:2, 0].tolist()
        for name, activation in ACTIVATIONS.items():
            setting = activation.gain
            gain = setting.from_values(at_zero, (at_tiny - at_zero) / tiny) if setting else None
            if gain is None or 0 < gain < math.inf:
                gain = gain and float(f"{gain:.15g}")
                if torch.allclose(y.double(), activation_layer(name, gain)(x), 1e-6, 1e-7):
                    return name, gain
    raise ValueError(
        f"{names} computes none of the activations {', '.join(ACTIVATIONS)}. LeakyReLU must have"
        " the slope 0.01, and Dropout must be in eval() mode"
    )
