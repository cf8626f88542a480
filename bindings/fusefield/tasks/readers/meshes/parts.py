"""What trimesh's loaders give, and take."""

import io
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fusefield.tasks.data import Array


class Part(NamedTuple):
    arrays: dict[str, Any]
    placement: Array = np.eye(4)


def parts_of(loaded: dict[str, Any]) -> list[Part]:
    return list(map(Part, loaded["geometry"].values() if "geometry" in loaded else [loaded]))


def text_of(file: BinaryIO) -> str:
    """Only names and comments can be other than ASCII."""
    return io.TextIOWrapper(io.BytesIO(file.read()), "utf-8-sig", "replace").read()


def point_of(key: str, numbers: str) -> str:
    """The first three. A weight or a colour may follow them on some lines only."""
    if "," in numbers or len(numbers.split()) < 3:
        raise ValueError(f"'{key} {numbers.strip():.60}' is not three numbers with decimal points")
    return " ".join(numbers.split()[:3])
