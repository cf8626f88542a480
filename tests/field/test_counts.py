"""Calls on the first rows of a batch, whose count is a tensor."""

import pytest
import torch
from torch.testing import assert_close

import fusefield
from comparing import build, emulate_only_if, grid, mlp, random
from compiling import assert_compiles
from fusefield.cuda.fused import passes
from fusefield.cuda.fused.counted import counting
from fusefield.cuda.layered import kernels as layered_kernels
from fusefield.cuda.planning import schedule
from fusefield.cuda.planning.workspace import Workspace
from releases import needs_pytorch
from training_cases import ADAM, capture

MODELS = {
    "grid and network": (grid(), mlp(32, 1, "Softplus")),
    "large grid": (grid(log2_hashmap_size=17, base_resolution=32), mlp(16, 1)),
    "grid alone": (grid(), None),
    "network alone": ({"otype": "Identity"}, mlp(32, 2)),
    "spilled": ({"otype": "Frequency"}, mlp(128, 5)),
}

LAYERED = grid(), mlp(24, 2, "Softplus", "Sigmoid", bias=True, skip_connections=[0, 1])


def results(module, x, upstream, count=None):
    x = x.clone().requires_grad_()
    inputs = [x, module.params]
    y = module(x, count)
    first = torch.autograd.grad(y, inputs, upstream.to(y.dtype), create_graph=True)
    second = torch.autograd.grad(first[0], inputs, upstream[:, :3])
    with torch.no_grad():
        return [
            module(x, count),
            y,
            *module.value_and_gradient(x, 1, count),
            first[0],
            second[0],
        ], [first[1], second[1]]


def check_count(module, x, upstream, n):
    expected_rows, expected = results(module, x[: max(n, 0)], upstream[: max(n, 0)])
    x, upstream, n_rows = x.clone(), upstream.clone(), len(expected_rows[0])
    x[n_rows:], upstream[n_rows:] = torch.nan, torch.nan
    rows, found = results(module, x, upstream, torch.tensor(n, device=x.device))
    assert all(len(each) == len(x) and not each[n_rows:].any() for each in rows)
    for got, want in zip(
        [*(each[:n_rows] for each in rows), *found], expected_rows + expected, strict=True
    ):
        assert (got - want).double().norm() <= 2e-3 * want.double().norm()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("share", [-1, 0, 0.37, 2])
def test_kernels_read_only_the_counted_rows(gpu, name, share):
    emulate_only_if(gpu, gpu.runtime.limits.arch == 90 and (name != "spilled" or share == 0.37))
    module, n = build(gpu, 3, *MODELS[name]), 300 if gpu.emulated else 70_001
    check_count(module, random(gpu, n, 3), random(gpu, n, module.n_output_dims), int(share * n))


@pytest.mark.parametrize("n", [0, 100, 128, 200])
def test_kernels_count_across_chunks(any_gpu, monkeypatch, n):
    monkeypatch.setattr(schedule, "MAX_GRID_SAMPLES", 128)
    module = build(any_gpu, 3, *MODELS["grid and network"])
    check_count(module, random(any_gpu, 300, 3), random(any_gpu, 300, 3), n)


@pytest.mark.parametrize("share", [-1, 0.37, 2])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["float16", "float32"])
def test_layered_networks_read_only_the_counted_rows(gpu, dtype, share):
    emulate_only_if(gpu, share == 0.37 or (gpu.runtime.limits.arch, dtype) == (90, torch.float16))
    module, n = build(gpu, 3, *LAYERED, dtype=dtype), 300 if gpu.emulated else 70_001
    check_count(module, random(gpu, n, 3), random(gpu, n, 3), int(share * n))


@pytest.mark.parametrize("activation", ["Softplus", "ReLU"])
@pytest.mark.parametrize("n", [100, 128, 200])
def test_layered_networks_count_across_chunks(any_gpu, monkeypatch, activation, n):
    emulate_only_if(any_gpu, n == 200 or activation == "Softplus")
    monkeypatch.setattr(layered_kernels, "_MAX_CHUNK", 64)
    monkeypatch.setattr(layered_kernels, "MAX_TANGENT_BYTES", 128 * 16 * 12)
    module = build(any_gpu, 3, LAYERED[0], {**LAYERED[1], "activation": activation})
    check_count(module, random(any_gpu, 300, 3), random(any_gpu, 300, 3), n)


def test_products_leave_the_tiles_beyond_the_count_alone(any_gpu):
    module = build(any_gpu, 3, {"otype": "Identity"}, mlp(48, 1), dtype=torch.float32)
    kernels = module._evaluator_for(module.params).kernels
    counted = kernels.within(torch.tensor(130, device=any_gpu.device))
    _, (_, record) = counted.forward(random(any_gpu, 640, 3), module.params, torch.float32, False)
    hidden = record[: 640 * 48 * 4].view(torch.float32).view(640, 48)
    assert hidden[:256].isfinite().all() and hidden[256:].isnan().all()  # as it was allocated


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("n", [-1, 0, 7, 99])
def test_without_a_gpu(monkeypatch, backend, n):
    monkeypatch.setenv("FUSEFIELD_BACKEND", backend)
    module = fusefield.NetworkWithInputEncoding(3, 3, *MODELS["grid and network"]).cpu()
    check_count(module, torch.rand(20, 3), torch.rand(20, 3), n)


def test_the_backward_pass_and_third_derivatives_keep_the_count(any_gpu):
    module = build(any_gpu, 3, *MODELS["grid and network"])
    x, count = random(any_gpu, 9, 3).requires_grad_(), torch.tensor([4], device=any_gpu.device)
    y = module(x, count)
    count.fill_(9)
    for _ in range(3):
        (y,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert y.any(1).tolist() == [True] * 4 + [False] * 5


@needs_pytorch("2.11", "a module inside a graph")
@pytest.mark.parametrize("on_kernels", [False, True])
def test_a_compiled_graph_takes_the_count_as_an_input(any_gpu, monkeypatch, on_kernels):
    module = build(any_gpu, 3, *MODELS["grid and network"])
    if not on_kernels:
        monkeypatch.setenv("FUSEFIELD_BACKEND", "reference")

    def loss(x, count):
        return module(x, count).sum() + module.value_and_gradient(x, 0, count)[1].square().sum()

    compiled, x = torch.compile(loss, backend="aot_eager", fullgraph=True), random(any_gpu, 70, 3)
    for n in (50, 0, 3):
        values = [f(x, torch.tensor(n, device=x.device)) for f in (compiled, loss)]
        assert_close(
            *[(value, *torch.autograd.grad(value, module.params)) for value in values],
            rtol=1e-3,
            atol=1e-3,
        )


def test_a_trainer_applies_adam_to_the_counted_rows(any_gpu):
    x, trained = random(any_gpu, 200, 3), []
    for batch in ((x[:70],), (x, torch.tensor(70, device=x.device))):
        module = build(any_gpu, 3, *MODELS["grid and network"])
        trainer = fusefield.Trainer(
            module, lambda m, *given: m(*given).float().square().sum(), ADAM
        )
        for _ in range(4):
            trainer.step(*batch)
        trained.append(module.params)
    assert_close(*trained, rtol=0, atol=1e-4)


def test_each_replay_reads_the_count(own_gpu):
    module, x = build(own_gpu, 3, *MODELS["grid and network"]), random(own_gpu, 5000, 3)
    count = torch.tensor(1, device=x.device)
    with torch.no_grad():
        whole, _ = module(x), module(x, count)
        replay = capture(module, x, count)
    for n in (4000, 17):
        found = replay(x, count.new_tensor(n))
        assert torch.equal(found[:n], whole[:n]) and not found[n:].any()


@pytest.mark.parametrize("arch", [75, 90])
def test_counting_kernels_compile(arch):
    spec = fusefield.NetworkWithInputEncoding(3, 3, *MODELS["large grid"])._spec
    planner = counting(
        lambda work: (
            passes.infer(work, torch.float32) + passes.backward(work, torch.float32, (True, True))
        )
    )
    assert_compiles(lambda limits: planner(Workspace(spec, torch.float16, limits, 2**18)), arch)


@pytest.mark.parametrize(
    ("count", "shape", "error", "cause"),
    [
        (3, (5, 3), TypeError, "count is int"),
        (torch.tensor(3.0), (5, 3), TypeError, "count is torch.float32"),
        (torch.tensor([3, 4]), (5, 3), ValueError, "must be one number"),
        (torch.tensor(3), (2, 5, 3), ValueError, "two dimensions, not 3"),
    ],
)
def test_wrong_counts_are_named(count, shape, error, cause):
    with pytest.raises(error, match=cause):
        fusefield.Network(3, 1, mlp()).cpu()(torch.rand(shape), count)
