"""An export as a safetensors file, and the model in one or in a checkpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusefield import Trainer
from fusefield.errors import CheckpointError
from fusefield.modules import Module
from fusefield.radiance import RadianceField
from fusefield.tasks import capture_defaults
from fusefield.tasks.capture_target import new_trainer
from fusefield.tasks.captures.orbit import Orbit
from fusefield.tasks.exporting.packing import BLOCK, DTYPES, Packed, unpack
from fusefield.tasks.saved_runs import SavedRun, header_of, load_trainer, reading, restore_trainer
from fusefield.tasks.team import Team
from fusefield.training import checkpoint, checkpoint_file
from fusefield.training.checkpoint_file import EXPORT_FORMAT, Reader

_ONLY_FOR_TRAINING = ("grid.occs",)


def export_dtype(path: Path) -> str | None:
    """None for a checkpoint."""
    with reading(path), checkpoint_file.reading(path) as file:
        return _dtype_of(file) if file.format == EXPORT_FORMAT else None


def modules_of(model: nn.Module) -> dict[str, Module]:
    """Those with parameters, by the name that the state dict has for these."""
    return {
        f"{name}.params".lstrip("."): module
        for name, module in model.named_modules()
        if isinstance(module, Module) and module.params.numel()
    }


def write_export(
    path: Path, source: Path, model: nn.Module, packed: Mapping[str, Packed], dtype: str
) -> None:
    """`source` is the checkpoint, and `packed` the parameters of `modules_of(model)`."""
    saved = SavedRun.find(source)
    is_radiance = isinstance(model, RadianceField)
    description = {} if is_radiance else header_of(source).description()
    if saved:  # the file is meant for others, who need not learn of this machine's folders
        data = saved.experiment["data"] | {"path": Path(saved.experiment["data"]["path"]).name}
        public = replace(saved, experiment=saved.experiment | {"data": data})
        description["metadata"] = public.to_metadata()
    tensors = {f"{name}/{key}": each[key] for name, each in packed.items() for key in each}
    for name, tensor in _others(model).items():
        is_mask = tensor.dtype is torch.bool
        tensors[name] = torch.from_numpy(np.packbits(tensor.cpu().numpy())) if is_mask else tensor
    checkpoint_file.write(path, description | {"dtype": dtype}, tensors, EXPORT_FORMAT)


def load_model(path: Path, device: torch.device) -> nn.Module:
    """Of a checkpoint, with the averaged weights if its optimizer keeps any."""
    saved = SavedRun.find(path)
    capture = saved if saved and isinstance(saved.domain, Orbit) else None
    if export_dtype(path):
        with reading(path), checkpoint_file.reading(path) as file:
            return _exported_model(file, capture, device)
    if capture:
        trainer = new_trainer(capture.experiment, capture.experiment["seed"], Team(device))
        restore_trainer(trainer, path)
    else:
        trainer = load_trainer(path, device)
    return _for_inference(trainer)


def _for_inference(trainer: Trainer) -> nn.Module:
    model: nn.Module = trainer.model
    with trainer.inference_weights():
        averaged = [each.detach().clone() for each in model.parameters()]
    for each, values in zip(model.parameters(), averaged, strict=True):
        each.data = values
    return model.requires_grad_(False).eval()


def _exported_model(file: Reader, capture: SavedRun | None, device: torch.device) -> nn.Module:
    """Allocates no more parameters than the file holds."""
    model: nn.Module
    if capture:
        specs = capture_defaults.parse_sections(capture.experiment)
        names = ("geometry.params", "colour.params")
        state = {n: _weights(file, n, spec.n_params) for n, spec in zip(names, specs, strict=True)}
        model = RadianceField(capture.experiment, capture.experiment["seed"]).to(device)
    else:
        header = checkpoint.parse_header(file.description)
        n_params = header.spec.n_params
        state = {"params": _weights(file, "params", n_params)} if n_params else {}
        model = header.new_model(device)
    for name, module in modules_of(model).items():
        values = state[name] if name in state else _weights(file, name, len(module.params))
        module.params.data.copy_(values)
    for name, own in _others(model).items():
        own.copy_(_other(file, name, own))
    return model.requires_grad_(False).eval()


def _others(model: nn.Module) -> dict[str, Tensor]:
    """Such as the occupied cells of a radiance field."""
    skipped = {*modules_of(model), *_ONLY_FOR_TRAINING}
    return {
        name: each
        for name, each in model.state_dict().items()
        if name not in skipped and isinstance(each, Tensor) and each.numel()
    }


def _other(file: Reader, name: str, own: Tensor) -> Tensor:
    if own.dtype is not torch.bool:
        return _tensor(file, name, own.dtype, tuple(own.shape))
    bits = _tensor(file, name, torch.uint8, (math.ceil(own.numel() / 8),))
    return torch.from_numpy(np.unpackbits(bits.numpy(), count=own.numel())).view(own.shape)


def _weights(file: Reader, name: str, n_params: int) -> Tensor:
    dtype = _dtype_of(file)
    if dtype != "int8":
        return _tensor(file, f"{name}/values", getattr(torch, dtype), (n_params,))
    places = _tensor(file, f"{name}/kept_blocks", torch.int32, (None,))
    n_blocks, n_kept = math.ceil(n_params / BLOCK), len(places)
    if n_kept and not (places[0] >= 0 and places[-1] < n_blocks and (places.diff() > 0).all()):
        raise CheckpointError(f"its tensor {name}/kept_blocks does not fit its configuration")
    packed = {
        "codes": _tensor(file, f"{name}/codes", torch.int8, (n_blocks - n_kept, BLOCK)),
        "scales": _tensor(file, f"{name}/scales", torch.float16, (n_blocks - n_kept, 1)),
        "kept": _tensor(file, f"{name}/kept", torch.float16, (n_kept, BLOCK)),
    }
    return unpack(packed | {"kept_blocks": places})[:n_params]


def _tensor(file: Reader, name: str, dtype: torch.dtype, shape: tuple[int | None, ...]) -> Tensor:
    """A length of None may be any."""
    if name not in file.checksums:
        raise CheckpointError(f"it lacks the tensor {name}")
    found = file.tensor(name)
    fits = found.dim() == len(shape) and all(
        wanted in (None, length) for wanted, length in zip(shape, found.shape, strict=False)
    )
    if found.dtype is not dtype or not fits:
        raise CheckpointError(
            f"its tensor {name} is {checkpoint.describe(found)}, but its configuration needs"
            f" {dtype} of shape {shape}"
        )
    return found


def _dtype_of(file: Reader) -> str:
    dtype: Any = file.description.get("dtype")
    if dtype not in DTYPES:
        raise CheckpointError(f"its dtype must be one of {', '.join(DTYPES)}")
    return str(dtype)
