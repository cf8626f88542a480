"""An encoding with the values of planes and lines that `grid_sample` would read."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fusefield.field.module_tools import ModuleTools
from fusefield.specs.grid import FEATURE_COUNTS, MAX_DIMS, MAX_LEVELS

Model = TypeVar("Model", bound=ModuleTools)


class _Factor(NamedTuple):
    dims: tuple[int, ...]
    values: Tensor  # [channels, ..., height, width], with an axis for each of `dims`

    @property
    def sides(self) -> list[int]:
        return list(self.values.shape[:0:-1])

    def flipped(self, is_reversed: Sequence[bool]) -> _Factor:
        axes = [-1 - axis for axis, index in enumerate(self.dims) if is_reversed[index]]
        return _Factor(self.dims, self.values.flip(axes)) if axes else self


def encoding_from_planes(
    create: Callable[..., Model],
    groups: Iterable[Iterable[Tensor]],
    dims: Sequence[Any] | None,
    bounds: Any,
    dtype: torch.dtype | None,
) -> Model:
    products, n_inputs = _as_factors(groups, dims)
    starts, ends = _corners(bounds, n_inputs)
    lows, highs = list(map(min, starts, ends)), list(map(max, starts, ends))
    is_reversed = list(map(operator.gt, starts, ends))
    products = [[each.flipped(is_reversed) for each in product] for product in products]
    n_features = math.gcd(FEATURE_COUNTS[-1], *(len(product[0].values) for product in products))
    nested, tables = [], []
    for levels in _as_levels(products, n_features):
        grids = [_grid(factors, lows, highs) for factors in zip(*levels, strict=True)]
        product = {"otype": "Composite", "reduction": "Product", "nested": grids}
        nested.append(product | {"dims": list(range(n_inputs))})
        tables += [factor.values for factors in zip(*levels, strict=True) for factor in factors]
    model = create(n_inputs, {"otype": "Composite", "nested": nested}, dtype=dtype)
    model.to(tables[0].device, torch.promote_types(tables[0].dtype, torch.float32))
    with torch.no_grad():
        model.params.zero_()
        for level, values in zip(model.levels, tables, strict=True):
            level.table[: values[0].numel()] = values.flatten(1).T
    return model


def _as_factors(
    groups: Iterable[Iterable[Tensor]], dims: Sequence[Any] | None
) -> tuple[list[list[_Factor]], int]:
    """With the number of inputs, which counts those along which every plane is constant."""
    given = list(groups)
    is_one_group = any(isinstance(each, Tensor) for each in given)
    listed: list[list[Any]] = [given] if is_one_group else [list(each) for each in given]
    if not (listed and all(listed)):
        raise ValueError("planes must be a list of tensors, or a list of such lists, none empty")
    dims = _all_pairs(len(listed[0])) if dims is None else dims
    dims = dims.tolist() if isinstance(dims, Tensor) else dims
    try:
        nested: Any = dims if isinstance(dims[0][0], Iterable) else [dims] * len(listed)
        of_groups = [[tuple(map(operator.index, each)) for each in group] for group in nested]
    except (TypeError, IndexError):
        raise TypeError(f"dims is {dims!r}, but must list the inputs of each plane") from None
    if [len(each) for each in of_groups] != [len(each) for each in listed]:
        counts = [len(each) for each in listed]
        raise ValueError(f"dims is {dims!r}, but the groups of planes have {counts} members")
    products = []
    for g, (group, of_group) in enumerate(zip(listed, of_groups, strict=True)):
        pairs = enumerate(zip(group, of_group, strict=True))
        products.append([_factor(f"planes[{g}][{i}]", *pair) for i, pair in pairs])
        if len(channels := {len(each.values) for each in products[-1]}) > 1:
            raise ValueError(f"planes[{g}] have {sorted(channels)} channels, and cannot multiply")
    return products, 1 + max(max(each) for group in of_groups for each in group)


def _all_pairs(n_planes: int) -> list[tuple[int, ...]]:
    for n_inputs in range(2, MAX_DIMS + 1):
        if math.comb(n_inputs, 2) == n_planes:
            return list(itertools.combinations(range(n_inputs), 2))
    raise ValueError(f"dims must be given: {n_planes} planes are not one for each pair of inputs")


def _factor(name: str, plane: object, dims: tuple[int, ...]) -> _Factor:
    if not (isinstance(plane, Tensor) and plane.is_floating_point()):
        raise TypeError(f"{name} must be a tensor of floats")
    if not dims or min(dims) < 0 or len(set(dims)) < len(dims):
        raise ValueError(f"dims of {name} is {list(dims)}, but must be different inputs from 0 on")
    sides = plane.shape[2:]
    # An axis with one vertex is constant, as in a line that is stored as a plane.
    pairs = zip(dims, sides[::-1], strict=False)
    read = tuple(index for index, side in pairs if side > 1) if len(dims) == len(sides) else dims
    long_sides = [side for side in sides if side > 1]
    if plane.shape[:1] != (1,) or not plane.numel() or not 0 < len(read) == len(long_sides):
        raise ValueError(
            f"{name} has the shape {tuple(plane.shape)}, but must be [1, channels] and then a side"
            f" of 2 or more for each of its inputs {list(dims)}"
        )
    return _Factor(read, plane.detach().reshape(plane.shape[1], *long_sides))


def _corners(bounds: Any, n_inputs: int) -> list[list[float]]:
    if bounds is None:
        return [[-1.0] * n_inputs, [1.0] * n_inputs]
    corners = [[float(number) for number in corner] for corner in bounds]
    if [len(corner) for corner in corners] != [n_inputs] * 2:
        raise ValueError(f"bounds is {corners}, but must be two corners of {n_inputs} numbers each")
    if not all(
        math.isfinite(end - start) and end != start for start, end in zip(*corners, strict=True)
    ):
        raise ValueError(f"bounds is {corners}, but must be finite, and differ along every axis")
    return corners


def _as_levels(products: list[list[_Factor]], n_features: int) -> list[list[list[_Factor]]]:
    """Cuts each into strips of channels, and joins those that can be levels of the same grids."""
    runs: list[list[list[_Factor]]] = []
    for product in products:
        for first in range(0, len(product[0].values), n_features):
            level = [_Factor(dims, values[first : first + n_features]) for dims, values in product]
            if runs and _are_levels([*runs[-1], level]):
                runs[-1].append(level)
            else:
                runs.append([level])
    return runs


def _are_levels(levels: list[list[_Factor]]) -> bool:
    """Only doubling is exact in a grid's arithmetic."""
    if len({tuple(each.dims for each in level) for level in levels}) > 1:
        return False
    sides = [[side for each in level for side in each.sides] for level in levels]
    return len(levels) <= MAX_LEVELS and all(
        any(axis == tuple(axis[0] * growth**i for i in range(len(axis))) for growth in (1, 2))
        for axis in zip(*sides, strict=True)
    )


def _grid(levels: Sequence[_Factor], lows: list[float], highs: list[float]) -> dict[str, Any]:
    first, second = levels[0], levels[min(1, len(levels) - 1)]
    return {
        "otype": "DenseGrid",
        "dims": list(first.dims),
        "n_levels": len(levels),
        "n_features_per_level": len(first.values),
        "base_resolution": first.sides,
        "per_level_scale": list(map(operator.floordiv, second.sides, first.sides)),
        "align_corners": True,
        "bounds": [[corner[index] for index in first.dims] for corner in (lows, highs)],
    }
