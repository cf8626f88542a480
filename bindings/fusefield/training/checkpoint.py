"""The checkpoint of one module and a configured loss: what it says, and its tensors."""

from __future__ import annotations

import json
import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusefield import optimizers
from fusefield.config.section import Section
from fusefield.errors import CheckpointError
from fusefield.modules import DTYPES, Encoding, Module, Network, NetworkWithInputEncoding
from fusefield.specs.loss import parse_loss
from fusefield.specs.model import ModelSpec, parse_encoding_model, parse_network_model
from fusefield.specs.optimizer import parse_optimizer
from fusefield.specs.text import spec_to_text
from fusefield.training.checkpoint_file import EXPORT_FORMAT, Reader, reading

FORMAT = 1
PARAMS = "params"
OPTIMIZER_PREFIX = "optimizer."
_KINDS = ("Encoding", "Network", "NetworkWithInputEncoding")
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
_DTYPE_NAMES: dict[torch.dtype | None, str] = {dtype: name for name, dtype in _DTYPES.items()}
_MAX_COUNT = 2**62
_MAX_METADATA_DEPTH = 64


@dataclass(frozen=True)
class Header:
    """All that a checkpoint holds but its tensors."""

    kind: str
    spec: ModelSpec  # with the configurations, and the active levels
    seed: int
    dtype: torch.dtype | None
    params_dtype: torch.dtype
    loss: dict[str, Any]
    optimizer: dict[str, Any]
    n_steps: int
    skipped_steps: int
    seed_counter: int
    learning_rate: float
    metadata: dict[str, Any]

    def description(self) -> dict[str, Any]:
        spec = self.spec
        model = {
            "kind": self.kind,
            "n_input_dims": spec.n_inputs,
            "n_output_dims": spec.n_outputs,
            "encoding": spec.encoding_config,
            "network": spec.network_config,
            "seed": self.seed,
            "dtype": _DTYPE_NAMES.get(self.dtype),
            "params_dtype": _DTYPE_NAMES[self.params_dtype],
            "active_levels": spec.n_active_levels,
        }
        if spec.encoding_config is None or _parse_model(self.kind, model) != spec:
            raise ValueError(
                "this model cannot be rebuilt from its configuration, so no checkpoint can hold"
                " it: construct it anew, and copy its params"
            )
        return {
            "model": model,
            "loss": self.loss,
            "optimizer": self.optimizer,
            "n_steps": self.n_steps,
            "skipped_steps": self.skipped_steps,
            "seed_counter": self.seed_counter,
            "learning_rate": self.learning_rate,
            "metadata": self.metadata,
        }

    def new_model(self, device: torch.device | str | None) -> Module:
        spec, last = self.spec, (self.seed, self.dtype)
        sizes = spec.n_inputs, spec.n_outputs
        model: Module
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.device(device):
            if self.kind == "Encoding":
                model = Encoding(spec.n_inputs, spec.encoding_config, *last)
            elif self.kind == "Network":
                model = Network(*sizes, spec.network_config, *last)
            else:
                configs = spec.encoding_config, spec.network_config
                model = NetworkWithInputEncoding(*sizes, *configs, *last)
        model.active_levels = spec.n_active_levels
        return model.to(device, self.params_dtype)


def read_header(path: str | os.PathLike[str]) -> Header:
    """Checks all but the tensors' values, which it does not read."""
    with reading(path) as file:
        return parse_header(file.description) if file.format == EXPORT_FORMAT else header_of(file)


def read_metadata(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Of a checkpoint of any format."""
    with reading(path) as file:
        if file.format == FORMAT:
            return header_of(file).metadata
        return dict(typed(file.description, "metadata", dict))


def header_of(file: Reader) -> Header:
    """After this, what the configuration allocates is no larger than what the file holds."""
    file.require_training_state()
    if file.format != FORMAT:
        raise CheckpointError(
            "it is from a Trainer whose loss is a function, and holds no code: construct the model"
            " and that Trainer, and call restore"
        )
    header = parse_header(file.description)
    spec = header.spec
    parse_loss(header.loss).check_width(spec.n_outputs)
    params = torch.empty(spec.n_params, dtype=torch.float32, device="meta")
    rule = optimizers.create(parse_optimizer(header.optimizer), len(params), spec.matrices, params)
    wide = torch.float64 if header.params_dtype is torch.float64 else torch.float32
    file.expect(tensors_of(params.new_empty(params.shape, dtype=wide), rule))
    return header


def parse_header(values: Mapping[str, Any]) -> Header:
    run = Section(values, "description")
    model, stored = run.child("model"), typed(values, "model", dict)
    kind = model.choice("kind", None, _KINDS)
    has_dtype = stored.get("dtype") is not None
    return Header(
        kind=kind,
        spec=_parse_model(kind, stored),
        seed=typed(stored, "seed", int),
        dtype=_DTYPES[model.choice("dtype", None, _DTYPES)] if has_dtype else None,
        params_dtype=_DTYPES[model.choice("params_dtype", None, _DTYPES)],
        loss=typed(values, "loss", dict),
        optimizer=typed(values, "optimizer", dict),
        n_steps=run.integer("n_steps", None, maximum=_MAX_COUNT),
        skipped_steps=run.integer("skipped_steps", None, maximum=_MAX_COUNT),
        seed_counter=run.integer("seed_counter", None, maximum=_MAX_COUNT),
        learning_rate=typed(values, "learning_rate", float),
        metadata=typed(values, "metadata", dict),
    )


def kind_of(model: Module) -> str:
    """The class of ours that computes the same, also for a subclass."""
    if model._spec.network is None:
        return "Encoding"
    return "Network" if isinstance(model, Network) else "NetworkWithInputEncoding"


def tensors_of(params: Tensor, rule: optimizers.Rule) -> dict[str, Tensor]:
    state = {OPTIMIZER_PREFIX + name: tensor for name, tensor in rule.state_dict().items()}
    return {PARAMS: params, **state}


def load_optimizer(file: Reader, rule: optimizers.Rule) -> None:
    """Into a rule that has not run yet. The host holds one tensor at a time."""
    for name, tensor in rule.state_dict().items():
        tensor.copy_(_state_tensor(file, OPTIMIZER_PREFIX + name))


def stored_state(file: Reader, prefix: str, rule: optimizers.Rule) -> dict[str, Tensor]:
    """The tensors behind `prefix`, which `rule.load_state_dict` is sure to take."""
    own = rule.state_dict()
    names = {name.removeprefix(prefix) for name in file.checksums if name.startswith(prefix)}
    if differing := sorted(names ^ own.keys()):
        owner = "the file" if differing[0] in names else "this Trainer"
        raise CheckpointError(
            f"it is from another kind of optimizer: only {owner} has {prefix}{differing[0]}"
        )
    stored = {name: _state_tensor(file, prefix + name) for name in own}
    for name, tensor in own.items():
        if (stored[name].dtype, stored[name].shape) != (tensor.dtype, tensor.shape):
            raise CheckpointError(
                f"it is from another optimizer: its {prefix}{name} is {describe(stored[name])},"
                f" and this Trainer's is {describe(tensor)}"
            )
    return stored


def describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} of shape {tuple(tensor.shape)}"


def require_same_model(stored: ModelSpec, own: ModelSpec, name: str) -> None:
    """Their active levels may differ."""
    trees = (json.loads(spec_to_text(s.with_active_levels(s.n_levels))) for s in (stored, own))
    if difference := _first_difference("kind", *trees):
        raise CheckpointError(f"it is from another model: in {name}, {difference}")


def _first_difference(key: str, stored: Any, own: Any) -> str | None:
    if isinstance(stored, dict) and isinstance(own, dict):
        found = (_first_difference(k, stored.get(k), own.get(k)) for k in {**stored, **own})
    elif isinstance(stored, list) and isinstance(own, list) and len(stored) == len(own):
        found = (_first_difference(key, a, b) for a, b in zip(stored, own, strict=True))
    elif stored == own or key == "otype":  # all types of network compute the same
        return None
    else:
        return f"{key} is {_in_short(stored)} in the file, and {_in_short(own)} here"
    return next(filter(None, found), None)


def _in_short(value: Any) -> str:
    if isinstance(value, list):
        return f"a list of {len(value)}"
    return "given" if isinstance(value, dict) else "left out" if value is None else repr(value)


def _state_tensor(file: Reader, name: str) -> Tensor:
    stored = file.tensor(name)
    # Counters go into indices. Those of 16 bits are unsigned.
    is_counter = stored.dtype in (torch.int32, torch.int64) and stored.numel() > 0
    if is_counter and not (stored.min() >= 0 and int(stored.max()) <= _MAX_COUNT):
        raise CheckpointError(f"its counter {name} is out of range")
    return stored


def checked_metadata(metadata: object) -> dict[str, Any]:
    """A copy, as it will come back from the file."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata is {reprlib.repr(metadata)}, but must be a dict")
    too_deep = ValueError(f"metadata is nested more than {_MAX_METADATA_DEPTH} deep")
    try:
        copy: dict[str, Any] = json.loads(json.dumps(metadata, default=_as_json))
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [copy]
    for _ in range(_MAX_METADATA_DEPTH):  # so that it loads from however deep a call
        children = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in children for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return copy


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic | Tensor):
        return value.tolist()
    raise TypeError(f"metadata holds a {type(value).__name__}, but must hold only JSON's values")


def _parse_model(kind: str, model: Mapping[str, Any]) -> ModelSpec:
    n_inputs, encoding = model.get("n_input_dims"), model.get("encoding")
    if kind == "Encoding":
        spec = parse_encoding_model(n_inputs, encoding)
    else:
        encoding = {"otype": "Identity"} if kind == "Network" else encoding
        n_outputs = model.get("n_output_dims")
        spec = parse_network_model(n_inputs, n_outputs, encoding, model.get("network"))
    Section(model, "description.model").real(
        "active_levels", None, minimum=0, maximum=spec.n_levels
    )
    return spec.with_active_levels(model["active_levels"])


def typed(values: Mapping[str, Any], key: str, kind: type) -> Any:
    value = values.get(key)
    if type(value) is not kind:
        raise CheckpointError(f"its {key} is {reprlib.repr(value)}, but must be a {kind.__name__}")
    return value
