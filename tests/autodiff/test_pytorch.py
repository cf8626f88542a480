"""What people do to an `nn.Module` in eager mode."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset
from torch.utils.flop_counter import FlopCounterMode

import fusefield
import tinycudann as tcnn
from comparing import NETWORK_TOLERANCE, assert_close, build, grid, mlp, random, skip_if_emulated

ENCODING = grid(log2_hashmap_size=16)


@pytest.fixture
def model(any_gpu):
    return build(any_gpu, 3, ENCODING, mlp())


def small(package=fusefield):
    return package.NetworkWithInputEncoding(3, 2, grid(n_levels=2), mlp(16, 1, "Tanh"))


def results(function, module, x):
    x = x.clone().requires_grad_()
    module.zero_grad()
    outputs = function(x)
    outputs.float().square().sum().backward()
    return outputs.detach(), x.grad, module.params.grad


def assert_equal(got, want):
    for mine, other in zip(got, want, strict=True):
        assert other.any()
        assert torch.equal(mine, other)


def test_autocast_changes_nothing(any_gpu, model, monkeypatch):
    x = random(any_gpu, 65, 3)
    for backend in ("cuda", "reference"):
        monkeypatch.setenv("FUSEFIELD_BACKEND", backend)
        want = results(model, model, x)
        got = results(torch.autocast(x.device.type, torch.bfloat16)(model.forward), model, x)
        assert torch.equal(got[0], want[0])
        torch.testing.assert_close(got[1:], want[1:], rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not hasattr(torch, "GradScaler"), reason="one for the CPU needs PyTorch 2.3")
def test_a_grad_scaler_skips_what_overflows_and_then_trains(any_gpu, model):
    head = torch.nn.Linear(3, 3, device=any_gpu.device)
    optimizer = torch.optim.SGD([model.params, *head.parameters()], 0.1)
    scaler = torch.GradScaler(any_gpu.device.type, init_scale=2.0**40, backoff_factor=2.0**-30)
    x, before, changed = random(any_gpu, 65, 3), model.params.detach().clone(), []
    for _ in range(2):
        optimizer.zero_grad()
        with torch.autocast(any_gpu.device.type, torch.float16):
            loss = torch.nn.functional.mse_loss(head(model(x)), x)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(model.params, before))
    assert changed == [False, True]
    assert model.params.isfinite().all()


def test_a_module_built_and_first_called_in_inference_mode_trains_later(any_gpu, model):
    x = random(any_gpu, 65, 3)
    with torch.inference_mode(), any_gpu.device:
        other = fusefield.NetworkWithInputEncoding(3, 3, ENCODING, mlp(), dtype=torch.float16)
        other.load_state_dict(model.state_dict())
        inferred = other(x.clone()), other.value_and_gradient(x.clone())[1]
    assert_equal(inferred, model.value_and_gradient(x))
    assert_equal(results(other, other, x), results(model, model, x))


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_activation_checkpointing(any_gpu, model, use_reentrant):
    x = random(any_gpu, 65, 3)
    for function in (model, lambda x: torch.cat(model.value_and_gradient(x), 1)):
        got = results(lambda x, f=function: checkpoint(f, x, use_reentrant=use_reentrant), model, x)
        assert_equal(got, results(function, model, x))


def test_functional_call_grad_vmap_and_jacrev(any_gpu, model):
    def call(params, x):
        return torch.func.functional_call(model, {"params": params}, x).float()

    x, params = random(any_gpu, 65, 3), model.params.detach()
    outputs, dL_dx, dL_dparams = (each.double() for each in results(model, model, x))
    assert not call(torch.zeros_like(params), x).any()
    gradient = torch.func.grad(lambda params: call(params, x).square().sum())(params)
    assert_close(gradient, dL_dparams, NETWORK_TOLERANCE, "grad", outliers=0.01)
    ensemble = torch.func.vmap(call, (0, None))(torch.stack((params, 0 * params)), x)
    assert_close(ensemble, torch.stack((outputs, 0 * outputs)), NETWORK_TOLERANCE, "vmap")
    jacobians = torch.func.vmap(torch.func.jacrev(call, 1), (None, 0))(params, x)
    pulled = (2 * outputs[..., None] * jacobians).sum(1)
    assert_close(pulled, dL_dx, NETWORK_TOLERANCE, "jacrev", outliers=0.01)


def test_many_upstream_gradients_at_once(any_gpu, model):
    def energy(x):
        return model(x).float().square().sum() + model.value_and_gradient(x)[1].sum()

    x, functional = random(any_gpu, 2, 3), torch.autograd.functional
    for derivative, function in ((functional.jacobian, model), (functional.hessian, energy)):
        got, want = (derivative(function, x, vectorize=at_once) for at_once in (True, False))
        assert_close(got, want.double(), NETWORK_TOLERANCE, derivative.__name__)


def test_a_dispatch_mode_leaves_the_results_alone(any_gpu, model):
    x = random(any_gpu, 65, 3)
    want = results(model, model, x)
    with FlopCounterMode(display=False):
        assert_equal(results(model, model, x), want)


def test_make_fx_records_the_call():
    module, x = small().cpu(), torch.rand(4, 3)
    torch.testing.assert_close(make_fx(module)(torch.rand(4, 3))(x), module(x))


def test_conversions_after_a_call(any_gpu, model):
    x = random(any_gpu, 65, 3)
    want = results(model, model, x)
    for dtype in (torch.float64, torch.float16, torch.float32):
        got = results(model.to(dtype), model, x)
        assert_equal(got, (*want[:2], want[2].to(dtype)))
    on_cpu = model.cpu()(x.cpu()).detach()
    assert_close(on_cpu, want[0].cpu().double(), NETWORK_TOLERANCE, "on the CPU")
    assert_equal(results(model.to(any_gpu.device), model, x), want)


@pytest.mark.parametrize("package", [fusefield, tcnn])
def test_construction_on_the_meta_device(package):
    with torch.device("cpu"):
        real = small(package)
        with torch.device("meta"):
            first, second, third = (small(package) for _ in range(3))
    assert real.params.is_cpu
    assert first(torch.empty(5, 3, device="meta")).shape == (5, 2)
    first.to_empty(device="cpu").reset_parameters()
    second.to_empty(device="cpu").load_state_dict(real.state_dict())
    third.load_state_dict(real.state_dict(), assign=True)
    x = torch.rand(5, 3)
    assert_equal([each(x) for each in (first, second, third)], [real(x)] * 3)


def test_a_model_too_large_to_hold_can_be_built_on_meta():
    with torch.device("meta"):
        assert len(fusefield.Encoding(3, grid(n_levels=24, log2_hashmap_size=26)).params) > 2**31


def test_the_default_device_and_dtype_do_not_reach_inside(any_gpu, model, monkeypatch):
    if any_gpu.emulated:
        monkeypatch.undo()  # for the CPU's own back end
    x, model, fresh = random(any_gpu, 65, 3), copy.deepcopy(model), copy.deepcopy(model)
    want, params = results(model, model, x), small().params
    try:
        torch.set_default_dtype(torch.float64)
        assert_equal([small().params], [params])
        torch.set_default_device("meta")
        assert small().params.is_meta
        assert_equal(results(fresh, fresh, x), want)
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)


def test_threads_share_a_module_from_its_first_call(any_gpu, model):
    def work(module, n):
        outputs = module(random(any_gpu, n, 3, seed=n))
        return outputs, *torch.autograd.grad(outputs.sum(), module.params)

    sizes = [20, 65, 20] if any_gpu.emulated else [20, 65, 65, 100] * 50
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, [copy.deepcopy(model)] * len(sizes), sizes))
    for got, n in zip(found, sizes, strict=True):
        assert_equal(got, work(model, n))


def test_a_deleted_module_frees_its_tensors_without_the_collector(any_gpu):
    gc.disable()
    try:
        model = build(any_gpu, 3, ENCODING, mlp())
        results(model, model, random(any_gpu, 65, 3))
        references = [weakref.ref(each) for each in (model, model.params, model.params.grad)]
        del model
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


class Evaluations(Dataset):
    def __init__(self):
        self.module = small().cpu()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        x = torch.full((5000, 3), 0.3 + index / 2)
        with torch.no_grad():
            return self.module(x), small().cpu()(x)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_use_and_build_modules(any_gpu, monkeypatch, start):
    if start == "spawn":
        skip_if_emulated(any_gpu)
    monkeypatch.undo()  # workers get the CPU's own back end
    data = Evaluations()
    want = data[0], data[1]  # whatever threads and locks there are, they are in use before the fork
    loader = DataLoader(data, None, num_workers=1, multiprocessing_context=start, timeout=120)
    for got, expected in zip(loader, want, strict=True):
        torch.testing.assert_close(tuple(got), expected)
