"""A capture's frames become views to train on and views to score."""

from __future__ import annotations

import functools
import math
import os
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fusefield.radiance import Cameras, Views
from fusefield.tasks.captures.paths import find_files
from fusefield.tasks.captures.pictures import Picture, gathered, read_frame_picture, read_mask
from fusefield.tasks.captures.placement import place_scene
from fusefield.tasks.captures.transforms import Frame, Size, Transforms, read_transforms
from fusefield.tasks.errors import TaskError, counted

HELD_OUT = 0.125
SCORED_VIEWS = 8
_MAX_NAMED = 20


@dataclass(frozen=True)
class Capture:
    """Posed pictures, as `read_capture` returns them.

    Args:
        training: The views to learn from.
        scored: Held-out views, or some of the training views if `held_out` is 0.
        held_out: The share that was held out, or None where the files say which views.
        scene: The "centre", "side" and "aabb_scale" of a cube around what the cameras look at, and
            any "backdrop".
        files: All that was read.
        picture_size: The width and height of the first training picture, before shrinking.

    Example:
        >>> capture = captures.read_capture("data/spheres", max_side=16)
        >>> origins, directions, rgba = capture.training.draw(1024)
        >>> capture.scored.picture(0).shape
        torch.Size([16, 16, 4])
    """

    training: Views
    scored: Views
    held_out: float | None
    scene: Mapping[str, Any]
    files: Sequence[Path]
    picture_size: Size
    kind = "capture"

    @functools.cached_property
    def checksum(self) -> int:
        """Of the files' bytes."""
        total = 0
        for path in self.files:
            total = zlib.crc32(path.read_bytes(), total)
        return total

    def __str__(self) -> str:
        sizes = self.training.cameras.sizes
        width, height = sizes.amax(0).tolist()
        return (
            f"{counted(len(self.training), 'view')} of {'up to ' * (len(sizes.unique(dim=0)) > 1)}"
            f"{width}x{height} to train on, and {len(self.scored)} to score"
        )


class _Shot(NamedTuple):
    frame: Frame
    picture: Path
    mask: Path | None
    dynamic_mask: Path | None


def read_capture(
    path: str | os.PathLike[str],
    max_side: int | None = None,
    held_out: float = HELD_OUT,
    scored_views: int = SCORED_VIEWS,
) -> Capture:
    """Reads posed pictures into the CPU's memory. What cannot be used raises `TaskError`.

    Args:
        path: A transforms file, or its folder. A frame without a picture is skipped with a warning.
        max_side: Larger pictures are shrunk to this many pixels along their longer side.
        held_out: Unless the files say which, this share of the views is held out, evenly from the
            first on.
        scored_views: At most so many of those are read, evenly from the first on.

    Example:
        >>> print(captures.read_capture("data/spheres", max_side=16))
        56 views of 16x16 to train on, and 8 to score
    """
    if not (0 <= held_out < 1 and scored_views >= 1 and (max_side is None or max_side >= 1)):
        raise ValueError(
            "held_out must be from 0 to below 1, and max_side and scored_views positive"
        )
    transforms = read_transforms(Path(path))
    shots, files = _shots_of(transforms), [transforms.path]
    share: float | None = None
    if not shots:
        first = transforms.frames[0].name or "that of frame 0"
        raise TaskError(f"none of the pictures of {transforms.path} is there, such as {first}")
    if scored := next(filter(None, map(_shots_of, _test_files_beside(transforms.path))), []):
        training = shots
        files.append(scored[0].frame.file)
    elif listed := _listed_split(transforms, shots):
        training, scored = listed
    else:
        share = held_out
        is_held = [math.floor(i * share) > math.floor((i - 1) * share) for i in range(len(shots))]
        training = [shot for shot, held in zip(shots, is_held, strict=True) if not held]
        scored = [shot for shot, held in zip(shots, is_held, strict=True) if held] or training
    if len(training) < 2:
        raise TaskError(
            f"{transforms.path} has {counted(len(shots), 'view')} with a picture, and"
            f" {len(training)} to train on, but depth can only be found from two or more"
        )
    n_scored = min(len(scored), scored_views)
    scored = [scored[i * len(scored) // n_scored] for i in range(n_scored)]
    files += [file for shot in (*training, *scored) for file in shot[1:] if file]
    (to_learn, size), (to_score, _) = (_views_of(each, max_side) for each in (training, scored))
    for views, use in ((to_learn, "train on"), (to_score, "score")):
        if views.is_known is not None and not views.is_known.any():
            raise TaskError(f"the masks of {transforms.path} leave no pixel to {use}")
    return Capture(to_learn, to_score, share, place_scene(to_learn, transforms), files, size)


def _limited_size(size: Size, max_side: int | None) -> Size:
    zoom = min(max_side / max(size), 1) if max_side else 1
    return max(round(size[0] * zoom), 1), max(round(size[1] * zoom), 1)


def _shots_of(transforms: Transforms) -> list[_Shot]:
    folder, frames = transforms.path.parent, transforms.frames
    pictures = find_files(folder, [frame.name for frame in frames])
    mask_names = [str(frame.own.get("mask_path") or "") for frame in frames]
    shots, missing = [], []
    for frame, picture, mask_name, mask in zip(
        frames, pictures, mask_names, find_files(folder, mask_names), strict=True
    ):
        if picture is None:
            missing.append(frame.name or f"frame {frame.number}")
        elif mask_name and mask in (None, picture):
            with frame.named():
                raise ValueError(f"its mask {mask_name} is missing")
        else:
            moving = picture.with_name(f"dynamic_mask_{picture.stem}.png")
            shots.append(_Shot(frame, picture, mask, moving if moving.is_file() else None))
    names = ", ".join(missing[:_MAX_NAMED]) + ", ..." * (len(missing) > _MAX_NAMED)
    if missing:
        skipped = f"skipped {counted(len(missing), 'frame')} of {transforms.path}"
        warnings.warn(f"{skipped} without a picture: {names}", stacklevel=1)
    return shots


def _test_files_beside(path: Path) -> Iterator[Transforms]:
    for split in ("test", "val") if path.stem.endswith("_train") else ():
        if (other := path.with_stem(path.stem.removesuffix("train") + split)).is_file():
            yield read_transforms(other)


def _listed_split(
    transforms: Transforms, shots: list[_Shot]
) -> tuple[list[_Shot], list[_Shot]] | None:
    def listed(split: str) -> list[_Shot]:
        names = transforms.keys.get(f"{split}_filenames") or []
        if not isinstance(names, list):
            raise TaskError(f"cannot read {transforms.path}: {split}_filenames must be a list")
        paths = set(find_files(transforms.path.parent, list(map(str, names))))
        return [shot for shot in shots if shot.picture in paths]

    training, scored = listed("train"), listed("test") or listed("val")
    if not (training or scored):
        return None
    chosen = {shot.frame.number for shot in (*training, *scored)}
    rest = [shot for shot in shots if shot.frame.number not in chosen]
    return (training or rest, scored or rest) if scored or rest else None


def _views_of(shots: list[_Shot], max_side: int | None) -> tuple[Views, Size]:
    """Also returns the size of the first picture."""
    pictures, cameras, sizes = list[Picture](), list[Cameras](), list[Size]()
    for frame, path, mask, dynamic_mask in shots:
        declared = frame.declared_size()
        with frame.named():
            picture = read_frame_picture(path, declared)
            if mask:
                picture = picture.masked(read_mask(mask, declared))
            if dynamic_mask:  # instant-ngp's, which marks what to leave out
                picture = picture.masked(~read_mask(dynamic_mask, declared))
        size = _limited_size(picture.size, max_side)
        cameras.append(frame.camera(picture.size).resized(torch.tensor(size)))
        pictures.append(picture.shrunk(size))
        sizes.append(picture.size)
        with frame.named():
            if cameras[-1].resized(torch.tensor([8, 8])).rays_of_view(0)[1].isnan().all():
                raise ValueError(
                    "its lens gives no pixel a ray; check its distortion and focal length"
                )
    names = [shot.frame.name for shot in shots]
    return gathered(pictures, Cameras.joined(cameras), names), sizes[0]
