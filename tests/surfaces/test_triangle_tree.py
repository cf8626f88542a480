"""The native tree against trying every triangle in float64."""

import math

import pytest
import torch

from fusefield.cpu.triangles import TriangleTree
from shapes import box, seeded


@pytest.fixture(params=[1, 5, 700])
def corners(request):
    generator = seeded(request.param)
    centres = torch.rand(request.param, 1, 3, generator=generator)
    corners = centres + 0.1 * torch.randn(request.param, 3, 3, generator=generator)
    corners[3::50, 1] = corners[3::50, 0]  # a line
    corners[4::50] = corners[4::50, :1]  # a point
    return corners


POINTS = 1.4 * torch.rand(300, 3, generator=seeded(1)) - 0.2


def seen_from(points, corners):
    return (corners.double() - points.double()[:, None, None]).unbind(2)


def along_line(a, b, c, direction):
    """Where the line meets the triangle's plane, and whether that is within it."""
    system = torch.stack([direction.expand_as(a), a - b, a - c], -1)
    t, u, v = torch.linalg.solve_ex(system, a)[0].unbind(-1)
    return t, (u >= 0) & (v >= 0) & (u + v <= 1)


def test_the_nearest_triangles(corners):
    a, b, c = seen_from(POINTS, corners)
    t, is_within = along_line(
        a, b, c, torch.nn.functional.normalize((b - a).cross(c - a, -1), dim=-1)
    )
    distances = t.abs().where(is_within, math.inf)
    for start, edge in ((a, b - a), (b, c - b), (c, a - c)):
        share = (-(start * edge).sum(-1) / edge.square().sum(-1)).nan_to_num().clamp(0, 1)
        distances = distances.minimum((start + share[..., None] * edge).norm(dim=-1))
    k = min(len(corners), 7)
    found, feet = TriangleTree(corners).nearest(POINTS, k)
    least = distances.topk(k, largest=False).values
    torch.testing.assert_close(distances.gather(1, found), least, rtol=0, atol=1e-6)
    torch.testing.assert_close((feet - POINTS).norm(dim=1).double(), least[:, 0], rtol=0, atol=1e-6)


def test_winding_numbers(corners):
    """A spherical triangle's area is what its angles have beyond a flat one's."""
    rays = [each / each.norm(dim=-1, keepdim=True) for each in seen_from(POINTS, corners)]
    planes = [rays[i - 1].cross(rays[i], -1) for i in range(3)]
    cosines = (torch.cosine_similarity(planes[i - 1], -planes[i], -1, 1e-30) for i in range(3))
    excess = sum(each.clamp(-1, 1).acos() for each in cosines) - math.pi
    has_area = (corners[:, 0] != corners[:, 1]).any(1)
    expected = (excess * (planes[1] * rays[2]).sum(-1).sign())[:, has_area].sum(1) / (4 * math.pi)
    errors = (TriangleTree(corners).windings(POINTS) - expected).abs()
    assert errors.max() < 0.03 and errors.mean() < 0.1 * expected.abs().mean()


def test_first_hits(corners):
    aims = corners.mean(1)[torch.arange(len(POINTS)) % len(corners)]
    directions = aims - POINTS + 0.03 * torch.randn(POINTS.shape, generator=seeded(2))
    t, is_within = along_line(*seen_from(POINTS, corners), directions.double()[:, None])
    first, which = t.where(is_within & (t > 0), math.inf).min(1)
    expected = which.where(first.isfinite(), -1)
    assert (expected >= 0).any() and (expected < 0).any()
    assert torch.equal(TriangleTree(corners).first_hits(POINTS, directions), expected)


def test_rays_along_an_axis_do_not_slip_through_an_edge():
    vertices, faces = box(high=(1, 1, 1))
    origins = torch.tensor([[0.5, 0.5, -1], [0, 0.5, -1], [1, 1, -1], [1.5, 0.5, -1]])
    hits = TriangleTree(vertices[faces]).first_hits(origins, torch.tensor([-0.0, 0, 1]))
    assert (hits // 2).tolist() == [0, 0, 0, -1]
