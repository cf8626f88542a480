"""High-dynamic-range pictures: OpenEXR, and Radiance's .hdr."""

import re
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fusefield.tasks.data import Raster
from fusefield.tasks.errors import TaskError

EXR_CHANNELS = {1: "Y", 2: "YA", 3: "RGB", 4: "RGBA"}
_MAX_RGBE_HEADER_BYTES = 2**16


def import_openexr() -> Any:
    try:
        import OpenEXR
    except ImportError:
        raise TaskError(
            "EXR files need the package OpenEXR, which is Fusefield's extra [exr]:"
            " pip install OpenEXR"
        ) from None
    return OpenEXR


def read_exr(file: BinaryIO, path: Path) -> Raster:
    openexr = import_openexr()
    parts = openexr.File(str(path), separate_channels=True).parts
    if not parts or not parts[0].channels:
        raise EOFError("its pixels cannot be decoded")
    channels = parts[0].channels
    # A renderer may prefix every channel with the name of its layer.
    layers = sorted({name[: name.rfind(".") + 1] for name in channels}, key=_layer_rank)
    choices = [
        [layer + letter for letter in letters]
        for layer in layers
        for letters in reversed(EXR_CHANNELS.values())
    ]
    names = next((names for names in choices if set(names) <= set(channels)), sorted(channels))
    if len(names) < len(channels) or len(parts) > 1:
        warnings.warn(f"{path} holds more, but only {', '.join(names)} are read", stacklevel=1)
    values = np.stack([channels[name].pixels for name in names], axis=-1)
    return Raster(values, ".exr" if len(names) in EXR_CHANNELS else ".tif", is_radiance=True)


def read_rgbe(file: BinaryIO) -> Raster:
    import imagecodecs

    contents = file.read()
    header, _, size = contents[:_MAX_RGBE_HEADER_BYTES].partition(b"\n\n")
    if b"FORMAT=32-bit_rle_xyze" in header:
        raise ValueError("its XYZ pixels are not supported; save it as RGB")
    order = re.match(rb"([-+][XY]) \d+ ([-+][XY])", size)
    if order and order.groups() != (b"-Y", b"+X"):
        found = b" ".join(order.groups()).decode()
        raise ValueError(f"its pixels are in the order {found}; save it in the usual -Y +X")
    return Raster(imagecodecs.rgbe_decode(contents), ".tif", is_radiance=True)


def _layer_rank(layer: str) -> tuple[bool, bool, str]:
    return bool(layer), "Combined" not in layer, layer
