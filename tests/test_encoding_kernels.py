"""Encodings without parameters and Composites on the kernels, alone and inside a network."""

import random as python_random

import pytest
import torch

from comparing import build, check, emulate_only_if, grid, mlp, random
from fusefield.specs.grid import HASHES, INTERPOLATIONS
from fusefield.specs.network import ACTIVATIONS


def part(config, count, begin=None):
    start = {} if begin is None else {"dims_to_encode_begin": begin}
    return {**config, "n_dims_to_encode": count, **start}


def composite(*nested, reduction="Concatenation"):
    return {"otype": "Composite", "reduction": reduction, "nested": list(nested)}


FREQUENCY = {"otype": "Frequency", "n_frequencies": 2}
HARMONICS = {"otype": "SphericalHarmonics", "degree": 3}
ODD_TABLE = grid(otype="TiledGrid", n_levels=1, base_resolution=3, n_features_per_level=1)
ENCODINGS = {
    "identity": (5, {"otype": "Identity", "scale": 2.5, "offset": -1}),
    "frequency": (3, {"otype": "Frequency", "n_frequencies": 12}),
    "triangle_wave": (3, {"otype": "TriangleWave", "n_frequencies": 5}),
    "oneblob_1": (3, {"otype": "OneBlob", "n_bins": 1}),
    "oneblob_2": (3, {"otype": "OneBlob", "n_bins": 2}),
    "oneblob_64": (2, {"otype": "OneBlob", "n_bins": 64}),
    "oneblob_faulty": (1, {"otype": "OneBlob", "n_bins": 64, "trained_with": "tcnn-2"}),
    "oneblob_open": (2, {"otype": "OneBlob", "n_bins": 8, "trained_with": "tcnn-2-jit"}),
    "harmonics_3": (3, HARMONICS),
    "harmonics_8": (3, {"otype": "SphericalHarmonics", "degree": 8}),
    "nrc": (10, {"otype": "NRC", "n_frequencies": 4}),
    "aligned": (
        10,
        composite(
            part({"otype": "Identity"}, 3),
            part(grid(n_features_per_level=4), 3),
            part({"otype": "Empty"}, 1),
            HARMONICS,
        ),
    ),
    "leading_grid": (3, composite(part(grid(n_levels=3, n_features_per_level=4), 2), FREQUENCY)),
    "include_input": (3, grid(include_input=True, n_features_per_level=4)),
    "chosen_dims": (
        4,
        composite(
            {**grid(interpolation="Smoothstep"), "dims": [3, 0]},
            {**FREQUENCY, "dims": [0, 2]},
            {**HARMONICS, "dims": [2, 1, 3]},
        ),
    ),
    "misaligned_tables": (3, composite(part(ODD_TABLE, 1), grid(n_features_per_level=4))),
    "overlapping_sum": (3, composite(part(grid(), 2, 0), part(grid(), 2, 1), reduction="Sum")),
    "nested_product": (
        5,
        composite(
            part(FREQUENCY, 1),
            composite(
                part(grid(), 2, 0), part(grid(), 2, 1), part(FREQUENCY, 2, 0), reduction="Product"
            ),
        ),
    ),
}


def inputs(gpu, n_inputs, low=0.0, high=1.0):
    # Few enough bits that float32 and float64 agree on which side of a kink an input lies.
    x = random(gpu, 131 if gpu.emulated else 20_001, n_inputs, low=low, high=high)
    return ((x * 2**14).floor() + 0.5) / 2**14


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ENCODINGS)
def test_standalone(any_gpu, name, dtype):
    in_16_bits = "frequency", "nrc", "aligned", "leading_grid"
    emulate_only_if(any_gpu, dtype is torch.float32 or name in in_16_bits)
    n_inputs, config = ENCODINGS[name]
    module = build(any_gpu, n_inputs, config, dtype=dtype)
    check(any_gpu, module, inputs(any_gpu, n_inputs))
    if (name, dtype) != ("harmonics_8", torch.float16):  # which would overflow out there
        check(any_gpu, module, inputs(any_gpu, n_inputs, -1.5, 2.5))


@pytest.mark.parametrize("name", ENCODINGS)
def test_inside_a_network(any_gpu, name):
    emulated = "oneblob_64", "nrc", "aligned", "include_input", "overlapping_sum", "nested_product"
    emulate_only_if(any_gpu, name in emulated)
    n_inputs, config = ENCODINGS[name]
    check(any_gpu, build(any_gpu, n_inputs, config, mlp(32, 1)), inputs(any_gpu, n_inputs))


def random_encoding(draw, n_inputs, depth):
    kinds = ["Identity", "Frequency", "TriangleWave", "OneBlob", "Grid", "Grid"]
    kinds += ["SphericalHarmonics"] * (n_inputs == 3) + ["Composite"] * (6 - 3 * depth)
    kind = draw.choice(kinds)
    if kind == "Composite":
        reduction = draw.choice(["Concatenation", "Concatenation", "Sum", "Product"])
        nested = []
        for _ in range(draw.randint(2, 3)):
            if not nested or reduction == "Concatenation":  # the others need equal widths
                count = draw.randint(1, n_inputs)
                child = random_encoding(draw, count, depth + 1)
            nested.append(part(child, count, draw.randint(0, n_inputs - count)))
        return composite(*nested, reduction=reduction)
    if kind == "Grid":
        return grid(
            type=draw.choice(["Hash", "Hash", "Tiled", "Dense"]),
            n_levels=draw.randint(1, 3),
            n_features_per_level=draw.choice([1, 2, 4, 8]),
            base_resolution=draw.randint(2, 5),
            log2_hashmap_size=draw.randint(2, 16),
            interpolation=draw.choice(INTERPOLATIONS),
            hash=draw.choice(HASHES),
        )
    keys = {
        "Identity": {"scale": draw.choice([1, -0.5]), "offset": draw.choice([0, 0.25])},
        "OneBlob": {"n_bins": 2 ** draw.randint(0, 4)},
        "SphericalHarmonics": {"degree": draw.randint(1, 5)},
    }
    return {"otype": kind, **keys.get(kind, {"n_frequencies": draw.randint(1, 5)})}


@pytest.mark.parametrize("seed", range(40))
def test_random_configurations(any_gpu, seed):
    emulate_only_if(any_gpu, seed < 4)
    draw = python_random.Random(seed)
    n_inputs = draw.randint(1, 4)
    encoding = random_encoding(draw, n_inputs, 0)
    if seed % 2:
        module = build(any_gpu, n_inputs, encoding, dtype=draw.choice([torch.half, torch.float]))
    else:
        hidden = draw.choice([name for name in ACTIVATIONS if name != "Exponential"])
        network = mlp(16 * draw.randint(1, 8), draw.randint(1, 4), hidden, draw.choice(ACTIVATIONS))
        module = build(any_gpu, n_inputs, encoding, network, draw.choice([1, 3, 16, 20, 70]))
    check(any_gpu, module, inputs(any_gpu, n_inputs))


@pytest.mark.parametrize("n_bins", [8, 64])
def test_a_nan_input_fills_all_its_bins_and_no_others(any_gpu, n_bins):
    module = build(any_gpu, 2, {"otype": "OneBlob", "n_bins": n_bins})
    outputs = module(torch.tensor([[torch.nan, 0.3]], device=any_gpu.device))
    assert outputs[0].isnan().tolist() == [True] * n_bins + [False] * n_bins
