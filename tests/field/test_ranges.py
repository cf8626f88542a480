"""Values and gradients far outside float16's range, under default settings."""

import itertools
import math

import pytest
import torch

import fusefield
import tinycudann
from comparing import NETWORK_TOLERANCE, build, emulate_only_if, grid, mlp, random, relative_error
from fusefield.cuda.encodings import grid_gradient
from fusefield.modules import Module
from random_models import errors
from releases import needs_pytorch

IDENTITY = {"otype": "Identity"}


@pytest.fixture
def default_gpu(any_gpu, monkeypatch):
    """The emulator's tensors are on the CPU, whose default precision is another."""
    if any_gpu.emulated:
        monkeypatch.setattr(Module, "_dtype_for", lambda self, _: self._chosen_dtype or torch.half)
    return any_gpu


@pytest.mark.parametrize("network", [mlp(16, 1), mlp(100, 1), None], ids=["fused", "wide", "none"])
def test_the_mean_over_a_huge_batch_keeps_its_gradient(default_gpu, network):
    emulate_only_if(default_gpu, network != mlp(100, 1))
    module, x = build(default_gpu, 2, grid(), network, dtype=None), random(default_gpu, 70, 2)
    outputs = module(x)
    assert (module.dtype, outputs.dtype) == (torch.float16, torch.float32)
    assert module.value_and_gradient(x)[0].dtype is torch.float32
    (small,) = torch.autograd.grad(outputs.square().sum() * 2.0**-40, module.params)
    (large,) = torch.autograd.grad(module(x).square().sum(), module.params)
    assert large.any() and relative_error(small * 2.0**40, large.double()) < 1e-6


def test_large_outputs_are_finite(default_gpu):
    network, x = build(default_gpu, 2, grid(), mlp(16, 1), dtype=None), random(default_gpu, 70, 2)
    before = network(x).detach().double()
    for layer in network.layers:
        layer.weight.data.mul_(1024)
    assert (
        network(x).abs().max() > 65504
        and relative_error(network(x).detach(), 2**20 * before) < 1e-3
    )
    encoding = build(default_gpu, 2, IDENTITY | {"scale": 2**20}, dtype=None)
    assert torch.equal(encoding(x), 2**20 * x)


def test_a_given_dtype_and_tinycudann_keep_half_outputs(default_gpu):
    x = random(default_gpu, 5, 2)
    for module in (
        fusefield.Encoding(2, IDENTITY, dtype=torch.float16),
        tinycudann.Encoding(2, IDENTITY),
    ):
        module.to(default_gpu.device)
        assert module(x).dtype is module.value_and_gradient(x)[0].dtype is torch.float16


@needs_pytorch("2.11", "a module inside a graph")
def test_compiled_and_exported_models_return_float32_too(default_gpu):
    module, x = build(default_gpu, 2, grid(), mlp(16, 1), dtype=None), random(default_gpu, 70, 2)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    want = module(x)
    (gradient,) = torch.autograd.grad(want.sum() * 1e-12, module.params)
    for program in (compiled, torch.export.export(module, (x,)).module()):
        got = program(x)
        assert got.dtype is torch.float32 and torch.equal(got, want)
        assert torch.equal(torch.autograd.grad(got.sum() * 1e-12, program.params)[0], gradient)
    both = torch.compile(module.value_and_gradient, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(both, module.value_and_gradient(x), rtol=0, atol=0)


# Each has the factors of its first, its hidden and its last matrices.
EXTREME_NETWORKS = {
    "sigmoids": (mlp(32, 14, "Sigmoid", bias=True), 1, 1, 1),
    "spilled_sigmoids": (mlp(128, 14, "Sigmoid", bias=True), 1, 1, 1),
    "softplus": (mlp(64, 30, "Softplus"), 1, 1, 1),
    "silu": (mlp(16, 25, "SiLU", bias=True), 1, 1, 1),
    "shrinking": (mlp(32, 3, bias=True), 1, 2**-10, 2**-10),
    "amplifying": (mlp(32, 3, bias=True), 2**-9, 2**9, 2**9),
    "amplifying_streamed": (mlp(256, 3), 2**-9, 2**9, 2**9),
    "steep_siren": (mlp(32, 2, "Sine", sine_frequency=30, bias=True), 2, 1, 2**16),
}


@pytest.mark.parametrize("name", EXTREME_NETWORKS)
def test_gradients_neither_vanish_nor_overflow(gpu, name):
    emulated = {90: ("sigmoids", "amplifying", "steep_siren"), 75: ("shrinking",)}
    emulate_only_if(gpu, name in emulated.get(gpu.runtime.limits.arch, ()))
    network, first, hidden, last = EXTREME_NETWORKS[name]
    module = build(gpu, 3, grid(interpolation="Smoothstep"), network)
    module._output_dtype_for = lambda _: torch.float32
    factors = [first] + [hidden] * (network["n_hidden_layers"] - 1) + [last]
    for layer, factor in zip(module.layers, factors, strict=True):
        layer.weight.data.mul_(factor)
    found = errors(module, 200 if gpu.emulated else 100_003)
    assert all(error <= NETWORK_TOLERANCE for error in found.values()), found


@pytest.mark.parametrize("gain", [1, 2**-10], ids=["moderate", "shrinking"])
def test_tiles_that_follow_zeros_and_smaller_ones(any_gpu, gain):
    """A group judges the network's gain by its first tile with a gradient."""
    module = build(any_gpu, 3, IDENTITY, mlp(32, 3, bias=True))
    module._output_dtype_for = lambda _: torch.float32
    for layer in module.layers[1:]:
        layer.weight.data.mul_(gain)
    n = 2400 if any_gpu.emulated else 2**18
    sizes = torch.logspace(-3, 3, 2 * n, device=any_gpu.device)[:, None]
    sizes[: n // 2] = 0
    found = errors(module, 2 * n, weights=sizes, n_orders=1)
    assert all(error <= NETWORK_TOLERANCE for error in found.values()), found


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("scans", [True, False], ids=["scanned", "scattered"])
def test_an_outlier_leaves_other_float32_entries_alone(gpu, scans, order, monkeypatch):
    emulate_only_if(gpu, gpu.runtime.limits.arch == 90)
    monkeypatch.setattr(grid_gradient, "scan_pays", lambda *_: scans)
    config = grid(n_levels=5, log2_hashmap_size=16, base_resolution=6, per_level_scale=2.0)
    module, x = build(gpu, 3, config, dtype=torch.float32), random(gpu, 300, 3).requires_grad_()

    def gradient(upstream):
        if order == 1:
            return torch.autograd.grad(module(x), module.params, upstream)[0]
        (normals,) = torch.autograd.grad(module(x), x, upstream, create_graph=True)
        return torch.autograd.grad(normals, module.params, random(gpu, 300, 3, seed=3))[0]

    upstream = random(gpu, 300, 10, low=-1)
    upstream[0] = 0
    outlier = (upstream == 0).float()
    is_untouched = gradient(outlier) == 0
    want = gradient(upstream)[is_untouched].double()
    assert want.count_nonzero() > 5000
    for small, large in ((1, 1e9), (1e-25, 1e30), (1, math.inf)):
        got = gradient((small * upstream).where(outlier == 0, large))[is_untouched]
        assert relative_error(got, small * want) < 1e-5


def product(*nested):
    return {"otype": "Composite", "reduction": "Product", "nested": list(nested)}


def planes(all_dims):
    plane = {"otype": "DenseGrid", "n_levels": 2, "n_features_per_level": 4, "max_resolution": 16}
    return [plane | {"base_resolution": 8, "dims": list(dims)} for dims in all_dims]


WHOLE = {"dims": [0, 1, 2]}
TRIPLANE = product(*planes(itertools.combinations(range(3), 2)))
PRODUCTS = {
    "planes": TRIPLANE,
    "nested": product(product(*planes([[0], [1]])) | WHOLE, *planes([[2]])),
    "of_sums": product(*[product(*planes([[0, 1], [2]])) | WHOLE | {"reduction": "Sum"}] * 3),
    "side_by_side": {"otype": "Composite", "nested": [TRIPLANE | WHOLE] * 2},
    "twelve": product(*planes([[0], [1], [2]] * 4)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_of_grids_trains_in_float16(name):
    torch.manual_seed(0)
    model = fusefield.NetworkWithInputEncoding(3, 1, PRODUCTS[name], mlp(64, 2), dtype=torch.half)
    adam = {"learning_rate": 1e-2, "beta2": 0.99, "epsilon": 1e-15}
    trainer = fusefield.Trainer(model, {"otype": "L2"}, adam)
    for _ in range(150):
        x = torch.rand(512, 3, device=model.params.device)
        loss = trainer.step(x, 0.5 + 0.5 * (6 * x).sin().prod(1, keepdim=True))
    assert loss < 10**-2.5


def test_a_grid_that_multiplies_no_other_starts_as_always():
    alone = fusefield.Encoding(3, product(*planes([[0]])))
    blobs = {"otype": "OneBlob", "n_bins": 8, "dims": [1]}
    assert torch.equal(fusefield.Encoding(3, product(*planes([[0]]), blobs)).params, alone.params)
    assert -1e-4 <= alone.params.min() < 0 < alone.params.max() <= 1e-4
