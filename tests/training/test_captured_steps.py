"""Captured steps give the bits of uncaptured ones, whatever changes in between.

Without a GPU, a stand-in replays the traced graph with the inputs that it was captured with.
"""

import gc
import math
import random
import subprocess
import sys
import warnings
import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusefield
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.training.general.replay import recording, replays
from scenes import new_scene, rays, squared_error, state_of, steps_of, trainer_of
from training_cases import ADAM, OPTIMIZERS, assert_identical, no_waiting

pytestmark = [
    pytest.mark.skipif(not HAS_OPERATORS, reason="tracing needs PyTorch 2.11"),
    pytest.mark.filterwarnings("error:.*not captured"),
]
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
ON_GPU = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])], indirect=True
)
WEIGHT, STEP = 1.0, 0


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(recording, "is_possible", lambda device: True)
        monkeypatch.setattr(recording, "Recording", lambda run, *_: SimpleNamespace(replay=run))
    return request.param


@pytest.fixture
def counts(device, monkeypatch):
    found, capture, replay = dict(captures=0, replays=0), recording.Recording, replays._Replay.run

    def counting(name, function):
        def call(*arguments):
            found[name] += 1
            return function(*arguments)

        return call

    monkeypatch.setattr(recording, "Recording", counting("captures", capture))
    monkeypatch.setattr(replays._Replay, "run", counting("replays", replay))
    return found


def compare(device, program, n_steps=12, capture=None, optimizer=ADAM, **options):
    """`program` is given a scene, and returns the loss and a function that takes step i."""
    runs = []
    for each in (False, capture):
        scene = new_scene(device)
        loss, take_step = program(scene)
        trainer = fusefield.Trainer(scene, loss, optimizer, capture=each, **options)
        torch.manual_seed(1)
        runs.append(([take_step(trainer, i) for i in range(n_steps)], state_of(scene)))
    torch.testing.assert_close(runs[1], runs[0], rtol=0, atol=0, equal_nan=True)
    return trainer


def fresh_rays(trainer, i, **keys):
    return trainer.step(*rays(i, trainer.model.exposure.device, **keys))


def plain(scene):
    return squared_error, fresh_rays


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "Shampoo"])
def test_every_optimizer(device, counts, name):
    assert compare(device, plain, optimizer=OPTIMIZERS[name]).is_captured
    assert counts["replays"] >= 7


@ON_GPU
def test_an_optimizer_that_needs_the_host_says_so(device):
    with pytest.warns(UserWarning, match="Shampoo cannot be captured"):
        assert not compare(device, plain, optimizer=OPTIMIZERS["Shampoo"]).is_captured


def test_parts_and_clipping(device):
    options = dict(parts={"codes": {"learning_rate": 0.1}}, max_gradient_norm=0.05)
    assert compare(device, plain, **options).is_captured


def set_global(trainer):
    globals()["WEIGHT"] = 3.0


CHANGES = {
    "an attribute": lambda t: setattr(t.model, "gain", 0.5),
    "a layer's attribute": lambda t: setattr(t.model.colour[2], "p", 0.6),
    "a global": set_global,
    "an item of a closure's dict": lambda t: t.model.settings.update(power=1),
    "a tensor, in place": lambda t: t.model.offset.add_(0.1),
    "a tensor, replaced": lambda t: setattr(t.model, "offset", t.model.offset + 0.1),
    "active levels": lambda t: setattr(t.model.geometry, "active_levels", 1),
    "eval": lambda t: t.model.eval(),
    "a frozen parameter": lambda t: t.model.geometry.requires_grad_(False),
    "a thawed parameter": lambda t: t.model.codes.requires_grad_(True),
    "a replaced parameter": lambda t: setattr(
        t.model, "exposure", nn.Parameter(t.model.exposure * 2)
    ),
    "a parameter's data": lambda t: setattr(t.model.exposure, "data", t.model.exposure.data * 2),
    "a parameter's values": lambda t: t.model.geometry.params.data.mul_(0.5),
    "a replaced layer": lambda t: t.model.colour.__setitem__(3, nn.Sigmoid()),
    "a new layer": lambda t: t.model.colour.append(nn.Tanh()),
    "a hook": lambda t: t.model.colour.register_forward_hook(lambda module, x, y: y * 2),
    "the learning rate": lambda t: setattr(t, "learning_rate", 0.1),
}


def untraceable():
    return random.Random(0).random()


@pytest.mark.parametrize("capture", [None, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_on_the_next_step(device, counts, monkeypatch, change, capture):
    if (device, change) == ("cpu", "active levels"):
        pytest.skip("only a real capture reads the count from the device")
    untraced = torch.compiler.disable(untraceable) if capture else lambda: 1

    def program(scene):
        monkeypatch.setitem(globals(), "WEIGHT", 1.0)
        scene.colour.insert(1, nn.BatchNorm1d(8, device=device)).insert(2, nn.Dropout(0.2))
        scene.codes.requires_grad_(False)
        scene.settings = settings = {"power": 2}
        scene.offset = torch.zeros(3, device=device)

        def loss(scene, x, views, colours):
            error = scene(x, views) + scene.offset - colours
            return untraced() * WEIGHT * error.abs().pow(settings["power"]).mean()

        def step(trainer, i):
            if i == 6:
                CHANGES[change](trainer)
            return trainer.step(*batches[i])

        return loss, step

    batches = [rays(i, device) for i in range(12)]
    assert compare(device, program, capture=capture).is_captured
    assert counts["replays"] >= 6


@pytest.mark.parametrize("place", ["batch", "attribute", "closure", "global", "count", "own count"])
def test_an_annealed_weight_is_fed_to_one_graph(device, counts, monkeypatch, place):
    def program(scene):
        weight, scene.count = 1.0, 0

        def loss(scene, x, views, colours, given):
            scene.count += int(place == "own count")
            half = (scene(x, views).half() * given).float()
            ramp = min(1, (STEP + scene.count + 1) / 50)
            return (half - colours).square().mean() * WEIGHT * ramp + weight * scene.exposure

        def step(trainer, i):
            nonlocal weight
            value = {place: math.exp(-i / 9)}
            weight, scene.gain = value.get("closure", 1.0), value.get("attribute", 1.0)
            monkeypatch.setitem(globals(), "WEIGHT", value.get("global", 1.0))
            monkeypatch.setitem(globals(), "STEP", i * (place == "count"))
            return trainer.step(*batches[i], np.float64(value.get("batch", 1.0))), scene.count

        return loss, step

    batches = [rays(i, device) for i in range(30)]
    assert compare(device, program, 30).is_captured
    assert counts["captures"] <= 3 and counts["replays"] >= 25


def test_a_loss_that_reads_a_parameter_s_shape_and_whether_it_is_frozen(device):
    def loss(scene, *batch):
        decay = sum(
            p.square().sum() / p.shape[0] for p in scene.codes.parameters() if p.requires_grad
        )
        return squared_error(scene, *batch) + decay

    def step(trainer, i):
        weight = trainer.model.codes.weight.requires_grad_(i // 4 != 1)
        if i == 12:
            weight.data = weight.data.repeat(2, 1)
        return fresh_rays(trainer, i)

    assert compare(device, lambda scene: (loss, step), 16).is_captured


def test_the_globals_of_a_script_that_is_no_module(device):
    script = {"__name__": __name__, "error": squared_error}
    exec("def loss(*all): return WEIGHT * error(*all)", script)

    def step(trainer, i):
        script["WEIGHT"] = 2.0 + (i > 5)
        return fresh_rays(trainer, i)

    assert compare(device, lambda scene: (script["loss"], step)).is_captured


def test_hooks_elsewhere_cost_nothing(device, counts):
    def step(trainer, i):
        nn.Identity().register_forward_hook(print).remove()
        return fresh_rays(trainer, i)

    assert compare(device, lambda scene: (squared_error, step)).is_captured
    assert counts["replays"] >= 7


def test_several_tables_and_calls(device):
    def program(scene):
        scene.others = nn.ModuleList(new_scene(device, n_levels=n).geometry for n in (1, 3, 2))

        def loss(scene, x, views, colours):
            terms = (each(x * k)[:, :3] - colours for each in scene.others for k in (1, 0.5))
            return sum((t.square().mean() for t in terms), scene.geometry(x).square().mean())

        return loss, lambda trainer, i: fresh_rays(trainer, i, n=20_000 if device == "cuda" else 50)

    assert compare(device, program).is_captured


def test_a_branch_on_a_number_is_followed(device):
    def loss(scene, x, views, colours, i):
        return squared_error(scene, x, views, colours) + (scene.exposure**2 if i >= 9 else 0)

    def step(trainer, i):
        return trainer.step(*rays(i, device), i)

    assert compare(device, lambda scene: (loss, step), 16).is_captured


def test_a_number_that_cannot_be_fed_causes_no_storm(device, counts):
    def loss(scene, x, views, colours, limit):
        return (scene(x, views) - colours).square().clamp(max=limit).mean()

    def step(trainer, i):
        return trainer.step(*rays(i, device), 1 / (2 + i))

    with pytest.warns(UserWarning, match=r"not captured.*clamp\(max=limit\)") as caught:
        assert not compare(device, lambda scene: (loss, step), 80).is_captured
    assert counts["captures"] <= 2 and len(caught) == 1


def test_a_value_that_needs_a_new_trace_each_time_causes_no_storm(device, counts):
    def loss(scene, x, views, colours, name):
        return squared_error(scene, x, views, colours) * len(name)

    def step(trainer, i):
        return trainer.step(*rays(i, device), "x" * (1 + i))

    with pytest.warns(UserWarning, match="traced anew") as caught:
        assert not compare(device, lambda scene: (loss, step), 20).is_captured
    assert counts["captures"] <= 1 and len(caught) == 1


def test_random_numbers_advance_and_effects_repeat(device):
    def program(scene):
        scene.geometry = new_scene(device, stochastic_interpolation=True).geometry
        scene.mean, log = torch.zeros((), device=device), {"calls": 0}
        scene.register_buffer("visits", torch.zeros(5, device=device))

        def loss(scene):
            x, views = torch.rand(50, 2, device=device), torch.randint(5, (50,), device=device)
            error = squared_error(scene, x, views, x[:, :1])
            scene.visits.index_add_(0, views, torch.ones(50, device=device))
            scene.mean = 0.9 * scene.mean + 0.1 * error.detach()
            log["calls"] += 1
            return {"loss": error, "first": x[0]}

        return loss, lambda trainer, i: (trainer.step(), scene.mean, log["calls"])

    assert compare(device, program).is_captured


@pytest.mark.parametrize("capture", [None, True])
def test_the_batch_is_written_and_gets_its_gradient(device, capture):
    untraced = torch.compiler.disable(untraceable) if capture else lambda: 1

    def loss(scene, x, views, colours):
        return untraced() * squared_error(scene, x, views, colours.mul_(2))

    def step(trainer, i):
        x, views, colours = batch = rays(i, device)
        kept.append(batch)
        return trainer.step(x.requires_grad_(), views, colours), x.grad, colours

    kept = []
    assert compare(device, lambda scene: (loss, step), capture=capture).is_captured


@pytest.mark.parametrize("capture", [None, True])
def test_a_product_along_rays_with_zeros(device, capture):
    untraced = torch.compiler.disable(untraceable) if capture else lambda: 1

    def loss(scene, x, views, colours):
        opacity = (4 * scene(x, views)).clamp(-1, 1).view(10, 15) + 0 * untraced()
        return (torch.cumprod(1 - opacity, dim=1) - colours.view(10, 15)).sum()

    runs = [trainer_of(device, loss, capture=each) for each in (False, capture)]
    assert (4 * runs[0].model(*rays(0, device)[:2]) > 1).any()
    torch.testing.assert_close(*(steps_of(each, range(4)) for each in runs))
    assert runs[1].is_captured


def test_skipped_steps_and_a_stall(device):
    def step(trainer, i):
        x, views, colours = rays(i, device)
        return trainer.step(x, views, colours / (i % 5 != 4))

    trainer = compare(device, lambda scene: (squared_error, step), optimizer=OPTIMIZERS["EMA"])
    assert (trainer.n_steps, trainer.skipped_steps, trainer.is_captured) == (10, 2, True)
    with pytest.raises(fusefield.StalledError, match="the batch holds NaN or Inf"):
        for _ in range(200):
            step(trainer, 4)


def test_a_few_batch_sizes_each_get_a_graph(device, counts):
    def step(trainer, i):
        return fresh_rays(trainer, i, n=(50, 20, 70)[i % 3])

    assert compare(device, lambda scene: (squared_error, step), 30).is_captured
    assert counts["replays"] >= 18


def test_many_batch_sizes_get_few_graphs(device, counts):
    def step(trainer, i):
        return fresh_rays(trainer, i, n=20 + 7 * i % 40)

    with pytest.warns(UserWarning, match="shapes of the loss's tensors change"):
        trainer = compare(device, lambda scene: (squared_error, step), 130)
    assert counts["captures"] <= replays.MAX_GRAPHS + 130 // replays.STEPS_PER_CAPTURE
    assert len(trainer._training._stepper._replays._replays) <= replays.MAX_GRAPHS


def test_a_captured_run_resumes_bit_for_bit(device, tmp_path):
    def loss(scene):
        x = torch.rand(50, 2, device=device)
        return (scene(x, (5 * x[:, 0]).long()).half().float() - x[:, :1]).square().mean()

    unbroken = trainer_of(device, loss, OPTIMIZERS["EMA"])
    for _ in range(5):
        unbroken.step()
    unbroken.save(tmp_path / "file")
    expected, state = [unbroken.step() for _ in range(5)], state_of(unbroken.model)
    for trainer in (trainer_of(device, loss, OPTIMIZERS["EMA"], seed=1), unbroken):
        trainer.restore(tmp_path / "file")
        assert [trainer.step() for _ in range(5)] == expected and trainer.is_captured
        assert_identical(state_of(trainer.model), state)


def with_gradient(scene, x, views, colours):
    x = x.requires_grad_()
    outputs = scene(x, views)
    (normals,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
    return (outputs - colours).square().mean() + normals.square().mean()


def test_second_derivatives_are_captured_on_request(device):
    @dataclass(frozen=True)
    class Rays:
        x: torch.Tensor
        rest: list

    def step(trainer, i):
        x, *rest = rays(i, device)
        return trainer.step(Rays(x, rest), 1.0 if i < 6 else 2.0)

    def loss(scene, rays, weight):
        return weight * with_gradient(scene, rays.x, *rays.rest)

    assert compare(device, lambda scene: (loss, step), capture=True).is_captured


class Settings:
    weight = 1.0


def helper():
    return WEIGHT


class Annealed(nn.Module):
    shared = 1.0

    def __init__(self):
        super().__init__()
        self._private, self.small, self.scalar = 1.0, np.float32(1), torch.ones((), device="cpu")
        self.options = SimpleNamespace(nested={"weights": [1.0]})

    @property
    def factor(self):
        return self._private * float(self.small) * self.options.nested["weights"][0]

    def forward(self, x):
        return x * self.factor * self.scalar * self.shared * helper() * Settings.weight


HIDDEN_CHANGES = {
    "a private attribute": lambda layer, patch: setattr(layer, "_private", 2.0),
    "NumPy's number": lambda layer, patch: setattr(layer, "small", np.float32(2)),
    "a scalar on the CPU": lambda layer, patch: layer.scalar.fill_(2),
    "a nested item": lambda layer, patch: layer.options.nested["weights"].__setitem__(0, 2.0),
    "a replaced dict": lambda layer, patch: setattr(layer.options, "nested", {"weights": [2.0]}),
    "a class's attribute": lambda layer, patch: patch.setattr(Settings, "weight", 2.0),
    "a shadowed one": lambda layer, patch: setattr(layer, "shared", 2.0),
    "a helper's global": lambda layer, patch: patch.setitem(globals(), "WEIGHT", 2.0),
}


@pytest.mark.parametrize("change", HIDDEN_CHANGES)
def test_a_forced_capture_sees_what_the_code_names(device, counts, monkeypatch, change):
    if (device, change) == ("cpu", "a scalar on the CPU"):
        pytest.skip("it is a constant only beside a GPU")
    untraced, batch = torch.compiler.disable(untraceable), rays(0, device)
    decorated = torch.enable_grad()(lambda *all: squared_error(*all) + 0 * untraced())
    trainer = trainer_of(device, decorated, ADAM | {"learning_rate": 0}, capture=True)
    layer = trainer.model.colour.append(Annealed())[-1]
    before = [trainer.step(*batch) for _ in range(4)][-1]
    assert counts == dict(captures=1, replays=3)
    HIDDEN_CHANGES[change](layer, monkeypatch)
    assert before != trainer.step(*batch) == squared_error(trainer.model, *batch)
    assert counts == dict(captures=2, replays=3)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_forced_capture_freezes_no_random_number(device, draw):
    untraced = torch.compiler.disable(lambda: draw())
    trainer = trainer_of(device, lambda *all: untraced() * squared_error(*all), capture=True)
    with pytest.warns(UserWarning, match="draws random numbers on the CPU"):
        steps_of(trainer, range(3))
    assert not trainer.is_captured


def test_a_buffer_stays_the_same_object_and_a_logged_parameter_its_value(device):
    def program(scene):
        scene.register_buffer("count", count := torch.zeros((), device=device))

        def loss(scene, *batch):
            scene.count += 1
            bias = scene.colour[0].bias
            return squared_error(scene, *batch), {"bias": bias, "first": bias[0]}

        def step(trainer, i):
            logged = fresh_rays(trainer, i)
            assert count == i + 1 and not logged[1]["bias"].requires_grad
            return logged

        return loss, step

    assert compare(device, program).is_captured


def test_value_and_gradient_is_traced(device):
    def loss(scene, x, views, colours):
        values, normals = scene.geometry.value_and_gradient(x)
        return (values[:, :3] - colours).square().mean() + (normals - 1).square().mean()

    def step(trainer, i):
        trainer.model.geometry.active_levels = 2 - (i > 5 and device == "cuda")
        return fresh_rays(trainer, i)

    assert compare(device, lambda scene: (loss, step)).is_captured


def branching(scene, x, views, colours):
    error = squared_error(scene, x, views, colours)
    if error > 0.3:
        return 2 * error
    return error


def waiting(scene, x, views, colours):
    return (scene(x, views) - colours)[views > 0].square().mean()


def drawing_on_the_cpu(scene, x, views, colours):
    return squared_error(scene, x + torch.rand(2, device="cpu").to(x.device), views, colours)


def rebinding(scene, *batch):
    scene.exposure.data = scene.exposure.data.clamp(max=0.99)
    return squared_error(scene, *batch)


def checkpointing(scene, x, views, colours):
    return (checkpoint(scene.geometry, x, use_reentrant=False)[:, :3] - colours).square().mean()


def check_one_warning(device, loss, message, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not compare(device, lambda scene: (loss, fresh_rays), **options).is_captured
    (warning,) = (each for each in caught if each.category is UserWarning)
    assert message in str(warning.message) and f"{__file__}:" in str(warning.message)
    assert warning.filename == __file__


@pytest.mark.parametrize(
    ("loss", "line"),
    [
        (branching, "(if error > 0.3:)"),
        (rebinding, "exposure.data ="),
        (checkpointing, "checkpoint("),
    ],
)
def test_a_line_that_cannot_be_traced_is_named(device, loss, line):
    check_one_warning(device, loss, line)


@ON_GPU
@pytest.mark.parametrize("capture", [None, True])
@pytest.mark.parametrize(
    ("loss", "line"),
    [(branching, "error > 0.3"), (waiting, "[views > 0]"), (drawing_on_the_cpu, "torch.rand(2")],
)
def test_a_line_that_waits_is_named(device, loss, line, capture):
    check_one_warning(device, loss, line, capture=capture)


def test_a_hook_on_a_parameter_is_called_on_every_step(device):
    trainer, calls = trainer_of(device), []
    steps_of(trainer, range(4))
    trainer.model.exposure.register_hook(calls.append)
    with pytest.warns(UserWarning, match="exposure has a hook"):
        steps_of(trainer, range(4))
    assert len(calls) == 4


def test_a_batch_that_was_computed_from_the_model_trains_it(device):
    def step(trainer, i):
        x, views, colours = rays(i, device)
        return trainer.step(x + trainer.model.codes(views) / 9, views * 0, colours)

    with pytest.warns(UserWarning, match="compute it within the loss"):
        compare(device, lambda scene: (squared_error, step))


def test_a_fault_in_the_loss_is_its_own_and_costs_no_capture(device):
    trainer = trainer_of(device)
    x, views, colours = rays(0, device)
    with pytest.raises(RuntimeError, match="size of tensor a") as caught:
        trainer.step(x, views, colours[:7])
    assert type(caught.value) is RuntimeError
    steps_of(trainer, range(4))
    assert trainer.is_captured


def test_steps_are_taken_with_the_compiler_switched_off(device):
    with torch.compiler.set_stance("force_eager"), pytest.warns(UserWarning, match="switched off"):
        compare(device, plain)


def test_a_deleted_trainer_is_freed(device):
    trainer = trainer_of(device)
    steps_of(trainer, range(4))
    kept = weakref.ref(trainer.model.geometry.params), weakref.ref(trainer._training._descent)
    del trainer
    gc.collect()
    assert [each() for each in kept] == [None, None]


@ON_GPU
def test_no_step_waits_and_an_old_graph_is_no_obstacle(device):
    trainer, batches = trainer_of(device), [rays(i, device) for i in range(40)]
    preview = trainer.model(*batches[0][:2])
    trainer.step(*batches[0])
    assert trainer.is_captured and preview.requires_grad
    with no_waiting():
        for batch in batches:
            trainer.step(*batch)
    assert trainer.is_captured and trainer.n_steps == 41


@ON_GPU
def test_a_failed_capture_leaves_pytorch_as_it_was(device):
    """In a process of its own, as a fault here would spoil all later tests."""
    program = """
import pytest, torch, fusefield
model = torch.nn.Linear(3, 1).cuda()
def loss(model):
    torch.cuda.synchronize()
    return model(torch.rand(9, 3, device="cuda")).square().mean()
trainer = fusefield.Trainer(model, loss, {}, capture=True)
with pytest.warns(UserWarning, match="the capture failed"):
    assert len({float(trainer.step()) for _ in range(5)}) == 5
torch.empty(2**28, device="cuda")
torch.cuda.empty_cache()
assert torch.cuda.memory_reserved() < 2**29
trainer = fusefield.Trainer(model, lambda model: model.weight.square().sum(), {})
assert trainer.step() > trainer.step() and trainer.is_captured
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@ON_GPU
def test_a_model_may_move(device):
    def step(trainer, i):
        trainer.model.to("cpu" if i in (0, 6) else device)
        return fresh_rays(trainer, i).cpu()

    assert compare(device, lambda scene: (squared_error, step)).is_captured


@ON_GPU
def test_autocast(device):
    def loss(scene, *batch):
        with torch.autocast("cuda", torch.float16):
            return squared_error(scene, *batch)

    def step(trainer, i):
        with torch.autocast("cuda", torch.bfloat16, enabled=i > 5):
            return fresh_rays(trainer, i)

    trainer = compare(device, lambda scene: (loss, step))
    assert trainer.is_captured and trainer.skipped_steps == 0
