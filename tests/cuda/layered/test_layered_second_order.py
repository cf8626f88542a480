"""Second derivatives of networks that run layer by layer, against the float64 reference."""

import pytest
import torch

from comparing import assert_close, random, relative_error
from fusefield.cuda.layered import kernels as layered_kernels
from fusefield.cuda.layered import padded_weights
from fusefield.kernels import SecondOrder
from fusefield.reference import model as reference
from fusefield.reference.model import evaluate
from fusefield.specs.activations import ACTIVATIONS
from layered import (
    FLOAT16,
    FLOAT32,
    SMOOTH_GRID,
    assert_params_close,
    batch,
    is_far_from_kinks,
    layered,
    restore_tf32_switch,  # noqa: F401
    tolerance_of,
    with_keys,
)
from precisions import every_precision

ALL = True, True, True


def scalar_of(gpu, module, n_samples, of_directions=1.0, of_values=1.0, of_upstream=1.0):
    x, upstream = batch(gpu, module, n_samples)
    directions = of_directions * random(gpu, *x.shape, seed=3, low=-0.7)
    values = None
    if of_values:
        values = of_values * random(gpu, *upstream.shape, seed=4, low=-0.7)
        values *= is_far_from_kinks(module, x)
    directions *= is_far_from_kinks(module, x)
    return x, SecondOrder(of_upstream * upstream.float(), directions, values)


def by_kernels(module, x, scalar, wanted=ALL):
    kernels, params = module._evaluator_for(module.params).kernels, module.params.detach()
    _, kept = kernels.forward(x, params, torch.float32, True)
    return kernels.second_order(x, params, scalar, kept, wanted, 0)


def by_reference(module, x, scalar):
    tensors = x.clone(), module.params.detach().double(), scalar.upstream.double()
    x, params, upstream = (tensor.requires_grad_() for tensor in tensors)
    outputs = evaluate(module._spec, x, params, module.dtype)
    (dL_dx,) = torch.autograd.grad(outputs, x, upstream, create_graph=True)
    total = (dL_dx * scalar.directions.double()).sum()
    if scalar.value_upstream is not None:
        total = total + (outputs * scalar.value_upstream).sum()
    found = torch.autograd.grad(total, tensors, allow_unused=True, materialize_grads=True)
    return [each.detach().double() for each in found]


def check(gpu, module, precision, n_samples=None, **sizes):
    x, scalar = scalar_of(gpu, module, n_samples or (40 if gpu.emulated else 2777), **sizes)
    got, want = by_kernels(module, x, scalar), by_reference(module, x, scalar)
    tolerance = tolerance_of(precision)
    assert_close(got[0], want[0], tolerance, "input gradient", outliers=0.01)
    assert_params_close(module._spec, got[1], want[1], tolerance)
    assert_close(got[2], want[2], tolerance, "gradient of the upstream", outliers=0.01)


def distance_field(gpu, precision=FLOAT16, activation="Softplus"):
    gain = {"softplus_beta": 20} if activation == "Softplus" else {}
    network = with_keys(40 if gpu.emulated else 499, 3, activation, skips=[2], **gain)
    return layered(gpu, precision, network, 3, encoding=SMOOTH_GRID)


@pytest.mark.parametrize("room", [0, 4000, 2**23], ids=["none", "some", "all"])
def test_however_many_matrices_are_padded_ahead(any_gpu, monkeypatch, room):
    monkeypatch.setattr(padded_weights, "_MAX_BYTES_AHEAD", room)
    network = with_keys(20, 9, "Tanh", "Sigmoid", skips=[4])  # too many for one launch
    check(any_gpu, layered(any_gpu, FLOAT32, network), FLOAT32, of_values=1)


@pytest.mark.parametrize("activation", ["Softplus", "ReLU"])
@every_precision
def test_every_precision(real_gpu, precision, activation):
    check(real_gpu, distance_field(real_gpu, precision, activation), precision)


@pytest.mark.parametrize(
    ("of_directions", "of_values", "of_upstream"),
    [(1e-6, 0, 1), (1e-6, 1, 1), (1e12, 1e-12, 1e5), (1e-12, 1e-20, 1e-10), (0, 1, 1)],
)
def test_any_scale_of_the_loss(any_gpu, of_directions, of_values, of_upstream):
    sizes = {"of_directions": of_directions, "of_values": of_values, "of_upstream": of_upstream}
    check(any_gpu, distance_field(any_gpu), FLOAT16, **sizes)


@pytest.mark.parametrize(
    ("activation", "keeps_records"), [("Softplus", True), ("ReLU", True), ("ReLU", False)]
)
def test_in_chunks(any_gpu, monkeypatch, activation, keeps_records):
    monkeypatch.setattr(layered_kernels, "_MAX_CHUNK", 64)
    monkeypatch.setattr(layered_kernels, "MAX_TANGENT_BYTES", 128 * 16 * 12)
    if not keeps_records:
        monkeypatch.setattr(layered_kernels, "MAX_KEPT_BYTES", 0)
    module = distance_field(any_gpu, activation=activation)
    check(any_gpu, module, FLOAT16, 150, of_values=keeps_records)


@pytest.mark.parametrize("activation", ["Softplus", "ReLU"])
def test_each_gradient_is_the_same_whatever_else_is_wanted(own_gpu, activation):
    module = distance_field(own_gpu, activation=activation)
    x, scalar = scalar_of(own_gpu, module, 400, of_values=0)
    together = by_kernels(module, x, scalar)
    for i in range(3):
        alone = by_kernels(module, x, scalar, tuple(j == i for j in range(3)))
        assert [each is not None for each in alone] == [j == i for j in range(3)]
        assert torch.equal(alone[i], together[i])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(own_gpu, activation):
    module = layered(own_gpu, FLOAT16, with_keys(365, 2, activation, activation, bias=False))
    module.params.data *= 0.5  # or exponentials of exponentials overflow
    check(own_gpu, module, FLOAT16, of_values=0)


@pytest.mark.parametrize(("n_layers", "skips"), [(0, []), (0, [0]), (2, [0, 1, 2])])
def test_skips_anywhere_before_a_curved_output(any_gpu, n_layers, skips):
    network = with_keys(7, n_layers, "Tanh", "Sigmoid", skips)
    check(any_gpu, layered(any_gpu, FLOAT32, network), FLOAT32)


def test_a_siren(own_gpu):
    network = with_keys(365, 3, "Sine", sine_frequency=30)
    check(own_gpu, layered(own_gpu, FLOAT32, network), FLOAT32, of_directions=1e-6)


def test_tangents_that_vanish_with_depth_meet_those_of_a_skip(own_gpu):
    network = with_keys(40, 12, "Softplus", skips=[11], softplus_beta=20)
    module = layered(own_gpu, FLOAT16, network, 3, encoding=SMOOTH_GRID)
    module.params.data[: module._spec.network.n_weights] *= 0.25
    check(own_gpu, module, FLOAT16, of_values=0)


@pytest.mark.parametrize(
    ("value", "member"), [(torch.inf, 0), (torch.nan, 1), (torch.inf, 1), (torch.nan, 2)]
)
def test_inf_and_nan_come_through(own_gpu, value, member):
    module = distance_field(own_gpu)
    x, scalar = scalar_of(own_gpu, module, 20)
    scalar[member][7, 1] = value
    dL_dx, dL_dparams, _ = by_kernels(module, x, scalar)
    assert not dL_dx[7].isfinite().all()
    assert not dL_dparams[: 16 * 40].isfinite().all()


def test_an_empty_batch(any_gpu):
    module, nothing = distance_field(any_gpu), random(any_gpu, 0, 3)
    dL_dx, dL_dparams, dL_dupstream = by_kernels(module, nothing, SecondOrder(nothing, nothing))
    assert dL_dx.shape == dL_dupstream.shape == (0, 3)
    assert torch.equal(dL_dparams, torch.zeros_like(module.params))


def test_through_autograd(own_gpu):
    module = distance_field(own_gpu)
    x = random(own_gpu, 2000, 3).requires_grad_()

    def penalty_gradient(outputs, params):
        (dy_dx,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
        return torch.autograd.grad(1e-6 * dy_dx.square().sum(), params)[0]

    params = module.params.detach().double().requires_grad_()
    want = penalty_gradient(evaluate(module._spec, x, params, torch.float16), params)
    assert relative_error(penalty_gradient(module(x), module.params), want) < 5e-3


def test_value_and_gradient(own_gpu):
    module = distance_field(own_gpu)
    x, scalar = scalar_of(own_gpu, module, 2000)
    of_values, first_output = scalar.value_upstream.half(), torch.eye(3, device=x.device)[0]
    outputs, normals = module.value_and_gradient(x)
    torch.autograd.backward((outputs, normals), (of_values, scalar.directions))
    scalar = SecondOrder(first_output.expand_as(x), scalar.directions, of_values)
    assert_params_close(module._spec, module.params.grad, by_reference(module, x, scalar)[1], 5e-3)


def test_an_eikonal_loss_trains_without_the_reference(any_gpu, monkeypatch):
    module = distance_field(any_gpu)
    monkeypatch.delattr(reference, "run_network")
    monkeypatch.delattr(reference, "encode")
    x, losses = random(any_gpu, 30, 3).requires_grad_(), []
    for _ in range(3):
        distances = module(x)[:, 0].float()
        (normals,) = torch.autograd.grad(distances.sum(), x, create_graph=True)
        loss = (normals.norm(dim=1) - 1).square().mean()
        (gradient,) = torch.autograd.grad(loss, module.params)
        module.params.data -= 0.01 * gradient / gradient.norm()
        losses.append(loss.item())
    assert losses[0] > losses[1] > losses[2]


def test_memory_does_not_grow_with_the_layers(own_gpu):
    module = layered(own_gpu, FLOAT16, with_keys(499, 8, "Softplus", skips=[4]), 3)
    kernels, params = module._evaluator_for(module.params).kernels, module.params.detach()
    x = random(own_gpu, 2**21, 3)
    _, kept = kernels.forward(x, params, torch.float32, True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients = kernels.second_order(x, params, SecondOrder(x, x, x), kept, ALL, 0)
    assert torch.cuda.max_memory_allocated() - before < 1.25 * 2**30
    assert all(each.isfinite().all() for each in gradients)
