"""The benchmarks still fit the package, although most of them need a GPU to run."""

import importlib
from pathlib import Path

import pytest
import torch

import fusefield
from comparing import grid, mlp

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


@pytest.mark.parametrize(
    "name", ["run", "eikonal", "wide", "encodings_alone", "startup", "cpu", "fit"]
)
def test_a_benchmark_imports(load, name):
    assert callable(load(name).main)


def test_the_accuracy_check_notices_a_wrong_result(load, monkeypatch):
    checking = load("checking")
    model = fusefield.NetworkWithInputEncoding(2, 3, grid(), mlp(16, 1)).cpu()
    config = {"loss": {"otype": "L2"}, "optimizer": {"otype": "Adam"}}
    x, targets = torch.rand(300, 5, generator=torch.Generator().manual_seed(0)).split([2, 3], 1)
    assert checking.largest_error(model, config, x, targets) < 1e-4
    monkeypatch.setattr(fusefield.Trainer, "predict", lambda *_: targets)
    with pytest.raises(checking.WrongResult, match="trainer_predict"):
        checking.largest_error(model, config, x, targets)
