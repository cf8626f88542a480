"""Multiresolution grids. Index arithmetic is modulo 2^32, carried in int64."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce

import torch
from torch import Tensor

from fusefield.base.live_levels import live_fade
from fusefield.config.section import to_float32
from fusefield.reference import pcg32
from fusefield.reference.pcg32 import UINT32_MASK
from fusefield.reference.rounding import round_to
from fusefield.specs.grid import BASES, Grid, Level

PRIMES = (1958374283, 2654435761, 805459861, 3674653429, 2097192037, 1434869437, 2165219737)
XOR_FACTORS = {"CoherentPrime": (1, *PRIMES[1:]), "Prime": PRIMES, "ReversedPrime": PRIMES[::-1]}
CONVERSION_BASE = 2531011
SAMPLE_SALT = 0x9E3779B1
AXIS_SALT = 0x85EBCA77

# Of stochastic interpolation; its low 32 bits count. One that a CUDA graph must renew is an int64
# on the device.
Seed = int | Tensor


def encode_grid(grid: Grid, x: Tensor, params: Tensor, storage: torch.dtype, seed: Seed) -> Tensor:
    """`x` holds this grid's inputs, and `params` its tables. Positions keep the dtype of `x`."""
    axes = unit_axes(grid, x)
    features = [
        faded(grid, number, _encode_level(grid, level, axes, table, storage, seed))
        if level.is_active
        else table.new_zeros((x.shape[0], table.shape[1]))
        for number, (level, table) in enumerate(
            zip(grid.levels, tables_of(grid, params), strict=True)
        )
    ]
    return round_to(torch.cat(features, dim=1), storage)


def faded(grid: Grid, number: int, features: Tensor) -> Tensor:
    """What counts of an active level's features."""
    if grid.live_count is not None:
        fade = live_fade(grid.live_count, number)
        return (features * fade).where(fade > 0, 0)
    return features * grid.levels[number].fade if grid.fades else features


def tables_of(grid: Grid, params: Tensor) -> list[Tensor]:
    n_features = grid.n_features_per_level
    tables = params.split([level.n_entries * n_features for level in grid.levels])
    return [table.view(-1, n_features) for table in tables]


def unit_axes(grid: Grid, x: Tensor) -> Tensor:
    """[axes, batch]."""
    if grid.to_unit_cube:
        lows, factors = x.new_tensor(grid.to_unit_cube).unbind(1)
        x = (x - lows) * factors
    return x.t().contiguous()


def _encode_level(
    grid: Grid, level: Level, axes: Tensor, table: Tensor, storage: torch.dtype, seed: Seed
) -> Tensor:
    cells, fractions = locate(grid, level, axes)
    if grid.interpolation == "Nearest":
        return look_up(grid, level, table, list(cells), storage)

    upper = fractions.to(table.dtype)
    if grid.interpolation == "Smoothstep":
        upper = upper * upper * (3 - 2 * upper)
    is_cubic = grid.interpolation == "Cubic"
    shares = basis_at(BASES["Cubic"], upper) if is_cubic else torch.stack((1 - upper, upper))
    vertices = vertices_around(cells, len(shares))
    corners = look_up(grid, level, table, vertices, storage).flatten(end_dim=-3)
    weights = reduce(operator.mul, _spread(shares)).flatten(end_dim=-2)[..., None]
    features = (corners * weights).sum(0)

    if grid.stochastic_interpolation:
        # Adds zero, and moves the table's first-order gradient to one vertex per sample.
        chosen = (cells + (_draws(seed, level, cells) < upper)) & UINT32_MASK
        at_chosen = look_up(grid, level, table, list(chosen), storage)
        swap = at_chosen - (corners * weights.detach()).sum(0)
        features = features + (swap - swap.detach())
    return features


def look_up(
    grid: Grid, level: Level, table: Tensor, vertices: list[Tensor], storage: torch.dtype
) -> Tensor:
    entries = entries_of(grid, level, vertices)
    values = table.index_select(0, entries.flatten())
    return round_to(values, storage).view(*entries.shape, table.shape[1])


def vertices_around(cells: Tensor, n_per_axis: int) -> list[Tensor]:
    return _spread(torch.stack([(cells + step) & UINT32_MASK for step in range(n_per_axis)]))


def basis_at(basis: Sequence[Sequence[float]], t: Tensor, order: int = 0) -> Tensor:
    """Each polynomial of `basis`, or its derivative of that order, along a new first axis."""
    rows = []
    for coefficients in basis:
        total = torch.zeros_like(t)
        for power in reversed(range(order, len(coefficients))):
            total = total * t + coefficients[power] * math.perm(power, order)
        rows.append(total)
    return torch.stack(rows)


def _spread(values: Tensor) -> list[Tensor]:
    """From [n, axes, batch] to each axis's values, shaped to broadcast to [n, ..., n, batch]."""
    n, _, batch = values.shape
    return [each.view(n, *[1] * axis, batch) for axis, each in enumerate(values.unbind(1))]


def locate(grid: Grid, level: Level, axes: Tensor) -> tuple[Tensor, Tensor]:
    """The cells, and the places within them."""
    if not level.axes:
        return _locate(grid, axes, level.scale)
    found = [_locate(grid, *pair) for pair in zip(axes, grid.scales_of(level), strict=True)]
    return torch.stack([each[0] for each in found]), torch.stack([each[1] for each in found])


def _locate(grid: Grid, axes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    if grid.fixed_point_pos:
        return _locate_fixed_point(axes, scale)
    is_between_corners = grid.align_corners and grid.interpolation != "Nearest"
    axes = axes.clamp(0, 1) if grid.align_corners else axes
    offset = 0 if is_between_corners else 0.5
    positions = (axes.double() * scale + offset).to(axes.dtype)  # a fused multiply-add
    lower = positions.detach().floor()
    lower = lower.clamp(max=scale - 1) if is_between_corners else lower
    cells = lower.nan_to_num(0.0).clamp(-(2**31), 2**31).long().clamp(max=2**31 - 1)
    return cells & UINT32_MASK, positions - lower


def _locate_fixed_point(axes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    cell_size = (
        int(min(max(to_float32(2**32 / scale), 1), UINT32_MASK)) if scale > 1 else UINT32_MASK
    )
    shifted = (axes.detach().float().view(torch.int32).long() & UINT32_MASK) + cell_size // 2
    positions = shifted & UINT32_MASK
    cells = positions // cell_size + (shifted >> 32) * min(max(math.floor(scale), 0), UINT32_MASK)
    fractions = (positions % cell_size).to(axes.dtype) * (scale / 2**32)
    # Bit patterns have no derivative, so the gradient is that of the positions they stand for.
    zero = axes.clone()
    zero.detach().zero_()
    return cells & UINT32_MASK, fractions + zero * scale


def strides_of(grid: Grid, level: Level) -> list[int]:
    """What each axis adds to the index of a level that is not hashed."""
    sides = grid.resolutions_of(level)
    return [math.prod(sides[:d]) % 2**32 * (d < level.n_indexed_axes) for d in range(len(sides))]


def entries_of(grid: Grid, level: Level, vertices: list[Tensor]) -> Tensor:
    def combine(how: Callable[[Tensor, Tensor], Tensor], factors: list[int]) -> Tensor:
        return reduce(how, (axis * factor for axis, factor in zip(vertices, factors, strict=False)))

    n_dims = len(vertices)
    if not level.hashed:
        return (combine(operator.add, strides_of(grid, level)) & UINT32_MASK) % level.n_entries
    if grid.hash == "BaseConvert":
        hashes = combine(
            operator.add, [pow(CONVERSION_BASE, n_dims - d, 2**32) for d in range(n_dims)]
        )
    elif grid.hash == "Rng":
        n_steps = combine(operator.xor, [2 ** (d * (64 // n_dims)) for d in range(n_dims)])
        hashes = pcg32.word(pcg32.advance(pcg32.first_state(1337), n_steps))
    else:
        hashes = combine(operator.xor, list(XOR_FACTORS[grid.hash]))
    return hashes & (level.n_entries - 1)  # a hashed level's size is a power of two


def _draws(seed: Seed, level: Level, cells: Tensor) -> Tensor:
    """Uniform numbers that differ by seed, sample, level and axis."""
    n_dims, batch = cells.shape
    axes = torch.arange(n_dims, device=cells.device)[:, None] + 8 * level.first_feature
    bits = seed + torch.arange(batch, device=cells.device) * SAMPLE_SALT + axes * AXIS_SALT
    for _ in range(2):
        bits = bits & UINT32_MASK
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B
    return ((bits & UINT32_MASK) >> 8).float() * 2.0**-24
