"""`fusefield.attention` against PyTorch's, and against the formula in float64."""

import math

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fusefield
from attention_cases import by_formula, drawn, with_an_eikonal_loss
from fusefield import attention
from fusefield.autodiff import attention as attending
from fusefield.base.tracing import HAS_OPERATORS


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setitem(attending._SCORES_AT_ONCE, "cpu", 1000)
    monkeypatch.setattr(attending, "_SCORES_AT_ONCE_ON_A_GPU", 1000)


SHAPES = {
    "ragged": [(2, 3, 53, 17), (2, 3, 37, 17), (2, 3, 37, 5)],
    "shared keys": [(2, 3, 53, 16), (3, 9, 16), (1, 1, 9, 16)],
    "shared queries": [(53, 16), (4, 9, 16), (4, 9, 16)],
    "keys shared in between": [(2, 3, 4, 5, 16), (2, 1, 4, 9, 16), (1, 4, 9, 3)],
    "one key": [(2, 5, 16), (2, 1, 16), (2, 1, 16)],
    "no queries": [(2, 0, 16), (2, 9, 16), (2, 9, 16)],
    "no sets": [(0, 5, 16), (0, 9, 16), (0, 9, 16)],
}


@pytest.mark.parametrize("top_k", [None, 1, 8])
@pytest.mark.parametrize("shapes", SHAPES)
def test_values_and_derivatives(device, shapes, top_k):
    tensors = drawn(*SHAPES[shapes], device=device)
    top_k = top_k and min(top_k, tensors[1].shape[-2])
    found, expected = (
        with_an_eikonal_loss(f, *tensors, top_k=top_k) for f in (attention, by_formula)
    )
    assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("scale", [None, 0.7, -0.7, 0.0])
def test_as_pytorchs(device, scale):
    tensors = drawn(*SHAPES["ragged"], dtype=torch.float32, device=device)
    q, k, v = tensors
    expected = scaled_dot_product_attention(
        q * (17**-0.5 if scale is None else scale), k, v, scale=1
    )
    assert_close(attention(*tensors, scale), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_only_at_the_ends(device, dtype):
    tensors = drawn((2, 300, 32), (2, 40, 32), (2, 40, 32), dtype=dtype, device=device)
    exact = with_an_eikonal_loss(
        by_formula, *(t.detach().double().requires_grad_() for t in tensors)
    )
    for ours, theirs in zip(with_an_eikonal_loss(attention, *tensors), exact, strict=True):
        assert ours.dtype is dtype
        assert (ours - theirs).norm() < torch.finfo(dtype).eps * theirs.norm()


def test_autocast_chooses_the_precision():
    q, k, v = drawn(*SHAPES["ragged"], dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = attention(q.bfloat16(), k, v)
        mixed = attention(q.bfloat16().half(), k, v)
    assert torch.equal(found, mixed)
    assert torch.equal(found, attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_huge_scores(device):
    q = torch.tensor([[100.0], [-100]], dtype=torch.float16, device=device, requires_grad=True)
    k, v = (
        q.new_tensor(rows).requires_grad_() for rows in ([[100], [-100], [100]], [[1], [5], [2]])
    )
    values, *gradients = with_an_eikonal_loss(attention, q, k, v)
    assert values.tolist() == [[1.5], [5]] and all(each.isfinite().all() for each in gradients)


def test_ties_go_to_the_lower_index_and_nan_is_not_hidden(device):
    k = torch.tensor([1.0, 0, 1, 2, 1, 1, 0] * 9, device=device)[:, None]
    q, v = k.new_tensor([[1e-3], [0], [math.nan]]), torch.eye(len(k), device=device)
    weights = attention(q, k, v, top_k=11)
    assert weights[0].nonzero().flatten().tolist() == [0, 2, *range(3, 63, 7)]
    assert weights[1].nonzero().flatten().tolist() == list(range(11)) and weights[2].isnan().all()


def test_third_derivatives_and_one_tensor_in_all_roles():
    def gradient(x):
        return torch.autograd.grad(attention(x, x, x).square().sum(), x, create_graph=True)[0]

    assert torch.autograd.gradgradcheck(gradient, drawn((4, 3)), check_batched_grad=True)


def test_vectorised_hessians(device):
    q, k, v = drawn((3, 16), (9, 16), (9, 16), dtype=torch.float16, device=device)
    found, expected = (
        torch.autograd.functional.hessian(lambda q: attention(q, k, v).sum(), q, vectorize=each)
        for each in (True, False)
    )
    assert (found - expected).norm() < 2e-3 * expected.norm()


def test_the_reference_chooses_among_rounded_keys():
    q, k, v = torch.ones(1, 1, 1), torch.tensor([[[1], [1.0001]]]), torch.eye(2)[None]
    assert attending.attend_to_sets(q, k, v, 1.0, 1, torch.float16).tolist() == [[[1, 0]]]


def test_no_tensor_has_the_size_of_all_scores():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    q, k, v = drawn((200, 2), (100, 2), (100, 2))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.append(t.numel()) or t, lambda t: t
    ):
        values = attention(q, k, v, top_k=4)
    (slopes,) = torch.autograd.grad(values.sum(), q, create_graph=True)
    with Largest() as largest:
        slopes.square().sum().backward()
    assert sum(saved) == 800 + 200 * (2 + 4) + 2 * 256 and largest.size == 1000


def test_torch_func_and_no_grad():
    q, k, v = drawn((3, 60, 4), (20, 4), (20, 4))
    expected = torch.autograd.grad(by_formula(q, k, v).sum(), q)[0]
    assert_close(torch.func.vmap(torch.func.grad(lambda q: attention(q, k, v).sum()))(q), expected)
    with torch.inference_mode():
        assert_close(attention(q, k, v), by_formula(q, k, v))


@pytest.mark.skipif(not HAS_OPERATORS, reason="torch.compile needs PyTorch 2.11")
def test_under_torch_compile():
    tensors = drawn((70, 4), (20, 4), (20, 4), dtype=torch.float32)
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    found, expected = (f(*tensors, top_k=3) for f in (compiled, attention))
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), tensors) for each in (found, expected)))


def test_a_decoder_of_latents_trains_on_an_eikonal_loss():
    torch.manual_seed(0)
    layers = {"query": torch.nn.Linear(2, 16), "latents": torch.nn.Embedding(16, 17)}

    def loss(model, x):
        x, latents = x.requires_grad_(), model["latents"].weight
        distances = attention(model["query"](x), latents[:, :16], latents[:, 16:])[:, 0]
        (normals,) = torch.autograd.grad(distances.sum(), x, create_graph=True)
        errors = distances - (x.norm(dim=1) - 0.5)
        return errors.square().mean() + 0.1 * (normals.norm(dim=1) - 1).square().mean()

    adam = {"otype": "Adam", "learning_rate": 0.03}
    trainer = fusefield.Trainer(torch.nn.ModuleDict(layers), loss, adam)
    losses = [trainer.step(2 * torch.rand(128, 2) - 1) for _ in range(200)]
    assert losses[-1] < 0.05 * losses[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": torch.ones(2, 0, 8), "v": torch.ones(2, 0, 8)}, "k has .* no keys"),
        ({"k": torch.ones(2, 40, 7)}, "k has the size 7 and q 8"),
        ({"v": torch.ones(2, 39, 8)}, "v has 39 values, but k has 40"),
        ({"q": torch.ones(3, 5, 8)}, "leading dimensions differ"),
        ({"q": torch.ones(8)}, "q must be a tensor"),
        ({"v": torch.ones(2, 40, 8).double()}, "v is torch.float64"),
        ({"fp8": True, "top_k": 2}, "fp8 is for inference"),
        ({"fp8": True, "q": torch.ones(2, 5, 8, requires_grad=True)}, "fp8 is for inference"),
        ({"scale": torch.ones((), requires_grad=True)}, "scale must be a number"),
        *(({"top_k": bad}, "top_k is") for bad in (0, 33, 2.0)),
        ({"k": torch.ones(2, 4, 8), "v": torch.ones(2, 4, 8), "top_k": 5}, "at most the 4 keys"),
    ],
)
def test_bad_arguments_are_named(change, message):
    usual = {"q": torch.ones(2, 5, 8), "k": torch.ones(2, 40, 8), "v": torch.ones(2, 40, 8)}
    with pytest.raises((TypeError, ValueError), match=message):
        attention(**usual | change)
