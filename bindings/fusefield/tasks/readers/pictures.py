"""Pictures and animations, which imageio decodes through Pillow, as a viewer shows them."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import filetype
import numpy as np

from fusefield.tasks.data import Array, Raster
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.readers import colours, deep_pictures, formats, frames, limits, png

if TYPE_CHECKING:
    from PIL.Image import Image

ORIENTATION_TAG = 274
# The further frames of other formats are previews, layers or other sizes.
_ANIMATIONS = ("GIF", "PNG", "WEBP", "AVIF", "FLI")
# imageio seeks, which SPIDER refuses, and takes the mode that an ICNS has before it is loaded.
_BEYOND_IMAGEIO = ("SPIDER", "ICNS")
_ONLY_RECOGNISED = ("BUFR", "GRIB", "HDF5", "MPEG")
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


def read_picture(file: BinaryIO, kind: str | None) -> Raster:
    survey = png.survey(file) if file.read(len(png.SIGNATURE)) == png.SIGNATURE else None
    header = survey.header if survey else {}
    with _opened(file) as image:
        # The profile of converted colours does not describe the values.
        icc_profile = None if image.mode in ("CMYK", "LAB") else image.info.get("icc_profile")
        is_animated = image.format in _ANIMATIONS and getattr(image, "n_frames", 1) > 1
        is_animated = is_animated and kind != "image"
        if survey and not survey.suits_pillow:
            values: Array | None = png.decode(file, is_animated)
        elif image.format == "PPM":
            values = _deep_netpbm(image, file)
        else:
            values = deep_pictures.read_deep(image, file, is_animated)
        if is_animated:
            values, seconds = _animation(image, file, values)
            geometry = Geometry("XYT", seconds=seconds)
            return Raster(values, ".tif", icc_profile, geometry=geometry, is_video=True)
        if values is None:
            values = _still(image, file)
        else:
            values = upright(values, image.getexif().get(ORIENTATION_TAG))
    is_radiance = values.dtype == np.float16  # of a texture
    return Raster(values, suffix_for(values), icc_profile, is_radiance, header)


def first_frame(file: BinaryIO) -> Array:
    with _opened(file) as image:
        return _still(image, file)


def upright(values: Array, orientation: object) -> Array:
    """A view of (..., height, width, channels)."""
    swap, reversed_axes = _ORIENTATIONS.get(orientation, (False, ()))
    return np.flip(values.swapaxes(-3, -2) if swap else values, reversed_axes)


def suffix_for(values: Array) -> str:
    fits_png = values.ndim == 3 and values.shape[-1] <= 4 and colours.has_levels(values)
    return ".png" if fits_png else ".tif"


class _Lent:
    """A file that stays open when its borrower closes it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def close(self) -> None:
        pass


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Image]:
    """For its header alone, of which imageio tells too little."""
    from PIL import Image, UnidentifiedImageError

    # Pillow refuses twice its limit, and also asks about the pictures within an icon or a GIF.
    usual_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, limits.MAX_PIXELS // 2
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            with Image.open(file) as image:
                if image.format in _ONLY_RECOGNISED:
                    raise formats.unsupported(b" ", image.format)
                yield image
    except Image.DecompressionBombError:
        raise ValueError(
            f"it has too many pixels, and the limit is {limits.MAX_PIXELS:,}"
        ) from None
    except UnidentifiedImageError:
        raise _unidentified(file) from None
    finally:
        Image.MAX_IMAGE_PIXELS = usual_limit


def _unidentified(file: BinaryIO) -> ValueError:
    from PIL import Image

    file.seek(0)
    start = file.read(formats.START_BYTES)
    found = filetype.image_match(start)
    if name := found and Image.registered_extensions().get(f".{found.extension}"):
        return ValueError(f"it is incomplete, or a variant of {name} that is not supported")
    return formats.unsupported(start)


def _decoder(file: BinaryIO) -> Any:
    import imageio.v3 as iio

    file.seek(0)
    return iio.imopen(cast(BinaryIO, _Lent(file)), "r", plugin="pillow")


def _still(image: Image, file: BinaryIO) -> Array:
    if image.format in _BEYOND_IMAGEIO:
        image.load()
        return np.atleast_3d(np.array(image.convert(_mode_to_read(image) or image.mode)))
    profile = image.info.get("icc_profile")
    has_ink_profile = image.mode == "CMYK" and colours.describes_inks(profile)
    mode, index = None if has_ink_profile else _mode_to_read(image), image.tell()
    with _decoder(file) as decoder:
        values = np.atleast_3d(decoder.read(index=index, mode=mode))
        # After reading, because the TIFF decoder turns the picture and drops the tag. imageio's
        # own turning mirrors the wrong axis of a palette's colours.
        orientation = decoder.metadata(index=index, exclude_applied=False).get("Orientation")
    values = values.astype(values.dtype.name, copy=False)
    return upright(colours.from_inks(values, profile) if has_ink_profile else values, orientation)


def _animation(image: Image, file: BinaryIO, deep: Array | None) -> tuple[Array, float | None]:
    """Also returns the mean seconds of a frame. `deep` are the frames, if Pillow would cut them."""
    # An animated PNG may begin with a picture for viewers that cannot play it.
    numbers = range(bool(image.info.get("default_image")), getattr(image, "n_frames", 1))
    limits.check_frames(image.size, len(numbers), n_channels=4, itemsize=1)
    # Any frame may be the first with colours or transparency.
    mode = "LA" if image.format == "PNG" and image.mode in ("1", "L", "LA") else "RGBA"
    milliseconds = []

    def decoded(decoder: Any) -> Iterator[Array]:
        for number in numbers:
            frame = decoder.read(index=number, mode=mode if deep is None else None)
            milliseconds.append(decoder.metadata(index=number).get("duration") or 0)
            is_opaque = deep is None and frame[..., -1].min() == 255
            yield np.atleast_3d(frame[..., :-1] if is_opaque else frame)

    with _decoder(file) as decoder:
        values = frames.stacked(decoded(decoder), [f"frame {i + 1}" for i in numbers])
    values = values if deep is None else deep[-len(numbers) :]
    orientation = image.getexif().get(ORIENTATION_TAG)
    return upright(values, orientation), float(np.mean(milliseconds)) / 1000 or None


def _deep_netpbm(image: Image, file: BinaryIO) -> Array | None:
    """Pillow keeps 16 bits only of grey, so colour is read as a grey of thrice the width."""
    decoder, _, offset, arguments = image.tile[0]  # type: ignore[attr-defined]
    if image.mode == "I":
        return _still(image, file).astype(np.uint16)
    if image.mode != "RGB" or decoder == "raw" or (white := arguments[-1]) < 256:
        return None
    magic = "P2" if decoder == "ppm_plain" else "P5"
    header = f"{magic} {3 * image.width} {image.height} {white}\n"
    file.seek(offset)
    grey = first_frame(io.BytesIO(header.encode() + file.read()))
    return grey.astype(np.uint16).reshape(image.height, image.width, 3)


def _mode_to_read(image: Image) -> str | None:
    if image.mode.startswith(("I", "F")):
        return None
    if image.mode not in _EIGHT_BIT_MODES:
        raise ValueError(f"its {image.mode} pixels are not supported; save it as RGB")
    mode = _EIGHT_BIT_MODES[image.mode]
    mode = mode.removesuffix("A") + "A" if image.has_transparency_data else mode
    return None if mode == image.mode else mode  # which saves a copy
