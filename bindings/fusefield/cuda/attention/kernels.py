"""Launches of src/kernels/attention_*.cu, for tensors [sets, rows, size] that are not empty."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.base.tensors import ALIGNMENT
from fusefield.cuda import nvrtc_library
from fusefield.cuda.attention.tiles import float8_tiles, key_tiles
from fusefield.cuda.device import Device
from fusefield.cuda.launch import CUDA_TYPES, RING_BYTES, ceil_div, template
from fusefield.cuda.planning.single import THREADS, launch

OWNED_ROWS = 128  # of a block
MAX_SIZE = 128
FLOAT8 = torch.float8_e4m3fn
_SPARE_REGISTERS = 40  # for addresses, counters and statistics
_MAX_REGISTERS = 240
_BLOCKS_PER_MULTIPROCESSOR = 4  # that the queries are split for, so that the last wave is short


class _Term(NamedTuple):
    """As in attention_sums.cu."""

    weight: str
    place: int

    @property
    def pulls(self) -> bool:
        return self.weight.startswith("of_")

    @property
    def drifts(self) -> bool:
        return "moving" in self.weight


def serves(gpu: Device, q: Tensor, v: Tensor, storage: torch.dtype) -> bool:
    arch = gpu.limits.arch
    if storage is FLOAT8:
        has_type = arch > 89 or (
            arch == 89 and nvrtc_library.release() >= nvrtc_library.FIRST_WITH_FLOAT8_ON_ADA
        )
    else:
        has_type = storage is torch.float16 or (storage is torch.bfloat16 and arch >= 80)
    return has_type and max(q.shape[2], v.shape[2]) <= MAX_SIZE and q.numel() * v.numel() > 0


class AttentionKernels:
    """Operands are rounded to `storage`, and results have the types of the tensors as given."""

    def __init__(
        self,
        gpu: Device,
        tensors: Sequence[Tensor],
        scale: float,
        storage: torch.dtype,
        normalisers: Tensor,
        chosen: Tensor,
    ) -> None:
        self._is_float8 = storage is FLOAT8
        if self._is_float8:  # its kernel reads 16 bits
            storage = torch.float16 if tensors[0].dtype is torch.float16 else torch.bfloat16
        self._gpu, self._given, self._scale, self._storage = gpu, tensors, scale, storage
        self._tiles: dict[int, Tensor] = {}  # by their number of rows
        self._normalisers, self._chosen, self._means = normalisers, chosen, normalisers[:0]
        self._operands = dict(zip("qkv", map(self._operand, tensors), strict=True))
        self._units: dict[str, Tensor] = {}
        self._n_sets, self._n_queries, self._key_size = self._operands["q"].shape
        _, self._n_keys, self._value_size = self._operands["v"].shape

    def forward(self) -> Tensor:
        """It also fills `normalisers` and `chosen`, except in FP8."""
        q, _, v = self._given
        if top_k := self._chosen.shape[2]:
            self._launch("choose", (), self._key_size // 4 + 3 * top_k, 1)
        results = q.new_empty((self._n_sets, self._n_queries, self._value_size))
        n_held, types = self._key_size // 4 + self._value_size // 2, (CUDA_TYPES[q.dtype],)
        if self._is_float8:
            self._tiles[64], *units = float8_tiles(self._operands["k"], self._operands["v"], 64)
            named = dict(results=results, key_units=units[0], value_units=units[1])
            self._launch("float8", types, n_held, 1.25, **named)
        else:
            self._launch("forward", types, n_held, 1.5, results=results)
        return results[..., : v.shape[2]].contiguous()

    def backward(
        self, upstream: Tensor, results: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of q, k and v, each if `wanted`."""
        self._take("g", upstream)
        self._means = self._normalisers.new_empty((1, *self._normalisers.shape[1:]))
        self._launch("means", (False,), 0, 0, results=_matrices(self._operand(results)))
        terms = [_Term("of_score", 0)], [_Term("of_score", 0)], [_Term("p", 1)]
        return self._gradients(terms, wanted, self._given)

    def second_order(
        self, upstream: Tensor, directions: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Those of `directions` · dL_dq by q, k, v and `upstream`, each if `wanted`."""
        self._take("g", upstream)
        self._take("u", directions)
        self._means = self._normalisers.new_empty((3, *self._normalisers.shape[1:]))
        n_held = self._key_size // 2 + self._value_size // 4
        self._launch("means", (True,), n_held, 3, results=_matrices(None))
        moving, of_moving = _Term("moving_p", 1), _Term("of_moving_score", 0)
        terms = [of_moving], [of_moving, _Term("of_score", 2)], [moving], [moving]
        return self._gradients(terms, wanted, (*self._given, upstream))

    def _operand(self, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(self._storage)
        if n_missing := -tensor.shape[2] % (32 if self._is_float8 else 16):
            tensor = pad(tensor, (0, n_missing))
        starts = tensor.data_ptr(), *(2 * stride for stride in tensor.stride()[:2])
        if tensor.stride(2) == 1 and starts[0] and not any(each % ALIGNMENT for each in starts):
            return tensor
        return tensor.new_empty(tensor.shape).copy_(tensor)

    def _take(self, name: str, gradient: Tensor) -> None:
        """A wider one is first brought into float16's range."""
        if self._storage is torch.float16 and gradient.dtype is not torch.float16:
            unit = torch.exp2(_longest_row(gradient, torch.inf).clamp(min=1e-30).log2().ceil() - 8)
            self._units[name], gradient = unit, gradient / unit
        self._operands[name] = self._operand(gradient)

    def _gradients(
        self, terms: Sequence[list[_Term]], wanted: Sequence[bool], tensors: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Each is the sum of its terms. The second and the third are sums over queries."""
        longest = None
        if self._storage is torch.float16:
            names = [name for name in "kvgu" if name in self._operands]
            longest = torch.stack([_longest_row(self._operands[name], 2) for name in names])
        found: list[Tensor | None] = [None] * len(terms)
        for owns_keys, numbers in ((False, (0, 3)), (True, (1, 2))):
            jobs = [(i, term) for i in numbers if i < len(terms) and wanted[i] for term in terms[i]]
            sums = self._sums([term for _, term in jobs], owns_keys, longest)
            for (i, _), total in zip(jobs, sums, strict=True):
                found[i] = total if (earlier := found[i]) is None else earlier + total
        for i, like in enumerate(tensors):
            if (gradient := found[i]) is not None:
                for name, unit in self._units.items():
                    gradient = gradient if (name, i) == ("g", 3) else gradient * unit
                found[i] = gradient[..., : like.shape[2]].to(like.dtype).contiguous()
        return found

    def _sums(self, terms: list[_Term], owns_keys: bool, longest: Tensor | None) -> list[Tensor]:
        if not terms:
            return []
        sizes = [self._value_size if term.place == 1 else self._key_size for term in terms]
        pulls, drifts = any(t.pulls for t in terms), any(t.drifts for t in terms)
        n_owned = self._key_size * (1 + (drifts and not owns_keys)) + self._value_size * pulls
        n_held, n_tiles = n_owned // 4 + sum(sizes) // 2, 1 + pulls + drifts + len(terms) / 2
        if len(terms) > 1 and _registers(n_held, n_tiles, 32) > _MAX_REGISTERS:
            return [total for term in terms for total in self._sums([term], owns_keys, longest)]
        n_rows, n_splits, dtype = self._n_queries, 1, self._given[0].dtype
        if owns_keys:
            n_blocks = _BLOCKS_PER_MULTIPROCESSOR * self._gpu.limits.n_multiprocessors
            n_splits = n_blocks // (self._n_sets * ceil_div(self._n_keys, OWNED_ROWS))
            n_splits = max(min(n_splits, self._n_queries // OWNED_ROWS), 1)
            n_rows, dtype = self._n_keys, torch.float32
        parts = [
            self._means.new_empty((self._n_sets, n_splits, n_rows, size), dtype=dtype)
            for size in sizes
        ]
        types = [template("Term", f"Weight::{term.weight}", term.place) for term in terms]
        has_directions = drifts or any(term.place == 2 for term in terms)
        self._launch(
            "sums",
            (owns_keys, CUDA_TYPES[dtype], *types),
            n_held,
            n_tiles,
            (n_rows, n_splits),
            (36 + 2 * self._key_size * has_directions) * owns_keys,
            **dict(zip(("first", "second", "third"), [*parts, None, None], strict=False)),
            longest=longest,
            n_splits=n_splits,
        )
        return [part.sum(1) if n_splits > 1 else part[:, 0] for part in parts]

    def _launch(
        self,
        name: str,
        types: Sequence[str | int],
        n_held: int,
        n_tiles: float,
        owned: tuple[int, int] | None = None,
        extra_row_bytes: int = 0,
        /,
        **arguments: Any,
    ) -> None:
        """A thread has `n_held` registers in use throughout, and `n_tiles` of sums for each tile.

        `owned` is the number of rows that groups own, and how often; by default the queries, once.
        Only streamed queries have `extra_row_bytes`.
        """
        n_rows = 64 if _registers(n_held, n_tiles, 64) <= _MAX_REGISTERS else 32
        sizes = [size >> self._is_float8 for size in (self._key_size, self._value_size)]
        stage_bytes = n_rows * (2 * sum(sizes) + extra_row_bytes)
        n_stages = min((self._gpu.limits.shared_bytes - RING_BYTES) // stage_bytes, 2)
        if n_tiles and not extra_row_bytes and n_rows not in self._tiles:
            self._tiles[n_rows] = key_tiles(self._operands["k"], self._operands["v"], n_rows)
        min_blocks = 2 if _registers(n_held, n_tiles, n_rows) <= 128 else 1
        sizes += self._chosen.shape[2], n_rows, n_stages
        shape = template("Attention", CUDA_TYPES[self._storage], *sizes, min_blocks)
        n_own, n_splits = owned or (self._n_queries, 1)
        problem = {name: _matrices(self._operands.get(name)) for name in "qkvgu"} | dict(
            key_tiles=self._tiles.get(n_rows),
            normalisers=self._normalisers,
            means=self._means,
            chosen=self._chosen,
            n_sets=self._n_sets,
            scale=self._scale,
        )
        launch(
            self._gpu,
            f"attention_{name}",
            template(f"Attention{name.title()}", shape, *types),
            THREADS * self._n_sets * n_splits * ceil_div(n_own, OWNED_ROWS),
            n_stages * stage_bytes + RING_BYTES,
            **arguments,
            problem=problem,
        )


def _registers(n_held: int, n_tiles: float, n_rows: int) -> float:
    return n_held + n_tiles * n_rows / 2 + _SPARE_REGISTERS


def _matrices(tensor: Tensor | None) -> dict[str, Any]:
    strides, n_rows = ((0, 0), 0) if tensor is None else (tensor.stride(), tensor.shape[1])
    return dict(data=tensor, set_stride=strides[0], row_stride=strides[1], n_rows=n_rows)


def _longest_row(tensor: Tensor, order: float) -> Tensor:
    """Rows that are not finite do not count, or they would spoil all others."""
    lengths: Tensor = torch.linalg.vector_norm(tensor, order, -1, dtype=torch.float32)
    return lengths.nan_to_num(0.0, 0.0).amax()
