"""Random models, briefly trained, against float64. Only a real GPU shows a compiler's faults."""

import pytest
import torch

from comparing import NETWORK_TOLERANCE, emulate_only_if, mlp
from random_models import Case, draw_case, errors, trained

PLANE = {"otype": "DenseGrid", "n_levels": 2, "n_features_per_level": 8, "max_resolution": 32}
PLANES = [PLANE | {"dims": dims} for dims in ([0, 1], [0, 2], [1, 2])]
PRODUCT = {"otype": "Composite", "reduction": "Product", "nested": PLANES}
FREQUENCIES = {"otype": "Frequency", "n_frequencies": 8}
HARD_CASES = {
    "tanh": Case(3, FREQUENCIES, mlp(100, 3, "Tanh", "Softplus", bias=True), 1, torch.bfloat16),
    "siren_on_a_product": Case(3, PRODUCT, mlp(64, 3, "Sine", sine_frequency=30, bias=True)),
    "leaky": Case(3, FREQUENCIES, mlp(144, 2, "LeakyReLU")),
    **{
        f"harmonics_{k}": Case(3, {"otype": "SphericalHarmonics", "degree": k}, mlp(16, 1, "Tanh"))
        for k in range(1, 9)
    },
}


def check(case, device, backend):
    trainer = trained(case, device)
    assert (trainer.model.backend, trainer.skipped_steps) == (backend, 0), case
    tolerance = NETWORK_TOLERANCE * (8 if case.dtype is torch.bfloat16 else 1)
    found = errors(trainer.model, case.n_samples)
    assert not {name: error for name, error in found.items() if not error <= tolerance}, case


@pytest.mark.parametrize("seed", range(200))
def test_random_models(own_gpu, seed):
    check(draw_case(seed), own_gpu.device, "cuda")


@pytest.mark.parametrize("seed", range(25))
def test_random_models_on_the_cpu(seed):
    check(draw_case(seed)._replace(dtype=torch.float32, n_samples=301), "cpu", "cpu")


@pytest.mark.parametrize("name", HARD_CASES)
def test_hard_cases(any_gpu, name):
    emulate_only_if(any_gpu, name == "harmonics_7")
    case = HARD_CASES[name]
    check(case._replace(n_samples=70) if any_gpu.emulated else case, any_gpu.device, "cuda")
