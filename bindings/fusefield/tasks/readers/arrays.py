"""NumPy's files. Nothing is ever unpickled."""

import io
import math
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np

from fusefield.tasks.data import MAX_IMAGE_CHANNELS, Array, Data, Raster, Samples
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers import columns, formats, limits
from fusefield.tasks.readers.columns import TableOptions

MAX_CHANNELS = 64
_MAX_USUAL_BANDS = 16


class AmbiguousShapeError(TaskError):
    """An array may be more than one kind of data, and none was named."""


def read_array(file: BinaryIO, path: Path, kind: str | None, table: TableOptions | None) -> Data:
    return _interpreted(_read_npy(file, path), path, kind, table)


def read_archive(file: BinaryIO, path: Path, kind: str | None, table: TableOptions | None) -> Data:
    """Samples, or the only array."""
    names = _arrays_in(file)
    if len(names) == 1 and names[0] not in ("inputs", "targets"):
        return _interpreted(_read_members(file, names)[0], path, kind, table)
    if table:
        raise ValueError("its arrays inputs and targets leave no columns to choose")
    inputs, targets = _read_tables(file, ("inputs", "targets"))
    if len(inputs) != len(targets):
        raise ValueError(
            f"its inputs have the shape {inputs.shape} and its targets {targets.shape},"
            " but both must have one row for each sample"
        )
    return Samples(inputs, targets)


def check_channels(shape: Sequence[int], n_channels: int) -> None:
    if n_channels > MAX_CHANNELS:
        raise ValueError(
            f"its array has the shape {shape}, whose last axis counts channels, of which there"
            f" may be {MAX_CHANNELS} at most"
        )


def _interpreted(array: Array, path: Path, kind: str | None, table: TableOptions | None) -> Data:
    if kind == "samples" or (table and kind is None):
        return _as_samples(array, table)
    values, shape = as_numbers(array, "array"), array.shape
    if values.ndim not in (2, 3, 4, 5):
        raise ValueError(
            f"its array has the shape {shape}, but must be (height, width), (depth, height, width)"
            " or (time, depth, height, width), and may have a last axis of channels"
        )
    if kind is None and (readings := _readings(shape)):
        raise AmbiguousShapeError(
            f"{path} has the ambiguous shape {shape}; say what it holds with {readings}"
            " (in an experiment, with data.kind)"
        )
    if values.ndim == 3 and kind == "image" and _may_have_channels_first(shape):
        return Raster(np.moveaxis(values, 0, -1), ".npy", header={"channels_first": True})
    if values.ndim == 3 and kind is None:
        kind = "image" if shape[-1] <= MAX_IMAGE_CHANNELS else "volume"
    if values.ndim == 4 and kind is None and shape[-1] > MAX_CHANNELS:
        kind = "series"
    if values.ndim == {"volume": 3, "video": 3, "series": 4}.get(kind or "") or values.ndim == 2:
        values = values[..., None]
    check_channels(shape, values.shape[-1])
    return Raster(values, ".npy")


def read_points(file: BinaryIO, path: Path, zipped: bool) -> Array:
    if zipped:
        names = _arrays_in(file)
        return _read_tables(file, names if len(names) == 1 else ("inputs",))[0]
    return _as_table(_read_npy(file, path), "array")


def as_numbers(array: Array, name: str) -> Array:
    """A mask becomes 0 and 255, as in an image file."""
    if array.dtype.kind not in "buif":
        raise ValueError(f"the type of its {name} is {array.dtype}, but must be real numbers")
    if not array.size:
        raise ValueError(f"there is nothing in its {name}, of shape {array.shape}")
    return array * np.uint8(255) if array.dtype.kind == "b" else array


def _readings(shape: tuple[int, ...]) -> str | None:
    """The choices, if a shape is as usual for one kind of data as for another."""
    first, *_, last = shape
    if len(shape) == 2 and _is_like_a_table(first, last):
        return "--kind samples for a table whose last column is the target, or --kind image"
    if len(shape) == 2 and _is_like_a_table(last, first):
        return "--kind image, or save a table with a row for each sample and use --kind samples"
    if len(shape) == 3 and first > 1 and _may_have_channels_first(shape):
        return f"--kind image for {first} channels that come first, or --kind volume"
    has_many_channels = MAX_IMAGE_CHANNELS < last <= MAX_CHANNELS
    if len(shape) == 3 and has_many_channels and last <= _MAX_USUAL_BANDS:
        is_thin = min(shape[:2]) > 4 * last
        return f"--kind image for {last} channels, or --kind volume" if is_thin else None
    is_odd = last > _MAX_USUAL_BANDS or min(shape[:2]) <= MAX_IMAGE_CHANNELS
    if len(shape) == 4 and has_many_channels and is_odd:
        return f"--kind volume if it has {last} channels, or --kind series for {first} volumes"
    return None


def _is_like_a_table(n_rows: int, n_columns: int) -> bool:
    """A few columns are odd for any picture, and a few dozen for a long one."""
    return 2 <= n_columns <= MAX_CHANNELS and n_rows >= (3 if n_columns <= 8 else 10) * n_columns


def _may_have_channels_first(shape: tuple[int, ...]) -> bool:
    return shape[0] <= MAX_IMAGE_CHANNELS < shape[-1]


def _as_samples(array: Array, options: TableOptions | None) -> Samples:
    if array.ndim != 2 or array.shape[1] < 2 or _is_like_a_table(*array.shape[::-1]):
        raise ValueError(
            f"its array has the shape {array.shape}, but samples must have a row each, with the"
            " inputs and then the target in its columns"
        )
    table = _as_table(array, "array")
    if options is None:
        return Samples(table[:, :-1], table[:, -1:])
    inputs, targets = columns.choose(options, [""] * table.shape[1], range(table.shape[1]))
    names = [f"column {i + 1}" for i in inputs + targets]
    return Samples(table[:, inputs], table[:, targets], names)


def _declared(file: IO[bytes], length: int) -> tuple[tuple[int, ...], int]:
    """The shape and the bytes of a value, from the header of a .npy file of that length."""
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which are never loaded; save an array of numbers"
        )
    n_bytes, n_stored = math.prod(shape) * dtype.itemsize, length - file.tell()
    if n_bytes > n_stored:
        raise EOFError(f"an array of shape {shape} takes {n_bytes:,} bytes, but has {n_stored:,}")
    return shape, dtype.itemsize


def _read_npy(file: BinaryIO, path: Path) -> Array:
    _declared(file, limits.length_of(file))
    file.seek(0)
    if isinstance(file, io.BytesIO):
        return np.asarray(np.load(file, allow_pickle=False))
    # Mapped, so that a volume may be larger than memory.
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def _arrays_in(file: BinaryIO) -> list[str]:
    with zipfile.ZipFile(file) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
    file.seek(0)
    if not names:
        raise formats.unsupported(file.read(formats.START_BYTES))
    return names


def _read_tables(file: BinaryIO, names: Sequence[str]) -> list[Array]:
    return list(map(_as_table, _read_members(file, names), names))


def _read_members(file: BinaryIO, names: Sequence[str]) -> list[Array]:
    with np.load(file, allow_pickle=False) as archive:
        if not set(names) <= set(archive.files):
            raise ValueError(
                f"it must hold one array, or the arrays {' and '.join(names)},"
                f" but holds {', '.join(archive.files[:10]) or 'none'}"
            )
        for member in archive.zip.infolist():
            if member.filename.removesuffix(".npy") in names:
                with archive.zip.open(member) as stream:
                    shape, itemsize = _declared(stream, member.file_size)
                size = shape[: max(len(shape) - 1, 1)]
                n_channels = math.prod(shape[len(size) :])
                limits.check_array(limits.length_of(file), size, n_channels, itemsize)
        return [archive[name] for name in names]


def _as_table(array: Array, name: str) -> Array:
    array = as_numbers(array.astype(np.uint8) if array.dtype.kind == "b" else array, name)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"the shape of its {name} is {array.shape}, but must be (samples,) or"
            " (samples, columns)"
        )
    return array.reshape(len(array), -1)
