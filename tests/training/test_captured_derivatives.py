"""Losses on Laplacians, total variation and attention are captured, and follow a fading level."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fusefield
from comparing import build, grid, mlp, random
from fusefield.base import capture
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.training.general.replay import recording
from training_cases import ADAM

pytestmark = [
    pytest.mark.skipif(not HAS_OPERATORS, reason="tracing needs PyTorch 2.11"),
    pytest.mark.filterwarnings("error:.*not captured"),
]


@pytest.fixture
def captures(any_gpu, monkeypatch):
    """Grows with each. In the emulator, a replay runs the plans of a capture."""
    made, record = [], recording.Recording

    def pretend(run, *_):
        def replay():
            with monkeypatch.context() as patch:
                patch.setattr(capture, "is_capturing", lambda _: True)
                return recording._renewably(run)

        return SimpleNamespace(replay=replay)

    def counting(*arguments):
        made.append((pretend if any_gpu.emulated else record)(*arguments))
        return made[-1]

    monkeypatch.setattr(recording, "is_possible", lambda _: True)
    monkeypatch.setattr(recording, "Recording", counting)
    return made


def on_a_laplacian(model, x):
    value, _, laplacian = model.value_and_laplacian(x, dims=(0, 1))
    return (1e-3 * laplacian + value - 1).square().mean()


def with_the_variation(model, x):
    return (model(x) - x).square().mean() + model.total_variation()


@pytest.mark.parametrize("forces", [None, True])
@pytest.mark.parametrize("loss", [on_a_laplacian, with_the_variation])
def test_levels_that_come_in_whole_and_then_fade(any_gpu, captures, loss, forces):
    runs, smooth = [], grid(n_levels=3, base_resolution=2, interpolation="Smoothstep")
    for each in (False, forces):
        model = build(any_gpu, 3, smooth, mlp(16, 1, "Tanh"))
        model._live_levels.place(any_gpu.device)
        trainer, losses = fusefield.Trainer(model, loss, ADAM, capture=each), []
        for i, x in enumerate(random(any_gpu, 16, 64, 3)):
            model.active_levels = 1 + i // 4 if i < 8 else i / 4 - 1
            losses.append(trainer.step(x))
        runs.append(losses)
    torch.testing.assert_close(*runs, rtol=1e-5, atol=0)
    assert trainer.is_captured and len(captures) <= 4


def test_attention_and_its_encoding(any_gpu, captures):
    def loss(model, x):
        keys = model["latents"].weight.half()
        features = fusefield.attention(model["field"](x).half(), keys, keys)
        return (features.float() - 1).square().mean()

    runs, small = [], {"otype": "Attention", "n_latents": 9, "n_heads": 1, "head_size": 16}
    for each in (False, None):
        torch.manual_seed(0)
        field = fusefield.Encoding(3, small, dtype=torch.float16)
        model = nn.ModuleDict({"field": field, "latents": nn.Embedding(5, 16)}).to(any_gpu.device)
        trainer = fusefield.Trainer(model, loss, ADAM, capture=each)
        runs.append([trainer.step(x) for x in random(any_gpu, 8, 64, 3)])
    torch.testing.assert_close(*runs, rtol=1e-5, atol=0)
    assert trainer.is_captured and runs[1][-1] < runs[1][0]
