"""What Pillow leaves undone in a PNG file."""

import logging
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Header
from fusefield.tasks.readers import limits
from fusefield.tasks.readers.extras import import_codecs

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_CHUNKS = ("gAMA", "cHRM", "sRGB", "cICP")
_GREY = 0
_DEPTHS_OF_COLOUR_TYPES = {
    _GREY: (1, 2, 4, 8, 16),
    2: (8, 16),
    3: (1, 2, 4, 8),
    4: (8, 16),
    6: (8, 16),
}


@dataclass(frozen=True)
class Survey:
    header: Header
    """The chunks that say which colours the values stand for."""
    suits_pillow: bool
    """Pillow drops the lower bits of colour, and misses a transparent grey unless it has 8."""


def survey(file: BinaryIO) -> Survey:
    """Pillow compares no checksum of the pixels, and names no cause for a bad header."""
    chunks = {name: b"" if name == "IDAT" else body for name, body in _chunks(file)}
    if len(chunks.get("IHDR", b"")) < 13:
        raise EOFError("it has no PNG header")
    width, height, depth, colour_type = struct.unpack_from(">IIBB", chunks["IHDR"])
    limits.check_picture(width, height)
    if depth not in _DEPTHS_OF_COLOUR_TYPES.get(colour_type, ()):
        raise ValueError(f"it is damaged: PNG has no colour type {colour_type} of {depth} bits")
    if "IDAT" not in chunks:
        raise EOFError("it has no pixel data")
    is_plain_grey = colour_type == _GREY and (depth in (1, 8) or "tRNS" not in chunks)
    is_deep_animation = depth == 16 and "acTL" in chunks
    return Survey(
        {name: chunks[name].hex() for name in _COLOUR_CHUNKS if name in chunks},
        (is_plain_grey or (colour_type != _GREY and depth <= 8)) and not is_deep_animation,
    )


def decode(file: BinaryIO, is_animated: bool) -> Array:
    imagecodecs = import_codecs("PNG files with 16-bit colour, or with a transparent grey,")
    file.seek(0)
    logger = logging.getLogger("imagecodecs")
    was_disabled, logger.disabled = logger.disabled, True  # it warns of every interlaced file
    try:
        if is_animated:
            frames = imagecodecs.apng_decode(file.read())
            return np.reshape(frames, (*frames.shape[:3], -1))
        return np.atleast_3d(imagecodecs.png_decode(file.read()))
    finally:
        logger.disabled = was_disabled


def _chunks(file: BinaryIO) -> Iterator[tuple[str, bytes]]:
    end = limits.length_of(file)
    file.seek(len(SIGNATURE))
    while len(start := file.read(8)) == 8:
        length, name = struct.unpack(">I4s", start)
        if name == b"IEND" or file.tell() + length + 4 > end:  # the decoder sees if pixels lack
            return
        body, checksum = file.read(length), int.from_bytes(file.read(4), "big")
        if zlib.crc32(body, zlib.crc32(name)) == checksum:
            yield name.decode("latin-1"), body
        elif name[:1].isupper():  # the picture cannot do without it
            raise ValueError(
                f"it is damaged: its chunk {name.decode('latin-1')} fails its checksum"
            )
