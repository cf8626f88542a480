"""NIfTI, and the Analyze and MGH files that nibabel reads in the same way."""

import gzip
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured

from fusefield.tasks.data import MAX_AXES, Array, Header, Raster
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.readers import limits
from fusefield.tasks.readers.arrays import as_numbers, check_channels

_SECONDS = {"sec": 1, "msec": 1e-3, "usec": 1e-6}
_SCANNER = 1
_MAX_TRAILING_BYTES = 2**24


def read_nifti(path: Path) -> Raster:
    import nibabel

    try:
        with _without_logging():
            image: Any = nibabel.load(path)
    except nibabel.filebasedimages.ImageFileError:
        raise ValueError("it has no whole header of NIfTI, Analyze or MGH") from None
    except nibabel.spatialimages.HeaderDataError as error:
        raise ValueError(f"its header cannot be used ({error})") from error
    if not hasattr(image, "affine"):
        raise ValueError("it is CIFTI, whose values lie on surfaces, which Fusefield does not read")
    size, n_channels = image.shape[:MAX_AXES], math.prod(image.shape[MAX_AXES:])
    size = size[:3] if size[3:] == (1,) else size
    if len(size) < 2:
        raise ValueError(f"its array has the shape {image.shape}, but needs two axes or more")
    check_channels(image.shape, n_channels)
    proxy, files = image.dataobj, [Path(each.filename) for each in image.file_map.values()]
    scale = float(proxy.slope), float(proxy.inter)
    itemsize = proxy.dtype.itemsize if scale == (1, 0) else max(proxy.dtype.itemsize, 4)
    limits.check_array(Path(proxy.file_like).stat().st_size, size, n_channels, itemsize)
    stored = _stored(proxy).reshape((*size, n_channels), order="F")
    values = np.moveaxis(stored.T, 0, -1)
    header: Header = {}
    if values.dtype.names:
        values, header = structured_to_unstructured(values[..., 0]), {"rgb": True}
    elif n_channels > 1 and hasattr(image.header, "get_intent"):
        header = {"intent": int(image.header["intent_code"])}  # such as a displacement
    values = rescaled(as_numbers(values, "voxels"), *scale)
    geometry = _geometry(image, "XYZT"[: len(size)])
    inputs = [each for each in files if each.exists()]
    return Raster(values, ".nii.gz", header=header, geometry=geometry, files=inputs)


def rescaled(stored: Array, slope: float, intercept: float) -> Array:
    """In the units of the measurement."""
    if (slope, intercept) == (1, 0):
        return stored
    values = stored.astype(np.promote_types(stored.dtype, np.float32))
    values *= slope
    values += intercept
    return values


def _stored(proxy: Any) -> Array:
    try:
        if not proxy.file_like.lower().endswith((".gz", ".mgz")):
            end = proxy.offset + math.prod(proxy.shape) * proxy.dtype.itemsize
            if missing := max(end - Path(proxy.file_like).stat().st_size, 0):
                raise EOFError(f"{missing:,} bytes are missing")  # Windows would blame its memory
            return np.asarray(proxy.get_unscaled())
        with gzip.open(proxy.file_like) as stream:
            proxy.file_like = stream
            values = np.asarray(proxy.get_unscaled())
            stream.read(_MAX_TRAILING_BYTES)  # nibabel stops short of gzip's checksum
            return values
    except OSError as error:
        if error.errno:
            raise
        raise EOFError(str(error).partition("\n")[0]) from error


def _geometry(image: Any, axes: str) -> Geometry:
    header, affine = image.header, np.nan_to_num(image.affine).tolist()
    step = float(header.get_zooms()[3]) if "T" in axes else 0
    if not hasattr(header, "get_qform"):  # MGH counts milliseconds, and Analyze names no unit
        seconds = step / 1000 if "Mdc" in header else None
        return Geometry(axes, affine, "mm", seconds or None, _SCANNER)
    try:
        unit, time_unit = header.get_xyzt_units()
    except KeyError:
        unit = time_unit = "unknown"
    qform, qform_space = header.get_qform(coded=True)
    return Geometry(
        axes,
        affine,
        None if unit == "unknown" else unit,
        step * _SECONDS.get(time_unit, 1) or None,
        int(header["sform_code"] or qform_space),
        None if qform is None else qform.tolist(),
        int(qform_space),
    )


@contextmanager
def _without_logging() -> Iterator[None]:
    """nibabel prints each harmless flaw of a header that it mends."""
    logger = logging.getLogger("nibabel.global")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
