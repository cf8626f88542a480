"""Compiles kernels with NVRTC for GPUs that need not be there."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace

import pytest
import torch

from fusefield import backend
from fusefield.cuda import nvrtc, nvrtc_library
from fusefield.cuda.architectures import limits_of, require_fit
from fusefield.cuda.launch import Launch, Limits

ARCHITECTURES = (75, 80, 86, 89, 90, 100, 120)
TRAP = b"__assertfail"  # what CUTLASS calls in place of an instruction that NVRTC lacks


class _Recorder:
    """A device that only notes its launches."""

    def __init__(self, limits):
        self.limits, self.launches = limits, []
        self.plan = self.preload = self.launches.extend

    def run(self, *_):
        pass

    run_with_scratch = run


def launches_of(work, limits, monkeypatch):
    """Those that `work(gpu)` would issue on such a GPU. Its results mean nothing."""
    recorder = _Recorder(limits)
    monkeypatch.delenv("FUSEFIELD_BACKEND", raising=False)
    monkeypatch.setattr(backend, "device_for", lambda _: recorder)
    work(SimpleNamespace(device=torch.device("cpu"), runtime=recorder))
    return list({launch.source: launch for launch in recorder.launches}.values())


def assert_compiles(make_launches: Callable[[Limits], Sequence[Launch]], arch: int) -> None:
    if arch >= 100 and nvrtc_library.release() < (12, 8):
        pytest.skip("the NVRTC of this PyTorch is older than this GPU")
    limits = limits_of(arch, n_multiprocessors=108)
    launches = make_launches(limits)
    assert launches, "there is nothing to compile"
    for launch in launches:
        require_fit(launch, limits)
    entry_names = {launch.source: launch.file for launch in launches}
    cubins = nvrtc.cached_cubins(list(entry_names), arch, arch)
    for name, cubin in zip(entry_names.values(), cubins, strict=True):
        assert f".text.{name}\0".encode() in cubin, f"the cubin has no kernel {name}"
        assert TRAP not in cubin, f"{name} would trap"
