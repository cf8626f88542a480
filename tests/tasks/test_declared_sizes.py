"""Small files that declare a great size are refused before anything is decoded."""

import io
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers import limits, read_data, read_points
from handmade_files import png


@pytest.fixture(autouse=True)
def _no_decoding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("tifffile.TiffPage.asarray", "imagecodecs.rgbe_decode", "imagecodecs.png_decode"):
        monkeypatch.setattr(name, lambda *_, **__: pytest.fail("it was decoded"))


def assert_refused(name, message):
    with pytest.raises(TaskError, match=message):
        read_data(Path(name))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize(
    ("n_pages", "tags", "message"),
    [
        (1, {"ImageWidth": 40000, "ImageLength": 40000}, "40000x40000 pixels, and the limit is"),
        (1, {"TileWidth": 2**16, "TileLength": 2**16}, "65536x65536 pixels, and the limit is"),
        (1, {"ImageWidth": 9000, "ImageLength": 9000, "SamplesPerPixel": 99}, "9000x9000x1x99"),
        (3, {"ImageWidth": 30000, "ImageLength": 30000}, "30000x30000x3x1 values in only"),
    ],
)
def test_tiff(n_pages, tags, message, dtype):
    values = np.zeros((n_pages, 16, 16), dtype)
    tifffile.imwrite("a.tif", values, tile=(16, 16), photometric="minisblack", metadata=None)
    with tifffile.TiffFile("a.tif", mode="r+") as tiff:
        for page in tiff.pages:
            for name, value in tags.items():
                page.tags[name].overwrite(value)
    assert_refused("a.tif", message)


def test_png_alone_and_within_an_icon():
    huge = png((10**5, 10**5), 16, 2, [])
    Path("a.png").write_bytes(huge)
    assert_refused("a.png", "100000x100000 pixels, and the limit is")
    directory = struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(huge), 22)
    Path("a.ico").write_bytes(directory + huge)
    assert_refused("a.ico", "too many pixels, and the limit is")


@pytest.mark.parametrize("name", ["a.jpg", "a.gif", "a.bmp", "a.webp", "a.ppm"])
def test_other_pictures_up_to_the_limit_and_beyond(name, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 64)
    Image.new("RGB", (8, 8)).save(name)
    assert read_data(Path(name)).size == (8, 8)
    Image.new("RGB", (13, 5)).save(name)
    assert_refused(name, "the limit is 64")


def test_hdr():
    Path("a.hdr").write_bytes(b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 40000 +X 30000\n")
    assert_refused("a.hdr", "30000x40000 pixels, and the limit is")


def test_every_part_of_an_exr(monkeypatch):
    exr = pytest.importorskip("OpenEXR")
    monkeypatch.setattr(limits, "MAX_PIXELS", 64)
    window = {"displayWindow": (np.int32([0, 0]), np.int32([7, 7]))}
    parts = [exr.Part(dict(window), {"Y": np.ones((n, 8), "f")}, f"part {n}") for n in (8, 9)]
    exr.File(parts).write("a.exr")
    assert_refused("a.exr", "8x9 pixels, and the limit is 64")


def test_arrays_that_hold_less_than_they_declare():
    header = io.BytesIO()
    layout = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, layout)
    Path("a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile("a.npz", "w") as archive:
        for name in ("inputs.npy", "targets.npy"):
            archive.writestr(name, header.getvalue())
    for name in ("a.npy", "a.npz"):
        for read in (read_data, read_points):
            with pytest.raises(TaskError, match="takes 4,000,000,000,000 bytes, but has 0"):
                read(Path(name))


def test_a_table_beyond_the_limit_needs_a_file_of_its_size_and_memory(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PIXELS", 1000)
    zeros = np.zeros(10**5)
    np.savez_compressed("a.npz", inputs=zeros, targets=zeros)
    assert_refused("a.npz", "100000x1 values in only")
    np.savez("a.npz", inputs=zeros, targets=zeros)
    assert len(read_data(Path("a.npz")).inputs) == 10**5
    monkeypatch.setattr("fusefield.tasks.readers.limits.memory_bytes", lambda: 10_000)
    assert_refused("a.npz", "800,000 bytes do not fit in memory")
