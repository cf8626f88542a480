"""Making triangles as people have them fit for winding numbers.

A patch is a set of faces that are joined by edges which no third face shares. Each patch is turned
to face outwards as a whole. One without an inside, such as a leaf or a floor, is a sheet.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fusefield.cpu.triangles import TriangleTree
from fusefield.surfaces.mesh import (
    area_normals,
    components,
    draw_by_weight,
    draw_within,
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
_FLAP_WINDINGS = -0.85, -0.45  # before a face whose back is hardly inside, if at all


class Mended(NamedTuple):
    """Triangles as corners (n, 3, 3)."""

    walls: Tensor
    sheets: Tensor
    has_holes: bool


def mend(vertices: Tensor, faces: Tensor) -> Mended:
    """The vertices are in the unit cube."""
    faces = _welded(vertices, faces)
    if not len(faces):
        raise ValueError("none of its faces has an area")
    patches, is_reversed, is_open = _patches(faces)
    corners = _turned(vertices[faces], is_reversed)
    probes = _Probes(corners, patches, len(is_open))
    front, back = probes.escapes(TriangleTree(corners))
    is_decided = (front + back >= _LEAST_SEEN) & (
        front.maximum(back) >= _CLEAR_RATIO * front.minimum(back)
    )

    # What rays cannot see stays as the file has it, given how the file has what they can see.
    normals = area_normals(corners)
    areas, seen = normals.norm(dim=1), (front - back).sign() * is_decided
    as_stored = probes.total(areas * (1 - 2 * is_reversed.float()))
    sense = (as_stored * seen).sum() / (probes.total(areas) * is_decided).sum().clamp(min=1e-30)
    stored = as_stored * (-1 if sense < 0 else 1) / probes.total(areas).clamp(min=1e-30)
    # A hidden closed patch is a cavity only if all of it faces inwards, in a file without doubt.
    outward = probes.total((normals * (corners[:, 0] - 0.5)).sum(1)).sign()
    is_trusted = is_open | (stored.abs().minimum(sense.abs()) > _NEARLY_ALL)
    is_inward = torch.where(is_decided, seen, torch.where(is_trusted, stored, outward)) < 0
    corners = _turned(corners, is_inward[patches])

    # A large sheet spoils the winding numbers around it, so the plain cases go first.
    is_sheet = torch.zeros_like(is_open)
    for may_be_sheet in (is_open & ~is_decided, is_open):
        if (may_be_sheet & ~is_sheet).any():
            windings = probes.windings(TriangleTree(corners[~is_sheet[patches]]))
            is_sheet |= may_be_sheet & (windings > _SHEET_WINDING)
    in_sheet = is_sheet[patches]
    walls, sheets = corners[~in_sheet], corners[in_sheet]
    if has_holes := bool((is_open & ~is_sheet).any()):  # a wall may end in a flap, such as a brim
        before = TriangleTree(walls).windings(walls.mean(1) + NUDGE * unit(area_normals(walls)))
        sheets = torch.cat(
            [sheets, walls[(before > _FLAP_WINDINGS[0]) & (before < _FLAP_WINDINGS[1])]]
        )
    return Mended(walls, sheets, has_holes)


def _welded(vertices: Tensor, faces: Tensor) -> Tensor:
    """With one vertex for each place, and without faces that are repeated or have collapsed."""
    faces = first_at_each_place(vertices)[faces]
    a, b, c = faces.sort(1).values.unbind(1)
    firsts = first_of_each((first_of_each((a << 32) + b) << 32) + c)
    faces = faces[(firsts == torch.arange(len(faces))) & (a < b) & (b < c)]
    return faces if area_normals(vertices[faces]).any() else faces[:0]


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
        self._patches, self._n_patches = patches, n_patches
        generator, normals = torch.Generator().manual_seed(0), area_normals(corners)
        areas = normals.norm(dim=1).double()
        n_each = min(
            max(_RAYS_FOR_SMALL_PATCHES // n_patches, _FEWEST_RAYS_PER_PATCH), _RAYS_PER_PATCH
        )
        within_patch = areas / self.total(areas).clamp(min=1e-30)[patches]
        chosen = torch.cat(
            [
                draw_by_weight(areas, _RAYS, generator),
                draw_by_weight(within_patch, n_each * n_patches, generator),
            ]
        )
        self._owners, self._points = patches[chosen], draw_within(corners[chosen], generator)
        self._normals = unit(normals[chosen])
        self._directions = self._normals + unit(
            torch.empty_like(self._normals).normal_(generator=generator)
        )

    def total(self, of_faces: Tensor) -> Tensor:
        return self._patches.bincount(of_faces, self._n_patches)

    def escapes(self, tree: TriangleTree) -> list[Tensor]:
        """For each patch, the shares of rays from its front and from its back that hit nothing."""
        shares = []
        for side in (1, -1):
            origins = self._points + side * NUDGE / 16 * self._normals
            shares.append(self._mean(tree.first_hits(origins, side * self._directions) < 0))
        return shares

    def windings(self, tree: TriangleTree) -> Tensor:
        """For each patch, how far the winding number beside it is from a whole one."""
        windings = tree.windings(self._points + NUDGE * self._normals)
        return self._mean((windings - windings.round()).abs())

    def _mean(self, values: Tensor) -> Tensor:
        counts = self._owners.bincount(minlength=self._n_patches)
        return self._owners.bincount(values.float(), self._n_patches) / counts.clamp(min=1)
