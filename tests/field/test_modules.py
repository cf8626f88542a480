"""The modules as PyTorch users meet them."""

import copy
import io

import pytest
import torch
from torch.autograd import forward_ad

import fusefield
from comparing import NETWORK_TOLERANCE, assert_close, build, grid, mlp, random
from fusefield.reference.model import evaluate


@pytest.fixture
def model(any_gpu):
    return build(any_gpu, 3, grid(log2_hashmap_size=16), mlp())


@pytest.mark.parametrize("leading", [(), (0,), (2, 5), (3, 0, 4), (1, 2, 3)])
def test_leading_dimensions(any_gpu, model, leading, monkeypatch):
    x = random(any_gpu, *leading, 3).requires_grad_()
    for backend in ("cuda", "reference"):
        monkeypatch.setenv("FUSEFIELD_BACKEND", backend)
        assert model.backend == backend
        outputs = model(x)
        assert outputs.is_contiguous()
        assert torch.equal(outputs, model(x.view(-1, 3)).view(*leading, 3))
        assert torch.autograd.grad(outputs.sum(), x)[0].shape == x.shape


@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.half,
        torch.Tensor.double,
        lambda x: x.t().contiguous().t(),
        lambda x: torch.cat((x, x))[len(x) :],  # contiguous, but not aligned
    ],
)
def test_inputs_of_any_type_and_layout(any_gpu, model, change):
    x = random(any_gpu, 65, 3).half().float().requires_grad_()
    want, got = model(x), model(change(x))
    assert torch.equal(got, want)
    gradients = [torch.autograd.grad(outputs.sum(), x)[0] for outputs in (got, want)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


def test_params_are_read_on_every_call(any_gpu, model):
    x = random(any_gpu, 65, 3)
    before, saved = model(x), model.params.detach().clone()
    model.params.data.zero_()
    assert not model(x).any()
    model.params = torch.nn.Parameter(saved.half())
    outputs = model(x)
    assert torch.equal(outputs, before)
    outputs.sum().backward()
    assert model.params.grad.dtype is torch.float16
    assert model.params.grad.any()


def test_several_calls_before_one_backward(any_gpu, model):
    a, b = random(any_gpu, 65, 3), random(any_gpu, 30, 3, seed=1)
    apart = sum(torch.autograd.grad(model(x).sum(), model.params)[0] for x in (a, b))
    (model(a).sum() + model(b).sum()).backward()
    assert torch.equal(model.params.grad, apart)


def test_an_upstream_gradient_without_memory(any_gpu, model):
    torch.sgn(model(random(any_gpu, 65, 3))).sum().backward()
    assert torch.equal(model.params.grad, torch.zeros_like(model.params))


def test_a_copy_of_a_compiled_module_uses_its_own_params():
    network = fusefield.Network(2, 3, mlp(16, 1)).cpu()
    network.compile(backend="eager")
    other = copy.deepcopy(network)
    other.params.data.zero_()
    assert not other(torch.rand(4, 2)).any()


def test_empty_params_receive_a_gradient(any_gpu, monkeypatch):
    for backend in ("cuda", "reference"):
        monkeypatch.setenv("FUSEFIELD_BACKEND", backend)
        encoding = fusefield.Encoding(3, {"otype": "SphericalHarmonics"}).to(any_gpu.device)
        encoding(random(any_gpu, 5, 3)).sum().backward()
        assert encoding.params.grad.shape == (0,)


def test_copies_work_and_are_independent(any_gpu, model):
    x = random(any_gpu, 65, 3)
    want = model(x)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = copy.deepcopy(model), torch.load(file, weights_only=False)
    model.params.data.zero_()
    assert all(torch.equal(other(x), want) for other in copies)
    assert list(model.state_dict()) == ["params"]


@pytest.mark.parametrize("network", [None, mlp(32, 2, "Softplus")])
def test_second_derivatives(any_gpu, network):
    module = build(any_gpu, 3, grid(interpolation="Smoothstep"), network)
    wide = module.params.detach().double().requires_grad_()

    def eikonal_gradients(field, params):
        x = random(any_gpu, 65, 3).requires_grad_()
        # The square makes the upstream gradient depend on the inputs too.
        (normals,) = torch.autograd.grad(field(x).float().square().sum(), x, create_graph=True)
        return torch.autograd.grad((normals.norm(dim=1) - 1).square().mean(), (x, params))

    got = eikonal_gradients(module, module.params)
    want = eikonal_gradients(lambda x: evaluate(module._spec, x, wide, module.dtype), wide)
    for name, a, b in zip(("inputs", "params"), got, want, strict=True):
        assert_close(a, b.double(), NETWORK_TOLERANCE, name, outliers=0.01)


def test_function_transforms_and_forward_mode(any_gpu, model):
    x = random(any_gpu, 5, 3).requires_grad_()
    (want,) = torch.autograd.grad(model(x)[:, 0].sum(), x)
    model.requires_grad_(False)
    by_sample = torch.func.vmap(torch.func.grad(lambda point: model(point)[0].float()))(x.detach())
    assert_close(by_sample, want.double(), NETWORK_TOLERANCE, "vmap of grad")
    with forward_ad.dual_level():
        outputs = model(forward_ad.make_dual(x.detach(), torch.ones_like(x)))
        tangent = forward_ad.unpack_dual(outputs).tangent[:, 0]
    assert_close(tangent, want.double().sum(1), NETWORK_TOLERANCE, "tangent")


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_computes(any_gpu, model):
    with torch.no_grad():
        traced = torch.jit.trace(model, random(any_gpu, 5, 3))
        x = random(any_gpu, 9, 3, seed=1)
        assert_close(traced(x), model(x).double(), NETWORK_TOLERANCE, "outputs")


def test_an_old_pytorch_runs_modules_outside_its_graph_and_says_so(monkeypatch):
    monkeypatch.setattr(fusefield.modules, "HAS_OPERATORS", False)
    network, x = fusefield.Network(2, 3, mlp(16, 1)).cpu(), torch.rand(4, 2)

    def total(x):
        return network(x / 2).sum() + network.value_and_gradient(x)[1].sum()

    with pytest.warns(UserWarning, match="takes PyTorch 2.11 or newer"):
        assert torch.equal(torch.compile(total, backend="eager")(x), total(x))
    torch._dynamo.reset()


def test_the_reference_passes_gradcheck():
    encoding = grid(n_levels=2, log2_hashmap_size=3, interpolation="Smoothstep")
    module = fusefield.NetworkWithInputEncoding(2, 2, encoding, mlp(3, 1, "Tanh")).cpu().double()
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(4, 2, dtype=torch.float64, generator=generator).requires_grad_()
    params = torch.randn(module.params.shape, dtype=torch.float64, generator=generator)

    def call(x, params):
        return torch.func.functional_call(module, {"params": params}, x)

    assert torch.autograd.gradcheck(call, (x, params.requires_grad_()))
    assert torch.autograd.gradgradcheck(call, (x, params), fast_mode=True)


def test_stochastic_gradients_are_unbiased():
    def gradient(stochastic):
        config = grid(n_levels=1, stochastic_interpolation=stochastic)
        encoding = fusefield.Encoding(2, config).cpu()
        encoding(torch.tensor([0.3, 0.6]).expand(40_000, 2)).mean().backward()
        return encoding.params.grad

    torch.manual_seed(0)
    first, second = gradient(True), gradient(True)
    assert not torch.equal(first, second)
    torch.testing.assert_close(first, gradient(False), rtol=0, atol=0.005)


def test_the_default_precision_follows_the_device():
    network = fusefield.Network(2, 3, mlp()).cpu()
    assert network(torch.rand(4, 2)).dtype is network.dtype is torch.float32
    assert network.backend == "cpu"
    assert network.half()(torch.rand(4, 2)).dtype is torch.float32


def test_bad_calls_name_their_cause():
    network = fusefield.Network(2, 3, mlp()).cpu()
    with pytest.raises(ValueError, match=r"has width 5.*takes width 2"):
        network(torch.rand(4, 5))
    with pytest.raises(ValueError, match=r"on meta.*on cpu"):
        network(torch.rand(4, 2, device="meta"))
    with pytest.raises(TypeError, match="not list"):
        network([[0.0, 1.0]])
    network.params = torch.nn.Parameter(torch.zeros(7))
    with pytest.raises(ValueError, match=r"\(7,\).*6144"):
        network(torch.rand(4, 2))
    with pytest.raises(ValueError, match=r"torch\.int8"):
        fusefield.Network(2, 3, mlp(), dtype=torch.int8)


def test_forcing_kernels_never_falls_back(any_gpu, monkeypatch):
    monkeypatch.setenv("FUSEFIELD_BACKEND", "cuda")
    network = fusefield.Network(2, 3, mlp(), dtype=torch.float64).to(any_gpu.device)
    with pytest.raises(fusefield.ConfigError, match="no kernel for torch.float64"):
        network(random(any_gpu, 4, 2))


def test_a_seed_of_none_follows_the_generator_of_pytorch():
    def networks():
        torch.manual_seed(5)
        return [fusefield.Network(2, 3, mlp(16, 1), seed=None) for _ in range(2)]

    (first, second), (again, _) = networks(), networks()
    assert torch.equal(first.params, again.params)
    assert not torch.equal(first.params, second.params)
    assert torch.equal(first.params, fusefield.Network(2, 3, mlp(16, 1), seed=first.seed).params)
