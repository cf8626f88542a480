"""NIfTI files, with the spacing and orientation of the data."""

import gzip
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from fusefield.tasks.data import Array, Header
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.readers.tiff_geometry import MICRONS
from fusefield.tasks.writers.planes import gathered_planes

_MAX_NIFTI_1_SIDE = 2**15 - 1
_UNITS = ("meter", "mm", "micron")
_VECTOR = 1007


def write_nifti(
    path: Path,
    shape: tuple[int, ...],
    dtype: str,
    tiles: Iterable[Array],
    header: Header,
    geometry: Geometry,
    is_compressed: bool,
) -> None:
    import nibabel

    *sides, n_channels = shape
    stored = np.dtype("float32" if dtype == "float16" else dtype)
    if header.get("rgb") and dtype == "uint8":
        stored, n_channels = np.dtype([(name, "u1") for name in "RGBA"[:n_channels]]), 1
        tiles = (np.ascontiguousarray(tile).view(stored) for tile in tiles)
    else:
        tiles = (tile.astype(stored, copy=False) for tile in tiles)
    lengths = dict(zip(geometry.axes, sides[::-1], strict=True))
    n_axes = 5 if n_channels > 1 else "XYZT".index(geometry.axes[-1]) + 1
    size = (*(lengths.get(axis, 1) for axis in "XYZT"), n_channels)[:n_axes]
    kind: Any = nibabel.Nifti1Image if max(size) <= _MAX_NIFTI_1_SIDE else nibabel.Nifti2Image
    with gathered_planes(path, size[::-1], n_channels, stored, tiles) as values:
        image = kind(values.T, None, dtype=stored)
        _describe(image.header, geometry)
        if n_channels > 1:
            image.header["intent_code"] = header.get("intent", _VECTOR)
        with path.open("wb") as file:
            packing = gzip.GzipFile("", "wb", 1, file, 0) if is_compressed else nullcontext(file)
            with packing as stream:
                image.to_stream(stream)


def _describe(header: Any, geometry: Geometry) -> None:
    spacing, unit = geometry.spacing, geometry.unit
    if unit in MICRONS and unit not in _UNITS:
        spacing, unit = [each * MICRONS[unit] for each in spacing], "micron"
    if geometry.space:
        header.set_sform(geometry.matrix, geometry.space)
    n_axes = len(header.get_data_shape())
    header.set_zooms((*spacing, geometry.seconds or 1, 1)[:n_axes])
    if geometry.qform:
        header.set_qform(np.array(geometry.qform), geometry.qform_space)
    header.set_xyzt_units(unit if unit in _UNITS else None, "sec" if geometry.seconds else None)
