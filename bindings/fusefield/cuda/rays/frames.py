"""Renders rays through a radiance field in one kernel."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.base.tensors import as_dense
from fusefield.cuda.device import Device, Plan
from fusefield.cuda.encodings.grid import grid_type, level_argument
from fusefield.cuda.encodings.tree import ENCODING_HEADERS, encoding_type
from fusefield.cuda.fused import mlp
from fusefield.cuda.fused.mlp_budget import CHUNK_COLUMNS, GROUP_THREADS, bias_bytes
from fusefield.cuda.launch import NULL, Launch, Limits, Slot, Struct, ceil_div, template
from fusefield.cuda.planning.activation import activation_type
from fusefield.cuda.rays.samples import stepping
from fusefield.specs.model import ModelSpec

_MAX_WIDTH = 128  # beyond it, a layer leaves no registers for a ray
_MAX_LEVELS = 32
_THREADS = 768, 512, 256
_TILE_WIDTH = 8
_NAMES = "origins directions n_rays width n_taken_tiles table geometry colour results binaries gaps"
_SLOTS = {name: Slot(i) for i, name in enumerate(_NAMES.split())}


class Field(NamedTuple):
    """The models are in float16. Lengths are in sides of the inner cube."""

    geometry: ModelSpec
    views: ModelSpec
    colour: ModelSpec
    resolution: int
    n_levels: int
    step_size: float
    cone_angle: float
    near: float
    has_high_range: bool
    max_log_density: float
    least_light: float


def can_render(field: Field, limits: Limits) -> bool:
    networks, grids = (field.geometry.network, field.colour.network), field.geometry.grids
    return (
        all(
            each and mlp.can_fuse(each, torch.float16, limits) and each.n_neurons <= _MAX_WIDTH
            for each in networks
        )
        and not any(each and each.skip_connections for each in networks)
        and len(grids) == 1
        and grids[0].has_tcnn_form
        and field.geometry.n_active_levels == len(grids[0].levels) <= _MAX_LEVELS
        and not field.views.grids
        and field.geometry.n_outputs < field.colour.encoding.width <= CHUNK_COLUMNS
        and field.resolution % 4 == 0
        and _shared_bytes(field, _THREADS[-1]) <= limits.shared_bytes
    )


def render(
    gpu: Device,
    field: Field,
    params: tuple[Tensor, Tensor],
    binaries: Tensor,
    origins: Tensor,
    directions: Tensor,
) -> Tensor:
    """Colour, opacity and depth. `params` are those of the geometry and of the colour."""
    width = origins.shape[-2] if origins.ndim > 2 else _TILE_WIDTH
    results = origins.new_empty(*origins.shape[:-1], 5)
    geometry, colour, origins, directions = map(as_dense, (*params, origins, directions))
    binaries, n_taken_tiles = binaries.contiguous(), origins.new_zeros(1, dtype=torch.int)
    tensors = n_taken_tiles, geometry.half(), geometry, colour, results, binaries
    gaps = binaries.new_empty(binaries.shape)
    rays = origins.data_ptr(), directions.data_ptr(), origins.numel() // 3, width
    gpu.run(_plan(gpu, field), *rays, *(each.data_ptr() for each in (*tensors, gaps)))
    return results


def launches(field: Field, limits: Limits) -> list[Launch]:
    (grid,), slots = field.geometry.grids, _SLOTS
    widths = [each.network.n_neurons for each in (field.geometry, field.colour) if each.network]
    with_registers = _THREADS[max(widths) > 64 :]
    threads = next(n for n in with_registers if _shared_bytes(field, n) <= limits.shared_bytes)
    shared_bytes = _shared_bytes(field, threads)
    kernel = template(
        "RadianceFrame",
        grid_type(field.geometry, grid),
        len(grid.levels),
        _network_type(field.geometry),
        encoding_type(field.views, torch.float16),
        _network_type(field.colour),
        threads,
        shared_bytes,
    )
    arguments: Struct = {name: slots[name] for name in list(slots)[:-2]}
    arguments |= {name: dict(params=slots[name], panels=NULL) for name in ("geometry", "colour")}
    arguments |= dict(
        gaps=dict(
            cells=slots["gaps"],
            resolution=field.resolution,
            n_levels=field.n_levels,
            stepping=dict(stepping(field.step_size, field.cone_angle)),
            near=float(field.near),
        ),
        is_unbounded=int(field.n_levels > 1),
        has_high_range=int(field.has_high_range),
        max_log_density=float(field.max_log_density),
        least_light=field.least_light,
        levels=tuple(level_argument(field.geometry, level) for level in grid.levels),
    )
    of_gaps: Struct = dict(
        binaries=slots["binaries"], gaps=slots["gaps"], resolution=field.resolution
    )
    gap_blocks = ceil_div(field.resolution, 16) ** 3, field.n_levels
    blocks = limits.n_multiprocessors, 1
    return [
        Launch("find_gaps", "FindGaps", gap_blocks, 512, of_gaps, shared_bytes=64),
        Launch(
            "radiance_frame",
            kernel,
            blocks,
            threads,
            arguments,
            shared_bytes,
            ENCODING_HEADERS,
            starts_early=False,
        ),
    ]


@functools.lru_cache(maxsize=16)
def _plan(gpu: Device, field: Field) -> Plan:
    return gpu.plan(launches(field, gpu.limits))


def _network_type(spec: ModelSpec) -> str:
    network = spec.network
    assert network
    names = network.activation, network.output_activation
    shape, encoding = mlp.shape_type("half", network), encoding_type(spec, torch.float16)
    activations = (activation_type(network, name) for name in names)
    return template("FrameNetwork", shape, encoding, *activations)


def _shared_bytes(field: Field, threads: int) -> int:
    networks = filter(None, (field.geometry.network, field.colour.network))
    n_views = field.colour.encoding.width - field.geometry.n_outputs
    n_planes = ceil_div(field.geometry.n_grid_features, 2) + n_views // 2
    exchange = 28 * threads + 4 * n_planes * (threads + 8) + 32 * threads // GROUP_THREADS
    return sum(2 * each.n_weights + bias_bytes(each) for each in networks) + exchange
