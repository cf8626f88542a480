"""`fusefield.extract_mesh`."""

import math

import pytest
import torch

import fusefield
from fusefield import extract_mesh
from fusefield.surfaces import extraction, search
from fusefield.surfaces.distance_meshes import mesh_of_distances
from fusefield.surfaces.mesh import is_closed, pieces_of
from shapes import assert_closed_manifold, ball_distance, box_distance, euler_number, seeded, volume

BALL_VOLUME = 4 / 3 * math.pi * 0.3**3


class Counting:
    def __init__(self, field):
        self.field, self.calls = field, []

    def __call__(self, points):
        self.calls.append(points)
        return self.field(points)

    @property
    def points(self):
        return torch.cat(self.calls)


def as_set(mesh):
    return set(map(tuple, mesh.vertices[mesh.faces].flatten(1).tolist()))


def wires(points):
    """A ball with a ring through it that is far thinner than the coarse cells, as 0 and 1."""
    x, y, z = (points - 0.503).unbind(1)
    ring = torch.hypot(torch.hypot(x, y) - 0.35, z - 0.2 * x - 0.011) < 0.009
    return ~(ring | (ball_distance(points, (0.85, 0.5, 0.57), 0.08) < 0))


@pytest.mark.parametrize("resolution", [24, 77, (130, 40, 65)])
def test_a_ball(device, resolution):
    mesh = extract_mesh(ball_distance, resolution, device=device)
    assert mesh.vertices.device.type == mesh.faces.device.type == device
    assert_closed_manifold(mesh)
    assert euler_number(mesh) == 2
    assert ball_distance(mesh.vertices).abs().max() < 1e-3
    assert volume(*mesh) == pytest.approx(BALL_VOLUME, rel=0.02)


@pytest.mark.parametrize("kind", ["noise", "whole numbers"])
def test_every_case_of_a_cell_gives_a_closed_manifold(device, kind):
    inner = torch.randn(17, 17, 17, generator=seeded())
    values = torch.nn.functional.pad(inner if kind == "noise" else inner.round(), [1] * 6, value=1)
    cases = (values < 0).unfold(0, 2, 1).unfold(1, 2, 1).unfold(2, 2, 1).reshape(-1, 8)
    assert len(cases.unique(dim=0)) > (255 if kind == "noise" else 230)
    values = values.to(device)
    mesh = extract_mesh(lambda p: values[tuple(p.round().long().T)], 18, 0, (0, 18), None, device)
    assert_closed_manifold(mesh)
    assert volume(*mesh) > 0


@pytest.mark.parametrize(
    "field",
    [
        lambda p: box_distance(p, (0.25, 0.25, 0.25), (0.5, 0.75, 0.8)),
        lambda p: 1e-6 * ball_distance(p),
        lambda p: (40 * ball_distance(p)).exp() - 1,
        lambda p: (12 * p).sin().sum(1),
        lambda p: ball_distance(p, 0.515625, 0.012).minimum(ball_distance(p, 0.1, 0.05)),
        lambda p: wires(p).float() - 0.5,
    ],
)
def test_the_search_finds_all_that_evaluating_everything_does(device, field):
    searched = extract_mesh(field, 128, device=device)
    assert as_set(searched) == as_set(extract_mesh(field, 128, device=device, coarsest=128))
    assert len(searched.faces) > 500


def test_a_thin_part_is_followed(device):
    field = Counting(wires)
    mesh = extract_mesh(field, 256, 0.5, device=device)
    assert_closed_manifold(mesh)
    assert euler_number(mesh) == 0 and len(pieces_of(mesh).unique()) == 1
    assert len(field.points) < 0.02 * 256**3


def test_only_points_near_the_surface_and_within_the_bounds_are_evaluated():
    field = Counting(ball_distance)
    mesh = extract_mesh(field, (250, 250, 150), bounds=[[0, 0, 0], [1, 1, 0.6]], device="cpu")
    assert len(field.points) < 0.06 * 250**3
    assert field.points.min() == 0 and field.points[:, 2].max() == pytest.approx(0.6)
    assert not is_closed(mesh.faces) and mesh.vertices[:, 2].max() == pytest.approx(0.6)


@pytest.mark.parametrize("resolution", [(128, 128, 4), (8, 256, 256), (40, 300, 17)])
def test_a_side_with_few_cells(resolution):
    searched = extract_mesh(ball_distance, resolution, device="cpu")
    assert is_closed(searched.faces) and volume(*searched) == pytest.approx(BALL_VOLUME, rel=0.25)


def test_only_tiny_cavities_of_a_distance_field_are_left_out(device):
    def field(points):
        cavities = ball_distance(points, 0.4, 0.1).minimum(ball_distance(points, 0.6, 0.02))
        return ball_distance(points).maximum(-cavities).minimum(ball_distance(points, 0.9, 0.04))

    cleaned = mesh_of_distances(field, [40] * 3, torch.ones(3), torch.device(device))
    assert_closed_manifold(cleaned)
    assert (euler_number(extract_mesh(field, 40, device=device)), euler_number(cleaned)) == (8, 6)
    assert ball_distance(cleaned.vertices, 0.6, 0.02).min() > 0.05
    assert field(cleaned.vertices).abs().max() < 0.1 / 40


@pytest.mark.parametrize("cells", [0.02, 0.3, 0.9])
def test_a_wall_that_is_thinner_than_a_cell_stays_whole(device, cells):
    def shell(points):
        return ball_distance(points, 0.51).abs() - cells / 80

    mesh = mesh_of_distances(shell, [40] * 3, torch.ones(3), torch.device(device))
    assert euler_number(mesh) == 4 != euler_number(extract_mesh(shell, 40, device=device))
    assert shell(mesh.vertices).abs().max() < 0.7 / 40


def test_a_dip_that_stays_above_zero_is_no_wall():
    def dip(points):
        return ball_distance(points, radius=-0.4 / 40)

    assert not len(mesh_of_distances(dip, [40] * 3, torch.ones(3), torch.device("cpu")).faces)


def test_chunks_change_nothing(monkeypatch):
    whole = extract_mesh(ball_distance, 70, device="cpu")
    monkeypatch.setattr(search, "_POINTS_PER_CALL", 4096)
    monkeypatch.setitem(search._PARENTS_AT_ONCE, "cpu", 300)
    monkeypatch.setattr(extraction, "_CELLS_AT_ONCE", 999)
    assert all(map(torch.equal, whole, extract_mesh(ball_distance, 70, device="cpu")))


def test_a_field_that_is_not_repeatable_has_no_cracks():
    generator = seeded()

    def field(points):
        return ball_distance(points) + 0.004 * torch.randn(len(points), generator=generator)

    assert_closed_manifold(extract_mesh(field, 80, device="cpu"))


@pytest.mark.filterwarnings("error")
def test_a_beam_that_holds_the_surface_changes_nothing(device):
    whole = extract_mesh(ball_distance, 128, device=device)
    within = extract_mesh(ball_distance, 128, beam=len(whole.vertices) + 10, device=device)
    assert all(map(torch.equal, whole, within))


def test_a_narrow_beam_bounds_the_work_and_is_reported(device):
    field = Counting(ball_distance)
    with pytest.warns(RuntimeWarning, match="beam of 500 cells was too narrow") as caught:
        mesh = extract_mesh(field, 4096, beam=500, device=device)
    assert caught[0].filename == __file__
    assert len(field.points) <= 34**3 + 7 * 500 * 64
    assert 500 <= len(mesh.faces) <= 5 * 500
    assert ball_distance(mesh.vertices).abs().max() < 1e-5


@pytest.mark.parametrize("value", [1, -1, 0, math.inf])
def test_no_surface_is_an_empty_mesh(device, value):
    vertices, faces = extract_mesh(lambda p: torch.full_like(p[:, :1], value), 100, device=device)
    assert vertices.shape == faces.shape == (0, 3)


def test_infinite_values_and_arrays_of_numpy():
    def field(points):
        return (ball_distance(points).sign() * math.inf).nan_to_num(1, math.inf, -math.inf).numpy()

    mesh = extract_mesh(field, 50, device="cpu")
    assert_closed_manifold(mesh)
    assert volume(*mesh) == pytest.approx(BALL_VOLUME, rel=0.02)


def test_map_coordinates_keep_their_digits():
    centre = torch.tensor([4e5, 5.3e6, 100], dtype=torch.float64)
    mesh = extract_mesh(
        lambda p: (p - centre).norm(dim=1), 30, 3, (centre - 5, centre + 5), None, "cpu"
    )
    assert_closed_manifold(mesh)
    assert ((mesh.vertices - centre).norm(dim=1) - 3).abs().max() < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_gives_its_device_and_precision(device, dtype):
    plane = torch.nn.Linear(3, 1, device=device, dtype=dtype)
    level = plane(torch.full((3,), 0.5).to(plane.weight)).item()
    vertices, _ = extract_mesh(plane, 9, level)
    assert (vertices.dtype, vertices.device.type, vertices.requires_grad) == (dtype, device, False)
    assert len(vertices) > 50 and (plane(vertices) - level).abs().max() < 1e-3


def test_one_of_our_modules():
    network = {"n_neurons": 64, "bias": True, "init": "sphere", "sphere_radius": 0.5}
    model = fusefield.Network(3, 1, network)
    mesh = extract_mesh(model, 40, bounds=(-1.5, 1.5))
    assert_closed_manifold(mesh)
    assert model(mesh.vertices).abs().max() < 0.02


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"resolution": bad}, "resolution is") for bad in (0, 2.5, (8, 8), 2**17, "8", None)),
        *(({"bounds": bad}, "bounds is") for bad in (1, (1, 0), [[0, 1]] * 3, (0, math.inf), "ab")),
        *(({"beam": bad}, "beam is") for bad in (0, 1e3)),
        ({"field": torch.nn.Linear(3, 1), "bounds": (5e5, 5e5 + 1)}, "too far from the origin"),
        ({"level": math.nan}, "level is nan"),
        ({"field": lambda p: p}, r"shape \(\d+, 3\)"),
        ({"field": lambda p: (p[:, 0] - 0.5).sqrt()}, r"NaN at \[0.0, 0.0, 0.0\]"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        extract_mesh(**{"field": ball_distance, "resolution": 8} | arguments)
