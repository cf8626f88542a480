"""Whether PyTorch is running a call or following it, on every release from 2.1 on."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

_Result = TypeVar("_Result")

HAS_OPERATORS = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 11)

is_dynamo_compiling: Callable[[], bool] = getattr(
    torch.compiler, "is_dynamo_compiling", None
) or getattr(torch._utils, "is_compiling")  # noqa: B009


@_disable_dynamo  # unlike torch.compiler.disable, this imports the compiler only when called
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
    return is_dynamo_compiling() or (_len_torch_dispatch_stack() > 0 and _is_in_a_tracing_mode())


def is_transforming() -> bool:
    """True under torch.func, forward-mode derivatives and torch.jit.trace."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return not is_dynamo_compiling() and _is_tracing()


def needs_plain_operations() -> bool:
    """Whether PyTorch could not follow a kernel that is launched on raw pointers."""
    return is_building_a_graph() or is_transforming()


def _is_in_a_tracing_mode() -> bool:
    modes = map(torch._C._get_dispatch_stack_at, range(_len_torch_dispatch_stack()))
    return any(
        type(mode).__name__ in ("FakeTensorMode", "ProxyTorchDispatchMode") for mode in modes
    )
