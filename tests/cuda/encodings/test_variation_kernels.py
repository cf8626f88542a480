"""`total_variation` on the kernels, against the reference."""

import pytest
import torch

from comparing import assert_close, build, emulate_only_if, grid, mlp
from encoding_cases import ENCODINGS, MIXED, SPLINES
from fusefield.reference.variation import PlainVariation, Vertices

CASES = {
    "hashed": (2, MIXED | {"per_level_scale": 2.6}),
    "single_vertex": (3, grid(base_resolution=[1, 1, 2], per_level_scale=[1, 2, 2])),
    "tiled": (3, grid(otype="TiledGrid", n_features_per_level=1, n_levels=3)),
    "chosen_dims": ENCODINGS["chosen_dims"],
    **{name: SPLINES[name] for name in ("planes", "cubic_aligned", "wide_misaligned")},
}


def exactly(model, n_active):
    params = model.params.detach().double().requires_grad_()
    value = PlainVariation(model._spec, 2**22, params.device)(params, n_active, None)
    return value, torch.autograd.grad(value, params)[0]


@pytest.fixture
def without_reference(monkeypatch):
    monkeypatch.setattr("fusefield.autodiff.variation.PlainVariation", None)


@pytest.mark.usefixtures("without_reference")
@pytest.mark.parametrize("name", CASES)
def test_small_levels_are_exact(any_gpu, name):
    emulate_only_if(any_gpu, name in ("hashed", "single_vertex", "chosen_dims"))
    model = build(any_gpu, *CASES[name], mlp(16, 1))
    for model.active_levels, n_active in ((None, 99), (1.5, 2), (0, 0)):
        value, (exact, exact_gradient) = model.total_variation(2**17), exactly(model, n_active)
        assert value.item() == pytest.approx(exact.item(), rel=1e-5)
        (gradient,) = torch.autograd.grad(-3 * value, model.params)
        assert_close(gradient, -3 * exact_gradient, 1e-5, "gradient")


@pytest.mark.usefixtures("without_reference")
def test_large_levels_are_unbiased_and_repeat(any_gpu):
    model = build(any_gpu, 2, grid(n_levels=3, base_resolution=[5, 3], log2_hashmap_size=7))
    generator = torch.Generator(any_gpu.device).manual_seed(0)
    estimates = torch.stack([model.total_variation(64, generator) for _ in range(100)])
    (gradient,), (exact, want) = (
        torch.autograd.grad(estimates.mean(), model.params),
        exactly(model, 3),
    )
    assert abs(estimates.mean() - exact) < 4 * estimates.std() / 10 < 0.03 * exact
    assert (gradient - want).norm() < 0.1 * want.norm()
    assert model.total_variation(64, generator.manual_seed(0)) == estimates[0]


@pytest.mark.usefixtures("without_reference")
def test_the_reference_takes_the_same_vertices(any_gpu):
    model = build(any_gpu, 2, grid(n_levels=3, base_resolution=[5, 3], log2_hashmap_size=7))
    generator, device = torch.Generator(any_gpu.device), any_gpu.device
    draws = Vertices.of(model._spec).draw(64, generator.manual_seed(0), device)
    values = (
        model.total_variation(64, generator.manual_seed(0)),
        PlainVariation(model._spec, 64, device)(model.params.double(), 3, draws),
    )
    assert values[0].item() == pytest.approx(values[1].item(), rel=1e-5)
    assert_close(*(torch.autograd.grad(each, model.params)[0] for each in values), 1e-5, "gradient")


def test_second_derivatives(any_gpu):
    model = build(any_gpu, *CASES["single_vertex"])
    params = model.params.detach().double().requires_grad_()
    values = (
        model.total_variation(),
        PlainVariation(model._spec, 2**16, params.device)(params, 9, None),
    )
    found = []
    for value, leaf in zip(values, (model.params, params), strict=True):
        (gradient,) = torch.autograd.grad(value.square(), leaf, create_graph=True)
        found += torch.autograd.grad(gradient.square().sum(), leaf)
    assert_close(*found, 1e-5, "second derivative")
