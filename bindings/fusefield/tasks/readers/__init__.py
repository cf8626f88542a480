"""Data files and folders, recognised by their contents where those tell."""

import io
import itertools
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Data, Raster, Samples, Surface, slabs
from fusefield.tasks.errors import TaskError, counted
from fusefield.tasks.geometry import Geometry
from fusefield.tasks.readers import (
    arrays,
    dicom,
    formats,
    frames,
    itk,
    meshes,
    nifti,
    pictures,
    radiance,
    raw,
    tables,
    tiff,
    videos,
)
from fusefield.tasks.readers.columns import TableOptions
from fusefield.tasks.readers.formats import folded_name

_MAX_FILES = 10**5


@dataclass(frozen=True)
class Options:
    """What a file does not say of itself."""

    layout: raw.RawLayout | None = None
    table: TableOptions | None = None
    series: int | None = None


def read_data(path: Path, kind: str | None = None, options: Options | None = None) -> Data:
    """`kind` settles what a file leaves open, such as whether a stack is a volume."""
    options = options or Options()
    with _explaining(path):
        is_folder = os.path.isdir(path)  # noqa: PTH112 (never raises)
        stored_kind = Samples.kind if kind == Surface.kind else kind
        data = (_read_folder if is_folder else _read_file)(path, stored_kind, options)
        if options.table and not isinstance(data, Samples):
            raise ValueError(f"columns can be chosen only in a table, but it holds {data}")
        data = _as_kind(data, kind)
        _check_values(data)
        return data


def read_points(path: Path, names: Sequence[str] = ()) -> Array:
    """Rows of coordinates. Of a table that has the columns of those `names`, only these count."""
    with _explaining(path), _opened(path) as (file, start):
        form = formats.format_of(start, path, None)
        if form == "table":
            return tables.read_table_points(file, names)
        if form not in ("npy", "npz"):
            raise ValueError("points must be in a .npy or .npz file, or a table such as a .csv")
        points = arrays.read_points(file, path, zipped=form == "npz")
        _check_finite("points", points)
        return points


def _read_file(path: Path, kind: str | None, options: Options) -> Data:
    with _opened(path) as (file, start):
        if options.layout:
            return raw.read_raw(file, options.layout)
        match formats.format_of(start, path, "samples" if options.table else kind):
            case "npy":
                return arrays.read_array(file, path, kind, options.table)
            case "npz":
                return arrays.read_archive(file, path, kind, options.table)
            case "tiff":
                return tiff.read_tiff(file, path, kind)
            case "exr":
                return radiance.read_exr(file, path)
            case "rgbe":
                return radiance.read_rgbe(file)
            case "nifti":
                return nifti.read_nifti(path)
            case "itk":
                return itk.read_itk(path)
            case "dicom":
                return dicom.read_dicom([path], options.series)
            case "table":
                return tables.read_table(file, options.table or TableOptions())
            case "video":
                return videos.read_video(file, kind)
            case "obj" | "ply" | "stl" | "glb" as form:
                return meshes.read_surface(file, form)
            case "raw":
                raise ValueError(
                    "raw values need their shape and type, as in --shape 256x256x128 --dtype uint8"
                )
        return pictures.read_picture(file, kind)


def _read_folder(folder: Path, kind: str | None, options: Options) -> Raster:
    """Its own pictures, or else the DICOM files in it and further down."""
    files = _files_among(folder.iterdir())
    found = frames.pictures_among(files)
    is_scan = len(found) < 2 or _dicom_among(set(files).difference(found))
    if is_scan and (scans := _dicom_among(_files_among(folder.rglob("*")))):
        return dicom.read_dicom(scans, options.series)
    if len(found) < 2:
        raise ValueError(
            "it is a folder with neither transforms_train.json nor transforms.json, nor numbered"
            " pictures, nor DICOM files"
        )
    paths = frames.in_order(found)
    first = _frame(paths[0])
    rest = (_frame(path) for path in paths[1:])
    has_marks = first.marks.no_data is not None or first.marks.mask is not None
    shown = (
        each.values_with_nan if has_marks else each.values
        for each in itertools.chain([first], rest)
    )
    values = frames.stacked(shown, [path.name for path in paths])
    is_video = values.shape[-1] in (3, 4)
    geometry = Geometry("XYT") if is_video else None
    return Raster(
        values,
        ".tif",
        first.icc_profile,
        first.is_radiance,
        geometry=geometry,
        is_video=is_video,
        files=paths,
    )


def _frame(path: Path) -> Raster:
    try:
        frame = read_data(path)
    except TaskError as error:
        raise ValueError(str(error)) from error
    if not isinstance(frame, Raster) or frame.kind != "image":
        raise ValueError(f"{path.name} is not one frame, but holds {frame}")
    return frame


def _files_among(paths: Iterable[Path]) -> list[Path]:
    listed = list(itertools.islice(paths, _MAX_FILES + 1))
    if len(listed) > _MAX_FILES:
        raise ValueError(f"it is a folder with more than {_MAX_FILES:,} files, which is the limit")
    return [path for path in listed if not path.name.startswith(".") and path.is_file()]


def _dicom_among(files: Iterable[Path]) -> list[Path]:
    def is_dicom(path: Path) -> bool:
        with path.open("rb") as file:
            return formats.format_of(file.read(formats.START_BYTES) or b" ", path, None) == "dicom"

    return sorted(filter(is_dicom, files))


def _as_kind(data: Data, kind: str | None) -> Data:
    """Any stack of pictures may be taken for a volume or for a video."""
    if kind in (None, data.kind):
        return data
    if kind == Surface.kind and isinstance(data, Samples):
        return meshes.as_oriented_points(data)
    if not (isinstance(data, Raster) and {kind, data.kind} == {"volume", "video"}):
        raise ValueError(f"the kind is given as {kind}, but it holds {data}")
    is_video = kind == "video"
    geometry = replace(data.geometry or Geometry(""), axes="XYT" if is_video else "XYZ")
    suffix = ".tif" if data.suffix == ".mp4" else data.suffix
    return replace(data, suffix=suffix, geometry=geometry, is_video=is_video)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, bytes]]:
    """The file and its first bytes."""
    with path.open("rb") as stream:
        file = stream if stream.seekable() else io.BytesIO(stream.read())
        start = file.read(formats.START_BYTES)
        if not start:
            raise ValueError("it is empty")
        file.seek(0)
        yield file, start


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    """Whatever goes wrong becomes a TaskError."""
    try:
        yield
    except arrays.AmbiguousShapeError:
        raise
    except MemoryError:
        raise TaskError(f"cannot read {path}: it does not fit in memory") from None
    except Exception as error:  # decoders raise many kinds of error on a damaged file
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        if isinstance(error, zipfile.BadZipFile | EOFError | zlib.error):
            reason = f"it is damaged or cut short ({reason})"
        elif isinstance(error, NotImplementedError):
            reason = f"it uses a feature that is not supported ({reason})"
        elif isinstance(error, RuntimeError):  # a codec does not say whose fault it is
            reason = f"it cannot be decoded ({reason})"
        elif isinstance(error, OSError) and error.filename not in (None, str(path), path):
            reason += f": {error.filename}"  # such as the other file of a pair
        elif isinstance(error, FileNotFoundError) and (twin := _lookalike(path)):
            reason += f"; {twin.name} is there, which differs in case or in how accents are encoded"
        raise TaskError(f"cannot read {path}: {reason}") from error


def _lookalike(path: Path) -> Path | None:
    others = (each for each in path.parent.glob("*") if each.name != path.name)
    return next((each for each in others if folded_name(each.name) == folded_name(path.name)), None)


def _check_values(data: Data) -> None:
    if isinstance(data, Surface):
        _check_finite("coordinates", data.vertices)
        if not 0 < data.size < np.inf:
            raise ValueError("all its vertices coincide, or their range is too wide")
        return
    if isinstance(data, Samples):
        _check_finite("inputs", data.inputs)
    name, array = (
        ("targets", data.targets) if isinstance(data, Samples) else ("values", data.values)
    )
    if data.holes and data.holes.n_values == array.size:
        raise ValueError(f"it has no valid value: it holds {data}")
    if array.dtype.kind == "f" and (n_infinite := _count(np.isinf, data.value_slabs())):
        raise ValueError(
            f"it has {counted(n_infinite, 'infinite value')} among its {array.size:,} {name};"
            " replace them, with NaN if they are to be left out"
        )


def _check_finite(name: str, array: Array) -> None:
    """A place cannot be missing, as a value can."""
    if array.dtype.kind != "f":
        return
    tests = {"NaN": np.isnan, "infinite value": np.isinf}
    counts = {noun: _count(test, slabs(array)) for noun, test in tests.items()}
    if found := " and ".join(counted(n, noun) for noun, n in counts.items() if n):
        raise ValueError(
            f"it has {found} among its {array.size:,} {name}; remove or replace what is not finite"
        )


def _count(test: np.ufunc, pieces: Iterable[Array]) -> int:
    return sum(int(np.count_nonzero(test(piece))) for piece in pieces)
