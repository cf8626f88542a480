"""What keeps a step from being captured, and where in the user's code that is."""

from __future__ import annotations

import contextlib
import inspect
import linecache
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import fusefield.errors
from fusefield.base.capture import reacting_to_waits

BEYOND_THE_LOSS = "the backward pass or the optimizer"
_WAIT = "called a synchronizing CUDA operation"
_PACKAGES = Path(fusefield.errors.__file__).parent
_LIBRARIES = tuple(
    f"{each}/"
    for each in (Path(torch.__file__).parent, _PACKAGES, _PACKAGES.with_name("tinycudann"))
)

Frame = tuple[str, int]


class Obstacle(Exception):
    """Its text completes "steps are not captured, because"."""


def users_line(frames: Iterable[Frame]) -> str | None:
    """The innermost of `frames` that is in neither PyTorch nor Fusefield, with its text."""
    for file, number in reversed(list(frames)):
        if not file.startswith(_LIBRARIES):
            text = linecache.getline(file, number).strip()
            return f"{file}:{number}" + (f" ({text})" if text else "")
    return None


def frames_of(stack: Iterable[traceback.FrameSummary]) -> list[Frame]:
    return [(frame.filename, frame.lineno or 0) for frame in stack]


def line_of_node(node: torch.fx.Node) -> str:
    found = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    return users_line((file, int(number)) for file, number in found) or "the loss"


def function_behind(loss: Any) -> Any:
    """The Python function that a callable runs, if any."""
    for each in (loss, *(getattr(loss, name, None) for name in ("func", "forward", "__call__"))):
        if each is not None and hasattr(function := inspect.unwrap(each), "__code__"):
            return function
    return None


def line_of_function(loss: Any) -> str:
    code = getattr(function_behind(loss), "__code__", None)
    return f"the loss at {code.co_filename}:{code.co_firstlineno}" if code else "the loss"


@contextlib.contextmanager
def noting_waits(device: torch.device, locate: Callable[[list[Frame]], str]) -> Iterator[list[str]]:
    """Lists the places where the host waits for the GPU. `locate` names that of a stack."""
    places: list[str] = []
    with reacting_to_waits(device, "warn"), warnings.catch_warnings():
        show_usually = warnings.showwarning

        def show(message: Any, *details: Any) -> None:
            if _WAIT in str(message):
                stack = frames_of(traceback.extract_stack())
                places.append(locate([each for each in stack if each[0] != warnings.__file__]))
            else:
                show_usually(message, *details)

        warnings.filterwarnings("always", f".*{_WAIT}")
        warnings.showwarning = show  # type: ignore[assignment]
        yield places
