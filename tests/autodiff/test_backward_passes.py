"""Nodes that share work and skip work give what plain autograd gives, whatever a program does."""

import contextvars
import gc
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import fusefield
from comparing import grid, mlp
from fusefield.autodiff import shared_passes
from fusefield.base import torch_internals
from fusefield.base.torch_internals import is_dynamo_compiling
from fusefield.base.tracing import HAS_OPERATORS

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[
            pytest.mark.gpu,
            pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
        ],
    ),
]


def build(device, dtype=torch.float32):
    encoding, network = grid(interpolation="Smoothstep"), mlp(16, 1, "Softplus", bias=True)
    field = fusefield.NetworkWithInputEncoding(3, 2, encoding, network, dtype=dtype)
    field.params.data[field._spec.n_network_params :] *= 1000
    x = torch.rand(9, 3, generator=torch.Generator().manual_seed(0))
    return field.to(device, dtype), x.to(device, dtype).requires_grad_()


OUTPUTS_FIRST = contextvars.ContextVar("OUTPUTS_FIRST", default=False)


def grad_with_graph(*arguments):
    """The engine runs the node with the higher number first, and each thread counts from zero."""

    def in_this_thread():
        with torch.autograd.set_multithreading_enabled(False):
            return grad(*arguments, create_graph=True)

    if not OUTPUTS_FIRST.get():
        return in_this_thread()
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(in_this_thread).result()


def normals_of(y, x, output=0):
    return grad_with_graph(y[:, output].sum(), x)[0]


def loss_of(*tensors):
    return sum((i + 1) * each.square().sum() for i, each in enumerate(tensors))


def both(field, x, y, normals):
    loss_of(y, normals).backward()
    return x.grad, field.params.grad


def only_some_inputs(field, x, y, normals):
    loss = loss_of(y, normals)
    return [grad(loss, each, retain_graph=True)[0] for each in (x, field.params, y, normals)]


def one_loss_after_the_other(field, x, y, normals):
    y.backward(torch.ones_like(y))
    normals.backward(torch.ones_like(normals))
    return x.grad, field.params.grad


def a_retained_graph(field, x, y, normals):
    losses = loss_of(y, normals), loss_of(normals), loss_of(y), loss_of(normals, y)
    return [grad(each, field.params, retain_graph=True)[0] for each in losses]


def a_jacobian(field, x, y, normals):
    return grad(loss_of(y, normals, normals_of(y, x, 1)), (x, field.params))


def an_upstream_that_depends_on_the_outputs(field, x, y, normals):
    y = field(x)
    return grad(loss_of(y, normals_of(y.tanh(), x)), (x, field.params))


def an_upstream_that_is_trained(field, x, y, normals):
    y, upstream = field(x), torch.ones_like(y, requires_grad=True)
    (normals,) = grad_with_graph(y, x, upstream)
    return grad(loss_of(y, normals), (x, field.params, upstream))


def every_loss_on_outputs_and_both_gradients(field, x, y, normals):
    y, inputs = field(x), (x, field.params)
    terms = y, *grad_with_graph(y.sum(), inputs)
    subsets = [each for n in (1, 2, 3) for each in itertools.combinations(terms, n)]
    return [
        each for chosen in subsets for each in grad(loss_of(*chosen), inputs, retain_graph=True)
    ]


def normals_outside_the_loss(field, x, y, normals):
    return grad(loss_of(y), (field.params, normals), allow_unused=True)[:1]


class Blocked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, upstream):
        return None


def gradients_that_are_none(field, x, y, normals):
    losses = loss_of(y, Blocked.apply(normals)), loss_of(Blocked.apply(y), normals)
    return [grad(each, field.params, retain_graph=True)[0] for each in losses]


def a_third_order(field, x, y, normals):
    return grad(loss_of(grad(loss_of(y, normals), x, create_graph=True)[0], y), field.params)


def batched_gradients(field, x, y, normals):
    losses = torch.stack([loss_of(y, normals), loss_of(normals, y)])
    return grad(losses, field.params, torch.eye(2).to(losses), is_grads_batched=True)


def points_that_the_normals_move(field, x, y, normals):
    moved = x + 0.01 * normals
    later = field(moved)
    return grad(loss_of(y, later, normals_of(later, moved)), (x, field.params))


def checkpointing(field, x, y, normals):
    y = checkpoint(field, x, use_reentrant=False)
    return grad(loss_of(y, normals_of(y, x)), (x, field.params))


def a_pass_that_fails_halfway(field, x, y, normals):
    loss = loss_of(y, normals)
    for tensor in (y, normals):
        hook = tensor.register_hook(lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            grad(loss, field.params, retain_graph=True)
        hook.remove()
    return grad(loss, field.params)


def hooks(field, x, y, normals):
    y.register_hook(lambda upstream: 3 * upstream)
    normals.register_hook(lambda upstream: -upstream)
    field.params.register_hook(lambda gradient: 2 * gradient)
    return both(field, x, y, normals)


PROGRAMS = [
    both,
    only_some_inputs,
    a_retained_graph,
    a_jacobian,
    an_upstream_that_depends_on_the_outputs,
    an_upstream_that_is_trained,
    every_loss_on_outputs_and_both_gradients,
    normals_outside_the_loss,
    gradients_that_are_none,
    a_third_order,
    batched_gradients,
    points_that_the_normals_move,
    checkpointing,
    a_pass_that_fails_halfway,
    hooks,
]


def results_of(program, field, x, outputs_first=False):
    def run():
        OUTPUTS_FIRST.set(outputs_first)
        for _ in range(16):  # more nodes than a new thread will make
            x.neg()
        y = field(x)
        return program(field, x, y, normals_of(y, x))

    return contextvars.copy_context().run(run)


def assert_all_close(got, want):
    for ours, exact in zip(got, want, strict=True):
        assert (ours - exact).norm() <= 1e-4 * exact.norm() > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("outputs_first", [False, True])
@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_are_those_of_plain_autograd(program, outputs_first, device):
    want = results_of(program, *build(device, torch.float64))
    field, x = build(device)
    assert field.backend == device
    assert_all_close(results_of(program, field, x, outputs_first), want)


def test_the_outputs_graph_may_be_freed_first():
    field, x = build("cpu")
    want = results_of(lambda *a: grad(a[2].sum() + a[3].sum(), (x, field.params)), field, x)
    assert_all_close(results_of(one_loss_after_the_other, field, x), want)


def test_params_frozen_between_the_two_calls():
    field, x = build("cpu")
    y = field(x)
    field.requires_grad_(False)
    normals = normals_of(y, x)
    field.requires_grad_(True)
    loss_of(y, normals).backward()
    other, _ = build("cpu")
    loss_of(other(x)).backward()
    assert_all_close([field.params.grad], [other.params.grad])


@pytest.fixture
def counted(monkeypatch):
    """A field, its inputs, and what each of its first-order passes computed."""
    field, x = build("cpu")
    kernels, passes = field._evaluator_for(field.params).kernels, []
    backward = kernels.backward
    monkeypatch.setattr(kernels, "backward", lambda *a: passes.append(a[4]) or backward(*a))
    return field, x, passes


@pytest.mark.parametrize("outputs_first", [False, True])
def test_a_loss_on_both_takes_no_first_order_pass_of_its_own(counted, outputs_first):
    field, x, passes = counted
    order = []

    def watched(field, x, y, normals):
        y.register_hook(lambda _: order.append("outputs"))
        normals.register_hook(lambda _: order.append("normals"))
        both(field, x, y, normals)

    results_of(watched, field, x, outputs_first)
    assert order[not outputs_first] == "outputs"
    assert passes == [(True, False)]


def test_grad_meets_pytorchs_slow_answer_only_once(counted, monkeypatch):
    field, x, passes = counted
    ask, n_asked = torch_internals._will_run, [0, 0]

    def counting(node):
        n_asked[0] += 1
        answer = ask(node)
        n_asked[1] += 1
        return answer

    monkeypatch.setattr(torch_internals, "_will_run", counting)
    first, *later = (grad(field(x).sum(), (x, field.params)) for _ in range(3))
    assert all(map(torch.equal, first * 2, later[0] + later[1]))
    grad(field(x).sum(), x)
    assert passes == [(True, True)] * 3 + [(True, False)]
    assert n_asked[0] - n_asked[1] == 1


def test_a_gradient_is_never_dropped_in_silence(monkeypatch):
    field, x = build("cpu")
    y = field(x)
    normals = normals_of(y, x)
    monkeypatch.setattr(shared_passes, "is_awaited", lambda node: True)
    with pytest.raises(RuntimeError, match="a gradient is incomplete"):
        loss_of(normals).backward()


def test_a_failed_pass_keeps_no_gradient_alive():
    field, x = build("cpu")
    y, seen = field(x), []
    normals = normals_of(y, x)
    normals.register_hook(lambda upstream: seen.append(weakref.ref(upstream)))
    y.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss_of(y, normals).backward(retain_graph=True)
    gc.collect()
    assert [each() for each in seen] == [None]


@pytest.mark.skipif(not HAS_OPERATORS, reason="needs PyTorch 2.11")
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device", DEVICES)
def test_compiled_autograd_does_not_follow_the_kernels(device, monkeypatch):
    def compiled(field, x, y, normals):
        loss = loss_of(y, normals, *field.value_and_gradient(x))
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda: loss.backward(), backend="eager")()
        return x.grad, field.params.grad

    def eager(field, x, y, normals):
        return grad(loss_of(y, normals, *field.value_and_gradient(x)), (x, field.params))

    field, x = build(device)
    kernels, followed = field._evaluator_for(field.params).kernels, []
    second_order = kernels.second_order

    def spy(*arguments):
        followed.append(is_dynamo_compiling())
        return second_order(*arguments)

    monkeypatch.setattr(kernels, "second_order", spy)
    want = results_of(eager, *build(device, torch.float64))
    assert_all_close(results_of(compiled, field, x), want)
    assert followed == [False, False]


def test_features_without_parameters_outlast_an_optimizers_steps():
    encoding = fusefield.Encoding(3, {"otype": "Frequency"})
    optimizer = torch.optim.Adam(encoding.parameters())
    features = encoding(torch.rand(8, 3, device=encoding.params.device))
    for _ in range(2):
        features.sum().backward(retain_graph=True)
        optimizer.step()
    assert optimizer.state[encoding.params]["step"] == 2


def test_a_pair_keeps_no_graph_alive():
    field, x = build("cpu")
    gc.disable()
    try:
        y = field(x)
        normals = normals_of(y, x)
        loss_of(y, normals).backward(retain_graph=True)
        nodes = weakref.ref(y.grad_fn), weakref.ref(normals.grad_fn)
        del y
        assert [node() is None for node in nodes] == [True, False]
        del normals
        assert nodes[1]() is None
    finally:
        gc.enable()
