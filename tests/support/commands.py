"""Running the `fusefield` command in this process, on small files."""

import csv
import json
import runpy
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from PIL import Image

from fusefield import Trainer
from fusefield.cli import main
from fusefield.resources import DATA_DIR

SAMPLES = Path(__file__).parents[2] / "samples"
LINKS = [None, Path.hardlink_to, pytest.param(Path.symlink_to, marks=pytest.mark.posix)]
SMALL_CONFIG = {
    "encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 10},
    "network": {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1},
    "loss": {"otype": "L2"},
    "optimizer": {"otype": "Adam", "learning_rate": 0.03},
}


@pytest.fixture(autouse=True)
def workspace(request, tmp_path, monkeypatch):
    """Enters an empty folder with photo.png, which is not square, and small.json.

    Figures take most of a small run's time, so only a test marked `figures` gets them.
    """
    monkeypatch.chdir(tmp_path)
    with Image.open(DATA_DIR / "astronaut.png") as photo:
        photo.resize((32, 24), Image.Resampling.NEAREST, (0, 0, 512, 384)).save("photo.png")
    Path("small.json").write_text(json.dumps(SMALL_CONFIG))
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("fusefield.tasks.run._Run._draw", lambda *_: None)
        monkeypatch.setattr("fusefield.tasks.sweep._plot", lambda *_: None)


def fit(*options, data="photo.png"):
    defaults = ["--config", "small.json", "--steps", "3", "--batch", "256", "--device", "cpu"]
    return main(["fit", data, *defaults, *options])


def write_experiment(path="e.json", **keys):
    usual = {"parent": "small.json", "data": "photo.png", "schedule": {"steps": 20, "batch": 128}}
    Path(path).write_text(json.dumps(usual | keys))


def run(*options, experiment="e.json", device="cpu"):
    return main(["run", experiment, "--device", device, *options])


def table_of(folder):
    with Path(folder, "sweep.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def fail_at_step(monkeypatch, failing_step, error):
    real_step, calls = Trainer.step, []

    def step(*arguments):
        calls.append(None)
        if len(calls) == failing_step:
            raise error
        return real_step(*arguments)

    monkeypatch.setattr(Trainer, "step", step)


def run_sample(name, *arguments):
    """Returns the sample's global names."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(SAMPLES / name), run_name="__main__")


def read_json(path):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)


def read_metrics(folder="fit"):
    return read_json(Path(folder, "metrics.json"))


def snapshot(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@contextmanager
def signal_at_step(number, *signals, patience=0):
    """Sends real signals to this process during that call of `Trainer.step`, counted from 1."""
    real_step, calls = Trainer.step, []

    def step(*arguments):
        calls.append(None)
        for each in signals if len(calls) == number else ():
            signal.raise_signal(each)
        return real_step(*arguments)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        patch.setattr("fusefield.tasks.stopping._ECHO_SECONDS", patience)
        yield
    signal.signal(signal.SIGINT, usual)
