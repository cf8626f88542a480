"""High-dynamic-range pictures: OpenEXR, and Radiance's .hdr."""

import re
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Header, Raster
from fusefield.tasks.readers import limits
from fusefield.tasks.readers.extras import import_codecs, import_openexr

EXR_CHANNELS = {1: "Y", 2: "YA", 3: "RGB", 4: "RGBA"}
EXR_WINDOWS = ("dataWindow", "displayWindow")
_EXR_ATTRIBUTES = (*EXR_WINDOWS, "chromaticities", "pixelAspectRatio")
_REC_709 = (0.64, 0.33, 0.3, 0.6, 0.15, 0.06, 0.3127, 0.329)
_LUMINANCE_AND_CHROMA = ["Y", "RY", "BY"]
_MAX_RGBE_HEADER_BYTES = 2**16


def read_exr(file: BinaryIO, path: Path) -> Raster:
    """The pixels of the data window. The header says where they lie in the display window."""
    openexr = import_openexr()
    _check_exr(file, openexr.File(str(path), header_only=True))
    parts = openexr.File(str(path), separate_channels=True).parts
    if not parts or not parts[0].channels:
        raise EOFError("its pixels cannot be decoded")
    channels, attributes = parts[0].channels, parts[0].header
    # A renderer may prefix every channel with the name of its layer.
    layers = sorted({name[: name.rfind(".") + 1] for name in channels}, key=_layer_rank)
    *greys, rgb, rgba = EXR_CHANNELS.values()
    sets = [rgba, rgb, [*_LUMINANCE_AND_CHROMA, "A"], _LUMINANCE_AND_CHROMA, *reversed(greys)]
    choices = [[layer + name for name in each] for layer in layers for each in sets]
    names = next((names for names in choices if set(names) <= set(channels)), sorted(channels))
    if len(names) < len(channels) or len(parts) > 1:
        warnings.warn(f"{path} holds more, but only {', '.join(names)} are read", stacklevel=1)
    values = np.stack([_at_every_pixel(channels[name]) for name in names], axis=-1)
    if [name.rpartition(".")[2] for name in names[:3]] == _LUMINANCE_AND_CHROMA:
        values = _from_chroma(values, attributes.get("chromaticities", _REC_709))
    if len(names) not in EXR_CHANNELS:
        return Raster(values, ".tif", is_radiance=True)
    header: Header = {
        name: np.array(attributes[name]).tolist() for name in _EXR_ATTRIBUTES if name in attributes
    }
    if names not in choices:  # such as a depth, which is no luminance
        header["channels"] = names
    return Raster(values, ".exr", is_radiance=True, header=header)


def read_rgbe(file: BinaryIO) -> Raster:
    contents = file.read()
    header, _, size = contents[:_MAX_RGBE_HEADER_BYTES].partition(b"\n\n")
    if b"FORMAT=32-bit_rle_xyze" in header:
        raise ValueError("its XYZ pixels are not supported; save it as RGB")
    layout = re.match(rb"([-+][XY])\s*(\d+)\s*([-+][XY])\s*(\d+)", size)
    if not layout:
        raise EOFError("its header gives no size")
    if (order := b" ".join(layout.group(1, 3)).decode()) != "-Y +X":
        raise ValueError(f"its pixels are in the order {order}; save it in the usual -Y +X")
    width, height = map(int, layout.group(4, 2))
    limits.check_picture(width, height)
    limits.check_array(limits.length_of(file), (width, height), n_channels=3, itemsize=4)
    return Raster(import_codecs("HDR files").rgbe_decode(contents), ".tif", is_radiance=True)


def _check_exr(file: BinaryIO, headers: Any) -> None:
    """The library decodes every channel of every part."""
    n_values = 0
    for header in (part.header for part in headers.parts):
        if "deep" in str(header.get("type")):
            raise ValueError("its deep pixels, of many samples each, are not supported; flatten it")
        (left, top), (right, bottom) = np.array(header["dataWindow"]).tolist()
        width, height = right - left + 1, bottom - top + 1
        limits.check_picture(width, height)
        limits.check_array(
            limits.length_of(file), (width, height), len(header["channels"]), itemsize=2
        )
        n_values += width * height * len(header["channels"])
    limits.check_array(limits.length_of(file), (n_values // 4,), n_channels=4, itemsize=2)


def _at_every_pixel(channel: Any) -> Array:
    """A subsampled channel has values at every so many pixels, from the first on."""
    pixels: Array = channel.pixels
    for axis, step in enumerate((channel.ySampling, channel.xSampling)):
        if step > 1:
            places = np.arange(pixels.shape[axis] * step) / step
            share = np.expand_dims(places % 1, 1 - axis).astype(np.float32)
            before, after = (
                pixels.take(to_whole(places).astype(np.int64), axis, mode="clip")
                for to_whole in (np.floor, np.ceil)
            )
            pixels = before * (1 - share) + after * share
    return pixels


def _from_chroma(values: Array, chromaticities: tuple[float, ...]) -> Array:
    """From the luminance Y, and the ratios of red and blue to it, less one."""
    x, y = np.reshape(chromaticities, (4, 2)).T
    xyz = np.array([x, y, 1 - x - y])  # of red, green, blue and white
    of_red, of_green, of_blue = np.linalg.solve(xyz[:, :3], xyz[:, 3] / y[3]) * y[:3]
    values = values.astype(np.float32)
    luminance = values[..., 0].copy()
    red, blue = ((values[..., i] + 1) * luminance for i in (1, 2))
    green = (luminance - of_red * red - of_blue * blue) / of_green
    values[..., :3] = np.stack([red, green, blue], axis=-1)
    return values


def _layer_rank(layer: str) -> tuple[bool, bool, str]:
    return bool(layer), "Combined" not in layer, layer
