"""The modules under torch.compile and torch.export, and the operators behind that."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusefield
import tinycudann as tcnn
from comparing import assert_close, build, grid, mlp, random
from fusefield.autodiff.operators import passes
from fusefield.autodiff.operators.tickets import Tickets
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.specs.text import spec_from_text, spec_to_text

pytestmark = pytest.mark.skipif(not HAS_OPERATORS, reason="needs PyTorch 2.11")

ENCODING = grid(log2_hashmap_size=16)
LOSS = {"otype": "RelativeL2"}
ALLOCATORS = [
    (owner, name, getattr(owner, name))
    for owner, name in ((torch, "empty"), (torch, "empty_like"), (torch.Tensor, "new_empty"))
]


def stop_poisoning(monkeypatch):
    """The compiler must find PyTorch's own allocators, and its fake tensors cannot be filled."""
    for allocator in ALLOCATORS:
        monkeypatch.setattr(*allocator)


@pytest.fixture(autouse=True)
def _start_afresh():
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    passes._evaluator_for.cache_clear()


@pytest.fixture
def model(any_gpu, monkeypatch):
    stop_poisoning(monkeypatch)
    return build(any_gpu, 3, ENCODING, mlp())


@pytest.fixture
def no_second_forward(monkeypatch):
    monkeypatch.setattr(passes, "_by_autograd", lambda *_: pytest.fail("the ticket was lost"))


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def small():
    encoding = grid(n_levels=2, log2_hashmap_size=4, interpolation="Smoothstep")
    module = fusefield.NetworkWithInputEncoding(2, 2, encoding, mlp(16, 1, "Tanh"))
    module.params.data.normal_(0, 0.5, generator=torch.Generator(module.params.device))
    return module.cpu().double()


def results(function, module, x):
    outputs = function(x)
    leaves = [module.params, x] if x.requires_grad else [module.params]
    return outputs.detach().clone(), *torch.autograd.grad(outputs.float().square().sum(), leaves)


def assert_same(function, other, module, x):
    for got, want in zip(results(other, module, x), results(function, module, x), strict=True):
        assert want.any()
        assert torch.equal(got, want)


def eikonal(module):
    def terms(x):
        values, normals = module.value_and_gradient(x, -1)
        return torch.cat((values, normals), dim=-1)

    return terms


@pytest.mark.usefixtures("no_second_forward")
def test_one_graph_serves_every_batch_size(any_gpu, model):
    fast = compiled(model, dynamic=True)
    for i, n in enumerate((65, 7, 130)):
        with torch._dynamo.config.patch(error_on_recompile=i > 0):
            assert_same(model, fast, model, random(any_gpu, n, 3).requires_grad_())


@pytest.mark.usefixtures("no_second_forward")
def test_leading_dimensions_empty_batches_and_inference(any_gpu, model):
    fast = compiled(model, dynamic=False)
    assert_same(model, fast, model.half(), random(any_gpu, 2, 5, 3).half())
    assert not results(fast, model, random(any_gpu, 0, 3))[1].any()
    with torch.inference_mode():
        x = random(any_gpu, 3)
        assert torch.equal(fast(x), model(x))


@pytest.mark.usefixtures("no_second_forward")
def test_value_and_gradient(any_gpu, model):
    assert_same(eikonal(model), compiled(eikonal(model)), model, random(any_gpu, 65, 3))


def test_active_levels_are_an_input_of_the_graph():
    module = tcnn.Encoding(2, grid(n_levels=12, per_level_scale=1.2)).cpu().double()
    fast, x = compiled(module), torch.rand(9, 2, dtype=torch.float64)
    for count in range(12, 1, -1):
        module.active_levels = count
        with torch._dynamo.config.patch(error_on_recompile=count < 12):
            assert fast(x).any(0).sum() == 2 * count
    module.active_levels = 1
    assert_same(module, fast, module, x)
    module.active_levels = 0
    assert not fast(x).any()


def test_a_copied_ticket_means_a_second_forward_pass(any_gpu, model):
    x = random(any_gpu, 65, 3)
    want = results(model, model, x)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
        got = results(compiled(model), model, x)
    assert all(map(torch.equal, got, want))


def test_a_ticket_holds_any_tensors_and_shares_no_memory_with_inputs():
    x, block, tickets = torch.rand(5, 3), torch.rand(40), Tickets()
    views = [block[:6].view(2, 3).t(), block[8:].view(torch.float16)]
    for key, kept in enumerate(([], [x], [x[:0]], views, [torch.arange(3), block[:0], *views])):
        ticket = tickets.issue(key, kept, [x])
        assert ticket.shape == (1,)
        assert ticket.data_ptr() != x.data_ptr()
        assert (ticket.data_ptr() == block.data_ptr()) == (kept is views)
        for got, want in zip(tickets.redeem(key, ticket), kept, strict=True):
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert tickets.redeem(key, ticket.clone()) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_cpu_and_the_reference_serve_the_operators_too(dtype):
    module, x = small().to(dtype), torch.rand(6, 2, dtype=dtype).requires_grad_()
    loss_fn = fusefield.Loss(LOSS)

    def loss_of(x):
        return loss_fn(module(x), x.detach().sin()) + eikonal(module)(x).square().mean()

    torch.testing.assert_close(results(compiled(loss_of), module, x), results(loss_of, module, x))


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_wrong_input_is_named_and_spoils_no_later_call():
    module, x = small().float(), torch.rand(4, 3)
    fast = torch.compile(module, backend="eager")
    with pytest.raises(ValueError, match=r"\(4, 3\).*\(4, 2\)"):
        fast(x)
    assert torch.equal(fast(x[:, :2]), module(x[:, :2]))


def test_transforms_inside_a_graph():
    network = fusefield.Network(2, 1, mlp(16, 1, "Tanh")).cpu()
    slopes = torch.func.vmap(torch.func.grad(lambda point: network(point)[0]))
    x = torch.rand(4, 2)
    torch.testing.assert_close(compiled(slopes)(x), slopes(x))


def test_opcheck(any_gpu, model):
    ops, text = torch.ops.fusefield, spec_to_text(model._spec)
    x, params = random(any_gpu, 9, 3).requires_grad_(), model.params
    upstream = random(any_gpu, 9, 3, seed=1).half()
    torch.library.opcheck(ops.evaluate, (x, params, text, 4, torch.float16, "inputs"))
    torch.library.opcheck(ops.value_and_gradient, (x, params, upstream, text, 4, "second_order"))
    torch.library.opcheck(ops.jets, (x.detach(), params, text, 4, "params", torch.float16, [0, 2]))
    q, k, v = (random(any_gpu, 2, n, 16, seed=n).half().requires_grad_() for n in (9, 5, 5))
    torch.library.opcheck(ops.attention, (q, k, v, 0.25, 3, torch.float16))
    x, params = x.detach(), params.detach()
    ticket = ops.evaluate(x, params, text, 4, torch.float16, "inputs")[1]
    call = ticket, text, 4, "inputs"
    torch.library.opcheck(ops.backward, (x, params, upstream, *call, [True, True]))
    arguments = x, params, upstream, x.flip(0), None, *call, [False, True, False]
    torch.library.opcheck(ops.second_order, arguments)


def exported(module, x, **options):
    return torch.export.export(
        module, (x,), dynamic_shapes=({0: torch.export.Dim("n")},), **options
    )


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_runs_and_trains(any_gpu, model, strict):
    model.active_levels = 3
    program = exported(model, random(any_gpu, 5, 3), strict=strict).module()
    x = random(any_gpu, 65, 3).requires_grad_()
    assert all(map(torch.equal, results(program, program, x), results(model, model, x)))
    with pytest.raises((ValueError, RuntimeError, AssertionError), match="3"):
        program(x[:, :2])


def test_an_exported_program_has_second_derivatives():
    module, x = small(), torch.rand(3, 2, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(exported(module, x.detach()).module(), x)


def test_a_saved_program_needs_only_the_import(tmp_path):
    module, x = small(), torch.rand(7, 2, dtype=torch.float64)
    torch.export.save(exported(module, x[:3].clone()), tmp_path / "field.pt2")
    torch.save((x, module(x).detach()), tmp_path / "case.pt")
    installed = tmp_path / os.fsdecode(b"chez Zo\xe9")  # with a space, and not even in UTF-8
    installed.symlink_to(Path(fusefield.__file__).parents[1])
    script = """
import torch, fusefield
assert "chez" in fusefield.__file__
x, want = torch.load("case.pt")
assert torch.equal(torch.export.load("field.pt2").module()(x), want)
"""
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)


def test_operators_check_their_tensors():
    module = small()
    text, x = spec_to_text(module._spec), torch.rand(4, 2)
    with pytest.raises(ValueError, match=r"\(4, 1\).*\(4, 2\)"):
        torch.ops.fusefield.evaluate(x[:, :1], module.params, text, 2, torch.float32, "nothing")
    with pytest.raises(ValueError, match=r"params has shape \(5,\)"):
        torch.ops.fusefield.evaluate(x, module.params[:5], text, 2, torch.float32, "nothing")


STORED_TEXT = """
{"ModelSpec":{"n_inputs":9, "encoding":{"Composite":{"reduction":"Concatenation",
"children":[{"Grid":{"inputs":[0, 1], "pad_value":0, "type":"Hash", "n_features_per_level":2,
"base_resolution":4, "per_level_scale":2.299999952316284, "log2_hashmap_size":10,
"interpolation":"Linear", "hash":"CoherentPrime", "stochastic_interpolation":false,
"fixed_point_pos":false, "levels":[{"Level":{"scale":3.0, "resolution":4, "n_entries":16,
"hashed":false, "n_indexed_axes":2, "first_param":0, "first_feature":0}}]}},
{"Frequency":{"inputs":[2], "n_frequencies":12}}, {"TriangleWave":{"inputs":[3],
"n_frequencies":12}}, {"OneBlob":{"inputs":[4], "n_bins":16, "edge_period":0}},
{"Identity":{"inputs":[5], "scale":1.0, "offset":0.0}},
{"Padded":{"leaf":{"SphericalHarmonics":{"inputs":[6, 7, 8], "pad_in_front":true, "degree":4}},
"n_columns":9}}]}}, "network":{"NetworkSpec":{"otype":"FullyFusedMLP", "n_inputs":80,
"n_outputs":1, "n_neurons":16, "n_hidden_layers":1, "activation":"ReLU",
"output_activation":"None"}}}}
"""


def test_the_text_in_stored_programs_keeps_its_meaning():
    nested = [
        {**grid(n_levels=1), "n_dims_to_encode": 2},
        *({"otype": name, "n_dims_to_encode": 1} for name in ("Frequency", "TriangleWave")),
        *({"otype": name, "n_dims_to_encode": 1} for name in ("OneBlob", "Identity")),
        {"otype": "SphericalHarmonics", "n_dims_to_encode": 3},
    ]
    encoding = {"otype": "Composite", "nested": nested}
    spec = fusefield.NetworkWithInputEncoding(9, 1, encoding, mlp(16, 1))._spec
    assert spec_from_text(spec_to_text(spec)) == spec
    assert spec_from_text(STORED_TEXT) == spec


@pytest.mark.parametrize(
    "damage", [("ModelSpec", "Path"), ("ReLU", "ReLU>;"), ("n_bins", "novelty"), ("}", "")]
)
def test_damaged_text_is_refused(damage):
    with pytest.raises(fusefield.ConfigError, match="damaged, or needs a newer"):
        spec_from_text(STORED_TEXT.replace(*damage))


@pytest.mark.usefixtures("no_second_forward")
@pytest.mark.parametrize(
    ("mode", "width"), [("default", 64), ("reduce-overhead", 64), ("reduce-overhead", 512)]
)
def test_training_under_inductor(own_gpu, monkeypatch, mode, width):
    from torch._inductor import config

    # Starting its workers and probing the CPU would take a minute.
    monkeypatch.setattr(config, "compile_threads", 1)
    monkeypatch.setattr(config.cpp, "vec_isa_ok", False)
    stop_poisoning(monkeypatch)
    model, loss_fn = build(own_gpu, 3, ENCODING, mlp(width)), fusefield.Loss(LOSS)

    def loss_of(x):
        values, normals = model.value_and_gradient(x / 2)
        return loss_fn(model(x), x.sin()) + (normals.square() * values.float()).mean()

    fast = torch.compile(loss_of, mode=mode, fullgraph=True)
    torch._dynamo.utils.counters.clear()
    for step, n in enumerate([1000] * 4 + [300] * 3 + [1000] * 3):
        model.active_levels = 4 if step < 8 else 3
        x = random(own_gpu, n, 3, seed=step)
        torch._dynamo.mark_dynamic(x, 0)
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            got = [each.clone() for each in results(fast, model, x)]
        for mine, want in zip(got, results(loss_of, model, x), strict=True):
            assert_close(mine, want.double(), 2e-3, f"step {step}", outliers=0.001)
        model.params.data *= 1.01
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_compiled_function_may_step_an_optimizer():
    model = fusefield.Network(2, 1, mlp(16, 1))
    optimizer, before = fusefield.Optimizer(model, {}), model.params.detach().clone()
    model.params.grad = torch.ones_like(before)
    torch.compile(optimizer.step, backend="aot_eager")()
    torch.testing.assert_close(model.params.detach(), before - 1e-3)
