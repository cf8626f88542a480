"""The Trainer with a function as its loss, against an ordinary loop."""

import copy
import math
import pickle
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fusefield
from scenes import new_scene, ordinary_loop, rays, squared_error, state_of, steps_of, trainer_of
from training_cases import ADAM, L2, OPTIMIZERS, SGD, assert_identical, relative_error, small_field

BATCHES = [rays(seed) for seed in range(8)]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_follows_an_ordinary_loop(name):
    trainer, scene = trainer_of(optimizer=OPTIMIZERS[name]), new_scene()
    losses, optimizer = ordinary_loop(scene, squared_error, OPTIMIZERS[name], BATCHES)
    assert torch.equal(steps_of(trainer, range(8)), losses)
    assert_identical(state_of(trainer.model), state_of(scene))
    assert (trainer.n_steps, trainer.skipped_steps, trainer.is_captured) == (8, 0, False)
    with optimizer.inference_weights():
        averaged, outputs = state_of(scene), scene(*BATCHES[0][:2])
    assert torch.equal(trainer.predict(*BATCHES[0][:2]), outputs)
    with trainer.inference_weights():
        assert_identical(state_of(trainer.model), averaged)
    assert_identical(state_of(trainer.model), state_of(scene))


def test_several_tables_follow_an_ordinary_loop():
    def loss(fields, x, views, colours):
        return sum((field(x * k) - colours).square().mean() for field in fields for k in (1, 0.5))

    models = [nn.ModuleList(small_field(n_levels=n) for n in (1, 3, 2)) for _ in range(2)]
    trainer = fusefield.Trainer(models[0], loss, ADAM)
    found = torch.stack([trainer.step(*each) for each in BATCHES])
    assert torch.equal(found, ordinary_loop(models[1], loss, ADAM, BATCHES)[0])
    assert_identical(*map(state_of, models))


def test_the_result_keeps_its_form_and_the_batch_any_nesting():
    pair = namedtuple("pair", "x views")

    def with_dict(scene, batch, *, weight):
        error = squared_error(scene, *batch["rays"], batch["colours"][0])
        return {"loss": weight * error, "error": error}

    x, views, colours = BATCHES[0]
    expected = squared_error(new_scene(), *BATCHES[0]).detach()
    batch = {"rays": pair(x, views), "colours": [colours]}
    logged = trainer_of(loss=with_dict).step(batch, weight=2)
    assert logged == {"loss": 2 * expected, "error": expected}
    trainer = trainer_of(loss=lambda *all: (squared_error(*all), {"first": all[1][0, 0]}))
    value, others = trainer.step(*BATCHES[0])
    assert (value, others) == (expected, {"first": x[0, 0]})
    assert not (value.requires_grad or logged["error"].requires_grad)


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda s, x, v, c: s(x, v) - c, ValueError, r"shape \(50, 3\), but must be a real scalar"),
        (lambda s, x, v, c: s(x, v).sum().item(), TypeError, "the loss is a float"),
        (lambda s, x, v, c: None, TypeError, "the loss is a NoneType"),
        (lambda s, x, v, c: {"mse": s(x, v).sum()}, ValueError, 'needs the key "loss"'),
        (lambda s, x, v, c: s(x, v).detach().sum(), ValueError, "not depend on any parameter"),
        (lambda s, x, v, c: x.clone().requires_grad_().sum(), ValueError, "not depend on any"),
    ],
)
def test_a_useless_loss_changes_nothing(loss, error, message):
    trainer = trainer_of(loss=loss)
    with pytest.raises(error, match=message):
        trainer.step(*BATCHES[0])
    assert_identical(state_of(trainer.model), state_of(new_scene()))
    assert (trainer.n_steps, trainer.skipped_steps) == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(model=[nn.Linear(1, 1)]), "must be a torch.nn.Module"),
        (dict(model=nn.ReLU()), "has no parameters"),
        (
            dict(model=nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, device="meta"))),
            "cpu and meta",
        ),
        (dict(loss_config=nn.MSELoss()), "called with the model and the batch"),
        (dict(loss_config=fusefield.Loss(L2)), "called with the model and the batch"),
        (dict(parts={"color": {}}), "the closest are 'colour'"),
        (dict(parts={"colour": {"learning_rate": -1}}), "parts.colour.learning_rate"),
        (dict(parts=["colour"]), "must be a dict"),
        (dict(max_gradient_norm=0), "must be None or above 0"),
        (dict(capture="yes"), "must be None, True or False"),
        (dict(model=small_field(), loss_config=L2, capture=True), "needs a function as the loss"),
    ],
)
def test_bad_arguments(arguments, message):
    usual = dict(model=new_scene(), loss_config=squared_error, optimizer_config=ADAM)
    with pytest.raises((TypeError, ValueError), match=message):
        fusefield.Trainer(**usual | arguments)


def test_parts_have_their_own_settings_and_follow_the_rate():
    parts = {"colour": {"learning_rate": 0.1}, "colour.2.bias": SGD | {"learning_rate": 0}}
    config = {"otype": "EMA", "nested": SGD}
    trainer, scene = trainer_of(optimizer=config, parts=parts), new_scene()
    rates = {
        "colour.0.weight": 0.1,
        "colour.0.bias": 0.1,
        "colour.2.weight": 0.1,
        "colour.2.bias": 0,
    }
    for factor, batch in zip((1, 0.25), BATCHES, strict=False):
        trainer.learning_rate = 0.5 * factor
        trainer.step(*batch)
        gradients = torch.autograd.grad(squared_error(scene, *batch), list(scene.parameters()))
        for (name, param), gradient in zip(scene.named_parameters(), gradients, strict=True):
            param.data -= factor * rates.get(name, 0.5) * gradient
        assert_close(state_of(trainer.model), state_of(scene))


def test_the_gradient_is_clipped_by_its_norm():
    trainer, scene = trainer_of(optimizer=SGD, max_gradient_norm=0.01), new_scene()

    def clip():
        assert nn.utils.clip_grad_norm_(scene.parameters(), 0.01) > 0.1

    losses, _ = ordinary_loop(scene, squared_error, SGD, BATCHES, clip)
    assert_close(steps_of(trainer, range(8)), losses)
    assert_close(state_of(trainer.model), state_of(scene))


@pytest.mark.parametrize("weight", [1e-12, 1e-6, 1, 1e9])
def test_half_outputs_need_no_scaler(weight):
    def loss(scene, x, views, colours):
        return weight * (scene(x, views).half().float() - colours).square().mean()

    sgd = SGD | {"learning_rate": 0.5 / weight}
    trainer, scene, start = trainer_of(loss=loss, optimizer=sgd), new_scene(), new_scene()
    steps_of(trainer, range(8))
    ordinary_loop(scene, squared_error, SGD, BATCHES)
    found, expected, first = (each.colour[0].weight for each in (trainer.model, scene, start))
    assert relative_error(found - first, (expected - first).detach()) < 5e-3
    assert trainer.skipped_steps == 0


def test_the_scale_follows_gradients_that_grow_and_shrink():
    def loss(scene, weight):
        return weight * scene(*BATCHES[0][:2]).half().float().mean()

    trainer = trainer_of(loss=loss, optimizer=SGD | {"learning_rate": 0})
    trainer.step(1)
    scale = trainer._training._descent.scale
    first = float(scale.value)
    for _ in range(20):
        trainer.step(2**10)
    assert trainer.skipped_steps == 1 + math.log2(first / float(scale.value)) > 1
    for _ in range(100 * trainer.skipped_steps):
        trainer.step(1)
    assert scale.value == first == 1 / scale.inverse


@pytest.mark.parametrize("max_norm", [None, 0.5])
def test_gradients_that_share_memory_are_scaled_once(max_norm):
    def loss(model):
        return (model[0].view(2, 2) + model[1].view(2, 2)).half().float().sum() + model[2].squeeze()

    model = nn.ParameterList([torch.zeros(4), torch.zeros(4), torch.zeros(1)])
    trainer = fusefield.Trainer(model, loss, SGD, max_gradient_norm=max_norm)
    for _ in range(3):
        trainer.step()
    assert_close(torch.cat(list(model)).detach(), torch.full((9,), -0.25 if max_norm else -1.5))


@pytest.mark.skipif(
    not hasattr(torch.ones(1, requires_grad=True).exp().grad_fn, "_input_metadata"),
    reason="this PyTorch does not tell the types of gradients",
)
def test_float32_gradients_are_not_scaled():
    trainer, seen = trainer_of(), []
    trainer.model.exposure.register_hook(seen.append)
    trainer.step(*BATCHES[0])
    scene = new_scene()
    assert seen == list(torch.autograd.grad(squared_error(scene, *BATCHES[0]), scene.exposure))


@pytest.mark.parametrize("name", ["Adam", "EMA", "Composite"])
def test_a_skipped_step_changes_nothing(name):
    def with_statistics():
        scene = new_scene()
        scene.colour.insert(1, nn.BatchNorm1d(8))
        return fusefield.Trainer(scene, squared_error, OPTIMIZERS[name])

    trainer, unharmed = with_statistics(), with_statistics()
    steps_of(trainer, range(3))
    x, views, colours = BATCHES[0]
    assert trainer.step(x, views, colours * math.nan).isnan()
    trainer.model.codes.weight.data[0], code = math.inf, trainer.model.codes.weight[0].clone()
    assert trainer.step(x, views, colours).isnan()
    trainer.model.codes.weight.data[0] = code
    assert torch.equal(steps_of(trainer, range(3, 6)), steps_of(unharmed, range(6))[3:])
    assert_identical(state_of(trainer.model), state_of(unharmed.model))
    assert (trainer.n_steps, trainer.skipped_steps) == (6, 2)


@pytest.mark.parametrize(
    ("loss", "value", "cause"),
    [
        (lambda s, t: s.exposure * t, math.nan, "the batch holds NaN"),
        (lambda s, t: s.exposure / t, 0.0, "the loss is NaN or Inf"),
        (lambda s, t: (s.exposure * t).sqrt(), 0.0, "the gradient of a finite loss"),
    ],
)
def test_a_stall_names_its_cause(loss, value, cause):
    trainer = trainer_of(loss=loss)
    with pytest.raises(fusefield.StalledError, match=cause):
        for _ in range(100):
            trainer.step(torch.tensor(value))


def test_tensors_outside_the_model_get_their_gradient():
    def loss(scene, x, views, colours):
        return (scene(x, views).half().float() - colours).square().mean()

    (x, views, colours), shift = BATCHES[0], torch.zeros(2, requires_grad=True)
    (expected,) = torch.autograd.grad(squared_error(new_scene(), x + shift, views, colours), shift)
    shift.grad = expected.clone()
    trainer = trainer_of(loss=loss)
    trainer.step(x + shift, views, colours)
    trainer.step(x + shift, views, colours * math.nan)
    assert relative_error(shift.grad, 2 * expected) < 2e-3


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    def loss(scene, x, views, colours):
        x = x.clone().requires_grad_()
        return (checkpoint(scene, x, views, use_reentrant=use_reentrant) - colours).square().mean()

    assert_close(steps_of(trainer_of(loss=loss), range(5)), steps_of(trainer_of(), range(5)))


def test_lazy_sparse_tied_and_unused_parameters():
    def build():
        torch.manual_seed(0)
        model = nn.ModuleList([nn.Embedding(5, 4, sparse=True), nn.LazyLinear(4), nn.Linear(4, 4)])
        model.extend([nn.Linear(4, 4), nn.Linear(1, 1)])
        model[3].weight = model[2].weight
        return model

    def loss(model, x, views, colours):
        return (model[3](model[2](model[1](model[0](views))))[:, :3] - colours).square().mean()

    trainer = fusefield.Trainer(build(), loss, ADAM)
    found, model = torch.stack([trainer.step(*each) for each in BATCHES]), build()
    loss(model, *BATCHES[0])
    assert torch.equal(found, ordinary_loop(model, loss, ADAM, BATCHES)[0])
    assert_identical(state_of(trainer.model), state_of(model))


def test_a_replaced_parameter_trains_at_the_present_rate():
    trainer = trainer_of(optimizer=SGD)
    trainer.learning_rate = 0.125
    steps_of(trainer, range(2))
    trainer.model.exposure = exposure = nn.Parameter(torch.ones(3))
    (gradient,) = torch.autograd.grad(squared_error(trainer.model, *BATCHES[2]), exposure)
    trainer.step(*BATCHES[2])
    assert_close(exposure.detach(), 1 - 0.125 * gradient)


def test_the_state_follows_a_converted_model():
    trainer, same = trainer_of(), trainer_of()
    steps_of(trainer, range(4))
    trainer.model.colour.double().float()
    trainer.model.exposure.data = trainer.model.exposure.data.double()
    assert_close(steps_of(trainer, range(4, 8)), steps_of(same, range(8))[4:])
    assert_close(trainer.model.exposure.float(), same.model.exposure)


def test_small_updates_of_half_parameters_add_up():
    model = nn.ParameterList([torch.ones(3, dtype=torch.bfloat16)])
    trainer = fusefield.Trainer(model, lambda m: m[0].sum(), SGD | {"learning_rate": 2**-12})
    for _ in range(64):
        trainer.step()
    assert model[0].tolist() == [1 - 2**-6] * 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_a_copy_carries_on(duplicate):
    trainer = trainer_of(optimizer=OPTIMIZERS["EMA"])
    steps_of(trainer, range(3))
    twin = duplicate(trainer)
    assert torch.equal(steps_of(twin, range(3, 8)), steps_of(trainer, range(3, 8)))
    assert twin.learning_rate == trainer.learning_rate < 0.01


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_needs_no_gradient_mode(mode):
    trainer = trainer_of()
    with mode():
        found = torch.stack([trainer.step(*each) for each in BATCHES])
    assert torch.equal(found, steps_of(trainer_of(), range(8)))


def test_no_work_is_lost_inside_inference_weights(tmp_path):
    trainer = trainer_of(optimizer=OPTIMIZERS["EMA"])
    with trainer.inference_weights():
        for call in (trainer.step, trainer.save, trainer.restore):
            with pytest.raises(RuntimeError, match="inside inference_weights"):
                call(tmp_path / "file")
