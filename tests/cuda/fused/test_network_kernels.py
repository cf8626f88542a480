"""The fused network on the kernels."""

import pytest
import torch

import fusefield
from comparing import (
    assert_params_close,
    build,
    by_kernels,
    by_reference,
    check,
    emulate_only_if,
    grid,
    mlp,
    random,
    skip_if_emulated,
)
from fusefield.cuda.architectures import limits_of
from fusefield.cuda.fused import kernels as fused_kernels
from fusefield.cuda.fused import passes
from fusefield.cuda.fused.mlp_budget import runs_in_registers
from fusefield.cuda.fused.mlp_rebuilding import rebuilt_layers
from fusefield.cuda.planning import schedule, tuning
from fusefield.cuda.planning.workspace import Workspace
from fusefield.specs.activations import ACTIVATIONS
from fusefield.specs.model import parse_network_model
from fusefield.specs.network import parse_network

IDENTITY = {"otype": "Identity"}
# inputs, width, hidden layers, outputs: between them, every strategy on every architecture.
SHAPES = [
    (7, 16, 1, 5),
    (40, 32, 3, 16),
    (32, 64, 2, 3),
    (10, 128, 1, 2),
    (20, 48, 2, 33),
    (3, 64, 9, 1),
    (70, 128, 3, 4),
    (16, 128, 8, 3),
    (193, 64, 2, 512),
    (400, 16, 30, 70),
]


STRATEGIES = {"one_run": mlp(64, 2), "several_runs": mlp(128, 2), "spilled": mlp(128, 5)}


@pytest.fixture(params=[*STRATEGIES, "rebuilt"])
def strategy(request, monkeypatch):
    """A network. One that spills has its layers rebuilt at every batch size, or at none."""
    monkeypatch.setattr(tuning, "MIN_REBUILT_BYTES", 0 if request.param == "rebuilt" else 2**40)
    return STRATEGIES.get(request.param, STRATEGIES["spilled"])


def test_the_strategies_are_what_their_names_say():
    specs = [parse_network(config, 16, 3) for config in STRATEGIES.values()]
    runs = [runs_in_registers(spec, limits_of(90, 132)) for spec in specs]
    assert len(runs[0]) == 1
    assert len(runs[1]) > 1
    assert runs[2] is None


def test_rebuilding_beats_a_run_for_each_matrix():
    spec = parse_network_model(128, 3, IDENTITY, mlp(128, 3))
    work = Workspace(spec, torch.float16, limits_of(90, 132), 2**18)
    files = [launch.file for launch in passes.backward(work, torch.float16, (False, True))]
    assert files == ["mlp_backward", "mlp_neuron_gradient", "reduce_gradient"]


def n_samples(gpu):
    return 200 if gpu.emulated else 70_001


def keep_signal(module):
    """Scales the weights so that deep ReLU networks neither fade nor explode."""
    module.params.data[: module._spec.n_network_params] *= 1.4
    return module


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape)))
def test_shapes(gpu, shape):
    emulate_only_if(gpu, gpu.runtime.limits.arch == 90 or SHAPES.index(shape) % 2 == 0)
    n_inputs, width, n_layers, n_outputs = shape
    module = keep_signal(build(gpu, n_inputs, IDENTITY, mlp(width, n_layers), n_outputs))
    check(gpu, module, random(gpu, n_samples(gpu), n_inputs, low=-1))


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape)))
def test_biases(gpu, shape):
    emulate_only_if(gpu, gpu.runtime.limits.arch == 90 and shape[1:3] in ((48, 2), (128, 3)))
    n_inputs, width, n_layers, n_outputs = shape
    network = mlp(width, n_layers, "ReLU" if n_layers < 4 else "Tanh", bias=True)
    module = build(gpu, n_inputs, IDENTITY, network, n_outputs)
    check(gpu, module, random(gpu, n_samples(gpu), n_inputs, low=-1))


# inputs, network, outputs, and the layers that are rebuilt on Hopper
REBUILT = {
    "every_other": (128, mlp(128, 5, "ReLU", "Sigmoid"), 3, (0, 2, 4)),
    "first_matrix_alone": (20, mlp(128, 4, "SiLU", bias=True), 40, (1, 3)),
    "both_ends": (60, mlp(256, 5, bias=True), 4, (0, 4)),
    "partial_group": (7, mlp(80, 11, "None", bias=True), 3, (0, 2, 4, 6, 8, 10)),
    "skip": (16, mlp(128, 6, "Tanh", skip_connections=[2, 4]), 3, (1, 3, 5)),
    "skip_into_them": (128, mlp(128, 5, skip_connections=[2]), 3, (0, 2, 4)),
    "skips_on_both_sides": (
        20,
        mlp(96, 9, bias=True, skip_connections=[1, 4, 5]),
        3,
        (0, 2, 4, 6, 8),
    ),
    "skips_at_both_ends": (
        7,
        mlp(128, 5, "ReLU", "Sigmoid", skip_connections=[0, 5]),
        3,
        (0, 2, 4),
    ),
    "skip_to_many_outputs": (20, mlp(96, 7, bias=True, skip_connections=[6, 7]), 70, (0, 2, 4, 6)),
    "skip_to_more_outputs_than_neurons": (20, mlp(80, 9, skip_connections=[9]), 90, (1, 3, 5, 7)),
}


@pytest.mark.parametrize("name", REBUILT)
def test_layers_that_are_rebuilt(gpu, name, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_REBUILT_BYTES", 0)
    portable = "first_matrix_alone", "skips_on_both_sides", "skips_at_both_ends"
    emulate_only_if(gpu, gpu.runtime.limits.arch == 90 or name in portable)
    n_inputs, network, n_outputs, layers = REBUILT[name]
    module = build(gpu, n_inputs, IDENTITY, network, n_outputs)
    spec, hopper = module._spec.network, limits_of(90, 132)
    assert runs_in_registers(spec, hopper) is None
    assert rebuilt_layers(spec, hopper) == layers
    n = 600 if gpu.emulated else n_samples(gpu)
    x = random(gpu, n, n_inputs, low=-1)
    swelling = 10 ** torch.linspace(0, 9, n, device=gpu.device).sin()[:, None]
    upstream = (random(gpu, n, n_outputs, seed=1, low=-0.8) * swelling).half()
    check(gpu, module, x, upstream)

    # Without a gradient of the inputs, the pass ends a layer earlier.
    got = torch.autograd.grad(module(x), module.params, upstream)[0]
    assert_params_close(module._spec, got, by_kernels(module, x, upstream)[2].double(), 1e-4)


# inputs, network, outputs
SKIPS = {
    "one_run": (7, mlp(32, 3, skip_connections=[1, 2]), 3),
    "several_runs": (20, mlp(64, 5, "Tanh", bias=True, skip_connections=[2]), 3),
    "spilled": (70, mlp(128, 5, "SiLU", bias=True, skip_connections=[1, 3]), 3),
    "streamed": (39, mlp(256, 4, skip_connections=[2]), 3),
    "many_inputs": (330, mlp(48, 3, "Tanh", bias=True, skip_connections=[2]), 3),
    "three_groups": (32, mlp(64, 2, skip_connections=[1]), 3),
    "in_place": (12, mlp(64, 2, bias=True, skip_connections=[1]), 3),
    "in_a_loop": (20, mlp(32, 6, skip_connections=[3]), 3),
    "pieces": (150, mlp(144, 4, bias=True, skip_connections=[2]), 3),
    "ends_in_place": (7, mlp(64, 2, "ReLU", "Sigmoid", bias=True, skip_connections=[0, 2]), 3),
    "ends_of_one_layer": (3, mlp(48, 1, "Tanh", "Tanh", skip_connections=[0, 1]), 64),
    "ends_in_several_runs": (
        20,
        mlp(64, 5, "Tanh", "Tanh", bias=True, skip_connections=[0, 5]),
        20,
    ),
    "ends_streamed": (39, mlp(256, 4, "ReLU", "Sigmoid", skip_connections=[0, 2, 4]), 20),
    "ends_in_bands": (150, mlp(64, 6, "ReLU", "Tanh", bias=True, skip_connections=[0, 6]), 3),
    "last_in_chunks": (7, mlp(32, 2, "SiLU", "Sigmoid", bias=True, skip_connections=[2]), 140),
    "last_in_chunks_and_bands": (70, mlp(48, 7, "SiLU", bias=True, skip_connections=[7]), 140),
}


@pytest.mark.parametrize("name", SKIPS)
def test_skip_connections(gpu, name):
    portable = "spilled", "in_place", "ends_in_place", "ends_in_bands"
    emulate_only_if(gpu, gpu.runtime.limits.arch == 90 or name in portable)
    n_inputs, network, n_outputs = SKIPS[name]
    module = build(gpu, n_inputs, IDENTITY, network, n_outputs)
    assert isinstance(module._evaluator_for(module.params).kernels, fused_kernels.FusedKernels)
    x = random(gpu, n_samples(gpu), n_inputs, low=-1)
    upstream = random(gpu, len(x), n_outputs, seed=1, low=-0.8).half()
    check(gpu, module, x, upstream)

    got = torch.autograd.grad(module(x), module.params, upstream)[0]  # by a kernel without a tail
    assert_params_close(module._spec, got, by_kernels(module, x, upstream)[2].double(), 1e-4)


def test_turing_overwrites_activations_beside_a_skip_connection():
    spec = parse_network(SKIPS["in_place"][1], 16, 3)
    assert [run.in_place for run in runs_in_registers(spec, limits_of(75, 3))] == [True]


# inputs, encoding, network, outputs
PAIRED = {
    "resident": (7, IDENTITY, mlp(48, 2, "ReLU", "Sigmoid", bias=True), 70),
    "streamed": (2, {"otype": "OneBlob", "n_bins": 64}, mlp(128, 5), 3),
    "skip": (40, IDENTITY, mlp(64, 5, skip_connections=[2]), 3),
    "grid": (3, grid(), mlp(64, 3, "None", bias=True, skip_connections=[0, 1, 3]), 3),
}


@pytest.mark.parametrize("name", PAIRED)
def test_two_tiles_at_once_equal_one(gpu, name, monkeypatch):
    """The last pair has only part of its first tile."""
    if gpu.runtime.limits.arch == 90:
        pytest.skip("wgmma takes one tile")
    emulate_only_if(gpu, name != "skip")
    n_inputs, *model = PAIRED[name]
    x = random(gpu, 128 * 3 * gpu.runtime.limits.n_multiprocessors + 5, n_inputs)
    monkeypatch.setattr(tuning, "MIN_WEIGHTS_TO_PAIR", 0)
    results, kernels = [], []
    for least in (0, 2**30):
        monkeypatch.setattr(tuning, "MIN_TILES_TO_PAIR", least)
        module = build(gpu, n_inputs, *model).requires_grad_(False)
        results.append(module(x))
        work = Workspace(module._spec, torch.float16, gpu.runtime.limits, 4096)
        kernels.append(passes.infer(work, torch.float16)[-1].source)
    assert kernels[0] != kernels[1]
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["one_run", "ends_in_place"])
def test_a_grid_gets_its_gradient_through_skip_connections(any_gpu, name):
    check(any_gpu, build(any_gpu, 3, grid(), SKIPS[name][1]), n_samples(any_gpu))


@pytest.mark.parametrize("n", [0, 1, 127, 129, 100_003, 2**18])
def test_batch_sizes(gpu, strategy, n):
    if n > 1000:
        skip_if_emulated(gpu)
    check(gpu, build(gpu, 3, grid(log2_hashmap_size=16), strategy), n)


@pytest.mark.parametrize(
    "network", [mlp(256, 3), mlp(256, 2, "SiLU"), mlp(208, 2)], ids=["256", "256-SiLU", "208"]
)
def test_wide_layers(gpu, network):
    emulate_only_if(gpu, network["activation"] == "ReLU")
    check(gpu, keep_signal(build(gpu, 70, IDENTITY, network, 20)), n_samples(gpu))


@pytest.mark.parametrize(
    "network", [mlp(32, 2, "Tanh"), mlp(64, 2), mlp(128, 4)], ids=["32", "64", "128"]
)
def test_bfloat16(gpu, network):
    emulate_only_if(gpu, network["n_neurons"] < 128)
    module = fusefield.NetworkWithInputEncoding(
        3, 3, grid(log2_hashmap_size=16), network, dtype=torch.bfloat16
    )
    module.to(gpu.device).params.data[module._spec.n_network_params :] *= 1e4
    if gpu.runtime.limits.arch == 75:
        with pytest.raises(fusefield.KernelError, match="bfloat16 needs.*use torch.float16"):
            module(random(gpu, 1, 3))
        return
    assert module.backend == "cuda"
    check(gpu, module, n_samples(gpu))
    module.params.data[module._spec.n_network_params :] *= 1e6
    assert all(result.isfinite().all() for result in by_kernels(module, *random(gpu, 2, 50, 3)))


def test_streamed_weights_serve_several_tiles_per_group(gpu):
    """The last round has tiles for some groups only."""
    module = keep_signal(build(gpu, 7, IDENTITY, mlp(256, 3, "Tanh")))
    check(gpu, module, 64 * 3 * gpu.runtime.limits.n_multiprocessors + 5)


def test_several_tiles_per_group(gpu):
    module = build(gpu, 7, IDENTITY, mlp(16, 1), 5)
    n = 1300 * gpu.runtime.limits.n_multiprocessors
    rising = torch.logspace(-3, 0, n, device=gpu.device)[:, None]  # so that the scale changes
    check(gpu, module, n, (random(gpu, n, 5, low=-1) * rising).half())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(any_gpu, activation):
    emulate_only_if(any_gpu, activation in ("LeakyReLU", "Softplus"))  # the second order takes all
    module = build(any_gpu, 6, IDENTITY, mlp(32, 2, activation, activation), 4)
    if activation == "Exponential":
        module.params.data *= 0.3
    check(any_gpu, module, random(any_gpu, n_samples(any_gpu), 6, low=-1))


@pytest.mark.parametrize("activation", ["None", "SiLU"])
@pytest.mark.parametrize("shape", [(64, 6), (128, 5)], ids=["several_runs", "spilled"])
def test_activations_in_larger_networks(any_gpu, shape, activation):
    emulate_only_if(any_gpu, activation == "SiLU")
    check(any_gpu, build(any_gpu, 6, IDENTITY, mlp(*shape, activation), 4), n_samples(any_gpu))


@pytest.mark.parametrize("activation", ["Sine", "Tanh", "SiLU"])
def test_activations_near_zero(any_gpu, activation):
    module = build(any_gpu, 2, grid(), mlp(32, 2, activation))
    module.params.data[module._spec.n_network_params :] *= 1e-3
    check(any_gpu, module, 200)


@pytest.mark.parametrize("scale", [1e-6, 1e3])
def test_any_gradient_scale(any_gpu, strategy, scale):
    module = build(any_gpu, 3, grid(log2_hashmap_size=16), strategy)
    n = n_samples(any_gpu)
    check(any_gpu, module, n, (scale * random(any_gpu, n, 3, low=-1)).half())


@pytest.mark.parametrize("network", [mlp(), mlp(32, 4, "Sigmoid")], ids=["ReLU", "Sigmoid"])
def test_small_gradients_beside_large_ones(any_gpu, network):
    module = build(any_gpu, 3, grid(log2_hashmap_size=16), network)
    x, upstream = random(any_gpu, 200, 3), 1e3 * random(any_gpu, 200, 3, low=-1)
    only_small = by_reference(module, x[::50], upstream[::50])[2] == 0
    upstream[torch.arange(200) % 50 > 0] *= 2.0**-16
    upstream = upstream.half()
    got, want = by_kernels(module, x, upstream)[2], by_reference(module, x, upstream)[2]
    only_small[: module._spec.n_network_params] = False
    assert_params_close(module._spec, got * only_small, want * only_small, 0.01)


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_non_finite_upstream_comes_through(any_gpu, strategy, poison):
    module = build(any_gpu, 3, grid(log2_hashmap_size=16), strategy)
    x, upstream = random(any_gpu, 200, 3), random(any_gpu, 200, 3).half()
    upstream[77, 1] = poison
    _, dL_dx, dL_dparams = by_kernels(module, x, upstream)
    matrices, tables = dL_dparams.tensor_split([module._spec.n_network_params])
    assert not matrices.isfinite().all()
    assert not tables.isfinite().all()
    assert not dL_dx[77].isfinite().any()


@pytest.mark.parametrize("strategy", ["spilled", "rebuilt"], indirect=True)
def test_a_lone_non_finite_gradient_reaches_the_weights(any_gpu, strategy):
    module = build(any_gpu, 3, grid(log2_hashmap_size=16), strategy)
    x, upstream = random(any_gpu, 200, 3), random(any_gpu, 200, 3).half()
    upstream[64:128] = 0
    upstream[77, 1] = torch.nan
    assert not by_kernels(module, x, upstream)[2][: module._spec.n_network_params].isfinite().all()


@pytest.mark.parametrize("outlier", [torch.nan, torch.inf, 6e4])
def test_one_wild_sample_leaves_other_input_gradients_alone(any_gpu, outlier):
    module = build(any_gpu, 32, IDENTITY, mlp())
    x, upstream = random(any_gpu, 700, 32), (1e-4 * random(any_gpu, 700, 3)).half()
    want = by_kernels(module, x, upstream)[1]
    upstream[0, 0] = outlier
    assert torch.equal(by_kernels(module, x, upstream)[1][1:], want[1:])


def test_a_single_group_of_threads_takes_a_finite_step(gpu):
    trainer = fusefield.Trainer(build(gpu, 32, IDENTITY, mlp()), {}, {})
    trainer.step(random(gpu, 50, 32), random(gpu, 50, 3))
    assert (trainer.n_steps, trainer.skipped_steps) == (1, 0)


def test_nan_inputs_give_nan_outputs(gpu):
    x = random(gpu, 70, 32)
    x[3, 5] = torch.nan
    outputs = build(gpu, 32, IDENTITY, mlp())(x)
    assert outputs.isnan().all(dim=1).tolist() == [i == 3 for i in range(70)]


def test_all_samples_in_one_cell(any_gpu):
    x = random(any_gpu, 1100 if any_gpu.emulated else 2**18, 3, low=0.4, high=0.4001)
    check(any_gpu, build(any_gpu, 3, grid(log2_hashmap_size=16), mlp()), x)


@pytest.mark.parametrize(
    "network", [mlp(128, 5, "ReLU", "Sigmoid"), mlp(128, 8)], ids=["resident", "streamed"]
)
def test_kept_activations_equal_those_computed_again(any_gpu, network, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_GRID_SAMPLES", 128)
    x, upstream = random(any_gpu, 200, 3), random(any_gpu, 200, 3).half()
    module = keep_signal(build(any_gpu, 3, grid(), network))
    outputs = module(x)
    assert sum(kept.nbytes for kept in outputs.grad_fn.saved_tensors[2:]) > 200 * 5 * 128 * 2
    first, second = (torch.autograd.grad(outputs, module.params, upstream, True)[0] for _ in "12")
    monkeypatch.setattr(fused_kernels, "MAX_RECORDED_BYTES", 0)
    again = by_kernels(keep_signal(build(any_gpu, 3, grid(), network)), x, upstream)[2]
    assert torch.equal(first, again)
    assert torch.equal(second, again)


def test_chunks_add_up(any_gpu, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_GRID_SAMPLES", 128)
    check(any_gpu, build(any_gpu, 3, grid(log2_hashmap_size=16), mlp()), 300)


def test_one_gradient_at_a_time(any_gpu, strategy):
    module = build(any_gpu, 3, grid(log2_hashmap_size=16), strategy)
    x, upstream = random(any_gpu, 100, 3), random(any_gpu, 100, 3).half()
    _, dL_dx, dL_dparams = by_kernels(module, x, upstream)
    assert torch.equal(torch.autograd.grad(module(x), module.params, upstream)[0], dL_dparams)
    module.requires_grad_(False)
    assert torch.equal(torch.autograd.grad(module(x.requires_grad_()), x, upstream)[0], dL_dx)
