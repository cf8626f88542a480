"""The optimizers' kernels against the float64 reference, and the state that they work on."""

import copy
import pickle
import random

import pytest
import torch

from compiling import ARCHITECTURES, assert_compiles
from fusefield import backend
from fusefield.cuda.launch import Slot
from fusefield.cuda.updates import optimizer as kernels
from fusefield.optimizers.guard import Guard
from optimizer_cases import ADAM_WITH_EVERYTHING, LEAVES, assert_matches_reference
from training_cases import (
    ADAM,
    EVERY_WRAPPER,
    N_PARAMS,
    SGD,
    assert_identical,
    composite,
    copy_of_state,
    halving,
    make_rule,
    start_and_gradients,
    train,
    trained,
    wrap,
)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("name", LEAVES)
def test_leaf_matches_reference(any_gpu, name, offset):
    assert_matches_reference(LEAVES[name], any_gpu.device, offset=offset)


def test_threads_stride_over_a_long_vector(any_gpu):
    config = wrap("EMA", ADAM)
    n_params = 50_000 * any_gpu.runtime.limits.n_multiprocessors + 3
    assert_matches_reference(config, any_gpu.device, n_steps=2, n_params=n_params)
    assert_matches_reference(LEAVES["novograd"], any_gpu.device, n_steps=2, n_params=n_params)


def random_config(rng, n_params, depth):
    if depth == 0:
        return rng.choice(list(LEAVES.values()))
    if rng.random() < 0.3:
        first = rng.randint(0, n_params)
        sizes = [first, rng.choice([0, (n_params - first) // 2, n_params - first])]
        return composite(*((size, random_config(rng, size, depth - 1)) for size in sizes))
    nested, period = random_config(rng, n_params, depth - 1), rng.randint(1, 3)
    return rng.choice(
        [
            wrap("EMA", nested, decay=rng.choice([0, 0.5, 0.999])),
            wrap("Average", nested, n_samples=period),
            wrap("Batched", nested, batch_size_multiplier=period),
            wrap("Lookahead", nested, n_steps=period, alpha=rng.random()),
            halving(nested, decay_start=rng.randint(0, 3), decay_interval=period, decay_end=7),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_random_nesting_matches_reference(any_gpu, seed):
    rng = random.Random(seed)
    config = random_config(rng, N_PARAMS, depth=rng.randint(1, 4))
    assert_matches_reference(config, any_gpu.device, offset=rng.choice([0, 0, 2]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
@pytest.mark.parametrize(("beta2", "limit"), [(0.999, 0xFFFF), (0.9999, 0x7FFFFFFF)])
def test_adam_counters_saturate(any_gpu, dtype, beta2, limit):
    params = torch.zeros(4, dtype=dtype, device=any_gpu.device)
    rule = make_rule({**ADAM, "beta2": beta2}, params, ())
    counters = rule.state_dict()["n_updates"]
    assert counters.element_size() * 8 - limit.bit_length() in (0, 1)
    counters.copy_(torch.tensor([0x7FFF, limit - 1, limit, limit]))
    rule.step(params, torch.ones_like(params))
    assert (counters.long() & limit).tolist() == [0x8000, limit, limit, limit]
    undebiased = -0.01 * 0.1 / (1 - rule.spec.beta2) ** 0.5
    assert params[1:].tolist() == pytest.approx([undebiased] * 3, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
@pytest.mark.parametrize("config", [EVERY_WRAPPER, ADAM_WITH_EVERYTHING, LEAVES["shampoo"]])
def test_disabled_steps_change_nothing(any_gpu, config, dtype):
    start, gradients = (tensor.to(any_gpu.device, dtype) for tensor in start_and_gradients(7))
    expected_rule, expected = trained(config, start, gradients)
    params = start.clone()
    rule = make_rule(config, params)
    off, on = torch.tensor([0, 1], dtype=torch.int32, device=any_gpu.device)
    for gradient in gradients:
        rule.step(params, torch.full_like(params, torch.nan), off)
        rule.step(params, gradient.clone(), on)
    assert_identical(params, expected)
    assert_identical(rule.state_dict(), expected_rule.state_dict())


def test_steps_never_wait_for_the_device(any_gpu, monkeypatch):
    params, gradients = (tensor.to(any_gpu.device) for tensor in start_and_gradients(4))
    rule = make_rule(EVERY_WRAPPER, params)
    with monkeypatch.context() as patch:
        for reader in ("item", "tolist", "cpu", "__bool__", "__int__", "__float__"):
            patch.setattr(torch.Tensor, reader, None)
        train(rule, params, gradients)
        rule.learning_rate = 0.5
    assert rule.n_steps == 4


def test_another_kernel_can_apply_adam(any_gpu):
    config = wrap("EMA", halving(wrap("Average", ADAM)))
    start, gradients = (tensor.to(any_gpu.device) for tensor in start_and_gradients(6))
    params, gpu = start.clone(), any_gpu.runtime
    rule = make_rule(config, params)
    assert rule.accepts_deferred_gradient

    for gradient in map(torch.clone, gradients):

        def apply_in_pairs(adam, gradient=gradient):
            pointers = (params.data_ptr(), gradient.data_ptr(), *adam.for_kernels().addresses)
            slots = tuple(Slot(1 + i) for i in range(len(pointers)))
            work = kernels.Work(adam.layout, gpu.limits, width=2, slots=slots)
            gpu.run(gpu.plan(kernels.adam(adam.spec, work)), 0, *pointers)

        rule.step(params, apply_in_pairs)
        rule = copy.deepcopy(rule)  # which must not keep the old pointers
    expected_rule, expected = trained(config, start, gradients)
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-6)
    torch.testing.assert_close(rule.state_dict(), expected_rule.state_dict(), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "config",
    [
        SGD,
        ADAM_WITH_EVERYTHING,
        wrap("EMA", wrap("Batched", ADAM)),
        composite((9, ADAM)),
        wrap("Lookahead", ADAM),
    ],
)
def test_other_rules_need_the_gradient_itself(config):
    params = torch.zeros(N_PARAMS)
    rule = make_rule(config, params)
    assert not rule.accepts_deferred_gradient
    with pytest.raises(TypeError, match="as a tensor"):
        rule.step(params, lambda adam: None)


@pytest.mark.parametrize("config", [EVERY_WRAPPER, LEAVES["shampoo"]])
def test_resumed_training_is_identical(any_gpu, config):
    start, gradients = (tensor.to(any_gpu.device) for tensor in start_and_gradients(11))
    unbroken_rule, unbroken = trained(config, start, gradients)
    rule, halfway = trained(config, start, gradients[:5])
    loaded = make_rule(config, torch.zeros(N_PARAMS))
    loaded.load_state_dict(rule.state_dict())
    for resumed in (loaded.to(any_gpu.device), pickle.loads(pickle.dumps(rule))):
        params = halfway.clone()
        train(resumed, params, gradients[5:])
        assert_identical(params, unbroken)
        assert_identical(resumed.state_dict(), unbroken_rule.state_dict())


def test_state_that_does_not_fit_changes_nothing():
    start, gradients = start_and_gradients(2)
    rule, _ = trained(ADAM, start, gradients)
    before = copy_of_state(rule)
    with pytest.raises(ValueError, match=r"lacks \['first_moments'"):
        rule.load_state_dict(make_rule(SGD, start).state_dict())
    with pytest.raises(ValueError, match=r"first_moments is .*\(300,\), but must be .*\(301,\)"):
        rule.load_state_dict(make_rule(ADAM, start[1:]).state_dict())
    assert_identical(rule.state_dict(), before)


@pytest.mark.parametrize(
    "vector",
    [torch.ones(7), torch.ones(8).half(), torch.ones(16)[::2], torch.ones(8, device="meta")],
    ids=["length", "dtype", "strides", "device"],
)
def test_vector_that_a_kernel_would_misread_is_refused(vector):
    params = torch.zeros(8)
    rule = make_rule(ADAM, params, ())
    for arguments in ((params, vector), (vector, params)):
        with pytest.raises(ValueError, match="contiguous vectors of 8 torch.float32 on cpu"):
            rule.step(*arguments)


class LaunchRecorder:
    """A device that only notes what it is asked to launch."""

    def __init__(self, limits):
        self.limits, self.launches = limits, []

    def plan(self, launches):
        self.launches += launches

    def run(self, plan, *values):
        pass


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_kernels_compile(arch, monkeypatch):
    def launches_of_every_rule(limits):
        recorder = LaunchRecorder(limits)
        monkeypatch.setattr(backend, "kernel_device", lambda device: recorder)
        for config in (EVERY_WRAPPER, ADAM_WITH_EVERYTHING):
            trained(config, *start_and_gradients(1))
        trained(LEAVES["shampoo"], *start_and_gradients(1), matrices=())
        params = torch.zeros(N_PARAMS)
        guard = Guard(params.device)
        guard.check(params[0], params)
        make_rule(halving(ADAM), params).step(params, lambda adam: None, guard.enabled)
        return recorder.launches

    assert_compiles(launches_of_every_rule, arch)
