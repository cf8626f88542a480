"""What a Trainer's checkpoint says about the run, and which tensors belong to that."""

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
from fusefield.training.checkpoint_file import Reader, reading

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
        return header_of(file)


def header_of(file: Reader) -> Header:
    """After this, what the configuration allocates is no larger than what the file holds."""
    values = file.description
    run = Section(values, "description")
    model, stored = run.child("model"), _typed(values, "model", dict)
    kind = model.choice("kind", None, _KINDS)
    has_dtype = stored.get("dtype") is not None
    header = Header(
        kind=kind,
        spec=_parse_model(kind, stored),
        seed=_typed(stored, "seed", int),
        dtype=_DTYPES[model.choice("dtype", None, _DTYPES)] if has_dtype else None,
        params_dtype=_DTYPES[model.choice("params_dtype", None, _DTYPES)],
        loss=_typed(values, "loss", dict),
        optimizer=_typed(values, "optimizer", dict),
        n_steps=run.integer("n_steps", None, maximum=_MAX_COUNT),
        skipped_steps=run.integer("skipped_steps", None, maximum=_MAX_COUNT),
        seed_counter=run.integer("seed_counter", None, maximum=_MAX_COUNT),
        learning_rate=_typed(values, "learning_rate", float),
        metadata=_typed(values, "metadata", dict),
    )
    spec = header.spec
    parse_loss(header.loss).check_width(spec.n_outputs)
    params = torch.empty(spec.n_params, dtype=torch.float32, device="meta")
    rule = optimizers.create(parse_optimizer(header.optimizer), len(params), spec.matrices, params)
    wide = torch.float64 if header.params_dtype is torch.float64 else torch.float32
    file.expect(tensors_of(params.new_empty(params.shape, dtype=wide), rule))
    return header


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
        stored = file.tensor(OPTIMIZER_PREFIX + name)
        # Counters go into indices. Those of 16 bits are unsigned.
        is_counter = stored.dtype in (torch.int32, torch.int64) and stored.numel() > 0
        if is_counter and not (stored.min() >= 0 and int(stored.max()) <= _MAX_COUNT):
            raise CheckpointError(f"its counter {OPTIMIZER_PREFIX}{name} is out of range")
        tensor.copy_(stored)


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
    count = Section(model, "description.model").integer("active_levels", None, 0, spec.n_levels)
    return spec.with_active_levels(count)


def _typed(values: Mapping[str, Any], key: str, kind: type) -> Any:
    value = values.get(key)
    if type(value) is not kind:
        raise CheckpointError(f"its {key} is {reprlib.repr(value)}, but must be a {kind.__name__}")
    return value
