"""Networks that run layer by layer, against the float64 reference."""

import pytest
import torch

import fusefield
from comparing import (
    NETWORK_TOLERANCE,
    assert_close,
    assert_params_close,
    build,
    by_kernels,
    by_reference,
    grid,
    mlp,
    param_ranges,
    random,
    relative_error,
)
from fusefield.cuda import layered_model
from fusefield.cuda.layered_runner import LayeredRunner
from fusefield.reference.encoding import encode
from fusefield.reference.model import evaluate
from fusefield.reference.network import activate
from fusefield.specs.network import ACTIVATIONS
from precisions import PRECISIONS, every_precision

IDENTITY = {"otype": "Identity"}
FLOAT16, FLOAT32 = PRECISIONS["float16"], PRECISIONS["float32"]


@pytest.fixture(autouse=True)
def restore_tf32_switch():
    before = torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.cuda.matmul.fp32_precision = before


def layered(gpu, precision, network, n_inputs=5, n_outputs=3, encoding=IDENTITY):
    precision.skip_unless_on(gpu)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision.tf32 else "ieee"
    module = build(gpu, n_inputs, encoding, network, n_outputs, precision.dtype)
    assert isinstance(module._runner_for(module.params), LayeredRunner)
    return module


def tolerance_of(precision):
    if precision == FLOAT32:
        return 5e-5
    # bfloat16 has three bits fewer than float16 and TF32.
    return NETWORK_TOLERANCE * (2 if precision.dtype is torch.bfloat16 else 1)


def is_far_from_kinks(module, x):
    """Where a ReLU's input is within rounding of zero, the gradient has no one right value."""
    spec, dtype = module._spec, module.dtype
    params = module.params.detach().to(dtype).double()
    values = encode(spec.encoding, x, params[spec.n_network_params :], dtype, 0)
    is_far = torch.ones_like(x[:, :1], dtype=torch.bool)
    names = [spec.network.activation] * spec.network.n_hidden_layers
    names.append(spec.network.output_activation)
    for matrix, shape, name in zip(
        params.split(param_ranges(spec)), spec.matrices, names, strict=False
    ):
        sums = values @ matrix.view(shape).T
        if name.endswith("ReLU"):
            margin = 2.0**-9 * sums.square().mean(1, keepdim=True).sqrt()
            is_far &= (sums.abs() >= margin).all(1, keepdim=True)
        values = activate(spec.network, name, sums).to(dtype).double()
    assert is_far.sum() > len(x) / 20
    return is_far


def batch(gpu, module, n_samples):
    x = random(gpu, n_samples, module.n_input_dims)
    upstream = random(gpu, n_samples, module.n_output_dims, seed=1, low=-0.8).to(module.dtype)
    return x, upstream * is_far_from_kinks(module, x)


def check(gpu, module, precision, n_samples=2777):
    x, upstream = batch(gpu, module, n_samples)
    got, want = by_kernels(module, x, upstream), by_reference(module, x, upstream)
    tolerance = tolerance_of(precision)
    assert got[0].dtype is precision.dtype
    assert_close(got[0], want[0], tolerance, "outputs")
    assert_close(got[1], want[1], tolerance, "input gradient", outliers=0.01)
    assert_params_close(module._spec, got[2], want[2], tolerance)
    with torch.no_grad():
        assert torch.equal(module(x), got[0])


@every_precision
def test_a_wide_network(real_gpu, precision):
    check(real_gpu, layered(real_gpu, precision, mlp(499, 2)), precision)


@every_precision
def test_no_hidden_layer(own_gpu, precision):
    check(own_gpu, layered(own_gpu, precision, mlp(64, 0), 40, 40), precision)


@pytest.mark.parametrize(("width", "n_outputs"), [(1, 3), (7, 1), (365, 1000), (1024, 3)])
def test_widths(own_gpu, width, n_outputs):
    network = mlp(width, 2, "Tanh")
    check(own_gpu, layered(own_gpu, FLOAT32, network, n_outputs=n_outputs), FLOAT32)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(own_gpu, activation):
    network = mlp(365, 2, activation, output_activation=activation)
    module = layered(own_gpu, FLOAT16, network)
    module.params.data *= 0.5  # or exponentials of exponentials overflow
    check(own_gpu, module, FLOAT16)


@pytest.mark.parametrize("precision", [FLOAT16, FLOAT32], ids=["float16", "float32"])
def test_whole_slopes_on_every_architecture(real_gpu, precision):
    check(real_gpu, layered(real_gpu, precision, mlp(365, 2, "Tanh")), precision)


@pytest.mark.parametrize("keeps_records", [True, False])
def test_a_grid_in_chunks(own_gpu, monkeypatch, keeps_records):
    monkeypatch.setattr(layered_model, "_MAX_CHUNK", 1024)
    if not keeps_records:
        monkeypatch.setattr(layered_model, "MAX_KEPT_BYTES", 0)
    check(own_gpu, layered(own_gpu, FLOAT16, mlp(499, 2), 3, encoding=grid()), FLOAT16)


def test_float32_follows_the_tf32_switch_from_call_to_call(own_gpu):
    PRECISIONS["tf32"].skip_unless_on(own_gpu)
    module = layered(own_gpu, FLOAT32, mlp(499, 2))
    x, upstream = batch(own_gpu, module, 1000)
    outputs, _, dL_dparams = by_reference(module, x, upstream)
    exact = module(x)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    errors = [relative_error(each.detach(), outputs) for each in (exact, module(x))]
    assert errors[0] < 1e-5 < errors[1] < 2e-3
    exact.backward(upstream)  # keeps the precision of its forward pass
    assert relative_error(module.params.grad, dL_dparams) < 1e-5


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e3, 1e20])
def test_accuracy_does_not_depend_on_the_scale_of_the_loss(own_gpu, scale):
    module = layered(own_gpu, FLOAT16, mlp(499, 2))
    x, upstream = batch(own_gpu, module, 2777)
    outputs = module._runner_for(module.params)(x, module.params, torch.float32)
    outputs.backward(upstream.float() * scale)
    want = by_reference(module, x, upstream)[2]
    assert_params_close(module._spec, module.params.grad.double() / scale, want, NETWORK_TOLERANCE)


def test_small_gradients_survive_beside_large_ones(own_gpu):
    module = layered(own_gpu, FLOAT16, mlp(499, 2))
    x, upstream = batch(own_gpu, module, 2777)
    upstream[0] = 2.0**15
    upstream[1:] /= 2
    got, want = by_kernels(module, x, upstream), by_reference(module, x, upstream)
    assert relative_error(got[1][1:], want[1][1:]) < 1e-2


def test_deltas_that_vanish_with_depth_keep_their_digits(own_gpu):
    module = layered(own_gpu, FLOAT16, mlp(365, 14, "Sigmoid"))
    check(own_gpu, module, FLOAT16)
    x, upstream = batch(own_gpu, module, 100)
    assert by_kernels(module, x, upstream)[1].abs().max() < 2.0**-24


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_inf_and_nan_come_through(own_gpu, value):
    module = layered(own_gpu, FLOAT16, mlp(499, 2))
    x, upstream = batch(own_gpu, module, 1000)
    upstream[500, 1] = value
    _, dL_dx, dL_dparams = by_kernels(module, x, upstream)
    assert not any(part.isfinite().all() for part in dL_dparams.split(param_ranges(module._spec)))
    assert (~dL_dx.isfinite()).any(1).nonzero().tolist() == [[500]]
    x[7, 0] = value
    assert (~module(x).isfinite()).any(1).nonzero().tolist() == [[7]]


def test_gradients_repeat_exactly(own_gpu):
    module = layered(own_gpu, FLOAT16, mlp(499, 2))
    x, upstream = batch(own_gpu, module, 100_000)
    first, second = by_kernels(module, x, upstream), by_kernels(module, x, upstream)
    assert all(map(torch.equal, first, second))


def test_an_empty_batch(own_gpu):
    module = layered(own_gpu, FLOAT16, mlp(499, 2))
    x, upstream = random(own_gpu, 0, 5), random(own_gpu, 0, 3).half()
    outputs, dL_dx, dL_dparams = by_kernels(module, x, upstream)
    assert (outputs.shape, dL_dx.shape) == ((0, 3), (0, 5))
    assert torch.equal(dL_dparams, torch.zeros_like(module.params))


def test_a_batch_of_twelve_million_rows(own_gpu):
    module, n_copies = layered(own_gpu, FLOAT16, mlp(499, 2)), 4096
    x, upstream = batch(own_gpu, module, 3072)
    want = by_reference(module, x, upstream)
    got = by_kernels(module, x.repeat(n_copies, 1), upstream.repeat(n_copies, 1))
    assert_close(got[0][-len(x) :], want[0], NETWORK_TOLERANCE, "outputs")
    assert_close(got[1][-len(x) :], want[1], NETWORK_TOLERANCE, "input gradient", outliers=0.01)
    assert_params_close(module._spec, got[2] / n_copies, want[2], NETWORK_TOLERANCE)


def test_second_derivatives(own_gpu):
    module = layered(own_gpu, FLOAT32, mlp(365, 2, "Tanh"))
    x = random(own_gpu, 200, 5).requires_grad_()

    def penalty_gradient(outputs, params):
        (dy_dx,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
        return torch.autograd.grad(dy_dx.square().sum(), params)[0]

    params = module.params.detach().double().requires_grad_()
    want = penalty_gradient(evaluate(module._spec, x, params, torch.float32), params)
    assert relative_error(penalty_gradient(module(x), module.params), want) < 5e-5


def test_a_step_in_chunks_follows_the_whole_gradient(own_gpu, monkeypatch):
    monkeypatch.setattr(layered_model, "_MAX_CHUNK", 1024)
    module = layered(own_gpu, FLOAT32, mlp(365, 2, "Tanh"), 3, encoding=grid())
    x, targets = random(own_gpu, 2500, 3), random(own_gpu, 2500, 3, seed=1)
    before = module.params.detach().double().requires_grad_()
    errors = evaluate(module._spec, x, before, torch.float32) - targets
    want = (errors.square() / (targets + 0.5)).mean()
    want.backward()

    descent = {"otype": "SGD", "learning_rate": 1000.0, "l2_reg": 0.0}
    loss = fusefield.Trainer(module, {"otype": "L2"}, descent).step(x, targets, targets + 0.5)
    assert relative_error(loss, want.detach()) < 1e-5
    gradient = (before - module.params).detach() / 1000
    assert_params_close(module._spec, gradient, before.grad, 1e-3)


def test_steps_and_inference_stay_within_a_gibibyte(own_gpu):
    module = layered(own_gpu, FLOAT16, mlp(1024, 4), 3, encoding=grid(n_levels=16))
    trainer = fusefield.Trainer(module, {"otype": "L2"}, {"otype": "Adam"})
    x, targets = random(own_gpu, 2**21, 3), random(own_gpu, 2**21, 3, seed=1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert trainer.step(x, targets).isfinite()
    assert trainer.predict(x).isfinite().all()
    assert torch.cuda.max_memory_allocated() - before < 2**30
