import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import fusefield
from commands import LINKS, SMALL_CONFIG, fit, workspace  # noqa: F401
from fusefield.cli import main
from fusefield.resources import DATA_DIR
from fusefield.tasks import lattice
from fusefield.tasks.readers import read_data


def render(*options, checkpoint="fit", out="out.npy"):
    command = ["render", checkpoint, "--device", "cpu", "--out", out, "--overwrite", *options]
    assert main(command) == 0
    return np.load(out) if out.endswith(".npy") else read_data(Path(out)).values.squeeze()


def test_a_crop_is_that_part_of_the_whole_at_any_size():
    fit("--steps", "30")
    Path("photo.png").unlink()
    whole = render(out="whole.png").astype(int)
    np.testing.assert_array_equal(whole, Image.open("fit/reconstruction.png"))
    np.testing.assert_allclose(render("--crop", "4:20,10:"), whole[10:, 4:20], atol=1)
    # Every third pixel of a threefold enlargement has the centre of an original one.
    enlarged = render("--crop", "4:20,10:", "--size", "48", out="out.tif")
    np.testing.assert_allclose(enlarged[1::3, 1::3], whole[10:, 4:20], atol=1)
    np.testing.assert_allclose(render("--size", "96x8")[:, 1::3], whole[1::3], atol=1)
    np.save("points.npy", [[4.5, 10.5]])
    np.testing.assert_allclose(render("--points", "points.npy"), [whole[10, 4]], atol=0.51)


def test_a_render_asks_for_one_tile_at_a_time(monkeypatch):
    fit()
    at_once, sizes, predict = render("--size", "50x40"), [], lattice.predictor_of
    monkeypatch.setitem(lattice.POINTS_PER_TILE, "cpu", 170)
    monkeypatch.setattr(
        lattice, "predictor_of", lambda model: lambda x: sizes.append(len(x)) or predict(model)(x)
    )
    np.testing.assert_allclose(render("--size", "50x40", out="a.png"), at_once, atol=1)
    assert sizes == [150] * 13 + [50]


def test_a_volume_and_its_slices_keep_their_units():
    tifffile.imwrite("v.tif", np.random.default_rng(0).uniform(-50, 900, (5, 6, 7)))
    fit("--steps", "30", data="v.tif")
    whole = tifffile.imread("fit/reconstruction.tif")
    np.testing.assert_allclose(render(), whole, atol=1e-2)
    picture = render("--crop", "3:4,:,:", out="slice.png")
    np.testing.assert_allclose(picture, (whole[:, :, 3] + 50) / 950 * 255, atol=4)
    enlarged = render("--crop", "3:4,:,:", "--size", "18", out="slice.png")
    np.testing.assert_allclose(enlarged[1::3, 1::3], picture, atol=1)


def test_samples_render_in_their_own_coordinates(capsys):
    inputs = np.random.default_rng(0).uniform([-3, 5e6], [3, 5e6 + 1], (200, 2))
    np.savez("s.npz", inputs=inputs, targets=inputs[:, 0] * 100)
    fit("--steps", "30", data="s.npz")
    predictions = np.load("fit/predictions.npz")["predictions"][:, 0]
    np.testing.assert_allclose(render("--points", "s.npz"), predictions, atol=1e-2)
    np.save("points.npy", [[-1, 5e6 + 0.5], [1, 5e6 + 0.5]])
    cells = render("--crop=-2:2,5000000.25:5000000.75", "--size", "2x1")
    np.testing.assert_allclose(cells[0], render("--points", "points.npy"), atol=1e-2)


def test_a_programs_own_checkpoint_renders_on_the_unit_square(capsys):
    model = fusefield.NetworkWithInputEncoding(2, 3, {"otype": "Identity"}, SMALL_CONFIG["network"])
    trainer = fusefield.Trainer(model.cpu(), {}, {})
    trainer.save("own")
    expected = trainer.predict(torch.tensor([[0.25, 0.5], [0.75, 0.5]]))
    np.testing.assert_allclose(render("--size", "2x1", checkpoint="own")[0], expected, atol=1e-6)
    assert main(["info", "own"]) == 0
    assert "Identity of inputs 0, 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param(["absent"], "cannot read absent: No such file", marks=pytest.mark.posix),
        (["photo.png"], "photo.png"),
        (["."], "not one run's folder; choose one, such as fit"),
        (["fit", "--out", "photo.png"], "photo.png exists; replace it with --overwrite"),
        (["fit", "--out", "fit/checkpoint.safetensors", "--overwrite"], "would be overwritten"),
        (["fit", "--out", "a.jpg"], "must end in .png"),
        pytest.param(
            ["fit", "--out", "absent/a.png"],
            "cannot write absent/a.png: No such file",
            marks=pytest.mark.posix,
        ),
        (["fit", "--crop", "0:33,0:5"], "0:33 for x, but must rise within 0:32"),
        (["fit", "--crop", "0:3"], "--crop has 1 range, but the field has 2 inputs"),
        (["fit", "--size", "2x2x2"], "--size has 3 numbers"),
        (["fit", "--points", "photo.png"], "must be in a .npy or .npz file"),
    ],
)
def test_a_bad_render_names_the_cause_and_writes_nothing(arguments, message, capsys):
    fit()
    before = sorted(Path().rglob("*"))
    assert main(["render", *arguments]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("source", ["points.npy", "fit/checkpoint.safetensors"])
@pytest.mark.parametrize("link", LINKS)
def test_a_render_never_overwrites_its_inputs(source, link, capsys):
    fit()
    np.save("points.npy", [[4.5, 10.5]])
    before, out = Path(source).read_bytes(), "link.npy" if link else f"absent/../{source}"
    if link:
        link(Path(out), source)
    assert main(["render", "fit", "--points", "points.npy", "--out", out, "--overwrite"]) == 1
    assert f"the input {Path(source)} would be overwritten" in capsys.readouterr().err
    assert Path(source).read_bytes() == before


def info(capsys, *arguments):
    capsys.readouterr()
    assert main(["info", *arguments]) == 0
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_info_lists_levels_layers_and_bytes(capsys):
    lines = info(capsys, str(DATA_DIR / "config_hash.json"))
    assert {"0 dense 16 256 512 2,048", "15 hashed 7,007 32,768 65,536 262,144"} <= set(lines)
    assert {"0 ReLU 32 64 2,048 8,192", "2 None 64 16 1,024 4,096"} <= set(lines)
    assert "total 715,536 2,862,144" in lines


def test_info_needs_no_memory_for_the_model(capsys):
    options = "--inputs", "3", "--set", "encoding.log2_hashmap_size=27"
    lines = info(capsys, str(DATA_DIR / "config_hash.json"), *options)
    assert "15 hashed 7,007 134,217,728 268,435,456 1,073,741,824" in lines


def test_info_on_a_checkpoint_agrees_with_its_model(capsys):
    fit("--set", "network.bias=true")
    n_params = fusefield.Trainer.load("fit/checkpoint.safetensors").model.params.numel()
    lines = info(capsys, "fit")
    assert f"total {n_params:,} {4 * n_params:,}" in lines
    assert {"0 ReLU 16 16 272 1,088", "Coordinates 0:32,0:24"} <= set(lines)
    assert lines == info(capsys, "fit/checkpoint.safetensors")


@pytest.mark.posix
def test_info_ends_quietly_when_its_reader_has_gone():
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "fusefield", "info", "small.json"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert done.stderr == b""
