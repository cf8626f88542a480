"""Transparency and colour are read as they are meant, and mean the same in a reconstruction."""

import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from commands import fit, workspace  # noqa: F401
from fusefield.cli import main
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers import read_data
from handmade_files import png, profile_of_grey_inks, subsampled_exr

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NOISE = np.random.default_rng(0).integers(256, size=(6, 8, 4), dtype=np.uint8)


def read(name):
    return read_data(Path(name)).values


@pytest.mark.parametrize(
    ("depth", "row"), [(1, b"\x40"), (2, b"\x30"), (4, b"\x0f"), (8, b"\0\xff")]
)
def test_a_transparent_grey_of_any_depth(depth, row):
    Path("a.png").write_bytes(png((2, 1), depth, 0, [row], tRNS=struct.pack(">H", 2**depth - 1)))
    assert read("a.png").tolist() == [[[0, 255], [255, 0]]]


SOUND_PNG = png((1, 1), 8, 0, [b"\7"])


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (SOUND_PNG[:-16] + bytes(4) + SOUND_PNG[-12:], "IDAT fails its checksum"),
        (SOUND_PNG[:33] + SOUND_PNG[-12:], "no pixel data"),
        (png((1, 1), 3, 2, []), "no colour type 2 of 3 bits"),
    ],
)
def test_a_damaged_png_names_the_cause(contents, cause):
    Path("a.png").write_bytes(contents)
    with pytest.raises(TaskError, match=cause):
        read("a.png")


def test_a_pngs_gamma_is_kept():
    Path("a.png").write_bytes(png((1, 1), 8, 0, [b"\7"], gAMA=struct.pack(">I", 250_000)))
    assert fit(data="a.png") == main(["render", "fit", "--size", "3"]) == 0
    for name in ("fit/reconstruction.png", "render.png"):
        with Image.open(name) as image:
            assert image.info["gamma"] == 2.5


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_cmyk_follows_its_profile(dtype):
    white = np.iinfo(dtype).max
    inks = np.array([[[0, 0, 0, 0], [white, 0, 0, 0], [0, 0, 0, white]]], dtype)
    tifffile.imwrite("a.tif", inks, photometric="separated", iccprofile=profile_of_grey_inks())
    picture = read_data(Path("a.tif"))
    greys = np.repeat([[[1], [0.468], [0]]], 3, axis=2)  # a lightness of 50 is 0.468 in sRGB
    np.testing.assert_allclose(picture.values / white, greys, atol=0.01)
    assert picture.icc_profile is None


@pytest.mark.parametrize("bits", [8, 16])
def test_lab_becomes_srgb(bits):
    white, unit = 2**bits - 1, 2 ** (bits - 8)
    lab = np.array([[[100, 0, 0], [50, 0, 0], [54.29, 80.81, 69.89], [46.28, -47.55, 48.59]]])
    stored = (lab * [white / 100, unit, unit]).round().astype(int).astype(f"uint{bits}")
    tifffile.imwrite("a.tif", stored, photometric="cielab")
    expected = [[[255, 255, 255], [119, 119, 119], [255, 0, 0], [0, 128, 0]]]
    np.testing.assert_allclose(read("a.tif") / white * 255, expected, atol=2)


def test_ycbcr_becomes_rgb():
    tifffile.imwrite("a.tif", np.uint8([[[76, 85, 255]]]), photometric="ycbcr", subsampling=(1, 1))
    np.testing.assert_allclose(read("a.tif"), [[[255, 0, 0]]], atol=1)


def test_a_compression_that_pillow_lacks(capfd):
    tifffile.imwrite("a.tif", NOISE[..., :3], compression="webp")
    np.testing.assert_array_equal(read("a.tif"), NOISE[..., :3])
    assert not capfd.readouterr().err


@pytest.mark.parametrize(
    ("dtype", "photometric", "extras"),
    [
        ("uint8", "rgb", (0,)),  # such as infrared
        ("uint16", "minisblack", (0, 0, 0)),
        ("float32", "rgb", (1,)),  # premultiplied
        ("float32", "miniswhite", ()),
    ],
)
def test_a_tiffs_channels_keep_their_meaning(dtype, photometric, extras):
    values = NOISE.astype(dtype) if extras else NOISE[..., 0].astype(dtype)
    tifffile.imwrite("a.tif", values, photometric=photometric, extrasamples=extras or None)
    np.testing.assert_array_equal(read("a.tif").squeeze(), values)
    assert fit(data="a.tif") == 0
    with tifffile.TiffFile("fit/reconstruction.tif") as tiff:
        page = tiff.pages.first
        assert (page.photometric.name.lower(), page.extrasamples) == (photometric, extras)


def test_pages_keep_their_order_and_their_own_palettes():
    for shade, compression in enumerate([None, "zlib", None, "zlib"], start=1):
        colours = np.full((3, 256), 2570 * shade, np.uint16)
        options = {"colormap": colours, "compression": compression, "metadata": None}
        tifffile.imwrite("a.tif", NOISE[..., 0], append=True, **options)
    assert read("a.tif")[:, 0, 0, 0].tolist() == [10, 20, 30, 40]


def test_a_thumbnail_may_come_first():
    tifffile.imwrite("a.tif", NOISE[:2, :2], subfiletype=1, metadata=None)
    tifffile.imwrite("a.tif", NOISE, append=True, metadata=None)
    np.testing.assert_array_equal(read("a.tif"), NOISE)


@pytest.mark.parametrize(
    ("chromaticities", "weights"),
    [(None, [0.2126, 0.7152, 0.0722]), ((1, 0, 0, 1, 0, 0, 1 / 3, 1 / 3), [0, 1, 0])],
)
def test_luminance_and_chroma_become_rgb(chromaticities, weights):
    pytest.importorskip("OpenEXR")
    y, x = np.minimum(np.mgrid[:4, :6].T, [2, 4]).T  # flat beyond the last sample of chroma
    red, blue = 1 + x / 4, 1 - y / 4
    ratios = np.dstack([red, (1 - weights[0] * red - weights[2] * blue) / weights[1], blue])
    luminance = NOISE[:4, :6, 0] / np.float32(255)
    chroma = {"RY": np.float32(red[::2, ::2] - 1), "BY": np.float32(blue[::2, ::2] - 1)}
    Path("a.exr").write_bytes(subsampled_exr({"Y": luminance} | chroma, chromaticities))
    np.testing.assert_allclose(read("a.exr"), luminance[..., None] * ratios, atol=1e-3)


def test_an_exrs_windows_primaries_and_channel_names_are_kept():
    exr = pytest.importorskip("OpenEXR")
    attributes = {
        "dataWindow": (np.int32([3, -2]), np.int32([10, 3])),
        "displayWindow": (np.int32([0, 0]), np.int32([19, 9])),
        "chromaticities": (0.75, 0.25, 0.0, 1.0, 0.125, 0.0, 0.25, 0.25),
        "pixelAspectRatio": 1.5,
    }
    exr.File(dict(attributes), {"Z": NOISE[..., 0].astype("f")}).write("a.exr")
    assert fit(data="a.exr") == main(["render", "fit", "--size", "16"]) == 0
    reconstruction = exr.File("fit/reconstruction.exr")
    assert list(reconstruction.channels()) == ["Z"]
    for name, value in attributes.items():
        np.testing.assert_array_equal(reconstruction.header()[name], value)
    enlarged = exr.File("render.exr")
    assert enlarged.header()["chromaticities"] == attributes["chromaticities"]
    np.testing.assert_array_equal(enlarged.header()["displayWindow"], [[0, 0], [15, 11]])


def test_a_deep_exr_is_refused():
    exr = pytest.importorskip("OpenEXR")
    samples = np.empty((1, 1), object)
    samples[0, 0] = np.float32([1, 2])
    header = {"type": exr.deepscanline, "compression": exr.ZIPS_COMPRESSION}
    exr.File(header, {"Z": samples}).write("a.exr")
    with pytest.raises(TaskError, match="deep pixels"):
        read("a.exr")
