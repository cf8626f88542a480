"""Kernels that users write, compiled and launched the way ours are."""

from __future__ import annotations

import numbers
import operator
import re
import struct
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusefield.cuda import nvrtc
from fusefield.cuda.architectures import OLDEST
from fusefield.cuda.device import device_for
from fusefield.cuda.fused.device_function import require_identifier
from fusefield.cuda.launch import Int64, Launch, ceil_div
from fusefield.errors import KernelError

_MAX_PARAMETERS = 64  # what the launcher passes on
_MAX_BLOCK_SIZE = 1024
_MAX_BLOCKS = 2**31 - 1
# For each kind and size of signature.cuh: its format in `struct`, and the dtype of such an array.
_NUMBERS = {
    "f4": ("f", "float32"),
    "f8": ("d", "float64"),
    "b1": ("?", "bool"),
    **{
        f"i{size}": (code, f"int{8 * size}")
        for size, code in zip((1, 2, 4, 8), "bhiq", strict=True)
    },
    **{
        f"u{size}": (code, f"uint{8 * size}")
        for size, code in zip((1, 2, 4, 8), "BHIQ", strict=True)
    },
}


def compile_kernel(source: str, name: str) -> CompiledKernel:
    """Compiles a CUDA kernel of your own, which can call a model's `device_function`.

    The result is called as `kernel(n_threads, *arguments, block_size=128, shared_bytes=0)`.

    Args:
        source: CUDA C++17, without the standard library. A mistake raises `KernelError`.
        name: A `__global__` function in it, whose parameters are pointers and numbers.

    Example:
        >>> source = "__global__ void count(float* out) { out[threadIdx.x] = threadIdx.x; }"
        >>> count = fusefield.compile_kernel(source, "count")
        >>> if torch.cuda.is_available():
        ...     count(128, torch.empty(128, device="cuda"))
    """
    require_identifier(name)
    if not isinstance(source, str):
        raise TypeError(f"source must be CUDA source in a str, not {type(source).__name__}")
    source += (
        '\n#include "fusefield/signature.cuh"\n'
        f"__device__ fusefield::Signature<decltype({name})> fusefield_signature;\n"
    )
    sm = arch = OLDEST  # without a GPU, mistakes in the source still show
    if torch.cuda.is_available() and (gpu := device_for(torch.device("cuda"))):
        major, minor = torch.cuda.get_device_capability()
        sm, arch = 10 * major + minor, gpu.limits.arch
    cubin = nvrtc.cached_cubin(source, sm, arch)
    entry = re.search(rf"\.nv\.constant0\.({name}|_Z{len(name)}{name}\w+)\0".encode(), cubin)
    signature = re.search(rb"fusefield signature:\0((?:[vrw]..)*);", cubin)
    if not (entry and signature):
        raise KernelError(f"{name} must be a __global__ function outside any namespace")
    parameters = re.findall("...", signature[1].decode())
    if len(parameters) > _MAX_PARAMETERS:
        raise KernelError(
            f"{name} has {len(parameters)} parameters; the limit is {_MAX_PARAMETERS}"
        )
    if "v?0" in parameters:
        position = parameters.index("v?0")
        raise KernelError(f"parameter {position} of {name} must be a pointer or a plain number")
    return CompiledKernel(source, name, entry[1].decode(), tuple(parameters))


@dataclass(frozen=True)
class _UserLaunch(Launch):
    @property
    def source(self) -> str:
        return self.kernel


class CompiledKernel:
    def __init__(self, source: str, name: str, entry: str, parameters: tuple[str, ...]) -> None:
        self._source, self._name, self._entry, self._parameters = source, name, entry, parameters

    def __call__(
        self, n_threads: int, *arguments: Any, block_size: int = 128, shared_bytes: int = 0
    ) -> None:
        """Starts at least `n_threads` threads on the tensors' GPU and its current stream."""
        if len(arguments) != len(self._parameters):
            raise TypeError(
                f"{self._name} takes the number of threads and {len(self._parameters)} arguments,"
                f" but got {len(arguments)}"
            )
        _require_within("block_size", block_size, 1, _MAX_BLOCK_SIZE)
        _require_within("n_threads", n_threads, 0, _MAX_BLOCKS * block_size)
        _require_within("shared_bytes", shared_bytes, 0, 2**31)
        words = tuple(Int64(self._word(i, argument)) for i, argument in enumerate(arguments))
        devices = {each.device for each in arguments if isinstance(each, Tensor)}
        gpu = device_for(next(iter(devices))) if len(devices) == 1 else None
        if gpu is None:
            found = " and ".join(sorted(map(str, devices))) or "nothing"
            raise ValueError(
                f"{self._name} needs tensors on one NVIDIA GPU of compute capability"
                f" {OLDEST / 10} or newer, but got {found}"
            )
        blocks = ceil_div(n_threads, block_size), 1
        launch = _UserLaunch(
            self._entry,
            self._source,
            blocks,
            block_size,
            {"words": words},
            shared_bytes,
            starts_early=False,
        )
        gpu.run(gpu.plan([launch]))
        for parameter, argument in zip(self._parameters, arguments, strict=True):
            if parameter[0] == "w" and argument is not None and not argument.is_inference():
                increment_version(argument)

    def _word(self, position: int, argument: Any) -> int:
        """The argument's bits, checked against what the kernel declares."""
        parameter, where = self._parameters[position], f"argument {position} of {self._name}"
        code, dtype = _NUMBERS.get(parameter[1:], ("", None))
        if parameter[0] == "v":
            try:
                if isinstance(argument, numbers.Real):
                    bits = struct.pack(f"<{code}", argument).ljust(8, b"\0")
                    return int.from_bytes(bits, "little", signed=True)
            except (struct.error, OverflowError):
                pass
            raise TypeError(f"{where} is {argument!r}, but must be a number that {dtype} holds")
        if argument is None:
            return 0
        if not isinstance(argument, Tensor):
            raise TypeError(f"{where} must be a tensor or None, not {type(argument).__name__}")
        if dtype and str(argument.dtype) != f"torch.{dtype}":
            raise TypeError(f"{where} has {argument.dtype}, but the kernel takes torch.{dtype}")
        if not argument.is_contiguous():
            raise ValueError(f"{where} must be contiguous")
        return argument.data_ptr()


def _require_within(name: str, value: int, least: int, most: int) -> None:
    if not least <= operator.index(value) <= most:
        raise ValueError(f"{name} is {value}, but must be from {least} to {most}")
