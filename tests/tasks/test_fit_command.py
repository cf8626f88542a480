import errno
import json
import signal
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from commands import (  # noqa: F401
    SMALL_CONFIG,
    fail_at_step,
    fit,
    read_metrics,
    run_sample,
    signal_at_step,
    snapshot,
    workspace,
)
from fusefield import Trainer
from fusefield.cli import main
from fusefield.tasks import output_folder
from fusefield.tasks.devices import cpu_threads_for
from fusefield.tasks.readers import read_data


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: pytest.fail("training began"))


def write_config(config):
    Path("small.json").write_text(json.dumps(config))


def psnr_of(path, original="photo.png"):
    ours, theirs = (np.asarray(Image.open(each)) / 255 for each in (path, original))
    return -10 * np.log10(np.mean((ours - theirs) ** 2))


def test_a_fit_learns_the_image_and_reports_it_truly(capsys):
    assert fit("--steps", "150", "--batch", "1024", "--out", "new/földer 1") == 0
    metrics = read_metrics("new/földer 1")
    assert metrics["psnr"] > 20
    measured = psnr_of("new/földer 1/reconstruction.png")
    assert measured == pytest.approx(metrics["psnr"], abs=0.05)
    assert (metrics["status"], metrics["steps"], metrics["batch"]) == ("finished", 150, 1024)
    assert metrics["rmse"] == pytest.approx(255 * 10 ** (-metrics["psnr"] / 20))
    assert metrics["backend"] in ("reference", "cpu")
    assert 0 < metrics["startup_seconds"] < metrics["seconds"]
    output = capsys.readouterr()
    assert f"PSNR {metrics['psnr']:.2f} dB" in output.out
    assert all(word in output.err for word in ("150/150", "loss", "PSNR"))


def test_a_fit_repeats_exactly_however_often_it_reports():
    fit("--steps", "10", "--out", "a", "--set", "schedule.report_every=100")
    fit("--steps", "10", "--out", "b")
    assert read_metrics("a")["psnr"] == read_metrics("b")["psnr"]
    assert Path("a/reconstruction.png").read_bytes() == Path("b/reconstruction.png").read_bytes()


def test_steps_between_reports_do_not_wait_for_the_device(monkeypatch):
    waits = []
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.zeros(()))
    for name in ("item", "tolist", "cpu", "__bool__"):
        real = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda t, real=real: waits.append(None) or real(t))
    assert fit("--steps", "1000", "--set", "schedule.report_every=1000") == 0
    assert 0 < len(waits) < 50


@pytest.mark.parametrize(
    "levels",
    [
        np.full((6, 1), 100, np.uint8),
        np.full((6, 5), 30_000, np.uint16),
        np.full((6, 5, 2), [200, 50], np.uint8),
        np.full((6, 5, 4), [10, 200, 90, 128], np.uint8),
    ],
    ids=["one column", "16-bit", "grey and alpha", "RGBA"],
)
def test_the_reconstruction_has_the_channels_and_depth_of_the_image(levels):
    Image.fromarray(levels).save("flat.png")
    assert fit("--steps", "60", data="flat.png") == 0
    reconstruction = np.asarray(Image.open("fit/reconstruction.png"))
    assert (reconstruction.shape, reconstruction.dtype) == (levels.shape, levels.dtype)
    tolerance = 0.05 * np.iinfo(levels.dtype).max
    np.testing.assert_allclose(reconstruction.mean(axis=(0, 1)), levels[0, 0], atol=tolerance)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [("v.npy", (6, 7, 8), "int16"), ("v.tif", (6, 7, 8), "float32"), ("i.tif", (7, 8), "float64")],
)
def test_arrays_come_back_in_their_own_type_and_units(name, shape, dtype):
    values = (np.indices(shape).T @ [300, -100, 50][: len(shape)] - 3000).T.astype(dtype)
    (np.save if name == "v.npy" else tifffile.imwrite)(name, values)
    assert fit("--steps", "60", "--set", "encoding.base_resolution=5", data=name) == 0
    result = read_data(Path("fit/reconstruction" + Path(name).suffix)).values[..., 0]
    assert (result.shape, result.dtype) == (shape, dtype)
    rmse = np.sqrt(np.mean((result - values.astype(float)) ** 2))
    assert rmse < 0.05 * np.ptp(values)
    assert read_metrics()["rmse"] == pytest.approx(rmse, rel=0.02)


@pytest.mark.parametrize("n_inputs", [2, 5])
def test_samples_are_scored_where_they_were_held_out(n_inputs, capsys):
    unit = np.random.default_rng(0).random((400, n_inputs))
    targets = 1000 + 50 * unit[:, :2] * [1, -0.001]
    np.savez("table.npz", inputs=unit + 1.7e9, targets=targets)  # apart only in float64
    assert main(["fit", "table.npz", "--held-out", "0.25", "--steps", "80", "--batch", "128"]) == 0
    result, metrics = np.load("fit/predictions.npz"), read_metrics()
    errors, held_out = result["predictions"] - targets, result["held_out"]
    assert held_out.sum() == metrics["held_out_samples"] == 100
    for rows, prefix in ((held_out, ""), (~held_out, "training_")):
        assert metrics[f"{prefix}rmse"] == pytest.approx(np.sqrt(np.mean(errors[rows] ** 2)), 1e-3)
    assert all(errors[held_out].std(axis=0) < 0.3 * targets.std(axis=0))
    assert "100 held-out samples" in capsys.readouterr().out


@pytest.mark.figures
@pytest.mark.parametrize("shape", [(800, 1, 3), (5, 6, 7), (40, 1), (40, 3), (40, 4)])
def test_every_kind_of_data_has_its_picture(shape, monkeypatch):
    monkeypatch.setattr("fusefield.tasks.plots.loss_curve", lambda *_: None)
    values = np.random.default_rng(0).random(shape)
    with Path("data").open("wb") as file:
        np.save(file, values) if len(shape) == 3 else np.savez(file, inputs=values, targets=values)
    assert fit("--set", "data.values=log" if len(shape) == 3 else "seed=1", data="data") == 0
    picture = np.asarray(Image.open("fit/comparison.png").convert("L"))
    assert all(panel.std() > 5 for panel in np.array_split(picture, 3, axis=1))


@pytest.mark.filterwarnings("default::UserWarning")
def test_sections_may_be_left_out_and_a_misspelt_one_is_pointed_out(capsys):
    write_config({"optimiser": {}})
    assert fit() == 0
    assert read_metrics()["status"] == "finished"
    assert "fusefield: warning: config.optimiser is unknown" in capsys.readouterr().err


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("absent.png", [], "cannot read absent.png: No such file"),
        (".", [], "cannot read .: it is a folder with neither transforms_train.json nor"),
        ("small.json", [], 'small.json: it needs "frames"'),
        ("photo.png", ["--config", "absent.json"], "absent.json: cannot read the configuration"),
        ("photo.png", ["--config", "photo.png"], "photo.png, line 1, column 1"),
        ("photo.png", ["--kind", "volume"], "given as volume, but it holds an image of 32x24"),
        ("photo.png", ["--held-out", "0.5"], "photo.png is not scattered samples"),
        ("photo.png", ["--set", "schedule.cool_down=2"], "schedule.cool_down is 2, but must"),
        ("photo.png", ["--device", "gpu"], "'gpu', but must be cpu, cuda or cuda:N"),
        ("photo.png", ["--device", "cuda:999"], "'cuda:999', but PyTorch"),
        ("photo.png", ["--out", "photo.png"], "cannot write to photo.png: it is not a folder"),
        pytest.param(
            "photo.png",
            ["--out", "photo.png/fit"],
            "photo.png/fit: Not a directory",
            marks=pytest.mark.posix,
        ),
        pytest.param(
            "photo.png", ["--out", "/proc"], "cannot write to /proc", marks=pytest.mark.posix
        ),
    ],
)
def test_bad_input_is_one_line_before_any_training(capsys, data, options, message):
    assert fit(*options, data=data) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "png holds" not in line]
    assert message in line
    assert not Path("fit").exists()


@pytest.mark.parametrize("section", list(SMALL_CONFIG))
def test_a_bad_value_names_its_file_and_key(capsys, section):
    write_config({**SMALL_CONFIG, section: {"otype": "Unheard"}})
    assert fit() == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "small.json: " in line
    assert f"{section}.otype is 'Unheard'" in line


@pytest.mark.parametrize("option", ["--steps", "--batch"])
@pytest.mark.parametrize("value", ["0", "-1", "1.5", "many", "9" * 20])
def test_counts_must_be_positive_integers(capsys, option, value):
    with pytest.raises(SystemExit, match="2"):
        fit(option, value)
    assert f"{option}: '{value}' is not an integer from 1 to" in capsys.readouterr().err


@pytest.mark.usefixtures("no_training")
def test_an_input_is_never_overwritten(capsys):
    Path("photo.png").rename("reconstruction.png")
    assert fit("--out", ".", data="reconstruction.png") == 1
    assert "reconstruction.png would be overwritten" in capsys.readouterr().err


@pytest.mark.usefixtures("no_training")
def test_a_folder_in_the_place_of_a_result(capsys):
    Path("fit/metrics.json").mkdir(parents=True)
    assert fit() == 1
    assert "metrics.json: it is a folder" in capsys.readouterr().err


def test_every_earlier_fit_is_set_aside_with_a_word(capsys):
    fit()
    kept = {}
    for steps, folder in (("4", "fit/previous-fit"), ("5", "fit/previous-fit-2")):
        kept[folder] = snapshot("fit")
        Path("fit/notes.txt").write_text("mine")
        assert fit("--steps", steps) == 0
        assert f"moved the earlier results in fit to {Path(folder)}\n" in capsys.readouterr().err
        Path("fit/notes.txt").unlink()
    assert {folder: snapshot(folder) for folder in kept} == kept
    assert read_metrics()["steps"] == 5


def test_a_full_disk_leaves_earlier_results_whole(monkeypatch, capsys):
    def fsync(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    fit()
    before = snapshot("fit")
    monkeypatch.setattr("os.fsync", fsync)
    assert fit("--steps", "5") == 1
    assert "No space left" in capsys.readouterr().err
    assert snapshot("fit/previous-fit") == before


@pytest.mark.usefixtures("no_training")
def test_two_runs_do_not_share_a_folder(capsys):
    with output_folder.claiming(Path("fit")):
        assert fit() == 1
    assert "another run is writing to fit" in capsys.readouterr().err


def test_a_diverged_fit_stops_early_and_is_reported(capsys):
    assert fit("--steps", "100", "--set", "optimizer.learning_rate=1e30") == 1
    metrics = read_metrics()
    assert (metrics["status"], metrics["psnr"]) == ("diverged", None)
    assert metrics["steps"] < 100
    assert "diverged" in capsys.readouterr().err.splitlines()[-1]


def test_ctrl_c_keeps_the_fit_so_far():
    fit("--steps", "4", "--out", "unbroken")
    with signal_at_step(4, signal.SIGINT):
        assert fit("--steps", "100") == 130
    metrics = read_metrics()
    assert (metrics["status"], metrics["steps"]) == ("interrupted", 4)
    assert metrics["psnr"] == read_metrics("unbroken")["psnr"]


def test_a_ctrl_c_that_a_launcher_repeats_still_saves():
    with signal_at_step(2, signal.SIGINT, signal.SIGINT, patience=60):
        assert fit() == 130
    assert Trainer.load("fit/checkpoint.safetensors").n_steps == 2


def test_a_second_ctrl_c_quits_at_once_and_a_run_without_a_step_disturbs_nothing():
    fit()
    before = snapshot("fit")
    with signal_at_step(1, signal.SIGINT, signal.SIGINT):
        assert fit("--overwrite") == 130
    assert snapshot("fit") == before


def test_running_out_of_memory_suggests_a_smaller_batch(monkeypatch, capsys):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert fit() == 1
    assert "out of memory; try a smaller --batch" in capsys.readouterr().err


def test_an_unexpected_error_is_not_hidden(monkeypatch):
    fail_at_step(monkeypatch, 1, RuntimeError("a bug"))
    with pytest.raises(RuntimeError, match="a bug"):
        fit()


@pytest.mark.parametrize(
    ("backend", "batch", "n_threads", "chosen_by_user", "changes"),
    [
        ("reference", 2**13, 2, False, [1, 2]),
        ("reference", 2**13, 2, True, []),
        ("reference", 2**13, 8, False, []),
        ("reference", 2**18, 2, False, []),
        ("cuda", 2**13, 2, False, []),
    ],
)
def test_threads_are_lowered_only_where_they_do_not_pay(
    monkeypatch, backend, batch, n_threads, chosen_by_user, changes
):
    calls = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if chosen_by_user:
        monkeypatch.setenv("OMP_NUM_THREADS", str(n_threads))
    with cpu_threads_for(backend, batch):
        assert calls == changes[:1]
    assert calls == changes


def test_the_sample_learns_the_image(capsys):
    run_sample("fit_image.py", "photo.png", "--steps", 60, "--batch", 512)
    printed = float(capsys.readouterr().out.rpartition("PSNR ")[2].split()[0])
    assert psnr_of("reconstruction.png") == pytest.approx(printed, abs=0.05)
    assert printed > 17


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_default_fit_on_a_gpu_reaches_its_quality():
    assert main(["fit"]) == 0
    metrics = read_metrics()
    assert (metrics["backend"], metrics["steps"], metrics["batch"]) == ("cuda", 1000, 2**18)
    assert metrics["psnr"] >= 39


def test_the_rate_cools_down_over_the_last_fifth():
    fit("--steps", "20", "--set", "optimizer.learning_rate=0.5")
    lines = Path("fit/metrics.jsonl").read_text().splitlines()
    rates = [json.loads(line)["learning_rate"] for line in lines]
    assert rates == [0.5] * 17 + [0.375, 0.25, 0.125]
