"""Frames that follow each other: those of an animation, or the pictures of a folder."""

import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from fusefield.tasks.data import Array, format_size
from fusefield.tasks.readers import colours, limits

_OTHER_PICTURES = (".exr", ".hdr", ".npy")
_DOCUMENTS = (".pdf", ".ps", ".eps", ".h5", ".hdf", ".mpg", ".mpeg")


def pictures_among(files: Iterable[Path]) -> list[Path]:
    from PIL import Image

    suffixes = {*Image.registered_extensions(), *_OTHER_PICTURES}.difference(_DOCUMENTS)
    return [path for path in files if path.suffix.lower() in suffixes]


def in_order(pictures: Sequence[Path]) -> list[Path]:
    """By the numbers in their names, so that frame 10 follows frame 9."""
    names = sorted((path.name for path in pictures), reverse=True)  # so each pattern has its first
    patterns = {re.sub(r"\d+", "0", name.lower()): name for name in names}
    if len(patterns) > 1:
        first, second, *_ = sorted(patterns.values())
        raise ValueError(
            f"the names of frames may differ only in their numbers, but it has {first} and"
            f" {second}; move those that are no frames elsewhere"
        )

    def numbers(path: Path) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d+", path.stem)]

    ordered = sorted(pictures, key=numbers)
    table = np.array([numbers(path) for path in ordered], object).reshape(len(ordered), -1)
    counters = [column for column in table.T if len(set(column)) > 1]
    steps = np.diff(counters[0]).tolist() if len(counters) == 1 else []
    gaps = [i for i, step in enumerate(steps) if step != min(steps)]
    if gaps and len(gaps) <= len(steps) / 4:  # more uneven than that are times, not counts
        before, after = (path.name for path in ordered[gaps[0] : gaps[0] + 2])
        warnings.warn(f"the frames' numbers jump from {before} to {after}", stacklevel=1)
    return ordered


def stacked(frames: Iterable[Array], names: Sequence[str]) -> Array:
    """(frames, height, width, channels), of as many frames as come, with a name for each.

    Programs that shrink files save single frames as grey or without alpha, so those are widened.
    """
    stack, n_frames = None, 0
    for name, frame in zip(names, frames, strict=False):
        if stack is None:
            limits.check_frames(frame.shape[1::-1], len(names), frame.shape[-1], frame.itemsize)
            stack = np.empty((len(names), *frame.shape), frame.dtype)
        if frame.shape[:2] != stack.shape[1:3] or frame.dtype != stack.dtype:
            raise ValueError(
                f"its frames must be alike, but {names[0]} has {_form(stack[0])} and {name} has"
                f" {_form(frame)}"
            )
        counts = frame.shape[-1], stack.shape[-1]
        if counts[0] != counts[1]:
            if max(counts) > 4:
                raise ValueError(f"{names[0]} and {name} differ in their number of channels")
            n_channels = (3 if max(counts) > 2 else 1) + any(n % 2 == 0 for n in counts)
            frame, stack = _widened(frame, n_channels), _widened(stack, n_channels)
        stack[n_frames], n_frames = frame, n_frames + 1
    if stack is None:
        raise EOFError("it has no frame")
    return stack[:n_frames]


def _widened(values: Array, n_channels: int) -> Array:
    if values.shape[-1] == n_channels:
        return values
    wide = np.full((*values.shape[:-1], n_channels), colours.white_of(values), values.dtype)
    has_alpha = values.shape[-1] % 2 == 0
    wide[..., : 3 if n_channels > 2 else 1] = values[..., :-1] if has_alpha else values
    if has_alpha:
        wide[..., -1] = values[..., -1]
    return wide


def _form(frame: Array) -> str:
    return f"{format_size(frame.shape[1::-1])} pixels of {frame.dtype.name}"
