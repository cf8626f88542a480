import io
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from fusefield.resources import DATA_DIR
from fusefield.tasks.errors import TaskError
from fusefield.tasks.image_files import Picture, encode_png, read_picture

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PALETTE = np.array([[255, 0, 0], [0, 200, 0], [10, 20, 30]], np.uint8)
INDICES = np.array([[0, 1, 2], [2, 2, 1]], np.uint8)


@pytest.fixture
def save_and_read(tmp_path):
    def run(image, name="image.png", **options):
        image.save(tmp_path / name, **options)
        return read_picture(tmp_path / name).levels

    return run


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(np.iinfo(dtype).max + 1, size=shape, dtype=dtype)


def palette_image():
    image = Image.fromarray(INDICES)
    image.putpalette(PALETTE.tobytes())
    return image


def assert_same(levels, expected):
    np.testing.assert_array_equal(levels, np.atleast_3d(expected), strict=True)


@pytest.mark.parametrize("name", ["image.png", "été 2020.TIF"])
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 2), (5, 7, 3), (5, 7, 4), (3, 1), (1, 4, 3)])
def test_grey_and_colour_with_and_without_alpha(save_and_read, shape, name):
    assert_same(save_and_read(Image.fromarray(noise(*shape)), name), noise(*shape))


@pytest.mark.parametrize("name", ["image.png", "image.gif", "image.bmp", "image.tif"])
def test_a_palette_gives_its_colours(save_and_read, name):
    assert_same(save_and_read(palette_image(), name), PALETTE[INDICES])


def test_a_transparent_colour_becomes_alpha(save_and_read):
    alpha = np.where(INDICES == 1, 0, 255).astype(np.uint8)
    rgba = np.dstack([PALETTE[INDICES], alpha])
    assert_same(save_and_read(palette_image(), transparency=1), rgba)
    assert_same(save_and_read(palette_image().convert("RGB"), transparency=(0, 200, 0)), rgba)
    grey = Image.fromarray(INDICES)
    assert_same(save_and_read(grey, transparency=1), np.dstack([INDICES, alpha]))


def test_one_bit_is_black_and_white(save_and_read):
    bits = noise(5, 7) > 127
    assert_same(save_and_read(Image.fromarray(bits)), bits * np.uint8(255))


@pytest.mark.parametrize("name", ["image.jpg", "image.tif"])
def test_cmyk_is_not_taken_for_rgba(save_and_read, name):
    cyan = save_and_read(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), name)
    np.testing.assert_allclose(cyan, np.full((8, 8, 3), [0, 255, 255]), atol=2)


@pytest.mark.parametrize(("name", "dtype"), [("a.png", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")])
def test_16_bit_grey_keeps_its_bits(save_and_read, name, dtype):
    levels = noise(5, 7, dtype=np.uint16)
    assert_same(save_and_read(Image.fromarray(levels.astype(dtype)), name), levels)


def test_16_bit_tiff_where_white_is_zero(save_and_read):
    levels = noise(5, 7, dtype=np.uint16)
    tags = {ExifTags.Base.PhotometricInterpretation: 0}
    assert_same(save_and_read(Image.fromarray(levels), "a.tif", tiffinfo=tags), 65535 - levels)


def test_16_bit_colour_is_read_at_8_bits_with_a_warning(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    levels = noise(5, 7, 3, dtype=np.uint16)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels)
    (tmp_path / "deep.png").write_bytes(  # Pillow cannot write such a file
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR" + struct.pack(">IIBBBBB", 7, 5, 16, 2, 0, 0, 0))
        + chunk(b"IDAT" + zlib.compress(rows))
        + chunk(b"IEND")
    )
    with pytest.warns(UserWarning, match=r"deep\.png has 16-bit colour"):
        assert_same(read_picture(tmp_path / "deep.png").levels, (levels >> 8).astype(np.uint8))


@pytest.mark.parametrize("orientation", range(9))
@pytest.mark.parametrize("name", ["image.jpg", "image.png", "image.tif"])
def test_exif_orientation_is_applied_once(save_and_read, name, orientation):
    image = Image.fromarray(noise(5, 7, 3)) if name == "image.jpg" else palette_image()
    unturned = Image.fromarray(save_and_read(image, name))
    exif = unturned.getexif()
    exif[ExifTags.Base.Orientation] = orientation
    expected = np.asarray(ImageOps.exif_transpose(unturned))
    assert_same(save_and_read(image, name, exif=exif), expected)


@pytest.mark.parametrize("name", ["frames.gif", "frames.png", "frames.tif"])
def test_further_frames_are_left_out_with_a_warning(save_and_read, name):
    first, second = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    with pytest.warns(UserWarning, match="has 2 frames"):
        levels = save_and_read(first, name, save_all=True, append_images=[second])
    assert_same(levels, np.asarray(first))


@pytest.mark.parametrize(("dtype", "kind"), [(np.float32, "floating-point"), (np.int32, "signed")])
def test_values_without_a_known_range_are_refused(save_and_read, dtype, kind):
    with pytest.raises(TaskError, match=rf"image\.tif: its {kind}.* not supported"):
        save_and_read(Image.fromarray(noise(5, 7).astype(dtype)), "image.tif")


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "TIFF", "WEBP"])
@pytest.mark.parametrize("kept", [0, 0.001, 0.5])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_truncated_file_is_refused(tmp_path, image_format, kept):
    whole = io.BytesIO()
    Image.fromarray(noise(64, 64, 3)).save(whole, image_format)
    (tmp_path / "cut").write_bytes(whole.getvalue()[: int(whole.tell() * kept)])
    with pytest.raises(TaskError, match=r"^cannot read the image .*cut: \w[^\n]+$"):
        read_picture(tmp_path / "cut")


@pytest.mark.parametrize(
    "levels",
    [noise(3, 4, n) for n in (1, 2, 3, 4)] + [noise(1, 1, 1), noise(4, 3, 1, dtype=np.uint16)],
)
def test_a_written_png_reads_back(tmp_path, levels):
    (tmp_path / "out.png").write_bytes(encode_png(Picture(levels)))
    assert_same(read_picture(tmp_path / "out.png").levels, levels)


def test_the_colour_profile_is_kept():
    png = encode_png(read_picture(DATA_DIR / "astronaut.png"))
    with Image.open(io.BytesIO(png)) as copy, Image.open(DATA_DIR / "astronaut.png") as original:
        assert copy.info["icc_profile"] == original.info["icc_profile"]
