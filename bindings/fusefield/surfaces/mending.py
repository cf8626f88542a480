"""Making triangles as people have them fit for winding numbers.

A patch is a set of faces that are joined by edges which no third face shares. Each patch is turned
to face outwards as a whole. One without an inside, such as a leaf or a floor, is a sheet.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.cpu.triangles import TriangleTree
from fusefield.surfaces.mesh import (
    RandomPoints,
    area_normals,
    areas_of,
    components,
    edges_of,
    first_at_each_place,
    first_of_each,
    unit,
)

NUDGE = 2e-4
"""How far from a face its sides are looked at. Narrower slits count as shut."""

_RAYS = 2**15
_RAYS_PER_PATCH, _FEWEST_RAYS_PER_PATCH, _RAYS_FOR_SMALL_PATCHES = 64, 4, 2**21
# Rays decide if this share of them escapes, and that many times more from one side.
_LEAST_SEEN, _CLEAR_RATIO = 0.01, 2
_NEARLY_ALL = 0.8  # as a mean of 1 and -1
# Beside a flat sheet the winding number is off a whole one by 0.5, and beside a bowl by 0.2.
_SHEET_WINDING = 0.3
_LEAST_AREA_OF_A_FOIL = 1e-4
_LONGEST_EDGE, _MOST_TO_SPLIT = 0.1, 2**20
_FLAP_WINDINGS, _DEEP_WINDING = (0.15, 0.55), 0.75


class Mended(NamedTuple):
    """Triangles as corners (n, 3, 3)."""

    walls: Tensor
    sheets: Tensor
    has_holes: bool


def mend(vertices: Tensor, faces: Tensor) -> Mended:
    """The vertices are in the unit cube."""
    faces, is_repeated = _welded(vertices, faces)
    if not area_normals(vertices[faces]).any():
        raise ValueError("none of its faces has an area")
    patches, is_reversed, is_open = _patches(faces)
    corners = _turned(vertices[faces], is_reversed)
    probes = _Probes(corners, patches, len(is_open))
    front, back = probes.escapes(TriangleTree(corners))
    is_seen = front + back >= _LEAST_SEEN
    is_decided = is_seen & (front.maximum(back) >= _CLEAR_RATIO * front.minimum(back))

    # What rays cannot decide stays as the file has it, given how the file has the rest.
    by_rays = (front - back).sign() * is_decided
    as_stored = probes.mean(1 - 2 * is_reversed.float())
    sense = (probes.areas * as_stored * by_rays).sum() / (probes.areas * is_decided).sum()
    by_file = -as_stored if sense < 0 else as_stored
    is_trusted = as_stored.abs().minimum(sense.abs()) > _NEARLY_ALL
    # So a hidden closed patch is a cavity only if a file without doubt has it face inwards.
    by_volume = probes.mean((unit(area_normals(corners)) * (corners[:, 0] - 0.5)).sum(1))
    outward = torch.where(
        is_decided, by_rays, torch.where(is_trusted | is_open, by_file, by_volume)
    )
    corners = _turned(corners, (outward < 0)[patches])

    def windings_without(left_out: Tensor) -> Tensor:
        return probes.windings(corners[~left_out[patches]], outward < 0)

    # Walls between cells that touch could face either way, and the outer ones do without them.
    is_dropped = is_open & ~is_seen & (~is_trusted | (probes.mean(is_repeated) > 0.5))
    if is_dropped.any():
        is_dropped &= probes.mean_of_points(windings_without(is_dropped)) > _DEEP_WINDING
    thickness = 2 / 3 * by_volume.abs()  # of a closed plate
    is_sheet = ~is_open & (thickness < 2 * NUDGE) & (probes.areas > _LEAST_AREA_OF_A_FOIL)
    # A large sheet spoils the winding numbers around it, so the plain cases go first.
    for suspects in (is_seen & ~is_decided, ~is_seen, is_decided):
        if (suspects := suspects & is_open & ~is_dropped).any():
            windings = windings_without(is_sheet | is_dropped)
            unevenness = probes.mean_of_points((windings - windings.round()).abs())
            is_sheet |= suspects & (unevenness > _SHEET_WINDING)
    is_wall = ~(is_sheet | is_dropped)
    walls, sheets = _shortened(corners[is_wall[patches]]), corners[is_sheet[patches]]
    has_holes = bool((is_open & is_wall).any())
    return Mended(walls, torch.cat([sheets, _flaps(walls)]) if has_holes else sheets, has_holes)


def _shortened(corners: Tensor) -> Tensor:
    """The long slivers of CAD programs have large boxes, which can double the time of a query."""
    done = []
    while 0 < len(corners) < _MOST_TO_SPLIT:
        lengths, first = (corners - corners.roll(-1, 1)).norm(dim=2).max(1)
        is_long = lengths > _LONGEST_EDGE
        done.append(corners[~is_long])
        rows = is_long.nonzero()
        a, b, c = corners[rows, (first[rows] + torch.arange(3)) % 3].unbind(1)
        middle = (a + b) / 2
        corners = torch.cat([torch.stack([a, middle, c], 1), torch.stack([middle, b, c], 1)])
    return torch.cat([*done, corners])


def _flaps(walls: Tensor) -> Tensor:
    """Those with hardly any inside behind them, as on a brim."""
    behind = TriangleTree(walls).windings(walls.mean(1) - NUDGE * unit(area_normals(walls)))
    return walls[(behind > _FLAP_WINDINGS[0]) & (behind < _FLAP_WINDINGS[1])]


def _welded(vertices: Tensor, faces: Tensor) -> tuple[Tensor, Tensor]:
    """With one vertex for each place, and each face once. Also tells which were repeated."""
    faces = first_at_each_place(vertices)[faces]
    a, b, c = faces.sort(1).values.unbind(1)
    counts = first_of_each((first_of_each((a << 32) + b) << 32) + c).bincount(minlength=len(faces))
    is_kept = (counts > 0) & (a < b) & (b < c)
    return faces[is_kept], counts[is_kept] > 1


def _patches(faces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each face's patch, whether it runs against that, and which patches have a border."""
    keys, rises = (each.flatten() for each in edges_of(faces))
    keys, sides = keys.sort(stable=True)
    counts = keys.unique_consecutive(return_counts=True)[1]
    is_paired = (counts == 2).repeat_interleave(counts)
    one, other = sides[is_paired].view(-1, 2).T
    # Nodes 2i and 2i + 1 are the front and the back of face i.
    ends, other_ends = 2 * (one // 3), 2 * (other // 3) + (rises[one] == rises[other])
    links = torch.cat([ends, ends ^ 1]), torch.cat([other_ends, other_ends ^ 1])
    fronts, backs = components(2 * len(faces), *links).view(-1, 2).T
    distinct, patches = fronts.minimum(backs).unique(return_inverse=True)
    is_open = torch.zeros(len(distinct), dtype=torch.bool)
    is_open[patches[sides[~is_paired] // 3]] = True
    is_open[patches[fronts == backs]] = True  # one-sided, so it has a seam
    return patches, fronts > backs, is_open


def _turned(corners: Tensor, which: Tensor) -> Tensor:
    return torch.where(which[:, None, None], corners.flip(1), corners)


class _Probes:
    """Random points by area, and some more on each patch, however small that is."""

    def __init__(self, corners: Tensor, patches: Tensor, n_patches: int) -> None:
        generator, areas = torch.Generator().manual_seed(0), areas_of(corners).double()
        self.areas, self._patches = patches.bincount(areas), patches
        self._shares = areas / self.areas.clamp(min=1e-30)[patches]
        n_each = min(_RAYS_FOR_SMALL_PATCHES // n_patches, _RAYS_PER_PATCH)
        n_small = max(n_each, _FEWEST_RAYS_PER_PATCH) * n_patches
        by_area = RandomPoints(corners).draw(_RAYS, generator)
        by_patch = RandomPoints(corners, self._shares).draw(n_small, generator)
        self._points, self._normals, chosen = map(torch.cat, zip(by_area, by_patch, strict=True))
        self._owners = patches[chosen]
        noise = torch.empty_like(self._normals).normal_(generator=generator)
        self._directions = self._normals + unit(noise)

    def mean(self, of_faces: Tensor) -> Tensor:
        """For each patch, by area."""
        return self._patches.bincount(of_faces * self._shares)

    def mean_of_points(self, values: Tensor) -> Tensor:
        counts = self._owners.bincount(minlength=len(self.areas))
        return self._owners.bincount(values.double(), len(self.areas)) / counts.clamp(min=1)

    def escapes(self, tree: TriangleTree) -> list[Tensor]:
        """For each patch, the shares of rays from its front and from its back that hit nothing."""
        shares = []
        for side in (1, -1):
            origins = self._points + side * NUDGE / 16 * self._normals
            shares.append(
                self.mean_of_points(tree.first_hits(origins, side * self._directions) < 0)
            )
        return shares

    def windings(self, corners: Tensor, is_turned: Tensor) -> Tensor:
        """Of those triangles, just behind each point."""
        if not len(corners):
            return torch.zeros(len(self._points))
        backwards = torch.where(is_turned[self._owners, None], self._normals, -self._normals)
        return TriangleTree(corners).windings(self._points + NUDGE * backwards)
