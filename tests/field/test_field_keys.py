"""The keys that tiny-cuda-nn lacks: their meaning, their derivatives and their initial values."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import fusefield
import tinycudann
from comparing import mlp
from field_cases import BOX, CASES, FREQUENCY, build, composite, planes, points, tiny_grid
from fusefield.specs.model import parse_encoding_model

IDENTITY = {"otype": "Identity"}


@pytest.mark.parametrize(("encoding", "network"), CASES)
def test_first_and_second_derivatives(encoding, network):
    model = build(encoding, network).double()

    def call(x, params):
        return torch.func.functional_call(model, {"params": params}, x)

    torch.manual_seed(0)
    arguments = points(model, 3).requires_grad_(), model.params.detach().requires_grad_()
    assert torch.autograd.gradcheck(call, arguments, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, arguments, fast_mode=True)


def test_biases_skips_and_gains_by_hand():
    keys = {"bias": True, "skip_connections": [1], "softplus_beta": 3, "sine_frequency": 2}
    model = build((2, IDENTITY), mlp(4, 1, "Softplus", "Sine") | keys).double()
    first, second, first_bias, second_bias = model.params.split([4 * 16, 16 * 20, 4, 16])
    x = points(model)
    padded = torch.cat((x, torch.ones(20, 14)), dim=1)
    hidden = (3 * (padded @ first.view(4, 16).T + first_bias)).exp().log1p() / 3
    sums = torch.cat((hidden, padded), dim=1) @ second.view(16, 20).T + second_bias
    torch.testing.assert_close(model(x), (2 * sums[:, :3]).sin())


@pytest.mark.parametrize("bounds", [BOX, np.array(BOX), torch.tensor(BOX)], ids=type)
def test_bounds_map_the_grids_inputs_but_not_the_included_ones(bounds):
    model = build((3, tiny_grid(bounds=bounds, include_input=True, n_features_per_level=4)))
    unit = build((3, tiny_grid(n_features_per_level=4))).double()
    (low, high), x = torch.tensor(BOX), points(unit)
    expected = torch.cat((x, unit((x - low) / (high - low))), dim=1)
    torch.testing.assert_close(model.double()(x), expected, atol=1e-5, rtol=0)


def test_included_inputs_bring_no_padding_and_leave_a_oneblob_alone():
    def outputs(**keys):
        nested = tiny_grid(dims=[0], n_features_per_level=4, **keys), {"otype": "OneBlob"}
        model = build((2, composite(*nested)), mlp(16, 0))
        return model.to_torch().encoding(torch.tensor([0.25, 2.5]))

    assert outputs(include_input=True).tolist() == [0.25, *outputs().tolist()]
    nested = IDENTITY | {"dims": [0]}, tiny_grid(include_input=True, dims=[0, 1]), IDENTITY
    assert fusefield.Encoding(3, composite(*nested)).n_output_dims == 1 + 6 + 1


def test_the_last_level_has_max_resolution():
    def grid_of(**keys):
        return parse_encoding_model(
            3, {"otype": "HashGrid", "log2_hashmap_size": 8, **keys}
        ).encoding

    draw = random.Random(0)
    for _ in range(300):
        keys = {"n_levels": draw.randint(2, 32), "base_resolution": draw.randint(1, 64)}
        finest = max(round(2 ** draw.uniform(0, 24)), keys["base_resolution"])
        found = grid_of(**keys, max_resolution=finest)
        assert found.levels[0].resolution == keys["base_resolution"]
        assert found.levels[-1].resolution == finest
        if finest < 2**16:
            assert found == grid_of(**keys, per_level_scale=found.per_level_scale)
    assert grid_of(n_levels=6, max_resolution=512).per_level_scale == 2


@pytest.mark.parametrize(
    ("nested", "expected"),
    [
        ([{"dims": [3, 0]}, {"dims": (0,)}], [3, 0, 0]),
        ([{}, {"dims": [2, 0]}], [1, 3, 4, 2, 0]),
        ([{"dims": [1, 2]}, {"dims": [0]}, {"n_dims_to_encode": 1}, {}], [1, 2, 0, 3, 4]),
        ([{"dims": [4]}, {"dims_to_encode_begin": 1, "n_dims_to_encode": 2}], [4, 1, 2]),
        ([composite(IDENTITY | {"dims": [2, 0]}, IDENTITY) | {"dims": [4, 1, 3]}], [3, 4, 1]),
    ],
)
def test_which_inputs_children_read(nested, expected):
    model = fusefield.Encoding(5, composite(*(IDENTITY | child for child in nested))).cpu()
    assert model(torch.arange(5.0)).tolist() == expected


def test_the_tri_plane_configuration_learns():
    config = fusefield.load_config(Path(__file__).parents[2] / "data" / "config_triplane.json")
    model = fusefield.NetworkWithInputEncoding(3, 1, config["encoding"], config["network"]).cpu()
    assert [grid.inputs for grid in model._spec.grids] == [(0, 1), (0, 2), (1, 2)]
    assert [level.resolution for level in model.levels] == [32, 64, 128, 256] * 3
    trainer = fusefield.Trainer(model, config["loss"], config["optimizer"])
    x = points(model, 64)
    losses = [trainer.step(x, x.prod(1, keepdim=True)) for _ in range(12)]
    assert losses[-1] < losses[0] / 3


def test_biases_start_at_zero_and_leave_the_matrices_alone():
    plain, biased = (fusefield.Network(3, 1, mlp() | {"bias": flag}) for flag in (False, True))
    assert torch.equal(biased.params[: len(plain.params)], plain.params)
    assert not biased.params[len(plain.params) :].any()


def test_sirens_initial_values():
    config = mlp(256, 3, "Sine") | {"sine_frequency": 30, "bias": True}
    model = fusefield.Network(2, 1, config).cpu()
    bounds = [float(layer.weight.detach().abs().max()) for layer in model.layers]
    assert bounds == pytest.approx([1 / 2] + [math.sqrt(6 / 256) / 30] * 3, rel=0.01)
    bounds = [float(layer.bias.detach().abs().max()) for layer in model.layers]
    assert bounds == pytest.approx([2**-0.5, 1 / 16, 1 / 16, 0], rel=0.05)
    sums = 30 * model.to_torch()[:5](points(model, 200))
    assert sums.std().item() == pytest.approx(1.5, rel=0.2)  # 1 from weights, 1.08 from biases


@pytest.mark.parametrize("package", [fusefield, tinycudann])
def test_no_seed_follows_pytorchs_generator(package):
    def pair(seed):
        torch.manual_seed(seed)
        return torch.stack([package.Network(3, 1, mlp(), seed=None).params for _ in range(2)])

    assert torch.equal(pair(1), pair(1))
    assert not torch.equal(pair(1), pair(2)) and not torch.equal(*pair(1))


SPHERE = mlp() | {"init": "sphere", "bias": True}
SOFT = {"activation": "Softplus"}
WITH_INPUT = tiny_grid(include_input=True)


@pytest.mark.parametrize(
    ("encoding", "keys", "centre", "radius"),
    [
        (IDENTITY, {}, [0, 0, 0], 0.5),
        (IDENTITY, {"bias": False, "sphere_radius": 2, "n_neurons": 65}, [0, 0], 2),
        (IDENTITY, {"activation": "LeakyReLU", "n_hidden_layers": 1}, [0], 0.5),
        (IDENTITY | {"scale": 2, "offset": -1}, SOFT | {"bias": False}, [0, 0, 0], 0.5),
        (WITH_INPUT, {"n_neurons": 512, "skip_connections": [0, 1, 2]}, [0.5] * 3, 0.25),
        (WITH_INPUT | {"per_level_scale": 1e5}, SOFT | {"sphere_radius": 0.3}, [0.5] * 3, 0.3),
        (WITH_INPUT | {"bounds": BOX}, SOFT | {"softplus_beta": 1}, [0, 0.5, 0.375], 0.1875),
        (
            composite(FREQUENCY | {"dims": [0, 1, 2]}, IDENTITY | {"dims": [2, 0, 1]}),
            SOFT | {"softplus_beta": 100, "n_hidden_layers": 8, "skip_connections": [4]},
            [0, 0, 0],
            0.5,
        ),
        (planes("Concatenation", include_input=True), {}, [0.5] * 3, 0.25),
        (
            composite(planes("Product") | {"dims": [0, 1, 2]}, IDENTITY | {"dims": [0, 1, 2]}),
            {"bias": False},
            [0.5] * 3,
            0.25,
        ),
    ],
)
def test_a_sphere(encoding, keys, centre, radius):
    torch.manual_seed(0)
    model = fusefield.NetworkWithInputEncoding(len(centre), 4, encoding, SPHERE | keys).cpu()
    directions = torch.nn.functional.normalize(torch.randn(500, len(centre)))
    distances = radius * (0.5 + 3 * torch.rand(500))
    x = torch.tensor(centre) + distances[:, None] * directions
    y, gradient = model.value_and_gradient(x)
    assert ((y[:, 0] + radius) / distances - 1).abs().max() < 0.035
    assert (gradient.norm(dim=1) - 1).abs().max() < 0.07
    assert model(torch.tensor(centre).float())[0] < -0.8 * radius
    assert y[:, 1:].std(0).min() > 0

    (slope,) = torch.autograd.grad(y[:, 0].sum(), model.params)
    if "Product" not in str(encoding):  # whose factors start to learn a step later
        assert all(slope[lv.offset :][: lv.table.numel()].any() for lv in model.levels)
    else:
        assert all(level.table.all() for level in model.levels)


def test_a_sphere_lies_in_the_grids_inputs_and_depends_on_the_seed_alone():
    def field(seed):
        encoding = composite(IDENTITY, WITH_INPUT | {"dims": [2, 1]})
        return fusefield.NetworkWithInputEncoding(3, 1, encoding, SPHERE, seed).cpu()

    assert field(1)(torch.tensor([9, 0.5, 1])).item() == pytest.approx(0.25, abs=0.002)
    assert torch.equal(field(-1).params, field(-1).params)
    assert not torch.equal(field(1).layers[0].weight[:, 1], field(2).layers[0].weight[:, 1])


def test_a_sphere_on_a_gpu(own_gpu):
    model = fusefield.NetworkWithInputEncoding(3, 1, WITH_INPUT, SPHERE | SOFT)
    x = points(model, 1000)
    errors = model(x)[:, 0] - ((x - 0.5).norm(dim=1) - 0.25)
    assert model.backend == "cuda" and errors.abs().mean() < 0.005


@pytest.mark.parametrize(
    ("encoding", "keys", "message"),
    [
        (tiny_grid(max_resolution=64), {}, "max_resolution .* left out when per_level_scale"),
        ({"otype": "Grid", "max_resolution": 8}, {}, r"at least base_resolution \(16\)"),
        ({"otype": "Grid", "max_resolution": 17, "n_levels": 1}, {}, "in a single level"),
        (tiny_grid(bounds=[0, 1]), {}, "encoding.bounds .* two lists of 3"),
        (tiny_grid(bounds=[[0, 0], [1, 1]]), {}, "two lists of 3"),
        (tiny_grid(bounds=[[0, 1, 0], [1, 1, 1]]), {}, "each low below its high"),
        (tiny_grid(bounds=[[0, 0, 0], [1, 1, 1e-40]]), {}, "bounds .* have sides"),
        (tiny_grid(bounds=BOX, fixed_point_pos=True), {}, "bounds .* with fixed_point_pos"),
        (WITH_INPUT | {"fixed_point_pos": True}, {}, "include_input .* with fixed_point_pos"),
        (composite({"dims": [0, 0]}), {}, r"nested\[0\].dims .* different integers from 0 to 2"),
        (composite({"dims": [3]}), {}, "from 0 to 2"),
        (composite({"dims": [0.5]}), {}, "different integers"),
        (composite({"dims": []}), {}, "at least one input"),
        (composite({"dims": [0], "n_dims_to_encode": 1}), {}, "left out when dims is given"),
        (composite({"dims": [0, 1, 2]}, {}), {}, r"nested\[1\].dims must be given"),
        (composite({"dims": [0]}, {}, {"n_dims_to_encode": 1}), {}, "a later child has"),
        (IDENTITY, {"skip_connections": [3]}, "skip_connections .* from 0 to 2"),
        (IDENTITY, {"skip_connections": 1}, "skip_connections is 1, but must be a list"),
        (IDENTITY, {"sphere_radius": 1}, 'sphere_radius .* come with "init": "sphere"'),
        (IDENTITY, {"init": "cube"}, "init .* one of default, sphere"),
        (tiny_grid(), SPHERE, 'input 0 itself: add "include_input": true'),
        (planes("Sum", include_input=True), SPHERE, "outside any Sum"),
        (FREQUENCY, SPHERE, "concatenate an Identity"),
        (WITH_INPUT, SPHERE | {"bias": False}, 'add "bias": true'),
        (IDENTITY, SPHERE | {"activation": "Tanh"}, "network.activation to be one of"),
        (IDENTITY, SPHERE | {"output_activation": "Tanh"}, "output_activation"),
        (IDENTITY, SPHERE | {"n_hidden_layers": 0}, "n_hidden_layers to be at least 1"),
        (IDENTITY, SPHERE | {"n_neurons": 5}, "n_neurons to be at least 6"),
        (IDENTITY, SPHERE | SOFT | {"softplus_beta": 1e-3}, "softplus_beta times"),
    ],
)
def test_a_bad_key_is_named(encoding, keys, message):
    with pytest.raises(fusefield.ConfigError, match=message):
        fusefield.NetworkWithInputEncoding(3, 1, encoding, mlp() | keys)


@pytest.mark.parametrize("key", ["sine_frequency", "softplus_beta"])
def test_the_setting_of_an_unused_activation_warns(key):
    with pytest.warns(UserWarning, match=f"network.{key} has no effect"):
        model = fusefield.Network(3, 1, mlp() | {key: 5})
    assert torch.equal(model.params, fusefield.Network(3, 1, mlp()).params)


def test_hyperparams_rebuild_the_model():
    network = SPHERE | SOFT | {"softplus_beta": 50, "skip_connections": [1], "sphere_radius": 0.25}
    model = tinycudann.NetworkWithInputEncoding(3, 1, WITH_INPUT | {"bounds": BOX}, network)
    told = model.native_tcnn_module.hyperparams()
    assert told["network"] == network and told["encoding"]["bounds"] == BOX
    again = tinycudann.NetworkWithInputEncoding(3, 1, told["encoding"], told["network"])
    assert again._spec == model._spec


@pytest.mark.parametrize(
    ("stored", "loading", "cause"),
    [
        ({}, {"bias": True}, 'without "bias"'),
        ({"bias": True}, {}, 'with "bias"'),
        ({}, {"skip_connections": [1, 2]}, "without skip_connections"),
        ({}, {"skip_connections": [1], "bias": True}, 'without "bias" or skip_connections'),
        ({"skip_connections": [2]}, {}, "another skip connection, to the last layer"),
        ({"include_input": True}, {}, "a grid with include_input"),
        ({}, {"include_input": True}, "a grid without include_input"),
    ],
)
def test_a_size_mismatch_names_the_key(stored, loading, cause):
    def field(include_input=False, **keys):
        return build((3, tiny_grid(n_levels=8, include_input=include_input)), mlp() | keys)

    with pytest.raises(RuntimeError, match=cause):
        field(**loading).load_state_dict(field(**stored).state_dict())


@pytest.mark.parametrize("otype", ["Adam", "Novograd"])
def test_snapshots_resume(otype, tmp_path):
    first, second = (
        fusefield.Trainer(build("bounded_grid_with_input", "skips"), {}, {"otype": otype})
        for _ in range(2)
    )
    x = points(first.model)
    first.step(x, x)
    fusefield.save_snapshot(first, tmp_path / "s", include_optimizer=True, dtype=torch.float32)
    fusefield.load_snapshot(second, tmp_path / "s")
    assert first.step(x, x) == second.step(x, x)
    assert torch.equal(first.model.params, second.model.params)


def test_biases_are_non_matrix_parameters():
    model = build("identity", "softplus")
    before, x = model.params.detach().clone(), points(model)
    fusefield.Trainer(model, {}, {"optimize_non_matrix_params": False}).step(x, x)
    n_biases = sum(len(layer.bias) for layer in model.layers)
    moved = model.params != before
    assert moved[:-n_biases].any() and not moved[-n_biases:].any()
