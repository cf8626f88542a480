"""8-bit models: what they lose, what they store, and their kernels against the reference."""

import io
import itertools
from dataclasses import replace

import pytest
import torch

import fusefield
from comparing import assert_close, emulate_only_if, grid, mlp, random, relative_error
from fusefield import QuantizedModel, quantize
from fusefield.cuda.architectures import limits_of, require_fit
from fusefield.cuda.fused import grid_network
from fusefield.cuda.layered import quantized_mlp
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.workspace import Workspace
from fusefield.reference import quantized as reference
from fusefield.specs.model import ModelSpec, parse_network_model
from fusefield.specs.quantized import level_sizes, quantized_layers
from layered import with_keys

INT8, FLOAT8 = torch.int8, torch.float8_e4m3fn
both_types = pytest.mark.parametrize("dtype", [INT8, FLOAT8], ids=["int8", "float8"])


WITH_KEYS = {
    "skips": with_keys(37, 3, "Softplus", skips=[0, 2, 3], softplus_beta=30),
    "sine": with_keys(64, 1, "Sine", sine_frequency=3),
    "linear_skip": with_keys(64, 0, skips=[0]),
}


def field(network, n_outputs=3, **of_grid):
    if network:
        model = fusefield.NetworkWithInputEncoding(3, n_outputs, grid(**of_grid), network)
    else:
        model = fusefield.Encoding(3, grid())
    spec = model.cpu()._spec
    model.params.data[spec.n_network_params :] *= 1e4
    if network:
        biases = model.params.data[spec.network.n_weights : spec.n_network_params]
        biases.copy_(torch.linspace(0, 100, len(biases)).sin() / 4)
    return model


def points(n, seed=0):
    return torch.rand(n, 3, generator=torch.Generator().manual_seed(seed))


def stored_bytes(module):
    return sum(tensor.nbytes for tensor in module.state_dict().values())


@pytest.mark.parametrize(
    "network",
    [None, mlp(64, 0), mlp(64, 2), mlp(37, 3, "Tanh", "Sigmoid"), *WITH_KEYS.values()],
    ids=["encoding", "linear", "relu", "ragged", *WITH_KEYS],
)
@pytest.mark.parametrize(("dtype", "bound"), [(INT8, 0.02), (FLOAT8, 0.07)], ids=["int8", "float8"])
def test_outputs_stay_near_the_models(network, dtype, bound):
    model, x = field(network), points(1000, seed=1)
    quantized = quantize(model, points(4000), dtype)
    assert quantized.backend == "reference"
    assert 1e-5 < relative_error(quantized(x).detach(), model(x).detach()) < bound


@both_types
def test_the_error_is_measured_and_a_large_one_refused(dtype):
    model, x = field(mlp(64, 2)), points(1000)
    quantized = quantize(model, x, dtype)
    error = relative_error(quantized(x).detach(), model(x).detach())
    assert quantized.error == pytest.approx(error, rel=1e-3)
    with pytest.raises(ValueError, match=f"{error:.1%} off on calibration_inputs.*max_error"):
        quantize(model, x, dtype, max_error=error / 2)
    quantized.load_state_dict(quantized.state_dict())
    assert quantized.error is None

    chaotic = field(with_keys(32, 6, "Sine", sine_frequency=30))
    chaotic.params.data *= 4
    with pytest.raises(ValueError, match="the limit is 10%"):
        quantize(chaotic, x, dtype)
    assert quantize(chaotic, x, dtype, max_error=None).error > 0.1


@pytest.mark.parametrize(("dtype", "bound"), [(INT8, 0.01), (FLOAT8, 0.05)], ids=["int8", "float8"])
def test_a_siren_keeps_its_phases(dtype, bound):
    model = fusefield.Network(3, 1, with_keys(128, 4, "Sine", sine_frequency=30)).cpu()
    quantized, x = quantize(model, points(4000), dtype), points(1000, seed=1)
    assert relative_error(quantized(x).detach(), model(x).detach()) < bound


@pytest.mark.parametrize("silent", ["features", "neurons"])
def test_one_side_of_a_skip_connection_may_be_all_zeros(silent):
    model, x = field(with_keys(64, 3, skips=[2])), points(1000, seed=1)
    if silent == "features":
        model.active_levels = 0
    else:
        model.layers[1].bias.data.fill_(-100)
    quantized = quantize(model, points(4000), INT8)
    assert relative_error(quantized(x).detach(), model(x).detach()) < 0.02


@both_types
def test_inputs_that_are_not_finite_give_nan(dtype):
    model, x = fusefield.Network(3, 2, mlp(16, 2)).cpu(), points(4)
    x[1, 0], x[2, 2] = torch.nan, torch.inf
    outputs = quantize(model, points(500), dtype)(x)
    assert outputs[1:3].isnan().all() and outputs[[0, 3]].isfinite().all()


def test_levels_and_neurons_of_any_size_keep_their_digits():
    model, x = field(mlp(64, 2)), points(1000, seed=1)
    first, second = model.params.data[: 64 * 80].split([64 * 16, 64 * 64])
    sizes = torch.logspace(-2, 2, 64)
    first.view(64, 16).mul_(sizes[:, None])
    second.view(64, 64).div_(sizes)
    assert relative_error(quantize(model, points(4000), INT8)(x).detach(), model(x).detach()) < 0.02

    encoding = field(None)
    encoding.params.data[: encoding._spec.grids[0].levels[0].n_entries * 2] *= 1e-2
    got, want = quantize(encoding, x, INT8)(x).detach(), encoding(x).detach()
    assert relative_error(got[:, :2], want[:, :2]) < 0.02


@both_types
def test_a_model_of_zeros_gives_zeros(dtype):
    model = field(mlp(16, 2))
    model.params.data.zero_()
    assert not quantize(model, points(1), dtype)(points(9)).any()


@both_types
def test_it_is_stored_in_a_quarter_and_loads_again(dtype):
    model, x = field(mlp(256, 2)), points(600)
    quantized = quantize(model, x, dtype)
    assert stored_bytes(quantized) < 0.27 * stored_bytes(model)

    file = io.BytesIO()
    torch.save(quantized.half().state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded = QuantizedModel(field(mlp(256, 2)), dtype)
    loaded.load_state_dict(state)
    assert torch.equal(loaded(x), quantized(x))
    with pytest.raises(RuntimeError, match="Missing key"):
        QuantizedModel(model, INT8 if dtype is FLOAT8 else FLOAT8).load_state_dict(state)

    file = io.BytesIO()
    torch.save(quantized, file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), loaded(x))


def test_a_model_without_biases_and_skips_stores_what_it_always_has():
    state = QuantizedModel(field(mlp(37, 2)), INT8).state_dict()
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == {
        "int8_weights": (48 * 16 + 48 * 48 + 16 * 48,),
        "int8_factors": (48 + 48 + 16 + 256, 8),
        "int8_tables": (2 * (64 + 1000 + 1024 + 1024),),
        "int8_level_scales": (16,),
    }


@pytest.mark.parametrize("network", [WITH_KEYS["skips"], {**mlp(), "skip_connections": [1]}])
def test_the_state_holds_biases_skips_and_active_levels(network):
    bounds, x = [[-1, 0, 0], [1, 2, 4]], points(600)
    model, other = field(network, bounds=bounds), field(network, bounds=bounds)
    model.active_levels, other.active_levels = 2, 1
    quantized, loaded = quantize(model, x, INT8), QuantizedModel(other, INT8)
    loaded.load_state_dict(quantized.state_dict())
    assert torch.equal(loaded(x), quantized(x))
    assert relative_error(loaded(x).detach(), model(x).detach()) < 0.02


def test_shapes_follow_the_input():
    quantized = quantize(field(mlp(16, 1), n_outputs=5), points(100).view(4, 25, 3), INT8)
    for shape in ((), (0,), (2, 7)):
        assert quantized(torch.rand(*shape, 3).double()).shape == (*shape, 5)


def test_an_export_follows_the_reference(own_gpu):
    quantized = quantize(field(WITH_KEYS["skips"]), points(100), INT8).to(own_gpu.device)
    x = random(own_gpu, 9, 3)
    with torch.no_grad():
        traced = torch.export.export(quantized, (torch.zeros_like(x),), strict=False).module()
        want = reference.evaluate(quantized._spec, x, quantized._tensors())
    assert_close(traced(x), want.double(), 3e-3, "outputs", outliers=0.05)


def test_a_forced_cpu_back_end_does_not_fall_back(monkeypatch):
    quantized = quantize(field(None), points(1), INT8)
    monkeypatch.setenv("FUSEFIELD_BACKEND", "cpu")
    with pytest.raises(fusefield.ConfigError, match="no kernels for the CPU"):
        quantized(points(1))


def test_mistakes_name_the_alternative():
    model, x = field(mlp(16, 1)), points(100)
    quantized = quantize(model, x, INT8)
    with pytest.raises(RuntimeError, match="train the model that it was made from"):
        quantized(x).sum().backward()
    with pytest.raises(TypeError, match="train the model that it was made from"):
        fusefield.Trainer(quantized, {}, {})
    with pytest.raises(ValueError, match="must be torch.int8 or torch.float8_e4m3fn"):
        quantize(model, x, torch.float16)
    with pytest.raises(TypeError, match="one Fusefield module, not Linear"):
        quantize(torch.nn.Linear(3, 3), x, INT8)
    for inputs, message in ((x[:0], "is empty"), (x / 0, "finite"), (x[:, :2], "has width 2")):
        with pytest.raises(ValueError, match=f"calibration_inputs.*{message}"):
            quantize(model, inputs, INT8)


def check_kernels(gpu, model, dtype):
    quantized = quantize(model, points(1000), dtype)
    x = random(gpu, 300 if gpu.emulated else 2777, 3, seed=1)
    with torch.no_grad():
        want = (
            reference.evaluate(model._spec, x.cpu(), quantized._tensors()).to(gpu.device).double()
        )
        got = quantized.to(gpu.device)(x)
        assert quantized(x[:0]).shape == want[:0].shape
    has_cores = dtype is INT8 or gpu.runtime.limits.arch >= 89
    assert quantized.backend == ("cuda" if has_cores else "reference")
    # A value on the border between two codes may take either, and they lie 1% or 10% apart.
    assert_close(got, want, 3e-3 if dtype is INT8 else 2e-2, "outputs", outliers=0.001)


@both_types
def test_kernels_follow_the_reference(real_gpu, dtype):
    check_kernels(real_gpu, field(mlp(499, 2)), dtype)
    check_kernels(real_gpu, field(with_keys(499, 2, skips=[1])), dtype)


def test_kernels_with_biases_and_skips(any_gpu):
    model = field(WITH_KEYS["skips"])
    model.active_levels = 3
    check_kernels(any_gpu, model, INT8)


FUSED = {
    "plain": (mlp(96, 3), 3),
    "narrow": (with_keys(16, 1, output="Sigmoid"), 70),
    "skips": (with_keys(100, 3, "Tanh", skips=[1, 3]), 40),
    "streamed": (with_keys(256, 5, skips=[2]), 3),
    "skips_in_a_row": (with_keys(32, 4, skips=[1, 2, 3]), 3),
    "skips_apart": (with_keys(64, 4, skips=[1, 3]), 3),
}


@both_types
@pytest.mark.parametrize("name", FUSED)
def test_narrow_networks_run_in_one_kernel(gpu, name, dtype):
    emulate_only_if(gpu, "skips_" not in name)
    emulate_only_if(gpu, dtype is INT8 or (name, gpu.runtime.limits.arch) == ("skips", 90))
    model = field(*FUSED[name])
    assert quantized_mlp.can_fuse(quantized_layers(model._spec))
    check_kernels(gpu, model, dtype)


@both_types
@pytest.mark.parametrize("n_inputs", [3, 35])
@pytest.mark.parametrize(("width", "skips"), [(48, [1, 2]), (80, []), (128, []), (256, [2])])
def test_several_products_see_the_padding_of_the_inputs(own_gpu, n_inputs, width, skips, dtype):
    model = fusefield.Network(n_inputs, 3, mlp(width, 3, skip_connections=skips)).cpu()
    x = random(own_gpu, 70_001, n_inputs)
    quantized = quantize(model, x[:1000].cpu(), dtype, max_error=None)
    want = reference.evaluate(model._spec, x[::17].cpu(), quantized._tensors())
    got = quantized.to(own_gpu.device)(x)[::17].cpu()
    assert_close(got, want.double(), 3e-3 if dtype is INT8 else 2e-2, "outputs", outliers=0.001)


@pytest.mark.parametrize(
    ("n_inputs", "network"),
    [(250, with_keys(200, 1, skips=[1])), (3, mlp(16, 4)), (32, with_keys(48, 5, skips=[2]))],
    ids=["many", "few", "deep"],
)
def test_one_kernel_takes_any_inputs_and_batches_of_many_tiles(gpu, n_inputs, network):
    emulate_only_if(gpu, n_inputs != 32)
    model = fusefield.Network(n_inputs, 2, network).cpu()
    x = random(gpu, 1500 if gpu.emulated else 200_001, n_inputs).cpu()
    quantized = quantize(model, x[:1000], INT8, max_error=None)
    want = reference.evaluate(model._spec, x, quantized._tensors()).to(gpu.device).double()
    is_bad = torch.arange(len(x)) % 333 == 7
    x[is_bad, -1] = torch.inf
    with torch.no_grad():
        got = quantized.to(gpu.device)(x.to(gpu.device))
    assert got[is_bad].isnan().all()
    assert_close(got[~is_bad], want[~is_bad], 3e-3, "outputs", outliers=0.001)


@pytest.mark.parametrize(("n_inputs", "n_layers"), [(3, 2), (10, 2), (3, 0)])
def test_kernels_give_nan_for_inputs_that_are_not_finite(any_gpu, n_inputs, n_layers):
    model, x = fusefield.Network(n_inputs, 9, mlp(16, n_layers)).cpu(), torch.rand(20, n_inputs)
    quantized = quantize(model, x, INT8, max_error=None).to(any_gpu.device)
    x[1, 0], x[10, -1] = torch.nan, torch.inf
    outputs = quantized(x.to(any_gpu.device))
    assert outputs[[1, 10]].isnan().all() and outputs.isfinite().sum() == 18 * 9


@both_types
@pytest.mark.parametrize("stages", [False, True])
def test_grids_are_gathered_from_their_codes(any_gpu, monkeypatch, dtype, stages):
    monkeypatch.setattr(tuning, "MIN_LOOKUPS_TO_STAGE", 0 if stages else 2**62)
    large = grid(n_levels=3, log2_hashmap_size=17, base_resolution=12, per_level_scale=2)
    nested = [{**grid(n_features_per_level=1), "n_dims_to_encode": 2, "dims_to_encode_begin": 0}]
    nested += [{**large, "n_dims_to_encode": 3, "dims_to_encode_begin": 0}]
    encoding = {"otype": "Composite", "nested": nested}
    model = fusefield.NetworkWithInputEncoding(3, 3, encoding, mlp(32, 1)).cpu()
    tables = model.params.data[model._spec.n_network_params :]
    for i, level in enumerate(tables.split(level_sizes(model._spec))):
        level *= 1e4 / (1 + i)
    check_kernels(any_gpu, model, dtype)


@both_types
@pytest.mark.parametrize(
    ("network", "of_grid"),
    [
        (mlp(16, 1), dict(n_levels=5)),
        (with_keys(20, 3, "Softplus", "Sigmoid"), dict(n_features_per_level=1)),
        (with_keys(32, 2), dict(n_features_per_level=4)),
        (with_keys(32, 2, skips=[0, 1, 2]), dict(n_levels=3)),
    ],
    ids=["narrow", "ragged", "biased", "skips"],
)
def test_a_small_network_looks_its_grid_up_itself(gpu, monkeypatch, network, of_grid, dtype):
    emulate_only_if(gpu, dtype is INT8 and not network.get("bias"))
    if dtype is FLOAT8 and gpu.runtime.limits.arch < 89:
        pytest.skip("these tensor cores lack this precision")
    monkeypatch.setattr(tuning, "MIN_SAMPLES_FOR_ONE_KERNEL", 0)
    model = field(network, log2_hashmap_size=15, **of_grid)
    tables = model.params.data[model._spec.n_network_params :]
    for i, level in enumerate(tables.split(level_sizes(model._spec))):
        level /= 1 + i
    x = random(gpu, 700 if gpu.emulated else 300_001, 3)
    x[1, 0], x[600, 2] = torch.nan, torch.inf

    def outputs(is_joined):
        encoding = ModelSpec(3, model._spec.encoding, None)
        work = Workspace(encoding, torch.float16, gpu.runtime.limits, 4096)
        launches = quantized_mlp.infer(work, quantized_layers(model._spec), dtype)
        assert (launches[-1].file == "grid_network") == is_joined
        return quantize(model, points(1000), dtype).to(gpu.device)(x).detach()

    check_kernels(gpu, model, dtype)
    joined = outputs(is_joined=True)
    assert joined[[1, 600]].isnan().all() and joined.isnan().sum() == 2 * 3
    monkeypatch.setattr(grid_network, "pays", lambda _: False)
    torch.testing.assert_close(joined, outputs(is_joined=False), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arch", [75, 86])
def test_deep_narrow_networks_get_plans_that_fit(arch):
    limits, files = replace(limits_of(arch, 40), cache_bytes=2**26), set()
    encoding = grid(n_levels=5, base_resolution=32, log2_hashmap_size=17)
    for width, n_layers in itertools.product((8, 16), range(1, 80, 2)):
        spec = parse_network_model(3, 1, encoding, mlp(width, n_layers))
        work = Workspace(ModelSpec(3, spec.encoding, None), torch.float16, limits, 2**18)
        for launch in quantized_mlp.infer(work, quantized_layers(spec), INT8):
            require_fit(launch, limits)
            files.add(launch.file)
    assert {"grid_network", "quantized_mlp"} <= files


def test_layers_with_biases_and_skips(any_gpu, monkeypatch):
    monkeypatch.setattr(quantized_mlp, "_MAX_SIZE", 0)
    check_kernels(any_gpu, field(WITH_KEYS["skips"]), INT8)


def test_kernels_with_bounds(own_gpu):
    check_kernels(own_gpu, field(mlp(64, 0), bounds=[[-1, 0, 0], [1, 2, 4]]), INT8)


@pytest.mark.parametrize(
    "network",
    [None, mlp(64, 0), mlp(37, 2, "Tanh", "Sigmoid")],
    ids=["encoding", "linear", "ragged"],
)
def test_kernels_of_other_shapes(own_gpu, network):
    check_kernels(own_gpu, field(network, n_outputs=4), INT8)
