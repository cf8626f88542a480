"""Runs each test of this folder on every back end."""

import contextlib

import pytest
import torch

from fusefield import backend

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.fixture(
    autouse=True,
    params=[
        "cpu",
        "reference",
        "emulated-kernels",
        pytest.param("cuda-kernels", marks=[pytest.mark.gpu, NO_GPU]),
    ],
)
def device(request, monkeypatch, serve):
    torch.manual_seed(0)
    if not request.param.endswith("kernels"):
        monkeypatch.setenv("FUSEFIELD_BACKEND", request.param)
        yield torch.device("cpu")
        return
    gpu = serve("cuda" if request.param == "cuda-kernels" else "emulated-sm90")
    assert backend.kernel_device(gpu.device)
    with contextlib.nullcontext() if gpu.emulated else gpu.device:
        yield gpu.device
