"""Signed distances of meshes with the flaws that real ones have, and of oriented points."""

import math

import pytest
import torch

from fusefield import extract_mesh
from fusefield.meshes import Mesh, Solid
from fusefield.surfaces.mesh import area_normals
from fusefield.surfaces.solid import SHEET_THICKNESS
from shapes import ball_distance, box, box_distance, joined, seeded, sphere_points

AROUND_THE_BOX = 4 * torch.rand(4000, 3, generator=seeded()).double() - torch.tensor([1.5, 1, 0.5])
IN_THE_CUBE = torch.rand(4000, 3, generator=seeded())


def flipped(mesh, share):
    which = torch.rand(len(mesh.faces), 1, generator=seeded(3)) < share
    return Mesh(mesh.vertices, mesh.faces.flip(1).where(which, mesh.faces))


def loose(mesh, jitter=0.0):
    corners = mesh.vertices[mesh.faces].view(-1, 3)
    corners = corners + jitter * torch.randn(corners.shape, generator=seeded())
    return Mesh(corners, torch.arange(len(corners)).view(-1, 3))


def ball(resolution=20):
    return extract_mesh(ball_distance, resolution, device="cpu")


def cubes(high=(1, 2, 3)):
    cells = torch.cartesian_prod(*(torch.arange(side) for side in high))
    return joined(*(box(cell.tolist(), (cell + 1).tolist()) for cell in cells))


FLAWS = {
    "none": box(),
    "inside out": flipped(box(), 1),
    "some flipped": flipped(box(), 0.5),
    "loose and flipped": flipped(loose(box()), 0.5),
    "loose, with cracks": flipped(loose(box(), 1e-5), 0.5),
    "twice": joined(box(), box()),
    "both sides": joined(box(), flipped(box(), 1)),
    "collapsed faces": Mesh(box().vertices, torch.cat([box().faces, torch.tensor([[0, 0, 7]])])),
    "a stray vertex": Mesh(torch.cat([box().vertices, torch.full((1, 3), math.nan)]), box().faces),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_flaws_that_leave_the_distances_exact(flaw):
    solid = Solid(*FLAWS[flaw])
    expected = box_distance(AROUND_THE_BOX)
    torch.testing.assert_close(solid.distance(AROUND_THE_BOX), expected, rtol=0, atol=1e-4)
    assert torch.equal(solid.contains(AROUND_THE_BOX), expected < 0) and solid.sheet_share == 0


UNIONS = {
    "overlapping": joined(box(high=(1, 2, 2)), box(low=(0, 0, 1))),
    "overlapping, one flipped": joined(box(high=(1, 2, 2)), flipped(box(low=(0, 0, 1)), 1)),
    "touching": joined(box(high=(1, 2, 1)), box(low=(0, 0, 1))),
    "cubes": cubes(),
    "cubes, flipped": flipped(cubes(), 0.5),
    "nested": joined(box(), box((0.3, 0.3, 0.3), (0.7, 1, 1))),
    "nested, flipped": flipped(joined(box(), box((0.3, 0.3, 0.3), (0.7, 1, 1))), 0.5),
}


@pytest.mark.parametrize("union", UNIONS)
def test_faces_within_other_parts_are_no_surface(union):
    solid = Solid(*UNIONS[union])
    points = torch.cat([AROUND_THE_BOX, IN_THE_CUBE * torch.tensor([1, 2, 3])])
    torch.testing.assert_close(solid.distance(points), box_distance(points), rtol=0.02, atol=0.02)
    on_surface, normals = solid.surface_points(2000, seeded())
    assert box_distance(on_surface).abs().max() < 2e-3
    assert (box_distance(on_surface + 0.01 * normals) > 0).float().mean() > 0.995


@pytest.mark.parametrize("share", [0, 1])
def test_a_cavity_stays_one(share):
    inner = (0.3, 0.3, 0.3), (0.7, 1, 1)
    solid = Solid(*flipped(joined(box(), flipped(box(*inner), 1)), share))
    points = IN_THE_CUBE * torch.tensor([1, 2, 3])
    expected = box_distance(points).maximum(-box_distance(points, *inner))
    torch.testing.assert_close(solid.distance(points), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_hole_gets_a_lid(share):
    vertices, faces = ball()
    solid = Solid(*flipped(Mesh(vertices, faces[vertices[faces][..., 2].amax(1) < 0.751]), share))
    expected = ball_distance(IN_THE_CUBE).maximum(IN_THE_CUBE[:, 2] - 0.75)
    is_clear = expected.abs() > 0.01
    assert torch.equal(solid.contains(IN_THE_CUBE)[is_clear], expected[is_clear] < 0)
    axis = torch.tensor([0.5, 0.5, 0]) + torch.linspace(0.7, 0.8, 11)[:, None] * torch.eye(3)[2]
    slopes = solid.distance(axis).diff() / axis[:, 2].diff()
    assert slopes.min() > 0.5 and slopes.max() < 3
    near = solid.points_near(torch.zeros(3000), seeded())
    assert 0.05 < ((near - torch.tensor([0.5, 0.5, 0.75])).norm(dim=1) < 0.15).float().mean() < 0.1


def test_a_floor_gets_a_thickness_and_spoils_nothing_on_it():
    floor = Mesh(box((-5, -5, 0), (5, 5, 1)).vertices, box().faces[:2])
    solid = Solid(*joined(floor, loose(box((0, 0, 0.001)), 1e-5)))
    expected = box_distance(AROUND_THE_BOX).minimum(
        AROUND_THE_BOX[:, 2].abs() - 5 * SHEET_THICKNESS
    )
    torch.testing.assert_close(solid.distance(AROUND_THE_BOX), expected, rtol=0, atol=0.035)
    assert solid.sheet_share == pytest.approx(100 / 122, rel=0.03)
    assert Solid(*floor).distance(torch.zeros(3)) == pytest.approx(-5 * SHEET_THICKNESS)


def test_buried_faces_and_those_of_thin_parts_are_not_clear():
    solid = Solid(*joined(UNIONS["overlapping"], box((2, 0, 0), (2.005, 1, 1))))
    clear = solid.clear_triangles(0.01)
    large = clear[area_normals(clear).norm(dim=1) > 0.002]
    assert box_distance(large.mean(1)).abs().max() < 1e-5
    assert area_normals(large).norm(dim=1).sum() > 0.95 * 22


def test_a_closed_foil_is_a_sheet_too():
    solid = Solid(*joined(box(), box((2, 0, 0), (2.0001, 1, 1))))
    assert solid.distance(torch.tensor([2, 0.5, 0.5])) == pytest.approx(-1.5 * SHEET_THICKNESS)


def test_a_concave_face_that_was_cut_into_a_fan():
    outline = torch.tensor([[2, 1], [1, 1], [1, 2], [0, 2], [0, 0], [2, 0]]).double()
    vertices = torch.cat([torch.nn.functional.pad(outline, (0, 1), value=z) for z in (0, 1)])
    lids = [face for i in range(1, 5) for face in ([0, i + 1, i], [6, i + 6, i + 7])]
    steps = [(i, (i + 1) % 6) for i in range(6)]
    walls = [face for i, j in steps for face in ([i, j, j + 6], [i, j + 6, i + 6])]
    in_the_notch = torch.tensor([[1.3, 1.3, 0.001], [1.3, 1.4, 0.999]])
    distances = Solid(vertices, lids + walls).distance(in_the_notch)
    torch.testing.assert_close(distances, torch.full((2,), 0.3), rtol=0, atol=0.01)


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 0), (1, 5e6)])
def test_any_units(scale, offset):
    solid = Solid(box().vertices.numpy() * scale + offset, box().faces.int().numpy())
    distances = solid.distance((AROUND_THE_BOX * scale + offset).view(40, 100, 3)) / scale
    torch.testing.assert_close(distances.flatten(), box_distance(AROUND_THE_BOX), rtol=0, atol=1e-5)


@pytest.mark.parametrize("flaw", ["none", "inwards", "strays", "uneven", "repeated", "open"])
def test_oriented_points(flaw):
    points = sphere_points(6000)
    chance = torch.rand(len(points), generator=seeded(1))
    kept = {"uneven": (points[:, 0] > 0) | (chance < 0.15), "open": points[:, 0] < 0.9}
    signs = {"inwards": -torch.ones_like(chance), "strays": (chance - 0.05).sign()}
    normals = points * signs.get(flaw, chance + 0.1)[:, None]
    rows = (
        torch.arange(len(points)).repeat(20) if flaw == "repeated" else kept.get(flaw, chance >= 0)
    )
    solid = Solid.from_points(0.5 + 0.3 * points[rows], normals[rows], 48)
    errors = solid.distance(IN_THE_CUBE) - ball_distance(IN_THE_CUBE)
    assert errors.abs().max() < (0.04 if flaw == "open" else 0.006)


def test_other_defaults_of_pytorch_change_nothing():
    torch.set_default_dtype(torch.float64)
    try:
        points = sphere_points(500)
        solids = Solid(*UNIONS["overlapping"]), Solid.from_points(points, points, 16)
        with torch.device("meta"):
            found = [solid.distance(solid.surface_points(99)[0]).abs().max() for solid in solids]
    finally:
        torch.set_default_dtype(torch.float32)
    assert max(found) < 0.02


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: Solid(box().vertices[:, :2], box().faces),
            r"vertices must have the shape \(n, 3\)",
        ),
        (lambda: Solid(box().vertices, box().faces + 1), "from 0 to 7"),
        (lambda: Solid(box().vertices, box().faces.float()), "integers"),
        (lambda: Solid(box().vertices / 0, box().faces), "finite"),
        (lambda: Solid(box().vertices * 0, box().faces), "coincide"),
        (lambda: Solid(box(high=(1, 0, 0)).vertices, box().faces), "none of its faces has an area"),
        (lambda: Solid(*box()).distance(torch.zeros(3, 2)), "shape"),
        (lambda: Solid(*box()).contains(torch.full((1, 3), math.nan)), "finite"),
        (lambda: Solid.from_points(sphere_points(99), torch.zeros(99, 3)), "0 different points"),
        (
            lambda: Solid.from_points(
                sphere_points(999), sphere_points(999) * IN_THE_CUBE[:999, :1].sub(0.5)
            ),
            "orient them first",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
