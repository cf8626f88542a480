"""Importance sampling, and proposal networks."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from fusefield import rays
from fusefield.rays.estimators.prop_net import get_proposal_requires_grad_fn


def two_rays():
    return rays.RayIntervals(torch.tensor([0.0, 1, 0, 1, 2]), torch.tensor([[0, 2], [2, 3]]))


def test_searching_flattened_samples():
    values = rays.RaySamples(torch.tensor([0.5, -1, 1.5, 2.5]), None, torch.tensor([0, 1, 1, 1]))
    assert [ids.tolist() for ids in rays.searchsorted(two_rays(), values)] == [
        [0, 2, 3, 3],
        [1, 2, 4, 4],
    ]


def test_samples_invert_the_distribution():
    torch.manual_seed(0)
    edges, cdfs = torch.rand(2, 4, 9).cumsum(-1)
    intervals, samples = rays.importance_sampling(rays.RayIntervals(edges), cdfs, 20)
    shares = (np.arange(20) + 0.5) / 20
    for ray, (e, c) in enumerate(zip(edges.cpu().numpy(), cdfs.cpu().numpy(), strict=True)):
        expected = np.interp(c[0] + shares * (c[-1] - c[0]), c, e)
        np.testing.assert_allclose(samples.vals[ray].cpu(), expected, rtol=1e-5)
    assert_close(intervals.vals[:, 1:-1], (samples.vals[:, 1:] + samples.vals[:, :-1]) / 2)
    assert (intervals.vals >= edges[:, :1]).all() and (intervals.vals <= edges[:, -1:]).all()


@pytest.mark.parametrize("shares", [[0, 0.5, 0, 0.5, 1], [0.0] * 5], ids=["even", "empty"])
def test_a_count_for_each_ray(shares):
    cdfs = torch.tensor(shares)
    intervals, samples = rays.importance_sampling(two_rays(), cdfs, torch.tensor([1, 4]))
    assert samples.vals.tolist() == [0.5, 0.25, 0.75, 1.25, 1.75]
    assert samples.ray_indices.tolist() == [0, 1, 1, 1, 1]
    assert intervals.vals[intervals.is_left].tolist() == [0, 0, 0.5, 1, 1.5]
    assert intervals.vals[intervals.is_right].tolist() == [1, 0.5, 1, 1.5, 2]
    intervals, _ = rays.importance_sampling(two_rays(), cdfs, torch.tensor([0, 1]))
    assert (intervals.vals.tolist(), intervals.packed_info.tolist()) == ([0, 2], [[0, 0], [0, 2]])


@pytest.mark.parametrize("spacing", ["uniform", "lindisp"])
def test_a_proposal_learns_where_the_wall_is(device, spacing):
    torch.manual_seed(0)
    table = torch.zeros(41, requires_grad=True)
    estimator = rays.PropNetEstimator(torch.optim.Adam([table], 0.2)).to(device)

    def proposal(starts, ends):
        return table[(5 * (starts + ends)).long()].exp()

    losses = []
    for _ in range(150):
        starts, ends = estimator.sampling([proposal], [32], 16, 8, 1.0, 4.0, spacing, False, True)
        wall = torch.where(starts + ends > 5, torch.inf, 0)
        _, trans, _ = rays.render_weight_from_density(starts, ends, wall)
        losses.append(estimator.update_every_n_steps(trans, requires_grad=True))
    assert ((starts - 2.5).abs() < 0.25).float().mean() > 0.8
    assert losses[-1] < 0.2 * losses[0] and not estimator.prop_cache


def test_stratified_samples_differ_from_ray_to_ray(device):
    estimator = rays.PropNetEstimator().to(device)
    for stratified, n_kinds in ((False, 1), (True, 8)):
        starts, _ = estimator.sampling([], [], 4, 8, 1.0, 4.0, "uniform", stratified)
        assert len(starts.unique(dim=0)) == n_kinds


def test_proposals_are_trained_ever_more_rarely():
    is_due = get_proposal_requires_grad_fn(2, 20)
    assert list(filter(is_due, range(29))) == [*range(1, 10), 11, 13, 15, 17, 19, 22, 25, 28]
