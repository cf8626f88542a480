"""8-bit models: what they lose, what they store, and their kernels against the reference."""

import io

import pytest
import torch

import fusefield
from comparing import assert_close, grid, mlp, random, relative_error
from fusefield import QuantizedModel, quantize

INT8, FLOAT8 = torch.int8, torch.float8_e4m3fn
both_types = pytest.mark.parametrize("dtype", [INT8, FLOAT8], ids=["int8", "float8"])


def field(network, n_outputs=3):
    if network:
        model = fusefield.NetworkWithInputEncoding(3, n_outputs, grid(), network)
    else:
        model = fusefield.Encoding(3, grid())
    model.cpu().params.data[model._spec.n_network_params :] *= 1e4
    return model


def points(n, seed=0):
    return torch.rand(n, 3, generator=torch.Generator().manual_seed(seed))


def stored_bytes(module):
    return sum(tensor.nbytes for tensor in module.state_dict().values())


@pytest.mark.parametrize(
    "network",
    [None, mlp(64, 0), mlp(64, 2), mlp(37, 3, "Tanh", "Sigmoid")],
    ids=["encoding", "linear", "relu", "ragged"],
)
@pytest.mark.parametrize(("dtype", "bound"), [(INT8, 0.02), (FLOAT8, 0.07)], ids=["int8", "float8"])
def test_outputs_stay_near_the_models(network, dtype, bound):
    model, x = field(network), points(1000, seed=1)
    quantized = quantize(model, points(4000), dtype)
    assert quantized.backend == "reference"
    assert 1e-5 < relative_error(quantized(x).detach(), model(x).detach()) < bound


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


def test_shapes_follow_the_input():
    quantized = quantize(field(mlp(16, 1), n_outputs=5), points(100).view(4, 25, 3), INT8)
    for shape in ((), (0,), (2, 7)):
        assert quantized(torch.rand(*shape, 3).double()).shape == (*shape, 5)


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


def check_kernels(gpu, network, dtype, n_outputs=3):
    quantized = quantize(field(network, n_outputs), points(1000), dtype)
    x = random(gpu, 2777, 3, seed=1)
    with torch.no_grad():
        want = quantized(x.cpu()).to(gpu.device).double()
        got = quantized.to(gpu.device)(x)
        assert quantized(x[:0]).shape == want[:0].shape
    has_cores = dtype is INT8 or gpu.runtime.limits.arch >= 89
    assert quantized.backend == ("cuda" if has_cores else "reference")
    # A value on the border between two codes may take either, and they lie 1% or 10% apart.
    assert_close(got, want, 3e-3 if dtype is INT8 else 2e-2, "outputs", outliers=0.001)


@both_types
def test_kernels_follow_the_reference(real_gpu, dtype):
    check_kernels(real_gpu, mlp(499, 2), dtype)


@pytest.mark.parametrize(
    "network",
    [None, mlp(64, 0), mlp(37, 2, "Tanh", "Sigmoid")],
    ids=["encoding", "linear", "ragged"],
)
def test_kernels_of_other_shapes(own_gpu, network):
    check_kernels(own_gpu, network, INT8, n_outputs=4)
