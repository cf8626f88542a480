"""A grid and a small network in one kernel give the bits of the separate kernels."""

from dataclasses import replace

import pytest
import torch

from comparing import build, emulate_only_if, grid, mlp, random
from encoding_cases import MIXED, VARIANTS
from fusefield.cuda.architectures import limits_of
from fusefield.cuda.fused import grid_network, passes
from fusefield.cuda.planning import tuning
from fusefield.cuda.planning.workspace import Workspace
from fusefield.specs.model import parse_network_model

SMALL = {**MIXED, "log2_hashmap_size": 14}


@pytest.fixture(autouse=True)
def any_batch_size(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_SAMPLES_FOR_ONE_KERNEL", 0)


def assert_equals_separate_kernels(gpu, monkeypatch, make, x):
    def results(is_joined):
        module = make()
        work = Workspace(module._spec, module.dtype, gpu.runtime.limits, 4096)
        files = [launch.file for launch in passes.infer(work, torch.float32)]
        assert (files == ["grid_network"]) == is_joined
        with torch.no_grad():
            inferred = module(x)
        torch.manual_seed(0)
        outputs = module(x)
        return inferred, outputs, *torch.autograd.grad(outputs.sum(), module.params)

    joined = results(is_joined=True)
    monkeypatch.setattr(grid_network, "pays", lambda _: False)
    assert joined[0].abs().max() > 0
    assert all(map(torch.equal, joined, results(is_joined=False)))


@pytest.mark.parametrize("n_samples", [1, 129, 7001])
def test_batch_sizes(gpu, monkeypatch, n_samples):
    x = random(gpu, n_samples * (1 if gpu.emulated or n_samples < 1000 else 50), 3, low=-1, high=2)
    assert_equals_separate_kernels(gpu, monkeypatch, lambda: build(gpu, 3, SMALL, mlp(16, 1), 1), x)


@pytest.mark.parametrize(
    "name", ["one_feature", "nearest", "bounded", "four_features", "stochastic"]
)
def test_other_grids(any_gpu, monkeypatch, name):
    emulate_only_if(any_gpu, name == "one_feature")
    n_inputs, config = VARIANTS[name]
    config = config | dict(n_levels=4 if name == "four_features" else 5)
    network = mlp(32, 2, "Softplus", "Sigmoid", bias=True)

    def make():
        module = build(any_gpu, n_inputs, config, network, 11)
        module.active_levels = config["n_levels"] - (name == "one_feature")
        return module

    assert_equals_separate_kernels(any_gpu, monkeypatch, make, random(any_gpu, 300, n_inputs))


@pytest.mark.parametrize(("n_layers", "skips"), [(1, [1]), (3, [0, 2, 3])], ids=["last", "all"])
def test_skip_connections(gpu, monkeypatch, n_layers, skips):
    emulate_only_if(gpu, n_layers == 3)
    network, x = mlp(32, n_layers, bias=True, skip_connections=skips), random(gpu, 300, 3)
    assert_equals_separate_kernels(gpu, monkeypatch, lambda: build(gpu, 3, SMALL, network), x)


@pytest.mark.parametrize(("cache_mib", "is_joined"), [(2, False), (50, True)])
def test_the_tables_must_fit_in_the_cache(cache_mib, is_joined):
    config = grid(n_levels=5, log2_hashmap_size=17, base_resolution=16, per_level_scale=1.7)
    limits = replace(limits_of(86, 82), cache_bytes=cache_mib * 2**20)
    work = Workspace(parse_network_model(3, 1, config, mlp(16, 1)), torch.float16, limits, 2**18)
    assert grid_network.pays(work) == is_joined
