import gzip
import io
import re
import struct
import sys
import zipfile
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from codec_releases import writes_12_bits
from fusefield.resources import DATA_DIR
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers import read_data
from fusefield.tasks.writers import write_raster
from handmade_files import png

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PALETTE = np.array([[255, 0, 0], [0, 200, 0], [10, 20, 30]], np.uint8)
INDICES = np.array([[0, 1, 2], [2, 2, 1]], np.uint8)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, kind=None):
    return read_data(Path(name), kind).values


def save_and_read(image, name="image.png", **options):
    image.save(name, **options)
    return read(name)


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)


def palette_image():
    image = Image.fromarray(INDICES)
    image.putpalette(PALETTE.tobytes())
    return image


def assert_same(levels, expected):
    np.testing.assert_array_equal(levels, np.atleast_3d(expected), strict=True)


@pytest.mark.parametrize("name", ["image.png", "été 2020.TIF", "IMAGE.PNG"])
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 2), (5, 7, 3), (5, 7, 4), (3, 1), (1, 4, 3)])
def test_grey_and_colour_with_and_without_alpha(shape, name):
    assert_same(save_and_read(Image.fromarray(noise(*shape)), name), noise(*shape))


@pytest.mark.parametrize("name", ["image.png", "image.gif", "image.bmp", "image.tif"])
def test_a_palette_gives_its_colours(name):
    assert_same(save_and_read(palette_image(), name), PALETTE[INDICES])


def test_a_transparent_colour_becomes_alpha():
    alpha = np.where(INDICES == 1, 0, 255).astype(np.uint8)
    rgba = np.dstack([PALETTE[INDICES], alpha])
    assert_same(save_and_read(palette_image(), transparency=1), rgba)
    assert_same(save_and_read(palette_image().convert("RGB"), transparency=(0, 200, 0)), rgba)
    grey = Image.fromarray(INDICES)
    assert_same(save_and_read(grey, transparency=1), np.dstack([INDICES, alpha]))


def test_one_bit_is_black_and_white():
    bits = noise(5, 7) > 127
    assert_same(save_and_read(Image.fromarray(bits)), bits * np.uint8(255))


@pytest.mark.parametrize("name", ["image.jpg", "image.tif"])
def test_cmyk_is_not_taken_for_rgba(name):
    cyan = save_and_read(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), name)
    np.testing.assert_allclose(cyan, np.full((8, 8, 3), [0, 255, 255]), atol=2)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")])
def test_16_bit_grey_keeps_its_bits(name, dtype):
    levels = noise(5, 7, dtype=np.uint16)
    assert_same(save_and_read(Image.fromarray(levels.astype(dtype)), name), levels)


def test_16_bit_tiff_where_white_is_zero():
    levels = noise(5, 7, dtype=np.uint16)
    tags = {ExifTags.Base.PhotometricInterpretation: 0}
    assert_same(save_and_read(Image.fromarray(levels), "a.tif", tiffinfo=tags), 65535 - levels)


@pytest.mark.parametrize(("n_channels", "colour_type"), [(2, 4), (3, 2), (4, 6)])
def test_16_bit_colour_keeps_its_bits(n_channels, colour_type):
    levels = noise(5, 7, n_channels, dtype=np.uint16)
    rows = [row.astype(">u2").tobytes() for row in levels]
    Path("deep.png").write_bytes(png((7, 5), 16, colour_type, rows))
    assert_same(read("deep.png"), levels)


@pytest.mark.parametrize("white", [65535, 1023, 15])
@pytest.mark.parametrize(("magic", "n_channels"), [("P2", 1), ("P3", 3), ("P5", 1), ("P6", 3)])
def test_netpbm_keeps_its_bits(magic, n_channels, white):
    dtype = np.dtype(np.uint16 if white > 255 else np.uint8)
    levels = noise(5, 7, n_channels, dtype=dtype.type) & white
    text = " ".join(map(str, levels.flat)).encode()
    body = text if magic < "P5" else levels.astype(dtype.newbyteorder(">")).tobytes()
    Path("a.ppm").write_bytes(f"{magic}\n# a scan\n7 5\n{white}\n".encode() + body)
    assert_same(read("a.ppm"), (levels / white * np.iinfo(dtype).max).round().astype(dtype))


@pytest.mark.parametrize("bits", [10, 12])
@pytest.mark.parametrize("name", ["a.jp2", "a.avif"])
def test_jpeg_2000_and_avif_keep_their_bits(name, bits):
    if Path(name).suffix not in Image.registered_extensions():
        pytest.skip("this Pillow does not know the format")
    assert save_and_read(Image.fromarray(noise(8, 8, 3)), name).dtype == np.uint8
    deep = noise(8, 8, 3, dtype=np.uint16) >> (16 - bits)
    encode = imagecodecs.avif_encode if name == "a.avif" else imagecodecs.jpeg2k_encode
    Path(name).write_bytes(encode(deep, bitspersample=bits))
    np.testing.assert_allclose(read(name), deep / (2**bits - 1) * 65535, atol=0.51)


def test_sgi_is_read_unless_it_would_lose_bits():
    image = Image.fromarray(noise(8, 8, 3))
    assert_same(save_and_read(image, "a.sgi"), noise(8, 8, 3))
    with pytest.raises(TaskError, match="16 bits per channel are not supported in SGI"):
        save_and_read(image, "a.sgi", bpc=2)


def test_a_texture_of_half_floats_is_not_cut_off_at_white():
    Image.new("RGB", (4, 4)).save("a.dds")
    header = bytearray(Path("a.dds").read_bytes()[:128])
    struct.pack_into("<I4s", header, 80, 4, b"DX10")
    # A BC6H block in the mode with two plain end points, whose 10 bits a channel are all set.
    block = (0b00011 | (2**60 - 1) << 5).to_bytes(16, "little")
    Path("a.dds").write_bytes(header + struct.pack("<5I", 95, 3, 0, 1, 0) + block)
    assert_same(read("a.dds"), np.full((4, 4, 3), 65504, np.float16))


def test_pillows_own_limit_is_lifted_and_put_back(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4)
    assert_same(save_and_read(Image.fromarray(noise(5, 7))), noise(5, 7))
    assert Image.MAX_IMAGE_PIXELS == 4


def test_a_name_that_only_looks_the_same_is_pointed_out():
    Path("\u00e9.JPG").touch()
    with pytest.raises(TaskError, match="No such file.*\u00e9.JPG is there"):
        read("e\u0301.jpg")


def test_webp():
    assert_same(
        save_and_read(Image.fromarray(noise(5, 7, 3)), "a.webp", lossless=True), noise(5, 7, 3)
    )


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    "options", [{}, {"compression": "lzw", "byteorder": ">"}, {"tile": (16, 16)}]
)
def test_deep_colour_tiff(dtype, options):
    values = noise(5, 7, 3, dtype=np.uint16).astype(dtype)
    tifffile.imwrite("a.tif", values, photometric="rgb", **options)
    assert_same(read("a.tif"), values)


def test_deep_tiff_in_planes_and_turned():
    values = noise(5, 7, 3, dtype=np.uint16)
    options = {"planarconfig": "separate", "extratags": [(274, "H", 1, 6)]}
    tifffile.imwrite("a.tif", values.transpose(2, 0, 1), photometric="rgb", **options)
    assert_same(read("a.tif"), np.rot90(values, -1))


def test_deep_cmyk_and_premultiplied_tiff():
    pixel = np.array([[[65535, 0, 0, 0], [0, 0, 0, 16384]]], np.uint16)
    tifffile.imwrite("a.tif", pixel, photometric="separated")
    assert read("a.tif").tolist() == [[[0, 65535, 65535], [49151] * 3]]
    pixel = np.array([[[0, 5000, 13107, 13107]]], np.uint16)
    tifffile.imwrite("a.tif", pixel, photometric="rgb", extrasamples=["assocalpha"])
    assert read("a.tif").tolist() == [[[0, 25000, 65535, 13107]]]


def test_cmyk_tiff_keeps_its_alpha():
    options = {"planarconfig": "contig", "extrasamples": ["unassalpha"]}
    pixel = np.array([[[255, 0, 0, 0, 99]]], np.uint8)
    tifffile.imwrite("a.tif", pixel, photometric="separated", **options)
    assert read("a.tif").tolist() == [[[0, 255, 255, 99]]]


@pytest.mark.parametrize(("photometric", "step"), [("minisblack", 1), ("miniswhite", -1)])
@writes_12_bits
def test_12_bit_tiff_reaches_white_as_a_picture_and_keeps_its_numbers_as_a_volume(
    photometric, step
):
    tifffile.imwrite("a.tif", np.uint16([[0, 4095]]), photometric=photometric, bitspersample=12)
    assert read("a.tif").ravel().tolist() == [0, 65535][::step]
    assert read("a.tif", "volume").ravel().tolist() == [0, 4095][::step]


def write_pages_with_pillow(volume):
    first, *others = map(Image.fromarray, volume)
    first.save("a.tif", save_all=True, append_images=others)


def write_pages_one_by_one(volume):
    for page in volume:
        tifffile.imwrite("a.tif", page, append=True)


@pytest.mark.parametrize("write", [write_pages_with_pillow, write_pages_one_by_one])
@pytest.mark.parametrize("volume", [noise(3, 5, 7, dtype=np.uint16), noise(2, 5, 7, 3)])
def test_pages_are_a_volume_unless_an_image_is_asked_for(write, volume):
    write(volume)
    assert_same(read("a.tif"), volume.reshape(len(volume), 5, 7, -1))
    with pytest.warns(UserWarning, match="only the first is read"):
        assert_same(read("a.tif", "image"), volume[0])


def test_a_microscopes_channels_and_time_series():
    stack = noise(6, 2, 5, 7)
    tifffile.imwrite("a.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    assert_same(read("a.tif"), stack.transpose(0, 2, 3, 1))
    tifffile.imwrite("a.tif", stack, imagej=True, metadata={"axes": "TZYX"})
    assert_same(read("a.tif"), stack[..., None])
    tifffile.imwrite(
        "a.tif", noise(2, 3, 4, 5, 7), photometric="minisblack", metadata={"axes": "ZTCYX"}
    )
    assert_same(read("a.tif"), noise(2, 3, 4, 5, 7).transpose(1, 0, 3, 4, 2))
    tifffile.imwrite("a.tif", noise(2, 2, 2, 5, 7), metadata={"axes": "RTZYX"})
    with pytest.raises(TaskError, match="axes RTZYX"):
        read("a.tif")


def test_a_thumbnail_is_not_a_slice_and_another_page_is_pointed_out():
    tifffile.imwrite("a.tif", noise(5, 7))
    tifffile.imwrite("a.tif", noise(2, 2), append=True, subfiletype=1)
    assert_same(read("a.tif"), noise(5, 7))
    tifffile.imwrite("a.tif", noise(6, 9), append=True)
    with pytest.warns(UserWarning, match="pages of several sizes"):
        assert_same(read("a.tif"), noise(5, 7))


@pytest.mark.parametrize("kept", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("imagej", [False, True])
def test_a_stack_that_breaks_off_is_refused(kept, imagej):
    volume = noise(6, 30, 30)
    tifffile.imwrite("a.tif", volume, imagej=True) if imagej else write_pages_with_pillow(volume)
    whole = Path("a.tif").read_bytes()
    Path("a.tif").write_bytes(whole[: int(len(whole) * kept)])
    with pytest.raises(TaskError, match="cannot read a.tif"):
        read("a.tif")


def test_exr_channels_are_put_in_order_and_others_are_pointed_out():
    exr = pytest.importorskip("OpenEXR")
    planes = noise(5, 3, 7).astype(np.float16) * 16
    names = ["View.Combined.R", "View.Combined.G", "View.Combined.B", "View.Combined.A", "Depth.Z"]
    exr.File({}, dict(zip(names, planes, strict=True))).write("a.exr")
    with pytest.warns(UserWarning, match="holds more"):
        assert_same(read("a.exr"), planes[:4].transpose(1, 2, 0))


def test_exr_without_its_package_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "OpenEXR", None)
    Path("a.exr").write_bytes(b"v/1\x01")
    with pytest.raises(TaskError, match=r'pip install "fusefield\[exr\]"'):
        read("a.exr")


def test_radiance_hdr():
    header = b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y 1 +X 2\n"
    Path("a.HDR").write_bytes(header + bytes([128, 64, 32, 129, 128, 0, 0, 139]))
    np.testing.assert_allclose(read("a.HDR"), [[[1, 0.5, 0.25], [1024, 0, 0]]], rtol=0.02)
    for old, new, cause in ((b"rgbe", b"xyze", "XYZ pixels"), (b"-Y", b"+Y", r"order \+Y \+X")):
        Path("a.HDR").write_bytes(header.replace(old, new) + bytes(8))
        with pytest.raises(TaskError, match=cause):
            read("a.HDR")


@pytest.mark.parametrize(
    ("shape", "kind", "expected"),
    [
        ((5, 7), None, (5, 7, 1)),
        ((5, 7, 3), None, (5, 7, 3)),
        ((5, 7, 3), "volume", (5, 7, 3, 1)),
        ((5, 7, 6), None, (5, 7, 6, 1)),
        ((5, 7, 6), "image", (5, 7, 6)),
        ((5, 7, 6, 2), None, (5, 7, 6, 2)),
        ((500, 4), "image", (500, 4, 1)),
        ((500, 1), None, (500, 1, 1)),
        ((32, 200), None, (32, 200, 1)),
        ((2000, 100), None, (2000, 100, 1)),
        ((64, 64, 16), None, (64, 64, 16, 1)),
        ((128, 128, 20), None, (128, 128, 20, 1)),
        ((8, 64, 64), None, (8, 64, 64, 1)),
        ((1, 20, 30), None, (1, 20, 30, 1)),
        ((3, 20, 30), "volume", (3, 20, 30, 1)),
        ((3, 5, 7, 6), "volume", (3, 5, 7, 6)),
        ((3, 5, 7, 6), "series", (3, 5, 7, 6, 1)),
        ((3, 5, 7, 70), None, (3, 5, 7, 70, 1)),
        ((3, 5, 7, 6, 2), None, (3, 5, 7, 6, 2)),
        ((5, 7, 3), "video", (5, 7, 3, 1)),
    ],
)
def test_an_arrays_shape_chooses_its_kind(shape, kind, expected):
    np.save("a.npy", np.asfortranarray(noise(*shape).astype(">f4")))
    np.testing.assert_array_equal(read("a.npy", kind), noise(*shape).reshape(expected))
    np.savez_compressed("a.npz", anything=noise(*shape))
    np.testing.assert_array_equal(read("a.npz", kind), noise(*shape).reshape(expected))


@pytest.mark.parametrize(
    ("shape", "choice"),
    [
        ((5000, 4), "--kind samples"),
        ((12, 2), "--kind samples"),
        ((500, 30), "--kind samples"),
        ((4, 5000), "a row for each sample"),
        ((3, 20, 30), "--kind image for 3 channels that come first"),
        ((64, 64, 8), "--kind image for 8 channels"),
        ((3, 16, 16, 16), "--kind volume if it has 16 channels"),
        ((20, 32, 32, 32), "--kind series for 20 volumes"),
    ],
)
def test_an_ambiguous_shape_asks_for_the_kind(shape, choice):
    np.save("a.npy", noise(*shape))
    with pytest.raises(TaskError, match=f"ambiguous shape {re.escape(str(shape))}.*{choice}"):
        read("a.npy")


def test_a_tables_last_column_is_its_target():
    np.save("a.npy", noise(50, 4))
    samples = read_data(Path("a.npy"), "samples")
    np.testing.assert_array_equal(samples.inputs, noise(50, 4)[:, :3])
    np.testing.assert_array_equal(samples.targets, noise(50, 4)[:, 3:])


@pytest.mark.parametrize("shape", [(50,), (50, 1), (4, 50), (5, 5, 3)])
def test_samples_need_a_row_each(shape):
    np.save("a.npy", noise(*shape))
    with pytest.raises(TaskError, match="samples must have a row each"):
        read("a.npy", "samples")


def test_channels_that_come_first_are_written_so_too():
    np.save("a.npy", noise(3, 5, 7))
    image = read_data(Path("a.npy"), "image")
    assert_same(image.values, noise(3, 5, 7).transpose(1, 2, 0))
    tiles = np.split(image.values.reshape(-1, 3), [14])
    write_raster(Path("b.npy"), (5, 7, 3), "uint8", tiles, header=image.header)
    assert_same(np.load("b.npy"), noise(3, 5, 7))


def test_samples_may_be_single_columns():
    np.savez_compressed("a.npz", inputs=[1, 2, 3], targets=[True, False, True], notes=[{}])
    samples = read_data(Path("a.npz"))
    assert (samples.inputs.tolist(), samples.targets.tolist()) == ([[1], [2], [3]], [[1], [0], [1]])


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (np.array([[{}, 1]]), "pickled Python objects"),
        (np.array([[np.nan, 1], [np.nan, np.inf]]), "has 1 infinite value among its 4"),
        (np.zeros((2, 2), complex), "complex128, but must be real numbers"),
        (np.zeros((0, 4)), "nothing in its array"),
        (np.zeros(4), "shape (4,), but must be"),
        (np.zeros((1, 1, 2, 2, 70)), "last axis counts channels"),
        ({"x": [1], "y": [2]}, "the arrays inputs and targets, but holds x, y"),
        ({"inputs": [{}], "targets": [2]}, "pickled Python objects"),
        ({"inputs": [1, np.nan], "targets": [2, 3]}, "1 NaN among its 2 inputs"),
        ({"inputs": [1, 2], "targets": [np.nan] * 2}, "no valid value"),
        (np.full((2, 2), np.nan), "no valid value"),
        ({"inputs": np.zeros((2, 5)), "targets": np.zeros(5)}, "one row for each sample"),
        ({"inputs": ["a"], "targets": [2]}, "the type of its inputs is <U1"),
    ],
)
def test_bad_arrays_name_the_cause(contents, message):
    with Path("a").open("wb") as file:
        np.savez(file, **contents) if isinstance(contents, dict) else np.save(file, contents)
    with pytest.raises(TaskError, match=re.escape(message)):
        read("a")


@pytest.mark.parametrize("orientation", range(9))
@pytest.mark.parametrize("name", ["image.jpg", "image.png", "image.tif"])
def test_exif_orientation_is_applied_once(name, orientation):
    image = Image.fromarray(noise(5, 7, 3)) if name == "image.jpg" else palette_image()
    unturned = Image.fromarray(save_and_read(image, name))
    exif = unturned.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    expected = np.asarray(ImageOps.exif_transpose(unturned))
    assert_same(save_and_read(image, name, exif=exif), expected)


@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("SPIDER", "F"), ("DDS", "RGB"), ("ICO", "RGB"), ("TGA", "LA"), ("PCX", "L")],
)
def test_rarer_formats_keep_their_pixels(image_format, mode):
    image = Image.fromarray(noise(16, 16, 4)).convert(mode)
    image.save("picture", image_format)
    assert_same(read("picture"), np.asarray(image))


def test_a_table_by_name_is_still_a_picture_by_its_contents():
    Image.fromarray(noise(5, 7)).save("a.csv", "PNG")
    assert_same(read("a.csv"), noise(5, 7))


def zipped(*names):
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        for name in names:
            archive.writestr(name, "words")
    return contents.getvalue()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"%PDF-1.4\n", "the format PDF, which Fusefield does not read"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "the format HDF5"),
        (gzip.compress(b"1,2"), "an archive .*unpack it"),
        (zipped("a.png"), "an archive .*unpack it"),
        (zipped("[Content_Types].xml", "xl/workbook.xml"), "a spreadsheet .*as CSV"),
        (imagecodecs.jpeg8_encode(noise(8, 8, dtype=np.uint16) >> 4, bitspersample=12), "variant"),
        (b"some words", "not one that Fusefield knows"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_intact_file_of_another_format_is_not_called_damaged(contents, message):
    Path("a").write_bytes(contents)
    with pytest.raises(TaskError, match=message) as error:
        read("a")
    assert "damaged" not in str(error.value)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_refused(image_format, kept):
    whole = io.BytesIO()
    Image.fromarray(noise(64, 64, 3)).save(whole, image_format)
    Path("cut").write_bytes(whole.getvalue()[: int(whole.tell() * kept)])
    with pytest.raises(TaskError, match=r"^cannot read cut: \w[^\n]+$"):
        read("cut")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(("a.png", noise(3, 4, n, dtype=t)) for n in (1, 2, 3, 4) for t in (np.uint8, np.uint16)),
        ("a.png", noise(3, 1, 1)),
        *(("a.TIF", noise(3, 4, n).astype(np.float32)) for n in (1, 2, 3, 4, 6)),
        *(("a.tif", noise(4, 5, 3, n).astype(np.int16)) for n in (1, 2, 3)),
        ("a.npy", noise(4, 3, 5, 2).astype(np.float64)),
        *(("a.exr", noise(3, 4, n).astype(np.float32)) for n in (1, 2, 3, 4)),
    ],
)
def test_what_is_written_in_tiles_reads_back(name, values):
    if name == "a.exr":
        pytest.importorskip("OpenEXR")
    tiles = (part.reshape(-1, values.shape[-1]) for part in (values[:2], values[2:]))
    write_raster(Path(name), values.shape, values.dtype.name, tiles)
    assert_same(read(name), values)


def test_the_colour_profile_is_kept():
    profile = read_data(DATA_DIR / "astronaut.png").icc_profile
    write_raster(Path("a.png"), (1, 1, 3), "uint8", [noise(1, 3)], profile)
    with Image.open("a.png") as copy, Image.open(DATA_DIR / "astronaut.png") as original:
        assert copy.info["icc_profile"] == original.info["icc_profile"]
