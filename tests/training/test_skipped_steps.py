"""A step with a non-finite loss or gradient changes nothing but `skipped_steps`."""

import contextlib
import math
import pickle

import pytest
import torch

import fusefield
from fusefield.optimizers.guard import Guard
from training_cases import (
    ADAM,
    EVERY_WRAPPER,
    L2,
    N_PARAMS,
    OPTIMIZERS,
    assert_identical,
    batch,
    copy_of_state,
    make_rule,
    no_waiting,
    small_field,
    start_and_gradients,
    take_steps,
    trained,
    whole_state,
)

SPOILERS = [(1, math.nan), (0, math.nan), (1, -math.inf), (1, 1e25)]  # the last overflows the loss


def spoiled_batch(trainer, seed):
    tensors = batch(trainer, seed)
    which, value = SPOILERS[seed % len(SPOILERS)]
    tensors[which][seed, 1] = value
    return tensors


def assert_skips(make_model, optimizer, n_steps=7):
    """A bad step comes before each good one, so at each phase of the schedules."""
    trainer, clean = (fusefield.Trainer(make_model(), L2, optimizer) for _ in range(2))
    for seed in range(n_steps):
        before = whole_state(trainer)
        assert not trainer.step(*spoiled_batch(trainer, seed)).isfinite()
        assert_identical(whole_state(trainer), before)
        assert_identical(take_steps(trainer, [seed]), take_steps(clean, [seed]))
    assert_identical(whole_state(trainer), whole_state(clean))
    assert (trainer.n_steps, trainer.skipped_steps, clean.skipped_steps) == (n_steps, n_steps, 0)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("backend", ["", "reference"])
def test_every_optimizer_skips(backend, name, monkeypatch):
    monkeypatch.setenv("FUSEFIELD_BACKEND", backend)
    assert_skips(small_field, OPTIMIZERS[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_converted_params_keep_every_digit(dtype):
    def make_model():
        model = small_field().to(dtype)
        model.params.data /= 3
        return model

    assert_skips(make_model, ADAM)


def test_adam_inside_the_kernels_skips(any_gpu):
    assert_skips(lambda: small_field(any_gpu.device, dtype=torch.float16), OPTIMIZERS["EMA"], 4)


def test_an_optimizer_after_the_kernels_skips(any_gpu):
    assert_skips(lambda: small_field(any_gpu.device, dtype=torch.float16), OPTIMIZERS["SGD"], 4)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fused", "layered"])
def test_every_optimizer_skips_on_a_gpu(own_gpu, dtype, name):
    assert_skips(lambda: small_field(own_gpu.device, dtype=dtype), OPTIMIZERS[name])


@pytest.mark.parametrize("optimizer", [ADAM, OPTIMIZERS["EMA"], EVERY_WRAPPER])
@pytest.mark.parametrize("params_dtype", [torch.float32, torch.float16])
def test_the_host_does_not_wait(own_gpu, params_dtype, optimizer):
    trainer = fusefield.Trainer(small_field(own_gpu.device).to(params_dtype), L2, optimizer)
    batches = [batch(trainer, 0), spoiled_batch(trainer, 0), batch(trainer, 1)]
    with no_waiting():
        for each in batches:
            trainer.step(*each)
    assert (trainer.n_steps, trainer.skipped_steps) == (2, 1)


def test_shampoo_skips_on_the_device_and_waits_only_for_roots(any_gpu):
    start, gradients = (each.to(any_gpu.device) for each in start_and_gradients(12))
    config, matrices = OPTIMIZERS["Shampoo"], ((6, 5),)  # whose roots are due at steps 1 and 10
    clean, expected = trained(config, start, gradients, matrices)
    params = start.clone()
    rule, (off, on) = make_rule(config, params, matrices), torch.arange(2).int().to(start.device)
    for t, gradient in enumerate(gradients, 1):
        is_quiet = t in (2, 3, 4, 5, 12) and not any_gpu.emulated
        with no_waiting() if is_quiet else contextlib.nullcontext():
            rule.step(params, gradient * math.nan, off)
            rule.step(params, gradient.clone(), on)
    assert_identical(params, expected)
    assert_identical(rule.state_dict(), clean.state_dict())


def assert_finds_every_bad_value(device):
    guard, loss = Guard(device), torch.ones((), device=device)
    gradient = torch.full((5003,), 3e38, device=device)  # whose sum is not finite
    cases = [(0, math.nan), (2502, math.inf), (4999, -math.inf), (5002, math.nan)]
    for n_skipped, (index, value) in enumerate(cases):
        guard.check(loss, gradient)
        assert guard.status.tolist() == [1, n_skipped, 0]
        spoiled = gradient.clone()
        spoiled[index] = value
        guard.check(loss, spoiled)
        assert guard.status.tolist() == [0, n_skipped + 1, 1]
    guard.check(loss * math.inf, gradient[:0])
    assert (guard.enabled, guard.n_skipped) == (0, 5)


def test_a_finite_loss_does_not_hide_a_bad_gradient():
    assert_finds_every_bad_value(torch.device("cpu"))


def test_the_kernel_finds_every_bad_value(any_gpu):
    assert_finds_every_bad_value(any_gpu.device)


@pytest.mark.parametrize("fails", [False, True], ids=["skipped", "out of memory"])
def test_a_decay_is_taken_back_if_its_step_does_not_happen(fails):
    params, enabled = torch.zeros(N_PARAMS), torch.ones((), dtype=torch.int32)
    rule = make_rule(OPTIMIZERS["ExponentialDecay"], params)
    before, rates = copy_of_state(rule), []

    def apply(adam):
        rates.append(adam.learning_rate)
        if fails:
            raise MemoryError
        enabled.zero_()

    with pytest.raises(MemoryError) if fails else contextlib.nullcontext():
        rule.step(params, apply, enabled)
    assert rates == [pytest.approx(0.009)]
    assert_identical(rule.state_dict(), before)


def test_the_count_survives_pickling_and_conversion():
    trainer = fusefield.Trainer(small_field(), L2, ADAM)
    trainer.step(*spoiled_batch(trainer, 0))
    trainer = pickle.loads(pickle.dumps(trainer))
    take_steps(trainer, [0])
    trainer.model.half()
    trainer.step(*spoiled_batch(trainer, 0))
    assert (trainer.n_steps, trainer.skipped_steps) == (1, 2)
