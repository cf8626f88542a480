"""Pictures of more than 8 bits, which Pillow recognises but would cut down to 8."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from fusefield.tasks.data import Array
from fusefield.tasks.readers import colours
from fusefield.tasks.readers.extras import import_codecs

if TYPE_CHECKING:
    from PIL.Image import Image

_HEADER_BYTES = 2**20
# Pillow does not tell the depth, so these look at the header.
_DEEP_HEADERS = {
    "AVIF": rb"av1C\x81.([\x40-\x7f\xc0-\xff])",  # the flag high_bitdepth
    "DDS": rb"\A.{84}DX10.{40}([\x5f\x60])\x00",  # BC6H, which holds half floats
    "JPEG2000": rb"\xff\x4f\xff\x51.{38}([\x08-\x25\x88-\xa5])",  # sign, and bits less one
    "SGI": rb"\A...(\x02)",  # bytes per channel
}
_AVIF_TWELVE_BITS = 0x20


def read_deep(image: Image, file: BinaryIO, is_animated: bool) -> Array | None:
    """None if Pillow keeps all bits."""
    if image.format not in _DEEP_HEADERS or image.mode.startswith("I"):
        return None
    file.seek(0)
    found = re.search(_DEEP_HEADERS[image.format], file.read(_HEADER_BYTES), re.DOTALL)
    if not found:
        return None
    if image.format == "SGI":
        raise ValueError("its 16 bits per channel are not supported in SGI; save it as PNG or TIFF")

    imagecodecs = import_codecs(f"{image.format} files of more than 8 bits")
    file.seek(0)
    contents, flags = file.read(), found[1][0]
    if image.format == "DDS":
        return np.asarray(imagecodecs.dds_decode(contents))
    values: Array
    if image.format == "AVIF":
        values = imagecodecs.avif_decode(contents, index=None if is_animated else 0)
        bits = 12 if flags & _AVIF_TWELVE_BITS else 10
    else:
        values, bits = imagecodecs.jpeg2k_decode(contents), flags % 128 + 1
    values = np.asarray(values).reshape(*values.shape[: 2 + is_animated], -1)
    if colours.has_levels(values):
        values = colours.stretched(values, bits)
    if image.mode == "CMYK":
        return colours.from_inks(values, image.info.get("icc_profile"))
    return values
