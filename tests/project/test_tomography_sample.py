"""samples/fit_tomography.py."""

import numpy as np
import pytest
import torch
from PIL import Image

from commands import run_sample
from fusefield.base.tracing import HAS_OPERATORS

pytestmark = [pytest.mark.gpu] if torch.cuda.is_available() else []


def test_the_phantom_is_reconstructed(tmp_path):
    names = run_sample("fit_tomography.py", "--steps", 400, "--out", tmp_path / "picture.png")
    truth, found = np.split(np.asarray(Image.open(tmp_path / "picture.png")) / 255, 2, axis=1)
    assert np.square(found - truth).mean() < truth.var() / 10
    assert names["trainer"].is_captured == (torch.cuda.is_available() and HAS_OPERATORS)
