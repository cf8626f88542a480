"""samples/solve_poisson.py."""

import pytest
from PIL import Image

from commands import run_sample


@pytest.mark.parametrize("model", ["siren", "grid"])
def test_a_short_run_comes_near_the_solution(model, tmp_path):
    sizes = "--steps", 300, "--batch", 256
    names = run_sample("solve_poisson.py", "--model", model, *sizes, "--out", tmp_path / "a.png")
    assert names["relative_error"] < 0.03
    assert Image.open(tmp_path / "a.png").size == (900, 380)
