"""Which optimizer configuration each of a model's parameters gets."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

import torch

from fusefield.config.json_copy import json_copy
from fusefield.errors import ConfigError
from fusefield.specs.optimizer import OptimizerSpec, parse_optimizer

REST = ""  # the part of all parameters that no name covers


def parse_parts(
    model: torch.nn.Module, optimizer_config: Mapping[str, Any], parts: object
) -> dict[str, OptimizerSpec]:
    specs = {REST: parse_optimizer(optimizer_config)}
    if not isinstance(parts, Mapping):
        raise TypeError(f"parts is {parts!r}, but must be a dict of names and optimizer settings")
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    names += [name for name, _ in model.named_parameters(remove_duplicate=False)]
    for name, settings in parts.items():
        if name not in names:
            close = difflib.get_close_matches(str(name), names, n=3, cutoff=0)
            raise ConfigError(
                f"parts has {name!r}, but the model has no submodule or parameter of that name;"
                f" the closest are {', '.join(map(repr, close))}"
            )
        path = f"parts.{name}"
        if isinstance(settings, Mapping) and "otype" not in settings:
            settings = _with_innermost(json_copy(optimizer_config, "optimizer"), settings, path)
        specs[name] = parse_optimizer(settings, path)
    return specs


def parts_of_parameters(
    model: torch.nn.Module, parts: Mapping[str, OptimizerSpec]
) -> dict[torch.Tensor, str]:
    """The longest name that covers a parameter counts, under any of its own names."""
    chosen: dict[torch.Tensor, str] = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        covering = (part for part in parts if f"{name}.".startswith(f"{part}."))
        chosen[param] = max((chosen.get(param, REST), *covering), key=len)
    return chosen


def _with_innermost(config: dict[str, Any], keys: Mapping[str, Any], path: str) -> dict[str, Any]:
    nested = config.get("nested")
    if isinstance(nested, list):
        raise ConfigError(f'{path} needs an "otype", as a Composite has no one innermost optimizer')
    return config | (
        {"nested": _with_innermost(nested, keys, path)} if nested is not None else dict(keys)
    )
