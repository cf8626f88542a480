"""Samples within a budget, against the functions whose shapes vary."""

import pytest
import torch
from torch.nn.functional import normalize
from torch.testing import assert_close

from compiling import ARCHITECTURES, assert_compiles
from fusefield import backend, rays
from fusefield.radiance import Cameras
from releases import needs_pytorch

N_RAYS = 45
STEPS = dict(render_step_size=0.02, cone_angle=0.004)


def scene(n_rays=N_RAYS):
    grid = rays.OccGridEstimator([-1, -1, -1, 1, 1, 1], 4, levels=2)
    grid.binaries = torch.rand(2, 4, 4, 4) < 0.5
    return grid, 1.5 * torch.randn(n_rays, 3), normalize(torch.randn(n_rays, 3))


def assert_holds(samples, indices, starts, ends, budget, is_wanted=True):
    """That `samples` are all of the first rays whose samples fit."""
    counts = indices.bincount(minlength=len(samples.is_whole))
    fits = counts.cumsum(0) <= budget
    n = int(counts[fits].sum())
    assert samples.count == n and len(samples.t_starts) == budget
    assert torch.equal(samples.is_whole, fits & is_wanted)
    assert torch.equal(samples.packed_info, rays.pack_info(indices[:n], len(fits)))
    assert_close([each[:n] for each in samples[:3]], [indices[:n], starts[:n], ends[:n]])
    assert (samples.ray_indices[n:] == len(fits) - 1).all()
    assert not any(each[n:].any() for each in samples[1:4])


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 1, 1.5])
@pytest.mark.parametrize("n_rays", [N_RAYS, 1100])
def test_a_budget_leaves_whole_rays_out(share, n_rays):
    grid, origins, directions = scene(n_rays)
    is_wanted = torch.rand(n_rays) < 40 / n_rays
    expected = grid.sampling(origins, directions, t_max=99 * is_wanted.float(), **STEPS)
    budget = int(share * len(expected[0]))
    samples = grid.march(origins, directions, budget, rays_mask=is_wanted, **STEPS)
    assert len(expected[0]) > 500
    assert_holds(samples, *expected, budget, is_wanted)
    indices, starts, ends, positions = (each[: samples.count] for each in samples[:4])
    assert_close(positions, origins[indices] + directions[indices] * (starts + ends)[:, None] / 2)


@pytest.mark.parametrize("budget", [None, 200, 5000])
def test_visible_samples_are_those_that_sampling_keeps(budget):
    grid, origins, directions = scene()
    candidates = grid.march(origins, directions, 9000, **STEPS)
    sigmas = (5 * candidates.t_starts).where(candidates.t_ends > 0, torch.nan)
    expected = grid.sampling(origins, directions, lambda t, *_: 5 * t, early_stop_eps=0.01, **STEPS)
    found = rays.visible(candidates, sigmas, budget, 0.01)
    assert 200 < len(expected[0]) < candidates.count
    assert_holds(found, *expected, budget or len(expected[0]))
    assert_close(found.positions[0], candidates.positions[0])


def test_an_endless_ray_takes_no_other_with_it(device):
    grid, origins, directions = scene(3)
    directions[0] *= 1e-12
    if backend.kernel_device(device):
        found = grid.march(0 * origins, directions, 999, render_step_size=0.1)
        assert found.is_whole.tolist() == [False, True, True]
    with pytest.raises(ValueError, match="directions of length one"):
        grid.march(0 * origins, directions, render_step_size=0.1)


def shaded(n_channels=3, budget=1500):
    grid, origins, directions = scene()
    samples = grid.march(origins, directions, budget, **STEPS)
    sigmas, values = 3 * torch.rand(budget), torch.rand(budget, n_channels)
    sigmas[samples.count :], values[samples.count :] = torch.nan, torch.nan
    return samples, sigmas.requires_grad_(), values.requires_grad_()


def by_parts(samples, sigmas, values, edges):
    n, n_rays = int(samples.count), len(samples.is_whole)
    indices = samples.ray_indices[:n]
    starts, ends, sigmas, values, *edges = (
        each[:n].double() for each in (*samples[1:3], sigmas, values, *edges)
    )
    *results, extras = rays.rendering(starts, ends, indices, n_rays, lambda *_: (values, sigmas))
    spread = rays.distortion(extras["weights"], *edges, indices, n_rays)
    return [each.float() for each in (*results, spread)]


@pytest.mark.parametrize("n_channels", [1, 3, 40])
def test_compositing_and_its_two_derivatives(n_channels):
    samples, *inputs = shaded(n_channels)
    edges, results = (samples.t_starts.log1p(), samples.t_ends.log1p()), []
    upstream = torch.randn(N_RAYS, n_channels + 3)
    for function in (rays.composite, by_parts):
        y = torch.cat(function(samples, *inputs, edges), dim=1)
        plain = torch.autograd.grad(y, inputs, upstream, retain_graph=True)
        first = torch.autograd.grad(y, inputs, upstream, create_graph=True)
        second = torch.autograd.grad(sum(each.square().sum() for each in first), inputs)
        results.append((y, *plain, *first, *second))
    assert samples.packed_info[:, 1].max() > 64 and samples.count < 1500
    assert_close(*results, rtol=1e-3, atol=1e-4)


def test_dim_samples_keep_the_digits_of_their_gradients():
    samples, sigmas, values = shaded()
    edges, results = samples[1:3], []
    for function in (rays.composite, by_parts):
        colours = function(samples, 12 * sigmas, values, edges)[0]
        results.append(torch.autograd.grad(colours.sum(), sigmas)[0])
    is_dim = (results[1].abs() < 1e-9) & (results[1].abs() > 1e-25)
    assert is_dim.sum() > 20
    assert (results[0] / results[1] - 1)[is_dim].abs().median() < 1e-4


@pytest.mark.parametrize("case", ["infinite density", "no rays", "empty grid", "no budget"])
def test_extremes_give_finite_results_and_gradients(case):
    grid, origins, directions = scene(0 if case == "no rays" else N_RAYS)
    grid.binaries &= case != "empty grid"
    samples = grid.march(origins, directions, 0 if case == "no budget" else 999, **STEPS)
    samples = rays.visible(samples, torch.zeros_like(samples.t_starts), len(samples.t_starts))
    sigmas = torch.full_like(samples.t_starts, torch.inf, requires_grad=True)
    results = torch.cat(rays.composite(samples, sigmas, samples.positions), dim=1)
    assert results.isfinite().all() and not torch.autograd.grad(results.sum(), sigmas)[0].any()
    assert torch.equal(results[:, 3], (samples.packed_info[:, 1] > 0).float())
    assert bool(results.any()) == (case == "infinite density")


@needs_pytorch("2.11", "an operation inside a graph")
def test_a_whole_step_compiles_into_one_graph():
    grid, origins, directions = scene()

    def loss(weights):
        candidates = grid.march(origins, directions, 900, **STEPS)
        samples = rays.visible(candidates, (candidates.positions @ weights).exp(), 500)
        sigmas = (samples.positions @ weights).exp()
        return torch.cat(rays.composite(samples, sigmas, samples.positions * weights), dim=1).sum()

    weights = torch.ones(3, requires_grad=True)
    values = [f(weights) for f in (torch.compile(loss, backend="aot_eager", fullgraph=True), loss)]
    assert_close(*[(value, *torch.autograd.grad(value, weights)) for value in values])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda s, x: rays.visible(s, x[1:]), "sigmas have the shape"),
        (lambda s, x: rays.visible(s, x, 2.5), "budget is 2.5"),
        (lambda s, x: rays.composite(s, x, x), "a row of channels"),
        (lambda s, x: rays.composite(s, x, s.positions, (x, x[1:])), "edges have the shape"),
        (lambda s, x: rays.visible(s._replace(is_whole=s.is_whole[1:]), x), "do not fit together"),
    ],
)
def test_wrong_arguments_are_named(call, cause):
    samples, sigmas, _ = shaded()
    with pytest.raises(ValueError, match=cause):
        call(samples, sigmas)


@pytest.mark.parametrize("device", ["emulated-kernels"], indirect=True)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_kernels_compile(device, serve, monkeypatch, arch):
    runtime, launches = serve("emulated-sm90").runtime, []
    run = runtime.run

    def noting(plan, *values):
        launches.extend(launch for launch, _ in plan)
        run(plan, *values)

    monkeypatch.setattr(runtime, "run", noting)
    samples, sigmas, values = shaded()
    rays.visible(samples, sigmas)
    rays.inclusive_sum(sigmas, samples.packed_info)
    rays.composite(samples, sigmas, values)[0].sum().backward()
    lenses = torch.ones(1, 4), torch.ones(1, 2).long(), torch.ones(1, 6), torch.ones(1).bool()
    Cameras(torch.ones(1, 3, 4), *lenses).rays_of_view(0)
    assert len({launch.kernel for launch in launches}) == 10
    assert_compiles(lambda limits: launches, arch)
