"""A replayed CUDA graph follows `active_levels`, and draws new stochastic seeds."""

import copy

import pytest
import torch

import fusefield
import tinycudann
from comparing import build, grid, mlp, random
from fusefield.base import capture as capturing
from fusefield.cuda.encodings import grid_gradient
from fusefield.cuda.planning import tuning
from training_cases import ADAM, L2, assert_identical, batch, capture, take_steps, whole_state

MIXED = grid(n_levels=5, log2_hashmap_size=16, base_resolution=6, per_level_scale=2.0)
MANY = MIXED | {"n_levels": 20, "per_level_scale": 1.15}
TWO = {"otype": "Composite", "nested": [grid(dims=[0, 1], n_levels=2), MIXED | {"dims": [2, 0, 1]}]}
SMOOTH = mlp(16, 1, "Tanh")
MODELS = {
    "fused": (MIXED, SMOOTH),
    "layered": (MIXED, mlp(100, 1, "Tanh")),
    "encoding": (MANY, None),
    "two_grids": (TWO, SMOOTH),
}


def all_passes(model, x):
    x = x.detach().requires_grad_()
    outputs, normals = model.value_and_gradient(x)
    second = torch.autograd.grad(normals.square().sum(), (x, model.params))
    first = torch.autograd.grad(model(x).float().sum(), (x, model.params))
    with torch.no_grad():
        return outputs.detach(), *first, *second, model(x), model.total_variation(2**20)


@pytest.mark.parametrize("scans", [True, False], ids=["scanned", "scattered"])
def test_kernels_read_the_count_from_the_device(any_gpu, scans, monkeypatch):
    """The plans of a capture, run without one."""
    monkeypatch.setattr(grid_gradient, "scan_pays", lambda *_: scans)
    monkeypatch.setattr(tuning, "MIN_LOOKUPS_TO_STAGE", 0)
    model, x = build(any_gpu, 3, MIXED), random(any_gpu, 70, 3)
    live, _ = copy.deepcopy(model), all_passes(model, x)
    live._live_levels.place(any_gpu.device)
    live.total_variation(2**20)
    for count in (0, 2, 4, 5):
        model.active_levels = live.active_levels = count
        want = all_passes(model, x)
        with monkeypatch.context() as patch:
            patch.setattr(capturing, "is_capturing", lambda _: True)
            assert live._evaluator_for(live.params).spec.n_active_levels == 5
            assert_identical(all_passes(live, x), want)


@pytest.mark.parametrize("name", MODELS)
def test_a_modules_passes(own_gpu, name):
    model, x = build(own_gpu, 3, *MODELS[name]), random(own_gpu, 3000, 3)
    model.active_levels = 1
    all_passes(model, x)
    replay = capture(lambda x: all_passes(model, x), x)
    for count in (1, 3, 0, None, model.active_levels + 3):
        model.active_levels = count
        assert_identical(replay(x), all_passes(model, x))


def test_the_reference_compiled_and_tinycudann_models(own_gpu):
    x = random(own_gpu, 300, 3)
    ours, theirs = build(own_gpu, 3, MIXED), tinycudann.Encoding(3, MIXED)
    exact = fusefield.Encoding(3, MIXED, dtype=torch.float64)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for model, call in ((ours, compiled), (theirs, theirs), (exact, exact)):
        model.active_levels = 2
        with torch.no_grad():
            call(x)
            replay = capture(call, x)
            model.active_levels = 4
            assert model(x)[:, 7].any() and torch.equal(replay(x), model(x))


@pytest.mark.parametrize("name", MODELS)
def test_a_trainer_with_stochastic_interpolation(own_gpu, name, tmp_path):
    encoding, network = MODELS[name]
    if "nested" not in encoding:
        encoding = encoding | {"stochastic_interpolation": True}
    trainer, eager = (
        fusefield.Trainer(build(own_gpu, 3, encoding, network), L2, ADAM) for _ in "ab"
    )
    for each in (trainer, eager):
        each.model.active_levels = 1
        take_steps(each, [0])
    step, (x, targets) = capture(trainer.step, *batch(trainer, 0)), batch(trainer, 1)
    predict = capture(trainer.predict, x)
    for count in (1, 1, 2, 5, 3):
        trainer.model.active_levels = eager.model.active_levels = count
        assert step(x, targets) == eager.step(x, targets)
        assert torch.equal(predict(x), eager.predict(x))
    trainer.save(tmp_path / "replayed")
    loaded = fusefield.Trainer.load(tmp_path / "replayed")
    assert_identical(take_steps(loaded, [2, 3]), take_steps(eager, [2, 3]))
    assert_identical(whole_state(loaded), whole_state(eager))


def test_a_module_draws_anew_on_each_replay(own_gpu):
    model = build(own_gpu, 3, grid(stochastic_interpolation=True, n_levels=1))
    x = random(own_gpu, 100, 3)

    def gradient(x, model=model):
        return torch.autograd.grad(model(x).float().sum(), model.params)[0]

    gradient(x)
    replay = capture(gradient, x)
    draws = torch.stack([replay(x).clone() for _ in range(400)])
    want = gradient(x, build(own_gpu, 3, grid(n_levels=1)))
    assert (draws[0] - want).norm() > 0.2 * want.norm()
    assert (draws.mean(0) - want).norm() < 0.05 * want.norm()


def test_a_trainers_draws_average_to_the_gradient():
    def moved(n_steps, **keys):
        model = fusefield.Encoding(2, grid(n_levels=1, **keys)).cpu()
        trainer = fusefield.Trainer(model, {"otype": "L1"}, {"otype": "SGD", "l2_reg": 0})
        x, start = batch(trainer, 0)[0], model.params.detach().clone()
        for _ in range(n_steps):
            trainer.step(x, torch.ones(len(x), 2))
        return (model.params.detach() - start) / n_steps

    want = moved(1)
    assert (moved(1, stochastic_interpolation=True) - want).norm() > 0.1 * want.norm()
    assert (moved(400, stochastic_interpolation=True) - want).norm() < 0.04 * want.norm()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_change_cannot_be_captured(own_gpu):
    model = build(own_gpu, 3, MIXED)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        model.active_levels = 5
        with pytest.raises(RuntimeError, match="active_levels.*between replays"):
            model.active_levels = 2
    assert model.active_levels == 5
