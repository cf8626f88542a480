"""`fusefield doctor` on sound and on broken machines."""

import pytest
import torch

from fusefield.cuda import cutlass, nvrtc, nvrtc_library
from fusefield.errors import KernelError
from fusefield.modules import Module
from fusefield.tasks import doctor


@pytest.fixture
def examine(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def examine():
        code = doctor.main()
        lines = capsys.readouterr().out.splitlines()
        return code, {line[:13].strip(): line[14:] for line in lines[:-1]}, lines[-1]

    return examine


def refuse(*_):
    raise KernelError("run `pip install this`")


def pretend_gpu(monkeypatch, capability, driver=(12, 4)):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(doctor, "driver_release", lambda: driver)
    monkeypatch.setattr(doctor, "_gpu", lambda _: "a GPU")
    monkeypatch.setattr(doctor, "_run_model", lambda _: "which is fine")


def test_a_sound_machine(examine):
    code, findings, verdict = examine()
    assert (code, verdict) == (0, "Nothing is broken.")
    assert torch.__version__ in findings["PyTorch"]
    assert f"{nvrtc_library.path()}; it compiles" in findings["NVRTC"]
    assert findings["cpu"].endswith("which is fine")


@pytest.mark.parametrize("factor", [1.02, torch.nan])
def test_wrong_results_are_found(examine, monkeypatch, factor):
    forward = Module.forward
    monkeypatch.setattr(Module, "forward", lambda self, x: forward(self, x) * factor)
    code, findings, verdict = examine()
    assert (code, verdict) == (1, "Broken: cpu")
    assert "5e-03 is allowed" in findings["cpu"]


def test_nvrtc_is_needed_only_with_a_gpu(examine, monkeypatch):
    monkeypatch.setattr(nvrtc_library, "path", refuse)
    assert examine()[0] == 0
    pretend_gpu(monkeypatch, (7, 0))
    assert examine()[0] == 0
    pretend_gpu(monkeypatch, (7, 5))
    code, findings, _ = examine()
    assert code == 1
    assert "pip install" in findings["NVRTC"]
    assert findings["cpu"].endswith("which is fine")


def test_a_compiler_that_fails(examine, monkeypatch):
    monkeypatch.setattr(nvrtc, "_compile", refuse)
    assert examine()[::2] == (1, "Broken: NVRTC, CUTLASS")


def test_a_build_without_cutlass_is_broken(examine, monkeypatch, tmp_path):
    monkeypatch.setattr(cutlass, "THIRD_PARTY_DIR", tmp_path)
    monkeypatch.setattr(cutlass, "fingerprint", cutlass.fingerprint.__wrapped__)
    assert examine()[::2] == (1, "Broken: CUTLASS")


def test_a_driver_that_is_too_old_for_the_kernels(examine, monkeypatch):
    pretend_gpu(monkeypatch, (8, 6), driver=(11, 8))
    code, findings, verdict = examine()
    assert (code, verdict) == (1, "Broken: Driver")
    assert "for CUDA 11.8, but" in findings["Driver"]


def test_a_numpy_that_pytorch_cannot_use(examine, monkeypatch):
    monkeypatch.setattr(torch, "from_numpy", refuse)
    code, findings, _ = examine()
    assert code == 1
    assert 'pip install "numpy<2"' in findings["NumPy"]


def test_hints_for_what_is_only_slow(examine, monkeypatch, tmp_path):
    (tmp_path / "file").write_text("a file")
    monkeypatch.setattr(doctor, "driver_release", lambda: (13, 0))
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setenv("FUSEFIELD_CACHE_DIR", str(tmp_path / "file" / "cache"))
    code, findings, _ = examine()
    assert code == 0
    assert findings["Driver"].startswith("for CUDA 13.0; to use the GPU, install")
    assert "cannot be written" in findings["Kernel cache"]


def test_on_a_gpu(own_gpu, capsys):
    assert doctor.main() == 0
    assert 'back end "cuda" is off' in capsys.readouterr().out
