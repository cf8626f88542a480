"""No-data values, masks and NaN are found in files, and marked again in what is written."""

import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from codec_releases import writes_12_bits
from commands import fit, read_metrics, signal_at_step, workspace  # noqa: F401
from fusefield.cli import main
from fusefield.tasks import hole_map
from fusefield.tasks.data import Marks
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers import read_data, tiff

Y, X = np.mgrid[:16, :32]
SLOPE = 20 + 2 * X + Y
HOLE = (X < 16) & (Y < 8)
FLOAT_MIN = np.finfo(np.float32).min
MASK = {"photometric": "mask", "subfiletype": 4, "metadata": None}


def write_with_no_data(values, text, **options):
    tifffile.imwrite("a.tif", values, extratags=[(42113, "s", 0, text, True)], **options)


def terrain(dtype="float32", mark=-9999):
    values = SLOPE.astype(dtype)
    values[HOLE] = mark
    return values


def missing_in(name):
    return read_data(Path(name)).missing_at(...).squeeze()


@pytest.mark.parametrize(
    ("dtype", "mark", "text"),
    [
        ("uint8", 0, "0"),
        ("uint16", 65535, "65535.0"),
        ("int16", -32768, " -32768"),
        ("uint64", 2**64 - 1, str(2**64 - 1)),
        ("float16", -9999, "-9999"),
        ("float32", -9999.9, "-9999,9"),
        ("float32", FLOAT_MIN, "-3.40282e+38"),
        ("float32", FLOAT_MIN, "-1.797693134862316e+308"),
        ("float32", -np.inf, "-inf"),
        ("float64", np.nan, "nan"),
    ],
)
def test_a_no_data_value_is_left_out_counted_and_marked_again(dtype, mark, text, capsys):
    write_with_no_data(terrain(dtype, mark), text)
    assert fit("--steps", "60", data="a.tif") == main(["render", "fit"]) == 0
    assert "left out: 128 of 512 values" in capsys.readouterr().err
    for name in ("fit/reconstruction.tif", "render.tif"):
        result = read_data(Path(name))
        np.testing.assert_array_equal(result.missing_at(...)[..., 0], HOLE)
        assert (result.values.dtype, result.marks.no_data is None) == (dtype, False)
    if dtype != "uint16":  # whose levels are far finer than this slope
        assert np.abs(result.values[..., 0][~HOLE] - SLOPE[~HOLE].astype(float)).mean() < 3
        assert read_metrics()["rmse"] < 4


@pytest.mark.parametrize("text", ["0", "-9999", "20.5", "nan", ""])
def test_a_no_data_value_that_no_pixel_has_changes_nothing(text):
    write_with_no_data(SLOPE.astype(np.uint8), text)
    picture = read_data(Path("a.tif"))
    assert (str(picture), picture.suffix) == ("an image of 32x16 with 1 channel of uint8", ".png")


@pytest.mark.parametrize(("text", "cause"), [("7", "no valid value"), ("none", "not a number")])
def test_a_no_data_value_that_leaves_nothing_to_fit(text, cause):
    write_with_no_data(np.full((4, 4), 7, np.int16), text)
    with pytest.raises(TaskError, match=cause):
        read_data(Path("a.tif"))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("uint8", {"colormap": np.zeros((3, 256), np.uint16)}),
        ("uint8", {"photometric": "miniswhite"}),
        pytest.param("uint16", {"bitspersample": 12}, marks=writes_12_bits),
    ],
)
def test_a_no_data_value_means_the_stored_number(dtype, options):
    write_with_no_data(terrain(dtype, 7), "7", **options)
    assert (missing_in("a.tif").reshape(16, 32, -1) == HOLE[..., None]).all()


@pytest.mark.parametrize(("dtype", "text"), [("uint8", "255"), ("float32", "-3.4e38")])
def test_tiles_that_a_sparse_file_leaves_out(dtype, text):
    tiles = iter([np.ones((16, 16), dtype), None])
    write_with_no_data(tiles, text, shape=(16, 32), dtype=dtype, tile=(16, 16))
    np.testing.assert_array_equal(missing_in("a.tif"), X >= 16)


def test_nan_that_lerc_keeps_as_a_mask():
    strips = iter([imagecodecs.lerc_encode(terrain(), masks=~HOLE)])
    tifffile.imwrite("a.tif", strips, shape=HOLE.shape, dtype="float32", compression="lerc")
    np.testing.assert_array_equal(read_data(Path("a.tif")).values[..., 0], terrain(mark=np.nan))


def test_gdals_other_ways_to_declare_holes():
    colours = np.dstack([terrain("uint8", 1), np.full_like(X, 2, np.uint8), terrain("uint8", 3)])
    item = '<GDALMetadata><Item name="NODATA_VALUES">1 2 3</Item></GDALMetadata>'
    tifffile.imwrite("a.tif", colours, extratags=[(42112, "s", 0, item, True)])
    for name in ("b.tif", "c.tif"):
        tifffile.imwrite(name, terrain())
    tifffile.imwrite("b.tif.msk", np.uint8(255) * ~HOLE)
    band = "<PAMRasterBand><NoDataValue>-9.999E+03</NoDataValue></PAMRasterBand>"
    Path("c.tif.aux.xml").write_text(f"<PAMDataset>{band}</PAMDataset>")
    for found in (missing_in("a.tif")[..., 1], missing_in("b.tif"), missing_in("c.tif")):
        np.testing.assert_array_equal(found, HOLE)


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("values", [np.dstack([terrain("uint8", 0)] * 3), terrain(mark=np.inf)])
def test_a_mask_among_overviews_turns_with_the_picture_and_is_written_again(values, metadata):
    with tifffile.TiffWriter("a.tif") as file:
        file.write(values, metadata=metadata, extratags=[(274, "H", 1, 6)])
        file.write(~HOLE, **MASK)
        file.write(values[::2, ::2], subfiletype=1, metadata=None)
        file.write(~HOLE[::2, ::2], **MASK | {"subfiletype": 5})
    assert fit(data="a.tif") == 0
    with tifffile.TiffFile("fit/reconstruction.tif") as result:
        assert [page.is_mask for page in result.pages] == [False, True]
        np.testing.assert_array_equal(result.pages[1].asarray(), np.rot90(~HOLE, -1))


@pytest.mark.parametrize("masked", [(0, 1, 2), (1,)])
def test_slices_have_masks_of_their_own(masked):
    expected = np.zeros((3, *HOLE.shape), bool)
    with tifffile.TiffWriter("a.tif") as file:
        for i in range(3):
            file.write(SLOPE.astype(np.int16), metadata=None)
            if i in masked:
                expected[i] = np.roll(HOLE, i, axis=1)
                file.write(~expected[i], **MASK)
    assert fit(data="a.tif") == main(["render", "fit"]) == 0
    for name in ("a.tif", "fit/reconstruction.tif", "render.tif"):
        np.testing.assert_array_equal(missing_in(name), expected)


def test_a_fitted_value_never_becomes_the_no_data_value():
    write_with_no_data(terrain("int16", 0) - 60 * ~HOLE * (SLOPE != 60), "0")
    assert fit("--steps", "60", data="a.tif") == main(["render", "fit", "--size", "128"]) == 0
    result = tifffile.imread("render.tif")
    assert {-1, 1} <= set(result.flat)
    np.testing.assert_array_equal(result == 0, HOLE.repeat(4, 0).repeat(4, 1))


def test_a_render_marks_holes_in_every_format_and_at_points():
    write_with_no_data(terrain("int16"), "-9999")
    assert fit(data="a.tif") == 0
    Path("a.tif").unlink()
    np.save("points.npy", [[15.9, 7.9], [16, 7.9], [15.9, 8], [99, 99]])
    for options in (
        ["a.png"],
        ["a.npy", "--crop", "12:20,4:"],
        ["b.npy", "--points", "points.npy"],
    ):
        assert main(["render", "fit", "--out", *options]) == 0
    np.testing.assert_array_equal(np.asarray(Image.open("a.png"))[..., 1], 255 * ~HOLE)
    np.testing.assert_array_equal(np.isnan(np.load("a.npy")), HOLE[4:, 12:20])
    assert np.isnan(np.load("b.npy")).tolist() == [True, False, False, False]


def test_holes_too_ragged_for_a_checkpoint_are_kept_in_blocks(monkeypatch, capsys):
    monkeypatch.setattr(hole_map, "_MAX_STORED_BYTES", 30)
    ragged = HOLE | (np.random.default_rng(0).random(HOLE.shape) < 0.2)
    np.save("a.npy", np.where(ragged, np.nan, SLOPE))
    assert fit(data="a.npy") == main(["render", "fit"]) == 0
    assert "blocks of 2 pixels" in capsys.readouterr().err
    np.testing.assert_array_equal(missing_in("fit/reconstruction.npy"), ragged)
    blocks = ragged.reshape(8, 2, 16, 2).all(axis=(1, 3))
    np.testing.assert_array_equal(missing_in("render.npy"), blocks.repeat(2, 0).repeat(2, 1))


def test_channels_are_fitted_where_others_are_missing():
    values = np.dstack([np.where(X < 16, SLOPE, np.nan), np.where(X < 16, np.nan, -SLOPE)])
    np.save("a.npy", values)
    assert fit("--steps", "100", data="a.npy") == 0
    assert main(["render", "fit"]) == 0
    for name in ("fit/reconstruction.npy", "render.npy"):
        np.testing.assert_allclose(np.load(name), values, atol=4)


def test_samples_without_a_target_change_nothing_but_their_own_predictions():
    table = np.random.default_rng(0).random((100, 3))
    np.save("a.npy", table)
    np.save("b.npy", np.insert(table, [0, 40], [1e9, 1e9, np.nan], axis=0))
    for name in "ab":
        assert fit("--kind", "samples", "--out", name, data=f"{name}.npy") == 0
    whole, holed = (np.load(f"{name}/predictions.npz")["predictions"] for name in "ab")
    np.testing.assert_array_equal(holed, np.insert(whole, [0, 40], np.nan, axis=0))
    assert read_metrics("a")["rmse"] == read_metrics("b")["rmse"]


@pytest.mark.figures
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(16, 32, 1), (16, 32, 3), (5, 16, 32, 1), (512, 2)])
def test_the_comparison_shows_holes_in_a_colour_of_their_own(shape, monkeypatch):
    monkeypatch.setattr("fusefield.tasks.plots.loss_curve", lambda *_: None)
    is_raster = len(shape) > 2
    if is_raster:
        np.save("a.npy", terrain(mark=np.nan)[..., None] * np.ones(shape))
    else:
        targets = np.c_[np.full(512, np.nan), terrain(mark=np.nan).ravel()]
        np.savez("a.npz", inputs=np.c_[X.ravel(), Y.ravel()], targets=targets)
    assert fit("--set", "data.values=log", data="a.npy" if is_raster else "a.npz") == 0
    picture = np.asarray(Image.open("fit/comparison.png").convert("RGB")).astype(int)
    for panel in np.array_split(picture, 3, axis=1):
        assert panel.std() > 5
        assert ((np.abs(panel - [166, 204, 230]).max(axis=-1) < 2).mean() > 0.01) == is_raster


@contextmanager
def broken_run(name, *first_options):
    """Is resumed after the block without those options, and must end as an unbroken one."""
    assert fit("--steps", "8", "--out", "whole", *first_options, data=name) == 0
    with signal_at_step(3, signal.SIGTERM):
        assert fit("--steps", "8", *first_options, data=name) == 143
    yield
    assert fit("--steps", "8", "--resume", data=name) == 0
    (result,) = Path("whole").glob("reconstruction.*")
    assert Path("fit", result.name).read_bytes() == result.read_bytes()


def test_a_run_with_holes_resumes_exactly():
    write_with_no_data(
        np.dstack([terrain(), terrain()[::-1], terrain()]), "-9999", photometric="rgb"
    )
    with broken_run("a.tif"):
        assert read_metrics()["status"] == "interrupted"


def test_a_run_knows_the_kind_of_an_ambiguous_array():
    np.save("a.npy", SLOPE.reshape(-1, 4))
    with broken_run("a.npy", "--kind", "image"):
        assert main(["render", "fit"]) == 0


@pytest.mark.filterwarnings("default::UserWarning")
def test_a_run_that_began_by_fitting_holes_carries_on_so(monkeypatch, capsys):
    write_with_no_data(terrain("uint8", 0), "0")
    read_tiff = tiff.read_tiff

    def read_without_holes(*arguments):
        return replace(read_tiff(*arguments), suffix=".png", header={}, marks=Marks())

    monkeypatch.setattr(tiff, "read_tiff", read_without_holes)
    with broken_run("a.tif"):
        monkeypatch.setattr(tiff, "read_tiff", read_tiff)
    assert "began by fitting the holes" in capsys.readouterr().err
