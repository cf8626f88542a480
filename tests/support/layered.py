"""What the tests of networks that run layer by layer share."""

import pytest
import torch

from comparing import NETWORK_TOLERANCE, assert_close, build, grid, mlp, random
from fusefield.cuda.layered.kernels import LayeredKernels
from fusefield.reference.encoding import encode
from fusefield.reference.network import activate, split_layers
from fusefield.specs.quantized import level_sizes
from precisions import PRECISIONS
from releases import set_tf32

IDENTITY = {"otype": "Identity"}
SMOOTH_GRID = grid(interpolation="Smoothstep")
FLOAT16, FLOAT32 = PRECISIONS["float16"], PRECISIONS["float32"]


@pytest.fixture(autouse=True)
def restore_tf32_switch():
    name = "allow_tf32" if torch.__version__ < "2.9" else "fp32_precision"
    before = getattr(torch.backends.cuda.matmul, name)
    yield
    setattr(torch.backends.cuda.matmul, name, before)


def with_keys(width, n_layers, activation="ReLU", output="None", skips=(), bias=True, **others):
    return mlp(width, n_layers, activation, output, bias=bias, skip_connections=[*skips], **others)


def layered(gpu, precision, network, n_inputs=5, n_outputs=3, encoding=IDENTITY):
    precision.skip_unless_on(gpu)
    set_tf32(precision.tf32)
    module = build(gpu, n_inputs, encoding, network, n_outputs, precision.dtype)
    assert isinstance(module._evaluator_for(module.params).kernels, LayeredKernels)
    return module


def tolerance_of(precision):
    if precision == FLOAT32:
        return 5e-5
    # bfloat16 has three bits fewer than float16 and TF32.
    return NETWORK_TOLERANCE * (2 if precision.dtype is torch.bfloat16 else 1)


def is_far_from_kinks(module, x):
    is_far = _is_far_from_kinks(module, x)
    assert is_far.sum() > len(x) / 2
    return is_far


def _is_far_from_kinks(module, x):
    """Where a ReLU's input is within rounding of zero, the gradient has no one right value."""
    spec, dtype, params = module._spec, module.dtype, module.params.detach().double()
    network, n_params = spec.network, spec.n_network_params
    values = encoded = encode(spec.encoding, x, params[n_params:], dtype, 0)
    is_far = torch.ones_like(x[:, :1], dtype=torch.bool)
    names = [network.activation] * network.n_hidden_layers + [network.output_activation]
    for i, (matrix, bias) in enumerate(split_layers(network, params[:n_params])):
        if i in network.skip_connections:
            values = torch.cat((values, encoded), dim=1)
        sums = torch.nn.functional.linear(values, matrix.to(dtype).double(), bias)
        if names[i].endswith("ReLU"):
            margin = 2.0**-9 * sums.square().mean(1, keepdim=True).sqrt()
            is_far &= (sums.abs() >= margin).all(1, keepdim=True)
        values = activate(network, names[i], sums).to(dtype).double()
    return is_far


def batch(gpu, module, n_samples):
    x = random(gpu, n_samples, module.n_input_dims)
    for seed in range(10, 50):  # in a wide network, most samples lie near some neuron's kink
        is_far = _is_far_from_kinks(module, x)
        if is_far.sum() > len(x) / 2:
            break
        x = x.where(is_far, random(gpu, *x.shape, seed=seed))
    upstream = random(gpu, n_samples, module.n_output_dims, seed=1, low=-0.8).to(module.dtype)
    return x, upstream * is_far_from_kinks(module, x)


def parts_of(spec, params):
    """Each layer's biases and both sides of its matrix, and each level, by name."""
    network, parts = spec.network, {}
    of_network, *levels = params.split([spec.n_network_params, *level_sizes(spec)])
    for i, (matrix, bias) in enumerate(split_layers(network, of_network)):
        if i in network.skip_connections:
            matrix, parts[f"skip {i}"] = matrix.tensor_split([-network.n_inputs], dim=1)
        parts[f"matrix {i}"] = matrix
        if bias is not None:
            parts[f"biases {i}"] = bias
    return parts | {f"level {i}": level for i, level in enumerate(levels)}


def assert_params_close(spec, got, want, tolerance):
    got = parts_of(spec, got)
    for name, part in parts_of(spec, want).items():
        # One sample whose ReLU falls the other way changes a few table entries outright.
        assert_close(got[name], part, tolerance, f"gradient of {name}", outliers=0.01)
