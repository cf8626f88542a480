import math
from itertools import islice

import numpy as np
import pytest
import torch

import fusefield
from fusefield.tasks import data, lattice, targets
from fusefield.tasks.data import Marks, Raster, Samples
from fusefield.tasks.domain import Domain, default_value_scale
from fusefield.tasks.errors import TaskError
from fusefield.tasks.experiment import checksum
from fusefield.tasks.targets import MAX_PSNR, RasterTarget, SampleTarget, psnr
from fusefield.tasks.valid_cells import ValidCells

CPU = torch.device("cpu")
RANDOM = np.random.default_rng(0)
NOISE = RANDOM.integers(256, size=(130, 150, 3), dtype=np.uint8)


@pytest.fixture(params=["copied", "as stored"])
def _either_way(request, monkeypatch):
    monkeypatch.setattr(targets, "_has_room", lambda *_: request.param == "copied")
    monkeypatch.setitem(lattice.POINTS_PER_TILE, "cpu", 7000)


either_way = pytest.mark.usefixtures("_either_way")


def target_of(values, scale=None, device=CPU):
    raster = Raster(values, ".npy")
    return RasterTarget(raster, Domain.of(raster, scale or default_value_scale(raster)), device)


def evaluate(target, predict, folder):
    scores = target.evaluate(predict, folder / "a.npy")
    return np.load(folder / "a.npy").reshape(target.raster.values.shape), scores["psnr"]


@either_way
def test_samples_are_bilinear_between_pixel_centres_and_flat_beyond_them():
    target = target_of(np.array([[0, 40, 80, 120], [100, 140, 180, 255]], np.uint8)[..., None])
    expected = {
        (3 / 8, 1 / 4): 40,
        (1 / 8, 3 / 4): 100,
        (3 / 16, 1 / 4): 10,
        (1 / 4, 1 / 2): 70,
        (0, 0): 0,
        (1, 1): 255,
    }
    values = target.sample(torch.tensor(list(expected))) * 255
    assert values[:, 0].tolist() == pytest.approx(list(expected.values()), abs=1e-4)


@either_way
def test_a_volume_is_trilinear_with_x_along_its_last_axis():
    z, y, x = np.indices((2, 4, 8))
    target = target_of((100 * z + 10 * y + x)[..., None])
    point = torch.tensor([[(2.5 + 0.5) / 8, (1.25 + 0.5) / 4, (0.75 + 0.5) / 2]])
    assert target.sample(point).item() * 137 == pytest.approx(75 + 12.5 + 2.5)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@either_way
@pytest.mark.parametrize("values", [NOISE, NOISE.reshape(13, 10, 150, 3), NOISE[:, :1, :1]])
def test_a_gpu_samples_what_the_cpu_does(values):
    points, on_gpu = next(target_of(values, device=torch.device("cuda")).batches(2**18, seed=0))
    expected = target_of(values).sample(points.cpu())
    torch.testing.assert_close(on_gpu.cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("batch", [1, 50_001, 2**17 + 1])
def test_batches_pair_fresh_points_with_their_values_from_any_step_on(batch):
    target = target_of(NOISE)
    batches = list(islice(target.batches(batch, seed=1), 5))
    for points, values in batches[2:]:
        assert points.shape == (batch, 2)
        torch.testing.assert_close(values, target.sample(points))
    assert len({points[0, 0].item() for points, _ in batches}) == 5
    for resumed, unbroken in zip(target.batches(batch, 1, first_step=3), batches[3:], strict=False):
        assert torch.equal(resumed[0], unbroken[0])


def test_points_are_uniform_and_follow_the_seed():
    target = target_of(NOISE)
    first, again, other = (next(target.batches(2**16, seed))[0] for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    counts = torch.histogramdd(first, bins=4, range=[0, 1, 0, 1]).hist
    assert counts.flatten().tolist() == pytest.approx([2**12] * 16, rel=0.06)


@either_way
@pytest.mark.parametrize(
    ("values", "scale"),
    [
        (NOISE, None),
        (NOISE[:9, :5, :1].astype(np.uint16) * 251, None),
        (RANDOM.integers(-1000, 3000, (4, 5, 6, 2)).astype(np.int16), None),
        (RANDOM.random((4, 5, 6, 2)) * [1e-3, 0] + [5e6, 7], None),
        (np.exp(RANDOM.normal(0, 2, (8, 8, 3))).astype(np.float32), "log"),
    ],
)
def test_the_data_is_its_own_exact_reconstruction(values, scale, tmp_path):
    target = target_of(values, scale)
    reconstruction, score = evaluate(target, target.sample, tmp_path)
    tolerance = {"rtol": 1e-4} if scale else {"rtol": 0, "atol": 1e-8}
    np.testing.assert_allclose(reconstruction, values, **tolerance)
    assert reconstruction.dtype == values.dtype
    assert score > 90


def test_a_logarithmic_scale_leaves_room_for_what_is_dark():
    values = np.linspace(0.01, 1, 100).reshape(10, 10, 1)
    values[0, 0] = 1e4
    assert np.median(target_of(values, "log").probe[1]) > 0.1


@pytest.mark.parametrize(("prediction", "clamped"), [(0.3, 0.3), (7.0, 1), (-2.0, 0)])
def test_psnr_is_taken_after_clamping(prediction, clamped, tmp_path):
    def predict(points):
        return torch.full((len(points), 3), prediction)

    target = target_of(NOISE)
    expected = -10 * np.log10(np.mean((NOISE / 255 - clamped) ** 2))
    assert evaluate(target, predict, tmp_path)[1] == pytest.approx(expected, abs=1e-4)
    assert psnr(target.probe_error(predict).item()) == pytest.approx(expected, abs=0.2)


def test_an_exact_match_has_a_finite_psnr(tmp_path):
    target = target_of(np.zeros((2, 2, 2), np.uint8))
    assert evaluate(target, torch.zeros_like, tmp_path)[1] == MAX_PSNR


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_predictions_that_are_not_finite_give_nan(value, tmp_path):
    levels, score = evaluate(target_of(NOISE), lambda x: torch.full((len(x), 3), value), tmp_path)
    assert math.isnan(score)
    assert not levels.any()


def test_held_out_samples_are_never_trained_on():
    samples = Samples(np.arange(50)[:, None], np.arange(50)[:, None])
    domain = Domain.of(samples, "range")
    target = SampleTarget(samples, domain, CPU, held_out=0.2)
    drawn = set(next(target.batches(5000, seed=0))[0].flatten().tolist())
    scored = set(target.probe[0].flatten().tolist())
    assert (len(drawn), len(scored), drawn & scored) == (40, 10, set())
    with pytest.raises(TaskError, match="leaves none to train on"):
        SampleTarget(samples, domain, CPU, held_out=0.995)


def with_holes(shape, per_channel):
    random = np.random.default_rng(1)
    is_hole = random.random(shape if per_channel else (*shape[:-1], 1)) < 0.4
    return np.where(is_hole, np.nan, random.random(shape)).astype(np.float32)


@either_way
def test_holes_have_no_weight_between_pixels_and_no_part_in_the_range():
    raster = Raster(np.int16([[100, -9999], [200, 300]])[..., None], ".tif", marks=Marks(-9999))
    target = RasterTarget(raster, Domain.of(raster, "range"), CPU)
    points = torch.tensor([[0.45, 0.25], [0.5, 0.5], [0.75, 0.55], [0.75, 0.25]])
    np.testing.assert_allclose(target.sample(points)[:, 0], [0, 0.5, 1, np.nan], atol=1e-6)


@pytest.mark.parametrize("shape", [(1, 2, 1), (37, 5, 2), (7, 3, 11, 1), (9, 16, 1)])
def test_valid_cells_are_counted_across_slabs(shape, monkeypatch):
    monkeypatch.setattr(data, "_VALUES_PER_SLAB", 20)
    values = with_holes(shape, per_channel=True)
    values[-1] = 1
    cells = ValidCells(Raster(values, ".npy"), CPU)
    expected = np.flatnonzero(~np.isnan(values).all(axis=-1))
    np.testing.assert_array_equal(cells.numbered(torch.arange(cells.count)), expected)


@either_way
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("shape", [(6, 5, 2), (3, 4, 5, 2)])
def test_batches_cover_what_is_valid_evenly_and_nothing_else(shape, per_channel):
    values = with_holes(shape, per_channel)
    points, drawn, *pdf = next(target_of(values).batches(2**16, seed=0))
    is_known = ~np.isnan(values)
    counts, _ = np.histogramdd(points.flip(1).numpy(), shape[:-1], [(0, 1)] * points.shape[1])
    expected = is_known.any(axis=-1)
    np.testing.assert_allclose(counts / 2**16, expected / expected.sum(), rtol=0.12)
    assert drawn.isfinite().all()
    assert len(pdf) == per_channel
    if per_channel:
        own_cell = tuple((points.flip(1).numpy() * shape[:-1]).astype(int).T)
        assert (pdf[0].numpy()[is_known[own_cell]] == 1).all()
        assert torch.equal(pdf[0] > 1e20, target_of(values).sample(points).isnan())


@either_way
@pytest.mark.parametrize("per_channel", [False, True])
def test_scores_leave_holes_out(per_channel, tmp_path):
    def predict(points):
        return torch.full((len(points), 2), 0.3)

    values = with_holes((90, 100, 2), per_channel)
    values[0, :2] = [[0, 0], [1, 1]]
    target, error = target_of(values), np.nanmean((values - 0.3) ** 2)
    scores = target.evaluate(predict, tmp_path / "a.npy")
    assert scores == pytest.approx({"psnr": psnr(error), "rmse": error**0.5}, rel=1e-5)
    assert target.probe_error(predict).item() == pytest.approx(error, rel=0.05)
    np.testing.assert_array_equal(np.isnan(np.load(tmp_path / "a.npy")), np.isnan(values))


@pytest.mark.parametrize("loss", ["L2", "RelativeL2", "L1", "Smape", "Huber", "Variance"])
def test_a_hole_in_one_channel_has_no_effect_on_a_step(loss):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    target = target_of(with_holes((6, 5, 2), per_channel=True), device=device)
    points, values, pdf = next(target.batches(512, seed=0))

    def change_by(values):
        network = {"n_neurons": 16, "n_hidden_layers": 1, "output_activation": "Sigmoid"}
        model = fusefield.Network(2, 2, network).to(device)
        before = model.params.detach().clone()
        fusefield.Trainer(model, {"otype": loss}, {"otype": "SGD"}).step(points, values, pdf)
        return model.params.detach() - before

    change = change_by(values)
    assert change.any()
    torch.testing.assert_close(change_by(values + 9 * (pdf > 1)), change, rtol=0, atol=1e-7)


def test_the_knee_of_a_logarithmic_scale_leaves_holes_out():
    values = np.full((100, 100, 1), 1e-3)
    values[0, :5, 0] = [1, 2, 3, 4, 5]
    assert Domain.of(Raster(values, ".tif", marks=Marks(1e-3)), "log").values.knee == 2


def test_the_checksum_sees_a_mask_only_if_it_hides_something():
    def masked(*pixels):
        mask = np.zeros((*NOISE.shape[:2], 1), bool)
        mask[0, list(pixels)] = True
        return checksum(Raster(NOISE, ".tif", marks=Marks(mask=mask)))

    assert masked() == checksum(Raster(NOISE, ".png"))
    assert len({masked(), masked(0), masked(1)}) == 3


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("shape", [(60, 50, 2), (13, 14, 15, 2)])
def test_a_gpu_draws_among_holes_without_waiting(shape, per_channel):
    values = with_holes(shape, per_channel)
    target = target_of(values, device=torch.device("cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        points, drawn, *pdf = next(target.batches(2**16, seed=0))
        target.probe_error(lambda x: x[:, :2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    counts = (pdf[0] == 1 if pdf else torch.ones_like(drawn, dtype=torch.bool)).cpu()
    expected = target_of(values).sample(points.cpu())
    assert counts.any(dim=1).all()
    is_compared = counts & ~expected.isnan()  # a weight at the threshold may round either way
    assert is_compared.sum() > 0.999 * counts.sum()
    torch.testing.assert_close(drawn.cpu()[is_compared], expected[is_compared], atol=1e-3, rtol=0)
