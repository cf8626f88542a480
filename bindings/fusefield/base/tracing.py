"""Whether PyTorch is running a call or following it, on every release from 2.1 on."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fusefield.base import torch_internals
from fusefield.base.torch_internals import disable_compiler, is_dynamo_compiling

_Result = TypeVar("_Result")

HAS_OPERATORS = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 11)


@disable_compiler
def outside_the_graph(function: Callable[..., _Result], *arguments: Any) -> _Result:
    return function(*arguments)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `function` out of torch.compile's graph, at almost no cost to eager calls."""

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling():
            return outside_the_graph(function, *arguments)
        return function(*arguments)

    return call


def is_building_a_graph() -> bool:
    """True under torch.compile, torch.export and their kin, where tensors may have no memory."""
    return is_dynamo_compiling() or torch_internals.is_in_a_tracing_mode()


def is_transforming() -> bool:
    """True under torch.func, forward-mode derivatives and torch.jit.trace."""
    if torch_internals.is_under_torch_func() or torch_internals.is_in_forward_mode():
        return True
    return not is_dynamo_compiling() and torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def needs_plain_operations() -> bool:
    """Whether PyTorch could not follow a kernel that is launched on raw pointers."""
    return is_building_a_graph() or is_transforming()
