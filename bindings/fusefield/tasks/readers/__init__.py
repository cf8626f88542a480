"""Data files, recognised by their contents, whatever their names."""

import io
import os
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Data, Samples, slabs
from fusefield.tasks.errors import TaskError, counted
from fusefield.tasks.readers import arrays, pictures, radiance, tiff

_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_EXR, _RGBE = b"v/1\x01", b"#?"


def read_data(path: Path, kind: str | None = None) -> Data:
    """`kind` settles what a file leaves open, such as whether a stack is a volume."""
    with _opened(path) as (file, start):
        data: Data
        if start.startswith(_NPY):
            data = arrays.read_array(file, path, kind)
        elif start.startswith(_ZIP):
            data = arrays.read_samples(file)
        elif start.startswith(_TIFF):
            data = tiff.read_tiff(file, path, kind)
        elif start.startswith(_EXR):
            data = radiance.read_exr(file, path)
        elif start.startswith(_RGBE):
            data = radiance.read_rgbe(file)
        else:
            data = pictures.read_picture(file, path)
        if kind not in (None, data.kind):
            raise ValueError(f"the kind is given as {kind}, but it holds {data}")
        _check_values(data)
        return data


def read_points(path: Path) -> Array:
    """Rows of coordinates, from a .npy file or the `inputs` of a .npz file."""
    with _opened(path) as (file, start):
        if not start.startswith((_NPY, _ZIP)):
            raise ValueError("points must be in a .npy or .npz file")
        points = arrays.read_points(file, path, zipped=start.startswith(_ZIP))
        _check_finite("points", points)
        return points


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BinaryIO, bytes]]:
    """The file and its first bytes. Whatever goes wrong with it becomes a TaskError."""
    try:
        with path.open("rb") as stream:
            file = stream if stream.seekable() else io.BytesIO(stream.read())
            start = file.read(16)
            if not start:
                raise ValueError("it is empty")
            file.seek(0)
            yield file, start
    except arrays.AmbiguousShapeError:
        raise
    except MemoryError:
        raise TaskError(f"cannot read {path}: it does not fit in memory") from None
    except Exception as error:  # decoders raise many kinds of error on a damaged file
        reason = getattr(error, "strerror", None) or " ".join(str(error).split()) or repr(error)
        if isinstance(error, zipfile.BadZipFile | EOFError | RuntimeError):  # codecs raise the last
            reason = f"it is damaged or cut short ({reason})"
        if isinstance(error, PermissionError) and os.path.isdir(path):  # noqa: PTH112 (never raises)
            reason = "Is a directory"
        if isinstance(error, FileNotFoundError) and (twin := _lookalike(path)):
            reason += f"; {twin.name} is there, which differs in case or in how accents are encoded"
        raise TaskError(f"cannot read {path}: {reason}") from error


def folded_name(name: str) -> str:
    """macOS and Windows take other cases and encodings of accents for the same name."""
    return unicodedata.normalize("NFC", name).casefold()


def _lookalike(path: Path) -> Path | None:
    others = (each for each in path.parent.glob("*") if each.name != path.name)
    return next((each for each in others if folded_name(each.name) == folded_name(path.name)), None)


def _check_values(data: Data) -> None:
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
