"""Checked access to one optimizer's part of a tiny-cuda-nn snapshot."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fusefield.config.section import FLOAT32_MAX

HALF, FLOAT, UINT32 = "<f2", "<f4", "<u4"

_LIKELY_CAUSE = "the snapshot is probably from another model or optimizer"


def to_bytes(tensor: Tensor, dtype: str) -> bytes:
    with np.errstate(over="ignore"):  # as on a GPU, what half cannot hold becomes infinite
        return tensor.detach().cpu().numpy().astype(dtype).tobytes()


class Node:
    """Errors are ValueErrors that name the key's path."""

    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{path} is {reprlib.repr(values)}, but must be an object")
        self._values: Mapping[Any, Any] = values
        self._path = path

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def child(self, key: str) -> Node:
        return Node(self._get(key), f"{self._path}.{key}")

    def children(self, key: str, count: int) -> list[Node]:
        items = self._list(key, count)
        return [Node(item, f"{self._path}.{key}[{i}]") for i, item in enumerate(items)]

    def count(self, key: str) -> int:
        value = self._get(key)
        if isinstance(value, bool) or not isinstance(value, int) or not 0 <= value < 2**62:
            raise self._error(key, "be an integer of at least 0")
        return value

    def real(self, key: str) -> float:
        if not _is_rate(self._get(key)):
            raise self._error(key, "be a finite number of at least 0")
        return float(self._get(key))

    def reals(self, key: str, count: int) -> list[float]:
        items = self._list(key, count)
        if not all(map(_is_rate, items)):
            raise self._error(key, "hold finite numbers of at least 0")
        return [float(item) for item in items]

    def array(self, key: str, length: int, *dtypes: str) -> Tensor:
        """In whichever of `dtypes` fits the leaf's size. Integers come as int64."""
        data = self._bytes(key)
        sizes = {length * np.dtype(dtype).itemsize: dtype for dtype in dtypes}
        if len(data) not in sizes:
            raise ValueError(
                f"{self._path}.{key} has {len(data)} bytes, but {length} values take "
                f"{' or '.join(map(str, sizes))}: {_LIKELY_CAUSE}"
            )
        values = np.frombuffer(data, sizes[len(data)])
        return torch.from_numpy(values.astype(np.int64) if dtypes == (UINT32,) else values.copy())

    def _bytes(self, key: str) -> bytes:
        value = self._get(key)
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        listed = value.get("bytes") if isinstance(value, Mapping) else None
        if isinstance(listed, list) and all(type(b) is int and 0 <= b < 256 for b in listed):
            return bytes(listed)
        raise self._error(key, 'be binary, or an object with a list of "bytes" from 0 to 255')

    def _list(self, key: str, count: int) -> list[Any]:
        items = self._get(key)
        if not isinstance(items, list | tuple) or len(items) != count:
            raise self._error(key, f"be a list of {count}, one for each child of the Composite")
        return list(items)

    def _get(self, key: str) -> Any:
        if key not in self._values:
            raise ValueError(f"{self._path}.{key} is missing: {_LIKELY_CAUSE}")
        return self._values[key]

    def _error(self, key: str, requirement: str) -> ValueError:
        found = reprlib.repr(self._values[key])
        return ValueError(f"{self._path}.{key} is {found}, but must {requirement}")


def _is_rate(value: object) -> bool:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_number and 0 <= value <= FLOAT32_MAX  # type: ignore[operator]
