"""A surface beside its fit, shaded. Importing this imports matplotlib."""

import math
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from fusefield.cpu.triangles import TriangleTree
from fusefield.surfaces.mesh import area_normals, unit
from fusefield.tasks.plots import drawing
from fusefield.tasks.surface_target import SurfaceTarget

_PIXELS = 480
# From the front and above, and from behind and below, where y is up.
_EYES = {"Front": (0.5, 0.35, 1.0), "Back": (-0.5, -0.35, -1.0)}
_CLAY = 0.93, 0.8, 0.66


def compare_surfaces(target: SurfaceTarget, path: Path) -> None:
    surface, mesh = target.surface, target.mesh
    given = target.to_cube(
        target.solid.triangles
        if surface.faces is None
        else torch.tensor(surface.vertices[surface.faces])
    )
    fitted = mesh.vertices[mesh.faces] if mesh else torch.empty(0, 3, 3)
    in_cube = target.to_cube(fitted)
    trees = [TriangleTree(each) if len(each) else None for each in (given, in_cube)]
    rows = []
    for eye in _EYES.values():
        origins, ahead, light = _view(given.flatten(0, 1), eye, surface.is_z_up)
        hits = [
            t.first_hits(origins, ahead) if t else torch.full((len(origins),), -1) for t in trees
        ]
        errors = torch.full((len(origins),), math.nan, dtype=torch.float64)
        centres = fitted[hits[1][hits[1] >= 0]].mean(1)
        errors[hits[1] >= 0] = target.solid.distance(centres).double().abs() / surface.size
        shaded = (_shaded(*each, ahead, light) for each in zip((given, in_cube), hits, strict=True))
        rows.append((*shaded, errors.view(_PIXELS, _PIXELS)))
    largest = float(torch.stack([row[2] for row in rows]).nanquantile(0.999).nan_to_num())
    heat = ScalarMappable(Normalize(0, largest or 1), colormaps["magma"])
    with drawing(path, 10.6, 6.9) as figure:
        panels = figure.subplots(len(rows), 3)
        for row, name, (reference, fit, errors) in zip(panels, _EYES, rows, strict=True):
            pictures = reference.numpy(), fit.numpy(), heat.to_rgba(errors.numpy())
            for axes, picture in zip(row, pictures, strict=True):
                axes.imshow(picture)
                axes.set(xticks=[], yticks=[])
                axes.spines[:].set_visible(False)
            row[0].set_ylabel(name)
        first = "Surface through the points" if surface.faces is None else "Reference"
        for axes, title in zip(panels[0], (first, "Fit", "Error"), strict=True):
            axes.set_title(title)
        label = "Distance, as a share of the longest side"
        figure.colorbar(heat, ax=panels, shrink=0.6, label=label, format=PercentFormatter(1))


def _view(points: Tensor, eye: tuple[float, ...], is_z_up: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The origins of parallel rays that frame the points, their direction, and that to the lamp."""
    x, y, z = eye
    back = unit(torch.tensor([x, -z, y] if is_z_up else eye))
    right = unit(torch.linalg.cross(torch.eye(3)[2 if is_z_up else 1], back))
    up = torch.linalg.cross(back, right)
    plane = torch.stack([-up, right])
    low, high = (points @ plane.T).aminmax(dim=0)
    steps = torch.linspace(-0.52, 0.52, _PIXELS) * (high - low).max()
    origins = (torch.cartesian_prod(steps, steps) + (low + high) / 2) @ plane + 3 * back
    return origins, -back, unit(back + up - 0.8 * right)


def _shaded(corners: Tensor, hits: Tensor, ahead: Tensor, light: Tensor) -> Tensor:
    normals = unit(area_normals(corners[hits[hits >= 0]]))
    facing = -(normals @ ahead)
    brightness = 0.12 + 0.28 * facing.abs() + 0.6 * (normals @ light * facing.sign()).clamp(min=0)
    picture = torch.ones(len(hits), 3)
    picture[hits >= 0] = brightness[:, None] * torch.tensor(_CLAY)
    return picture.view(_PIXELS, _PIXELS, 3)
