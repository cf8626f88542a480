"""`Trainer.step` gives inputs their gradient, as the loss's `backward()` would."""

import copy
import math

import pytest
import torch

import fusefield
from comparing import build, emulate_only_if, grid, mlp, random, relative_error
from training_cases import ADAM, L2, OPTIMIZERS, batch, capture, small_field, whole_state

RELATIVE = {"otype": "RelativeL2"}


def check(model, x, targets, pdf, optimizer=ADAM):
    plain = fusefield.Trainer(copy.deepcopy(model), RELATIVE, optimizer)
    loss = fusefield.Loss(RELATIVE)(model(x).float(), targets, pdf)
    (want,) = torch.autograd.grad(1024 * loss, x)  # scaled, for half outputs
    trainer = fusefield.Trainer(model, RELATIVE, optimizer)
    found = trainer.step(x, targets, pdf)
    assert not found.requires_grad and model.params.grad is None
    assert relative_error(1024 * x.grad, want.double()) < 2e-3
    with torch.no_grad():
        torch.testing.assert_close(found, plain.step(x, targets, pdf), rtol=1e-4, atol=0)
    for name, state in whole_state(plain).items():
        if "first_moments" in name:
            assert relative_error(whole_state(trainer)[name], state.double()) < 2e-3


@pytest.mark.parametrize("width", [16, 100])
def test_on_the_kernels(any_gpu, width):
    emulate_only_if(any_gpu, width == 16)
    x, targets = random(any_gpu, 2, 35, 3).requires_grad_(), random(any_gpu, 2, 35, 3, seed=1)
    check(build(any_gpu, 3, grid(), mlp(width, 1)), x, targets, None)


@pytest.mark.parametrize("optimizer", ["Adam", "EMA"])
def test_targets_and_pdf_stay_constants(optimizer):
    torch.manual_seed(0)
    parts = torch.rand(50, 2).double(), torch.rand(50, 3), torch.rand(50, 3) + 0.5
    check(small_field(), *(part.requires_grad_() for part in parts), OPTIMIZERS[optimizer])
    assert parts[1].grad is parts[2].grad is None


def test_latent_codes_learn_what_the_network_cannot():
    torch.manual_seed(0)
    codes, targets = torch.nn.Embedding(20, 2), torch.rand(20, 1)
    codes.weight.data.zero_()
    trainer = fusefield.Trainer(fusefield.Network(2, 1, mlp(16, 1, "Tanh")).cpu(), L2, ADAM)
    optimizer = torch.optim.Adam(codes.parameters(), 0.05)
    for _ in range(150):
        optimizer.zero_grad()
        loss = trainer.step(codes(torch.arange(20)), targets)
        optimizer.step()
    assert loss < 0.01 * targets.var()


def test_gradients_add_up_and_a_skipped_step_adds_nothing():
    trainer = fusefield.Trainer(small_field(), L2, ADAM | {"learning_rate": 0})
    leaf, targets = batch(trainer, 0)
    trainer.step(leaf.requires_grad_().sin(), targets)
    once = leaf.grad.clone()
    trainer.step(leaf.sin(), targets * math.nan)
    trainer.step(leaf.sin(), targets)
    assert once.any() and torch.equal(leaf.grad, 2 * once) and trainer.skipped_steps == 1


def test_in_a_cuda_graph(own_gpu):
    trainer, eager = (fusefield.Trainer(small_field("cuda"), L2, ADAM) for _ in range(2))

    def gradient(trainer, x, targets):
        x = x.detach().requires_grad_()
        trainer.step(x, targets)
        return x.grad

    for each in (trainer, eager):
        gradient(each, *batch(each, 0))
    replay = capture(lambda *parts: gradient(trainer, *parts), *batch(trainer, 0))
    for seed in (1, 2):
        assert torch.equal(replay(*batch(eager, seed)), gradient(eager, *batch(eager, seed)))
