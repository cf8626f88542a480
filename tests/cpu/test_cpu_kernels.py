"""The CPU back end against the float64 reference."""

import dataclasses
import itertools
import math

import pytest
import torch

import fusefield
from comparing import assert_close, by_kernels, by_reference, grid, mlp
from cpu_cases import build, random
from encoding_cases import ENCODINGS, SPLINES, composite
from fusefield import _native
from fusefield.cpu import kernels as cpu_kernels
from fusefield.kernels import Batch
from fusefield.reference import loss as reference_loss
from fusefield.reference.model import evaluate
from fusefield.specs.activations import ACTIVATIONS
from fusefield.specs.encoding import Composite
from fusefield.specs.grid import FEATURE_COUNTS, HASHES, INTERPOLATIONS
from fusefield.specs.loss import LOSSES, parse_loss
from optimizer_cases import ADAM_WITH_EVERYTHING, LEAVES, assert_matches_reference
from training_cases import (
    ADAM,
    EVERY_WRAPPER,
    assert_identical,
    batch,
    small_field,
    start_and_gradients,
    trained,
    whole_state,
)

TOLERANCE = 2e-5


@pytest.fixture(autouse=True)
def _default_backend(monkeypatch):
    monkeypatch.delenv("FUSEFIELD_BACKEND", raising=False)


def portably(compute):
    assert not _native.use_avx2(False)
    try:
        return compute()
    finally:
        _native.use_avx2(True)


def assert_params_close(spec, got, want, tolerance=TOLERANCE):
    sizes = [*map(math.prod, spec.matrices), spec.network.n_biases if spec.network else 0]
    sizes += [lv.n_entries * g.n_features_per_level for g in spec.grids for lv in g.levels]
    for i, pair in enumerate(zip(got.split(sizes), want.split(sizes), strict=True)):
        assert_close(*pair, tolerance, f"gradient of matrix, biases or level {i}")


def check(module, x=301):
    """`x` may be a number of random samples. The portable code must give the same bits."""
    x = random(x, module.n_input_dims) if isinstance(x, int) else x
    upstream = random(len(x), module.n_output_dims, seed=1, low=-0.8)
    got, want = by_kernels(module, x, upstream), by_reference(module, x, upstream)
    assert_close(got[0], want[0], TOLERANCE, "outputs")
    assert_close(got[1], want[1], TOLERANCE, "input gradient")
    assert_params_close(module._spec, got[2], want[2])
    assert_identical(portably(lambda: by_kernels(module, x, upstream)), got)
    with torch.no_grad():
        assert_identical(module(x), got[0])
    return got


@pytest.mark.parametrize("hash", HASHES)
@pytest.mark.parametrize("n_dims", range(1, 8))
def test_hashes_in_all_dimensions(n_dims, hash):
    turn = n_dims + HASHES.index(hash)
    config = grid(
        n_levels=2,
        base_resolution=2,
        per_level_scale=150,
        log2_hashmap_size=8,
        hash=hash,
        n_features_per_level=2 ** (turn % 4),
        interpolation=INTERPOLATIONS[turn % 3],
    )
    module = build(n_dims, config)
    assert [level.hashed for level in module._spec.grids[0].levels] == [False, True]
    check(module, 37)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("otype", ["HashGrid", "DenseGrid", "TiledGrid"])
def test_grid_types_inside_and_outside_the_unit_cube(otype, interpolation):
    for n_features, stochastic in itertools.product(FEATURE_COUNTS, [False, True]):
        stochastic &= interpolation != "Cubic"
        keys = {"n_features_per_level": n_features, "stochastic_interpolation": stochastic}
        module = build(2, grid(otype=otype, interpolation=interpolation, **keys))
        check(module, torch.cat((random(280, 2), random(61, 2, low=-3, high=4))))


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
def test_fixed_point_positions(interpolation):
    module = build(3, grid(fixed_point_pos=True, base_resolution=1, interpolation=interpolation))
    bits = torch.randint(-(2**31), 2**31, (301, 3), generator=torch.Generator().manual_seed(0))
    bits[:4, 0] = torch.tensor([0, 1, -1, 0x7F800001])  # as floats: subnormal, and NaNs
    check(module, bits.int().view(torch.float32))


@pytest.mark.filterwarnings("ignore:.*single entry")
@pytest.mark.parametrize("trained_with", ["fusefield", "tcnn-1"])
@pytest.mark.parametrize("otype", ["HashGrid", "TiledGrid"])
def test_levels_whose_indices_overflow(otype, trained_with):
    check(build(3, grid(otype=otype, per_level_scale=2048, trained_with=trained_with)))


@pytest.mark.parametrize("otype", ["HashGrid", "DenseGrid"])
def test_far_and_non_finite_coordinates(otype):
    module = build(2, grid(otype=otype))
    x = random(12, 2)
    x[:6, 0] = torch.tensor([1e5, -1e5, 5e8, -5e8, 1e30, -1e30])
    check(module, x)
    x[:3, 1] = torch.tensor([math.nan, math.inf, -math.inf])
    outputs, dL_dx, dL_dparams = by_kernels(module, x, torch.ones(12, 8))
    assert outputs[:3].isnan().all()
    assert outputs[3:].isfinite().all()
    assert dL_dx[3:].isfinite().all()
    assert dL_dparams.isnan().any()


@pytest.mark.parametrize("name", SPLINES)
def test_splines_and_their_products(name):
    module = build(*SPLINES[name])
    x = random(301, module.n_input_dims, low=-0.2, high=1.2)
    x[:2] = torch.tensor([[0.0], [1.0]])
    check(module, x)
    module.active_levels -= 0.7
    check(module, x)


def test_bounds_input_lists_and_inactive_levels():
    bounded = grid(bounds=[[-2, 1], [3, 1.5]], include_input=True, dims=[3, 0])
    module = build(4, composite(bounded, grid(dims=[1, 3, 2])), mlp(16, 1))
    check(module)
    second = module._spec.grids[1].with_active_levels(1)
    encoding = Composite("Concatenation", (module._spec.grids[0], second))
    alone = build(4, composite({**bounded, "include_input": False}, grid(dims=[1, 3, 2])))
    alone._spec, alone._evaluators = dataclasses.replace(alone._spec, encoding=encoding), {}
    outputs, *_ = check(alone)
    assert not outputs[:, -6:].any()


@pytest.mark.parametrize("name", ENCODINGS)
def test_encodings(name):
    n_inputs, config = ENCODINGS[name]
    x = (random(301, n_inputs, low=-0.2, high=1.2) * 2**14).floor() / 2**14 + 2**-15  # no kinks
    check(build(n_inputs, config), x)
    check(build(n_inputs, config, mlp(16, 1, "Tanh")), x)


def test_an_encoding_without_outputs():
    check(build(2, {"otype": "Empty"}))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(activation):
    gains = {"Sine": {"sine_frequency": 3}, "Softplus": {"softplus_beta": 100}}.get(activation, {})
    check(build(2, grid(), {**mlp(24, 2, activation, activation), **gains, "bias": True}))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_over_their_whole_range(activation):
    module = build(1, {"otype": "Identity"}, mlp(16, 0, "None", activation), 1)
    module.params.data.zero_()[0] = 1
    sizes = torch.logspace(-12, 1.9, 500)
    x = torch.cat((-sizes, sizes, torch.tensor([0, math.nan])))[:, None]
    got, want = (run(module, x, torch.ones_like(x)) for run in (by_kernels, by_reference))
    # Far below zero, PyTorch's GELU has no digit left even in float64.
    floor = {"Sine": 1e-5, "GELU": 1e-14}.get(activation, 1e-30)
    torch.testing.assert_close(got[0].double(), want[0], rtol=5e-5, atol=floor, equal_nan=True)
    torch.testing.assert_close(got[1][:-1].double(), want[1][:-1], rtol=5e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("width", "n_layers", "skips", "n_outputs", "n_samples"),
    [
        (16, 0, [], 1, 1),
        (7, 3, [0, 1, 3], 17, 256),
        (33, 3, [2], 40, 2100),
        (300, 2, [1], 2, 150),
        (16, 1, [1], 3, 0),
    ],
)
def test_network_shapes(width, n_layers, skips, n_outputs, n_samples):
    network = {**mlp(width, n_layers, "SiLU"), "skip_connections": skips, "bias": bool(skips)}
    check(build(3, grid(), network, n_outputs), n_samples)


def test_activations_are_kept_for_wide_networks_within_a_bound(monkeypatch):
    module, x = build(3, grid(), mlp(130, 1)), random(300, 3)
    kernels = module._evaluator_for(module.params).kernels
    assert kernels.forward(x, module.params, torch.float32, False)[1][0].shape == (512, 8 + 133)
    want = by_kernels(module, x, x)
    monkeypatch.setattr(cpu_kernels, "_MAX_ACTIVATION_BYTES", 1000)
    assert kernels.forward(x, module.params, torch.float32, False)[1][0].shape == (512, 8)
    assert_identical(by_kernels(module, x, x), want)


def test_each_gradient_on_its_own():
    module, x, upstream = build(3, grid(), mlp()), random(301, 3), random(301, 3, seed=1)
    _, dL_dx, dL_dparams = by_kernels(module, x, upstream)
    assert_identical(torch.autograd.grad(module(x), module.params, upstream)[0], dL_dparams)
    module.requires_grad_(False)
    assert_identical(torch.autograd.grad(module(x.requires_grad_()), x, upstream)[0], dL_dx)


@pytest.mark.parametrize("n_samples", [2**14, 2**18 + 5])
def test_equal_terms_in_one_cell(n_samples):
    module = build(2, grid(n_levels=2))
    x, upstream = torch.full((1, 2), 0.4321), torch.full((1, 4), 0.1)
    got = by_kernels(module, x.repeat(n_samples, 1), upstream.repeat(n_samples, 1))[2]
    assert_params_close(module._spec, got, n_samples * by_reference(module, x, upstream)[2], 1e-3)


def test_a_table_that_is_summed_in_slices():
    config = grid(otype="DenseGrid", n_levels=1, base_resolution=1100, n_features_per_level=8)
    module, x, upstream = fusefield.Encoding(2, config).cpu(), random(500, 2), random(500, 8)
    got = by_kernels(module, x, upstream)[2]
    outputs = evaluate(module._spec, x, module.params, torch.float32)
    (want,) = torch.autograd.grad(outputs, module.params, upstream)
    assert want[2**23 :].any()
    assert (got - want).abs().max() < 1e-6


def check_loss_and_gradient(module, otype, n_samples, with_pdf):
    x, targets = random(n_samples, 2), random(n_samples, module.n_output_dims, seed=1)
    pdf = random(*targets.shape, seed=2, low=0.5, high=2) if with_pdf else None
    spec, wide = parse_loss({"otype": otype}), module.params.detach().double().requires_grad_()
    outputs = evaluate(module._spec, x, wide, torch.float32, 7)
    want, upstream = reference_loss.value_and_gradient(spec, outputs.detach(), targets, pdf)
    step = cpu_kernels.CpuKernels(module._spec).training_step(spec, None)
    for _ in range(2):  # the second time into a used buffer
        loss, gradient = step.loss_and_gradient(Batch(x, targets, pdf, 7), module.params)
    assert loss.item() == pytest.approx(want.item(), rel=TOLERANCE)
    assert_params_close(module._spec, gradient, torch.autograd.grad(outputs, wide, upstream)[0])


@pytest.mark.parametrize("otype", LOSSES)
def test_losses(otype):
    for n_outputs, with_pdf in ((3, False), (7, True)):
        module = build(2, grid(), mlp(16, 1, "ReLU", "Sigmoid"), n_outputs)
        check_loss_and_gradient(module, otype, 301, with_pdf)


@pytest.mark.parametrize("network", [None, mlp(16, 1), mlp(130, 2, "LeakyReLU")])
def test_chunks(monkeypatch, network):
    monkeypatch.setattr(cpu_kernels, "MAX_CHUNK", 256)
    module = build(2, grid(stochastic_interpolation=True), network)
    check(module, 700)
    check_loss_and_gradient(module, "L2", 700, True)


ADAMS = {name: config for name, config in LEAVES.items() if config["otype"] == "Adam"}
ADAMS |= {
    "long_counters": {**ADAM, "beta2": 0.9999},
    "decaying": {**ADAM_WITH_EVERYTHING, "adabound": False},
    "short_counters": {**ADAM_WITH_EVERYTHING, "beta2": 0.99},
    "wrapped": EVERY_WRAPPER,
}


@pytest.mark.parametrize("name", ADAMS)
def test_adam(name):
    assert_matches_reference(ADAMS[name], "cpu", offset=1)
    start, gradients = start_and_gradients(3, 70_001)
    gradients[:, 1000:1100] = 0
    exact, params = (trained(ADAMS[name], each, gradients)[1] for each in (start.double(), start))
    torch.testing.assert_close(params.double(), exact, rtol=0, atol=3e-6)
    assert_identical(portably(lambda: trained(ADAMS[name], start, gradients)[1]), params)


@pytest.mark.parametrize("n_samples", [300, 2**14 + 1])
def test_adam_within_the_step_equals_adam_after_it(n_samples):
    trainers = [fusefield.Trainer(small_field(), {"otype": "L2"}, ADAM) for _ in range(2)]
    trainers[1]._training._rule.accepts_deferred_gradient = False
    for seed in range(2):
        assert_identical(*(each.step(*batch(each, seed, n_samples)) for each in trainers))
    assert_identical(*map(whole_state, trainers))


def test_a_step_is_skipped_if_only_the_table_gradient_overflows():
    model = build(2, grid(n_levels=1), mlp(16, 0), 1)
    model.params.data.zero_()[0] = 1e38
    trainer = fusefield.Trainer(model, {"otype": "L2"}, ADAM)
    before = whole_state(trainer)
    assert trainer.step(torch.full((64, 2), 0.5), torch.full((64, 1), 10.0)) == 100
    assert trainer.skipped_steps == 1
    assert_identical(whole_state(trainer), before)
