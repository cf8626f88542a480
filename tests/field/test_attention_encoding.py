"""The Attention encoding, whose stages run on kernels, against the reference."""

import copy

import pytest
import torch

import fusefield
from comparing import assert_close, emulate_only_if, mlp, random
from field_cases import ENCODINGS, build
from fusefield.autodiff import attention as attending
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.reference.model import evaluate
from training_cases import L2

NAMES = "attention", "attention_among_grids"
SMOOTH = mlp(16, 1, "Tanh", bias=True)


def with_an_eikonal_loss(values, normals, params, scale=1.0):
    loss = scale * (values.square().mean() + normals.square().mean())
    return values.detach(), normals.detach(), torch.autograd.grad(loss, params)[0].double() / scale


def exactly(model, x):
    x, params = x.clone().requires_grad_(), model.params.detach().double().requires_grad_()
    values = evaluate(model._spec, x, params, model.dtype)
    (normals,) = torch.autograd.grad(values[:, 0].sum(), x, create_graph=True)
    return with_an_eikonal_loss(values, normals.double(), params)


def check(model, x, tolerance, call=None, scale=1.0):
    found = with_an_eikonal_loss(*(call or model.value_and_gradient)(x), model.params, scale)
    for ours, theirs in zip(found, exactly(model, x), strict=True):
        assert_close(ours, theirs, tolerance, "values, normals or gradient")


@pytest.mark.parametrize("network", [None, SMOOTH], ids=["alone", "with_a_network"])
@pytest.mark.parametrize("name", NAMES)
def test_on_a_cpu(name, network, monkeypatch):
    monkeypatch.setenv("FUSEFIELD_BACKEND", "cpu")
    model = build(name, network)
    x = torch.rand(70, model.n_input_dims, generator=torch.Generator().manual_seed(0))
    check(model, x, 2e-5)
    assert model.backend == "cpu" and model(x[:0]).shape == (0, model.n_output_dims)
    counted = model(x, torch.tensor(9))
    assert torch.equal(counted[:9], model(x[:9])) and not counted[9:].any()


@pytest.mark.parametrize("name", NAMES)
def test_on_the_kernels_with_a_tiny_loss(any_gpu, name, monkeypatch):
    emulate_only_if(any_gpu, name == "attention")
    model = build(name, SMOOTH).to(any_gpu.device)
    model.dtype = torch.float16
    monkeypatch.setattr(model, "_output_dtype_for", lambda _: torch.float32)  # as by default
    monkeypatch.setattr(attending, "attend", None)
    check(model, random(any_gpu, 70, model.n_input_dims), 5e-3, scale=1e-9)
    assert model.backend == "cuda"


@pytest.mark.skipif(not HAS_OPERATORS, reason="torch.compile needs PyTorch 2.11")
def test_under_torch_compile():
    model = build("attention_among_grids", SMOOTH)
    torch.compiler.reset()
    compiled = torch.compile(model.value_and_gradient, fullgraph=True, backend="aot_eager")
    check(model, torch.rand(20, 3, generator=torch.Generator().manual_seed(0)), 2e-5, compiled)


@pytest.mark.parametrize("n_inputs", [1, 3, 6])
def test_the_defaults_train_and_resume(n_inputs, tmp_path):
    torch.manual_seed(0)
    model = fusefield.NetworkWithInputEncoding(n_inputs, 1, {"otype": "Attention"}, mlp(32, 1))
    trainer = fusefield.Trainer(model, L2, {"otype": "Adam", "learning_rate": 1e-2})
    batches = torch.rand(120, 128, n_inputs, device=model.params.device)
    targets = (batches - 0.5).norm(dim=-1, keepdim=True)
    losses = torch.stack([trainer.step(*pair) for pair in zip(batches, targets, strict=True)])
    assert losses[-10:].mean() < 0.1 * targets.var()
    trainer.save(tmp_path / "saved")
    loaded = fusefield.Trainer.load(tmp_path / "saved")
    for each in (trainer, loaded):
        each.step(batches[0], targets[0])
    assert torch.equal(loaded.model.params, model.params)


def test_nested_grids_are_the_models_own():
    model = build("attention_among_grids", "plain")
    assert [level.resolution for level in model.levels] == [3, 3, 7, 3]
    end = model.levels[-1].offset + model.levels[-1].table.numel()
    (gradient,) = torch.autograd.grad(model.total_variation(), model.params)
    assert len(model.params) == end + 6 * 6 + 6 + 2 * 30 and not gradient[end:].any()
    faded, x = copy.deepcopy(model), torch.rand(9, 3)
    faded.active_levels, model.levels[2].table = 1.25, 0.25 * model.levels[2].table
    torch.testing.assert_close(faded(x), model(x))


def test_what_it_lacks_is_refused_by_name():
    model = build("attention", "plain")
    with pytest.raises(ValueError, match="Attention encoding cannot be quantised"):
        fusefield.quantize(model, torch.rand(9, 2), torch.int8)
    with pytest.raises(ValueError, match="no device code for an Attention"):
        model.device_function("field")
    for keys in ({"top_k": 6}, {"nested": {"otype": "Empty"}}, {"n_heads": 0}):
        with pytest.raises(fusefield.ConfigError, match=f"encoding.{next(iter(keys))} is"):
            fusefield.Encoding(2, ENCODINGS["attention"][1] | keys)
