"""fusefield.Optimizer as a torch.optim.Optimizer."""

import copy
import io
import pickle

import pytest
import torch

import fusefield
from releases import needs_pytorch
from training_cases import (
    ADAM,
    RECORDED,
    RECORDED_CONFIGS,
    SGD,
    assert_identical,
    composite,
    halving,
    relative_error,
    trained,
    wrap,
)

SCHEDULED_EMA = wrap("EMA", halving(ADAM, decay_base=0.33, decay_interval=1), decay=0.5)


def small_model(device="cpu", dtype=torch.float32):
    """Parameters of 12, 4, 8 and 2 values."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    return model.to(device, dtype)


def flat(model):
    return torch.cat([param.detach().cpu().reshape(-1) for param in model.parameters()])


def gradient_at(step):
    return torch.randn(26, generator=torch.Generator().manual_seed(step)).half().float()


def take_steps(model, optimizer, steps):
    for step in steps:
        pieces = gradient_at(step).split([12, 4, 8, 2])
        for param, piece in zip(model.parameters(), pieces, strict=True):
            if param.requires_grad:
                param.grad = piece.view(param.shape).to(param, copy=True)
        optimizer.step()


def after_steps(config, n_steps, model):
    optimizer = fusefield.Optimizer(model, config)
    take_steps(model, optimizer, range(n_steps))
    return model, optimizer


@pytest.mark.parametrize("case", ["adam_decays", "ema_decay_adam", "composite"])
def test_our_module_inside_another_matches_the_recording(any_gpu, case):
    grid = {"n_levels": 2, "log2_hashmap_size": 6, "base_resolution": 4, "per_level_scale": 1.6}
    field = fusefield.NetworkWithInputEncoding(
        2, 3, {"otype": "HashGrid", **grid}, {"n_neurons": 16, "n_hidden_layers": 1}
    )
    model = torch.nn.ModuleList([fusefield.Encoding(2, {"otype": "Identity"}), field])
    optimizer = fusefield.Optimizer(model.to(any_gpu.device), RECORDED_CONFIGS[case])
    field.params.data.copy_(RECORDED["optimizer/start"])
    for gradient in RECORDED["optimizer/grads"]:
        model[0].params.grad = torch.zeros_like(model[0].params)
        field.params.grad = gradient.to(any_gpu.device, copy=True)
        optimizer.step()
    with optimizer.inference_weights():
        assert relative_error(field.params, RECORDED[f"optimizer/{case}/inference_params"]) < 1e-3
    assert relative_error(field.params, RECORDED[f"optimizer/{case}/params"]) < 3e-5


def test_composite_slices_run_through_the_parameters_in_order(any_gpu):
    config = composite((14, composite((5, SGD), (9, ADAM))), (7, wrap("EMA", SGD)))
    gradients = [gradient_at(step) for step in range(4)]
    rule, expected = trained(config, flat(small_model()).double(), gradients, ())
    model, optimizer = after_steps(config, 4, small_model(any_gpu.device))
    torch.testing.assert_close(flat(model), expected.float())
    with optimizer.inference_weights():
        torch.testing.assert_close(flat(model), rule.inference_params().float())


def test_parameter_without_a_gradient_is_left_alone():
    model = small_model()
    model[0].requires_grad_(False)
    _, optimizer = after_steps({**SGD, "l2_reg": 0.1}, 2, model)
    assert (flat(model) == flat(small_model())).tolist() == [True] * 16 + [False] * 10
    before = flat(model)
    optimizer.zero_grad()
    optimizer.step()
    assert_identical(flat(model), before)


def test_closure_trains_and_its_loss_is_returned(any_gpu):
    model = small_model(any_gpu.device)
    optimizer = fusefield.Optimizer(model, {"learning_rate": 0.05})

    def closure():
        optimizer.zero_grad()
        loss = (model(torch.eye(3, device=any_gpu.device)) - 1).square().mean()
        loss.backward()
        return loss.detach()

    with torch.no_grad():
        losses = [optimizer.step(closure) for _ in range(80)]
    assert losses[-1] < 0.01 * losses[0]


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(("config", "lr"), [(halving(SGD), 0.5), (composite((1, halving(SGD))), 1)])
def test_scheduler_and_configured_decay_multiply(any_gpu, config, lr, as_tensor):
    model = torch.nn.ParameterList([torch.zeros(1)]).to(any_gpu.device)
    optimizer = fusefield.Optimizer(model, config)
    assert optimizer.param_groups[0]["lr"] == lr
    if as_tensor:
        optimizer.param_groups[0]["lr"] = torch.tensor(float(lr))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.25)
    rates = []
    for _ in range(6):
        model[0].data.zero_()
        model[0].grad = torch.full_like(model[0], -1)
        optimizer.step()
        scheduler.step()
        rates.append(model[0].item())
    assert rates == [1 / 2, 1 / 2, 1 / 4, 1 / 16, 1 / 16, 1 / 32]


def test_added_group_has_its_own_rate():
    extra = torch.nn.Parameter(torch.zeros(2))
    optimizer = fusefield.Optimizer(small_model(), SGD)
    optimizer.add_param_group({"params": [extra], "lr": 3})
    extra.grad = torch.tensor([1.0, 0]).to_sparse()
    optimizer.step()
    assert extra.tolist() == [-3, 0]


def through_a_file(model, optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    model = copy.deepcopy(model)
    optimizer = fusefield.Optimizer(model, SCHEDULED_EMA)
    optimizer.load_state_dict(torch.load(file, map_location="cpu", weights_only=True))
    return model, optimizer


def through_deepcopy(*both):
    return copy.deepcopy(both)


def through_pickle(*both):
    return pickle.loads(pickle.dumps(both))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("duplicate", [through_a_file, through_deepcopy, through_pickle])
def test_duplicate_continues_identically(any_gpu, duplicate, dtype):
    original = after_steps(SCHEDULED_EMA, 6, small_model(any_gpu.device, dtype))
    copied = duplicate(*original)
    with torch.inference_mode(), copied[1].inference_weights():
        assert not torch.equal(flat(copied[0]), flat(original[0]))
    for model, optimizer in (original, copied):
        take_steps(model, optimizer, range(6, 9))
    assert_identical(flat(copied[0]), flat(original[0]))
    assert_identical(copied[1].state_dict()["state"], original[1].state_dict()["state"])


def test_state_that_does_not_fit_changes_nothing():
    _, optimizer = after_steps(ADAM, 2, small_model())
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match="another kind of optimizer"):
        optimizer.load_state_dict(after_steps(SGD, 1, small_model())[1].state_dict())
    with pytest.raises(ValueError, match="for 2 parameter tensors, but this optimizer has 4"):
        optimizer.load_state_dict(fusefield.Optimizer(small_model()[0], ADAM).state_dict())
    assert_identical(optimizer.state_dict(), before)


def test_cleared_state_starts_afresh(any_gpu):
    model, optimizer = after_steps(SCHEDULED_EMA, 3, small_model(any_gpu.device))
    fresh, _ = after_steps(SCHEDULED_EMA, 2, copy.deepcopy(model))
    optimizer.state.clear()
    take_steps(model, optimizer, range(2))
    assert_identical(flat(model), flat(fresh))


def test_state_follows_the_model_to_another_device_and_dtype(any_gpu):
    model, optimizer = after_steps(SCHEDULED_EMA, 2, small_model())
    for step, place in enumerate([any_gpu.device, torch.float64, torch.float32, "cpu"], 2):
        take_steps(model.to(place), optimizer, [step])
    torch.testing.assert_close(flat(model), flat(after_steps(SCHEDULED_EMA, 6, small_model())[0]))


def test_parameter_that_is_strided_or_an_unaligned_view(any_gpu):
    model = small_model(any_gpu.device)
    model[0].weight.data = model[0].weight.data.T.contiguous().T
    unaligned = torch.zeros(9, device=any_gpu.device)[1:].view(2, 4)
    model[1].weight.data = unaligned.copy_(model[1].weight.data)
    after_steps(ADAM, 3, model)
    assert model[0].weight.stride() == (1, 4)
    torch.testing.assert_close(flat(model), flat(after_steps(ADAM, 3, small_model())[0]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_parameters_collect_small_updates_and_show_writes(any_gpu, dtype):
    model = torch.nn.ParameterList([torch.ones(2)]).to(any_gpu.device, dtype)
    optimizer = fusefield.Optimizer(model, {**SGD, "learning_rate": 2**-13})
    model[0].grad = torch.ones_like(model[0])
    for step in range(128):
        if step == 64:
            model[0].data[1] = 0
        optimizer.step()
    assert model[0].tolist() == [1 - 2**-6, -(2**-7)]


@pytest.mark.parametrize("unscales_first", [False, True])
@needs_pytorch("2.3", "a GradScaler for the CPU")
def test_grad_scaler_unscales_and_skips_overflow(any_gpu, unscales_first):
    def train(scaler, factors):
        model = small_model(any_gpu.device)
        optimizer = fusefield.Optimizer(model, wrap("Lookahead", halving(SGD), n_steps=2))
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(factor * model(torch.eye(3, device=any_gpu.device)).mean()).backward()
            if unscales_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return flat(model)

    scaler = torch.amp.GradScaler(any_gpu.device.type, init_scale=1024)
    unscaled = train(torch.amp.GradScaler(any_gpu.device.type, enabled=False), [1, 2, 3])
    torch.testing.assert_close(train(scaler, [torch.inf, 1, 2, torch.nan, 3]), unscaled)
    assert scaler.get_scale() == 256


def test_autograd_notices_a_step_between_forward_and_backward(any_gpu):
    model, optimizer = after_steps(ADAM, 1, small_model(any_gpu.device))
    output = model(torch.eye(3, device=any_gpu.device)).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_inference_weights_are_taken_out_again_after_an_error():
    model, optimizer = after_steps(SCHEDULED_EMA, 3, small_model())
    before = flat(model)
    with (
        pytest.raises(RuntimeError, match="inside inference_weights"),
        optimizer.inference_weights(),
    ):
        assert not torch.equal(flat(model), before)
        optimizer.step()
    assert_identical(flat(model), before)
    optimizer.step()
    assert not torch.equal(flat(model), before)


@pytest.mark.parametrize(("config", "n_steps"), [(ADAM, 2), (SCHEDULED_EMA, 0)])
def test_without_averaged_weights_inference_uses_the_parameters(config, n_steps):
    model, optimizer = after_steps(config, n_steps, small_model())
    model[0].bias.data.fill_(3)
    before = flat(model)
    with optimizer.inference_weights():
        assert_identical(flat(model), before)


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="pass the module itself"):
        fusefield.Optimizer(small_model().parameters(), ADAM)
    with pytest.raises(fusefield.ConfigError, match="n_params_to_optimize is 27.*26 parameters"):
        fusefield.Optimizer(small_model(), composite((27, ADAM)))
    optimizer = fusefield.Optimizer(small_model(), ADAM)
    optimizer.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="learning rate is -1"):
        optimizer.step()


def test_zero_grad_drops_or_clears_the_gradients_of_every_group():
    model, extra = torch.nn.Linear(2, 1), torch.nn.Parameter(torch.ones(1))
    optimizer = fusefield.Optimizer(model, {"otype": "Adam"})
    optimizer.add_param_group({"params": [extra]})
    params = [*model.parameters(), extra]
    (model(torch.ones(2)) * extra).sum().backward()
    optimizer.zero_grad(set_to_none=False)
    assert all(torch.equal(param.grad, torch.zeros_like(param)) for param in params)
    optimizer.zero_grad()
    assert all(param.grad is None for param in params)
