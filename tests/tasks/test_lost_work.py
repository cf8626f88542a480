"""A run outlives its console, and destroys neither its inputs nor results without a successor."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from capture_cases import pose_of
from commands import (  # noqa: F401
    LINKS,
    fail_at_step,
    fit,
    read_json,
    read_metrics,
    run,
    run_sample,
    signal_at_step,
    snapshot,
    table_of,
    workspace,
    write_experiment,
)
from fusefield import Trainer
from fusefield.errors import StalledError

COMMAND = [sys.executable, "-m", "fusefield", "run", "e.json", "--device", "cpu"]
SEEDS = {"seed": [1, 2, 3]}


def saved_steps(folder):
    return Trainer.load(Path(folder, "checkpoint.safetensors"), "cpu").n_steps


def statuses():
    return [row["status"] for row in table_of("runs/e")]


def everything_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGTERM"])
def test_a_signal_saves_first(name):
    if not (number := getattr(signal, name, None)):
        pytest.skip("this system has no such signal")
    with signal_at_step(2, number):
        assert fit() == 128 + number
    assert saved_steps("fit") == 2


@pytest.mark.posix
def test_an_ignored_hang_up_stays_ignored():
    usual = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with signal_at_step(2, signal.SIGHUP):
            assert fit() == 0
    finally:
        signal.signal(signal.SIGHUP, usual)
    assert saved_steps("fit") == 3


@pytest.mark.posix
def test_closing_a_real_terminal_saves_a_sweep():
    import fcntl
    import pty
    import termios

    write_experiment(sweep=SEEDS, schedule={"steps": 10**6, "batch": 64})
    window, terminal = pty.openpty()
    process = subprocess.Popen(
        COMMAND,
        stdin=terminal,
        stdout=terminal,
        stderr=terminal,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    try:
        while not Path("runs/e/seed=1/metrics.jsonl").exists():
            assert process.poll() is None
            time.sleep(0.05)
        os.close(window)
        assert process.wait(300) == 128 + signal.SIGHUP
    finally:
        process.kill()
        os.close(terminal)
    assert saved_steps("runs/e/seed=1") == read_metrics("runs/e/seed=1")["steps"]
    assert statuses() == ["interrupted", "not run", "not run"]


@pytest.mark.parametrize("redirection", ["", "<&- >&- 2>&-"], ids=["broken pipe", "closed"])
@pytest.mark.posix
def test_a_run_finishes_with_no_one_listening(redirection):
    write_experiment()
    reader, writer = os.pipe()
    os.close(reader)
    shell = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND]
    status = subprocess.run(shell, stdout=writer, stderr=writer).returncode
    os.close(writer)
    assert (status, saved_steps("runs/e")) == (0, 20)


def test_an_error_in_the_middle_saves_what_resumes_exactly(monkeypatch):
    fit("--steps", "9", "--out", "unbroken")
    options = "--steps", "9", "--set", "schedule.report_every=100", "--resume"
    for total in (3, 6):
        with monkeypatch.context() as patch:
            fail_at_step(patch, 4, MemoryError())
            assert fit(*options) == 1
        assert saved_steps("fit") == total
    assert fit(*options) == 0
    assert read_metrics()["psnr"] == read_metrics("unbroken")["psnr"]


def test_a_stall_is_a_divergence_that_keeps_the_steps_before_it(monkeypatch, capsys):
    fail_at_step(monkeypatch, 6, StalledError("the targets are at fault"))
    assert fit("--steps", "9") == 1
    assert "diverged: the targets are at fault" in capsys.readouterr().err
    assert (read_metrics()["status"], saved_steps("fit")) == ("diverged", 5)


def test_a_sweep_outlives_a_stall(monkeypatch, capsys):
    write_experiment(sweep=SEEDS)
    fail_at_step(monkeypatch, 25, StalledError("the targets are at fault"))
    assert run() == 0
    assert statuses() == ["finished", "diverged", "finished"]
    assert "the targets are at fault" in capsys.readouterr().err


@pytest.mark.parametrize("ruin", [torch.nan, 1e3])
def test_a_ruined_model_does_not_replace_a_sound_checkpoint(monkeypatch, ruin):
    real_step = Trainer.step

    def step(trainer, *batch):
        if trainer.n_steps == 30:
            trainer.model.params.data.fill_(ruin)
            raise StalledError("the network is at fault")
        return real_step(trainer, *batch)

    monkeypatch.setattr(Trainer, "step", step)
    assert fit("--steps", "50", "--set", "schedule.checkpoint_seconds=0") == 1
    assert Trainer.load("fit/checkpoint.safetensors").model.params.abs().max() < 10


@pytest.mark.parametrize("sweep", [{}, SEEDS])
@pytest.mark.parametrize("failure", ["memory", "divergence"])
def test_nothing_is_overwritten_without_a_sound_step(monkeypatch, sweep, failure):
    write_experiment(sweep=sweep)
    run()
    before = everything_in("runs")
    if failure == "memory":
        fail_at_step(monkeypatch, 1, MemoryError())
    assert run("--overwrite", "--set", "optimizer.learning_rate=1e30") == 1
    assert everything_in("runs") == before


@pytest.mark.parametrize("change", [[], ["--steps", "21"]])
def test_a_sweep_overwrites_run_by_run_and_resumes_doing_so(monkeypatch, change):
    write_experiment(sweep=SEEDS)
    run()
    before = [snapshot(f"runs/e/seed={seed}") for seed in (2, 3)]
    with monkeypatch.context() as patch:
        fail_at_step(patch, 22 if change else 21, MemoryError())
        assert run("--overwrite", *change) == 1
    assert [snapshot(f"runs/e/seed={seed}") for seed in (2, 3)] == before
    assert statuses() == ["finished", "unfinished", "not run"]

    first = snapshot("runs/e/seed=1")
    assert run("--resume", *change) == 0
    assert snapshot("runs/e/seed=1") == first
    assert snapshot("runs/e/seed=3")["metrics.json"] != before[1]["metrics.json"]
    assert {row["steps"] for row in table_of("runs/e")} == {"21" if change else "20"}
    assert set(snapshot("runs/e")) == {"sweep.csv"}


def test_a_stopped_sweep_still_lists_its_finished_runs():
    write_experiment(sweep={"seed": [2, 3]})
    run()
    with signal_at_step(2, signal.SIGTERM):
        run("--resume", "--set", "sweep.seed=[1,2,3]")
    assert statuses() == ["interrupted", "finished", "finished"]


@pytest.mark.parametrize("mode", ["--overwrite", "--resume"])
@pytest.mark.parametrize(
    ("place", "role"),
    [
        ("runs/e/seed=2/resolved.json", "parent"),
        ("runs/e/seed=2/metrics.json", "grandparent"),
        ("runs/e/resolved.json", "experiment"),
        ("runs/e/sweep.png", "data"),
        ("runs/e/seed=3/reconstruction.png", "data of the first run"),
        ("runs/e/seed=1/loss.png", "link to the data"),
    ],
)
def test_a_sweep_overwrites_none_of_its_inputs(place, role, mode, capsys):
    path, keys = Path(place), {"sweep": SEEDS}
    path.parent.mkdir(parents=True)
    if role == "link to the data":
        if os.name != "posix":
            pytest.skip("needs symbolic links")
        path.symlink_to(Path("photo.png").resolve())
    else:
        path.write_bytes(Path("photo.png" if "data" in role else "small.json").read_bytes())
    if role == "data of the first run":
        keys["sweep"] = {"case": {"a": {"data": place}, "seed=3": {}}}
    Path("child.json").write_text(json.dumps({"parent": place}))
    names = {"parent": {"parent": place}, "grandparent": {"parent": "child.json"}}
    write_experiment(**keys, **(names | {"data": {"data": place}}).get(role, {}))
    if role == "experiment":
        path.write_text('{"parent": "../../e.json"}')
    before = everything_in(".")
    assert run(mode, "--out", "runs/e", experiment=place if role == "experiment" else "e.json") == 1
    assert f"the input {Path(place)} would be overwritten" in capsys.readouterr().err
    assert everything_in(".") == before


def test_a_fit_keeps_the_parent_of_its_configuration(capsys):
    fit()
    Path("child.json").write_text('{"parent": "fit/resolved.json", "data": null}')
    assert fit("--config", "child.json", "--overwrite") == 1
    assert "resolved.json would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_resuming_from_the_resolved_configuration_leaves_it_alone(has_checkpoint):
    with signal_at_step(2, signal.SIGTERM):
        fit()
    if not has_checkpoint:
        Path("fit/checkpoint.safetensors").unlink()
    path = Path("fit/resolved.json")
    path.write_text(text := json.dumps(read_json(path), indent=7))
    assert run("--resume", "--out", "fit", experiment=str(path)) == 0
    assert (saved_steps("fit"), path.read_text()) == (3, text)


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize(
    ("sample", "source", "result", "arguments"),
    [
        ("fit_image.py", "photo.png", "reconstruction.png", ["{source}"]),
        ("fit_nerf.py", "photo.png", "nerf.png", ["."]),
        ("fit_sdf.py", "cloud.txt", "mesh.obj", ["{source}", "--out", "."]),
    ],
)
def test_a_sample_does_not_overwrite_its_input(sample, source, result, arguments, link, capsys):
    Path("cloud.txt").write_text("".join(f"{i} 0 0 0 0 1\n" for i in range(4)))
    if link:
        link(Path(result), source)
    else:
        source = str(Path(source).rename(result))
    frames = [{"file_path": source, "transform_matrix": pose_of(i).tolist()} for i in range(3)]
    Path("transforms.json").write_text(json.dumps({"camera_angle_x": 1, "frames": frames}))
    before = snapshot(".")
    with pytest.raises(SystemExit, match="2"):
        run_sample(sample, *(each.format(source=source) for each in arguments), "--steps", 1)
    assert "would be overwritten" in capsys.readouterr().err
    assert snapshot(".") == before


@pytest.mark.posix
def test_the_tracer_does_not_overwrite_its_field(capsys):
    Path("field.pt").touch()
    Path("traced.png").symlink_to("field.pt")
    with pytest.raises(SystemExit, match="2"):
        run_sample("trace_sdf.py", ".")
    assert "would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize("sample", ["fit_image.py", "fit_nerf.py"])
@pytest.mark.parametrize("out", ["fit.unheard", "absent/fit.png"])
def test_a_sample_refuses_a_useless_name_before_it_trains(sample, out, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_sample(sample, "--out", out)
    assert "--out must name a picture" in capsys.readouterr().err
