"""`value_and_jacobian` and `value_and_laplacian` against nested autograd, and Cubic grids."""

import warnings

import pytest
import torch
from torch.testing import assert_close

import encoding_cases
import fusefield
from comparing import mlp
from field_cases import CASES, ENCODINGS, NETWORKS, build, composite, planes, tiny_grid
from fusefield.autodiff import higher_order
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.specs.activations import ACTIVATIONS

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*Laplacian is zero", "ignore:.*value_and_laplacian"
)
CUBIC = tiny_grid(interpolation="Cubic")
MORE = {
    "cubic": (3, CUBIC),
    "cubic_dense_bounded": (2, CUBIC | {"type": "Dense", "bounds": [[-1, 0], [2, 1.5]]}),
    "cubic_product": (3, planes("Product", interpolation="Cubic")),
    **encoding_cases.ENCODINGS,
    **{
        name: encoding_cases.SPLINES[name] for name in ("cubic_aligned", "smooth_bounded", "planes")
    },
}
ALL_CASES = [
    *(pytest.param(*case, id=f"{case[0]}-{case[1]}") for case in CASES),
    *(pytest.param(MORE[name], None, id=name) for name in MORE),
    *(pytest.param(MORE["cubic"], mlp(8, 1, name, name), id=name) for name in ACTIVATIONS),
]


def points(model, n=7):
    generator = torch.Generator().manual_seed(0)
    return torch.rand(n, model.n_input_dims, generator=generator).to(model.params)


def by_autograd(model, x, dims=None):
    def gradient(of):
        return torch.autograd.grad((of + 0 * x.square().sum(1)).sum(), x, create_graph=True)[0]

    value = model(x)
    shown = value.unbind(1)[:: -(-value.shape[1] // 12)]
    rows = [gradient(column) for column in shown]
    axes = range(x.shape[1]) if dims is None else dims
    laplacians = [sum(gradient(row[:, axis])[:, axis] for axis in axes) for row in rows]
    return torch.stack(shown, 1), torch.stack(rows, 1), torch.stack(laplacians, 1)


def with_gradients(results, model, x):
    results = [each[:, :: -(-each.shape[1] // 12)] for each in results]
    loss = sum((each * torch.arange(each.numel()).view_as(each).cos()).sum() for each in results)
    return *results, *torch.autograd.grad(loss, [x, model.params])


@pytest.mark.parametrize(("encoding", "network"), ALL_CASES)
def test_results_and_the_gradients_of_a_loss_on_them(encoding, network):
    model = build(encoding, network).double()
    x = points(model).requires_grad_()
    for dims in (None, [model.n_input_dims - 1]):
        found = with_gradients(model.value_and_laplacian(x, dims), model, x)
        expected = with_gradients(by_autograd(model, x, dims), model, x)
        for ours, theirs in zip(found, expected, strict=True):
            assert_close(ours, theirs, rtol=1e-9, atol=1e-9 * (1 + theirs.norm().item()))
    assert_close(
        model.value_and_jacobian(x), model.value_and_laplacian(x)[:2], rtol=1e-12, atol=1e-12
    )


@pytest.mark.parametrize(("dtype", "bound"), [(None, 1e-5), (torch.float16, 5e-3)])
def test_lower_precisions(dtype, bound):
    model = build(MORE["cubic"], "siren")
    x = points(model, 200)
    model.dtype = dtype
    with torch.autocast("cpu"):
        found = model.value_and_laplacian(x)
    assert [each.dtype for each in found] == [dtype or torch.float32, torch.float32, torch.float32]
    assert_close(found[0], model(x), rtol=0, atol=bound)
    model.dtype = None
    for ours, exact in zip(found, model.double().value_and_laplacian(x.double()), strict=True):
        assert (ours - exact).norm() < bound * exact.norm()


def test_on_a_gpu(own_gpu):
    model = build(MORE["cubic"], "siren")
    x = points(model, 2000)
    exact = model.value_and_laplacian(x)
    for ours, theirs in zip(model.cuda().value_and_laplacian(x.cuda()), exact, strict=True):
        assert (ours.cpu() - theirs).norm() < 5e-3 * theirs.norm()


@pytest.mark.parametrize("shape", [(), (0,), (2, 5)])
def test_leading_dimensions_without_autograd(shape):
    model = build("frequency", "plain")
    with torch.inference_mode():
        found = model.value_and_laplacian(torch.rand(*shape, 2), dims=-1)
    assert [each.shape for each in found] == [(*shape, 3), (*shape, 3, 2), (*shape, 3)]


def test_levels_that_are_off_have_no_derivatives():
    model = build(MORE["cubic"])
    model.active_levels = 1
    for each in model.value_and_laplacian(points(model)):
        assert each[:, :2].all() and not each[:, 2:].any()


@pytest.mark.parametrize("dims", [(), (0, 0), (0, -3), (3,), -4])
def test_bad_dims_are_named(dims):
    with pytest.raises(ValueError, match="dims is .* some of the 3 inputs"):
        build("identity", "plain").value_and_laplacian(torch.rand(4, 3), dims)


LINEAR_AND_WAVE = composite(tiny_grid(dims=[0]), {"otype": "Frequency", "dims": [1]})


@pytest.mark.parametrize("dims", [None, (0,)])
@pytest.mark.parametrize("network", [None, "rectifiers", "plain", "linear"])
@pytest.mark.parametrize("encoding", [*ENCODINGS.values(), (2, LINEAR_AND_WAVE), MORE["cubic"]])
def test_a_warning_tells_just_when_the_laplacian_is_zero(encoding, network, dims):
    model = build(encoding, network).double()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        laplacian = model.value_and_laplacian(points(model, 50), dims)[2]
    assert bool(caught) == bool(laplacian.abs().max() < 1e-9)


def test_the_warning_names_what_to_change():
    with pytest.warns(UserWarning, match='smooth "activation".* and "interpolation": "Cubic"'):
        build("hash_grid", "rectifiers").value_and_laplacian(torch.rand(4, 3))


def test_nested_autograd_is_told_of_the_faster_way_once():
    higher_order._tell_of_the_faster_way.cache_clear()
    model = build("frequency", "plain")
    with pytest.warns(UserWarning, match="value_and_laplacian") as caught:
        by_autograd(model, points(model).requires_grad_())
    assert len(caught) == 1


@pytest.mark.skipif(not HAS_OPERATORS, reason="torch.compile needs PyTorch 2.11")
@pytest.mark.parametrize("encoding", ["harmonics", "nrc", (3, CUBIC | {"n_levels": 1})])
def test_under_torch_compile(encoding):
    model = build(encoding, "skips")
    x = points(model).requires_grad_()
    compiled = torch.compile(model.value_and_laplacian, fullgraph=True, backend="aot_eager")
    torch.compiler.reset()
    expected = with_gradients(model.value_and_laplacian(x, (0, 2)), model, x)
    assert_close(with_gradients(compiled(x, (0, 2)), model, x), expected)


def test_a_cubic_grid_is_twice_continuous_and_keeps_its_sides_apart():
    line = {"otype": "DenseGrid", "n_levels": 1, "base_resolution": 5, "interpolation": "Cubic"}
    model = build((1, line)).double()
    knots = (torch.arange(4).double()[:, None] + 0.5) / 4
    before, after = (model.value_and_laplacian(knots + step) for step in (-1e-9, 1e-9))
    assert_close(before, after, rtol=0, atol=1e-5)
    ends = [
        torch.autograd.grad(model(torch.tensor([x])).sum(), model.params)[0] for x in (0.0, 1.0)
    ]
    assert [int(each.count_nonzero()) for each in ends] == [8, 8] and not (ends[0] * ends[1]).any()


def test_a_cubic_grid_serves_wherever_a_model_does(any_gpu, tmp_path):
    model = fusefield.NetworkWithInputEncoding(3, 3, CUBIC, NETWORKS["softplus"]).to(any_gpu.device)
    trainer = fusefield.Trainer(model, {"otype": "L2"}, {"otype": "Adam", "learning_rate": 0.02})
    x = points(model, 200)
    losses = [trainer.step(x, x) for _ in range(60)]
    assert model.backend == "cuda" and losses[-1] < 0.2 * losses[0]
    trainer.save(tmp_path / "a.safetensors")
    loaded = fusefield.Trainer.load(tmp_path / "a.safetensors", any_gpu.device)
    assert torch.equal(loaded.predict(x), trainer.predict(x))
    for copy in (model.to_torch(), fusefield.quantize(model, x, torch.int8)):
        assert_close(copy(x).float(), model(x), rtol=0, atol=0.05)
    assert model.total_variation() > 0
