"""The formats that Pillow knows, read as a viewer shows them."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Raster

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 2**30
ORIENTATION_TAG = 274
_PIXELS_PER_STRIP = 2**20
_PNG_BIT_DEPTH_OFFSET = 24
_HEADER_BYTES = 2**20
_DEEP_HEADERS = {
    "AVIF": rb"av1C\x81.[\x40-\x7f\xc0-\xff]",  # the flag high_bitdepth
    "DDS": rb"\A.{84}DX10.{40}[\x5f\x60]\x00",  # BC6H, which holds half floats
    "JPEG2000": rb"\xff\x4f\xff\x51.{38}[\x08-\x25\x88-\xa5]",  # the first channel's bits, less one
    "SGI": rb"\A...\x02",  # bytes per channel
}
# Pillow's pixel formats, and the 8-bit format that each is converted to.
_EIGHT_BIT_MODES = {
    **dict.fromkeys(["1", "L"], "L"),
    "LA": "LA",
    **dict.fromkeys(["P", "RGB", "RGBX", "CMYK", "YCbCr"], "RGB"),
    **dict.fromkeys(["PA", "RGBA"], "RGBA"),
}
# EXIF orientation: whether to swap rows with columns, and the axes to reverse after that.
_ORIENTATIONS: dict[object, tuple[bool, tuple[int, ...]]] = {
    2: (False, (-2,)),
    3: (False, (-3, -2)),
    4: (False, (-3,)),
    5: (True, ()),
    6: (True, (-2,)),
    7: (True, (-3, -2)),
    8: (True, (-3,)),
}


def read_picture(file: BinaryIO, path: Path) -> Raster:
    with _opened(file) as image:
        n_frames = getattr(image, "n_frames", 1)
        if n_frames > 1 and image.format != "MPO":  # a camera's further frames are previews
            warn_about_frames(path, n_frames)
        values = _deep_netpbm(image, file) if image.format == "PPM" else None
        if values is None:
            image.load()
            values = _deep_png(file) if _is_deep_png(image, file) else _pixels(image)
        if values.itemsize == 1 and _stores_more_than_8_bits(image, file):
            warnings.warn(
                f"{path} has more than 8 bits per channel, but {image.format} is read at 8;"
                " PNG and TIFF keep them",
                stacklevel=1,
            )
        # Asked after loading, because the TIFF decoder turns the picture itself and drops the tag.
        orientation = image.getexif().get(ORIENTATION_TAG)
        # A CMYK profile does not describe the converted values.
        icc_profile = None if image.mode == "CMYK" else image.info.get("icc_profile")
    return Raster(upright(values, orientation), suffix_for(values), icc_profile)


def upright(values: Array, orientation: object) -> Array:
    """A view of (..., height, width, channels)."""
    swap, reversed_axes = _ORIENTATIONS.get(orientation, (False, ()))
    return np.flip(values.swapaxes(-3, -2) if swap else values, reversed_axes)


def suffix_for(values: Array) -> str:
    fits_png = values.ndim == 3 and values.shape[-1] <= 4 and has_levels(values)
    return ".png" if fits_png else ".tif"


def has_levels(values: Array) -> bool:
    """Whether the type itself says what is black and what is white."""
    return values.dtype.name in ("uint8", "uint16")


def warn_about_frames(path: Path, n_frames: int) -> None:
    warnings.warn(f"{path} has {n_frames} frames, and only the first is read", stacklevel=1)


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Image]:
    from PIL import Image, UnidentifiedImageError

    # Pillow's own limit is below the size of a phone's photograph.
    usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    try:
        with Image.open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"it has {image.width}x{image.height} pixels, and the limit is {MAX_PIXELS:,}"
                )
            yield image
    except UnidentifiedImageError:
        raise ValueError(
            "it is damaged or in an unknown format; the known ones are PNG, JPEG, TIFF, WebP and"
            " the like, EXR, HDR, .npy, and .npz with the arrays inputs and targets"
        ) from None
    finally:
        Image.MAX_IMAGE_PIXELS = usual_limit


def _is_deep_png(image: Image, file: BinaryIO) -> bool:
    """Whether Pillow would drop the lower 8 bits, or the transparency of a 16-bit grey."""
    if image.format != "PNG" or (image.mode.startswith("I") and "transparency" not in image.info):
        return False
    file.seek(_PNG_BIT_DEPTH_OFFSET)
    return file.read(1) == bytes([16])


def _deep_png(file: BinaryIO) -> Array:
    import imagecodecs

    file.seek(0)
    return np.atleast_3d(imagecodecs.png_decode(file.read()))


def _deep_netpbm(image: Image, file: BinaryIO) -> Array | None:
    """Pillow keeps 16 bits only of grey, so colour is read as a grey of thrice the width."""
    decoder, _, offset, arguments = image.tile[0]  # type: ignore[attr-defined]
    if image.mode == "I":
        return _pixels(image).astype(np.uint16)
    if image.mode != "RGB" or decoder == "raw" or (white := arguments[-1]) < 256:
        return None
    magic = "P2" if decoder == "ppm_plain" else "P5"
    header = f"{magic} {3 * image.width} {image.height} {white}\n"
    file.seek(offset)
    with _opened(io.BytesIO(header.encode() + file.read())) as grey:
        return _pixels(grey).astype(np.uint16).reshape(image.height, image.width, 3)


def _stores_more_than_8_bits(image: Image, file: BinaryIO) -> bool:
    """Pillow does not tell, so this looks at the header."""
    if image.format not in _DEEP_HEADERS:
        return False
    file.seek(0)
    return bool(re.search(_DEEP_HEADERS[image.format], file.read(_HEADER_BYTES), re.DOTALL))


def _pixels(image: Image) -> Array:
    """Copied a strip at a time, because converting the whole takes three times the memory."""
    mode = _mode_to_read(image)
    n_rows = max(1, _PIXELS_PER_STRIP // image.width)
    values = None
    for top in range(0, image.height, n_rows):
        strip = image.crop((0, top, image.width, min(top + n_rows, image.height)))
        rows = np.atleast_3d(np.asarray(strip.convert(mode) if mode else strip))
        if values is None:
            values = np.empty((image.height, *rows.shape[1:]), rows.dtype.name)
        values[top : top + n_rows] = rows
    assert values is not None
    return values


def _mode_to_read(image: Image) -> str | None:
    if image.mode.startswith(("I", "F")):
        return None
    if image.mode not in _EIGHT_BIT_MODES:
        raise ValueError(f"its {image.mode} pixels are not supported; save it as RGB")
    mode = _EIGHT_BIT_MODES[image.mode]
    return mode.removesuffix("A") + "A" if image.has_transparency_data else mode
