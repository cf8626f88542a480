"""Networks that run layer by layer, against the float64 reference."""

import pytest
import torch

import fusefield
from comparing import (
    NETWORK_TOLERANCE,
    assert_close,
    by_kernels,
    by_reference,
    grid,
    mlp,
    random,
    relative_error,
)
from fusefield.cuda.layered import kernels as layered_kernels
from fusefield.reference.model import evaluate
from fusefield.specs.activations import ACTIVATIONS
from layered import (
    FLOAT16,
    FLOAT32,
    IDENTITY,
    SMOOTH_GRID,
    assert_params_close,
    batch,
    layered,
    parts_of,
    restore_tf32_switch,  # noqa: F401
    tolerance_of,
    with_keys,
)
from precisions import PRECISIONS, every_precision
from releases import set_tf32


def check(gpu, module, precision, n_samples=2777):
    x, upstream = batch(gpu, module, 150 if gpu.emulated else n_samples)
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
def test_biases_and_skips(real_gpu, precision):
    check(real_gpu, layered(real_gpu, precision, with_keys(499, 2, skips=[1, 2])), precision)


@pytest.mark.parametrize("width", [40, 118, 365])
@pytest.mark.parametrize("precision", [FLOAT16, FLOAT32], ids=["float16", "float32"])
def test_biases_in_every_tile_width(real_gpu, precision, width):
    module = layered(real_gpu, precision, with_keys(width, 2, "Tanh", skips=[1]))
    check(real_gpu, module, precision, 70_001)


def test_a_grid_that_three_skips_read(any_gpu):
    network = with_keys(40, 3, skips=[0, 2, 3])
    check(any_gpu, layered(any_gpu, FLOAT16, network, 3, encoding=SMOOTH_GRID), FLOAT16)


@pytest.mark.parametrize(("n_layers", "skips"), [(0, [0]), (2, [0, 1, 2])])
def test_skips_anywhere(own_gpu, n_layers, skips):
    network = with_keys(7, n_layers, "Tanh", "Sigmoid", skips)
    check(own_gpu, layered(own_gpu, FLOAT32, network), FLOAT32)


def test_biases_are_not_rounded(own_gpu):
    module = layered(own_gpu, FLOAT16, with_keys(499, 2, skips=[2]))
    network = module._spec.network
    module.params.data[: network.n_weights] = 0
    evaluator = module._evaluator_for(module.params)
    outputs = evaluator(random(own_gpu, 5, 5), module.params.detach(), torch.float32)
    assert torch.equal(outputs, module.params[-16:-13].expand(5, 3))


@pytest.mark.parametrize(
    "keys",
    [
        {"activation": "Sine", "sine_frequency": 30},
        {"activation": "Softplus", "softplus_beta": 100},
    ],
    ids=["sine", "softplus"],
)
def test_gains(own_gpu, keys):
    check(own_gpu, layered(own_gpu, FLOAT16, with_keys(365, 2, **keys)), FLOAT16)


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
    monkeypatch.setattr(layered_kernels, "_MAX_CHUNK", 1024)
    if not keeps_records:
        monkeypatch.setattr(layered_kernels, "MAX_KEPT_BYTES", 0)
    network = with_keys(499, 2, skips=[1])
    check(own_gpu, layered(own_gpu, FLOAT16, network, 3, encoding=grid()), FLOAT16)


@pytest.mark.parametrize(("room", "n_kept"), [(1, 0), (2, 2), (3, 3)])
def test_results_do_not_depend_on_how_many_records_are_kept(any_gpu, monkeypatch, room, n_kept):
    monkeypatch.setattr(layered_kernels, "_MAX_CHUNK", 128)
    module = layered(any_gpu, FLOAT16, with_keys(24, 2, skips=[1]))
    kernels, params = module._evaluator_for(module.params).kernels, module.params.detach()
    x, upstream = batch(any_gpu, module, 300)
    want = by_kernels(module, x, upstream)

    monkeypatch.setattr(layered_kernels, "MAX_KEPT_BYTES", room * kernels._record_bytes(128))
    assert all(map(torch.equal, by_kernels(module, x, upstream), want))
    outputs, dL_dx, kept = kernels.value_and_gradient(x, params, upstream)
    assert len(kept) == 1 + n_kept
    _, dL_dparams = kernels.backward(x, params, upstream, kept, (False, True), 0)
    assert all(map(torch.equal, (outputs, dL_dx, dL_dparams), want))


def test_float32_follows_the_tf32_switch_from_call_to_call(own_gpu):
    PRECISIONS["tf32"].skip_unless_on(own_gpu)
    module = layered(own_gpu, FLOAT32, mlp(499, 2))
    x, upstream = batch(own_gpu, module, 1000)
    outputs, _, dL_dparams = by_reference(module, x, upstream)
    exact = module(x)
    set_tf32(True)
    errors = [relative_error(each.detach(), outputs) for each in (exact, module(x))]
    assert errors[0] < 1e-5 < errors[1] < 2e-3
    exact.backward(upstream)  # keeps the precision of its forward pass
    assert relative_error(module.params.grad, dL_dparams) < 1e-5


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e3, 1e20])
def test_accuracy_does_not_depend_on_the_scale_of_the_loss(own_gpu, scale):
    module = layered(own_gpu, FLOAT16, mlp(499, 2))
    x, upstream = batch(own_gpu, module, 2777)
    outputs = module._evaluator_for(module.params)(x, module.params, torch.float32)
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
    assert not any(part.isfinite().all() for part in parts_of(module._spec, dL_dparams).values())
    assert (~dL_dx.isfinite()).any(1).nonzero().tolist() == [[500]]
    x[7, 0] = value
    assert (~module(x).isfinite()).any(1).nonzero().tolist() == [[7]]


def test_gradients_repeat_exactly(own_gpu):
    module = layered(own_gpu, FLOAT16, with_keys(499, 2, skips=[1]))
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


def test_a_step_in_chunks_follows_the_whole_gradient(any_gpu, monkeypatch):
    monkeypatch.setattr(layered_kernels, "_MAX_CHUNK", 128)
    network = with_keys(7, 2, "Tanh", "Sigmoid", skips=[1])
    module = layered(any_gpu, FLOAT32, network, encoding=IDENTITY if any_gpu.emulated else grid())
    x, targets = random(any_gpu, 300, 5), random(any_gpu, 300, 3, seed=1)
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
