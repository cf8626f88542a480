"""Whole steps in CUDA graphs: a replay does what an eager step does, schedules included."""

import math

import pytest
import torch

import fusefield
from training_cases import (
    ADAM,
    EVERY_WRAPPER,
    L2,
    OPTIMIZERS,
    assert_identical,
    batch,
    capture,
    small_field,
    take_steps,
    whole_state,
)

CAPTURABLE = [name for name in OPTIMIZERS if name != "Shampoo"]

pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


def assert_replays_equal_steps(make_model, optimizer):
    trainer, eager = (fusefield.Trainer(make_model(), L2, optimizer) for _ in range(2))
    assert_identical(take_steps(trainer, [0]), take_steps(eager, [0]))
    step = capture(trainer.step, *batch(trainer, 0))
    predict = capture(trainer.predict, batch(trainer, 0)[0])
    for seed in range(1, 12):
        x, targets = batch(trainer, seed)
        if seed == 4:
            trainer.learning_rate = eager.learning_rate = 0.02
        if seed == 6:
            targets[3] = math.inf
        got, want = step(x, targets), eager.step(x, targets)
        assert got == want or not (got.isfinite() or want.isfinite())
        assert_identical(predict(x), eager.predict(x))
    assert_identical(whole_state(trainer), whole_state(eager))
    assert (trainer.n_steps, trainer.skipped_steps) == (11, 1)
    return trainer


@pytest.mark.parametrize("name", CAPTURABLE)
def test_every_optimizer_in_a_trainer(own_gpu, name):
    trainer = assert_replays_equal_steps(lambda: small_field(own_gpu.device), OPTIMIZERS[name])
    if name == "EMA":
        assert trainer.learning_rate == 0.02 / 4


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: small_field("cuda").half(),
        lambda: small_field("cuda", dtype=torch.float32),
        lambda: small_field("cuda", log2_hashmap_size=19, n_levels=16),
        lambda: fusefield.Encoding(2, {"otype": "HashGrid", "n_levels": 2}),
    ],
    ids=["half", "layered", "large", "encoding"],
)
def test_other_models_in_a_trainer(own_gpu, make_model):
    assert_replays_equal_steps(make_model, OPTIMIZERS["EMA"])


def test_a_prediction_that_is_captured_before_any_step(own_gpu):
    trainer = fusefield.Trainer(small_field(own_gpu.device), L2, OPTIMIZERS["EMA"])
    x, _ = batch(trainer, 0)
    trainer.predict(x)
    predict = capture(trainer.predict, x.clone())
    trainer.model.params.data *= 100
    assert_identical(predict(x), trainer.predict(x))
    take_steps(trainer, range(3))
    assert_identical(predict(x), trainer.predict(x))


def loop_of_our_own(device, config):
    model, loss_fn = small_field(device), fusefield.Loss(L2)
    optimizer = fusefield.Optimizer(model, config)

    def step(x, targets):
        optimizer.zero_grad()
        loss_fn(model(x), targets).backward()
        optimizer.step()

    return model, optimizer, step


@pytest.mark.parametrize("name", CAPTURABLE)
def test_every_optimizer_in_a_loop(own_gpu, name):
    results = []
    for is_captured in (True, False):
        model, optimizer, step = loop_of_our_own(own_gpu.device, OPTIMIZERS[name])
        group = optimizer.param_groups[0]
        group["lr"] = torch.tensor(group["lr"], device=own_gpu.device)
        generator = torch.Generator().manual_seed(0)
        batches = torch.rand(10, 50, 3, generator=generator).to(own_gpu.device)
        step(batches[0, :, :2], batches[0])
        if is_captured:
            step = capture(step, batches[0, :, :2].clone(), batches[0].clone())
        for targets in batches[1:]:
            group["lr"].mul_(0.9)
            step(targets[:, :2], targets)
        results.append((model.params.detach(), dict(optimizer.state[model.params], lr=0)))
    assert_identical(*results)
    assert not torch.equal(results[0][0], small_field(own_gpu.device).params)


@pytest.mark.parametrize(
    ("optimizer", "backend", "message"),
    [(OPTIMIZERS["Shampoo"], "", "Shampoo cannot be captured"), (ADAM, "reference", "reference")],
)
def test_steps_that_need_the_host_say_so(own_gpu, optimizer, backend, message, monkeypatch):
    monkeypatch.setenv("FUSEFIELD_BACKEND", backend)
    trainer = fusefield.Trainer(small_field(own_gpu.device), L2, optimizer)
    take_steps(trainer, [0])
    with pytest.raises(RuntimeError, match=message):
        capture(trainer.step, *batch(trainer, 0))
    take_steps(trainer, [1])
    assert trainer.n_steps == 2


def test_state_is_not_created_in_a_graph(own_gpu):
    model, optimizer, _ = loop_of_our_own(own_gpu.device, EVERY_WRAPPER)
    model.params.grad = torch.ones_like(model.params)
    with pytest.raises(RuntimeError, match="creates an optimizer's state.*take one beforehand"):
        capture(optimizer.step)
    trainer = fusefield.Trainer(model, L2, ADAM)
    model.half()
    with pytest.raises(RuntimeError, match="after converting a model.*take one beforehand"):
        capture(trainer.step, *batch(trainer, 0))
