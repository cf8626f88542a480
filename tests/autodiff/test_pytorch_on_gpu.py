"""CUDA graphs, streams, processes and memory, none of which the emulator has."""

import copy
import gc

import pytest
import torch

import fusefield
from comparing import build, grid, mlp, random

ENCODING = grid(log2_hashmap_size=16)
NETWORKS = {"encoding": None, "fused": mlp(), "layered": mlp(512)}


@pytest.fixture(params=NETWORKS)
def model(request, own_gpu):
    return build(own_gpu, 3, ENCODING, NETWORKS[request.param])


def results(module, x):
    outputs = module(x)
    values, normals = module.value_and_gradient(x)
    loss = outputs.float().square().sum() + values.float().sum()
    return outputs.detach(), normals.detach(), *torch.autograd.grad(loss, (x, module.params))


def assert_equal(got, want):
    for mine, other in zip(got, want, strict=True):
        assert other.any()
        assert torch.equal(mine, other)


def points(gpu, n, seed=0):
    return random(gpu, n, 3, seed=seed).requires_grad_()


def test_a_graph_replays_on_new_inputs_and_params(own_gpu, model, monkeypatch):
    """The module is not warmed up, so it plans and loads its kernels during the capture."""
    x, graph = points(own_gpu, 5000), torch.cuda.CUDAGraph()
    results(copy.deepcopy(model), x.detach().requires_grad_())  # for PyTorch's own lazy state
    monkeypatch.setattr(own_gpu.runtime, "_kernels", {})
    with torch.cuda.graph(graph):
        captured = results(model, x)
    for seed in (1, 2):
        x.data.copy_(points(own_gpu, 5000, seed))
        model.params.data *= 0.9
        torch.cuda.empty_cache()
        bystanders = [torch.ones(2**size, device=x.device) for size in range(8, 24)]
        graph.replay()
        assert all(each.eq(1).all() for each in bystanders)  # the scratch memory is the graph's
        assert_equal(captured, results(model, x))


def test_make_graphed_callables(own_gpu, model):
    eager = copy.deepcopy(model)
    graphed = torch.cuda.make_graphed_callables(model, (points(own_gpu, 5000),))
    for seed in (1, 2):
        x, found = points(own_gpu, 5000, seed), []
        for module in (graphed, eager):
            outputs = module(x)
            gradients = torch.autograd.grad(outputs.float().square().sum(), (x, module.params))
            found.append((outputs, *gradients))
        assert_equal(*found)


def test_side_streams(own_gpu, model):
    inputs = [points(own_gpu, 20_000, seed) for seed in range(3)]
    want, got = [results(model, x) for x in inputs], []
    torch.cuda.synchronize()
    for x in inputs:
        with torch.cuda.stream(torch.cuda.Stream()):
            late = torch.zeros_like(x)
            torch.cuda._sleep(20_000_000)  # a launch on any other stream would read the zeros
            got.append(results(model, late.copy_(x.detach()).requires_grad_()))
    torch.cuda.synchronize()
    for pair in zip(got, want, strict=True):
        assert_equal(*pair)


def test_construction_follows_a_device_context(own_gpu):
    with torch.device("cpu"):
        on_cpu = fusefield.Network(3, 3, mlp())
    with torch.device("cuda"):
        on_gpu = fusefield.Network(3, 3, mlp())
        assert on_gpu(torch.rand(5, 3)).is_cuda
    assert torch.equal(on_cpu.params, on_gpu.params.cpu())
    assert fusefield.Network(3, 3, mlp()).params.is_cuda


def halve_params(rank, module, x, want):
    with torch.no_grad():
        assert torch.equal(module(x), want)
        module.params /= 2
    torch.cuda.synchronize()


def test_a_spawned_process_runs_a_module_that_has_run_here(own_gpu):
    model, x = build(own_gpu, 3, ENCODING, mlp()), random(own_gpu, 100, 3)
    want, before = model(x).detach(), model.params.detach().clone()
    torch.multiprocessing.spawn(halve_params, (model, x, want))
    assert torch.equal(model.params, before / 2)  # PyTorch shares the memory


@pytest.mark.parametrize("spare_mib", [0, 32, 128])
def test_a_smaller_batch_works_after_memory_ran_out(own_gpu, model, spare_mib):
    small, large = points(own_gpu, 1000), points(own_gpu, 2**22)
    want = results(model, small)
    gc.collect()
    torch.cuda.empty_cache()
    baseline, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    allowed = torch.cuda.memory_reserved() + (64 + spare_mib) * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / total)
    try:
        with pytest.raises(torch.cuda.OutOfMemoryError):
            results(model, large)
        gc.collect()
        assert torch.cuda.memory_allocated() == baseline
        assert_equal(results(model, small), want)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_scratch_memory_that_is_not_there_is_pytorchs_own_error(own_gpu):
    with pytest.raises(torch.cuda.OutOfMemoryError):
        own_gpu.runtime.run_with_scratch(own_gpu.runtime.plan([]), 2**42)


@pytest.mark.parametrize("network", NETWORKS)
def test_memory_stays_flat_and_returns(own_gpu, network):
    sizes = torch.randint(1, 20_000, (10_000,), generator=torch.Generator().manual_seed(0)).tolist()
    x = random(own_gpu, 20_000, 3)
    gc.collect()
    baseline = torch.cuda.memory_allocated()
    model, seen = build(own_gpu, 3, ENCODING, NETWORKS[network]), []
    for step, n in enumerate(sizes, 1):
        model.params.grad = None
        model(x[:n]).sum().backward()
        if step % 1000 == 0:
            seen.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    allocated, reserved = zip(*seen, strict=True)
    assert max(allocated) - min(allocated) <= 2**20  # the gradient may get a larger block
    assert reserved[-1] <= 1.25 * reserved[0]
    del model
    assert torch.cuda.memory_allocated() == baseline
