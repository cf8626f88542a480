"""`Device` and the native launcher, against a driver that only records what it is asked."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from comparing import grid, mlp
from fusefield import backend
from fusefield.base import torch_internals
from fusefield.cuda import device, nvrtc, nvrtc_library
from fusefield.cuda.device import Device, device_for
from fusefield.cuda.launch import Int64, Launch, Limits, Slot
from fusefield.cuda.layered.tensor_map import tensor_map
from fusefield.errors import ConfigError, KernelError
from fusefield.specs.model import parse_network_model

LAUNCH = Launch("primitives", "Unpack", (7, 3), 64, {"in": Slot(1) + 16, "out": Slot(0) + -4}, 256)
SPEC = parse_network_model(3, 3, grid(), mlp())
CONTEXT_OF_GPU = (100, 101)
STREAM_OF_GPU = (2**40, 2**40 + 1)


class FakeDriver:
    def __init__(self, path):
        self._library = ctypes.CDLL(str(path))

    def set(self, **variables):
        for name, value in variables.items():
            ctypes.c_int.in_dll(self._library, name).value = value

    def calls(self, kind):
        text = ctypes.string_at(ctypes.addressof(ctypes.c_char.in_dll(self._library, "calls")))
        lines = [line.split() for line in text.decode().splitlines()]
        return [dict(field.split("=") for field in line[1:]) for line in lines if line[0] == kind]

    @property
    def context(self):
        context = ctypes.c_int64()
        self._library.cuCtxGetCurrent(ctypes.byref(context))
        return context.value

    @context.setter
    def context(self, context):
        self._library.cuCtxSetCurrent(ctypes.c_int64(context))


def build_driver(path, release):
    if folder := os.environ.get("FAKE_DRIVERS"):  # .ci/windows builds them, as Wine has no gcc
        path = path.with_name(f"{uuid.uuid4().hex}.dll")
        return shutil.copy(Path(folder, f"{release}.dll"), path)
    source = Path(__file__).with_name("fake_driver.c")
    flags = ["-shared", "-fPIC", "-I/usr/local/cuda/include", f"-DRELEASE={release}"]
    subprocess.run(["gcc", *flags, source, "-o", path], check=True)
    return path


@pytest.fixture
def driver(request, tmp_path, monkeypatch, test_kernels):
    path = build_driver(tmp_path / "driver.so", release=getattr(request, "param", 12040))
    monkeypatch.setattr(device, "_DRIVER_LIBRARY", str(path))
    monkeypatch.setattr(device, "_devices", {})
    monkeypatch.setattr(torch_internals, "current_stream", STREAM_OF_GPU.__getitem__)
    monkeypatch.delenv("FUSEFIELD_ARCH", raising=False)
    return FakeDriver(path)


def test_a_plan_issues_its_launches_in_order_with_fresh_values(driver):
    gpu = Device(1)
    second = replace(LAUNCH, arguments={"in": Int64(-9), "out": Slot(2)})
    plan = gpu.plan([LAUNCH, replace(LAUNCH, blocks=(0, 1)), second])
    gpu.run(plan, 1000, 2**47, -5)
    gpu.run(plan, 8, 0, 3)
    launches = driver.calls("launch")
    assert launches[0] == {
        "kernel": "primitives",
        "context": str(CONTEXT_OF_GPU[1]),
        "stream": str(STREAM_OF_GPU[1]),
        "blocks": "7,3,1",
        "threads": "64,1,1",
        "shared": "256",
        "overlap": "1",
        "arguments": f"{2**47 + 16},996",
    }
    assert [launch["arguments"] for launch in launches[1:]] == ["-9,-5", "16,4", "-9,3"]


def test_tensor_maps_are_made_anew_for_each_run(driver):
    gpu = Device(0)
    matrix = tensor_map(Slot(0) + 32, torch.float16, Slot(1), 80, box_rows=16)
    launch = Launch("boxes", "TakeTensorMap", (1, 1), 32, {"map": matrix}, n_tensor_maps=1)
    plan = gpu.plan([launch])
    gpu.run(plan, 1024, 7)
    gpu.run(plan, 2048, 9)
    assert driver.calls("map")[0] == {"type": "1", "shape": "80,7", "stride": "160", "box": "64,16"}
    assert [call["arguments"] for call in driver.calls("launch")] == ["-1056,-7", "-2080,-9"]
    with pytest.raises(KernelError, match="cannot describe a matrix to kernel boxes"):
        gpu.run(plan, 1, 7)
    with pytest.raises(KernelError, match="tensor maps of boxes are out of range"):
        gpu.plan([replace(launch, n_tensor_maps=2)])


@pytest.mark.parametrize("callers", [0, *CONTEXT_OF_GPU])
def test_the_callers_context_survives(driver, callers):
    driver.context = callers
    gpu = Device(0)
    plan = gpu.plan([LAUNCH])
    gpu.run(plan, 0, 0)
    driver.set(launch_result=1)
    with pytest.raises(KernelError, match=r"launch kernel primitives: the driver's words \(CUDA_"):
        gpu.run(plan, 0, 0)
    assert driver.calls("load") == [{"context": "100", "image": "ELF"}]
    assert driver.calls("launch")[0]["context"] == "100"
    assert driver.context == callers


def test_scratch_memory_comes_from_the_gpu_that_runs_and_not_the_current_one(driver, monkeypatch):
    current, events = [0], []

    @contextlib.contextmanager
    def switch_to(index):
        current.append(index)
        yield
        current.pop()

    def allocate(n_bytes, stream):
        events.append((current[-1], n_bytes, stream))
        return 4096

    monkeypatch.setattr(torch.cuda, "device", switch_to)
    for name, stand_in in {
        "current_gpu": lambda: current[-1],
        "allocate": allocate,
        "free": events.append,
    }.items():
        monkeypatch.setattr(torch_internals, name, stand_in)
    driver.context = CONTEXT_OF_GPU[0]
    gpu = Device(1)
    gpu.run_with_scratch(gpu.plan([LAUNCH]), 512, (0,))
    assert events == [(1, 512, STREAM_OF_GPU[1]), 4096]
    (launch,) = driver.calls("launch")
    assert (launch["context"], launch["arguments"]) == (str(CONTEXT_OF_GPU[1]), "16,4092")
    assert (current, driver.context) == ([0], CONTEXT_OF_GPU[0])


def test_a_kernel_loads_once_and_its_shared_memory_limit_only_rises(driver):
    gpu = Device(0)
    for n_bytes in (48 * 1024, 100_000, 60_000, 200_000):
        gpu.plan([replace(LAUNCH, shared_bytes=n_bytes)] * 2)
    assert len(driver.calls("load")) == 1
    assert driver.calls("allow") == [{"context": "100", "shared": n} for n in ("100000", "200000")]


def test_static_shared_memory_counts_towards_what_must_be_asked_for(driver):
    driver.set(static_shared_bytes=32 * 1024)
    gpu = Device(0)
    gpu.plan([replace(LAUNCH, shared_bytes=16 * 1024)])
    assert driver.calls("allow") == []
    gpu.plan([replace(LAUNCH, shared_bytes=16 * 1024 + 1)])
    assert driver.calls("allow") == [{"context": "100", "shared": "16385"}]
    with pytest.raises(KernelError, match="200000 bytes of shared memory.*declares 32768 more"):
        gpu.plan([replace(LAUNCH, shared_bytes=200_000)])


def test_a_preloaded_kernel_is_ready_for_its_plan(driver):
    gpu = Device(0)
    gpu.preload([LAUNCH, replace(LAUNCH, kernel="Missing", blocks=(0, 1))])
    assert len(driver.calls("load")) == 1
    gpu.plan([LAUNCH])
    assert len(driver.calls("load")) == 1


def test_threads_share_kernels_and_plans(driver):
    gpu = Device(0)
    with ThreadPoolExecutor(8) as pool:
        plan, *_ = pool.map(gpu.plan, [[LAUNCH]] * 8)
        list(pool.map(lambda i: gpu.run(plan, i + 4, i - 16), range(2000)))
    assert len(driver.calls("load")) == 1
    seen = sorted((call["context"], call["arguments"]) for call in driver.calls("launch"))
    assert seen == sorted(("100", f"{i},{i}") for i in range(2000))


def test_a_failed_load_is_an_error_and_is_tried_again(driver):
    gpu = Device(0)
    driver.set(load_result=1)
    with pytest.raises(KernelError, match="cannot load kernel primitives: the driver's words"):
        gpu.plan([LAUNCH])
    driver.set(load_result=0)
    gpu.run(gpu.plan([LAUNCH]), 0, 0)
    assert len(driver.calls("launch")) == 1


@pytest.mark.parametrize(
    ("values", "message"),
    [((1,), "takes 2 values, but got 1"), ((1, None), "NoneType"), ((1.5, 1), "float")],
)
def test_bad_values_launch_nothing(driver, values, message):
    gpu = Device(0)
    with pytest.raises(TypeError, match=message):
        gpu.run(gpu.plan([LAUNCH]), *values)
    assert driver.calls("launch") == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shared_bytes": 300_000}, "300000 bytes of shared memory.* allows 232448"),
        ({"blocks": (1, 70_000)}, "70000 blocks along y"),
        (
            {"arguments": {"in": Slot(0), "out": Slot(256)}},
            "slot 256 of primitives is out of range",
        ),
        ({"arguments": {"in": Slot(0)}}, "Args and launch differ"),
        ({"arguments": {"out": Slot(0), "in": Slot(1)}}, "the launch misplaces"),
        ({"arguments": {"in": Slot(0), "result": Slot(1)}}, 'has no member "result"'),
    ],
)
def test_impossible_launches_are_refused(driver, change, message):
    with pytest.raises(KernelError, match=message):
        Device(0).plan([replace(LAUNCH, **change)])


@pytest.mark.parametrize(("arch", "kib"), [(75, 64), (80, 163), (86, 99), (89, 99)])
def test_an_older_architecture_changes_the_code_but_not_the_target(driver, monkeypatch, arch, kib):
    compiled = []
    monkeypatch.setattr(nvrtc, "cached_cubin", lambda _, *target: compiled.append(target) or b"\0")
    monkeypatch.setenv("FUSEFIELD_ARCH", str(arch))
    gpu = device_for(torch.device("cuda", 0))
    gpu.run(gpu.plan([LAUNCH]), 0, 0)
    assert gpu.limits == Limits(arch, 132, kib * 1024, 2**20)
    assert gpu.limits.resident_blocks(60_000, 4) == 3 * 132  # as the GPU really holds
    assert compiled == [(90, arch)]
    assert driver.calls("launch")[0]["overlap"] == "0"


def test_an_older_architecture_gets_no_more_shared_memory_than_there_is(driver):
    driver.set(capability=86, shared_bytes=99 * 1024)
    assert Device(0, arch=80).limits == Limits(80, 132, 99 * 1024, 2**20)


@pytest.mark.parametrize("text", ["89", "70", "sm_75"])
def test_a_bad_architecture_is_named(driver, monkeypatch, text):
    driver.set(capability=86)
    monkeypatch.setenv("FUSEFIELD_ARCH", text)
    with pytest.raises(ValueError, match=f"FUSEFIELD_ARCH is '?{text}"):
        device_for(torch.device("cuda", 0))


def test_each_gpu_has_one_device(driver, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    first, second = (device_for(torch.device("cuda", index)) for index in range(2))
    assert first is not second
    assert first.limits == Limits(90, 132, 227 * 1024, 2**20)
    assert second.limits.cache_bytes == 2**21
    assert device_for(torch.device("cuda")) is second
    assert device_for(torch.device("cpu")) is None
    with pytest.raises(KernelError, match="cannot find cuda:2"):
        device_for(torch.device("cuda", 2))


@pytest.mark.parametrize(("driver", "capability"), [(12040, 70), (11040, 61)], indirect=["driver"])
def test_an_old_gpu_is_left_to_the_reference_with_one_warning(driver, capability, monkeypatch):
    driver.set(capability=capability)
    monkeypatch.delenv("FUSEFIELD_BACKEND", raising=False)
    gpu, operation = torch.device("cuda", 0), backend.Implementations(min, max)
    with pytest.warns(UserWarning, match=f"capability {capability / 10}.*plain PyTorch") as caught:
        for dtype in (torch.float16, torch.float32):
            assert backend.choose_kernels(SPEC, dtype, gpu) is None
            assert backend.choose(operation, gpu, dtype) is operation.reference
        assert backend.choose_quantized_kernels(SPEC, torch.int8, gpu) is None
    assert len(caught) == 1
    monkeypatch.setenv("FUSEFIELD_BACKEND", "cuda")
    with pytest.raises(ConfigError, match="no kernels for cuda:0"):
        backend.choose_kernels(SPEC, torch.float16, gpu)


@pytest.mark.parametrize("driver", [11040], indirect=True)
def test_an_old_driver_under_a_new_gpu_is_named(driver):
    assert device.driver_release() == (11, 4)
    with pytest.raises(KernelError, match="lacks cuLaunchKernelEx: install one .* CUDA 12"):
        Device(0).plan([LAUNCH])
    assert driver.calls("load") == []


def test_float8_on_ada_falls_back_where_nvrtc_cannot_compile_it(driver, monkeypatch):
    driver.set(capability=89)
    monkeypatch.delenv("FUSEFIELD_BACKEND", raising=False)
    monkeypatch.setattr(backend, "QuantizedKernels", lambda *_: "kernels")

    def choice(dtype, release):
        monkeypatch.setattr(nvrtc_library, "release", lambda: release)
        return backend.choose_quantized_kernels(SPEC, dtype, torch.device("cuda", 0))

    assert choice(torch.float8_e4m3fn, (12, 4)) == choice(torch.int8, (12, 3)) == "kernels"
    with pytest.warns(UserWarning, match="plain PyTorch runs float8.*NVRTC 12.3.*CUDA 12.4"):
        assert choice(torch.float8_e4m3fn, (12, 3)) is None
    monkeypatch.setenv("FUSEFIELD_BACKEND", "cuda")
    with pytest.raises(ConfigError, match="no kernel for float8.*NVRTC 12.1"):
        choice(torch.float8_e4m3fn, (12, 1))


@pytest.mark.parametrize(
    ("library", "message"),
    [
        ("libabsent.so", "cannot open the NVIDIA driver: libabsent"),
        ("kernel32.dll" if sys.platform == "win32" else "libm.so.6", "lacks cuInit"),
    ],
)
def test_an_unusable_driver_is_an_error(monkeypatch, library, message):
    monkeypatch.setattr(device, "_DRIVER_LIBRARY", library)
    with pytest.raises(KernelError, match=message):
        Device(0)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_loads_no_cuda_library_and_starts_no_gpu():
    script = """
import torch

def cuda_libraries():
    with open("/proc/self/maps") as maps:
        return {line.split()[-1] for line in maps if "libcuda" in line or "libnvrtc" in line}

before = cuda_libraries()
import fusefield.backend

assert not fusefield.cuda.device._devices
assert not torch.cuda.is_initialized()
assert cuda_libraries() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
