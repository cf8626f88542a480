"""`Encoding.from_planes` against `grid_sample`, and the bundled configurations."""

import itertools
import math

import pytest
import torch
from torch.nn.functional import grid_sample
from torch.testing import assert_close

import fusefield
from comparing import grid
from fusefield.resources import DATA_DIR

PAIRS = list(itertools.combinations(range(4), 2))
VECTOR_MATRIX = [[(0, 1), (2,)], [(0, 2), (1,)], [(1, 2), (0,)]]


def drawn(channels, *sides):
    return torch.rand(1, channels, *sides, dtype=torch.float64)


def k_planes(*scales, channels=32):
    all_sides = [(3 * scale, 4 * scale, 5 * scale, 7) for scale in scales]
    return [[drawn(channels, sides[b], sides[a]) for a, b in PAIRS] for sides in all_sides]


def sampled(plane, dims, x):
    places = x[:, dims] if len(dims) > 1 else torch.stack((0 * x[:, 0], x[:, dims[0]]), 1)
    places = places.view(1, -1, *[1] * (plane.ndim - 3), plane.ndim - 2)
    return grid_sample(plane, places, align_corners=True, padding_mode="border").flatten(2)[0].T


# Planes, their dims, and into how many grids they go.
CASES = {
    "k_planes": lambda: (k_planes(1, 2, 4), [PAIRS] * 3, 6),
    "uneven_scales": lambda: (k_planes(1, 3, 4, channels=3), [PAIRS] * 3, 18),
    "tensorf": lambda: (
        [[drawn(n, 5, 6 + n), drawn(n, 9, 1)] for n in (48, 16, 16)],
        VECTOR_MATRIX,
        6,
    ),
    "a_volume_and_a_flat_plane": lambda: (
        [[drawn(2, 3, 4, 5), drawn(2, 6, 1)]],
        [[(2, 0, 1), (1, 0)]],
        2,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_values_and_gradients_of_grid_sample(name):
    torch.manual_seed(0)
    groups, dims, n_grids = CASES[name]()
    encoding = fusefield.Encoding.from_planes(groups, dims)
    x = (2.6 * torch.rand(200, encoding.n_input_dims) - 1.3).double().requires_grad_()
    products = [
        math.prod(sampled(*pair, x) for pair in zip(*group, strict=True))
        for group in zip(groups, dims, strict=True)
    ]
    found, expected = encoding(x), torch.cat(products, 1)
    assert_close(found, expected, rtol=1e-12, atol=1e-12)
    assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (found, expected)))
    assert_close(encoding.float()(x.float()), expected.float(), rtol=1e-4, atol=1e-5)
    assert len(encoding._spec.grids) == n_grids


def test_default_dims_bounds_and_a_copy_that_lasts(tmp_path):
    groups = [torch.nn.ParameterList(plane.float() for plane in each) for each in k_planes(1, 2)]
    usual = fusefield.Encoding.from_planes(torch.nn.ModuleList(groups), PAIRS)
    low, high = torch.tensor([[1.0, -2, 0, 0], [3, 2, 8, 1]])
    boxed = fusefield.Encoding.from_planes(groups, bounds=torch.stack((low, high)))
    x = torch.rand(50, 4)
    assert_close(boxed(low + (high - low) * x), usual(2 * x - 1))
    assert_close(fusefield.Encoding.from_planes(groups[0])(x), usual(x)[:, :32])
    assert [level.resolution for level in usual.levels[4:6]] == [(3, 7), (6, 7)]
    fusefield.Trainer(boxed, {"otype": "L2"}, {}).save(tmp_path / "planes")
    assert torch.equal(fusefield.Trainer.load(tmp_path / "planes", "cpu").model(x), boxed(x))


def test_reversed_bounds_a_constant_input_and_dims_in_a_tensor():
    sides = 3, 4, 5, 1
    planes = [drawn(2, sides[b], sides[a]) for a, b in PAIRS]
    bounds = torch.tensor([[2.0, -1, 3, 0], [-2, 1, 1, 1]], dtype=torch.float64)
    encoding = fusefield.Encoding.from_planes(planes, torch.tensor(PAIRS), bounds)
    x = 2 * torch.rand(50, 4, dtype=torch.float64) - 1
    expected = math.prod(sampled(*pair, x) for pair in zip(planes, PAIRS, strict=True))
    assert_close(encoding(torch.lerp(*bounds, (x + 1) / 2)), expected)


@pytest.mark.parametrize(
    ("planes", "options", "message"),
    [
        ([], {}, "none empty"),
        ([drawn(2, 3, 3)] * 2, {}, "dims must be given: 2 planes"),
        ([drawn(2, 3, 3), drawn(4, 3, 3)], {"dims": PAIRS[:2]}, r"\[2, 4\] channels"),
        ([drawn(2, 3, 3)], {"dims": PAIRS}, r"groups of planes have \[1\] members"),
        ([drawn(2, 3, 3)], {"dims": (0, 1)}, "must list the inputs of each plane"),
        ([drawn(2, 3, 3)], {"dims": [(1, 1)]}, "must be different inputs"),
        ([drawn(2, 3, 3)], {"dims": [(1,)]}, r"planes\[0\]\[0\] has the shape \(1, 2, 3, 3\)"),
        ([drawn(2, 3, 3)[0]], {}, r"must be \[1, channels\]"),
        ([drawn(2, 3, 3).long()], {}, "tensor of floats"),
        ([drawn(2, 3, 3)], {"bounds": [[0], [1]]}, "two corners of 2 numbers"),
        ([drawn(2, 3, 3)], {"bounds": [[0, 1], [1, 1]]}, "differ along every axis"),
    ],
)
def test_bad_planes_are_named(planes, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fusefield.Encoding.from_planes(planes, **options)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base_resolution": [4, 5, 6]}, "base_resolution is .* a list of 2"),
        ({"base_resolution": [4, "5"]}, "base_resolution is '5'"),
        ({"per_level_scale": [2, 0.5]}, "not grow along one axis and shrink"),
        ({"align_corners": True, "base_resolution": [4, 1]}, "base_resolution is 1"),
        ({"align_corners": True, "per_level_scale": 0.5}, "level 2 from 2 to"),
        ({"align_corners": True, "fixed_point_pos": True}, "align_corners is True"),
    ],
)
def test_bad_keys_are_named(keys, message):
    with pytest.raises(fusefield.ConfigError, match=message):
        fusefield.Encoding(2, grid(**keys))


@pytest.mark.parametrize(("name", "n_inputs", "width"), [("kplanes", 4, 128), ("tensorf", 3, 144)])
def test_the_bundled_configurations_train_at_a_tenth_of_their_size(name, n_inputs, width):
    def shrunk(node):
        if "nested" in node:
            return node | {"nested": list(map(shrunk, node["nested"]))}
        return node | {"base_resolution": torch.tensor(node["base_resolution"]) // 10}

    config = fusefield.load_config(DATA_DIR / f"config_{name}.json")
    sections = shrunk(config["encoding"]), config["network"]
    model = fusefield.NetworkWithInputEncoding(n_inputs, 1, *sections)
    trainer = fusefield.Trainer(model, config["loss"], config["optimizer"])
    torch.manual_seed(0)
    batches = torch.rand(80, 1024, n_inputs, device=model.params.device)
    losses = [trainer.step(x, (4 * x.sum(1, keepdim=True)).sin()) for x in batches]
    assert model.layers[0].weight.shape[1] == width and losses[-1] < 0.05 * losses[0]
