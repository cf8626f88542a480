import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from commands import (  # noqa: F401
    read_json,
    read_metrics,
    run,
    signal_at_step,
    snapshot,
    table_of,
    workspace,
    write_experiment,
)
from fusefield import Trainer
from fusefield.cli import main
from fusefield.resources import DATA_DIR
from fusefield.tasks.variants import load_variants, parse_assignment

SWEEP = {
    "encoding.n_levels": [1, 3],
    "net": {"thin": {}, "wide / deep": {"network.n_neurons": 32, "network.n_hidden_layers": 2}},
}


@pytest.fixture(autouse=True)
def _experiment(workspace):  # noqa: F811
    write_experiment()


def params_of(folder):
    return Trainer.load(Path(folder, "checkpoint.safetensors"), "cpu").model.params


def history_of(folder):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [{**json.loads(line), "seconds": 0} for line in lines]


def assert_same_run(folder, other):
    assert torch.equal(params_of(folder), params_of(other))
    assert history_of(folder) == history_of(other)
    assert snapshot(folder)["reconstruction.png"] == snapshot(other)["reconstruction.png"]
    assert read_metrics(folder)["status"] == "finished"


@pytest.mark.figures
def test_a_sweep_ends_in_a_table_a_plot_and_whole_runs(capsys):
    write_experiment(sweep={"seed": [7]})
    assert run() == 0
    assert set(snapshot("runs/e")) == {"sweep.csv", "sweep.png"}
    assert set(snapshot("runs/e/seed=7")) == {
        *("resolved.json", "versions.json", "metrics.jsonl", "metrics.json"),
        *("checkpoint.safetensors", "reconstruction.png", "loss.png", "comparison.png"),
        "exports.json",
    }
    assert Image.open("runs/e/sweep.png").width > 1000
    assert read_json("runs/e/seed=7/resolved.json")["seed"] == 7
    assert read_json("runs/e/seed=7/versions.json")["torch"] == torch.__version__
    assert f"{read_metrics('runs/e/seed=7')['psnr']:.2f}" in capsys.readouterr().out


def test_the_resolved_configuration_repeats_the_run_from_anywhere():
    run("--set", "seed=5", "--set", "optimizer.beta1=0.5")
    assert run("--out", "again", experiment="runs/e/resolved.json") == 0
    assert_same_run("again", "runs/e")
    run("--set", "optimizer.beta1=0.5", "--out", "other")
    assert not torch.equal(params_of("other"), params_of("again"))


def test_a_file_name_is_relative_to_the_file_that_gives_it():
    Path("a/b").mkdir(parents=True)
    write_experiment("a/e.json", parent="../small.json", data={"path": "x.png"})
    Path("a/b/child.json").write_text('{"parent": "../e.json", "data": {"kind": "image"}}')

    def paths(*overrides):
        variants = load_variants(Path("a/b/child.json"), overrides)
        return [os.path.normpath(variant.config()["data"]["path"]) for variant in variants]

    assert paths() == [str(Path("a/x.png"))]
    assert paths(("data.path", "y.png")) == ["y.png"]
    write_experiment("a/e.json", parent="../small.json", sweep={"data.path": ["p", "q"]})
    assert paths() == [str(Path("a/p")), str(Path("a/q"))]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 1e-3),
        (".5", 0.5),
        ("True", True),
        ("null", None),
        ("ReLU", "ReLU"),
        ("7 #2=été.png", "7 #2=été.png"),
        ('{"a": [1, 2,]}', {"a": [1, 2]}),
    ],
)
def test_values_of_overrides(text, value):
    assert parse_assignment(f"a.b={text}") == ("a.b", value)


def test_overrides_reach_into_lists_and_adjust_default_sections():
    Path("e.json").write_text('{"data": "photo.png", "optimizer": {"nested": [{"a": 1, "b": 2}]}}')
    overrides = [("optimizer.nested[0].a", 5), ("optimizer.nested.0.b", None), ("loss.c", 1)]
    (variant,) = load_variants(Path("e.json"), overrides)
    config = variant.config({"loss": {"otype": "L1"}, "optimizer": {"otype": "Adam"}})
    assert (config["optimizer"], config["loss"]) == (
        {"nested": [{"a": 5}]},
        {"otype": "L1", "c": 1},
    )


def test_a_sweep_runs_every_combination_and_outlives_a_divergence():
    write_experiment(sweep=SWEEP)
    assert run("--steps", "4", "--set", 'sweep.net.thin={"optimizer.learning_rate": 1e30}') == 0
    rows = table_of("runs/e")
    assert [(row["encoding.n_levels"], row["net"], row["status"]) for row in rows] == [
        (n_levels, *rest)
        for n_levels in "13"
        for rest in (("thin", "diverged"), ("wide / deep", "finished"))
    ]
    folder = Path("runs/e", rows[3]["folder"])
    resolved = read_json(folder / "resolved.json")
    assert (resolved["encoding"]["n_levels"], resolved["network"]["n_neurons"]) == (3, 32)
    assert float(rows[3]["psnr"]) == read_metrics(folder)["psnr"]
    assert int(rows[3]["parameters"]) == params_of(folder).numel()


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ({"sweep": {"network.n_neurons": [16, -1]}}, [], "n_neurons=-1: network.n_neurons is -1"),
        ({"sweep": {"data": ["photo.png", "absent.png"]}}, [], "cannot read absent.png"),
        ({"sweep": {"loss.otype": ["L3"]}}, [], "e.json: loss=L3: loss.otype is 'L3'"),
        ({"sweep": {"seed": []}}, [], "sweep.seed is [], but must be a list"),
        ({"sweep": {"encoding": {"n_levels": [1]}}}, [], "for the key at that dotted path"),
        ({"sweep": [1]}, [], "sweep is [1], but must be an object"),
        ({"sweep": {"seed": [1, 2]}}, ["--set", "seed=3"], "would undo the sweep over seed"),
        ({"sweep": {key: list(range(30)) for key in "abc"}}, [], "27,000 runs; the limit is"),
        ({"data": {"path": 5}}, [], "data.path is 5, but must be a file name"),
        ({"schedule": {"steps": "many"}}, [], "e.json: schedule.steps is 'many'"),
        ({}, ["--set", "loss.otype.x=1"], "loss.otype is 'L2', which has no 'x'"),
    ],
)
def test_a_bad_experiment_is_refused_before_any_run(keys, options, message, capsys):
    write_experiment(**keys)
    assert run(*options) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "message"), [("photo.png", "with fusefield fit"), ("encoding", "(encodings, losses")]
)
def test_what_is_no_experiment_is_pointed_the_right_way(name, message, capsys):
    assert run(experiment=name) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("sweep", [{}, {"seed": [1]}])
def test_another_run_is_replaced_only_on_request(sweep, capsys):
    write_experiment(sweep=sweep)
    folder = "runs/e/seed=1" if sweep else "runs/e"
    run("--steps", "2")
    before = snapshot(folder)
    assert run("--steps", "3") == 1
    assert "already holds checkpoint.safetensors" in capsys.readouterr().err
    assert run("--steps", "3", "--resume") == 1
    assert "schedule.steps was 2, and is now 3" in capsys.readouterr().err
    assert run("--steps", "2", "--resume") == 0
    Image.open("photo.png").rotate(180).save("photo.png")
    assert run("--steps", "2", "--resume") == 1
    assert "photo.png does not hold the data that it began with" in capsys.readouterr().err
    assert snapshot(folder) == before
    assert run("--steps", "3", "--overwrite") == 0
    assert len(history_of(folder)) == 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "setting",
    [
        "schedule.report_every=7",
        "encoding.stochastic_interpolation=true",
        'optimizer={"otype": "Ema", "decay": 0.5, "nested": {"otype": "Adam"}}',
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(setting, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    run("--set", setting, "--out", "unbroken", device=device)
    # The second stop is within the cool-down.
    for n_steps, number in ((5, signal.SIGINT), (13, signal.SIGTERM)):
        with signal_at_step(n_steps, number):
            assert run("--set", setting, "--resume", device=device) == 128 + number
    assert read_metrics("runs/e")["steps"] == 18
    assert run("--set", setting, "--resume", device=device) == 0
    assert_same_run("runs/e", "unbroken")


def test_a_killed_run_resumes_from_its_last_checkpoint():
    run("--out", "unbroken")
    with signal_at_step(9, signal.SIGINT, signal.SIGINT):
        run("--set", "schedule.checkpoint_seconds=0")
    with Path("runs/e/metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "loss": 1}\n{"step": 1')
    with signal_at_step(13, signal.SIGINT, signal.SIGINT):  # only 12 are left
        assert run("--resume") == 0
    assert_same_run("runs/e", "unbroken")


def test_a_resumed_sweep_equals_an_unbroken_one():
    write_experiment(sweep=SWEEP, schedule={"steps": 6, "batch": 64})
    run("--out", "unbroken")
    with signal_at_step(8, signal.SIGTERM):
        assert run() == 143
    statuses = [row["status"] for row in table_of("runs/e")]
    assert statuses == ["finished", "interrupted", "not run", "not run"]
    with signal_at_step(17, signal.SIGINT):  # only 16 are left
        assert run("--resume") == 0
    for row, unbroken in zip(table_of("runs/e"), table_of("unbroken"), strict=True):
        assert row["psnr"] == unbroken["psnr"]
        assert_same_run(Path("runs/e", row["folder"]), Path("unbroken", row["folder"]))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["encodings", "losses", "table_size"])
def test_the_bundled_experiments_are_sound(name, capsys):
    assert main(["info", name]) == 0
    assert capsys.readouterr().out.count("\ntotal") >= 4
    data = load_variants(DATA_DIR / "experiments" / f"{name}.json", [])[0].config()["data"]
    assert Path(data["path"]).samefile(DATA_DIR / "astronaut.png")


@pytest.mark.posix
def test_two_processes_train_as_one_and_stop_together():
    """In the environment that torchrun gives them. Only the second gets the signal."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    options = ["--steps", "1000000", "--batch", "129", "--set", "schedule.report_every=1"]
    command = [sys.executable, "-m", "fusefield", "run", "e.json", "--device", "cpu", *options]
    ranks = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    try:
        history, deadline = Path("runs/e/metrics.jsonl"), time.monotonic() + 300
        while not (history.exists() and history.read_text().count("\n") >= 5):
            assert time.monotonic() < deadline
            assert [rank.poll() for rank in ranks] == [None, None]
            time.sleep(0.05)
        ranks[1].terminate()
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [143, 143]
    assert (b"PSNR" in outputs[0], outputs[1]) == (True, b"")
    assert read_json("runs/e/versions.json")["processes"] == 2
    assert read_metrics("runs/e")["steps"] == len(history_of("runs/e"))
    with signal_at_step(5, signal.SIGTERM):
        run(*options, "--out", "alone")
    for together, alone in zip(history_of("runs/e")[:5], history_of("alone"), strict=True):
        assert together == pytest.approx(alone, rel=1e-3)
