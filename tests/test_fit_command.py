import errno
import json
import subprocess
import sys
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest
import torch

from fusefield import Trainer
from fusefield.cli import main
from fusefield.resources import DATA_DIR
from fusefield.tasks import training
from fusefield.tasks.devices import cpu_threads_for
from fusefield.tasks.training import train

SAMPLE = Path(__file__).parents[1] / "samples" / "fit_image.py"
SMALL_CONFIG = {
    "encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 10},
    "network": {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1},
    "loss": {"otype": "L2"},
    "optimizer": {"otype": "Adam", "learning_rate": 0.03},
}


@pytest.fixture(autouse=True)
def photo(tmp_path, monkeypatch):
    """Enters an empty folder with photo.png, which is not square, and small.json."""
    monkeypatch.chdir(tmp_path)
    levels = iio.imread(DATA_DIR / "astronaut.png")[:384:16, ::16]
    iio.imwrite("photo.png", levels)
    write_config(SMALL_CONFIG)
    return levels


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: pytest.fail("training began"))


def write_config(config):
    Path("small.json").write_text(json.dumps(config))


def fit(*options, image="photo.png"):
    defaults = ["--config", "small.json", "--steps", "3", "--batch", "256", "--device", "cpu"]
    return main(["fit", image, *defaults, *options])


def read_metrics(folder="fit"):
    return json.loads(Path(folder, "metrics.json").read_text(), parse_constant=pytest.fail)


def psnr_of(path, original):
    return -10 * np.log10(np.mean((iio.imread(path) / 255 - original / 255) ** 2))


def fail_at_step(monkeypatch, failing_step, error):
    real_step, calls = Trainer.step, []

    def step(*arguments):
        calls.append(None)
        if len(calls) == failing_step:
            raise error
        return real_step(*arguments)

    monkeypatch.setattr(Trainer, "step", step)


def test_a_fit_learns_the_image_and_reports_it_truly(photo, capsys):
    assert fit("--steps", "150", "--batch", "1024", "--out", "new/földer 1") == 0
    metrics = read_metrics("new/földer 1")
    assert metrics["psnr"] > 20
    measured = psnr_of("new/földer 1/reconstruction.png", photo)
    assert measured == pytest.approx(metrics["psnr"], abs=0.05)
    assert (metrics["status"], metrics["steps"], metrics["batch"]) == ("finished", 150, 1024)
    assert metrics["backend"] in ("reference", "cpu")
    assert 0 < metrics["startup_seconds"] < metrics["seconds"]
    output = capsys.readouterr()
    assert f"PSNR {metrics['psnr']:.2f} dB" in output.out
    assert all(word in output.err for word in ("150/150", "loss", "PSNR"))


def test_a_fit_repeats_exactly_however_often_it_reports(monkeypatch):
    fit("--steps", "10", "--out", "a")
    monkeypatch.setattr(training, "SECONDS_BETWEEN_REPORTS", 0)
    fit("--steps", "10", "--out", "b")
    assert read_metrics("a")["psnr"] == read_metrics("b")["psnr"]
    assert Path("a/reconstruction.png").read_bytes() == Path("b/reconstruction.png").read_bytes()


def test_steps_between_reports_do_not_wait_for_the_device(monkeypatch):
    real_item, waits = torch.Tensor.item, []
    monkeypatch.setattr(training, "SECONDS_BETWEEN_REPORTS", 1e9)
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.zeros(()))
    monkeypatch.setattr(torch.Tensor, "item", lambda self: waits.append(None) or real_item(self))
    assert fit("--steps", "1000") == 0
    assert len(waits) < 20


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
    iio.imwrite("flat.png", levels, is_batch=False)
    assert fit("--steps", "60", image="flat.png") == 0
    reconstruction = iio.imread("fit/reconstruction.png")
    assert (reconstruction.shape, reconstruction.dtype) == (levels.shape, levels.dtype)
    tolerance = 0.05 * np.iinfo(levels.dtype).max
    np.testing.assert_allclose(reconstruction.mean(axis=(0, 1)), levels[0, 0], atol=tolerance)


@pytest.mark.filterwarnings("default::UserWarning")
def test_sections_may_be_left_out_and_a_misspelt_one_is_pointed_out(capsys):
    write_config({"optimiser": {}})
    assert fit() == 0
    assert read_metrics()["status"] == "finished"
    assert "fusefield: warning: config.optimiser is unknown" in capsys.readouterr().err


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize(
    ("image", "options", "message"),
    [
        ("absent.png", [], "cannot read the image absent.png: No such file"),
        (".", [], "cannot read the image .: Is a directory"),
        ("small.json", [], "image small.json: it is damaged or in an unknown format"),
        ("photo.png", ["--config", "absent.json"], "absent.json: cannot read the configuration"),
        ("photo.png", ["--config", "photo.png"], "photo.png, line 1, column 1"),
        ("photo.png", ["--device", "gpu"], "'gpu', but must be cpu, cuda or cuda:N"),
        ("photo.png", ["--device", "cuda:999"], "'cuda:999', but PyTorch"),
        ("photo.png", ["--out", "photo.png"], "cannot write to photo.png: it is not a folder"),
        ("photo.png", ["--out", "photo.png/fit"], "photo.png/fit: Not a directory"),
        ("photo.png", ["--out", "/proc"], "cannot write to /proc"),
    ],
)
def test_bad_input_is_one_line_before_any_training(capsys, image, options, message):
    assert fit(*options, image=image) == 1
    (line,) = capsys.readouterr().err.splitlines()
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
    assert fit("--out", ".", image="reconstruction.png") == 1
    assert "reconstruction.png would be overwritten" in capsys.readouterr().err


@pytest.mark.usefixtures("no_training")
def test_a_folder_in_the_place_of_a_result(capsys):
    Path("fit/metrics.json").mkdir(parents=True)
    assert fit() == 1
    assert "metrics.json: it is a folder" in capsys.readouterr().err


def test_a_full_disk_leaves_earlier_results_whole(monkeypatch, capsys):
    def write_bytes(path, data):
        if "metrics" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        real_write_bytes(path, data)

    fit()
    before = {path: path.read_bytes() for path in Path("fit").iterdir()}
    real_write_bytes = Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    assert fit("--steps", "5") == 1
    assert "cannot write to fit: No space left" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path("fit").iterdir()} == before


def test_a_diverged_fit_stops_early_and_is_reported(monkeypatch, capsys):
    monkeypatch.setattr(training, "SECONDS_BETWEEN_REPORTS", 0)
    write_config({**SMALL_CONFIG, "optimizer": {"otype": "Adam", "learning_rate": 1e30}})
    assert fit("--steps", "100") == 1
    metrics = read_metrics()
    assert (metrics["status"], metrics["psnr"]) == ("diverged", None)
    assert metrics["steps"] < 100
    assert "diverged" in capsys.readouterr().err.splitlines()[-1]


def test_ctrl_c_keeps_the_fit_so_far(monkeypatch):
    fit("--steps", "4", "--out", "unbroken")
    fail_at_step(monkeypatch, 5, KeyboardInterrupt)
    assert fit("--steps", "100") == 130
    metrics = read_metrics()
    assert (metrics["status"], metrics["steps"]) == ("interrupted", 4)
    assert metrics["psnr"] == read_metrics("unbroken")["psnr"]


def test_ctrl_c_before_the_first_step_writes_nothing(monkeypatch):
    fail_at_step(monkeypatch, 1, KeyboardInterrupt)
    assert fit() == 130
    assert not list(Path("fit").iterdir())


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


def test_python_dash_m_fits_the_bundled_photograph_from_any_folder():
    command = [sys.executable, "-m", "fusefield", "fit", "--steps", "60", "--batch", "2048"]
    subprocess.run(command, check=True)
    assert psnr_of("fit/reconstruction.png", iio.imread(DATA_DIR / "astronaut.png")) > 15


def test_the_sample_learns_the_image(photo):
    command = [sys.executable, SAMPLE, "photo.png", "--steps", "60", "--batch", "1024"]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    measured = psnr_of("reconstruction.png", photo)
    assert measured > 18
    assert float(printed.split("PSNR ")[1].split()[0]) == pytest.approx(measured, abs=0.05)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_default_fit_on_a_gpu_reaches_its_quality():
    assert main(["fit"]) == 0
    metrics = read_metrics()
    assert (metrics["backend"], metrics["steps"], metrics["batch"]) == ("cuda", 1000, 2**18)
    assert metrics["psnr"] >= 36.8


def test_the_rate_cools_down_over_the_last_fifth():
    class Recorder:
        learning_rate = 0.5

        def step(self, inputs, targets):
            rates.append(self.learning_rate)
            return torch.zeros(())

    rates = []
    train(Recorder(), [(None, None)] * 20, 20, lambda: 30.0)
    assert rates == [0.5] * 17 + [0.375, 0.25, 0.125]
