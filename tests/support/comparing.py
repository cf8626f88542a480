"""Holds a module on the kernels to the float64 reference."""

import pytest
import torch

import fusefield
from fusefield.reference.encoding import encode
from fusefield.reference.model import draw_seed, evaluate
from fusefield.reference.network import split_layers

NETWORK_TOLERANCE = 5e-3
GRID_GRADIENT_TOLERANCE = 1e-3


def grid(**changes):
    small = {"n_levels": 4, "log2_hashmap_size": 10, "base_resolution": 4, "per_level_scale": 2.3}
    return {"otype": "HashGrid", **small, **changes}


def mlp(width=64, n_layers=2, activation="ReLU", output_activation="None", **more):
    return {
        "otype": "FullyFusedMLP",
        "n_neurons": width,
        "n_hidden_layers": n_layers,
        "activation": activation,
        "output_activation": output_activation,
        **more,
    }


def build(gpu, n_inputs, encoding, network=None, n_outputs=3, dtype=torch.float16):
    """A module on the kernels whose tables are large enough to matter."""
    if network is None:
        module = fusefield.Encoding(n_inputs, encoding, dtype=dtype)
    else:
        module = fusefield.NetworkWithInputEncoding(
            n_inputs, n_outputs, encoding, network, dtype=dtype
        )
    tables = module.to(gpu.device).params.data[module._spec.n_network_params :]
    for table in tables.split([each.n_params for each in module._spec.grids]):
        largest = float(table.abs().max())  # the factors of a Product start larger
        table *= 1e4 if largest < 2e-4 else 1 / largest
    if network and module._spec.network.bias:
        biases = module.params.data[module._spec.network.n_weights : module._spec.n_network_params]
        biases += random(gpu, len(biases), seed=2, low=-0.2, high=0.2)
    assert module.backend == "cuda"
    return module


def random(gpu, *shape, seed=0, low=0.0, high=1.0):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
    return (low + (high - low) * values).to(gpu.device)


def relative_error(got, want):
    return float((got.double() - want).norm() / want.norm().clamp(min=1e-300))


def assert_close(got, want, tolerance, name, outliers=0.0):
    """By norm, and element by element but for a share of `outliers`."""
    assert got.shape == want.shape, name
    assert got.isfinite().all(), name
    if want.numel():
        error = relative_error(got, want)
        assert error <= tolerance, f"{name} is off by {error:.2g}"
        bound = 4 * tolerance * (want.abs() + want[want != 0].square().mean().sqrt().nan_to_num())
        share = float(((got.double() - want).abs() > bound).double().mean())
        assert share <= outliers, f"{name} has a share of {share:.2g} of wrong elements"


def by_kernels(module, x, upstream):
    x = x.clone().requires_grad_()
    torch.manual_seed(5)
    outputs = module(x)
    return outputs.detach(), *torch.autograd.grad(outputs, (x, module.params), upstream)


def by_reference(module, x, upstream):
    x, params = x.clone().requires_grad_(), module.params.detach().double().requires_grad_()
    torch.manual_seed(5)
    outputs = evaluate(module._spec, x, params, module.dtype, draw_seed(module._spec))
    dL_dx, dL_dparams = torch.autograd.grad(outputs, (x, params), upstream.double())
    return outputs.detach(), dL_dx.double(), dL_dparams


def param_ranges(spec):
    """Each matrix, each layer's biases and each level."""
    sizes = [rows * columns for rows, columns in spec.matrices]
    sizes += [rows for rows, _ in spec.matrices if spec.network.bias]
    return sizes + [lv.n_entries * g.n_features_per_level for g in spec.grids for lv in g.levels]


def assert_params_close(spec, got, want, tolerance):
    # One sample whose ReLU falls the other way changes a few table entries outright.
    outliers = 0.01 if spec.network else 0.0
    sizes, network = param_ranges(spec), spec.network
    for i, pair in enumerate(zip(got.split(sizes), want.split(sizes), strict=True)):
        assert_close(*pair, tolerance, f"gradient of matrix or level {i}", outliers)
        if network and i in network.skip_connections:  # one side may be far smaller
            sides = (m.view(network.matrices[i]).tensor_split([-network.n_inputs], 1) for m in pair)
            for side in zip(*sides, strict=True):
                assert_close(*side, tolerance, f"gradient of a side of matrix {i}", outliers)


def is_far_from_kinks(module, x):
    """For each sample, whether no ReLU's input is within float16's rounding of zero.

    A sum that rounds the other way sets off further differences of that size in later layers. In
    a deep network some then flip a ReLU, where the gradient jumps and has no one right value.
    """
    spec, exact = module._spec, module.params.detach().double()
    tables = exact[spec.n_network_params :].half().double()
    values = encoded = encode(spec.encoding, x, tables, torch.float16, 0)
    is_far = torch.ones_like(x[:, :1], dtype=torch.bool)
    for matrix, bias in list(split_layers(spec.network, exact[: spec.n_network_params]))[:-1]:
        if matrix.shape[1] > values.shape[1]:  # a skip connection
            values = torch.cat((values, encoded), dim=1)
        sums = torch.nn.functional.linear(values, matrix.half().double(), bias)
        is_far &= (sums.abs() > 2.0**-11 * sums.square().mean(1, keepdim=True).sqrt()).all(1, True)
        values = sums.relu().half().double()
    assert len(x) < 100 or is_far.sum() > len(x) / 2
    return is_far


def tolerances(module):
    """Of outputs, input gradients and parameter gradients."""
    looser = 8 if module.dtype is torch.bfloat16 else 1  # three bits fewer
    if module._spec.network:
        return (looser * NETWORK_TOLERANCE,) * 3
    own = looser * (2e-5 if module.dtype is torch.float32 else 3e-4)
    return own, own, GRID_GRADIENT_TOLERANCE


def check(gpu, module, x, upstream=None):
    """Compares outputs and both gradients. `x` may be a number of random samples."""
    spec = module._spec
    if isinstance(x, int):
        x = random(gpu, x, spec.n_inputs)
    if upstream is None:
        upstream = random(gpu, len(x), spec.n_outputs, seed=1, low=-0.8).to(module.dtype)
    if spec.network and spec.network.activation == "ReLU" and spec.network.n_hidden_layers > 3:
        upstream = upstream * is_far_from_kinks(module, x)
    got, want = by_kernels(module, x, upstream), by_reference(module, x, upstream)
    value_tolerance, input_tolerance, param_tolerance = tolerances(module)
    if spec.grids and not spec.network:  # without slopes, other kernels look the grids up
        assert torch.equal(module(x).detach(), got[0])
    assert got[0].dtype is module.dtype
    assert_close(got[0], want[0], value_tolerance, "outputs")
    assert_close(got[1], want[1], input_tolerance, "input gradient", 0.01 if spec.network else 0)
    assert_params_close(spec, got[2], want[2], param_tolerance)
    return got


def skip_if_emulated(gpu):
    if gpu.emulated:
        pytest.skip("too large for the emulator")


def emulate_only_if(gpu, is_chosen):
    """A real GPU runs every case."""
    if gpu.emulated and not is_chosen:
        pytest.skip("each case costs seconds of compiling in the emulator")
