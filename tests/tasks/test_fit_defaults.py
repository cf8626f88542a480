"""The model that `fit` and `run` choose for their data."""

import signal
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from commands import (  # noqa: F401
    fit,
    read_json,
    read_metrics,
    run,
    signal_at_step,
    table_of,
    workspace,
    write_experiment,
)
from fusefield import Encoding, load_config
from fusefield.cli import main
from fusefield.resources import DATA_DIR
from fusefield.tasks.data import Raster, Samples
from fusefield.tasks.defaults import set_finest_levels
from fusefield.tasks.experiment import Choices, resolve
from fusefield.tasks.kinds import KINDS, parse_sections
from fusefield.tasks.saved_runs import SavedRun
from fusefield.tasks.variants import Variant

GRID = {"otype": "HashGrid", "n_levels": 3, "base_resolution": 4}
SAMPLES = Samples(np.zeros((10_000, 2)), np.zeros((10_000, 1)))


def raster(*size):
    return Raster(np.broadcast_to(np.uint8(0), (*size[::-1], 1)), ".npy")


def default_experiment(data, *settings, device="cpu"):
    return resolve(Variant({}, settings), lambda *_: data, device, Choices())[0]


def default_model(data):
    return parse_sections(default_experiment(data).sections, data.n_inputs, data.n_outputs)


@pytest.mark.parametrize(
    ("data", "keys", "finest"),
    [
        (raster(30, 50), {}, 51),
        (raster(30, 50), {"otype": "dense grid"}, 51),
        (raster(30, 50), {"bounds": [[-1, -1], [1, 1]]}, 101),
        (raster(2, 2), {}, 4),
        (raster(30, 50), {"n_levels": 1}, 4),
        (SAMPLES, {}, 50),
        (raster(30, 50), {"per_level_scale": 2}, None),
        (raster(30, 50), {"max_resolution": 9}, 9),
    ],
)
def test_a_grid_without_a_scale_ends_at_the_resolution_of_the_data(data, keys, finest):
    encoding = GRID | keys
    set_finest_levels(encoding, data)
    assert encoding.get("max_resolution") == finest


def test_a_nested_grid_follows_the_axes_that_it_reads():
    inner = [GRID | {"n_dims_to_encode": 1}, dict(GRID)]
    nested = [GRID | {"dims": [0, 2]}, {"otype": "Composite", "dims": [2, 1], "nested": inner}]
    set_finest_levels({"otype": "Composite", "nested": nested}, raster(20, 70, 10))
    assert [grid["max_resolution"] for grid in (nested[0], *inner)] == [21, 11, 71]


def test_modules_keep_doubling():
    (grid,) = Encoding(2, GRID)._spec.grids
    assert [level.resolution for level in grid.levels] == [4, 8, 16]


def test_each_run_of_a_sweep_records_its_finest_level_and_info_agrees(capsys):
    Image.new("L", (20, 90)).save("tall.png")
    write_experiment(sweep={"data": ["photo.png", "tall.png"]})
    assert run("--steps", "1") == 0
    assert main(["info", "e.json"]) == 0
    totals = [line.split()[1] for line in capsys.readouterr().out.splitlines() if "total" in line]
    for row, finest, total in zip(table_of("runs/e"), (33, 91), totals, strict=True):
        resolved = read_json(Path("runs/e", row["folder"], "resolved.json"))
        assert resolved["encoding"]["max_resolution"] == finest
        assert total == f"{int(row['parameters']):,}"


def test_info_without_data_says_that_a_fit_differs(capsys):
    assert main(["info", "small.json"]) == 0
    assert "take its finest level from the data" in capsys.readouterr().out
    Path("e.json").write_text('{"data": "photo.png"}')
    assert main(["info", "e.json", "--inputs", "3"]) == 0


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (600, 400), (40, 9000), (53, 63, 46)])
def test_the_finest_vertices_are_the_centres_of_the_pixels(size):
    (grid,) = default_model(raster(*size)).grids
    factors = [factor for _, factor in grid.to_unit_cube or [(0, 1)] * len(size)]
    cells = [grid.levels[-1].scale * factor for factor in factors]
    assert cells == pytest.approx(size, abs=0.02)
    assert grid.levels[-1].n_entries >= np.prod(size)


def test_the_model_grows_with_the_data_up_to_a_limit():
    specs = [default_model(raster(side, side)) for side in (64, 512, 4096, 32768)]
    assert [spec.n_levels for spec in specs] == [8, 8, 12, 16]
    assert specs[0].n_params < 50_000 < specs[1].n_params < 10**6 < specs[3].n_params < 20 * 10**6


@pytest.mark.parametrize("setting", [("per_level_scale", 1.5), ("max_resolution", 40)])
def test_a_setting_may_give_the_default_grid_either_kind_of_scale(setting):
    key, value = setting
    encoding = default_experiment(raster(64, 64), (f"encoding.{key}", value)).sections["encoding"]
    assert {"per_level_scale", "max_resolution"} & set(encoding) == {key}
    assert encoding[key] == value


def test_only_images_and_volumes_on_a_cpu_take_more_steps():
    cases = (raster(8, 8), "cpu"), (raster(8, 8), "cuda"), (SAMPLES, "cpu")
    steps = [default_experiment(data, device=device).schedule.steps for data, device in cases]
    assert steps == [2000, 1000, 1000]


def test_the_default_beats_the_bundled_configuration():
    common = ["fit", "photo.png", "--steps", "200", "--batch", "1024", "--device", "cpu"]
    assert main(common) == 0
    assert main([*common, "--config", str(DATA_DIR / "config_hash.json"), "--out", "fixed"]) == 0
    assert read_metrics()["psnr"] > read_metrics("fixed")["psnr"] + 3


@pytest.mark.parametrize("sections", [{}, {"encoding": GRID}])
def test_a_sweep_stored_with_fixed_defaults_resumes_with_them(sections, monkeypatch):
    def as_stored_by_release_0_1(saved, real=SavedRun.to_metadata):
        metadata = real(saved)
        del metadata["fusefield.run"]["model_follows_data"]
        return metadata

    write_experiment(
        parent="empty.json", schedule={"batch": 64}, sweep={"seed": [1, 2]}, **sections
    )
    Path("empty.json").write_text("{}")
    with monkeypatch.context() as patch, signal_at_step(2, signal.SIGTERM):
        patch.setattr("fusefield.tasks.sweep._shared_choices", lambda _: Choices({}, False))
        patch.setitem(KINDS["image"].steps, "cpu", 5)
        patch.setattr(SavedRun, "to_metadata", as_stored_by_release_0_1)
        assert run() == 143
    assert run("--resume") == run("--resume") == 0
    expected = load_config(DATA_DIR / "config_hash.json") | sections
    for seed in (1, 2):
        resolved = read_json(f"runs/e/seed={seed}/resolved.json")
        assert {name: resolved[name] for name in expected} == expected
        assert read_metrics(f"runs/e/seed={seed}")["steps"] == 5
