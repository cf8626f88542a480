"""NumPy's files. Nothing is ever unpickled."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fusefield.tasks.data import MAX_IMAGE_CHANNELS, Array, Raster, Samples

MAX_CHANNELS = 64


def read_raster(file: BinaryIO, path: Path, kind: str | None) -> Raster:
    values = as_numbers(_read_npy(file, path), "array")
    shape = values.shape
    if kind == "samples":
        raise ValueError("samples must be in a .npz file with the arrays inputs and targets")
    if values.ndim not in (2, 3, 4):
        raise ValueError(
            f"its array has the shape {shape}, but must be (height, width) or"
            " (depth, height, width), and may have a last axis of channels"
        )
    if values.ndim == 3 and kind is None:
        kind = "image" if shape[-1] <= MAX_IMAGE_CHANNELS else "volume"
        if kind == "volume" and shape[0] <= MAX_IMAGE_CHANNELS:
            warnings.warn(
                f"{path} has the shape {shape}, and is read as a volume of depth {shape[0]};"
                " an image must have its channels last",
                stacklevel=1,
            )
    if values.ndim == 2 or (values.ndim == 3 and kind == "volume"):
        values = values[..., None]
    if values.shape[-1] > MAX_CHANNELS:
        raise ValueError(
            f"its array has the shape {shape}, whose last axis counts channels, of which there"
            f" may be {MAX_CHANNELS} at most"
        )
    return Raster(values, ".npy")


def read_samples(file: BinaryIO) -> Samples:
    inputs, targets = _read_tables(file, ("inputs", "targets"))
    if len(inputs) != len(targets):
        raise ValueError(
            f"its inputs have the shape {inputs.shape} and its targets {targets.shape},"
            " but both must have one row for each sample"
        )
    return Samples(inputs, targets)


def read_points(file: BinaryIO, path: Path, zipped: bool) -> Array:
    if zipped:
        return _read_tables(file, ("inputs",))[0]
    return _as_table(_read_npy(file, path), "array")


def as_numbers(array: Array, name: str) -> Array:
    """A mask becomes 0 and 255, as in an image file."""
    if array.dtype.kind not in "buif":
        raise ValueError(f"the type of its {name} is {array.dtype}, but must be real numbers")
    if not array.size:
        raise ValueError(f"there is nothing in its {name}, of shape {array.shape}")
    return array * np.uint8(255) if array.dtype.kind == "b" else array


def _read_npy(file: BinaryIO, path: Path) -> Array:
    with _explaining_numpy():
        if isinstance(file, io.BytesIO):
            return np.asarray(np.load(file, allow_pickle=False))
        # Mapped, so that a volume may be larger than memory.
        return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def _read_tables(file: BinaryIO, names: Sequence[str]) -> list[Array]:
    with _explaining_numpy(), np.load(file, allow_pickle=False) as archive:
        if not set(names) <= set(archive.files):
            raise ValueError(
                f"it must hold the arrays {' and '.join(names)},"
                f" but holds {', '.join(archive.files[:10]) or 'none'}"
            )
        return [_as_table(archive[name], name) for name in names]


def _as_table(array: Array, name: str) -> Array:
    array = as_numbers(array.astype(np.uint8) if array.dtype.kind == "b" else array, name)
    if array.ndim not in (1, 2):
        raise ValueError(
            f"the shape of its {name} is {array.shape}, but must be (samples,) or"
            " (samples, columns)"
        )
    return array.reshape(len(array), -1)


@contextmanager
def _explaining_numpy() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "Python objects" in str(error) or "allow_pickle" in str(error):
            raise ValueError(
                "it holds pickled Python objects, which are never loaded; save an array of numbers"
            ) from error
        if "mmap length" in str(error):
            raise EOFError("the array's data is incomplete") from error
        raise
