"""From configurations to sizes, layouts and initial parameters, and what a bad one is told."""

import collections
import re
import types
import warnings

import numpy as np
import pytest
import torch

import fusefield
from comparing import grid
from fusefield import ConfigError
from fusefield.reference import pcg32
from fusefield.specs.model import parse_encoding_model, parse_network_model

HARMONICS = {"otype": "SphericalHarmonics", "degree": 3}
IDENTITY = {"otype": "Identity"}


def composite(*children, **keys):
    """A child is a configuration, or a pair of its number of inputs and that."""
    nested = [c if isinstance(c, dict) else {**c[1], "n_dims_to_encode": c[0]} for c in children]
    return {"otype": "Composite", "nested": nested, **keys}


def levels(n_inputs, **keys):
    return parse_encoding_model(n_inputs, {"otype": "HashGrid", **keys}).encoding.levels


def columns(n_inputs, encoding, n_before_network=None):
    """A sample of 0.25s, encoded with tables of 2s, alone or as a network sees it."""
    if n_before_network:
        network = {"n_hidden_layers": 0}
        module = fusefield.NetworkWithInputEncoding(n_inputs, n_before_network, encoding, network)
    else:
        module = fusefield.Encoding(n_inputs, encoding)
    identity = torch.eye(n_before_network or 0).flatten()
    module.cpu().params.data.fill_(2)[: len(identity)] = identity
    return module(torch.full((n_inputs,), 0.25)).tolist()


@pytest.mark.parametrize(
    ("n_inputs", "log2_size", "growth", "first", "last", "n_params"),
    [
        (3, 19, 2, [16, 32], 524288, 14_229_504),
        (2, 15, 1.5, [16, 24, 36, 54, 81, 122], 7007, 708_368),
        (3, 19, 128 ** (1 / 15), [16, 23, 31, 43, 59, 81], 2048, 12_196_240),
        (3, 19, 64 ** (1 / 15), [16, 22, 28, 37, 49, 65, 85], 1025, 11_445_040),
    ],
)
def test_level_sizes_are_tiny_cuda_nns(n_inputs, log2_size, growth, first, last, n_params):
    found = levels(n_inputs, log2_hashmap_size=log2_size, per_level_scale=growth)
    assert [level.resolution for level in found[: len(first)]] == first
    assert found[-1].resolution == last
    assert 2 * sum(level.n_entries for level in found) == n_params


def test_a_tile_caps_levels_after_their_rounding():
    found = levels(2, type="Tile", n_levels=2, base_resolution=3)
    assert [level.n_entries for level in found] == [9, 9]
    assert levels(2, type="Dense", n_levels=1, base_resolution=3)[0].n_entries == 16


def test_levels_that_collapse_to_one_entry_warn():
    with pytest.warns(UserWarning, match="levels 7 to 15 .* single entry"):
        levels(3, type="Tiled")


def test_initial_parameters_are_tiny_cuda_nns():
    words = pcg32.word(pcg32.advance(pcg32.first_state(1337), torch.arange(4)))
    assert words.tolist() == [0x25CFA0E2, 0x7895636F, 0x2C8A424D, 0x210DDDB6]
    state = torch.get_rng_state()
    matrix, table = fusefield.Network(3, 3, {"n_neurons": 64}), fusefield.Encoding(3, grid())
    assert torch.equal(torch.get_rng_state(), state)
    expected = torch.tensor([-0.192963019, -0.0158678591, -0.178565979])
    assert torch.equal(matrix.params[:3].cpu(), expected)
    expected = torch.tensor([-7.04601262e-5, -3.40311526e-5, 3.8013266e-5])
    assert torch.equal(table.params[:3].cpu(), expected)


@pytest.mark.parametrize("otype", ["FullyFusedMLP", "CutlassMLP"])
def test_matrices_pad_to_16(otype):
    def matrices(depth):
        network = {"otype": otype, "n_neurons": 24, "n_hidden_layers": depth}
        return parse_network_model(17, 3, IDENTITY, network).matrices

    assert matrices(2) == ((24, 32), (24, 24), (16, 24))
    assert matrices(0) == ((16, 32),)


def test_a_concatenation_pads_between_children_and_by_the_last_ones_rule():
    config = composite((3, IDENTITY), (3, grid(n_features_per_level=4)), HARMONICS)
    start, harmonics = [0.25] * 3 + [1] + [2] * 16, columns(3, HARMONICS)
    assert columns(9, config) == pytest.approx(start + harmonics)
    assert columns(9, config, 32) == pytest.approx(start + [1] * 3 + harmonics)


def test_a_nested_composite_pads_to_its_own_alignment():
    inner = composite((2, grid(n_levels=1, n_features_per_level=4)), IDENTITY)
    expected = [0.25, 1, 1, 1] + [2] * 4 + [0.25, 1, 1, 1] + [0.25]
    assert columns(5, composite((1, IDENTITY), (3, inner), IDENTITY)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("Sum", [4.25] * 3 + [5] + [1] * 12), ("Product", [1] * 3 + [4] + [0] * 12)],
)
def test_reductions_include_the_padding(reduction, expected):
    table = grid(n_levels=2)
    config = composite((3, IDENTITY), (2, table), (2, table), reduction=reduction)
    assert columns(7, config, 16) == pytest.approx(expected)


def test_no_frequencies_give_no_columns():
    config = composite((1, IDENTITY), {"otype": "Frequency", "n_frequencies": 0})
    assert columns(3, config) == [0.25]
    assert columns(3, config, 16) == [0.25] + [1] * 15


def test_how_children_share_the_inputs():
    def ranges(*children):
        return [
            leaf.inputs for leaf in parse_encoding_model(6, composite(*children)).encoding.leaves
        ]

    assert ranges((1, {}), {}, (0, HARMONICS), (2, {})) == [(0,), (1, 2, 3), (4, 5)]
    late, early = ({"dims_to_encode_begin": start} for start in (3, 2))
    assert ranges((3, late), (2, early), (1, {})) == [(3, 4, 5), (2, 3), (4,)]


ENCODING = composite((3, grid(per_level_scale=1.5, stochastic_interpolation=True)), HARMONICS)
NETWORK = {"n_neurons": 16, "activation": "LeakyReLU", "output_activation": "None"}


def respelled(value, mapping=dict, sequence=list, scalar=lambda value: value):
    options = mapping, sequence, scalar
    if isinstance(value, dict):
        return mapping({key: respelled(item, *options) for key, item in value.items()})
    if isinstance(value, list):
        return sequence(respelled(item, *options) for item in value)
    return scalar(value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "spelling",
    [
        {"mapping": lambda items: collections.defaultdict(dict, items)},
        {"mapping": types.MappingProxyType, "sequence": tuple},
        {"scalar": lambda value: np.array(value)[()]},
        {"scalar": lambda value: np.float32(value) if type(value) in (int, float) else value},
        {"scalar": lambda value: torch.tensor(value) if type(value) in (int, float) else value},
        {"scalar": lambda value: float(value) if type(value) is int else value},
        {"scalar": lambda value: value.lower() if isinstance(value, str) else value},
        {"scalar": lambda value: "Leaky ReLU" if value == "LeakyReLU" else value},
    ],
    ids=["defaultdict", "immutable", "numpy", "float32", "tensors", "16.0", "none", "spaces"],
)
def test_other_spellings_of_a_configuration(spelling):
    arguments = [6, 3, ENCODING, NETWORK]
    assert parse_network_model(*respelled(arguments, **spelling)) == parse_network_model(*arguments)


def test_omegaconf_objects():
    omegaconf = pytest.importorskip("omegaconf")
    network = {**NETWORK, "n_neurons": "${width}"}
    config = omegaconf.OmegaConf.create({"encoding": ENCODING, "network": network, "width": 16})
    omegaconf.OmegaConf.set_struct(config, True)
    expected = parse_network_model(6, 3, ENCODING, NETWORK)
    assert parse_network_model(6, 3, config.encoding, config.network) == expected


def test_a_stray_key_warns_once_and_has_no_effect():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        for _ in range(3):
            assert levels(3, log2_hash_map_size=10) == levels(3)
    assert [str(warning.message) for warning in seen] == [
        "encoding.log2_hash_map_size is unknown and has no effect;"
        " the nearest known key is 'log2_hashmap_size'"
    ]


@pytest.mark.parametrize(
    ("n_inputs", "config", "message"),
    [
        (0, {}, "n_input_dims is 0, but must be an integer from 1"),
        (3, "HashGrid", "encoding is 'HashGrid', but must be an object"),
        (3, {"otype": "Hash"}, "encoding.otype is 'Hash', but must be one of Grid, HashGrid"),
        (3, {"otype": None}, "encoding.otype is None, but must be one of"),
        (3, {"trained_with": "tcnn"}, "encoding.trained_with is 'tcnn', but must be one of"),
        (3, {"n_bins": 12}, "encoding.n_bins is 12, but must be a power of two"),
        (99, {"n_bins": 1024}, "encoding has 101376 outputs; the limit is 65536"),
        (3, {**IDENTITY, "scale": 1e39}, "encoding.scale is 1e+39, but must be a finite number"),
        (3, {"otype": "Frequency", "n_frequencies": -1}, "encoding.n_frequencies is -1"),
        (3, {**HARMONICS, "degree": 9}, "encoding.degree is 9, but must be an integer from 1 to 8"),
        (2, HARMONICS, "encoding has 2 inputs, but SphericalHarmonics takes 3"),
        (7, {"otype": "NRC"}, "encoding has 7 inputs, but NRC takes at least 8"),
        (8, grid(), "encoding has 8 inputs, but a grid takes 1 to 7"),
        (3, grid(n_levels="16"), "encoding.n_levels is '16', but must be an integer from 1 to 128"),
        (3, grid(n_levels=True), "encoding.n_levels is True"),
        (3, grid(n_levels=float("nan")), "encoding.n_levels is nan"),
        (3, grid(n_features_per_level=3), "n_features_per_level is 3, but must be 1, 2, 4, 8"),
        (3, grid(n_features=8), "encoding.n_features is 8, but must be left out when n_levels"),
        (
            3,
            {"otype": "Grid", "n_grid_features": 7},
            "n_grid_features is 7, but must be a multiple",
        ),
        (3, grid(base_resolution=0), "encoding.base_resolution is 0"),
        (3, grid(per_level_scale=0), "per_level_scale is 0, but must be a finite number above 0"),
        (3, grid(per_level_scale=1e30), "must keep level 2's scale within float32"),
        (3, grid(log2_hashmap_size=2**19), "encoding.log2_hashmap_size is 524288"),
        (3, grid(log2_hashmap_size=31, n_levels=16), "Lower encoding.log2_hashmap_size"),
        (3, grid(interpolation="Quintic"), "must be one of Linear, Nearest, Smoothstep, Cubic"),
        (3, grid(interpolation="Cubic", stochastic_interpolation=True), "be false with Cubic"),
        (3, grid(fixed_point_pos="no"), "fixed_point_pos is 'no', but must be true or false"),
        (3, {"otype": "Composite"}, "encoding.nested is not given, but must be a non-empty list"),
        (3, composite((0, {})), "must give at least one encoding an input"),
        (3, composite({}, {}), "encoding.nested[1].n_dims_to_encode is not given"),
        (3, composite((2, {}), (2, {})), "nested[1].n_dims_to_encode is 2, but must be at most 1"),
        (3, composite({"dims_to_encode_begin": 1}), "because dims_to_encode_begin is in use"),
        (3, composite((1, {}), {}, reduction="Sum"), "equal widths for a Sum, not [16, 32]"),
        (3, composite(composite(grid(hash="md5"))), "encoding.nested[0].nested[0].hash is 'md5'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_encoding_names_its_fault(n_inputs, config, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        fusefield.Encoding(n_inputs, config)


@pytest.mark.parametrize(
    ("n_outputs", "config", "message"),
    [
        (0, {}, "n_output_dims is 0"),
        (3, None, "network is None, but must be an object"),
        (3, {"otype": "ResNet"}, "network.otype is 'ResNet', but must be one of FullyFusedMLP"),
        (3, {"activation": "Mish"}, "network.activation is 'Mish', but must be one of None, ReLU"),
        (3, {"output_activation": None}, "network.output_activation is None"),
        (3, {"n_neurons": 0}, "network.n_neurons is 0"),
        (3, {"n_hidden_layers": -1}, "network.n_hidden_layers is -1"),
        (3, {"n_neurons": 2**16}, "Lower network.n_neurons"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_network_names_its_fault(n_outputs, config, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        fusefield.Network(3, n_outputs, config)


def test_a_configuration_that_contains_itself():
    config = composite()
    config["nested"].append(config)
    with pytest.raises(ConfigError, match="nested more than 32 deep"):
        fusefield.Encoding(3, config)
