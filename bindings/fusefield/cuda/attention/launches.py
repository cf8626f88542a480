"""Launches of src/kernels/attention_*.cu, on operands [sets, rows, size] as they read them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusefield.base.tensors import address_of
from fusefield.cuda.attention.float8 import float8_tiles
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
from fusefield.cuda.planning.single import Blocks, launch_blocks

QUERY_PADDING = 128  # of their statistics and tiles
_UNSTREAMED = Shape(64, 2, 2, 2)


class Term(NamedTuple):
    """As in attention/sums.cuh."""

    weight: str
    place: int

    @property
    def pulls(self) -> bool:
        return self.weight.startswith("of_")

    @property
    def drifts(self) -> bool:
        return "moving" in self.weight


class Launches:
    """Of one pass. `operands` has q, k and v, and for derivatives g and perhaps u."""

    def __init__(
        self,
        gpu: Device,
        operands: dict[str, Tensor],
        scale: float,
        normalisers: Tensor,
        chosen: Tensor,
        is_float8: bool = False,
    ) -> None:
        self._gpu, self._operands, self._scale = gpu, operands, scale
        self._normalisers, self._chosen, self._is_float8 = normalisers, chosen, is_float8
        self._n_sets, self._n_queries, key_size = operands["q"].shape
        _, self._n_keys, value_size = operands["v"].shape
        self._key_size, self._value_size = key_size >> is_float8, value_size >> is_float8
        self._matrices = {name: _matrices(operands.get(name)) for name in "qkvgu"}
        self._key_tiles: dict[int, Tensor] = {}  # by their number of rows
        self._query_tiles: Tensor | None = None
        self._is_second = "u" in operands
        self._longest = normalisers.new_zeros(4) if "g" in operands else None
        self._means = normalisers.new_empty(3, *normalisers.shape[1:]) if self._is_second else None

    def forward(self, dtype: torch.dtype) -> Tensor:
        """It also fills `normalisers` and `chosen`, except in FP8."""
        q, k, v = self._operands.values()
        if top_k := self._chosen.shape[2]:
            self._over_keys("choose", (), self._needs(self._key_size, 3 * top_k, 1))
        results = q.new_empty((self._n_sets, self._n_queries, v.shape[2]), dtype=dtype)
        needs, types = self._needs(self._key_size, v.shape[2] // 2, 1), (CUDA_TYPES[dtype],)
        if self._is_float8:
            n_rows = self._shape(needs).n_rows
            self._key_tiles[n_rows], *units = float8_tiles(k, v, n_rows)
            named = dict(results=results, key_units=units[0], value_units=units[1])
            self._over_keys("float8", types, needs, **named)
        else:
            self._over_keys("forward", types, needs, results=results)
        return results

    def sums(
        self,
        over_keys: list[Term],
        over_queries: list[Term],
        results: Tensor | None,
        dtype: torch.dtype,
    ) -> list[Tensor]:
        """One for each term, in `dtype` or float32. A first derivative needs the `results`."""
        later, n_rows = self._in_launches(over_queries, owns_keys=True), 0
        if later:
            n_rows = min(self._shape(needs).n_rows for _, needs in later)
            n_bytes = self._normalisers[0].numel() * later[0][1].row_bytes
            self._query_tiles = self._normalisers.new_empty(n_bytes, dtype=torch.uint8)
        given = _matrices(results)
        if self._is_second:
            needs = self._needs(2 * self._key_size + self._value_size, 8, 3)
            self._over_keys("means", (n_rows, True), needs, results=given)
        elif later and not over_keys:
            self._lay_out_keys(GROUP_ROWS)  # which measures them
            n_splits = self._query_splits(_UNSTREAMED)
            self._launch("means", (n_rows, False), _UNSTREAMED, None, n_splits, results=given)

        found = []
        for terms, needs in self._in_launches(over_keys, owns_keys=False):
            found += (outputs := self._new_outputs(terms, (self._n_queries,), dtype))
            types: list[str | int] = [0 if self._is_second else n_rows, CUDA_TYPES[dtype]]
            types += _spelled(terms)
            self._over_keys("over_keys", types, needs, outputs=_named(outputs), results=given)
        for terms, needs in later:
            found += self._over_queries(terms, needs._replace(rows=(n_rows,)))
        return found

    def _over_queries(self, terms: list[Term], needs: Needs) -> list[Tensor]:
        shape = self._shape(needs)
        n_splits = splits_for(
            self._n_sets * ceil_div(self._n_keys, shape.n_groups * GROUP_ROWS),
            ceil_div(self._n_queries, QUERY_PADDING),
            self._gpu.limits.n_multiprocessors * shape.min_blocks,
            start_cost=4,
        )
        parts = self._new_outputs(terms, (n_splits, self._n_keys), torch.float32)
        types: list[str | int] = [self._is_second, *_spelled(terms)]
        self._launch("over_queries", types, shape, needs, n_splits, outputs=_named(parts))
        return [part.sum(1) if n_splits > 1 else part[:, 0] for part in parts]

    def _in_launches(self, terms: list[Term], owns_keys: bool) -> list[tuple[list[Term], Needs]]:
        """All in one if they fit."""
        if not terms:
            return []
        pulls, drifts = any(t.pulls for t in terms), any(t.drifts for t in terms)
        needs = self._needs(
            self._key_size * (1 + (drifts and not owns_keys)) + self._value_size * pulls,
            sum(map(self._size_of, terms)) // 2,
            1 + pulls + drifts,
        )._replace(n_terms=len(terms))
        if owns_keys:
            row_bytes = needs.row_bytes + (2 * self._key_size + 20 if self._is_second else 12)
            needs = needs._replace(row_bytes=row_bytes, owns_keys=True)
        if len(terms) == 1 or shape_for(needs, self._gpu.limits):
            return [(terms, needs)]
        return [each for term in terms for each in self._in_launches([term], owns_keys)]

    def _size_of(self, term: Term) -> int:
        return self._value_size if term.place == 1 else self._key_size

    def _new_outputs(
        self, terms: list[Term], rows: tuple[int, ...], dtype: torch.dtype
    ) -> list[Tensor]:
        shapes = [(self._n_sets, *rows, self._size_of(term)) for term in terms]
        return [self._normalisers.new_empty(shape, dtype=dtype) for shape in shapes]

    def _needs(self, held: int, registers: int, n_products: int) -> Needs:
        rows = (64, 32) if self._chosen.shape[2] or self._n_keys <= 64 else (128, 64, 32)
        return Needs(held, 2 * (self._key_size + self._value_size), registers, n_products, rows)

    def _shape(self, needs: Needs) -> Shape:
        shape = shape_for(needs, self._gpu.limits)
        assert shape, "every size that the kernels serve has one"
        return shape

    def _query_splits(self, shape: Shape) -> int:
        n_pieces = ceil_div(self._normalisers.shape[2], shape.n_groups * GROUP_ROWS)
        n_resident = self._gpu.limits.n_multiprocessors * shape.min_blocks
        return splits_for(self._n_sets, n_pieces, n_resident, start_cost=0.5)

    def _lay_out_keys(self, n_rows: int) -> None:
        n_padded = ceil_div(self._n_keys, n_rows) * n_rows
        size = self._n_sets * n_padded * (self._key_size + self._value_size)
        self._key_tiles[n_rows] = self._operands["k"].new_empty(size)
        self._launch("tiles", (), Shape(n_rows, 2, 1, 1), None, ceil_div(n_padded, GROUP_ROWS))

    def _over_keys(
        self, name: str, types: Sequence[str | int], needs: Needs, /, **arguments: Any
    ) -> None:
        shape = self._shape(needs)
        if shape.n_rows not in self._key_tiles:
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
        n_blocks = self._n_sets * n_splits
        if needs and needs.owns_keys:
            n_blocks *= ceil_div(self._n_keys, shape.n_groups * GROUP_ROWS)
        arguments["problem"] = self._matrices | dict(
            key_tiles=self._key_tiles.get(shape.n_rows),
            query_tiles=self._query_tiles,
            normalisers=self._normalisers,
            means=self._means,
            chosen=self._chosen,
            longest=self._longest,
            n_sets=self._n_sets,
            n_splits=n_splits,
            scale=self._scale,
        )
        sizes = self._key_size, self._value_size, self._chosen.shape[2], *shape
        kernel = _kernel(name, self._operands["q"].dtype, sizes, *types)
        shared_bytes = shape.shared_bytes(needs, self._gpu.limits) if needs else 0
        # All `min_blocks` must fit, which the shared memory of the kernel before may not allow.
        blocks = Blocks(n_blocks, shape.n_groups * GROUP_THREADS, shared_bytes, starts_early=False)
        launch_blocks(self._gpu, f"attention_{name}", kernel, blocks, arguments)


@functools.cache
def _kernel(name: str, storage: torch.dtype, sizes: tuple[int, ...], *types: str | int) -> str:
    problem = template("Attention", CUDA_TYPES[storage], *sizes)
    return template(f"Attention{name.title().replace('_', '')}", problem, *types)


def _spelled(terms: list[Term]) -> list[str]:
    return [template("Term", f"Weight::{term.weight}", term.place) for term in terms]


def _named(outputs: list[Tensor]) -> dict[str, Tensor | None]:
    return dict(zip(("first", "second", "third"), [*outputs, None, None], strict=False))


def _matrices(tensor: Tensor | None) -> dict[str, Any]:
    strides, n_rows = ((0, 0), 0) if tensor is None else (tensor.stride(), tensor.shape[1])
    return dict(
        data=address_of(tensor), set_stride=strides[0], row_stride=strides[1], n_rows=n_rows
    )
