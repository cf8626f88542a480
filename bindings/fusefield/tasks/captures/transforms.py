"""A transforms file, as Blender's scenes, instant-ngp and nerfstudio write it."""

from __future__ import annotations

import json
import math
import reprlib
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fusefield.config.commented_json import parse_commented_json
from fusefield.config.section import as_number
from fusefield.radiance import Cameras
from fusefield.tasks.errors import TaskError

MAX_FILE_BYTES = 2**26
MAX_SIDE = 2**16
_NAMES = ("transforms_train.json", "transforms.json")
_COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2")
_PERSPECTIVE = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "RADIAL", "SIMPLE_RADIAL")
_FISHEYE = ("OPENCV_FISHEYE", "RADIAL_FISHEYE", "SIMPLE_RADIAL_FISHEYE")
_OTHER_LENSES = (
    "k5",
    "k6",
    "latlong",
    "equirectangular",
    "orthographic",
    "ftheta_p1",
    "sx1",
    "sy1",
)
_MAX_STRETCH_IN_PIXELS = 1.5  # of the smaller size, whose sides were rounded

Size = tuple[int, int]


@dataclass(frozen=True)
class Frame:
    file: Path
    number: int
    own: Mapping[str, Any]
    shared: Mapping[str, Any]

    @property
    def name(self) -> str:
        name = self.own.get("file_path")
        return name if isinstance(name, str) else ""

    @contextmanager
    def named(self) -> Iterator[None]:
        """Turns a ValueError into a message that names this frame."""
        try:
            yield
        except ValueError as error:
            which = f"frame {self.number}" + (f" ({self.name})" if self.name else "")
            raise TaskError(f"cannot use {which} of {self.file}: {error}") from error

    def declared_size(self) -> Size | None:
        keys = ChainMap(dict(self.own), dict(self.shared))
        with self.named():
            width, height = (number(keys, key, 0) for key in "wh")
            if not (width or height):
                return None
            if not (1 <= width <= MAX_SIDE and 1 <= height <= MAX_SIDE):
                raise ValueError(
                    f"w and h are {width:g} and {height:g}, which is no picture's size"
                )
        return round(width), round(height)

    def camera(self, picture_size: Size | None) -> Cameras:
        """The size of the picture serves where the file gives none."""
        keys = ChainMap(dict(self.own), dict(self.shared))
        size = self.declared_size() or picture_size
        assert size
        with self.named():
            if picture_size and not has_same_shape(size, picture_size):
                raise ValueError(
                    "its picture is {}x{}, but its lens is for {}x{}".format(*picture_size, *size)
                )
            is_fisheye = _is_fisheye(keys)
            centre = [number(keys, "cx", size[0] / 2), number(keys, "cy", size[1] / 2)]
            camera = Cameras(
                poses=_pose(self.own.get("transform_matrix"))[None],
                intrinsics=torch.tensor([[*self._focal_lengths(size, is_fisheye), *centre]]),
                sizes=torch.tensor([size]),
                distortions=torch.tensor([_distortion(keys)]),
                is_fisheye=torch.tensor([is_fisheye]),
            )
        return camera.resized(torch.tensor(picture_size or size))

    def _focal_lengths(self, size: Size, is_fisheye: bool) -> tuple[float, float]:
        def along(axis: str, side: int, keys: Mapping[str, Any]) -> float | None:
            length, angle = (number(keys, f"{key}_{axis}", 0) for key in ("fl", "camera_angle"))
            if length < 0 or not (length or 0 <= angle < math.pi * (1 + is_fisheye)):
                raise ValueError(
                    f"fl_{axis} is {length:g} and camera_angle_{axis} {angle:g}, but the first"
                    " must be positive, or the second an angle in radians"
                )
            reach = angle / 2 if is_fisheye else math.tan(angle / 2)
            return length or (side / 2 / reach if angle else None)

        x, y = (
            along(axis, side, self.own) or along(axis, side, self.shared)
            for axis, side in zip("xy", size, strict=True)
        )
        if either := x or y:
            return x or either, y or either
        raise ValueError("it has no lens: neither it nor the file gives fl_x or camera_angle_x")


@dataclass(frozen=True)
class Transforms:
    path: Path
    keys: Mapping[str, Any]
    frames: list[Frame]


def is_capture(path: Path) -> bool:
    """Any other folder may hold frames or a DICOM series."""
    return any(path.glob("transforms*.json")) if path.is_dir() else path.suffix.lower() == ".json"


def read_transforms(path: Path) -> Transforms:
    """`path` is the file, or its folder."""
    try:
        if path.is_dir():
            found = [path / name for name in _NAMES if (path / name).is_file()]
            if not found:
                raise ValueError(f"it is a folder with neither {' nor '.join(_NAMES)}")
            path = found[0]
        with path.open("rb") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise ValueError(f"it has more than {MAX_FILE_BYTES:,} bytes")
        keys = parse_commented_json(text, allows_nan=True)  # as Python writes it
        frames = keys.get("frames") if isinstance(keys, dict) else None
        if not (isinstance(frames, list) and frames and all(isinstance(f, dict) for f in frames)):
            raise ValueError('it needs "frames", a list of objects with a pose and a picture each')
    except json.JSONDecodeError as error:
        raise TaskError(f"cannot read {path}: it is not JSON ({error})") from error
    except (OSError, ValueError) as error:
        raise TaskError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    return Transforms(path, keys, [Frame(path, i, own, keys) for i, own in enumerate(frames)])


def number(keys: Mapping[str, Any], key: str, default: float) -> float:
    if keys.get(key) is None:
        return default
    value = as_number(keys[key])
    if value is None or not abs(value) < 1e30:
        raise ValueError(f"{key} is {reprlib.repr(keys[key])}, but must be a finite number")
    return float(value)


def has_same_shape(first: Size, second: Size) -> bool:
    (width, height), (wide, high) = sorted([first, second])
    return abs(width * high - height * wide) <= _MAX_STRETCH_IN_PIXELS * max(wide, high)


def _distortion(keys: Mapping[str, Any]) -> list[float]:
    if (listed := keys.get("distortion_params")) is not None:  # nerfstudio's other form
        if not (isinstance(listed, list) and len(listed) == len(_COEFFICIENTS)):
            raise ValueError(f"distortion_params must list {', '.join(_COEFFICIENTS)}")
        keys = dict(zip(_COEFFICIENTS, listed, strict=True))
    return [number(keys, key, 0.0) for key in _COEFFICIENTS]


def _is_fisheye(keys: Mapping[str, Any]) -> bool:
    model = keys.get("camera_model") or "OPENCV"
    others = [f"{key} is set" for key in _OTHER_LENSES if keys.get(key)]
    if str(model).upper() not in _PERSPECTIVE + _FISHEYE:
        others = [f"camera_model is {reprlib.repr(model)}"]
    if others:
        known = ", ".join(_PERSPECTIVE + _FISHEYE)
        raise ValueError(f"its lens model is unknown: {others[0]}. Known are {known}")
    return model.upper() in _FISHEYE or bool(keys.get("is_fisheye"))


def _pose(rows: Any) -> Tensor:
    try:
        matrix = torch.tensor(rows, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        matrix = torch.empty(0)
    if matrix.shape not in ((3, 4), (4, 4)):
        raise ValueError("transform_matrix must be 3 or 4 rows of 4 numbers")
    if not matrix.isfinite().all():
        raise ValueError("its pose is not finite")
    if (matrix[3:, :3].abs() > 1e-4).any():
        raise ValueError("the last row of transform_matrix is not 0, 0, 0, 1; is it transposed?")
    # Blender writes the scale of the camera's object into its pose.
    axes = matrix[:3, :3] / matrix[:3, :3].norm(dim=0)
    if not (axes.T @ axes - torch.eye(3)).abs().max() < 0.02:
        raise ValueError("its pose is not a rotation and a shift")
    return torch.cat([axes, matrix[:3, 3:]], dim=1)
