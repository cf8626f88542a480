"""Scans and volume rendering of flattened samples, against plain PyTorch on each ray alone."""

import math

import pytest
import torch
from torch.testing import assert_close

from fusefield import rays
from releases import needs_pytorch

COUNTS = torch.tensor([0, 1, 7, 0, 0, 33, 2, 1, 0])
INDICES = torch.repeat_interleave(COUNTS)
SCANS = [rays.inclusive_sum, rays.exclusive_sum, rays.inclusive_prod, rays.exclusive_prod]


@pytest.fixture(autouse=True)
def _move_constants(device, monkeypatch):
    monkeypatch.setitem(globals(), "COUNTS", COUNTS.to(device))
    monkeypatch.setitem(globals(), "INDICES", INDICES.to(device))


def by_loops(scan, values):
    def product(factors):  # torch.prod's second derivative is wrong at zeros in PyTorch 2.1
        return math.prod(factors, start=values.new_ones(()))

    reduce = product if "prod" in scan.__name__ else torch.sum
    own = "inclusive" in scan.__name__
    each_ray = values.split(COUNTS.tolist())
    return torch.stack([reduce(ray[: i + own]) for ray in each_ray for i in range(len(ray))])


@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize("layout", ["indices", "packed_info"])
def test_values_and_two_derivatives_also_at_zeros(scan, layout):
    values = (torch.rand(len(INDICES)) + 0.5).index_fill(0, torch.tensor([3, 20, 30]), 0)
    where = {layout: INDICES if layout == "indices" else rays.pack_info(INDICES, len(COUNTS))}
    upstream, results = torch.randn_like(values), []
    for function in (lambda x: scan(x, **where), lambda x: by_loops(scan, x.double()).float()):
        y = function(values.requires_grad_())
        loss = (y * upstream + y.square()).sum()
        (plain,) = torch.autograd.grad(loss, values, retain_graph=True)
        (first,) = torch.autograd.grad(loss, values, create_graph=True)
        results.append((y, plain, first, *torch.autograd.grad(first @ upstream, values)))
    assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("scan", SCANS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64])
def test_batched_samples_give_the_same(scan, dtype):
    values = torch.randint(1, 4, (3, 5)).to(dtype)
    flattened = scan(values.flatten(), indices=torch.arange(3).repeat_interleave(5))
    assert_close(scan(values).flatten(), flattened, rtol=0, atol=0)


def test_gradients_that_have_no_memory():
    values = torch.rand(len(INDICES), requires_grad=True)

    def products(x):
        return rays.inclusive_prod(x, indices=INDICES)

    assert not torch.autograd.grad(products(values).sgn().sum(), values)[0].any()
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(products, values, vectorize=True), jacobian(products, values))


def test_one_ray_does_not_reach_into_the_next():
    values = torch.tensor([torch.inf, torch.nan, 1e30, 1e-3, 2e-3])
    found = rays.exclusive_sum(values, indices=torch.tensor([0, 0, 1, 0, 0]))
    assert found.tolist() == [0, torch.inf, 0, 0, values[3]]
    with_a_gap = torch.tensor([[0, 1], [3, 2]])
    assert rays.inclusive_sum(values, with_a_gap)[3:].tolist() == pytest.approx([1e-3, 3e-3])


@pytest.mark.parametrize("scan", [rays.inclusive_sum, rays.exclusive_prod])
def test_rays_of_thousands_of_samples(scan):
    counts = [5, 2300, 27, 32, 64, 34000]
    values = (1 + 0.002 * torch.randn(sum(counts))).requires_grad_()
    found = scan(values, indices=torch.repeat_interleave(torch.tensor(counts)))
    expected = torch.cat([scan(ray) for ray in values.double().split(counts)]).float()
    upstream = torch.rand_like(values)
    both = [(y, *torch.autograd.grad(y, values, upstream)) for y in (found, expected)]
    assert_close(*both, rtol=2e-5, atol=0)


def samples():
    starts = torch.rand(len(INDICES)).cumsum(0) + 100
    return starts, starts + 0.1, torch.rand_like(starts) * 9, torch.rand(len(starts), 3)


def render(starts, ends, sigmas, colours, indices=None, n_rays=9):
    indices = INDICES if indices is None else indices

    def function(*_):
        return colours, sigmas

    return rays.rendering(starts, ends, indices, n_rays, function, render_bkgd=torch.ones(3))


def test_rendering_is_compositing_from_back_to_front():
    starts, ends, sigmas, colours = samples()
    alphas = 1 - torch.exp(-sigmas * (ends - starts))
    expected = torch.tensor([1.0, 1, 1, 0, 0]).repeat(len(COUNTS), 1)
    for i in reversed(range(len(INDICES))):
        own = torch.cat([colours[i], torch.tensor([1, (starts[i] + ends[i]) / 2])])
        expected[INDICES[i]] = expected[INDICES[i]].lerp(own, alphas[i])
    expected[:, 4] /= expected[:, 3].clamp(min=1e-9)
    assert_close(torch.cat(render(starts, ends, sigmas, colours)[:3], 1), expected)
    by_alpha = rays.rendering(starts, ends, INDICES, 9, None, lambda *_: (colours, alphas), 1.0)
    assert_close(torch.cat(by_alpha[:3], 1), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_infinite_density_gives_finite_results_and_gradients(dtype):
    starts, ends, sigmas, colours = samples()
    sigmas[::3], ends[::2] = torch.inf, starts[::2]
    inputs = [t.requires_grad_() for t in (starts, ends, sigmas.to(dtype), colours.to(dtype))]
    results = render(*inputs)[:3]
    gradients = torch.autograd.grad(sum(each.sum() for each in results), inputs[2:])
    assert all(each.isfinite().all() for each in (*results, *gradients))
    assert results[1][5].item() == pytest.approx(1)


@pytest.mark.parametrize("n_rays", [0, 2])
def test_no_samples(n_rays):
    none = torch.zeros(0, requires_grad=True)
    colours, opacities, depths, _ = render(none, none, none, torch.zeros(0, 3), INDICES[:0], n_rays)
    assert colours.tolist() == [[1, 1, 1]] * n_rays
    assert opacities.tolist() == depths.tolist() == [[0]] * n_rays
    assert torch.autograd.grad(colours.sum(), none)[0].shape == (0,)
    assert rays.pack_info(INDICES[:0], n_rays).tolist() == [[0, 0]] * n_rays


def test_distortion_is_the_sum_over_all_pairs():
    starts, ends, weights, _ = samples()
    middles, w = ((starts + ends) / 2).double(), weights.double()
    pairs = w[:, None] * w * (middles[:, None] - middles).abs() * (INDICES[:, None] == INDICES)
    each = pairs.sum(1) + w.square() * (ends - starts) / 3
    expected = torch.zeros(9).index_add(0, INDICES, each.float())
    assert_close(rays.distortion(weights, starts, ends, INDICES, 9)[:, 0], expected)


def test_visibility_keeps_what_is_on_a_threshold_and_what_is_nan():
    alphas = torch.tensor([[0.5, 0.5, 0.5, 0.5], [0.4, torch.nan, 0.5, 0.5]])
    found = rays.render_visibility_from_alpha(alphas, early_stop_eps=0.25, alpha_thre=0.5)
    assert found.int().tolist() == [[1, 1, 1, 0], [0, 1, 1, 1]]


@needs_pytorch("2.11", "an operation inside a graph")
def test_rendering_compiles_into_one_graph():
    def loss(starts, ends, sigmas, colours):
        shown, _, _, extras = render(starts, ends, sigmas, colours)
        spread = rays.distortion(extras["weights"], starts, ends, INDICES, 9)
        return shown.sum() + spread.sum() + rays.inclusive_prod(sigmas / 9, None, INDICES).sum()

    starts, ends, sigmas, colours = samples()
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    values = [f(starts, ends, sigmas.requires_grad_(), colours) for f in (compiled, loss)]
    assert_close(*[(value, *torch.autograd.grad(value, sigmas)) for value in values])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: rays.inclusive_sum(x, indices=INDICES), "one integer for each of 3"),
        (lambda x: rays.inclusive_sum(x[None], indices=x.long()), "are batched"),
        (lambda x: rays.inclusive_sum(x, x.long()), r"shape \(n_rays, 2\)"),
        (lambda x: rays.render_weight_from_density(x, x, x[:, None]), "sigmas have the shape"),
        (lambda x: rays.accumulate_along_rays(x, x, x.long(), 2), "and then their channels"),
        (lambda x: rays.accumulate_along_rays(x, None, x.long()), "with n_rays"),
        (lambda x: rays.rendering(x, x), "needs rgb_sigma_fn"),
    ],
)
def test_wrong_shapes_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(torch.ones(3))
