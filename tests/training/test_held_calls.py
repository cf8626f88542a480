"""The backward pass that ends in Adam, against the one that stores its gradient."""

import math

import pytest
import torch
from torch import nn

import fusefield
from comparing import emulate_only_if, grid, mlp
from fusefield.cuda.fused.kernels import FusedKernels
from fusefield.training.general.loss_scale import LossScale
from scenes import state_of
from training_cases import ADAM, OPTIMIZERS, SMALL_GRID, SMALL_MLP, assert_identical, relative_error

LARGE_GRID = grid(n_levels=2, log2_hashmap_size=16, base_resolution=64, per_level_scale=8)


@pytest.fixture
def held_sizes(monkeypatch):
    sizes, real = [], FusedKernels.backward_with_adam
    monkeypatch.setattr(
        FusedKernels,
        "backward_with_adam",
        lambda self, x, *rest: (sizes.append(len(x)), real(self, x, *rest)),
    )
    return sizes


def trainers(gpu, loss, encoding=SMALL_GRID, network=SMALL_MLP, optimizer=ADAM):
    """Clipping needs the whole gradient, so the second holds nothing back."""
    for max_norm in (None, math.inf):
        field = fusefield.NetworkWithInputEncoding(2, 3, encoding, network, dtype=torch.float16)
        model = nn.ModuleList([field, nn.ParameterList([torch.ones(3)])]).to(gpu.device)
        yield fusefield.Trainer(model, loss, optimizer, max_gradient_norm=max_norm, capture=False)


def error(model, x, targets):
    return (model[0](x).float() * model[1][0] - targets).square().mean()


def points(gpu, seed, n=70):
    x = torch.rand(n, 2, generator=torch.Generator().manual_seed(seed)).to(gpu.device)
    return x, (5 * x[:, [0, 1, 0]]).sin()


def check(gpu, pair, n=70):
    held, stored = pair
    start = held.model[0].params.detach().cpu().clone()
    for seed in range(3):
        losses = [each.step(*points(gpu, seed, n)) for each in (held, stored)]
        torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    found, expected = (each.model[0].params.detach().cpu() - start for each in (held, stored))
    assert relative_error(found, expected) < 1e-2
    torch.testing.assert_close(held.model[1][0], stored.model[1][0], rtol=1e-4, atol=0)
    assert (held.n_steps, held.skipped_steps, held.learning_rate) == (3, 0, stored.learning_rate)


@pytest.mark.parametrize("name", ["Adam", "EMA"])
def test_one_call(gpu, held_sizes, name):
    check(gpu, trainers(gpu, error, optimizer=OPTIMIZERS[name]))
    assert held_sizes == [70] * 3


@pytest.mark.parametrize(
    "network", [mlp(64, 2, "ReLU", "Sigmoid"), mlp(128, 3, "Softplus", bias=True), mlp(256, 3)]
)
def test_large_tables_and_other_networks(any_gpu, held_sizes, network):
    emulate_only_if(any_gpu, network["n_neurons"] == 64)
    n = 70 if any_gpu.emulated else 50_003
    check(any_gpu, trainers(any_gpu, error, LARGE_GRID, network), n)
    assert held_sizes == [n] * 3


@pytest.mark.parametrize(
    ("loss", "sizes"),
    [
        (lambda m, x, y: error(m, x, y) + error(m, 1 - x[:9], y[:9]), [79] * 3),
        (lambda m, x, y: error(m, x, y) + m[0].params.square().mean(), []),
        (lambda m, x, y: error(m, x, y) + error(m, x * m[1][0][:2], y), []),
    ],
    ids=["joined", "beside a term on the parameters", "beside a call with an input gradient"],
)
def test_several_gradients_of_one_table(any_gpu, held_sizes, loss, sizes):
    encoding = SMALL_GRID | {"log2_hashmap_size": 11, "base_resolution": 48}
    check(any_gpu, trainers(any_gpu, loss, encoding))
    assert held_sizes == sizes


@pytest.mark.parametrize("fault", ["loss", "other gradient", "own gradient"])
def test_any_fault_skips_the_whole_step(any_gpu, held_sizes, fault):
    def loss(model, x, targets, bad=None):
        outputs, gains = model[0](x).float(), model[1][0]
        value = (outputs * gains - targets).square().mean() + (math.nan if bad == "loss" else 0)
        rooted = {"other gradient": gains, "own gradient": outputs}.get(bad)
        return value if rooted is None else value + (rooted - rooted.detach()).sqrt().sum()

    trainer, unharmed = (next(trainers(any_gpu, loss, optimizer=OPTIMIZERS["EMA"])) for _ in "ab")
    for seed in range(3):
        if seed == 2:  # where the rate decays
            trainer.step(*points(any_gpu, 9), fault)
        for each in (trainer, unharmed):
            each.step(*points(any_gpu, seed))
    assert_identical(state_of(trainer.model), state_of(unharmed.model))
    assert (trainer.n_steps, trainer.skipped_steps, len(held_sizes)) == (3, 1, 7)


def test_the_loss_scale_follows_its_reference(any_gpu, monkeypatch):
    def history(device):
        scale, states = LossScale(torch.tensor([4, 1 / 4, 2.0**20, 97]), device), []
        for status, loss in steps:
            scale.adapt(torch.tensor(loss, device=device), torch.tensor(status, device=device))
            states.append(scale.state.tolist())
        return states

    taken, overflow = ([1, 0, 0], 1.0), ([0, 2, 2], 1.0)
    steps = [*[taken] * 4, ([0, 1, 1], 1.0), ([0, 2, 2], math.inf), *[overflow] * 5, taken]
    found = history(any_gpu.device)
    monkeypatch.setenv("FUSEFIELD_BACKEND", "reference")
    assert found == history(torch.device("cpu"))
    assert [state[0] for state in found] == [4, 4, 8, 8, 8, 8, 4, 2, 1, 1, 1, 1]
