"""The checkpoint of any model: its state dict, the optimizer's state and the random generators."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fusefield.errors import CheckpointError
from fusefield.modules import Module
from fusefield.specs.text import spec_from_text, spec_to_text
from fusefield.training import checkpoint, checkpoint_file
from fusefield.training.checkpoint import describe, stored_state, typed
from fusefield.training.checkpoint_file import Reader
from fusefield.training.general.descent import Descent
from fusefield.training.general.loss_scale import LossScale
from fusefield.training.general.parameters import Parameters
from fusefield.training.general.parts import REST
from fusefield.training.seeds import SEED_BITS

FORMAT = 2


def save(descent: Descent, path: str | os.PathLike[str], metadata: dict[str, Any]) -> None:
    model, parameters, device = descent.model, descent.parameters, descent.device
    state = model.state_dict()
    own = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    trained = {
        n: parameters.trained[p] for n, p in model.named_parameters() if p in parameters.trained
    }
    tensors = {f"model.{name}": _storable(tensor) for name, tensor in own.items()}
    rules = {f"optimizer.{name}/": each.rule for name, each in trained.items()}
    rules |= {f"clock.{part}/": clock for part, clock in parameters.clocks.items()}
    for prefix, rule in rules.items():
        tensors |= {prefix + name: tensor for name, tensor in rule.state_dict().items()}
    tensors |= {
        f"master.{n}": each.values() for n, each in trained.items() if each.master is not None
    }
    tensors |= {"status": descent.guard.status, "loss_scale": descent.scale.state}
    tensors |= {f"generator.{kind}": each.get_state() for kind, each in _generators(device).items()}
    extra = {name: value for name, value in state.items() if name not in own}
    description = {
        "tensors": {name: describe(tensor) for name, tensor in own.items()},
        "extra_state": _as_json(extra),
        "modules": {name: spec_to_text(each._spec) for name, each in _ours(model).items()},
        "trained": list(trained),
        "parts": list(parameters.clocks),
        "n_steps": int(parameters.clocks[REST].n_steps),
        "seed_counter": int(descent.seed_counter) % 2**SEED_BITS,
        "rank": descent.ranks.rank if descent.ranks else 0,
        "metadata": metadata,
    }
    checkpoint_file.write(path, description, tensors, FORMAT)


def restore(descent: Descent, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads and checks all before it changes anything. Returns the metadata."""
    model, device, ranks = descent.model, descent.device, descent.ranks
    with checkpoint_file.reading(path) as file:
        stored = (_Stored if file.format == FORMAT else _StoredPointwise)(file, descent)
    if ranks:  # their buffers and generators may differ
        rules = [value for name, value in file.checksums.items() if name.startswith("optimizer.")]
        ranks.require_same(rules, "the checkpoint that they load", device)
    model.load_state_dict(stored.state)
    for module, count in stored.active_levels:
        module.active_levels = count
    descent.parameters, descent.scale = stored.parameters, stored.scale
    descent.guard.status.copy_(stored.status)
    descent.seed_counter.fill_(stored.seed_counter)
    descent.generation += 1
    for generator, state in stored.generators:
        generator.set_state(state)
    return stored.metadata


class _Stored:
    def __init__(self, file: Reader, descent: Descent) -> None:
        values, model, device = file.description, descent.model, descent.device
        self.state = _stored_model(file, model)
        self.active_levels = _stored_levels(typed(values, "modules", dict), model)
        self.parameters = _stored_parameters(file, descent)
        self.status = _like(descent.guard.status, file, "status")
        self.scale = LossScale(_like(descent.scale.state, file, "loss_scale"), device)
        self.seed_counter = typed(values, "seed_counter", int) % 2**SEED_BITS
        self.metadata: dict[str, Any] = typed(values, "metadata", dict)
        # With another rank's generators, this one would draw the same samples as that.
        is_own = not descent.ranks or descent.ranks.rank == values.get("rank")
        self.generators = [
            (generator, _like(generator.get_state(), file, f"generator.{kind}"))
            for kind, generator in _generators(device).items()
            if is_own and f"generator.{kind}" in file.checksums
        ]


class _StoredPointwise(_Stored):
    """What a Trainer with a configured loss wrote, for one whose model is that module."""

    def __init__(self, file: Reader, descent: Descent) -> None:
        header, model = checkpoint.header_of(file), descent.model
        if not isinstance(model, Module):
            raise CheckpointError(
                f"it is from another model: it holds one {header.kind}, and this Trainer has a"
                f" {type(model).__name__}"
            )
        checkpoint.require_same_model(header.spec, model._spec, "the model")
        self.state = model.state_dict()
        self.state["params"] = params = file.tensor(checkpoint.PARAMS)
        self.active_levels = [(model, header.spec.n_active_levels)]
        self.parameters = Parameters(model, descent.parameters.specs, descent.device)
        trained = self.parameters.of(model.params)
        state = stored_state(file, checkpoint.OPTIMIZER_PREFIX, trained.rule)
        trained.rule.load_state_dict(state)
        if trained.master is not None:
            trained.master.copy_(params)
        for name, tensor in self.parameters.clocks[trained.part].state_dict().items():
            if not tensor.dim() and name in state:  # counts and rates
                tensor.copy_(state[name])
        self.status = torch.tensor([1, header.skipped_steps, 0], device="cpu")
        self.scale, self.generators = LossScale(None, descent.device), []
        self.seed_counter, self.metadata = header.seed_counter, header.metadata


def _stored_model(file: Reader, model: torch.nn.Module) -> dict[str, Any]:
    described, extra = (typed(file.description, key, dict) for key in ("tensors", "extra_state"))
    state = model.state_dict()
    _require_same_names(described | extra, state, "model")
    for name, own in state.items():
        found = describe(own) if isinstance(own, Tensor) else "no tensor"
        if described.get(name, "no tensor") != found:
            raise CheckpointError(
                f"it is from another model: {name} is {described.get(name, 'no tensor')} in the"
                f" file, and {found} here"
            )
    for name, own in state.items():
        if name in described:
            stored = _like(_storable(torch.empty_like(own, device="meta")), file, f"model.{name}")
            state[name] = stored.view(own.dtype).view(own.shape)
        else:
            state[name] = extra[name]
    return state


def _stored_levels(texts: dict[str, Any], model: torch.nn.Module) -> list[tuple[Module, float]]:
    modules, levels = _ours(model), []
    _require_same_names(texts, modules, "model")
    for name, module in modules.items():
        spec = spec_from_text(typed(texts, name, str))
        checkpoint.require_same_model(spec, module._spec, name or "the model")
        levels.append((module, spec.n_active_levels))
    return levels


def _stored_parameters(file: Reader, descent: Descent) -> Parameters:
    parameters = Parameters(descent.model, descent.parameters.specs, descent.device)
    parts = dict.fromkeys(map(str, typed(file.description, "parts", list)))
    _require_same_names(parts, parameters.clocks, "choice of parts")
    for part, clock in parameters.clocks.items():
        clock.load_state_dict(stored_state(file, f"clock.{part}/", clock))
    params = dict(descent.model.named_parameters())
    for name in map(str, typed(file.description, "trained", list)):
        if name not in params:
            raise CheckpointError(
                f"it is from another model: {name} is no parameter of its own here"
            )
        trained = parameters.of(params[name])
        trained.rule.load_state_dict(stored_state(file, f"optimizer.{name}/", trained.rule))
        if trained.master is not None:
            trained.master.copy_(_like(trained.master, file, f"master.{name}"))
    return parameters


def _require_same_names(stored: Mapping[str, Any], own: Mapping[str, Any], what: str) -> None:
    for name in (*own, *stored):
        if (name in own) != (name in stored):
            owner = "this Trainer" if name in own else "the file"
            raise CheckpointError(f"it is from another {what}: only {owner} has {name}")


def _like(wanted: Tensor, file: Reader, name: str) -> Tensor:
    stored = file.tensor(name)
    if describe(stored) != describe(wanted):
        raise CheckpointError(f"its {name} is {describe(stored)}, but must be {describe(wanted)}")
    return stored


def _storable(tensor: Tensor) -> Tensor:
    """As bytes, if NumPy does not know its type."""
    if tensor.dtype in checkpoint_file.TYPE_CODES:
        return tensor
    return tensor.contiguous().view(-1).view(torch.uint8)


def _as_json(extra: dict[str, Any]) -> dict[str, Any]:
    for name, value in extra.items():
        try:
            is_kept = checkpoint.checked_metadata({name: value})[name] == value
        except (TypeError, ValueError, RuntimeError):
            is_kept = False
        if is_kept is not True:
            raise TypeError(
                f"the model's {name} is a {type(value).__name__}, but a checkpoint holds only"
                " tensors and JSON's values, so that loading it runs no code"
            )
    return extra


def _ours(model: torch.nn.Module) -> dict[str, Module]:
    return {name: each for name, each in model.named_modules() if isinstance(each, Module)}


def _generators(device: torch.device) -> dict[str, torch.Generator]:
    on_gpu = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
    return {"cpu": torch.default_generator, **on_gpu}
