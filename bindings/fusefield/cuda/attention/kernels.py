"""Launches of src/kernels/attention_*.cu, for tensors [sets, rows, size] that are not empty."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.base.tensors import ALIGNMENT
from fusefield.cuda import nvrtc_library
from fusefield.cuda.attention.float8 import FLOAT8, float8_tiles
from fusefield.cuda.attention.shapes import (
    GROUP_ROWS,
    GROUP_THREADS,
    Needs,
    Shape,
    shape_for,
    splits_for,
)
from fusefield.cuda.device import Device
from fusefield.cuda.launch import CUDA_TYPES, ceil_div, template
from fusefield.cuda.planning.single import launch_blocks

QUERY_PADDING = 128  # of their statistics
MAX_SIZE = 128
_UNSTREAMED = Shape(64, 2, 2, 4)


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
        self._longest: Tensor | None = None
        self._n_sets, self._n_queries, self._key_size = self._operands["q"].shape
        _, self._n_keys, self._value_size = self._operands["v"].shape

    def forward(self) -> Tensor:
        """It also fills `normalisers` and `chosen`, except in FP8."""
        q, _, v = self._given
        key_size, both_sizes = self._key_size, self._key_size + self._value_size
        if top_k := self._chosen.shape[2]:
            self._over_keys("choose", (), self._needs(key_size, both_sizes, 3 * top_k, 1))
        results = q.new_empty((self._n_sets, self._n_queries, self._value_size))
        n_totals, types = self._value_size // 2, (CUDA_TYPES[q.dtype],)
        if self._is_float8:
            needs = self._needs(key_size // 2, both_sizes // 2, n_totals, 1.25)
            n_rows = self._shape(needs).n_rows
            tiles, *units = float8_tiles(self._operands["k"], self._operands["v"], n_rows)
            self._tiles[n_rows] = tiles
            named = dict(results=results, key_units=units[0], value_units=units[1])
            self._over_keys("float8", types, needs, **named)
        else:
            needs = self._needs(key_size, both_sizes, n_totals, 1.5)
            self._over_keys("forward", types, needs, results=results)
        return results[..., : v.shape[2]].contiguous()

    def backward(
        self, upstream: Tensor, results: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of q, k and v, each if `wanted`."""
        self._take("g", upstream)
        self._prepare_statistics(1)
        n_splits, matrices = self._query_splits(_UNSTREAMED), _matrices(self._operand(results))
        self._launch("means", (False,), _UNSTREAMED, None, n_splits, results=matrices)
        terms = [_Term("of_score", 0)], [_Term("of_score", 0)], [_Term("p", 1)]
        return self._gradients(terms, wanted, self._given)

    def second_order(
        self, upstream: Tensor, directions: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Those of `directions` · dL_dq by q, k, v and `upstream`, each if `wanted`."""
        self._take("g", upstream)
        self._take("u", directions)
        self._prepare_statistics(3)
        both_sizes = self._key_size + self._value_size
        needs = self._needs(both_sizes + self._key_size, both_sizes, 0, 3)
        self._over_keys("means", (True,), needs, results=_matrices(None))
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
            largest = gradient.float().nan_to_num(0.0, 0.0, 0.0).abs_().amax()
            unit = torch.exp2(largest.clamp(min=1e-30).log2().ceil() - 8)
            self._units[name], gradient = unit, gradient / unit
        self._operands[name] = self._operand(gradient)

    def _prepare_statistics(self, n_means: int) -> None:
        self._means = self._normalisers.new_empty((n_means, *self._normalisers.shape[1:]))
        self._longest = self._normalisers.new_zeros(4)

    def _gradients(
        self, terms: Sequence[list[_Term]], wanted: Sequence[bool], tensors: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Each is the sum of its terms. The second and the third are sums over queries."""
        found: list[Tensor | None] = [None] * len(terms)
        for owns_keys, numbers in ((False, (0, 3)), (True, (1, 2))):
            jobs = [(i, term) for i in numbers if i < len(terms) and wanted[i] for term in terms[i]]
            sums = self._sums([term for _, term in jobs], owns_keys)
            for (i, _), total in zip(jobs, sums, strict=True):
                found[i] = total if (earlier := found[i]) is None else earlier + total
        for i, like in enumerate(tensors):
            if (gradient := found[i]) is not None:
                for name, unit in self._units.items():
                    gradient = gradient if (name, i) == ("g", 3) else gradient * unit
                found[i] = gradient[..., : like.shape[2]].to(like.dtype).contiguous()
        return found

    def _sums(self, terms: list[_Term], owns_keys: bool) -> list[Tensor]:
        if not terms:
            return []
        sizes = [self._value_size if term.place == 1 else self._key_size for term in terms]
        pulls, drifts = any(t.pulls for t in terms), any(t.drifts for t in terms)
        has_directions = drifts or any(term.place == 2 for term in terms)
        needs = self._needs(
            self._key_size * (1 + (drifts and not owns_keys)) + self._value_size * pulls,
            self._key_size * (1 + (has_directions and owns_keys)) + self._value_size,
            sum(sizes) // 2,
            1 + pulls + drifts + len(terms) / 2,
        )._replace(owns_keys=owns_keys)
        if len(terms) > 1 and not shape_for(needs, self._gpu.limits):
            return [total for term in terms for total in self._sums([term], owns_keys)]
        shape, limits = self._shape(needs), self._gpu.limits
        n_rows, n_parts, dtype = self._n_queries, 1, self._given[0].dtype
        if owns_keys:
            n_rows, dtype = self._n_keys, torch.float32
            n_parts = splits_for(
                self._n_sets * ceil_div(n_rows, shape.n_groups * GROUP_ROWS),
                ceil_div(self._n_queries, QUERY_PADDING),
                limits.n_multiprocessors * shape.min_blocks,
                start_cost=4,
            )
        parts = [
            self._means.new_empty((self._n_sets, n_parts, n_rows, size), dtype=dtype)
            for size in sizes
        ]
        spelled = (template("Term", f"Weight::{term.weight}", term.place) for term in terms)
        types = owns_keys, CUDA_TYPES[dtype], *spelled
        named = dict(zip(("first", "second", "third"), [*parts, None, None], strict=False))
        if owns_keys:
            if not self._tiles and self._storage is torch.float16:
                self._lay_out_keys(shape.n_rows)  # which also measures them
            self._launch("sums", types, shape, needs, n_parts, **named)
        else:
            self._over_keys("sums", types, needs, **named)
        return [part.sum(1) if n_parts > 1 else part[:, 0] for part in parts]

    def _needs(self, held: int, streamed: int, registers: int, n_tiles: float) -> Needs:
        most_rows = 64 if self._chosen.shape[2] or self._n_keys <= 64 else 128
        return Needs(held, streamed, registers, n_tiles, most_rows=most_rows)

    def _shape(self, needs: Needs) -> Shape:
        shape = shape_for(needs, self._gpu.limits)
        assert shape, "every size up to MAX_SIZE has one"
        return shape

    def _query_splits(self, shape: Shape) -> int:
        n_pieces = ceil_div(self._normalisers.shape[2], shape.n_groups * GROUP_ROWS)
        n_resident = self._gpu.limits.n_multiprocessors * shape.min_blocks
        return splits_for(self._n_sets, n_pieces, n_resident, start_cost=0.5)

    def _lay_out_keys(self, n_rows: int) -> None:
        n_padded = ceil_div(self._n_keys, n_rows) * n_rows
        size = self._n_sets * n_padded * (self._key_size + self._value_size)
        self._tiles[n_rows] = self._operands["k"].new_empty(size)
        self._launch("tiles", (), Shape(n_rows, 2, 1, 1), None, ceil_div(n_padded, GROUP_ROWS))

    def _over_keys(
        self, name: str, types: Sequence[str | int], needs: Needs, /, **arguments: Any
    ) -> None:
        shape = self._shape(needs)
        if shape.n_rows not in self._tiles:
            self._lay_out_keys(shape.n_rows)
        self._launch(name, types, shape, needs, self._query_splits(shape), **arguments)

    def _launch(
        self,
        name: str,
        types: Sequence[str | int],
        shape: Shape,
        needs: Needs | None,
        n_splits: int,
        /,
        **arguments: Any,
    ) -> None:
        """A kernel without `needs` streams nothing."""
        sizes = self._key_size >> self._is_float8, self._value_size >> self._is_float8
        n_blocks = self._n_sets * n_splits
        if needs and needs.owns_keys:
            n_blocks *= ceil_div(self._n_keys, shape.n_groups * GROUP_ROWS)
        operands = {name: _matrices(self._operands.get(name)) for name in "qkvgu"}
        arguments["problem"] = operands | dict(
            key_tiles=self._tiles.get(shape.n_rows),
            normalisers=self._normalisers,
            means=self._means,
            chosen=self._chosen,
            longest=self._longest,
            n_sets=self._n_sets,
            n_splits=n_splits,
            scale=self._scale,
        )
        kernel = _kernel(name, self._storage, (*sizes, self._chosen.shape[2], *shape), *types)
        shared_bytes = shape.shared_bytes(needs, self._gpu.limits) if needs else 0
        block = n_blocks, shape.n_groups * GROUP_THREADS, shared_bytes
        launch_blocks(self._gpu, f"attention_{name}", kernel, block, arguments)


@functools.cache
def _kernel(name: str, storage: torch.dtype, sizes: tuple[int, ...], *types: str | int) -> str:
    problem = template("Attention", CUDA_TYPES[storage], *sizes)
    return template(f"Attention{name.title()}", problem, *types)


def _matrices(tensor: Tensor | None) -> dict[str, Any]:
    strides, n_rows = ((0, 0), 0) if tensor is None else (tensor.stride(), tensor.shape[1])
    return dict(data=tensor, set_stride=strides[0], row_stride=strides[1], n_rows=n_rows)
