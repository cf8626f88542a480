"""The Trainer, on the kernels and on the reference."""

import copy

import pytest
import torch

import fusefield
from comparing import NETWORK_TOLERANCE, assert_params_close, build, grid, mlp, random
from fusefield.cuda.encodings import grid_gradient
from fusefield.cuda.planning import schedule
from fusefield.reference.model import evaluate

L2 = {"otype": "L2"}
ADAM = {"otype": "Adam", "learning_rate": 0.01, "epsilon": 1e-15}
PLAIN_SGD = {"otype": "SGD", "learning_rate": 1024, "l2_reg": 0}
LOSSES = [
    *("L2", "RelativeL2", "RelativeL2Luminance", "L1", "RelativeL1"),
    *("Mape", "Smape", "CrossEntropy", "Variance", "Huber"),
]


def field(gpu, network=None, n_outputs=3):
    return build(gpu, 3, grid(log2_hashmap_size=16), network or mlp(), n_outputs)


def cpu_field():
    return fusefield.NetworkWithInputEncoding(2, 3, grid(), mlp(16, 1)).cpu()


def assert_step_follows_the_gradient(model, loss_config, x, targets, pdf=None):
    before = model.params.detach().double().requires_grad_()
    prediction = evaluate(model._spec, x, before, model.dtype)
    want = fusefield.Loss(loss_config)(prediction, targets.double(), pdf)
    want.backward()
    loss = fusefield.Trainer(model, loss_config, PLAIN_SGD).step(x, targets, pdf)
    assert loss.shape == ()
    assert loss.item() == pytest.approx(want.item(), rel=1e-3)
    gradient = (before.detach() - model.params.detach()) / PLAIN_SGD["learning_rate"]
    assert_params_close(model._spec, gradient, before.grad, NETWORK_TOLERANCE)


@pytest.mark.parametrize("otype", LOSSES)
def test_fused_losses(any_gpu, otype):
    model = field(any_gpu, mlp(32, 1, output_activation="Sigmoid"), n_outputs=7)
    x, targets = random(any_gpu, 150, 3), random(any_gpu, 150, 7, seed=1)
    pdf = random(any_gpu, 150, 7, seed=2, low=0.5, high=2)
    assert_step_follows_the_gradient(model, {"otype": otype}, x, targets, pdf)


@pytest.mark.parametrize(
    ("network", "n_outputs"),
    [(mlp(64, 2), 3), (mlp(128, 2), 3), (mlp(128, 5), 3), (mlp(32, 1), 100)],
)
def test_fused_step(gpu, network, n_outputs):
    n = 200 if gpu.emulated else 2**18
    x, targets = random(gpu, n, 3), random(gpu, n, n_outputs, seed=1)
    model = field(gpu, network, n_outputs)
    assert_step_follows_the_gradient(model, {"otype": "RelativeL2Luminance"}, x, targets)


def test_the_first_step_compiles_the_network_for_predictions_too(any_gpu, monkeypatch):
    preloaded, planned, plan = [], [], any_gpu.runtime.plan
    monkeypatch.setattr(any_gpu.runtime, "preload", preloaded.append)
    trainer = fusefield.Trainer(field(any_gpu), L2, ADAM)
    for n in (200, 70):
        trainer.step(random(any_gpu, n, 3), random(any_gpu, n, 3))
    monkeypatch.setattr(any_gpu.runtime, "plan", lambda each: planned.extend(each) or plan(each))
    trainer.predict(random(any_gpu, 130, 3))
    (launches,) = preloaded
    sources = {launch.file: launch.source for launch in launches}
    assert "mlp_backward" in sources and sources["mlp_forward"] == planned[-1].source


def test_chunks_make_one_step(any_gpu, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_GRID_SAMPLES", 128)
    x, targets = random(any_gpu, 300, 3), random(any_gpu, 300, 3, seed=1)
    assert_step_follows_the_gradient(field(any_gpu), L2, x, targets, targets + 0.5)


def test_a_network_that_is_not_fused(own_gpu):
    model = fusefield.NetworkWithInputEncoding(3, 3, grid(), mlp(257, 2), dtype=torch.float16)
    model.to(own_gpu.device).params.data[model._spec.n_network_params :] *= 1e4
    assert model.backend == "cuda"
    assert_step_follows_the_gradient(
        model, L2, random(own_gpu, 99, 3), random(own_gpu, 99, 3, seed=1)
    )


def test_an_encoding_alone_trains(any_gpu):
    x, targets = random(any_gpu, 150, 3), random(any_gpu, 150, 8, seed=1)
    assert_step_follows_the_gradient(build(any_gpu, 3, grid()), L2, x, targets)


@pytest.mark.parametrize("config", [ADAM, {"otype": "EMA", "decay": 0.5, "nested": ADAM}])
@pytest.mark.parametrize("scans", [True, False], ids=["scanned", "scattered"])
def test_adam_inside_the_kernels_equals_adam_after_them(any_gpu, config, scans, monkeypatch):
    monkeypatch.setattr(grid_gradient, "scan_pays", lambda *_: scans)
    fused = fusefield.Trainer(field(any_gpu), L2, config)
    after = fusefield.Trainer(field(any_gpu), L2, config)
    after._training._rule.accepts_deferred_gradient = False
    start = fused.model.params.detach().clone()
    x, targets = random(any_gpu, 200, 3), random(any_gpu, 200, 3, seed=1)
    assert fused.step(x, targets) == after.step(x, targets)
    assert (fused.model.params != start).sum() > 10_000
    torch.testing.assert_close(fused.model.params, after.model.params, rtol=0, atol=1e-7)
    torch.testing.assert_close(
        fused._training._rule.state_dict(), after._training._rule.state_dict()
    )
    torch.testing.assert_close(fused.predict(x), after.predict(x), rtol=0, atol=1e-3)


def test_two_runs_are_identical(any_gpu):
    n = 300 if any_gpu.emulated else 2**18
    x, targets = random(any_gpu, n, 3), random(any_gpu, n, 3, seed=1)
    runs = []
    for _ in range(2):
        trainer = fusefield.Trainer(field(any_gpu), L2, ADAM)
        losses = torch.stack([trainer.step(x, targets) for _ in range(3)])
        runs.append((losses, trainer.model.params))
    assert runs[0][0][2] < runs[0][0][0]
    assert all(map(torch.equal, *runs))


def test_writes_between_steps_are_seen(any_gpu):
    trainer = fusefield.Trainer(field(any_gpu), L2, ADAM)
    x, targets = random(any_gpu, 4, 5, 3), random(any_gpu, 4, 5, 3, seed=1)
    trainer.step(x, targets)
    trainer.model.params.data.zero_()
    prediction = trainer.predict(x)
    assert prediction.dtype is torch.float32
    assert torch.equal(prediction, torch.zeros_like(targets))
    assert trainer.step(x, targets).item() == pytest.approx(targets.square().mean().item())


def test_a_graph_from_before_a_step_is_refused(any_gpu):
    trainer = fusefield.Trainer(field(any_gpu), L2, ADAM)
    x = random(any_gpu, 10, 3)
    outputs = trainer.model(x)
    trainer.step(x, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        outputs.sum().backward()


def test_an_empty_batch_changes_nothing(any_gpu):
    trainer = fusefield.Trainer(field(any_gpu), L2, ADAM)
    before = trainer.model.params.detach().clone()
    empty = random(any_gpu, 0, 3)
    assert trainer.step(empty, empty) == 0
    assert trainer.predict(empty).shape == (0, 3)
    assert torch.equal(trainer.model.params, before)


@pytest.mark.parametrize("half", [False, True])
def test_training_on_the_reference(half):
    model = cpu_field().half() if half else cpu_field()
    trainer = fusefield.Trainer(model, L2, ADAM)
    x = torch.rand(256, 2, generator=torch.Generator().manual_seed(0))
    targets = torch.cat((x, x.prod(1, keepdim=True)), dim=1)
    with torch.no_grad():
        losses = [trainer.step(x, targets) for _ in range(60)]
    assert losses[-1] < 0.05 * losses[0]
    assert model.params.grad is None


def test_small_updates_add_up_in_half_params():
    def train(model):
        trainer = fusefield.Trainer(model, L2, {**ADAM, "learning_rate": 1e-5})
        x = torch.rand(64, 2, generator=torch.Generator().manual_seed(0))
        for _ in range(30):
            trainer.step(x, torch.ones(64, 3))
        return model.params.detach().half()

    start = cpu_field().half().params.detach()
    moved = [
        int((train(model) != start).sum())
        for model in (cpu_field().half(), cpu_field().half().float())
    ]
    assert moved[0] == pytest.approx(moved[1], rel=0.02)


def test_the_compiler_leaves_steps_alone():
    def train(trainer, optimizer, x):
        loss = trainer.step(x[:, :2], x)
        optimizer.step()
        return loss + trainer.predict(x[:, :2]).sum()

    def record(graph, inputs):
        names.update(str(node.target) for node in graph.graph.nodes if node.op != "placeholder")
        return graph

    names, results, x = set(), [], torch.rand(9, 3)
    for function in (train, torch.compile(train, backend=record)):
        model = cpu_field()
        model.params.grad = torch.ones_like(model.params)
        arguments = fusefield.Trainer(model, L2, ADAM), fusefield.Optimizer(model, ADAM), x
        results.append([function(*arguments) for _ in range(2)])
    assert results[0] == results[1]
    assert "sum" in names and len(names) <= 4  # with indexing, adding and the output


def test_learning_rate():
    trainer = fusefield.Trainer(cpu_field(), L2, ADAM)
    assert trainer.learning_rate == 0.01
    trainer.learning_rate = 0
    before = copy.deepcopy(trainer.model)
    trainer.step(torch.rand(8, 2), torch.rand(8, 3))
    assert torch.equal(trainer.model.params, before.params)


@pytest.mark.parametrize(
    ("inputs", "targets", "pdf", "message"),
    [
        ((8, 5), (8, 3), None, "inputs has width 5.*width 2"),
        ((8, 2), (8, 4), None, "targets has width 4.*width 3"),
        ((8, 2), (7, 3), None, r"\(8, 2\).*\(7, 3\)"),
        ((8, 2), (8, 3), (4, 3), r"pdf has shape \(4, 3\)"),
    ],
)
def test_shapes_that_do_not_fit(inputs, targets, pdf, message):
    trainer = fusefield.Trainer(cpu_field(), L2, ADAM)
    with pytest.raises(ValueError, match=message):
        trainer.step(torch.rand(inputs), torch.rand(targets), pdf and torch.rand(pdf))


def test_other_models_are_pointed_to_the_optimizer():
    with pytest.raises(TypeError, match=r"not Linear.*fusefield\.Optimizer"):
        fusefield.Trainer(torch.nn.Linear(2, 3), L2, ADAM)
