"""Cubic, uneven, aligned, wide and fading grids, and their products, on the kernels."""

import copy

import pytest
import torch

import fusefield
from comparing import assert_close, build, by_kernels, check, emulate_only_if, mlp, random
from compiling import ARCHITECTURES, assert_compiles
from encoding_cases import MIXED, SPLINES, inputs
from fusefield.base import capture
from fusefield.cuda.encodings import grid_gradient
from fusefield.cuda.encodings.splines import with_products
from fusefield.cuda.fused import passes
from fusefield.cuda.planning import schedule
from fusefield.cuda.planning.workspace import Workspace
from fusefield.resources import DATA_DIR
from fusefield.specs.model import parse_encoding_model
from training_cases import ADAM, L2, assert_identical


@pytest.mark.parametrize("scans", [True, False], ids=["scanned", "scattered"])
@pytest.mark.parametrize("name", SPLINES)
def test_values_and_gradients(any_gpu, name, scans, monkeypatch):
    emulate_only_if(any_gpu, not scans or name in ("cubic", "stochastic_uneven"))
    monkeypatch.setattr(grid_gradient, "scan_pays", lambda *_: scans)
    n_inputs, config = SPLINES[name]
    module = build(any_gpu, n_inputs, config)
    check(any_gpu, module, inputs(any_gpu, n_inputs))
    check(any_gpu, module, inputs(any_gpu, n_inputs, -0.5, 1.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["planes", "cubic", "wide"])
def test_other_precisions(any_gpu, name, dtype):
    emulate_only_if(any_gpu, (name, dtype) == ("planes", torch.float32))
    check(any_gpu, build(any_gpu, *SPLINES[name], dtype=dtype), inputs(any_gpu, SPLINES[name][0]))


@pytest.mark.parametrize("name", ["planes", "planes_beside_a_grid"])
def test_a_trainers_fused_step_follows_the_reference(gpu, name, monkeypatch):
    emulate_only_if(gpu, (gpu.runtime.limits.arch == 90) == (name == "planes"))
    model, x = build(gpu, *SPLINES[name], mlp(16, 1, "Tanh")), inputs(gpu, SPLINES[name][0])
    check(gpu, model, x)
    start, moves = model.params.detach().clone(), []
    for each in (copy.deepcopy(model), model):
        trainer = fusefield.Trainer(each, L2, ADAM | {"epsilon": 1e-2})
        trainer.step(x, x[:, :3])
        moves.append((each.params.detach() - start).double())
        monkeypatch.setenv("FUSEFIELD_BACKEND", "reference")
    assert_close(*moves, 5e-3, "the step", outliers=0.01)


def test_borders_chunks_counts_and_wild_points(any_gpu, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_GRID_SAMPLES", 64)
    module, x = build(any_gpu, *SPLINES["planes"]), random(any_gpu, 150, 3)
    x[:8] = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3).to(x)
    x[8:11, 0] = torch.tensor([torch.inf, -torch.inf, 3e38]).to(x)
    outputs, dL_dx, _ = check(any_gpu, module, x)
    assert dL_dx[:8].all() and not dL_dx[8:11, 0].any()
    x[100:] = torch.nan
    assert module(x)[100:].isnan().all()
    counted = module(x, torch.tensor(100, device=x.device))
    assert torch.equal(counted[:100], outputs[:100]) and not counted[100:].any()
    assert torch.autograd.grad(counted.sum(), module.params)[0].isfinite().all()


@pytest.mark.parametrize("config", [MIXED, SPLINES["planes"][1]], ids=["hashed", "planes"])
def test_a_fading_level_in_eager_calls_and_in_the_plans_of_a_capture(any_gpu, config, monkeypatch):
    model, x = build(any_gpu, 3, config), inputs(any_gpu, 3)
    upstream = random(any_gpu, len(x), model.n_output_dims).half()
    live = copy.deepcopy(model)
    live._live_levels.place(any_gpu.device)
    for count in (1.25, 0.5, 1.0, 0.0):
        model.active_levels = live.active_levels = count
        want = check(any_gpu, model, x, upstream)
        with monkeypatch.context() as patch:
            patch.setattr(capture, "is_capturing", lambda _: True)
            assert_identical(by_kernels(live, x, upstream), want)


def test_a_graph_that_cannot_fade_refuses_a_fraction(any_gpu, monkeypatch):
    model = build(any_gpu, 3, MIXED)
    model._live_levels.place(any_gpu.device)
    with monkeypatch.context() as patch:
        patch.setattr(capture, "is_capturing", lambda _: True)
        model(inputs(any_gpu, 3))
    model.active_levels = 2.0
    with pytest.raises(RuntimeError, match="assign a float, such as 1.0, before the module"):
        model.active_levels = 2.5
    assert model.active_levels == 2


def k_planes(limits, capacity=2**18):
    config = fusefield.load_config(DATA_DIR / "config_kplanes.json")["encoding"]
    spec = with_products(parse_encoding_model(4, config))
    return Workspace(spec, torch.float16, limits, capacity)


def test_a_product_takes_one_gather_and_one_gradient_pass(any_gpu):
    work = k_planes(any_gpu.runtime.limits)
    launches = passes.forward(work, torch.float32) + passes.backward(work, torch.float32, (1, 1))
    reading = [launch.file for launch in launches if "product" in launch.file]
    assert reading == ["product_gather", "product_gradient"]
    assert work.memory.kept == 2 * 128 * work.capacity  # the product's features, in float16


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_compiles(arch):
    def launches(limits):
        work, cubic = k_planes(limits), parse_encoding_model(*SPLINES["cubic"])
        first = passes.forward(work, torch.float32, for_inputs=True)
        second = passes.second_order(work, torch.float32, (True, True, False))
        small = Workspace(cubic, torch.float16, limits, 64)
        found = first + second + passes.backward(small, torch.float32, (False, True))
        by_file = {each.file: each for each in found if each.file.startswith(("product", "grid"))}
        return list(by_file.values())[:: 1 if arch == 90 else 3]

    assert_compiles(launches, arch)
