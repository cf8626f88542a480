"""`fusefield doctor` on sound and on broken machines."""

import pytest
import torch

from fusefield.cuda import nvrtc, nvrtc_library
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
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(doctor, "_gpu", refuse)
    code, findings, _ = examine()
    assert code == 1
    assert "pip install" in findings["NVRTC"]
    assert findings["cpu"].endswith("which is fine")


def test_a_compiler_that_fails(examine, monkeypatch):
    monkeypatch.setattr(nvrtc, "_compile", refuse)
    assert examine()[::2] == (1, "Broken: NVRTC")


def test_hints_for_what_is_only_slow(examine, monkeypatch, tmp_path):
    (tmp_path / "driver").write_text("NVRM version: 580.1\nGCC version: 12")
    monkeypatch.setattr(doctor, "_DRIVER_FILE", tmp_path / "driver")
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setenv("FUSEFIELD_CACHE_DIR", str(tmp_path / "driver" / "cache"))
    code, findings, _ = examine()
    assert code == 0
    assert findings["Driver"].startswith("NVRM version: 580.1; to use the GPU, install")
    assert "cannot be written" in findings["Kernel cache"]


def test_on_a_gpu(own_gpu, capsys):
    assert doctor.main() == 0
    assert 'back end "cuda" is off' in capsys.readouterr().out
