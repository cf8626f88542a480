"""A Trainer that cannot step says why."""

import math
import pickle

import pytest
import torch

import fusefield
from comparing import mlp
from training_cases import ADAM, L2, SGD


def setting(device, loss=L2, optimizer=ADAM, dtype=torch.float16):
    torch.manual_seed(0)
    model = fusefield.Network(2, 1, mlp(16, 2), dtype=dtype).to(device)
    batch = {
        name: torch.rand(8, n, device=device) + 0.1
        for name, n in (("inputs", 2), ("targets", 1), ("pdf", 1))
    }
    return fusefield.Trainer(model, loss, optimizer), batch


def take(trainer, batch, n_steps):
    for _ in range(n_steps):
        trainer.step(**batch)
        assert trainer.n_steps >= 0  # keeps the host from running ahead of a GPU


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    return request.param


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("targets", math.nan, "the targets hold NaN or Inf, in 1 of 8 values"),
        ("targets", 1e25, "the targets reach 1e\\+25"),
        ("inputs", math.inf, "the inputs hold NaN or Inf, in 2 of 16 values"),
        ("inputs", 1e5, "the inputs reach 1e\\+05, too much for this model in torch.float16"),
        ("pdf", 0, "pdf is zero or NaN in 1 values"),
    ],
)
def test_the_batch_is_at_fault(device, name, value, message):
    trainer, batch = setting(device)
    batch[name][0] = value
    take(trainer, batch, 99)
    with pytest.raises(fusefield.StalledError, match=f"last 100 steps.*{message}"):
        trainer.step(**batch)
    batch[name][0] = 0.5
    take(trainer, batch, 2)
    assert (trainer.n_steps, trainer.skipped_steps) == (2, 100)


@pytest.mark.parametrize(
    ("loss", "factor", "message"),
    [
        (L2, 1e4, "network's range.*lower learning rate.*float32"),
        (L2, math.nan, "params hold NaN"),
        ({"otype": "CrossEntropy"}, 0, "needs outputs above zero"),
    ],
)
def test_the_model_is_at_fault(device, loss, factor, message):
    trainer, batch = setting(device, loss, SGD)
    trainer.model.params.data *= factor
    with pytest.raises(RuntimeError, match=message):
        take(trainer, batch, 100)


def check_that_a_step_restarts_the_count(trainer, batch):
    bad = batch | {"targets": batch["targets"] / 0}
    for _ in range(2):
        take(trainer, bad, 99)
        take(trainer, batch, 1)
    with pytest.raises(fusefield.StalledError, match="targets"):
        take(trainer, bad, 100)
    assert (trainer.n_steps, trainer.skipped_steps) == (2, 298)
    assert pickle.loads(pickle.dumps(trainer)).skipped_steps == 298


@pytest.mark.parametrize("optimizer", [ADAM, SGD], ids=["fused", "separate"])
def test_only_steps_in_a_row_count_in_the_kernels(any_gpu, optimizer):
    check_that_a_step_restarts_the_count(*setting(any_gpu.device, optimizer=optimizer))


@pytest.mark.parametrize("optimizer", [ADAM, SGD], ids=["fused", "separate"])
def test_only_steps_in_a_row_count_on_the_cpu(optimizer):
    check_that_a_step_restarts_the_count(*setting("cpu", optimizer=optimizer, dtype=None))


def test_a_host_that_runs_ahead_finds_out_and_healthy_steps_never_wait(own_gpu):
    trainer, batch = setting(own_gpu.device)
    bad = batch | {"targets": batch["targets"] / 0}
    trainer.step(**batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in range(300):
            trainer.step(**(bad if step % 3 else batch))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with pytest.raises(fusefield.StalledError):
        for _ in range(2000):
            trainer.step(**bad)
