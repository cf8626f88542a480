"""Encodings without parameters and Composites on the kernels, alone and inside a network."""

import random as python_random

import pytest
import torch

from comparing import build, check, emulate_only_if, grid, mlp
from encoding_cases import ENCODINGS, composite, inputs, part
from fusefield.specs.activations import ACTIVATIONS
from fusefield.specs.grid import HASHES, INTERPOLATIONS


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
        network = mlp(
            16 * draw.randint(1, 8), draw.randint(1, 4), hidden, draw.choice(list(ACTIVATIONS))
        )
        module = build(any_gpu, n_inputs, encoding, network, draw.choice([1, 3, 16, 20, 70]))
    check(any_gpu, module, inputs(any_gpu, n_inputs))


@pytest.mark.parametrize("n_bins", [8, 64])
def test_a_nan_input_fills_all_its_bins_and_no_others(any_gpu, n_bins):
    module = build(any_gpu, 2, {"otype": "OneBlob", "n_bins": n_bins})
    outputs = module(torch.tensor([[torch.nan, 0.3]], device=any_gpu.device))
    assert outputs[0].isnan().tolist() == [True] * n_bins + [False] * n_bins
