"""Image files, read as a viewer shows them and written as PNG."""

import io
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import imageio.v3 as iio
import numpy as np
from imageio.core.request import InitializationError
from numpy.typing import NDArray

from fusefield.tasks.errors import TaskError

Levels = NDArray[np.uint8] | NDArray[np.uint16]

# Pillow's pixel formats, and the 8-bit format that each is converted to.
_EIGHT_BIT_MODES = {
    **dict.fromkeys(["1", "L"], "L"),
    "LA": "LA",
    **dict.fromkeys(["P", "RGB", "RGBX", "CMYK", "YCbCr"], "RGB"),
    **dict.fromkeys(["PA", "RGBA"], "RGBA"),
}
_REFUSED_MODES = {"F": "floating-point", "I": "signed or more than 8-bit integer", "LAB": "Lab"}
# EXIF orientation: whether to swap rows with columns, and the axes to reverse after that.
_ORIENTATIONS: dict[object, tuple[bool, tuple[int, ...]]] = {
    2: (False, (1,)),
    3: (False, (0, 1)),
    4: (False, (0,)),
    5: (True, ()),
    6: (True, (1,)),
    7: (True, (0, 1)),
    8: (True, (0,)),
}
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_BIT_DEPTH_OFFSET = 24
_TIFF_WHITE_IS_ZERO = 0


@dataclass(frozen=True)
class Picture:
    """Upright `levels` of shape (height, width, channels): grey, grey and alpha, RGB or RGBA."""

    levels: Levels
    icc_profile: bytes | None = None


def read_picture(path: Path) -> Picture:
    try:
        # Given a name, imageio would also open URLs, archives and cameras.
        data = path.read_bytes()
    except OSError as error:
        raise TaskError(f"cannot read the image {path}: {error.strerror}") from error
    try:
        return _decode(data, path)
    except Exception as error:  # decoders raise many kinds of error on a damaged file
        cause = error.__cause__ or error
        unknown = isinstance(cause, InitializationError)
        reason = "it is damaged or in an unknown format" if unknown else str(cause) or repr(cause)
        raise TaskError(f"cannot read the image {path}: {reason}") from error


def encode_png(picture: Picture) -> bytes:
    levels = picture.levels[..., 0] if picture.levels.shape[2] == 1 else picture.levels
    return iio.imwrite(
        "<bytes>",
        levels,
        plugin="pillow",
        extension=".png",
        is_batch=False,
        icc_profile=picture.icc_profile,
    )


def _decode(data: bytes, path: Path) -> Picture:
    file: Any  # imageio's annotations omit what its Pillow plugin adds
    with iio.imopen(io.BytesIO(data), "r", plugin="pillow") as file:
        n_frames = file.properties(index=...).n_images or 1
        stored = file.metadata(index=0)
        levels = file.read(index=0, mode=_conversion_for(stored))
        # Asked only now, because the TIFF decoder turns the picture itself and drops the tag.
        orientation = file.metadata(index=0, exclude_applied=False).get("Orientation")

    if levels.itemsize == 2:
        levels = levels.astype(np.uint16)  # native byte order
        if stored.get("PhotometricInterpretation") == _TIFF_WHITE_IS_ZERO:
            levels = ~levels  # Pillow inverts only up to 8 bits
    elif _bits_per_sample(data, stored) > 8:
        warnings.warn(f"{path} has 16-bit colour or alpha, which is read at 8 bits", stacklevel=1)
    if n_frames > 1 and "mp" not in stored:  # the further frames of a camera's JPEG are previews
        warnings.warn(f"{path} has {n_frames} frames, and only the first is read", stacklevel=1)

    # A CMYK profile does not describe the converted values.
    icc_profile = None if stored["mode"] == "CMYK" else stored.get("icc_profile")
    return Picture(_upright(np.atleast_3d(levels), orientation), icc_profile)


def _conversion_for(metadata: dict[str, Any]) -> str | None:
    mode = metadata["mode"]
    if mode.startswith("I;16"):
        return None
    if mode not in _EIGHT_BIT_MODES:
        kind = _REFUSED_MODES.get(mode, mode)
        raise ValueError(f"its {kind} pixels are not supported; save it as an 8- or 16-bit PNG")
    converted = _EIGHT_BIT_MODES[mode]
    return converted.removesuffix("A") + "A" if "transparency" in metadata else converted


def _bits_per_sample(data: bytes, metadata: dict[str, Any]) -> int:
    if data.startswith(_PNG_SIGNATURE):
        return data[_PNG_BIT_DEPTH_OFFSET]
    return int(np.max(metadata.get("BitsPerSample", 8)))


def _upright(levels: Levels, orientation: object) -> Levels:
    """imageio's own `rotate` mirrors palette images along the wrong axis."""
    swap, reversed_axes = _ORIENTATIONS.get(orientation, (False, ()))
    turned: Any = np.flip(levels.swapaxes(0, 1) if swap else levels, reversed_axes)
    return np.ascontiguousarray(turned)
