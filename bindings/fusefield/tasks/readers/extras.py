"""The decoders that are too heavy to come with every installation."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusefield.tasks.errors import TaskError


def import_codecs(needed_for: str) -> Any:
    return _import("imagecodecs", "codecs", needed_for)


def import_openexr() -> Any:
    return _import("OpenEXR", "exr", "EXR files")


def import_av() -> Any:
    return _import("av", "video", "video files")


def import_pydicom() -> Any:
    return _import("pydicom", "dicom", "DICOM files")


def import_simpleitk() -> Any:
    return _import("SimpleITK", "itk", "MetaImage and NRRD files")


def import_onnxscript() -> Any:
    return _import("onnxscript", "onnx", "ONNX files")


@contextmanager
def explaining_missing_codecs() -> Iterator[None]:
    """tifffile finds out only while it decodes that it cannot do without imagecodecs."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ImportError) or "'imagecodecs'" in str(error):
            import_codecs("TIFF files with this compression or depth")
        raise


def _import(package: str, extra: str, needed_for: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        # Left to itself, pip would take NumPy 2 along, which an old PyTorch cannot use.
        keeping = ' "numpy<2"' if np.__version__.startswith("1.") else ""
        raise TaskError(
            f'{needed_for} need the package {package}: pip install "fusefield[{extra}]"{keeping}'
        ) from None
