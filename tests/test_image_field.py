import math
from itertools import islice

import numpy as np
import pytest
import torch

from fusefield.tasks.image_field import MAX_PSNR, ImageField

CPU = torch.device("cpu")
# More pixels than one tile, and not a multiple of it.
NOISE = np.random.default_rng(0).integers(256, size=(130, 150, 3), dtype=np.uint8)


def test_samples_are_bilinear_between_pixel_centres_and_flat_beyond_them():
    field = ImageField(np.array([[0, 40, 80, 120], [100, 140, 180, 255]], np.uint8)[..., None], CPU)
    expected = {
        (3 / 8, 1 / 4): 40,
        (1 / 8, 3 / 4): 100,
        (3 / 16, 1 / 4): 10,
        (1 / 4, 1 / 2): 70,
        (0, 0): 0,
        (1, 1): 255,
    }
    values = field.sample(torch.tensor(list(expected))) * 255
    assert values[:, 0].tolist() == pytest.approx(list(expected.values()), abs=1e-4)


@pytest.mark.parametrize("batch", [1, 50_001, 2**17 + 1])
def test_batches_pair_fresh_points_with_their_values(batch):
    field = ImageField(NOISE, CPU)
    batches = list(islice(field.batches(batch, seed=1), 3))
    for points, values in batches:
        assert points.shape == (batch, 2)
        assert points.is_contiguous()
        assert values.is_contiguous()
        torch.testing.assert_close(values, field.sample(points))
    assert len({points[0, 0].item() for points, _ in batches}) == 3


def test_points_are_uniform_and_follow_the_seed():
    field = ImageField(NOISE, CPU)
    first, again, other = (next(field.batches(2**16, seed))[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    counts = torch.histogramdd(first, bins=4, range=[0, 1, 0, 1]).hist
    assert counts.flatten().tolist() == pytest.approx([2**12] * 16, rel=0.06)


@pytest.mark.parametrize("levels", [NOISE, NOISE[:9, :5, :1].astype(np.uint16) * 251])
def test_the_image_is_its_own_exact_reconstruction(levels):
    field = ImageField(levels, CPU)
    reconstruction, psnr = field.reconstruct(field.sample)
    np.testing.assert_array_equal(reconstruction, levels, strict=True)
    assert psnr > 90


@pytest.mark.parametrize(("prediction", "clamped"), [(0.3, 0.3), (7.0, 1), (-2.0, 0)])
def test_psnr_is_taken_after_clamping(prediction, clamped):
    def predict(points):
        return torch.full((len(points), 3), prediction)

    field = ImageField(NOISE, CPU)
    expected = -10 * np.log10(np.mean((NOISE / 255 - clamped) ** 2))
    assert field.reconstruct(predict)[1] == pytest.approx(expected, abs=1e-4)
    assert field.estimate_psnr(predict) == pytest.approx(expected, abs=0.2)


def test_an_exact_match_has_a_finite_psnr():
    field = ImageField(np.zeros((2, 2, 2), np.uint8), CPU)
    assert field.reconstruct(torch.zeros_like)[1] == MAX_PSNR


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_predictions_that_are_not_finite_give_nan(value):
    field = ImageField(NOISE, CPU)
    levels, psnr = field.reconstruct(lambda points: torch.full((len(points), 3), value))
    assert math.isnan(psnr)
    assert not levels.any()
