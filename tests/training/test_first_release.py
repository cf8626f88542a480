"""What the first release stored still opens, with its values, and carries on."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fusefield
from fusefield.cli import main

FILES = Path(__file__).parents[1] / "checkpoints" / "first_release"
STORED = torch.load(FILES / "states.pt", weights_only=True)
X, TARGETS = STORED["x"], STORED["targets"]


def new_field():
    return fusefield.NetworkWithInputEncoding(2, 3, STORED["encoding"], STORED["network"]).cpu()


def assert_trains_on(model, optimizer):
    assert_close(model(X), STORED["outputs"])
    optimizer.zero_grad()
    (model(X) - TARGETS).square().mean().backward()
    optimizer.step()
    assert_close(model(X), STORED["outputs_a_step_on"])


def test_state_dicts():
    model = new_field()
    optimizer = fusefield.Optimizer(model, STORED["optimizer_config"])
    model.load_state_dict(STORED["module"])
    optimizer.load_state_dict(STORED["optimizer"])
    assert_trains_on(model, optimizer)


def test_pickled_modules_and_optimizer():
    pickles = torch.load(FILES / "pickles.pt", weights_only=False)
    assert_close(pickles["tinycudann"](X), STORED["outputs"])
    assert_trains_on(pickles["module"], pickles["optimizer"])


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_quantised_state(dtype):
    quantized = fusefield.QuantizedModel(new_field(), dtype)
    quantized.load_state_dict(STORED["quantized"][str(dtype)])
    assert_close(quantized(X), STORED["quantized_outputs"][str(dtype)])


def test_a_snapshot():
    trainer = fusefield.Trainer(new_field(), {"otype": "L2"}, STORED["optimizer_config"])
    fusefield.load_snapshot(trainer, FILES / "snapshot.msgpack")
    trainer.step(X, TARGETS)
    assert_close(trainer.predict(X), STORED["snapshot_a_step_on"])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="PyTorch 2.13 wrote the file")
def test_an_exported_program():
    with (FILES / "program.pt2").open("rb") as file:
        program = torch.export.load(file).module()
    assert_close(list(program(X)), STORED["program_outputs"])


def test_a_run_folder_renders_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FILES, tmp_path / "copy"))
    assert main(["render", "run", "--device", "cpu"]) == 0
    assert main(["run", "experiment.json", "--out", "run", "--resume", "--device", "cpu"]) == 0
    resumed = fusefield.Trainer.load("run/checkpoint.safetensors", "cpu")
    assert_close(resumed.model.params, STORED["run_params"])


def test_a_pickled_trainer_and_quantised_model():
    stored = torch.load(FILES / "trainer.pt", weights_only=False)
    trainer, x = stored["trainer"], stored["x"]
    assert (trainer.n_steps, trainer.skipped_steps, trainer.model.active_levels) == (20, 1, 1)
    with torch.no_grad():
        assert_close(trainer.model(x), stored["outputs"])
        assert_close(stored["quantized"](x), stored["quantized_outputs"])
    assert stored["quantized"].error is None
    trainer.model.active_levels = 2
    losses = [trainer.step(x, stored["targets"]) for _ in range(50)]
    assert losses[-1] < 0.7 * losses[0]
