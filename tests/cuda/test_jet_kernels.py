"""Jacobians and Laplacians on the kernels, and the gradients of losses on them."""

import pytest
import torch

from comparing import (
    assert_close,
    assert_params_close,
    build,
    emulate_only_if,
    mlp,
    random,
    tolerances,
)
from compiling import ARCHITECTURES, assert_compiles, launches_of
from encoding_cases import ENCODINGS, SPLINES, VARIANTS, inputs
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.cuda import jets
from fusefield.cuda.encodings import grid_gradient
from fusefield.reference import derivatives
from fusefield.reference.forward_mode import evaluate_with_derivatives
from fusefield.specs.activations import ACTIVATIONS

pytestmark = pytest.mark.filterwarnings("ignore:.*Laplacian is zero")
ALL = ENCODINGS | VARIANTS | SPLINES
SMOOTH = mlp(24, 2, "Tanh", bias=True)


@pytest.fixture(autouse=True)
def without_reference(monkeypatch):
    monkeypatch.setattr(derivatives, "evaluate_with_derivatives", None)


def check(gpu, model, x, dims=None, method=None):
    """Each of the results, and the gradient of a loss on each. Empty `dims` mean no Laplacian."""
    summed = tuple(range(x.shape[1])) if dims is None else dims
    params = model.params.detach().double().requires_grad_()
    exact = evaluate_with_derivatives(model._spec, x, params, model.dtype, summed)
    want = exact[0], exact[1 : 1 + x.shape[1]].movedim(0, -1), exact[-1]
    method = method or model.value_and_laplacian
    got = method(x, summed) if summed else model.value_and_jacobian(x)
    of_values, of_slopes, of_params = tolerances(model)
    for i, (ours, theirs) in enumerate(zip(got, want, strict=False)):
        assert_close(ours.detach(), theirs.detach(), of_slopes if i else of_values, f"result {i}")
        weights = random(gpu, *ours.shape, seed=i, low=-0.8).to(ours.dtype)
        gradients = [
            torch.autograd.grad(result, leaf, weights.to(result.dtype), retain_graph=True)[0]
            for result, leaf in ((ours, model.params), (theirs, params))
        ]
        assert_params_close(model._spec, *gradients, of_params)


@pytest.mark.parametrize("name", ALL)
def test_encodings(any_gpu, name):
    emulated = "nrc", "harmonics_8", "nested_product", "chosen_dims", "cubic", "planes", "bounded"
    emulate_only_if(any_gpu, name in emulated)
    n_inputs, config = ALL[name]
    x = inputs(any_gpu, n_inputs, -0.1, 1.1)[:3001]
    check(any_gpu, build(any_gpu, n_inputs, config, dtype=torch.float32), x)
    if not any_gpu.emulated:
        check(any_gpu, build(any_gpu, n_inputs, config, SMOOTH), x)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(any_gpu, activation):
    network = mlp(16, 1, activation, activation, bias=True)
    model = build(any_gpu, 3, {"otype": "Identity"}, network, dtype=torch.float32)
    check(any_gpu, model, inputs(any_gpu, 3, low=-2, high=2))


@pytest.mark.parametrize("scans", [True, False], ids=["scanned", "scattered"])
@pytest.mark.parametrize("dims", [(), (0, 2)], ids=str)
def test_some_axes_or_none_in_float16(any_gpu, dims, scans, monkeypatch):
    emulate_only_if(any_gpu, scans != bool(dims))
    monkeypatch.setattr(grid_gradient, "scan_pays", lambda *_: scans)
    model = build(any_gpu, *SPLINES["smooth_bounded"], SMOOTH | {"skip_connections": [0, 2]})
    model.active_levels = 3.5
    check(any_gpu, model, inputs(any_gpu, 3), dims)


@pytest.mark.parametrize("n_samples", [0, 1, 150])
def test_chunks_add_up(any_gpu, n_samples, monkeypatch):
    monkeypatch.setattr(jets, "MAX_RECORD_BYTES", 1)
    model = build(any_gpu, *SPLINES["cubic_aligned"], mlp(8, 1, "Sine", sine_frequency=9))
    check(any_gpu, model, random(any_gpu, n_samples, 2))


@pytest.mark.parametrize("scale", [1e-12, 1e6])
def test_any_scale_of_the_loss_and_autocast(any_gpu, scale):
    model = build(any_gpu, *SPLINES["cubic_aligned"], mlp(8, 1, "Sine", sine_frequency=9))

    def gradient(scale):
        laplacian = model.value_and_laplacian(inputs(any_gpu, 2))[2]
        return torch.autograd.grad(scale * laplacian.sum(), model.params)[0].double() / scale

    with torch.autocast(any_gpu.device.type):
        scaled = gradient(scale)
    assert_params_close(model._spec, scaled, gradient(1), 1e-3)


def test_the_reference_serves_inputs_and_higher_derivatives(any_gpu, monkeypatch):
    model = build(any_gpu, *SPLINES["cubic_aligned"], mlp(8, 1, "Sine", sine_frequency=9))
    x = inputs(any_gpu, 2).requires_grad_()
    model.value_and_laplacian(x)[2].sum().backward(inputs=[model.params])
    monkeypatch.setattr(derivatives, "evaluate_with_derivatives", evaluate_with_derivatives)

    def gradients():
        loss = model.value_and_laplacian(x)[2].square().mean()
        (by_x,) = torch.autograd.grad(loss, x, create_graph=True)
        return by_x.detach().double(), torch.autograd.grad(by_x.sum(), model.params)[0].double()

    found = gradients()
    monkeypatch.setenv("FUSEFIELD_BACKEND", "reference")
    for ours, theirs in zip(found, gradients(), strict=True):
        assert_close(ours, theirs, 5e-3, "gradient")


@pytest.mark.skipif(not HAS_OPERATORS, reason="torch.compile needs PyTorch 2.11")
def test_one_compiled_graph_serves_every_fade(any_gpu):
    model = build(any_gpu, *SPLINES["cubic_aligned"], mlp(8, 1, "Sine", sine_frequency=9))
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        model.value_and_laplacian,
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for model.active_levels in (4.0, 2.75, 0.125):
        check(any_gpu, model, inputs(any_gpu, 2), method=compiled)
    assert len(graphs) == 1


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_compiles(arch, monkeypatch):
    def launches(limits):
        def work(gpu):
            model = build(gpu, *ENCODINGS["chosen_dims"], mlp(16, 1, "GELU", "Softplus"))
            loss = model.value_and_laplacian(torch.rand(4096, 4))[2].sum()
            (loss + model.total_variation()).backward()

        found = launches_of(work, limits, monkeypatch)
        return found if arch == 90 else found[ARCHITECTURES.index(arch) :: 6]

    assert_compiles(launches, arch)
