"""Small models that together use every encoding and every key that tiny-cuda-nn lacks."""

import torch

import fusefield
from comparing import grid, mlp


def composite(*nested, reduction="Concatenation"):
    return {"otype": "Composite", "reduction": reduction, "nested": list(nested)}


def tiny_grid(**changes):
    return grid(**{"n_levels": 2, "log2_hashmap_size": 5, "base_resolution": 3} | changes)


def planes(reduction, **keys):
    nested = [tiny_grid(dims=dims, n_levels=1, **keys) for dims in ([0, 1], [2, 0], [1, 2])]
    return composite(*nested, reduction=reduction)


FREQUENCY = {"otype": "Frequency", "n_frequencies": 2}
HARMONICS = {"otype": "SphericalHarmonics", "degree": 4}
ATTENTION = {"otype": "Attention", "n_latents": 5, "n_heads": 2, "head_size": 3}
BOX = [[-1, -2, 0], [1, 3, 0.75]]
ENCODINGS = {
    "identity": (3, {"otype": "Identity", "scale": 2.5, "offset": -1}),
    "frequency": (2, FREQUENCY),
    "fourier": (3, {"otype": "Fourier", "n_frequencies": 3, "scale": 1}),
    "triangle_wave": (2, {"otype": "TriangleWave", "n_frequencies": 3}),
    "oneblob": (2, {"otype": "OneBlob", "n_bins": 4}),
    "harmonics": (3, HARMONICS | {"degree": 3}),
    "nrc": (9, {"otype": "NRC", "n_frequencies": 2, "n_bins": 2}),
    "hash_grid": (3, tiny_grid()),
    "smooth_dense_grid": (2, tiny_grid(type="Dense", interpolation="Smoothstep")),
    "tiled_grid": (2, tiny_grid(type="Tiled", n_features_per_level=1)),
    "aligned_uneven_grid": (2, tiny_grid(base_resolution=[3, 5], align_corners=True)),
    "nearest_grid": (2, tiny_grid(interpolation="Nearest")),
    "bounded_grid_with_input": (3, tiny_grid(bounds=BOX, include_input=True)),
    "concatenation": (
        5,
        composite(
            {"otype": "Identity", "dims": [4]},
            tiny_grid(dims=[3, 0], n_features_per_level=4, n_levels=1),
            HARMONICS | {"dims": [2, 1, 0]},
            {"otype": "Empty", "dims": [1]},
        ),
    ),
    "attention": (2, ATTENTION | {"nested": FREQUENCY}),
    "attention_among_grids": (
        3,
        composite(
            tiny_grid(dims=[1], n_levels=1, n_features_per_level=1),
            ATTENTION | {"dims": [2, 0], "top_k": 3, "nested": tiny_grid(include_input=True)},
            tiny_grid(dims=[0, 1], n_levels=1),
        ),
    ),
    "sum": (3, planes("Sum")),
    "product": (3, planes("Product")),
    "padded_sum": (2, composite(FREQUENCY | {"dims": [1]}, tiny_grid(dims=[0]), reduction="Sum")),
}
NETWORKS = {
    "plain": mlp(16, 1, "Tanh"),
    "linear": mlp(16, 0, output_activation="Sigmoid") | {"bias": True},
    "skips": mlp(8, 2, "SiLU", "Exponential") | {"skip_connections": [0, 2], "bias": True},
    "skip_without_bias": mlp(8, 2, "Squareplus") | {"skip_connections": [1]},
    "siren": mlp(16, 2, "Sine", "Sine") | {"sine_frequency": 7.5, "bias": True},
    "softplus": mlp(16, 2, "Softplus") | {"softplus_beta": 3, "bias": True},
    "rectifiers": mlp(16, 2, "LeakyReLU", "ReLU"),
}
CASES = [(name, None) for name in ENCODINGS] + [(name, "skips") for name in ENCODINGS]
CASES += [(name, net) for name in ("identity", "bounded_grid_with_input") for net in NETWORKS]
CASES = list(dict.fromkeys(CASES))


def build(encoding, network=None, package=fusefield):
    """On the CPU, with tables and biases that matter. Takes names or configurations."""
    n_inputs, config = ENCODINGS[encoding] if isinstance(encoding, str) else encoding
    network = NETWORKS[network] if isinstance(network, str) else network
    if network:
        model = package.NetworkWithInputEncoding(n_inputs, 3, config, network)
    else:
        model = package.Encoding(n_inputs, config)
    n_weights = sum(rows * columns for rows, columns in model._spec.matrices)
    model.cpu().params.data[n_weights:].uniform_(-1, 1, generator=torch.Generator().manual_seed(1))
    return model


def points(model, count=20):
    draws = torch.rand(count, model.n_input_dims, generator=torch.Generator().manual_seed(2))
    return (1.4 * draws - 0.2).to(model.params)
