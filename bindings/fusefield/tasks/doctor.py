"""`fusefield doctor`: what is found on this machine, and whether a small model computes rightly."""

from __future__ import annotations

import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np
import torch

from fusefield.base.system import HAS_CUDA
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.cuda import cache, cutlass, nvrtc, nvrtc_library
from fusefield.cuda.architectures import OLDEST
from fusefield.cuda.device import driver_release
from fusefield.cuda.updates.loss import loss_launches
from fusefield.errors import KernelError
from fusefield.modules import NetworkWithInputEncoding
from fusefield.reference.model import evaluate
from fusefield.specs.loss import parse_loss
from fusefield.tasks import installation
from fusefield.tasks.errors import TaskError

_TOLERANCE = 5e-3
_ENCODING = {"otype": "HashGrid", "n_levels": 4, "log2_hashmap_size": 10, "base_resolution": 4}
_NETWORK = {"n_neurons": 32, "n_hidden_layers": 1, "activation": "Tanh"}
_CUTLASS_SOURCE = '#include "fusefield/gemm/warp_product.cuh"'

_Check = tuple[str, Callable[[], str]]


def main() -> int:
    """Prints a line for each finding. Returns 1 if something is broken, and else 0."""
    broken = []
    for subject, check in _checks():
        try:
            finding = check()
        except Exception as error:  # whatever it is, the other findings are still wanted
            finding = f"BROKEN: {type(error).__name__}: {error}"
            broken.append(subject)
        finding = finding.encode(errors="backslashreplace").decode()  # a path need not be UTF-8
        print(f"{subject:<13} {finding}", flush=True)
    print(f"\nBroken: {', '.join(broken)}" if broken else "\nNothing is broken.")
    return int(bool(broken))


def _checks() -> Iterator[_Check]:
    n_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    is_needed = not torch.version.hip and any(
        torch.cuda.get_device_capability(index) >= divmod(OLDEST, 10) for index in range(n_gpus)
    )
    yield "Fusefield", _fusefield
    yield "Files", installation.check_files
    yield "tinycudann", installation.check_tinycudann
    yield "PyTorch", _pytorch
    yield "NumPy", _numpy
    yield "Settings", _settings
    yield "Driver", partial(_driver, n_gpus, is_needed)
    yield "NVRTC", partial(_nvrtc, is_needed)
    yield "CUTLASS", partial(_cutlass, is_needed)
    yield "Kernel cache", _cache
    yield "cpu", partial(_run_model, torch.device("cpu"))
    for index in range(n_gpus):
        yield f"cuda:{index}", partial(_gpu, index)


def _fusefield() -> str:
    try:
        release = metadata.version("fusefield")
    except metadata.PackageNotFoundError:
        release = "not installed,"
    python = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    return f"{release} in {Path(__file__).parents[1]}, {python}"


def _pytorch() -> str:
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    limit = "" if HAS_OPERATORS else "; torch.compile(fullgraph=True) needs 2.11"
    return f"{torch.__version__}, built {build}{limit}"


def _numpy() -> str:
    try:
        torch.from_numpy(np.zeros(1))
    except RuntimeError:
        raise TaskError(
            f'this PyTorch cannot use NumPy {np.__version__}: run `pip install "numpy<2"`'
        ) from None
    return np.__version__


def _settings() -> str:
    ours = ("FUSEFIELD_", "CUDA_VISIBLE_DEVICES")
    names = sorted(name for name in os.environ if name.startswith(ours))
    return ", ".join(f"{name}={os.environ[name]!r}" for name in names) or "none"


def _driver(n_gpus: int, is_needed: bool) -> str:
    release = driver_release()
    if release is None:
        return "none of NVIDIA's" + ("" if n_gpus else ", so the CPU does the work")
    driver = f"for CUDA {nvrtc_library.dotted(release)}"
    if is_needed and release < (12, 0):
        raise KernelError(f"it is {driver}, but the kernels need one for CUDA 12 or newer")
    if n_gpus:
        return driver
    if not torch.version.cuda:
        return f"{driver}; to use the GPU, install a PyTorch that is built for CUDA"
    return f"{driver}; PyTorch sees no GPU: it may be hidden, or need a newer driver"


def _nvrtc(is_needed: bool) -> str:
    try:
        path = nvrtc_library.path()
    except KernelError:
        if is_needed:
            raise
        return "not found, and not needed without an NVIDIA GPU"
    launch = loss_launches(parse_loss({"otype": "L2"}), torch.float32, 1)[0]
    nvrtc.compile_cubin(launch.source, OLDEST, OLDEST)  # past the cache, which would hide a fault
    return f"{nvrtc_library.dotted(nvrtc_library.release())} at {path}; it compiles a kernel"


def _cutlass(is_needed: bool) -> str:
    if not HAS_CUDA:
        return "not needed on this system"
    cutlass.fingerprint()
    try:
        headers = nvrtc_library.runtime_headers()
    except KernelError:
        if is_needed:
            raise
        return "bundled; CUDA's own headers are not found, and not needed without an NVIDIA GPU"
    nvrtc.compile_cubin(_CUTLASS_SOURCE, OLDEST, OLDEST)
    return f"bundled; it compiles with CUDA's headers in {headers}"


def _cache() -> str:
    directory = cache.directory()
    consequence = "so each process compiles its kernels; set FUSEFIELD_CACHE_DIR"
    if directory is None:
        return f"there is no home directory, {consequence}"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        return f"{directory}, {len(list(directory.iterdir()))} entries"
    except OSError as error:
        return f"{directory} cannot be written ({error.strerror}), {consequence}"


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    found = f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    return f"{found}; {_run_model(torch.device('cuda', index))}"


def _run_model(device: torch.device) -> str:
    if device.type == "cpu" and os.environ.get("FUSEFIELD_BACKEND") == "cuda":
        return "not tried, as FUSEFIELD_BACKEND is cuda"
    if device.type == "cuda" and os.environ.get("FUSEFIELD_BACKEND") == "cpu":
        return "not tried, as FUSEFIELD_BACKEND is cpu"
    with device:
        model = NetworkWithInputEncoding(3, 3, _ENCODING, _NETWORK)
    generator = torch.Generator().manual_seed(0)
    params = torch.rand(model.params.shape, generator=generator) - 0.5
    x = torch.rand(500, 3, generator=generator)
    model.load_state_dict({"params": params})
    outputs = model(x.to(device))
    got = outputs, *torch.autograd.grad(outputs.float().sum(), model.params)

    params = params.double().requires_grad_()
    outputs = evaluate(model._spec, x, params, model.dtype)
    want = outputs, *torch.autograd.grad(outputs.sum(), params)
    pairs = zip(got, want, strict=True)
    error = torch.stack([(a.cpu() - b).norm() / b.norm() for a, b in pairs]).max().item()
    finding = f'back end "{model.backend}" is off the float64 reference by {error:.1e}'
    if not error <= _TOLERANCE:
        raise KernelError(f"{finding}, where {_TOLERANCE:.0e} is allowed")
    return f"{finding}, which is fine"
