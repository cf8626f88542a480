"""Lenses, drawn pixels, SSIM, and the field on rays that see nothing."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from capture_cases import pose_of
from fusefield.radiance import Cameras, Views, ssim


def camera(distortion=(0,) * 6, is_fisheye=False, size=(100, 80)):
    return Cameras(
        torch.tensor(pose_of(1))[None, :3],
        torch.tensor([[60.0, 70, 48, 41]]),
        torch.tensor([size]),
        torch.tensor([distortion], dtype=torch.float32),
        torch.tensor([is_fisheye]),
    )


@pytest.mark.parametrize(
    ("distortion", "is_fisheye"),
    [
        ((0, 0, 0, 0, 0, 0), False),
        ((-0.2, 0.05, 0.01, -0.002, 0.01, -0.02), False),
        ((0, 0, 0, 0, 0, 0), True),
        ((0.05, -0.01, 0.002, -0.0002, 0, 0), True),
    ],
)
def test_a_ray_leads_to_the_point_that_the_lens_projects_there(distortion, is_fisheye):
    torch.manual_seed(0)
    local = normalize(torch.randn(200, 3) * 0.25 + torch.tensor([0, 0, 1]))  # y down, z forwards
    plane = local[:, :2] / local[:, 2:]
    if is_fisheye:  # some are more than 90 degrees from the axis
        local[:50] = torch.cat([normalize(local[:50, :2]), torch.full((50, 1), -0.1)], 1)
        plane = normalize(local[:, :2]) * normalize(local)[:, 2:].acos()
    else:
        plane = plane.clamp(-0.8, 0.8)
        local = torch.cat([plane, torch.ones(200, 1)], 1)
    (x, y), s, (k1, k2, k3, k4, p1, p2) = plane.T, plane.square().sum(1), distortion
    radial = 1 + k1 * s + k2 * s**2 + k3 * s**3 + k4 * s**4
    u = x * radial + 2 * p1 * x * y + p2 * (s + 2 * x * x)
    v = y * radial + 2 * p2 * x * y + p1 * (s + 2 * y * y)
    cameras, pixels = camera(distortion, is_fisheye), torch.stack([60 * u + 48, 70 * v + 41], 1)
    origins, directions = cameras.rays(torch.zeros(200).long(), pixels)
    expected = normalize(local) * torch.tensor([1, -1, -1]) @ cameras.poses[0, :, :3].float().T
    assert_close(directions, expected, atol=2e-5, rtol=0)
    assert_close(origins[7], cameras.poses[0, :, 3])


@pytest.mark.parametrize("is_fisheye", [False, True])
@pytest.mark.parametrize(
    "distortion", [(0,) * 6, (0.06, -0.08, 0.01, 0.002, -0.01, 0.02), (-0.5,) + (0,) * 5]
)
def test_the_kernels_find_the_rays_of_the_reference(any_gpu, monkeypatch, distortion, is_fisheye):
    cameras = Cameras.joined([camera(), camera(distortion, is_fisheye)])
    views, points = (
        torch.tensor([[1], [0], [-1]]),
        90 * torch.rand(70, 2, generator=torch.Generator().manual_seed(0)),
    )
    found = cameras.to(any_gpu.device).rays(views, points.to(any_gpu.device))
    monkeypatch.setenv("FUSEFIELD_BACKEND", "reference")
    expected = cameras.rays(views, points)
    assert_close(found, expected, atol=2e-5, rtol=0, equal_nan=True, check_device=False)


def test_pixels_that_a_lens_cannot_reach_are_never_drawn():
    cameras = camera((-0.5, 0, 0, 0, 0, 0))
    is_reached = cameras.rays_of_view(0)[1].isfinite().all(-1)
    assert is_reached[40, 50] and not is_reached[0, 0]
    views = Views(cameras, ["a"], is_reached.view(-1, 1).float())
    assert views.draw(500)[2].unique().tolist() == [1]


def test_a_lens_that_fails_in_a_ring_and_not_in_the_corners():
    cameras = camera((-0.5, 0.1, 0, 0, 0, 0), size=(100, 100))
    cameras.intrinsics[0] = torch.tensor([90, 90, 50, 50])
    is_reached = cameras.rays_of_view(0)[1].isfinite().all(-1)
    assert is_reached[0, 0] and not is_reached.all()
    assert cameras.rays(0, torch.full((2,), 50.0))[1].isfinite().all()
    assert Views(cameras, ["a"], torch.ones(10_000, 1)).draw(5000)[1].isfinite().all()


def test_a_mask_may_leave_a_single_pixel():
    numbers = torch.arange(10**6)
    views = Views(camera(size=(1000, 1000)), ["a"], numbers[:, None].float(), numbers == 77)
    assert views.draw(2**16)[2][:, 0].unique().tolist() == [77]


def test_drawn_pixels_belong_to_their_rays():
    torch.manual_seed(0)
    cameras = Cameras.joined([camera(size=(3, 2)), camera(is_fisheye=True, size=(2, 4))])
    directions = torch.cat([cameras.rays_of_view(view)[1].flatten(0, 1) for view in (0, 1)])
    views = Views(cameras, "ab", directions, torch.arange(14) % 2 == 0)
    _, drawn, rgba = views.draw(1000)
    assert_close(drawn, rgba[:, :3])
    assert len(drawn) == 1000 and len(rgba.unique(dim=0)) == 7
    assert views.picture(1)[..., 0].isnan().tolist() == [[False, True]] * 4


def test_ssim_of_known_pictures():
    grey = torch.full((20, 30, 3), 0.5)
    assert ssim(grey / 2, grey) == pytest.approx((0.25 + 1e-4) / (0.3125 + 1e-4))
    board = grey + 0.1 * (-1) ** (torch.arange(20)[:, None, None] + torch.arange(30)[:, None])
    assert ssim(board, grey) == pytest.approx(9e-4 / (0.01 + 9e-4), rel=1e-4)
    assert ssim(board, board.where(board > 0.5, torch.nan)[:, :]) == pytest.approx(1)
