"""A mesh or oriented points as something to train on: signed distances, and a mesh's errors."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusefield.cpu.triangles import TriangleTree
from fusefield.surfaces.distance_meshes import mesh_of_distances
from fusefield.surfaces.mesh import Mesh, RandomPoints, areas_of, is_closed, pieces_of
from fusefield.surfaces.solid import SHEET_THICKNESS, Solid
from fusefield.tasks import lattice
from fusefield.tasks.data import Surface
from fusefield.tasks.domain import Domain
from fusefield.tasks.errors import TaskError
from fusefield.tasks.lattice import Predictor
from fusefield.tasks.messages import tell
from fusefield.tasks.readers import read_data
from fusefield.tasks.targets import PROBE_POINTS, Batch, Scores, Target, psnr
from fusefield.tasks.writers.meshes import write_mesh

# Spreads of points around the surface: the first in cells of the mesh, the others in the cube.
_NEAREST_OFFSET, _FARTHEST_OFFSET, _PROBE_OFFSET = 0.1, 0.03, 0.002
_UNIFORM_SHARE = 1 / 8
# Earlier, fresh points would crowd out those that clear the space further off.
_PASSES_BEFORE_FRESH = 48
_CLEARANCE, _FRESH_PER_FIXED = 0.25, 3  # in cells
_POINTS_FOR_OVERLAP, _POINTS_ON_THE_INPUT, _MAX_VERTICES_SCORED = 2**20, 2**17, 2**20
# A field that has barely begun is noise, whose surface would fill all cells and the memory.
_WRONG_SHARE_OF_NOISE, _RESOLUTION_OF_NOISE = 0.1, 32


def read_solid(path: str | os.PathLike[str]) -> Solid:
    """The solid of a mesh or of oriented points, read as `fusefield fit` reads them.

    Args:
        path: An OBJ, PLY, STL or GLB file, or a table or array of x, y, z, nx, ny and nz. One that
            cannot be used raises `TaskError`.

    Example:
        >>> ball = fusefield.extract_mesh(lambda p: (p - 0.5).norm(dim=1) - 0.3, 16)
        >>> meshes.write_mesh("ball.obj", *ball)
        >>> meshes.read_solid("ball.obj").contains(torch.tensor([[0.5] * 3, [0.9] * 3])).tolist()
        [True, False]
    """
    surface = read_data(Path(path), Surface.kind)
    assert isinstance(surface, Surface)
    return _solid_of(surface)


def _solid_of(surface: Surface, **options: int) -> Solid:
    try:
        if surface.faces is None:
            return Solid.from_points(surface.vertices, surface.normals, **options)
        return Solid(surface.vertices, surface.faces)
    except ValueError as error:
        raise TaskError(f"cannot find the inside of {surface}: {error}") from error


class SurfaceTarget(Target):
    """Trains on a fixed set of points, and in a long run also on fresh ones right beside the faces.

    The field would learn the fixed ones by heart, but only they need a search for their distance.
    They, and those that are scored, are the same for every run on a file.
    """

    result_file = "reconstruction.ply"

    def __init__(self, surface: Surface, reading: Mapping[str, Any], device: torch.device) -> None:
        super().__init__(Domain.around(surface), device)
        self.surface = surface
        self._n_samples, self._resolution = reading["samples"], reading["resolution"]
        self.solid = _solid_of(surface, max_resolution=self._resolution)
        self._low = torch.tensor(self.domain.coordinates.low, dtype=torch.float64)
        self._side = self.domain.coordinates.high[0] - self.domain.coordinates.low[0]
        generator = torch.Generator().manual_seed(1)
        spreads = torch.full((PROBE_POINTS,), _PROBE_OFFSET)
        self.probe = self._batch_at(self._near(spreads, generator))
        self.mesh: Mesh | None = None
        """The last that was scored, in the data's coordinates."""

    def draw(self, n: int, generator: torch.Generator, n_before: int = 0) -> Batch:
        """Each of the fixed points is followed by some fresh ones, so every step gets both."""
        (points, values), (faces, n_fresh) = self._samples, self._clear_faces
        n_fresh *= n_before >= _PASSES_BEFORE_FRESH * self._n_samples
        n_groups = math.ceil(n / (1 + n_fresh))
        rows = torch.randint(len(points), (n_groups,), generator=generator, device=self.device)
        points, values = points.index_select(0, rows), values.index_select(0, rows)
        if not n_fresh:
            return points, values
        feet, normals, _ = faces.draw(n_groups * n_fresh, generator)
        shares = torch.rand(len(feet), 1, generator=generator, device=self.device) * 2 - 1
        heights = shares * shares.abs() * (_CLEARANCE / self._resolution)
        fresh = feet.addcmul(heights, normals), heights * (self._side / self.domain.values.high[0])
        points, values = (
            torch.cat([fixed[:, None], more.view(n_groups, n_fresh, -1)], 1).flatten(0, 1)[:n]
            for fixed, more in zip((points, values), fresh, strict=True)
        )
        return points, values

    def evaluate(self, predict: Predictor, path: Path | None) -> Scores:
        """Only with a `path` does it extract and score a mesh."""
        squared_error = float(self.probe_error(predict))
        points, is_inside = self._overlap_points
        step = lattice.POINTS_PER_TILE[self.device.type]
        values = torch.cat([predict(each)[:, 0] for each in points.split(step)])
        if not (math.isfinite(squared_error) and values.isfinite().all()):
            return {"psnr": math.nan, "rmse": math.nan}
        is_wrong, n_in_either = is_inside != (values < 0), int((is_inside | (values < 0)).sum())
        scores = {
            "psnr": psnr(squared_error),
            "rmse": math.sqrt(squared_error) * self.domain.values.high[0],
            "iou": 1 - int(is_wrong.sum()) / n_in_either if n_in_either else math.nan,
        }
        if not path:
            return scores
        anywhere = torch.rand(PROBE_POINTS, 3, generator=torch.Generator().manual_seed(4))
        is_negative = predict(anywhere.to(self.device))[:, 0].cpu() < 0
        is_wrong = is_negative != self.solid.contains(self._from_cube(anywhere))
        is_noise = is_wrong.float().mean() > _WRONG_SHARE_OF_NOISE
        resolution = min(self._resolution, _RESOLUTION_OF_NOISE) if is_noise else self._resolution
        sides = torch.full((3,), self._side / self.domain.values.high[0])
        in_cube = mesh_of_distances(
            lambda p: predict(p)[:, 0].nan_to_num(1), [resolution] * 3, sides, self.device
        )
        self.mesh = Mesh(self._from_cube(in_cube.vertices), in_cube.faces)
        write_mesh(path, *self.mesh)
        return scores | {"resolution": resolution} | self._mesh_scores(in_cube)

    def _mesh_scores(self, in_cube: Mesh) -> Scores:
        """Distances go both ways, so that they show both what is invented and what is lost."""
        vertices, faces = in_cube
        scores: Scores = {"triangles": len(faces)}
        if not len(faces):
            return scores
        some = vertices[:: math.ceil(len(vertices) / _MAX_VERTICES_SCORED)]
        to_input = self.solid.distance(self._from_cube(some)).abs()
        if self.surface.faces is None:
            stride = math.ceil(len(self.surface.vertices) / _POINTS_ON_THE_INPUT)
            on_input = torch.tensor(self.surface.vertices[::stride])
        else:
            generator = torch.Generator().manual_seed(3)
            on_input = self.solid.surface_points(_POINTS_ON_THE_INPUT, generator)[0]
        to_mesh = TriangleTree(vertices[faces]).distances(self.to_cube(on_input)) * self._side
        return scores | {
            "mean_distance": float(to_input.mean() + to_mesh.mean()) / 2 / self.surface.size,
            "max_distance": float(torch.cat([to_input, to_mesh]).max()) / self.surface.size,
            "pieces": len(pieces_of(in_cube).unique()),
            "closed": is_closed(faces),
        }

    @functools.cached_property
    def _samples(self) -> Batch:
        if share := self.solid.sheet_share:
            tell(
                f"{share:.2%} of the surface has no inside, and gets a thickness of"
                f" {SHEET_THICKNESS:.1%} of the longest side"
            )
        generator = torch.Generator().manual_seed(0)
        n_uniform = int(_UNIFORM_SHARE * self._n_samples)
        n_near, nearest = self._n_samples - n_uniform, _NEAREST_OFFSET / self._resolution
        spreads = nearest * (_FARTHEST_OFFSET / nearest) ** torch.rand(n_near, generator=generator)
        near = self._near(spreads, generator)
        return self._batch_at(torch.cat([near, torch.rand(n_uniform, 3, generator=generator)]))

    @functools.cached_property
    def _clear_faces(self) -> tuple[RandomPoints, int]:
        """Also how many fresh points go with a fixed one: fewer if little of the area is clear."""
        clear = self.solid.clear_triangles(_CLEARANCE / self._resolution * self._side)
        area, whole = (areas_of(each).sum() for each in (clear, self.solid.triangles))
        faces = RandomPoints(self.to_cube(clear), device=self.device)
        return faces, round(_FRESH_PER_FIXED * float(area / whole))

    @functools.cached_property
    def _overlap_points(self) -> Batch:
        """Uniform points of the data's own box, and which are inside."""
        low, high = self.to_cube(self.solid.bounds)
        shares = torch.rand(_POINTS_FOR_OVERLAP, 3, generator=torch.Generator().manual_seed(2))
        points = low.lerp(high, shares)
        return points.to(self.device), self.solid.contains(self._from_cube(points)).to(self.device)

    def _near(self, spreads: Tensor, generator: torch.Generator) -> Tensor:
        return self.to_cube(self.solid.points_near(spreads * self._side, generator)).clamp(0, 1)

    def _batch_at(self, points: Tensor) -> Batch:
        values = self.solid.distance(self._from_cube(points))[:, None] / self.domain.values.high[0]
        return points.to(self.device), values.to(self.device, torch.float32)

    def to_cube(self, points: Tensor) -> Tensor:
        return ((points - self._low) / self._side).float()

    def _from_cube(self, points: Tensor) -> Tensor:
        return points.double() * self._side + self._low
