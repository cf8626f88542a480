"""`Trainer.restore`, and the checkpoints of any model."""

from pathlib import Path

import pytest
import torch
from torch import nn

import fusefield
from scenes import new_scene, rays, squared_error, state_of, steps_of, trainer_of
from training_cases import (
    ADAM,
    L2,
    OPTIMIZERS,
    SGD,
    SMALL_GRID,
    SMALL_MLP,
    assert_identical,
    batch,
    small_field,
    take_steps,
    whole_state,
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "scene.safetensors"


class Counter(nn.Module):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def drawing_loss(scene):
    x = torch.rand(50, 2)
    scene.counter.count += 1
    outputs = scene(x, torch.randint(5, (50,))).half().float()
    return (outputs * scene.narrow.float() - x[:, :1] / scene.counter.count).square().mean()


def rich_trainer(seed, optimizer):
    scene = new_scene(seed=seed, stochastic_interpolation=True)
    scene.colour.insert(1, nn.BatchNorm1d(8))
    scene.counter, scene.narrow = Counter(), nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    scene.register_buffer("occupied", torch.rand(4, 4) > 0.5)
    scene.register_buffer("phases", torch.rand(2, dtype=torch.complex64))
    parts = {"codes": ADAM | {"learning_rate": 0.1}}
    return fusefield.Trainer(scene, drawing_loss, optimizer, parts=parts)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_resumes_bit_for_bit(path, name):
    unbroken = rich_trainer(0, OPTIMIZERS[name])
    for _ in range(5):
        unbroken.step()
    unbroken.model.geometry.active_levels = 1
    unbroken.learning_rate /= 2
    unbroken.save(path, {"epoch": 3})
    expected = [unbroken.step() for _ in range(5)]
    final = state_of(unbroken.model)

    for trainer in (rich_trainer(1, OPTIMIZERS[name]), unbroken):
        trainer.restore(path)
        assert (trainer.n_steps, trainer.metadata) == (5, {"epoch": 3})
        assert [trainer.step() for _ in range(5)] == expected
        torch.testing.assert_close(state_of(trainer.model), final, rtol=0, atol=0)


def test_a_stored_file_of_format_2_carries_on():
    trainer = trainer_of(seed=1, optimizer=OPTIMIZERS["EMA"], parts={"codes": {}})
    trainer.restore(Path(__file__).parents[1] / "checkpoints" / "format_2.safetensors")
    losses = steps_of(trainer, range(7, 12)).tolist()
    assert losses == pytest.approx(trainer.metadata["losses"], rel=1e-5)


def other_geometry(**keys):
    def change(scene):
        scene.geometry = fusefield.NetworkWithInputEncoding(2, 4, SMALL_GRID, SMALL_MLP | keys)

    return change


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda s: s.register_buffer("mask", torch.ones(1)), {}, "only this Trainer has mask"),
        (lambda s: s.register_parameter("exposure", None), {}, "only the file has exposure"),
        (lambda s: s.add_module("codes", nn.Embedding(6, 2)), {}, r"codes.weight is .* \(5, 2\)"),
        (lambda s: s.colour.double(), {}, "colour.0.weight is torch.float32 .* torch.float64"),
        (other_geometry(activation="Tanh"), {}, "in geometry, activation is 'ReLU' .* 'Tanh'"),
        (lambda s: None, dict(optimizer_config=SGD), "another kind of optimizer"),
        (lambda s: None, dict(parts={"codes": {}}), "only this Trainer has codes"),
    ],
)
def test_the_first_mismatch_is_named_and_nothing_changes(path, change, options, message):
    saved = trainer_of()
    steps_of(saved, range(2))
    saved.save(path)
    scene = new_scene(seed=1)
    change(scene)
    trainer = fusefield.Trainer(scene, squared_error, **dict(optimizer_config=ADAM) | options)
    before, generator = state_of(scene), torch.get_rng_state()
    with pytest.raises(fusefield.CheckpointError, match=message):
        trainer.restore(path)
    assert_identical(state_of(scene), before)
    assert trainer.n_steps == 0 and torch.equal(torch.get_rng_state(), generator)


def test_damage_anywhere_changes_nothing(path):
    saved, trainer = trainer_of(), trainer_of(seed=1)
    steps_of(saved, range(2))
    saved.save(path)
    whole, before = path.read_bytes(), state_of(trainer.model)
    for place in range(0, len(whole), 397):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x41]) + whole[place + 1 :])
        with pytest.raises(fusefield.CheckpointError):
            trainer.restore(path)
    assert_identical(state_of(trainer.model), before)


def test_state_that_would_need_code_is_refused(path):
    trainer = rich_trainer(0, ADAM)
    trainer.model.counter.count = object()
    with pytest.raises(TypeError, match="counter._extra_state is a dict"):
        trainer.save(path)


def test_load_says_how_to_open_such_a_file(path):
    trainer_of().save(path)
    with pytest.raises(fusefield.CheckpointError, match="call restore"):
        fusefield.Trainer.load(path)


@pytest.mark.parametrize("name", ["Adam", "EMA", "Composite"])
def test_a_file_of_a_configured_loss_is_restored_into_either_kind(path, name):
    saved = fusefield.Trainer(small_field(), L2, OPTIMIZERS[name])
    take_steps(saved, range(4))
    saved.save(path)
    expected = take_steps(saved, range(4, 9))

    same = fusefield.Trainer(small_field(seed=2), L2, OPTIMIZERS[name])
    same.restore(path)
    assert torch.equal(take_steps(same, range(4, 9)), expected)
    assert_identical(whole_state(same), whole_state(saved))

    def loss(field, x, targets):
        return (field(x) - targets).square().mean()

    general = fusefield.Trainer(small_field(seed=2), loss, OPTIMIZERS[name])
    general.restore(path)
    torch.testing.assert_close(take_steps(general, range(4, 9)), expected)
    assert (general.n_steps, general.learning_rate) == (9, saved.learning_rate)


def test_a_file_of_another_module_is_refused(path):
    fusefield.Trainer(small_field(), L2, ADAM).save(path)
    other = fusefield.Trainer(small_field(interpolation="Smoothstep"), L2, ADAM)
    other.step(*batch(other, 0))
    before = whole_state(other)
    with pytest.raises(fusefield.CheckpointError, match="interpolation is 'Linear'"):
        other.restore(path)
    assert_identical(whole_state(other), before)
    scene = trainer_of()
    with pytest.raises(fusefield.CheckpointError, match="this Trainer has a Scene"):
        scene.restore(path)
    assert scene.step(*rays(0)) == trainer_of().step(*rays(0))
