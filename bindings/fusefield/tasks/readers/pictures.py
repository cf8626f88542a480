"""The formats that Pillow knows, read as a viewer shows them."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Raster
from fusefield.tasks.readers import colours, deep_pictures, limits, png

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION_TAG = 274
_PIXELS_PER_STRIP = 2**20
# Pillow's pixel formats, and the 8-bit format that each is converted to.
_EIGHT_BIT_MODES = {
    **dict.fromkeys(["1", "L"], "L"),
    "LA": "LA",
    **dict.fromkeys(["P", "RGB", "RGBX", "CMYK", "YCbCr", "LAB"], "RGB"),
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
    survey = png.survey(file) if file.read(len(png.SIGNATURE)) == png.SIGNATURE else None
    with _opened(file) as image:
        n_frames = getattr(image, "n_frames", 1)
        if n_frames > 1 and image.format != "MPO":  # a camera's further frames are previews
            warn_about_frames(path, n_frames)
        if survey and not survey.suits_pillow:
            values: Array | None = png.decode(file)
        elif image.format == "PPM":
            values = _deep_netpbm(image, file)
        else:
            values = deep_pictures.read_deep(image, file)
        values = _turned(_pixels(image) if values is None else values, image)
        # The profile of converted colours does not describe the values.
        icc_profile = None if image.mode in ("CMYK", "LAB") else image.info.get("icc_profile")
    header = survey.header if survey else {}
    is_radiance = values.dtype == np.float16  # of a texture
    return Raster(values, suffix_for(values), icc_profile, is_radiance, header)


def first_frame(file: BinaryIO) -> Array:
    with _opened(file) as image:
        return _turned(_pixels(image), image)


def upright(values: Array, orientation: object) -> Array:
    """A view of (..., height, width, channels)."""
    swap, reversed_axes = _ORIENTATIONS.get(orientation, (False, ()))
    return np.flip(values.swapaxes(-3, -2) if swap else values, reversed_axes)


def suffix_for(values: Array) -> str:
    fits_png = values.ndim == 3 and values.shape[-1] <= 4 and colours.has_levels(values)
    return ".png" if fits_png else ".tif"


def warn_about_frames(path: Path, n_frames: int) -> None:
    warnings.warn(f"{path} has {n_frames} frames, and only the first is read", stacklevel=1)


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Image]:
    from PIL import Image, UnidentifiedImageError

    # Pillow refuses twice its limit, and also asks about the pictures within an icon or a GIF.
    usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS // 2
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(file) as image:
                yield image
    except Image.DecompressionBombError:
        raise ValueError(
            f"it has too many pixels, and the limit is {limits.MAX_PIXELS:,}"
        ) from None
    except UnidentifiedImageError:
        raise ValueError(
            "it is damaged or in an unknown format; the known ones are PNG, JPEG, TIFF, WebP and"
            " the like, EXR, HDR, .npy, and .npz with the arrays inputs and targets"
        ) from None
    finally:
        Image.MAX_IMAGE_PIXELS = usual_limit


def _turned(values: Array, image: Image) -> Array:
    """To be asked after loading, because the TIFF decoder turns the picture and drops the tag."""
    return upright(values, image.getexif().get(ORIENTATION_TAG))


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


def _pixels(image: Image) -> Array:
    """Copied a strip at a time, because converting the whole takes three times the memory."""
    image.load()
    profile = image.info.get("icc_profile")
    has_ink_profile = image.mode == "CMYK" and colours.describes_inks(profile)
    mode = None if has_ink_profile else _mode_to_read(image)
    n_rows = max(1, _PIXELS_PER_STRIP // image.width)
    values = None
    for top in range(0, image.height, n_rows):
        strip = image.crop((0, top, image.width, min(top + n_rows, image.height)))
        rows = np.atleast_3d(np.asarray(strip.convert(mode) if mode else strip))
        if values is None:
            values = np.empty((image.height, *rows.shape[1:]), rows.dtype.name)
        values[top : top + n_rows] = rows
    assert values is not None
    return colours.from_inks(values, profile) if has_ink_profile else values


def _mode_to_read(image: Image) -> str | None:
    if image.mode.startswith(("I", "F")):
        return None
    if image.mode not in _EIGHT_BIT_MODES:
        raise ValueError(f"its {image.mode} pixels are not supported; save it as RGB")
    mode = _EIGHT_BIT_MODES[image.mode]
    return mode.removesuffix("A") + "A" if image.has_transparency_data else mode
