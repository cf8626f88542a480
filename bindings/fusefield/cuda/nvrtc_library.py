"""Finds and opens NVRTC, which every Linux CUDA build of PyTorch brings along."""

import ctypes
import functools
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from fusefield.errors import KernelError

# Under site-packages, for CUDA 13 on and for CUDA 12.
_WHEEL_LAYOUTS = ("nvidia/cu[0-9]*/lib", "nvidia/cuda_nvrtc/lib")

OLDEST_RELEASE = (12, 1)


@functools.cache
def path() -> Path:
    """The library of PyTorch's own CUDA release, whose cubins the driver is sure to accept.

    Any release serves a CPU build of PyTorch, which can only compile.
    """
    major = _torch_cuda_major()
    for directory in _directories():
        found = sorted(directory.glob(f"libnvrtc.so.{major or '[1-9][0-9]'}"))
        if found:
            return found[-1]
    raise KernelError(f"cannot find NVRTC, which compiles the GPU kernels: {how_to_install()}")


def how_to_install() -> str:
    major = _torch_cuda_major() or "13"
    package = "nvidia-cuda-nvrtc-cu12" if major == "12" else f"nvidia-cuda-nvrtc=={major}.*"
    return f"run `pip install --upgrade '{package}'`"


@functools.cache
def fingerprint() -> str:
    """Tells builds apart without loading one: the ELF header and build ID are in the first page."""
    with path().open("rb") as file:
        return f"{path().stat().st_size}-{hashlib.sha256(file.read(4096)).hexdigest()}"


@functools.cache
def load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path()))
        # NVRTC opens this one by its bare name, which finds nothing in a wheel unless it is loaded.
        builtins = path().with_name("libnvrtc-builtins.so.{}.{}".format(*version_of(library)))
        if builtins.exists():
            ctypes.CDLL(str(builtins))
    except OSError as error:
        raise KernelError(f"cannot load NVRTC ({error}): {how_to_install()}") from None
    if version_of(library) < OLDEST_RELEASE:
        found, needed = ("{}.{}".format(*each) for each in (version_of(library), OLDEST_RELEASE))
        raise KernelError(
            f"NVRTC at {path()} is release {found}, but the kernels need {needed}:"
            f" {how_to_install()}"
        )
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def runtime_headers() -> Path:
    """cuda_fp16.h and its like, of NVRTC's own release. PyTorch brings them along."""
    root = path().parents[1]
    # A CUDA 13 wheel or a toolkit; a CUDA 12 wheel; conda.
    places = [root / "include", root.parent / "cuda_runtime/include"]
    for directory in [*places, *sorted(root.glob("targets/*/include"))]:
        if (directory / "cuda_fp16.h").is_file():
            return directory
    major, minor = version_of(load())
    package = "nvidia-cuda-runtime-cu12" if major == 12 else "nvidia-cuda-runtime"
    raise KernelError(
        f"cannot find cuda_fp16.h beside {path()}: run `pip install '{package}=={major}.{minor}.*'`"
    )


def version_of(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def _torch_cuda_major() -> str | None:
    """The kernels need NVRTC 12, which also works beside a PyTorch for CUDA 11."""
    return str(max(int(torch.version.cuda.partition(".")[0]), 12)) if torch.version.cuda else None


def _directories() -> Iterator[Path]:
    """Wheels, first those beside PyTorch; then what a conda or source build of it would use."""
    for site in (Path(torch.__file__).parents[1], *map(Path, sys.path)):
        for layout in _WHEEL_LAYOUTS:
            yield from sorted(site.absolute().glob(layout), reverse=True)
    yield Path(sys.prefix, "lib")
    yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    yield Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "lib64")
