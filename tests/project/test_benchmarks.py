"""The benchmarks still fit the package, although most of them need a GPU to run."""

import importlib
import json
import re
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import fusefield
from comparing import grid, mlp
from fusefield import meshes
from shapes import box

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setenv("FUSEFIELD_BACKEND", "")  # so that what a script sets is undone
    return importlib.import_module


@pytest.mark.parametrize("name", ["run", "eikonal", "wide", "encodings_alone", "startup"])
def test_a_benchmark_for_gpus_imports(load, name):
    assert callable(load(name).main)


def test_the_cpu_benchmark_times_a_tiny_case(load, monkeypatch, tmp_path):
    results = tmp_path / "results.json"
    monkeypatch.setattr(sys, "argv", ["cpu.py", "mlp_64", "--batch", "64", "--json", str(results)])
    assert load("cpu").main() == 0
    assert json.loads(results.read_text())["mlp_64"]["error"] < 1e-4


def test_the_fit_benchmark_reports_that_two_steps_miss_its_target(load, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["fit.py", "quality", "--steps", "2"])
    assert load("fit").main() == 1
    assert 0 < float(re.match(r"quality: (\S+) dB", capsys.readouterr().out)[1]) < 20


@pytest.mark.parametrize("name", ["image", "radiance", "proposals", "surface", "tomography"])
def test_a_whole_program_follows_its_ordinary_loop(load, monkeypatch, name):
    programs, whole_steps = load("programs"), load("whole_steps")
    monkeypatch.setattr(programs, "DEVICE", "cpu")
    monkeypatch.setattr(programs, "SHRINK", 256)
    monkeypatch.setattr(programs, "MAX_LOG2_SIZE", 12)
    assert whole_steps.deviation(name, n_steps=20) < 0.01


def test_the_chart_is_drawn(load, tmp_path):
    chart, results, picture = load("chart"), tmp_path / "results.json", tmp_path / "speed.png"
    times = {"ours": dict.fromkeys(chart.PATHS, 1), "tcnn": dict.fromkeys(chart.PATHS, 3)}
    without_step = times | {"tcnn": {"module_inference": 2}}
    results.write_text(json.dumps({"image": times, "proposal": without_step}))
    chart.main(results, picture)
    colours = Counter(map(tuple, np.asarray(Image.open(picture)).reshape(-1, 4)))
    assert sum(count > 10_000 for count in colours.values()) == 1 + len(chart.PATHS)


@pytest.mark.parametrize("name", ["run", "cpu"])
def test_results_do_not_replace_the_workloads(load, monkeypatch, tmp_path, capsys, name):
    workloads = shutil.copy(BENCHMARKS / "workloads.json", tmp_path)
    monkeypatch.setattr(load(name), "WORKLOADS", Path(workloads))
    monkeypatch.setattr(sys, "argv", [name, "--json", workloads])
    with pytest.raises(SystemExit):
        load(name).main()
    assert "is an input" in capsys.readouterr().err


def test_the_accuracy_check_notices_a_wrong_result(load, monkeypatch):
    checking = load("checking")
    model = fusefield.NetworkWithInputEncoding(2, 3, grid(), mlp(16, 1)).cpu()
    config = {"loss": {"otype": "L2"}, "optimizer": {"otype": "Adam"}}
    x, targets = torch.rand(300, 5, generator=torch.Generator().manual_seed(0)).split([2, 3], 1)
    assert checking.largest_error(model, config, x, targets) < 1e-4
    monkeypatch.setattr(fusefield.Trainer, "predict", lambda *_: targets)
    with pytest.raises(checking.WrongResult, match="trainer_predict"):
        checking.largest_error(model, config, x, targets)


def test_the_radiance_benchmark_reports_that_two_steps_miss_its_target(load, monkeypatch, capsys):
    radiance, scene = load("radiance"), BENCHMARKS.parent / "data" / "spheres"
    monkeypatch.setattr(radiance, "DEVICE", "cpu")
    settings = "--set=schedule.steps=2", "--set=data.max_side=12"
    monkeypatch.setattr(sys, "argv", ["radiance.py", f"--fox={scene}", *settings])
    assert radiance.main() == 1
    assert 0 < float(re.match(r"fox, 2 steps: (\S+) dB \(MISSED", capsys.readouterr().out)[1]) < 20


def test_the_benchmark_of_surfaces_fits_and_extracts(load, monkeypatch, capsys, tmp_path):
    meshes.write_mesh(tmp_path / "box.obj", *box())
    settings = "schedule.steps=60", "schedule.batch=512", "data.samples=4000", "data.resolution=16"
    options = [*(f"--set={each}" for each in settings), "--device=cpu", "--resolutions=20"]
    monkeypatch.setattr(sys, "argv", ["surfaces.py", str(tmp_path / "box.obj"), *options])
    load("surfaces").main()
    figures = re.search(r"iou (\S+),.*20 cells a side: \S+ s, (\S+)", capsys.readouterr().out, re.S)
    assert 0.8 < float(figures[1]) < 1 and int(figures[2].replace(",", "")) > 1000


@pytest.mark.parametrize(
    ("name", "sizes"),
    [("planes", ["--batch=50", "--shrink=16"]), ("attention", ["--shrink=8192", "--rows=1"])],
)
def test_a_comparison_with_pytorch_agrees(load, monkeypatch, capsys, name, sizes):
    if name == "attention":
        pytest.importorskip("torch.nn.attention", reason="this PyTorch cannot choose cuDNN")
    monkeypatch.setattr(sys, "argv", [name, "--device=cpu", *sizes])
    assert load(name).main() == 0
    assert "PyTorch" in capsys.readouterr().out


def test_the_ways_to_a_laplacian_agree(load, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["laplacian.py", "--batch=16", "--device=cpu"])
    monkeypatch.setattr(
        load("laplacian"), "MODELS", dict(list(load("laplacian").MODELS.items())[:1])
    )
    assert load("laplacian").main() == 0
    assert capsys.readouterr().out.count(" ms") == 3
