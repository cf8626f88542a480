"""Turning stored pixels into grey or RGB, and how they are to be seen."""

from typing import Any

import numpy as np

from fusefield.tasks.data import Array
from fusefield.tasks.readers.extras import import_codecs

_COLOUR_SPACE_IN_A_PROFILE = slice(16, 20)
_RELATIVE_COLORIMETRIC, _BLACK_POINT_COMPENSATION = 1, 0x2000


def has_levels(values: Array) -> bool:
    """Whether the type itself says what is black and what is white."""
    return values.dtype.name in ("uint8", "uint16")


def white_of(values: Array) -> int:
    return int(np.iinfo(values.dtype).max) if values.dtype.kind in "ui" else 1


def stretched(values: Array, bits: int) -> Array:
    """To all bits of their type, since a picture of 12 bits would be nearly black in 16."""
    return _rounded_like(values * np.float32(white_of(values) / (2**bits - 1)), values)


def describes_inks(profile: object) -> bool:
    return isinstance(profile, bytes) and profile[_COLOUR_SPACE_IN_A_PROFILE] == b"CMYK"


def from_inks(values: Array, profile: bytes | None) -> Array:
    """CMYK as sRGB, by its profile if it has one. Further channels are kept."""
    if profile and describes_inks(profile) and has_levels(values):
        colours = _to_srgb(values[..., :4], profile, "cmyk", values.dtype)
    else:
        white = white_of(values)
        paper = (white - values[..., 3:4]) / np.float32(white)
        colours = _rounded_like((white - values[..., :3]) * paper, values)
    return np.concatenate([colours, values[..., 4:]], axis=-1)


def from_lab(values: Array) -> Array:
    """CIELAB of 8 or 16 bits, in which a and b have a sign, as sRGB. Further channels are kept."""
    lab = values[..., :3].astype(f"i{values.itemsize}") / np.float32(256 ** (values.itemsize - 1))
    lab[..., 0] = values[..., 0] * np.float32(100 / white_of(values))
    colours = _to_srgb(lab, import_codecs("Lab colours").cms_profile("lab4"), "lab", values.dtype)
    return np.concatenate([colours, values[..., 3:]], axis=-1)


def unpremultiplied(values: Array, white: int) -> Array:
    gain = np.float32(white) / np.maximum(values[..., -1:], 1)
    colours = _rounded_like(np.minimum(values[..., :-1] * gain, white), values)
    return np.concatenate([colours, values[..., -1:]], axis=-1)


def _to_srgb(values: Array, profile: bytes, space: str, dtype: np.dtype[Any]) -> Array:
    imagecodecs = import_codecs("CMYK colours with a profile")
    converted: Array = imagecodecs.cms_transform(
        np.ascontiguousarray(values).reshape(-1, *values.shape[-2:]),
        profile,
        imagecodecs.cms_profile("srgb"),
        colorspace=space,
        outcolorspace="rgb",
        outdtype=dtype,
        intent=_RELATIVE_COLORIMETRIC,
        flags=_BLACK_POINT_COMPENSATION,
    )
    return converted.reshape(*values.shape[:-1], 3)


def _rounded_like(values: Array, original: Array) -> Array:
    return (values if original.dtype.kind == "f" else values.round()).astype(original.dtype)
