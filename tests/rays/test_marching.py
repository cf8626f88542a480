"""Boxes, marching through grids, and the estimator that keeps those."""

import math

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from fusefield import rays

BOX = [-1.0, -1, -1, 1, 1, 2]


def random_case(n_rays=70):
    estimator = rays.OccGridEstimator(BOX, [3, 4, 5], levels=3)
    estimator.binaries = torch.rand(3, 3, 4, 5) < 0.4
    return 3 * torch.randn(n_rays, 3), normalize(torch.randn(n_rays, 3)), estimator


def step_by_step(origin, direction, estimator, t, far, size, cone_angle):
    while (middle := t + (step := max(size, t * cone_angle)) / 2) < min(far, 30):
        point = [o + d * middle for o, d in zip(origin, direction, strict=True)]
        for box, cells in zip(estimator.aabbs.tolist(), estimator.binaries.tolist(), strict=True):
            shares = [(point[i] - box[i]) / (box[i + 3] - box[i]) for i in range(3)]
            if all(0 <= share < 1 for share in shares):
                x, y, z = (int(share * n) for share, n in zip(shares, (3, 4, 5), strict=True))
                if cells[x][y][z]:
                    yield t, t + step
                break
        t += step


@pytest.mark.parametrize("cone_angle", [0, 0.03])
def test_samples_are_the_steps_whose_middles_are_occupied(cone_angle):
    origins, directions, estimator = random_case()
    directions[:3] = torch.eye(3)
    near, far = 4 * torch.rand(70), 12 * torch.rand(70)
    far[::2] = torch.inf
    expected = [
        (ray, *sample)
        for ray, (o, d, *planes) in enumerate(
            zip(*(each.tolist() for each in (origins, directions, near, far)), strict=True)
        )
        for sample in step_by_step(o, d, estimator, *planes, 0.07, cone_angle)
    ]
    found = estimator.sampling(
        origins, directions, t_min=near, t_max=far, render_step_size=0.07, cone_angle=cone_angle
    )
    assert len(expected) > 300
    assert_close(torch.stack(found, 1), torch.tensor(expected))


@pytest.mark.parametrize("cone_angle", [0, 0.03])
def test_a_march_carries_on_where_it_stopped(cone_angle):
    origins, directions, estimator = random_case()
    grids = origins, directions, estimator.binaries, estimator.aabbs
    intervals, whole, _ = rays.traverse_grids(*grids, None, None, 0.07, cone_angle)
    edges = intervals.vals[intervals.is_left], intervals.vals[intervals.is_right]
    assert_close(sum(edges) / 2, whole.vals)
    stops, is_alive, parts = None, torch.ones(70, dtype=torch.bool), []
    while is_alive.any():
        _, part, stops = rays.traverse_grids(
            *grids, stops, None, 0.07, cone_angle, 9, True, is_alive
        )
        is_alive = part.packed_info[:, 1] == 9
        parts.append(part)
    indices, order = torch.cat([part.ray_indices for part in parts]).sort(stable=True)
    assert len(parts) > 3 and torch.equal(indices, whole.ray_indices)
    assert_close(torch.cat([part.vals for part in parts])[order], whole.vals)


def test_rays_along_walls_and_rays_that_are_none():
    origins = torch.tensor([[-3.0, 1, 0], [-3, 2, 0], [3, 0, 0], [0, 0, 0], [0, 0, 0], [0, 0, 0]])
    directions = torch.tensor([[1.0, 0, 0]] * 4 + [[0, 0, 0], [math.nan, 0, 0]])
    found = rays.ray_aabb_intersect(origins, directions, torch.tensor([BOX]), 0, 3.5, -1)
    assert torch.cat(found, 1).tolist() == [[2, 3.5, 1], *[[-1, -1, 0]] * 2, [0, 1, 1]] + 2 * [
        [-1, -1, 0]
    ]
    estimator = rays.OccGridEstimator(BOX, 2)
    estimator.binaries.fill_(True)
    assert set(estimator.sampling(origins[1:], directions[1:])[0].tolist()) == {2}


@pytest.mark.parametrize("n_rays", [0, 5])
def test_an_empty_grid_and_no_rays(n_rays):
    origins, directions, _ = random_case(n_rays)
    found = rays.OccGridEstimator(BOX, 4).sampling(origins, directions, pytest.fail)
    assert [(each.shape, each.dtype) for each in found] == [
        ((0,), dtype) for dtype in (torch.int64, torch.float32, torch.float32)
    ]


def test_hidden_samples_are_left_out():
    estimator = rays.OccGridEstimator(BOX, 2)
    estimator.binaries.fill_(True)
    ray = torch.tensor([[0.0, 0, -1]]), torch.eye(3)[2:]
    for function in (
        {"sigma_fn": lambda t, *_: 99.0 * t},
        {"alpha_fn": lambda t, *_: t.ceil() > 0},
    ):
        assert estimator.sampling(*ray, render_step_size=0.5, **function)[1].tolist() == [0, 0.5]


def test_a_step_size_may_be_a_tensor_and_a_near_plane_must_be_finite():
    origins, directions, grid = random_case()
    assert len(
        grid.sampling(origins, directions, render_step_size=torch.ones(1), stratified=True)[0]
    )
    for t_min in (None, torch.full((70,), -math.inf)):
        with pytest.raises(ValueError, match="near plane is -inf"):
            grid.sampling(origins, directions, near_plane=-math.inf, t_min=t_min)


def test_updates_find_a_ball_and_forget_it():
    estimator = rays.OccGridEstimator([-1, -1, -1, 1, 1, 1], 8, levels=2)
    estimator.occs[0] = -1

    def ball(points):
        return torch.where((points - torch.tensor([0.5, 0, 0])).norm(dim=1) < 0.45, torch.inf, 0)

    for step in range(0, 512, 16):
        estimator.update_every_n_steps(step, ball)
    assert estimator.binaries[0, 5:7, 3:5, 3:5].all() and not estimator.binaries[:, :4].any()
    assert estimator.binaries[1, 4:6, 3:5, 3:5].sum() == estimator.binaries[1].sum() > 0
    for _ in range(60):
        estimator.update_every_n_steps(512, lambda points: points[:, :1] < 0, ema_decay=0.1)
    assert estimator.binaries.sum() == estimator.binaries[:, :4].sum() == 511
    assert estimator.occs[0] == -1


def test_the_grids_follow_a_cast_of_their_module():
    estimator = rays.OccGridEstimator(BOX, 2).double()
    estimator.update_every_n_steps(0, lambda points: points[:, 0] > 0)
    found = estimator.sampling(torch.zeros(1, 3), torch.eye(3)[:1], render_step_size=0.5)
    assert found[1].tolist() == [0, 0.5]


def test_cells_that_no_camera_sees():
    estimator = rays.OccGridEstimator([-1, -1, -1, 1, 1, 1], 3)
    lens = torch.tensor([[[40.0, 0, 5], [0, 40, 5], [0, 0, 1]]])
    pose = torch.eye(4).index_put((torch.tensor(2), torch.tensor(3)), torch.tensor(-2.0))
    estimator.mark_invisible_cells(lens, pose[None], 10, 10, near_plane=1.5)
    assert (estimator.occs.view(3, 3, 3) == 0).nonzero().tolist() == [[1, 1, 1], [1, 1, 2]]


def test_the_state_dict_is_that_of_nerfacc():
    state = rays.OccGridEstimator(BOX, [2, 3, 4], 2).state_dict()
    assert {name: (each.dtype, each.shape) for name, each in state.items()} == {
        "resolution": (torch.int32, (3,)),
        "aabbs": (torch.float32, (2, 6)),
        "occs": (torch.float32, (48,)),
        "binaries": (torch.bool, (2, 2, 3, 4)),
    }
    assert state["aabbs"][1].tolist() == [-2, -2, -2.5, 2, 2, 3.5]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"step_size": 0}, "must be positive"),
        ({"step_size": 1e-9}, "a ray would take"),
        ({"binaries": torch.ones(3, 2, 2, 2)}, "must be torch.bool"),
        ({"aabbs": torch.tensor([BOX])}, "a grid for each box"),
        ({"rays_d": torch.ones(1, 3)}, r"both need \(n_rays, 3\)"),
        ({"near_planes": torch.ones(1)}, "one distance for each"),
    ],
)
def test_wrong_arguments_are_named(device, change, cause):
    change = {
        name: each.to(device) if torch.is_tensor(each) else each for name, each in change.items()
    }
    origins, directions, grid = random_case()
    arguments = dict(rays_o=origins, rays_d=directions, binaries=grid.binaries, aabbs=grid.aabbs)
    with pytest.raises(ValueError, match=cause):
        rays.traverse_grids(**arguments | change)
