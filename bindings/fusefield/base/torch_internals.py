"""Every private name of PyTorch's that Fusefield calls, each with a way to do without it.

Most are here because they take a fraction of the time of their public counterpart.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

_Function = TypeVar("_Function")


class _Decorator(Protocol):
    def __call__(self, function: _Function, /) -> _Function: ...


def _find(module: str, name: str, otherwise: Any = None) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return otherwise


EXTENSION_FILE: str = _find("torch", "_C.__file__", f"{torch.__path__[0]}/lib/libtorch_cpu.so")

# Unlike torch.compiler.disable, this imports the compiler only when its function is called.
disable_compiler: _Decorator = _find("torch._compile", "_disable_dynamo", torch.compiler.disable)
is_dynamo_compiling: Callable[[], bool] = _find(
    "torch.compiler",
    "is_dynamo_compiling",
    _find("torch._utils", "is_compiling"),  # before 2.3
)
# Without these, a tensor of torch.func or a fake one is an error where a kernel needs its address.
is_under_torch_func = _find("torch._C", "_are_functorch_transforms_active", lambda: False)
_n_dispatch_modes = _find("torch._C", "_len_torch_dispatch_stack")
_dispatch_mode_at = _find("torch._C", "_get_dispatch_stack_at")
_function_modes = _find("torch.overrides", "_get_current_function_mode_stack")
is_forked_after_cuda = _find("torch.cuda", "_is_in_bad_fork", lambda: False)

current_gpu = _find("torch._C", "_cuda_getDevice", lambda: torch.cuda.current_device())
current_stream = _find(
    "torch._C", "_cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
allocate = _find(
    "torch._C",
    "_cuda_cudaCachingAllocator_raw_alloc",
    lambda n_bytes, stream: torch.cuda.caching_allocator_alloc(n_bytes, stream=stream),
)
free = _find(
    "torch._C", "_cuda_cudaCachingAllocator_raw_delete", torch.cuda.caching_allocator_delete
)

# Without these, a backward pass computes every gradient that is required, and shares no work.
_will_run = _find("torch._C", "_will_engine_execute_node")
current_backward_pass = _find("torch._C", "_current_graph_task_id")
after_backward_pass = _find("torch.autograd", "Variable._execution_engine.queue_callback")
CAN_SHARE_WORK = bool(_will_run and current_backward_pass and after_backward_pass)


def is_awaited(node: Any) -> bool | None:
    """Whether the backward pass that is running has a use for what flows to `node`.

    None is a slow yes. For a leaf that `autograd.grad` was asked about, PyTorch answers with an
    exception, which takes 60 µs, and 8 ms in PyTorch 2.1.
    """
    try:
        return node is not None and (not _will_run or _will_run(node))
    except RuntimeError:
        return None


def direct_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the 12 µs that it spends on torch.func."""
    apply: Callable[..., Any] = getattr(
        super(torch.autograd.Function, function), "apply", function.apply
    )
    return apply


def is_in_forward_mode() -> bool:
    return getattr(forward_ad, "_current_level", -1) >= 0


def is_in_a_tracing_mode() -> bool:
    if not (_n_dispatch_modes and _dispatch_mode_at):
        return torch.compiler.is_compiling()
    n_modes, names = _n_dispatch_modes(), ("FakeTensorMode", "ProxyTorchDispatchMode")
    return n_modes > 0 and any(type(_dispatch_mode_at(i)).__name__ in names for i in range(n_modes))


def is_exporting() -> bool:
    # In PyTorch 2.11, torch.compile takes the public function to be true.
    flag = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else bool(flag)


def as_graph_input(number: int) -> int:
    """torch.compile takes the result for a variable, and does not compile again for each value."""
    variable: int = _find("torch.fx.experimental.sym_node", "DynamicInt", int)(number)
    return variable


def default_device() -> torch.device | None:
    """That of a `torch.device` context or `set_default_device`, if there is one."""
    if not _function_modes:  # a choice of the CPU then looks like none
        return None if torch.empty(0).is_cpu else torch.empty(0).device
    contexts = [mode for mode in _function_modes() if type(mode).__name__ == "DeviceContext"]
    return torch.device(contexts[-1].device) if contexts else None


def parameter_of(module: torch.nn.Module, name: str) -> Tensor:
    """`getattr` is slow on a module, but only it sees parametrizations and replicas."""
    found = getattr(module, "_parameters", {}).get(name)
    parameter: Tensor = getattr(module, name) if found is None else found
    return parameter


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return any(getattr(module, name, None) for name in ("_forward_hooks", "_forward_pre_hooks"))


def has_gradient_hooks(tensor: Tensor) -> bool:
    names = "_backward_hooks", "_post_accumulate_grad_hooks"
    return any(getattr(tensor, name, None) for name in names)


def version_of(tensor: Tensor) -> object:
    """Changes when the tensor is written to. Without the counter, it always changes."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", object())


def takes_half_gradient(node: Any) -> bool:
    """Of a node of autograd's graph. Where PyTorch does not tell, it may."""
    inputs = getattr(node, "_input_metadata", None)
    return inputs is None or any(each.dtype is torch.float16 for each in inputs)


_unscale_together = _find("torch", "_amp_foreach_non_finite_check_and_unscale_")


def unscale_and_check(gradients: Sequence[Tensor], found: Tensor, factor: Tensor) -> None:
    """Multiplies them by `factor`, and sets the float32 `found` if one is not finite."""
    if found.is_cuda and _unscale_together:  # in one launch
        _unscale_together(list(gradients), found, factor)
        return
    for gradient in gradients:
        found.masked_fill_(~torch.stack(gradient.mul_(factor).aminmax()).isfinite().all(), 1)


def abandon_pool(device: torch.device, pool: Any) -> None:
    """After a capture that failed. Without this, PyTorch's cache never shrinks again."""
    end = _find("torch._C", "_cuda_endAllocateToPool")
    release = _find("torch._C", "_cuda_releasePool")
    if end and release:
        with contextlib.suppress(RuntimeError):  # a release that has done so by itself
            end(device.index, pool)
            release(device.index, pool)


def guarding_everything() -> contextlib.AbstractContextManager[object] | None:
    """For what torch.compile traces within. By default it misses a module's first hook, and any
    change to a tensor that a module holds, such as to `requires_grad`.
    """
    config = _find("torch._dynamo", "config")
    shortcuts = "skip_nnmodule_hook_guards", "skip_tensor_guards_with_matching_dict_tags"
    if not all(hasattr(config, name) for name in shortcuts):
        return None
    patch: contextlib.AbstractContextManager[object] = config.patch(dict.fromkeys(shortcuts, False))
    return patch


def metadata_of(state_dict: object, prefix: str) -> dict[str, Any]:
    """What a state dict holds about the module at `prefix`, beside its keys."""
    metadata: dict[str, Any] = getattr(state_dict, "_metadata", {}).get(prefix[:-1], {})
    return metadata
