"""The mesh of a signed distance field, where walls and crevices may be thinner than a cell."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusefield.surfaces.extraction import extract_mesh
from fusefield.surfaces.mesh import Mesh, area_normals, edges_of, pieces_of, unit

# All in cells. A wall of that width has a point of the lattice wherever an edge crosses it.
_WIDTH, _REACH, _STEP, _FLOOR = 1.25, 1.75, 0.05, 0.15
_CELLS_OF_A_CAVITY = 32


def mesh_of_distances(
    distance: Callable[[Tensor], Tensor], size: Sequence[int], sides: Tensor, device: torch.device
) -> Mesh:
    """`distance` takes points of the unit cube, which stands for a box with those `sides` (3,).

    The mesh is in that cube too, and on the CPU.
    """
    cell = float((sides / sides.new_tensor(size)).max())
    per_cell = (cell / sides).to(device, torch.float32)

    def thickened(points: Tensor) -> Tensor:
        """Just so much that the lattice cannot miss a wall, which would leave crumbs of it."""
        values = distance(points) / cell
        near = (values.abs() < _REACH).nonzero()[:, 0]
        points, own = points[near], values[near]
        beside = (points[:, None] + _STEP * per_cell.diag()).flatten(0, 1)
        normals = unit(distance(beside).view(-1, 3) / cell - own[:, None])
        at_foot, behind = (
            distance(points - (own[:, None] + depth) * normals * per_cell) / cell
            for depth in (0, _WIDTH)
        )
        is_wall = (2 - at_foot / _FLOOR).clamp(0, 1)  # and not just a dip of a noisy field
        return values.index_put((near,), own - is_wall * behind.clamp(0, _WIDTH) / 2)

    vertices, faces = extract_mesh(thickened, size, device=device)
    return _without_bubbles(Mesh(vertices.cpu(), faces.cpu()), 1 / (size[0] * size[1] * size[2]))


def _without_bubbles(mesh: Mesh, cell_volume: float) -> Mesh:
    """A crevice that is narrower than a lattice's cells leaves a row of tiny cavities."""
    if not len(mesh.faces):
        return mesh
    vertices, faces = mesh
    pieces = pieces_of(mesh)
    owners = pieces[faces[:, 0]]
    corners = vertices[faces] - vertices[owners, None]
    volumes = owners.bincount((area_normals(corners) * corners[:, 0]).sum(1) / 3, len(vertices))
    # A small piece that the bounds cut open may seem to have a negative volume too.
    keys, counts = edges_of(faces)[0].unique(return_counts=True)
    volumes[pieces[keys[counts == 1] >> 32]] = 0
    is_kept = ((volumes >= 0) | (volumes < -_CELLS_OF_A_CAVITY * cell_volume))[pieces]
    return Mesh(vertices[is_kept], (is_kept.cumsum(0) - 1)[faces[is_kept[faces[:, 0]]]])
