"""The msgpack snapshots of tiny-cuda-nn's native Trainer. They hold no configuration."""

from __future__ import annotations

import gzip
import io
import os
import reprlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgpack
import torch
from torch import Tensor

from fusefield import optimizers
from fusefield.base.atomic_file import replacing
from fusefield.base.tensors import check_params
from fusefield.modules import Module
from fusefield.snapshots.node import FLOAT, HALF, Node, to_bytes
from fusefield.snapshots.optimizer_state import from_snapshot, to_snapshot
from fusefield.specs.mismatch import explain_size_mismatch
from fusefield.specs.model import ModelSpec
from fusefield.specs.releases import release_of
from fusefield.trainer import Trainer
from fusefield.training.pointwise import PointwiseTraining

_PARAMS_TYPES = {torch.float16: ("__half", HALF), torch.float32: ("float", FLOAT)}
# Our additions, which tiny-cuda-nn ignores.
_MASTER, _RELEASE = "master_params_binary", "trained_with"
_GZIP = b"\x1f\x8b"
# Far more than the state of nested optimizers takes, and than all else that instant-ngp stores.
_MAX_BYTES_PER_PARAM, _MAX_OTHER_BYTES = 256, 2**30


def save_snapshot(
    source: Module | Trainer,
    path: str | os.PathLike[str],
    *,
    include_optimizer: bool = False,
    dtype: torch.dtype = torch.float16,
) -> None:
    """Writes a snapshot that tiny-cuda-nn can load. `Trainer.save` stores more.

    Args:
        source: A module or a Trainer.
        path: The file. A failure leaves an older one as it was.
        include_optimizer: Adds a Trainer's optimizer state.
        dtype: That of the inference weights. The trained parameters are kept in float32 too.

    Example:
        >>> fusefield.save_snapshot(fusefield.Network(2, 1, {}), "field.msgpack")
    """
    model = _model_of(source)
    if dtype not in _PARAMS_TYPES:
        raise ValueError(f"dtype is {dtype!r}, but must be torch.float16 or torch.float32")
    params_type, encoding = _PARAMS_TYPES[dtype]
    master = model.params.detach().float()
    averaged = None
    if isinstance(source, Trainer):
        rule = _rule_of(source)
        averaged = rule.inference_params(master.to(rule.device))
    snapshot = {
        "n_params": master.numel(),
        "params_type": params_type,
        "params_binary": to_bytes(master if averaged is None else averaged, encoding),
        _RELEASE: release_of(model._spec),
    }
    if dtype is not torch.float32 or averaged is not None:
        snapshot[_MASTER] = to_bytes(master, FLOAT)
    if include_optimizer:
        if not isinstance(source, Trainer):
            raise TypeError("include_optimizer needs a Trainer, but source is a module")
        snapshot["optimizer"] = to_snapshot(rule, dtype)
    data = msgpack.packb(snapshot)
    with replacing(path) as draft:
        draft.write_bytes(data)


def load_snapshot(target: Module | Trainer, path: str | os.PathLike[str]) -> None:
    """Loads a snapshot of tiny-cuda-nn's or ours. On an error nothing changes.

    Args:
        target: A module or Trainer of the configuration that it was trained with. Either takes
            the inference weights, unless the snapshot has optimizer state: then a Trainer resumes.
        path: The file. It may be gzipped, as instant-ngp's `.ingp` is.

    Example:
        >>> fusefield.save_snapshot(fusefield.Network(2, 1, {}, seed=1), "field.msgpack")
        >>> model = fusefield.Network(2, 1, {}, seed=2)
        >>> fusefield.load_snapshot(model, "field.msgpack")
    """
    model = _model_of(target)
    try:
        snapshot = _unpack(_unzipped(Path(path).read_bytes(), model._spec.n_params))
        resumes = isinstance(target, Trainer) and "optimizer" in snapshot
        params = _read_params(snapshot, model._spec, resumes)
        if _RELEASE in snapshot or _MASTER not in snapshot:
            model._check_release(snapshot.get(_RELEASE))
        if isinstance(target, Trainer):
            rule, spec = _rule_of(target), model._spec
            if resumes:
                from_snapshot(rule, snapshot["optimizer"])
            else:
                start = params.to(rule.dtype)
                fresh = optimizers.create(rule.spec, spec.n_params, spec.matrices, start)
                rule.load_state_dict(fresh.state_dict())
    except ValueError as error:
        raise ValueError(f"{os.fspath(path)}: {error}") from None
    with torch.no_grad():
        model.params.copy_(params)


def _rule_of(trainer: Trainer) -> optimizers.Rule:
    if not isinstance(trainer._training, PointwiseTraining):
        raise TypeError("this Trainer's loss is a function, so pass its module instead")
    return trainer._training._rule


def _model_of(owner: object) -> Module:
    model = owner.model if isinstance(owner, Trainer) else owner
    if not isinstance(model, Module):
        raise TypeError(
            f"a snapshot holds one Fusefield module or Trainer, not a {type(owner).__name__}"
        )
    check_params(model.params, model._spec.n_params)
    return model


def _unzipped(data: bytes, n_params: int) -> bytes:
    if not data.startswith(_GZIP):
        return data
    limit = _MAX_BYTES_PER_PARAM * n_params + _MAX_OTHER_BYTES
    contents = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while piece := file.read(2**20):
                if contents.tell() + contents.write(piece) > limit:
                    raise ValueError(f"it unzips to over {limit:,} bytes, too many for this model")
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"this gzip file is damaged or cut short ({error})") from None
    return contents.getvalue()


def _unpack(data: bytes) -> Mapping[str, Any]:
    if data.startswith(b"PK"):
        raise ValueError("this is a zip archive, probably from torch.save, and not a snapshot")
    try:
        tree = msgpack.unpackb(data)
    except (ValueError, msgpack.UnpackException):
        raise ValueError("this is not a whole msgpack file") from None
    if isinstance(tree, dict) and "params_binary" not in tree:
        tree = tree.get("snapshot")  # instant-ngp stores it beside the configuration
    if not isinstance(tree, dict) or "params_binary" not in tree:
        raise ValueError("this msgpack file has no params_binary, so it is not a snapshot")
    return tree


def _read_params(snapshot: Mapping[str, Any], spec: ModelSpec, resumes: bool) -> Tensor:
    node = Node(snapshot, "snapshot")
    n_bytes = len(node._bytes("params_binary"))
    name = snapshot.get("params_type", "float" if n_bytes == 4 * spec.n_params else "__half")
    dtype = next((dtype for dtype, known in _PARAMS_TYPES.items() if known[0] == name), None)
    if dtype is None:
        raise ValueError(f"params_type is {reprlib.repr(name)}, but must be __half or float")
    n_found, remainder = divmod(n_bytes, dtype.itemsize)
    if remainder:
        raise ValueError(f"params_binary has {n_bytes} bytes, which is no whole number of {name}")
    if n_found != spec.n_params:
        raise ValueError(explain_size_mismatch(spec, n_found))

    weights = node.array("params_binary", n_found, _PARAMS_TYPES[dtype][1])
    if _MASTER in node:
        master = node.array(_MASTER, n_found, FLOAT)
        # Averaged weights are not the trained parameters, and predict better than they do.
        if resumes or torch.equal(master.to(dtype), weights):
            return master
    return weights.float()
