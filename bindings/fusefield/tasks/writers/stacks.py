"""TIFF as microscopes' programs read it: with named axes, spacing, and a page for each channel."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from fusefield.tasks.data import Array, Header
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.writers.planes import gathered_planes

MAX_TIFF_BYTES = 2**32 - 2**25  # with room for the tags
OME_TYPES = ("int8", "int16", "int32", "uint8", "uint16", "uint32", "float32", "float64")
_IMAGEJ_TYPES = ("uint8", "uint16", "int16", "float32")
_OME_UNITS = {
    "micron": "\N{MICRO SIGN}m",
    "meter": "m",
    "inch": "in",
    "nm": "nm",
    "mm": "mm",
    "cm": "cm",
}


def write_stack(
    path: Path,
    shape: tuple[int, ...],
    dtype: str,
    tiles: Iterable[Array],
    icc_profile: bytes | None,
    header: Header,
    geometry: Geometry,
) -> None:
    """In ImageJ's way if the data was, and else as OME-TIFF."""
    import tifffile

    *sides, n_channels = shape
    is_rgb = header.get("photometric", "rgb") == "rgb" and n_channels in (3, 4)
    is_imagej = header.get("imagej") and dtype in (["uint8"] if is_rgb else _IMAGEJ_TYPES)
    is_large = math.prod(shape) * np.dtype(dtype).itemsize > MAX_TIFF_BYTES
    stack_axes, options = geometry.axes[:1:-1], (_imagej if is_imagej else _ome)(geometry)
    options["metadata"]["axes"] = stack_axes + ("YXS" if is_rgb else "CYX")
    with gathered_planes(path, (n_channels, *sides), n_channels, np.dtype(dtype), tiles) as planes:
        values = np.moveaxis(planes, 0, -1 if is_rgb else -3)
        pages = (values[index] for index in np.ndindex(values.shape[: -3 if is_rgb else -2]))
        tifffile.imwrite(
            path,
            (np.ascontiguousarray(page) for page in pages),
            shape=values.shape,
            dtype=dtype,
            photometric="rgb" if is_rgb else "minisblack",
            iccprofile=icc_profile,
            bigtiff=is_large and not is_imagej,
            **options,
        )


def _imagej(geometry: Geometry) -> dict[str, Any]:
    x, y, z = geometry.spacing
    # The description must be ASCII, and a unit may be any text.
    unit = geometry.unit and geometry.unit.encode("ascii", "backslashreplace").decode()
    notes = {"spacing": geometry.affine and z, "unit": unit, "finterval": geometry.seconds}
    metadata = {key: value for key, value in notes.items() if value}
    return {"imagej": True, "resolution": (1 / x, 1 / y), "metadata": metadata}


def _ome(geometry: Geometry) -> dict[str, Any]:
    metadata: dict[str, Any] = {"TimeIncrement": geometry.seconds} if geometry.seconds else {}
    for axis, size in zip("XYZ", geometry.spacing, strict=True) if geometry.affine else ():
        metadata[f"PhysicalSize{axis}"] = size
        metadata[f"PhysicalSize{axis}Unit"] = _OME_UNITS.get(geometry.unit or "", "pixel")
    return {"ome": True, "metadata": metadata}
