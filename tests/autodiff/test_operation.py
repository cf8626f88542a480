"""`Operation` gives a function autograd and torch.compile, whichever back end runs it."""

import pytest
import torch

from fusefield import Loss
from fusefield.autodiff.operation import Operation
from fusefield.backend import Implementations
from fusefield.base.tracing import HAS_OPERATORS

needs_operators = pytest.mark.skipif(not HAS_OPERATORS, reason="needs PyTorch 2.11")
calls = []


def power(x, factor, exponent):
    return factor * x**exponent, factor * exponent * x ** (exponent - 1)


def power_in_numpy(x, factor, exponent):
    calls.append(x.shape)
    return tuple(map(torch.from_numpy, power(x.detach().numpy(), factor.numpy(), exponent)))


POWER = Operation(
    "power_of_the_tests",
    "(Tensor x, Tensor factor, int exponent) -> (Tensor, Tensor)",
    Implementations(power, cuda=None, cpu=power_in_numpy),
    lambda upstream, kept, *_: [upstream * kept[0]],
    n_differentiable=1,
)


@pytest.fixture
def x():
    calls.clear()
    return torch.tensor([1.0, 2.0, 3.0], requires_grad=True)


def test_the_kernel_gives_value_and_gradient(x):
    y = POWER(x, torch.tensor(2.0), 3)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist(), len(calls)) == ([2, 16, 54], [6, 24, 54], 1)


def test_the_reference_gives_all_other_derivatives(x):
    two = torch.tensor(2.0)
    (first,) = torch.autograd.grad(POWER(x, two, 3).sum(), x, create_graph=True)
    assert torch.autograd.grad(first.sum(), x)[0].tolist() == [12, 24, 36]
    assert torch.func.grad(lambda x: POWER(x, two, 3).sum())(x).tolist() == [6, 24, 54]
    assert torch.autograd.grad(POWER(x, two.requires_grad_(), 3).sum(), two)[0] == 36


@needs_operators
def test_a_compiled_graph_runs_the_kernel(x):
    compiled = torch.compile(lambda x, f: POWER(x, f, 3).sum(), fullgraph=True, backend="aot_eager")
    compiled(x, torch.tensor(2.0)).backward()
    assert (x.grad.tolist(), len(calls)) == ([6, 24, 54], 1)


@needs_operators
def test_the_loss_is_a_sound_operator(any_gpu):
    prediction, target = torch.rand(2, 20, 3, device=any_gpu.device)
    arguments = prediction.requires_grad_(), target, None, Loss({"otype": "L1"}).spec.otype
    assert set(torch.library.opcheck(torch.ops.fusefield.loss, arguments).values()) == {"SUCCESS"}
