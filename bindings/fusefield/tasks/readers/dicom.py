"""DICOM: one file, or the files of a series. Their tags give the order, and never their names."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fusefield.tasks.data import Array, Raster
from fusefield.tasks.errors import counted
from fusefield.tasks.readers import colours, limits, pictures
from fusefield.tasks.readers.dicom_slices import Slice, arrange, slices_of
from fusefield.tasks.readers.extras import import_pydicom
from fusefield.tasks.readers.nifti import rescaled

_MAX_LISTED = 12
_NO_PIXELS = "it has no pixels, so it is a header alone or incomplete"
_PALETTES = [f"{colour}PaletteColorLookupTableData" for colour in ("Red", "Green", "Blue")]
_IDENTITY = ("SOPInstanceUID", "ImagePositionPatient", "InstanceNumber")


def read_dicom(paths: Sequence[Path], series: int | None) -> Raster:
    pydicom = import_pydicom()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")  # of tags that break the standard
        headers = _chosen(pydicom, paths, series)
        slices = [each for path, header in headers.items() for each in slices_of(path, header)]
        layout, geometry = arrange(slices)
        first = next(iter(headers.values()))
        is_colour = first.get("PhotometricInterpretation", "").startswith(("RGB", "YBR", "PALETTE"))
        size, n_channels = (int(first.Columns), int(first.Rows)), 3 if is_colour else 1
        limits.check_picture(*size)
        itemsize = max(first.BitsAllocated // 8, 1 if is_colour else 4)
        limits.check_frames(size, len(slices), n_channels, itemsize)
        values = _decoded(pydicom, list(layout.flat), is_colour)
    values = values.reshape(*layout.shape, *values.shape[1:])
    is_video = geometry.axes == "XYT"
    has_place = bool(geometry.space)
    suffix = ".nii.gz" if has_place or not is_colour else pictures.suffix_for(values)
    header = {"rgb": True} if suffix == ".nii.gz" and is_colour and values.itemsize == 1 else {}
    return Raster(
        values, suffix, header=header, geometry=geometry, is_video=is_video, files=list(headers)
    )


def _chosen(pydicom: Any, paths: Sequence[Path], number: int | None) -> dict[Path, Any]:
    """The headers of one series. An index, a report or a second copy is no picture of it."""
    found: dict[str, dict[Path, Any]] = {}
    seen = set()
    for path in paths:
        with _naming(path, len(paths) > 1):
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True)
            # Some anonymisers give all files one UID.
            identity = tuple(str(header.get(name, "")) for name in _IDENTITY)
            if "BitsAllocated" in header and not (identity[0] and identity in seen):
                found.setdefault(header.get("SeriesInstanceUID", ""), {})[path] = header
                seen.add(identity)
            elif "BitsAllocated" not in header and _is_of_a_picture(header):
                raise ValueError(_NO_PIXELS)
    if not found:
        raise ValueError("it holds no DICOM picture")

    def first(files: dict[Path, Any]) -> Any:
        return next(iter(files.values()))

    everything = sorted(found.values(), key=lambda files: first(files).get("SeriesNumber") or 0)
    wanted = [each for each in everything if number in (None, first(each).get("SeriesNumber"))]
    if len(wanted) == 1:
        return wanted[0]
    listed = "; ".join(
        f"{first(each).get('SeriesNumber')} ({first(each).get('SeriesDescription') or 'unnamed'},"
        f" {counted(len(each), 'file')})"
        for each in everything[:_MAX_LISTED]
    )
    if number is not None and wanted:
        raise ValueError(f"several of its series have the number {number}; name a folder with one")
    raise ValueError(f"it has the DICOM series {listed}; choose one with --set data.series=N")


def _is_of_a_picture(header: Any) -> bool:
    return "Image Storage" in getattr(header.file_meta.get("MediaStorageSOPClassUID"), "name", "")


def _decoded(pydicom: Any, slices: Sequence[Slice], is_colour: bool) -> Array:
    by_file: dict[Path, list[int]] = {}
    for place, each in enumerate(slices):
        by_file.setdefault(each.path, []).append(place)
    stack = None
    for path, places in by_file.items():
        with _naming(path, len(by_file) > 1):
            frames = _frames_of(pydicom, path, is_colour)
        for place in places:
            values = _measured(frames[slices[place].frame], *slices[place].scale)
            if stack is None:
                stack = np.empty((len(slices), *values.shape), values.dtype.name)
            stack = stack.astype(np.promote_types(stack.dtype, values.dtype), copy=False)
            stack[place] = values
    assert stack is not None
    return stack


def _frames_of(pydicom: Any, path: Path, is_colour: bool) -> Array:
    """(frames, height, width, channels)."""
    dataset = pydicom.dcmread(path, force=True)
    if not any(name in dataset for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError(_NO_PIXELS)
    # Files from before DICOM 3 have no preamble, and this syntax.
    dataset.file_meta.setdefault("TransferSyntaxUID", pydicom.uid.ImplicitVRLittleEndian)
    dataset.setdefault("PhotometricInterpretation", "MONOCHROME2")
    try:
        values: Array = dataset.pixel_array
    except (RuntimeError, NotImplementedError) as error:
        syntax = dataset.file_meta.TransferSyntaxUID.name
        raise ValueError(f"its pixels in {syntax} cannot be decoded ({error})") from error
    if dataset.PhotometricInterpretation.startswith("PALETTE"):
        if not dataset.file_meta.TransferSyntaxUID.is_little_endian:  # which pydicom assumes
            for table in (dataset[name] for name in _PALETTES if name in dataset):
                table.value = np.frombuffer(table.value, ">u2").astype("<u2").tobytes()
        values = pydicom.pixels.apply_color_lut(values, dataset)[..., :3]
    elif is_colour and colours.has_levels(values) and dataset.BitsStored < 8 * values.itemsize:
        values = colours.stretched(values, dataset.BitsStored)
    elif dataset.get("ModalityLUTSequence"):
        values = pydicom.pixels.apply_modality_lut(values, dataset)
    return values.reshape(-1, dataset.Rows, dataset.Columns, 3 if is_colour else 1)


def _measured(stored: Array, slope: float, intercept: float) -> Array:
    """Hounsfield units stay integers."""
    values = rescaled(stored, slope, intercept)
    is_whole = (
        values is not stored and stored.dtype.kind != "f" and not (slope % 1 or intercept % 1)
    )
    return values.astype(np.int16) if is_whole and np.abs(values).max() < 2**15 else values


@contextmanager
def _naming(path: Path, is_one_of_several: bool) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        if not is_one_of_several:
            raise
        raise ValueError(f"{path.name}: {error}") from error
