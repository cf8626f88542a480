"""Losses on input gradients, on the kernels."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusefield
from comparing import (
    assert_close,
    assert_params_close,
    build,
    emulate_only_if,
    grid,
    is_far_from_kinks,
    mlp,
    random,
    tolerances,
)
from encoding_cases import ENCODINGS, MIXED, SPLINES, VARIANTS, inputs
from fusefield.cuda.encodings import grid_gradient
from fusefield.cuda.planning import schedule
from fusefield.reference import derivatives
from fusefield.reference.model import draw_seed, evaluate
from fusefield.specs.activations import ACTIVATIONS

IDENTITY = {"otype": "Identity"}
SMOOTH = grid(interpolation="Smoothstep")
SOFTPLUS = mlp(32, 2, "Softplus", bias=True)


@pytest.fixture
def without_reference(monkeypatch):
    monkeypatch.setattr(derivatives, "evaluate", lambda *_: pytest.fail("the reference ran"))


def on_kernels(test):
    return pytest.mark.usefixtures("without_reference")(test)


def reference_of(module):
    """The field in float64, and its parameters."""
    spec, params = module._spec, module.params.detach().double().requires_grad_()
    return lambda x: evaluate(spec, x, params, module.dtype, draw_seed(spec)), params


def weights_for(gpu, module, x, scale=1.0):
    """An upstream gradient, and directions."""
    upstream = random(gpu, len(x), module.n_output_dims, seed=1, low=-0.8).to(module.dtype)
    network = module._spec.network
    if network and network.activation == "ReLU" and network.n_hidden_layers > 3:
        upstream = upstream * is_far_from_kinks(module, x)
    return upstream, scale * random(gpu, *x.shape, seed=2, low=-0.8)


def assert_gradients_close(module, got, want):
    """Those of the inputs, of the parameters, and perhaps of the upstream gradient."""
    of_values, of_inputs, of_params = tolerances(module)
    outliers = 0.01 if module._spec.network else 0
    assert_close(got[0], want[0].double(), of_inputs, "gradient of the inputs", outliers)
    assert_params_close(module._spec, got[1], want[1], of_params)
    if len(got) > 2:
        assert_close(got[2], want[2].double(), of_values, "gradient of upstream", outliers)


def check_double_backward(gpu, module, x, scale=1.0):
    upstream, directions = weights_for(gpu, module, x, scale)

    def gradients(field, params, upstream):
        points, upstream = x.clone().requires_grad_(), upstream.clone().requires_grad_()
        torch.manual_seed(5)
        (dL_dx,) = torch.autograd.grad(field(points), points, upstream, create_graph=True)
        asked = (points, params, upstream)[: 3 if scale == 1 else 2]  # upstream's is half
        return torch.autograd.grad(dL_dx, asked, directions, materialize_grads=True)

    got = gradients(module, module.params, upstream)
    assert_gradients_close(module, got, gradients(*reference_of(module), upstream.double()))


def in_one_call(module, x, output):
    return module.value_and_gradient(x, output)


def by_autograd(module, x, output):
    outputs = module(x)
    return outputs, torch.autograd.grad(outputs[:, output].sum(), x, create_graph=True)[0]


def check_value_and_gradient(gpu, module, x, output=0, way=in_one_call):
    of_outputs, directions = weights_for(gpu, module, x, 0.1)
    x = x.clone().requires_grad_()
    torch.manual_seed(5)
    outputs, gradient = way(module, x, output)
    got = torch.autograd.grad((outputs, gradient), (x, module.params), (of_outputs, directions))

    field, params = reference_of(module)
    torch.manual_seed(5)
    exact = field(x)
    (normals,) = torch.autograd.grad(exact[:, output].sum(), x, create_graph=True)
    scalar = (exact * of_outputs).sum() + (normals * directions).sum()
    of_values, of_inputs, _ = tolerances(module)
    assert outputs.dtype is module.dtype
    assert_close(outputs.detach(), exact.detach(), of_values, "outputs")
    assert_close(gradient.detach(), normals.detach().double(), of_inputs, "gradient", 0.01)
    assert_gradients_close(module, got, torch.autograd.grad(scalar, (x, params)))


@on_kernels
@pytest.mark.parametrize("name", ENCODINGS)
def test_encodings(any_gpu, name):
    emulate_only_if(any_gpu, name in ("nrc", "harmonics_8", "nested_product", "chosen_dims"))
    n_inputs, config = ENCODINGS[name]
    module = build(any_gpu, n_inputs, config, dtype=torch.float32)
    check_double_backward(any_gpu, module, inputs(any_gpu, n_inputs))
    if not any_gpu.emulated:
        check_value_and_gradient(any_gpu, module, inputs(any_gpu, n_inputs), -1)


@on_kernels
@pytest.mark.parametrize("name", ENCODINGS)
def test_encodings_inside_a_network(any_gpu, name):
    emulate_only_if(any_gpu, name in ("nested_product",))
    n_inputs, config = ENCODINGS[name]
    module = build(any_gpu, n_inputs, config, mlp(32, 1, "Tanh"))
    check_double_backward(any_gpu, module, inputs(any_gpu, n_inputs))


@on_kernels
@pytest.mark.parametrize("scans", [True, False], ids=["scanned", "scattered"])
@pytest.mark.parametrize("name", VARIANTS)
def test_grids(any_gpu, name, scans, monkeypatch):
    emulate_only_if(any_gpu, name in ("stochastic", "bounded"))
    monkeypatch.setattr(grid_gradient, "scan_pays", lambda *_: scans)
    module = build(any_gpu, *VARIANTS[name])
    x = random(any_gpu, 131 if any_gpu.emulated else 3001, module.n_input_dims)
    check_value_and_gradient(any_gpu, module, x, 1)
    if not any_gpu.emulated:
        check_value_and_gradient(any_gpu, module, x, 1, by_autograd)


@on_kernels
@pytest.mark.parametrize("name", SPLINES)
def test_splines_and_their_products(any_gpu, name):
    emulate_only_if(any_gpu, name in ("cubic", "stochastic_uneven", "planes"))
    module = build(any_gpu, *SPLINES[name], dtype=torch.float32)
    module.active_levels -= 0.25
    check_value_and_gradient(any_gpu, module, inputs(any_gpu, module.n_input_dims, -0.1, 1.1), 1)
    if not any_gpu.emulated:
        module = build(any_gpu, *SPLINES[name], SOFTPLUS)
        check_double_backward(any_gpu, module, inputs(any_gpu, module.n_input_dims))


@on_kernels
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(any_gpu, activation):
    module = build(any_gpu, 6, IDENTITY, mlp(16, 2, activation, activation, bias=True), 4)
    if activation == "Exponential":
        module.params.data *= 0.3
    check_double_backward(any_gpu, module, inputs(any_gpu, 6, low=-1))


NETWORKS = {
    "one_run": (mlp(64, 2, "Softplus", bias=True, softplus_beta=100), 1),
    "without_biases": (mlp(64, 2, "Softplus"), 13),
    "several_runs": (mlp(128, 2, "SiLU", bias=True), 3),
    "many_outputs": (mlp(64, 1, "Softplus", bias=True), 257),
    "spilled": (mlp(128, 5, "Tanh", bias=True), 1),
    "streamed": (mlp(128, 8, "Softplus", bias=True), 1),
    "relu": (mlp(64, 2), 1),
    "relu_recorded": (mlp(128, 3, bias=True), 70),
    "siren": (mlp(64, 3, "Sine", bias=True, sine_frequency=30), 1),
    "skips": (mlp(32, 3, "Softplus", bias=True, skip_connections=[1, 2]), 1),
    "skip_after_fading": (mlp(32, 5, "Sigmoid", skip_connections=[4]), 1),
    "skip_relu": (mlp(64, 3, skip_connections=[2]), 1),
    "skip_streamed": (mlp(256, 4, "Softplus", bias=True, skip_connections=[2]), 1),
    "skips_at_the_ends": (mlp(64, 2, "Softplus", "Tanh", bias=True, skip_connections=[0, 1, 2]), 2),
    "skip_to_last_after_fading": (mlp(32, 5, "Sigmoid", skip_connections=[5]), 70),
    "skips_at_the_ends_spilled": (mlp(128, 5, "Softplus", skip_connections=[0, 3, 5]), 1),
}


@on_kernels
@pytest.mark.parametrize("name", NETWORKS)
def test_value_and_gradient(gpu, name):
    emulated = ("one_run", "streamed") if gpu.runtime.limits.arch == 90 else ("many_outputs",)
    emulate_only_if(gpu, name in emulated or (gpu.runtime.limits.arch == 90 and "skip" in name))
    module = build(gpu, 3, IDENTITY if name == "siren" else SMOOTH, *NETWORKS[name])
    check_value_and_gradient(gpu, module, inputs(gpu, 3), module.n_output_dims - 1)
    if not gpu.emulated:
        check_value_and_gradient(gpu, module, inputs(gpu, 3), module.n_output_dims - 1, by_autograd)


@on_kernels
@pytest.mark.parametrize("skips", [[], [2], [3]], ids=["plain", "skip", "skip_to_last"])
def test_a_siren_as_steep_as_a_trained_one(any_gpu, skips):
    module = build(any_gpu, 3, IDENTITY, NETWORKS["siren"][0] | {"skip_connections": skips}, 1)
    module.layers[0].weight.data.mul_(100)
    module.layers[-1].weight.data.mul_(10)
    check_value_and_gradient(any_gpu, module, inputs(any_gpu, 3))


@on_kernels
def test_bfloat16(any_gpu):
    emulate_only_if(any_gpu, False)
    module = build(any_gpu, 3, MIXED, SOFTPLUS, dtype=torch.bfloat16)
    check_value_and_gradient(any_gpu, module, inputs(any_gpu, 3))


@pytest.fixture
def field(any_gpu):
    return build(any_gpu, 3, SMOOTH, SOFTPLUS, 2)


@on_kernels
@pytest.mark.parametrize("scale", [1e-12, 1e6])
def test_any_scale_of_the_loss(any_gpu, field, scale):
    check_double_backward(any_gpu, field, inputs(any_gpu, 3), scale)


@on_kernels
@pytest.mark.parametrize("scale", [0, 1e-4])
def test_flat_tables_still_learn(any_gpu, field, scale):
    field.params.data[field._spec.n_network_params :] *= scale
    check_value_and_gradient(any_gpu, field, inputs(any_gpu, 3))


@on_kernels
@pytest.mark.parametrize("n", [0, 1, 33, 300])
def test_batch_sizes_and_chunks(any_gpu, field, n, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_GRID_SAMPLES", 128)
    check_value_and_gradient(any_gpu, field, random(any_gpu, n, 3))


@on_kernels
def test_autograd_takes_one_pass_for_outputs_and_gradient(any_gpu, field, monkeypatch):
    kernels, passes = field._evaluator_for(field.params).kernels, []
    backward = kernels.backward
    monkeypatch.setattr(kernels, "backward", lambda *a: passes.append(a[4]) or backward(*a))
    check_value_and_gradient(any_gpu, field, inputs(any_gpu, 3), way=by_autograd)
    assert passes == [(True, False)]


@on_kernels
def test_active_levels_change_without_new_kernels(any_gpu, field, monkeypatch):
    sources, plan = [], any_gpu.runtime.plan

    def recording(launches):
        sources[-1].update(launch.source for launch in launches)
        return plan(launches)

    monkeypatch.setattr(any_gpu.runtime, "plan", recording)
    for field.active_levels in (4, 2, 0):
        sources.append(set())
        check_value_and_gradient(any_gpu, field, inputs(any_gpu, 3))
    assert sources[0] == sources[1] == sources[2] != set()


@on_kernels
def test_non_finite_directions_come_through(any_gpu, field):
    _, gradient = field.value_and_gradient(random(any_gpu, 70, 3))
    directions = torch.ones_like(gradient)
    directions[5, 1] = torch.inf
    (of_params,) = torch.autograd.grad(gradient, field.params, directions)
    for part in of_params.tensor_split([field._spec.n_network_params]):
        assert not part.isfinite().all()


@on_kernels
def test_a_loss_on_the_value_alone(any_gpu, field):
    x = random(any_gpu, 70, 3)
    results = field.value_and_gradient(x)[0], field(x)
    assert torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(each.sum(), field.params)[0] for each in results))


@pytest.mark.parametrize("create_graph", [False, True])
def test_input_gradients_alone_touch_no_table(any_gpu, field, create_graph, monkeypatch):
    launched, plan = [], any_gpu.runtime.plan
    monkeypatch.setattr(any_gpu.runtime, "plan", lambda each: launched.extend(each) or plan(each))
    x = random(any_gpu, 70, 3).requires_grad_()
    (normals,) = torch.autograd.grad(field(x)[:, 0].sum(), x, create_graph=create_graph)
    assert torch.equal(normals, field.value_and_gradient(x)[1])
    field(x).sum().backward(inputs=[x])
    files = {launch.file for launch in launched}
    assert files == {"grid_gather", "mlp_forward", "mlp_backward", "encode_input_gradient"}


def laplacian_loss(field, params, x):
    (normals,) = torch.autograd.grad(field(x)[:, 0].sum(), x, create_graph=True)
    rows = [torch.autograd.grad(normals[:, d].sum(), x, create_graph=True)[0] for d in range(3)]
    return sum(row[:, d] for d, row in enumerate(rows)).square().mean()


def gradient_norm_loss(field, params, x):
    gradients = torch.autograd.grad(field(x)[:, 0].sum(), (x, params), create_graph=True)
    return sum(gradient.square().mean() for gradient in gradients)


@pytest.mark.parametrize("loss", [laplacian_loss, gradient_norm_loss])
def test_what_goes_further_is_not_dropped(any_gpu, field, loss):
    x = random(any_gpu, 70, 3).requires_grad_()
    got, want = (
        torch.autograd.grad(loss(function, params, x), (x, params))
        for function, params in ((field, field.params), reference_of(field))
    )
    assert_gradients_close(field, got, want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_value_and_gradient_without_a_gpu(mode, dtype):
    module = fusefield.NetworkWithInputEncoding(3, 2, SMOOTH, SOFTPLUS).to("cpu", dtype)
    x = torch.rand(2, 5, 3, dtype=dtype, generator=torch.Generator().manual_seed(0))
    want = module(x.requires_grad_())
    (normals,) = torch.autograd.grad(want[..., 1].sum(), x)
    with mode():
        outputs, gradient = module.value_and_gradient(x.detach(), output=1)
    torch.testing.assert_close(outputs, want)
    torch.testing.assert_close(gradient, normals, rtol=1e-4, atol=1e-9)
    assert outputs.requires_grad == gradient.requires_grad == (mode is torch.enable_grad)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_value_and_gradient_under_checkpointing_and_autocast(dtype):
    module = fusefield.NetworkWithInputEncoding(3, 2, SMOOTH, SOFTPLUS, dtype=dtype).cpu()
    x = torch.rand(5, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
    want = module.value_and_gradient(x)[1]
    with torch.autocast("cpu"):
        got = checkpoint(module.value_and_gradient, x, use_reentrant=False)[1]
    assert torch.equal(got, want)
    assert torch.equal(*(torch.autograd.grad(each.sum(), module.params)[0] for each in (got, want)))


def test_value_and_gradient_of_tensors_from_inference_mode():
    with torch.inference_mode():
        module = fusefield.Network(3, 2, SOFTPLUS).to("cpu", torch.float64)
        x = torch.rand(4, 3)
        want = module.value_and_gradient(x, 0)[1]
    with torch.no_grad():
        assert torch.equal(module.value_and_gradient(x, False)[1], want)


def test_an_output_that_does_not_exist_is_named():
    module = fusefield.Network(3, 2, SOFTPLUS).cpu()
    with pytest.raises(IndexError, match="output is 2, but the model has 2"):
        module.value_and_gradient(torch.rand(4, 3), output=2)
