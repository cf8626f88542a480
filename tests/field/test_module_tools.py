"""layers, levels, active_levels and total_variation."""

import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from torch import nn

import fusefield
import tinycudann
from comparing import grid, mlp
from field_cases import build, composite, points, tiny_grid
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.specs.grid import HASHES

both_packages = pytest.mark.parametrize("package", [fusefield, tinycudann])


@both_packages
def test_the_views_tile_params_in_order(package):
    model = build("sum", "skips", package)
    assert [layer.weight.shape for layer in model.layers] == [(8, 32), (8, 8), (16, 24)]
    assert [(level.resolution, level.table.shape) for level in model.levels] == [(3, (16, 2))] * 3
    parts = [layer.weight for layer in model.layers] + [layer.bias for layer in model.layers]
    parts += [level.table for level in model.levels]
    assert torch.equal(torch.cat([part.flatten() for part in parts]), model.params)
    assert [level.offset for level in model.levels] == [736, 768, 800]


def test_absent_parts():
    assert build("hash_grid").layers == build("identity", "plain").levels == ()
    layer = build("identity", "plain").layers[0]
    assert layer.bias is None
    with pytest.raises(ValueError, match='needs "bias": true'):
        layer.bias = torch.zeros(16)


def test_views_are_differentiable_and_writable():
    model = build("hash_grid", "softplus")
    level, last = model.levels[1], model.layers[-1]
    level.table.sum().backward()
    assert model.params.grad.nonzero().flatten().tolist() == [
        *range(level.offset, len(model.params))
    ]
    last.weight.data.zero_()
    last.bias = torch.arange(16.0)
    with torch.no_grad():
        last.bias *= 2
    assert model(points(model, 1)).tolist() == [[0, 2, 4]]
    weight = model.layers[1].weight.detach().clone()
    model.layers[1].weight = model.layers[1].weight.T
    assert torch.equal(model.layers[1].weight, weight.T)
    with pytest.raises(ValueError, match=r"table must have shape \(32, 2\), not \(2,\)"):
        level.table = torch.zeros(2)


def test_views_follow_params():
    model = build("hash_grid", "plain")
    layer, level = model.layers[0], model.levels[0]
    assert model.double() and layer.weight.dtype is torch.float64
    model.params = nn.Parameter(torch.full_like(model.params, 3))
    assert level.table.eq(3).all()
    model.params = nn.Parameter(torch.zeros(5))
    with pytest.raises(ValueError, match=r"params has shape \(5,\)"):
        layer.weight.sum()


@both_packages
def test_inactive_levels_give_zeros_and_get_no_gradient(package):
    config = composite(tiny_grid(n_levels=3, dims=[0]), tiny_grid(include_input=True, dims=[1]))
    model = build((2, config), package=package)
    x = points(model)
    full = model(x)
    assert model.active_levels == 3
    for count, kept in [
        (1, "11000011100"),
        (0, "00000010000"),
        (2, "11110011111"),
        (None, "1" * 11),
    ]:
        model.active_levels = count
        y = model(x)
        assert torch.equal(y, full * torch.tensor(list(map(int, kept))))
        (gradient,) = torch.autograd.grad(y.sum(), model.params)
        moved = [bool(gradient[lv.offset :][: lv.table.numel()].any()) for lv in model.levels]
        assert moved == [i < model.active_levels for i in (0, 1, 2, 0, 1)]


@both_packages
def test_active_levels_is_copied_but_is_no_state(package):
    model = build("hash_grid", "plain", package)
    shallow, x = copy.copy(model), points(model)
    full = model(x)
    model.active_levels = torch.tensor(1)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert clone.active_levels == 1 and torch.equal(clone(x), model(x))
    assert list(model.state_dict()) == ["params"]
    assert torch.equal(shallow(x), full) and not torch.equal(model(x), full)
    spec, evaluators = model._spec, model._evaluators
    model.active_levels = 1
    assert model._spec is spec and model._evaluators is evaluators


def test_the_native_module_follows_active_levels():
    model = build("hash_grid", package=tinycudann)
    model.jit_fusion, model.active_levels = True, 1
    _, y = model.native_tcnn_module.fwd(points(model), model.params)
    assert y[:, :2].all() and not y[:, 2:].any() and model.jit_fusion


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (-1, ValueError),
        (3, ValueError),
        (2.5, ValueError),
        (torch.nan, TypeError),
        (True, TypeError),
        ("1", TypeError),
    ],
)
def test_bad_level_counts(value, error):
    model = build("hash_grid")
    with pytest.raises(error, match="active_levels is"):
        model.active_levels = value
    assert model.active_levels == 2


@pytest.mark.parametrize("name", ["layers", "levels", "active_levels"])
def test_a_tcnn_programs_subclass_keeps_these_names(name):
    class Own(tinycudann.Encoding):
        pass

    for value in (1, 0.5, nn.ModuleList(), nn.Parameter(torch.ones(1)), torch.ones(1)):
        model = Own(3, tiny_grid()).cpu()
        assert not hasattr(model, name)
        if type(value) is torch.Tensor:
            model.register_buffer(name, value)
        else:
            setattr(model, name, value)
        assert getattr(model, name) is value
        assert model(points(model)).all() and model.total_variation() > 0
        delattr(model, name)
        assert not hasattr(model, name)


@both_packages
def test_any_module_may_store_its_own_layers_and_levels(package):
    model, layers = build("hash_grid", package=package), nn.ModuleList()
    model.layers, model.levels = layers, 16
    assert model.layers is layers and model.levels == 16


def variation_by_evaluation(model):
    """Reads every vertex through the encoding itself, which must use Nearest."""
    total, (spec,) = 0, model._spec.grids
    n_dims, n_features = len(spec.inputs), spec.n_features_per_level
    for i, level in enumerate(spec.levels[: model.active_levels]):
        vertices = list(itertools.product(range(level.resolution), repeat=n_dims))
        features = model(torch.tensor(vertices).double() / level.scale)
        values = features.split(n_features, dim=1)[i].view(*[level.resolution] * n_dims, -1)
        total += torch.stack([values.diff(dim=d).square().mean() for d in range(n_dims)]).mean()
    return total


def nearest(n_dims, **keys):
    return build((n_dims, tiny_grid(**{"interpolation": "Nearest", "n_levels": 3} | keys))).double()


def value_and_gradient(model, value):
    return value, torch.autograd.grad(value, model.params)[0]


@pytest.mark.parametrize(
    ("n_dims", "keys"),
    [
        *((2, {"hash": name}) for name in HASHES),
        (1, {"n_features_per_level": 8}),
        (3, {"type": "Dense", "n_features_per_level": 1}),
        (3, {"type": "Tiled"}),
        (3, {"type": "Tiled", "trained_with": "tcnn-1"}),
    ],
    ids=str,
)
def test_total_variation_of_small_levels_is_exact(n_dims, keys):
    model = nearest(n_dims, **keys)
    for model.active_levels in (3, 2):
        found = value_and_gradient(model, model.total_variation())
        expected = value_and_gradient(model, variation_by_evaluation(model))
        torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("kind", ["Hash", "Dense", "Tiled"])
def test_total_variation_of_large_levels_is_unbiased(kind):
    model = nearest(2, type=kind, n_levels=4, per_level_scale=1.7, log2_hashmap_size=7)
    generator = torch.Generator().manual_seed(0)
    estimates = torch.stack([model.total_variation(30, generator) for _ in range(400)])
    value, gradient = value_and_gradient(model, estimates.mean())
    exact, exact_gradient = value_and_gradient(model, variation_by_evaluation(model))
    assert abs(value - exact) < 4 * estimates.std() / 20 < 0.02 * exact
    assert (gradient - exact_gradient).norm() < 0.08 * exact_gradient.norm()
    assert model.total_variation(30, generator.manual_seed(0)) == estimates[0]


def test_total_variation_sums_the_grids_and_spares_the_network():
    model, plane = build("sum", "skips"), fusefield.Encoding(2, tiny_grid(n_levels=1)).cpu()
    expected = 0
    for level in model.levels:
        plane.levels[0].table = level.table
        expected += plane.total_variation().detach()
    with torch.inference_mode():
        torch.testing.assert_close(model.total_variation(), expected)
    _, gradient = value_and_gradient(model, model.total_variation())
    assert not gradient[: model.levels[0].offset].any()


def test_total_variation_at_the_extremes():
    coarse, off = build((2, grid(base_resolution=1, n_levels=1))), build("hash_grid")
    off.active_levels = 0
    for model in (coarse, off, build("identity", "plain")):
        value, gradient = value_and_gradient(model, model.total_variation())
        assert value == 0 and not gradient.any()
    fine = build((7, grid(per_level_scale=1e4))).half()
    assert fine.total_variation(2000).item() == pytest.approx(4 * 2 / 3, rel=0.05)
    with pytest.raises(ValueError, match="n_samples is 0"):
        fine.total_variation(0)
    alive = weakref.ref(fine)
    del fine
    gc.collect()
    assert alive() is None


def test_total_variation_does_not_wait_for_the_gpu(own_gpu):
    config = grid(n_levels=16, log2_hashmap_size=19, base_resolution=16, per_level_scale=1.4)
    model = build((3, config), mlp()).to(own_gpu.device)
    model.total_variation().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        value = model.total_variation()
        value.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert value.item() == pytest.approx(16 * 2 / 3, rel=0.01)  # twice the entries' variance


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_fraction_fades_the_next_level_in_and_is_stored(backend, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEFIELD_BACKEND", backend)
    model = build("hash_grid")
    x = points(model)
    expected = model(x) * torch.tensor([1, 1, 0.3, 0.3])
    model.active_levels = 1.3
    fusefield.Trainer(model, {}, {}).save(tmp_path / "saved")
    loaded = fusefield.Trainer.load(tmp_path / "saved", "cpu").model
    assert loaded.active_levels == model.active_levels == 1.3
    for each in (model, loaded, model.to_torch(), copy.deepcopy(model)):
        torch.testing.assert_close(each(x), expected)
    monkeypatch.delenv("FUSEFIELD_BACKEND")
    small = fusefield.quantize(model, x, torch.int8)
    torch.testing.assert_close(small(x), expected, rtol=0, atol=0.01)


def test_a_fade_is_quantised_once():
    torch.manual_seed(0)
    sections = {"otype": "DenseGrid", "n_levels": 2}, {"n_neurons": 32, "n_hidden_layers": 1}
    model = fusefield.NetworkWithInputEncoding(2, 3, *sections)
    model.params.data.uniform_(-1, 1)
    model.active_levels = 0.5
    x = torch.rand(1000, 2, device=model.params.device)
    assert (fusefield.quantize(model, x, torch.int8, None)(x) - model(x)).norm() < 0.03 * model(
        x
    ).norm()


@pytest.mark.parametrize("otype", ["DenseGrid", "Frequency"])
def test_total_variation_in_a_compiled_loss(otype):
    def loss(model, x):
        return model(x).square().mean() + model.total_variation(300)

    encoding = {"otype": otype} | ({"n_levels": 2} if otype == "DenseGrid" else {})
    model = fusefield.NetworkWithInputEncoding(2, 1, encoding, {"n_neurons": 16})
    model.params.data.normal_()
    x = torch.rand(10, 2, device=model.params.device)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=HAS_OPERATORS)
    for count in (None, len(model.levels) / 4):
        model.active_levels, found = count, []
        for function in (compiled, loss):
            torch.manual_seed(0)
            found.append((value := function(model, x), torch.autograd.grad(value, model.params)))
        torch.testing.assert_close(*found)


def test_second_derivatives_of_a_compiled_total_variation():
    model = fusefield.Encoding(2, {"otype": "DenseGrid", "n_levels": 2})
    model.params.data.normal_()
    found = []
    for function in (
        torch.compile(lambda: model.total_variation(), backend="eager"),
        model.total_variation,
    ):
        (gradient,) = torch.autograd.grad(function().square(), model.params, create_graph=True)
        found += torch.autograd.grad(gradient.square().sum(), model.params)
    torch.testing.assert_close(*found)


def test_fourier_frequencies_follow_from_the_configuration_alone():
    config, x = {"otype": "Fourier", "n_frequencies": 2000, "scale": 3}, torch.tensor([0.3, -7.0])
    model = fusefield.Encoding(2, config).cpu()
    frequencies = torch.tensor(model._spec.encoding.frequencies, dtype=torch.float64)
    assert frequencies.std() == pytest.approx(3, rel=0.03)
    assert frequencies[0].tolist() == pytest.approx([-2.10956192, -1.47084713], abs=1e-7)
    angles = 2 * torch.pi * frequencies @ x.double()
    expected = torch.stack((angles.sin(), angles.cos()), 1).flatten()
    torch.testing.assert_close(model(x), expected.float(), rtol=0, atol=2e-6)
    assert torch.equal(fusefield.Encoding(2, config, seed=5).cpu()(x), model(x))
    assert not torch.equal(fusefield.Encoding(2, config | {"seed": 5}).cpu()(x), model(x))
