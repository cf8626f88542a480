"""Both import names against modules recorded from tiny-cuda-nn. See recorded/README.md."""

import numpy as np
import pytest
import torch

import fusefield
import tinycudann
from recorded_cases import CASES, RECORDED, build, observe

CPU_PARAM_LIMIT = 40_000_000
CPU_PARAM_LIMIT_FOR_BOTH_NAMES = 2_000_000

pytestmark = pytest.mark.filterwarnings("ignore:.*is unknown and has no effect")


def tolerance(case, quantity):
    if quantity in case.get("tolerance", {}):
        return case["tolerance"][quantity]
    if quantity in ("sizes", "initial"):
        return 0 if quantity == "sizes" else 1e-6
    if "network" not in case:
        return 5e-3
    return 1e-2 if quantity == "output" else 0.12


def assert_as_recorded(module, case):
    too_large = {}
    for quantity, got in observe(module, case).items():
        if quantity not in case.get("skip", ()):
            want = RECORDED[f"{case['name']}/{quantity}"].astype("float64")
            assert got.shape == want.shape, quantity
            error = np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)
            if not error <= tolerance(case, quantity):
                too_large[quantity] = error
    assert not too_large


def name_of(case):
    return case["name"]


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_on_the_cpu(case, monkeypatch):
    n_params = RECORDED[f"{case['name']}/sizes"][0]
    if n_params > CPU_PARAM_LIMIT:
        pytest.skip(f"{n_params:,} parameters are left to the GPU")
    compatible = build(tinycudann, case).cpu()
    assert_as_recorded(compatible, case)
    if n_params <= CPU_PARAM_LIMIT_FOR_BOTH_NAMES:
        assert_as_recorded(build(fusefield, case).cpu(), case)
    else:
        # Large tables are slow, and the same spec and precision run the same code.
        monkeypatch.setattr(fusefield.modules, "initial_params", lambda *_: torch.zeros(0))
        own = build(fusefield, case).cpu()
        assert (own._spec, own.seed, own.dtype) == (
            compatible._spec,
            compatible.seed,
            compatible.dtype,
        )


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("package", [fusefield, tinycudann], ids=["fusefield", "tinycudann"])
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_on_a_gpu(case, package, monkeypatch):
    monkeypatch.delenv("FUSEFIELD_BACKEND", raising=False)
    module = build(package, case)
    assert module.params.is_cuda
    assert module.dtype is getattr(torch, case.get("dtype", "float16"))
    assert module.backend == "cuda"
    assert_as_recorded(module, case)
