"""A saved distance field, volume or radiance field as a mesh."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fusefield.radiance import RadianceField
from fusefield.surfaces.distance_meshes import mesh_of_distances
from fusefield.surfaces.extraction import MAX_RESOLUTION, extract_mesh
from fusefield.surfaces.mesh import Mesh
from fusefield.tasks.captures.orbit import Orbit
from fusefield.tasks.data import Array, Surface, format_size
from fusefield.tasks.domain import Domain
from fusefield.tasks.errors import TaskError, counted
from fusefield.tasks.exporting.fields import Field
from fusefield.tasks.exporting.files import load_model
from fusefield.tasks.kinds import MESH_RESOLUTION
from fusefield.tasks.lattice import Predictor
from fusefield.tasks.rendering import Crop, SavedField, cropped
from fusefield.tasks.saved_runs import SavedRun
from fusefield.tasks.writers.meshes import write_mesh

_POINTS_FOR_A_LEVEL, _BINS = 2**17, 256
# Other fields than distances do not slope towards a small piece, so all of them is looked at.
_COARSEST_OF_OTHERS = 256
# Rays end well within a surface, where the density is several times that at its outside.
_SHARE_OF_INNER_DENSITY = 0.25
_ROOM_AROUND_THE_SEEN = 1.1


def write_isosurface(
    field: SavedField, out: Path, size: Sequence[int] | None, crop: Crop | None, level: float | None
) -> str:
    """Returns a description of what it wrote."""
    domain, device = field.domain, field.device
    if field.n_inputs != 3 or domain.axes != "XYZ":
        raise TaskError(f"a mesh needs a field of x, y and z, but {field.checkpoint} is not one")
    box = np.array(cropped(crop, domain.coordinates.low, domain.coordinates.high, domain.axes))

    in_units = Field(field.model, domain).to(device)

    @torch.no_grad()
    def values_at(points: Tensor) -> Tensor:
        """Those of the first channel, with NaN in the data's holes."""
        values: Tensor = in_units(points)[:, 0]
        if not values.isfinite().all():
            raise TaskError(f"the field in {field.checkpoint} gives values that are not finite")
        if not domain.holes:
            return values
        is_hole = torch.from_numpy(domain.holes.at(points.cpu().numpy())[:, 0])
        return values.masked_fill(is_hole.to(device), math.nan)

    whole_sides = np.subtract(domain.coordinates.high, domain.coordinates.low)
    if domain.size and not size:  # the points are the voxels' centres, so that none is blurred
        box += [[0.5], [-0.5]]
        sides = [max(1, round(side)) for side in box[1] - box[0]]
    else:  # scattered inputs need not share a unit
        if not size and domain.kind == Surface.kind:
            size = [SavedRun.read(field.checkpoint).experiment["data"]["resolution"]]
        sides = _sides(size, (box[1] - box[0]) / (1 if domain.size else whole_sides), device)
    if domain.kind == Surface.kind and level is None:
        extent = torch.from_numpy(box[1] - box[0])
        mesh = _in_box(
            lambda f: mesh_of_distances(f, sides, extent, device), values_at, box, device
        )
        return _write(out, mesh, sides, 0)

    level, sense = _level_and_sense(values_at, domain, level, device)
    in_a_hole = domain.values.high[0] - domain.values.low[0]
    vertices, faces = _extract(
        lambda points: (sense * (values_at(points) - level)).nan_to_num(in_a_hole),
        sides,
        box,
        device,
    )
    if domain.geometry and domain.geometry.affine:
        matrix = torch.from_numpy(domain.geometry.matrix)
        vertices = (vertices - 0.5) @ matrix[:3, :3].T + matrix[:3, 3]
        faces = faces.flip(1) if matrix.det() < 0 else faces
    return _write(out, Mesh(vertices, faces), sides, level)


@torch.no_grad()
def write_density_surface(
    checkpoint: Path,
    orbit: Orbit,
    device: torch.device,
    out: Path,
    size: Sequence[int] | None,
    crop: Crop | None,
    level: float | None,
) -> str:
    field = load_model(checkpoint, device)
    assert isinstance(field, RadianceField)
    scene, centre, ends = field.scene, np.array(field.scene.centre), _ends_of_rays(field, orbit)
    inner, outer = scene.side / 2, scene.side / 2 * scene.aabb_scale
    if crop:
        box = np.array(cropped(crop, centre - outer, centre + outer, "XYZ"))
    else:  # a subject may reach out of the inner cube
        seen, most = ends.cpu().numpy() - centre, min(2 * inner, outer)
        reach = np.array([seen.min(0, initial=0), seen.max(0, initial=0)]) * _ROOM_AROUND_THE_SEEN
        box = centre + reach.clip([[-most], [inner]], [[-inner], [most]])
    density = _surface_density(field, ends) if level is None else level
    if density <= 0:
        raise TaskError(f"--level is {density:g}, but a density is above zero")

    def outside(points: Tensor) -> Tensor:  # a logarithm is nearer to linear within a cell
        return -(field.density(points) / density).clamp(1e-2, 1e2).log()

    sides = _sides(size, box[1] - box[0], device)
    mesh = _extract(outside, sides, box, device)
    return _write(out, mesh, sides, density)


def _ends_of_rays(field: RadianceField, orbit: Orbit) -> Tensor:
    origins, directions = (each.to(field.centre.device) for each in orbit.some_rays())
    _, opacity, depth = field(origins, directions)
    ends: Tensor = (origins + depth * directions)[opacity[:, 0] > 0.5]
    return ends


def _surface_density(field: RadianceField, ends: Tensor) -> float:
    """Densities grow as training goes on, so no fixed one would do."""
    densities = field.density(ends)
    if not densities.any():
        raise TaskError("the radiance field shows nothing opaque; give a density as --level")
    return _SHARE_OF_INNER_DENSITY * float(densities[densities > 0].median())


def _extract(outside: Predictor, sides: Sequence[int], box: Array, device: torch.device) -> Mesh:
    extract = partial(extract_mesh, resolution=sides, device=device, coarsest=_COARSEST_OF_OTHERS)
    return _in_box(extract, outside, box, device)


def _in_box(
    extract: Callable[[Predictor], Mesh], field: Predictor, box: Array, device: torch.device
) -> Mesh:
    """Lets `extract` work in the unit cube. The result is in float64, and on the CPU."""
    if not (box[0] < box[1]).all():
        raise TaskError("a mesh needs a box with some length along each axis")
    low, high = torch.from_numpy(box).to(device)

    def from_cube(points: Tensor) -> Tensor:
        return torch.lerp(low, high, points.to(low))

    try:
        vertices, faces = extract(lambda points: field(from_cube(points)))
    except ValueError as error:
        raise TaskError(f"cannot extract a mesh: {error}") from error
    return Mesh(from_cube(vertices).cpu(), faces.cpu())


def _sides(given: Sequence[int] | None, extent: Array, device: torch.device) -> list[int]:
    given = given or [MESH_RESOLUTION[device.type]]
    if len(given) not in (1, 3) or max(given) > MAX_RESOLUTION:
        raise TaskError(
            f"--size needs 3 numbers, or one for the longest side, up to {MAX_RESOLUTION}"
        )
    if len(given) == 3:
        return list(given)
    return [max(1, round(given[0] * side)) for side in np.nan_to_num(extent / extent.max())]


def _level_and_sense(
    values_at: Callable[[Tensor], Tensor], domain: Domain, level: float | None, device: torch.device
) -> tuple[float, int]:
    """The sense is -1 if higher values are inside. The outside is what the box's walls have."""
    if domain.kind == Surface.kind:
        return level or 0, 1
    low, high = torch.tensor([domain.coordinates.low, domain.coordinates.high], dtype=torch.float64)
    generator = torch.Generator().manual_seed(0)
    shares = torch.rand(_POINTS_FOR_A_LEVEL, 3, generator=generator).double()
    if level is None:
        values = values_at(low.lerp(high, shares).to(device))
        may_be_distances = not domain.size and (values < 0).any() and (values > 0).any()
        level = 0 if may_be_distances else _parting_level(values)
    for axis, some in enumerate(shares.chunk(3)):
        some[:, axis].round_()
    on_walls = values_at(low.lerp(high, shares).to(device))
    return level, -1 if (on_walls < level).sum() > (on_walls >= level).sum() else 1


def _parting_level(values: Tensor) -> float:
    """Otsu's: the values on either side of it are as alike as they can be."""
    counts, edges = np.histogram(values[~values.isnan()].cpu().double().numpy(), _BINS)
    below, sums = counts.cumsum(), (counts * np.arange(_BINS)).cumsum()
    spread = (sums[-1] * below / below[-1] - sums) ** 2 / np.maximum(below * (below[-1] - below), 1)
    return float(edges[1:][spread >= spread.max() * (1 - 1e-9)].mean())


def _write(out: Path, mesh: Mesh, sides: Sequence[int], level: float) -> str:
    if not len(mesh.faces):
        raise TaskError(
            f"the field does not cross the level {level:.6g} there; try another --level"
        )
    write_mesh(out, *mesh)
    cells = format_size(tuple(sides))
    return f"{counted(len(mesh.faces), 'triangle')} at the level {level:.6g}, from {cells} cells"
