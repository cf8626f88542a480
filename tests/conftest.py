"""Fixtures that run a test on the CUDA kernels: in the emulator, and on a GPU if there is one."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from emulator import EmulatedDevice
from fusefield import backend
from fusefield.cuda import headers
from fusefield.cuda.architectures import limits_of
from fusefield.cuda.device import Device

N_EMULATED_MULTIPROCESSORS = 3


@dataclass(frozen=True)
class Gpu:
    device: torch.device  # where tensors go
    runtime: Device | EmulatedDevice
    emulated: bool


def pytest_runtest_setup(item):
    if os.name != "posix" and item.get_closest_marker("posix"):
        pytest.skip("needs a POSIX system")


def _on_real_gpu(name):
    no_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
    return pytest.param(name, marks=[pytest.mark.gpu, no_gpu])


@pytest.fixture(
    params=[
        "emulated-sm90",
        "emulated-sm75",
        *map(_on_real_gpu, ["cuda", "cuda-sm75", "cuda-sm80"]),
    ]
)
def gpu(request, monkeypatch):
    """Every architecture that has code of its own."""
    return _serve(request.param, monkeypatch)


@pytest.fixture(params=["emulated-sm90", _on_real_gpu("cuda")])
def any_gpu(request, monkeypatch):
    """For kernels that are the same on every architecture."""
    return _serve(request.param, monkeypatch)


@pytest.fixture(params=list(map(_on_real_gpu, ["cuda", "cuda-sm75", "cuda-sm80"])))
def real_gpu(request, monkeypatch):
    """For kernels built on CUTLASS, whose PTX the emulator cannot run."""
    return _serve(request.param, monkeypatch)


@pytest.fixture(params=[_on_real_gpu("cuda")])
def own_gpu(request, monkeypatch):
    """A real GPU with its own architecture's code only."""
    return _serve(request.param, monkeypatch)


@pytest.fixture(params=["cpu", _on_real_gpu("cuda")])
def device(request):
    """For code that is plain PyTorch on either."""
    return request.param


@pytest.fixture
def serve(monkeypatch):
    """For fixtures with other choices."""
    return lambda name: _serve(name, monkeypatch)


@pytest.fixture(autouse=True)
def _leave_gpu_memory_to_other_workers():
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _serve(name, monkeypatch):
    gpu = _open(name)
    monkeypatch.delenv("FUSEFIELD_BACKEND", raising=False)
    monkeypatch.setattr(
        backend,
        "device_for",
        lambda device: gpu.runtime if device.type == gpu.device.type else None,
    )
    for owner, function in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty")):
        monkeypatch.setattr(owner, function, _poisoned(getattr(owner, function)))
    return gpu


@functools.cache
def _open(name):
    kind, _, suffix = name.partition("-sm")
    arch = int(suffix) if suffix else None
    if kind == "emulated":
        runtime = EmulatedDevice(limits_of(arch, N_EMULATED_MULTIPROCESSORS))
        return Gpu(torch.device("cpu"), runtime, emulated=True)
    index = torch.cuda.current_device()
    if arch and torch.cuda.get_device_capability(index) < divmod(arch, 10):
        pytest.skip(f"the GPU is older than sm_{arch}")
    return Gpu(torch.device("cuda", index), Device(index, arch), emulated=False)


def _poisoned(allocate):
    """Fills new memory with 0xFF, which is NaN, so that what a kernel leaves unwritten shows."""

    def allocate_poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        if type(tensor) is torch.Tensor and tensor.numel() and not tensor.is_meta:
            tensor.untyped_storage().fill_(0xFF)
        return tensor

    return allocate_poisoned


@pytest.fixture
def test_kernels():
    """Lets launches name the files in tests/kernels."""
    headers.SEARCH_PATH.append(Path(__file__).parent / "support" / "kernels")
    yield
    headers.SEARCH_PATH.pop()
