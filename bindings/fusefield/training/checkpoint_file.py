"""A safetensors file with a format version, a description in JSON and checksums over all of it.

docs/checkpoints.md defines the format. Tensors pass through NumPy, since safetensors' PyTorch
reader opens the path twice, and could meet two files while a run is saving.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import reprlib
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from fusefield.base.atomic_file import replacing
from fusefield.errors import CheckpointError, ConfigError

NEWEST_FORMAT = 3
EXPORT_FORMAT = 3
MAX_DESCRIPTION_BYTES = 2**23
_MAX_HEADER_BYTES = 2**25  # escapes can double the description, and the tensors' list follows
_FORMAT, _DESCRIPTION, _CHECKSUM = "fusefield_format", "description", "description_sha256"
_TENSOR_CHECKSUMS = "tensor_sha256"
TYPE_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
}


def write(
    path: str | os.PathLike[str],
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    version: int,
) -> None:
    arrays = {name: each.detach().cpu().contiguous().numpy() for name, each in tensors.items()}
    checksums = {name: _sha256(array) for name, array in arrays.items()}
    text = json.dumps({**description, _TENSOR_CHECKSUMS: checksums}, separators=(",", ":"))
    if len(text) > MAX_DESCRIPTION_BYTES:
        raise ValueError(
            f"configuration and metadata take {len(text):,} bytes as JSON;"
            f" the limit is {MAX_DESCRIPTION_BYTES:,}"
        )
    entries = {_FORMAT: str(version), _DESCRIPTION: text, _CHECKSUM: _sha256(text.encode())}
    with replacing(path) as draft:
        try:
            save_file(arrays, draft, entries)
        except SafetensorError as error:
            found = re.search(r"(?:os error|code:) (\d+)", str(error))
            if found is None:
                raise OSError(str(error)) from None
            raise OSError(int(found[1]), os.strerror(int(found[1]))) from None


class Reader:
    """An open file whose version is ours and whose description is as it was written."""

    def __init__(self, file: Any) -> None:
        self._file = file
        entries = file.metadata() or {}
        self.format = _checked_format(entries.get(_FORMAT))
        text = entries.get(_DESCRIPTION, "")
        self.checksum = _sha256(text.encode())
        if entries.get(_CHECKSUM) != self.checksum:
            raise CheckpointError("it is damaged or altered: the description fails its checksum")
        try:
            self.description = json.loads(text)
            self.checksums = dict(self.description[_TENSOR_CHECKSUMS])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise CheckpointError("its description is not that of a checkpoint") from None

    def require_training_state(self) -> None:
        if self.format == EXPORT_FORMAT:
            raise CheckpointError(
                "it is an export, which holds only weights and cannot be trained on: load it with"
                " fusefield.exports.load_field"
            )

    def expect(self, expected: Mapping[str, Tensor]) -> None:
        """Raises unless the file has tensors of just these names, types and shapes."""
        names = set(self._file.keys())
        if names != expected.keys():
            lacking, spare = sorted(expected.keys() - names), sorted(names - expected.keys())
            raise CheckpointError(
                f"its tensors do not fit its configuration: it lacks {reprlib.repr(lacking)}"
                f" and has {reprlib.repr(spare)}"
            )
        for name, tensor in expected.items():
            found = self._type_and_shape(name)
            wanted = TYPE_CODES[tensor.dtype], list(tensor.shape)
            if found != wanted:
                raise CheckpointError(
                    f"its tensor {name} is {found[0]} of shape {reprlib.repr(found[1])},"
                    f" but its configuration needs {wanted[0]} of shape {wanted[1]}"
                )

    def _type_and_shape(self, name: str) -> tuple[str, list[int]]:
        """A slice in a traceback would keep the file mapped, and Windows from replacing it."""
        stored = self._file.get_slice(name)
        return stored.get_dtype(), stored.get_shape()

    def tensor(self, name: str) -> Tensor:
        if self._file.get_slice(name).get_dtype() not in TYPE_CODES.values():
            raise CheckpointError(f"it is damaged or altered: the tensor {name} has another type")
        array = self._file.get_tensor(name)
        if _sha256(array) != self.checksums.get(name):
            raise CheckpointError(f"it is damaged or altered: the tensor {name} fails its checksum")
        return torch.from_numpy(array)


@contextlib.contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[Reader]:
    """What is found wrong within the block becomes a CheckpointError that names the file."""
    name = os.fspath(path)
    try:
        _check_start(Path(name))
        with safe_open(name, framework="np") as file:
            yield Reader(file)
    except SafetensorError as error:
        cause = str(error)[:200]
        raise CheckpointError(f"cannot load {name}: it is truncated or damaged ({cause})") from None
    except (CheckpointError, ConfigError) as error:
        raise CheckpointError(f"cannot load {name}: {error}") from None


def _check_start(path: Path) -> None:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # a pipe would keep us waiting
        raise CheckpointError("it is not a regular file")
    with path.open("rb") as file:
        start = file.read(9)
    n_header_bytes = int.from_bytes(start[:8], "little")
    if len(start) < 9:
        raise CheckpointError(f"it is truncated: it has only {len(start)} bytes")
    if start.startswith(b"PK\x03\x04"):
        raise CheckpointError("it is a zip archive, probably from torch.save")
    if not start.endswith(b"{") or n_header_bytes > _MAX_HEADER_BYTES:
        raise CheckpointError("it is damaged, or not a safetensors file from Trainer.save")
    if 8 + n_header_bytes > status.st_size:
        raise CheckpointError("it is truncated: it ends within its header")


def _checked_format(version: str | None) -> int:
    if version is None:
        raise CheckpointError("it is a safetensors file, but not from Trainer.save")
    if not re.fullmatch(r"[1-9][0-9]{0,8}", version):
        raise CheckpointError(f"it is damaged or altered: its format is {reprlib.repr(version)}")
    if int(version) > NEWEST_FORMAT:
        raise CheckpointError(
            f"it is of the newer format {version}, and this release reads up to format"
            f" {NEWEST_FORMAT}: upgrade Fusefield"
        )
    return int(version)


def _sha256(data: bytes | np.ndarray[Any, Any]) -> str:
    return hashlib.sha256(data if isinstance(data, bytes) else data.reshape(-1).data).hexdigest()
