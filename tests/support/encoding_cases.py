"""Encodings and grids that between them reach every branch of the kernels."""

from comparing import grid, random


def part(config, count, begin=None):
    start = {} if begin is None else {"dims_to_encode_begin": begin}
    return {**config, "n_dims_to_encode": count, **start}


def composite(*nested, reduction="Concatenation"):
    return {"otype": "Composite", "reduction": reduction, "nested": list(nested)}


FREQUENCY = {"otype": "Frequency", "n_frequencies": 2}
HARMONICS = {"otype": "SphericalHarmonics", "degree": 3}
ODD_TABLE = grid(otype="TiledGrid", n_levels=1, base_resolution=3, n_features_per_level=1)
FOURIER = {"otype": "Fourier", "n_frequencies": 9, "scale": 4}
ENCODINGS = {
    "identity": (5, {"otype": "Identity", "scale": 2.5, "offset": -1}),
    "frequency": (3, {"otype": "Frequency", "n_frequencies": 12}),
    "fourier": (3, FOURIER),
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
            {**FOURIER, "dims": [3, 1]},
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


# Dense and hashed levels, both small enough for shared memory and not.
MIXED = grid(n_levels=5, log2_hashmap_size=16, base_resolution=6, per_level_scale=2.0)
VARIANTS = {
    "one_feature": (3, {**MIXED, "n_features_per_level": 1}),
    "four_features": (2, {**MIXED, "n_features_per_level": 4, "per_level_scale": 6}),
    "eight_features": (3, {**MIXED, "n_features_per_level": 8, "n_levels": 4}),
    "nearest": (3, {**MIXED, "interpolation": "Nearest"}),
    "smoothstep": (3, {**MIXED, "interpolation": "Smoothstep"}),
    "bounded": (3, {**MIXED, "bounds": [[-1, 0, 0.25], [2, 0.7, 1]], "hash": "Prime"}),
    "dense": (3, {**MIXED, "otype": "DenseGrid", "n_levels": 4}),
    "tiled_odd": (3, grid(otype="TiledGrid", base_resolution=35, n_features_per_level=1)),
    "one_axis": (1, {**MIXED, "per_level_scale": 12}),
    "four_axes": (4, MIXED),
    "seven_axes": (7, {**MIXED, "n_levels": 2, "base_resolution": 3}),
    "prime": (3, {**MIXED, "hash": "Prime"}),
    "reversed_prime": (2, {**MIXED, "hash": "ReversedPrime", "per_level_scale": 4}),
    "base_convert": (3, {**MIXED, "hash": "BaseConvert"}),
    "rng": (3, {**MIXED, "hash": "Rng"}),
    "stochastic": (3, {**MIXED, "stochastic_interpolation": True}),
    "release_1": (3, {**MIXED, "n_levels": 3, "per_level_scale": 105, "trained_with": "tcnn-1"}),
    "many_levels": (3, {**MIXED, "n_levels": 36, "base_resolution": 12, "per_level_scale": 1.06}),
    "shared_bins": (3, grid(n_levels=1, base_resolution=300, log2_hashmap_size=22)),
}


def factors(*dims, **keys):
    """Planes and lines that multiply each other. Input 2 has its own resolution, and keeps it."""
    shared = {"otype": "DenseGrid", "n_levels": 2, "align_corners": True} | keys
    grids = [
        {"dims": each, "base_resolution": [7 if i == 2 else 70 for i in each]}
        | {"per_level_scale": [1 if i == 2 else 3 for i in each]}
        | shared
        for each in dims
    ]
    return composite(*grids, reduction="Product")


# Those that only the general kernels serve.
UNEVEN = {**MIXED, "n_levels": 4, "base_resolution": [6, 3, 10], "per_level_scale": [2, 3, 2.5]}
SPLINES = {
    "uneven": (3, UNEVEN),
    "cubic": (3, {**MIXED, "n_levels": 4, "interpolation": "Cubic", "per_level_scale": 2.2}),
    "cubic_line": (1, {**MIXED, "interpolation": "Cubic", "per_level_scale": 12, "hash": "Prime"}),
    "cubic_aligned": (2, grid(interpolation="Cubic", align_corners=True, n_features_per_level=1)),
    "cubic_five_axes": (5, grid(interpolation="Cubic", n_levels=2, log2_hashmap_size=16)),
    "nearest_aligned": (3, {**UNEVEN, "interpolation": "Nearest", "align_corners": True}),
    "smooth_bounded": (
        3,
        {**UNEVEN, "interpolation": "Smoothstep", "bounds": [[-1, 0, 0.25], [2, 0.7, 1]]},
    ),
    "stochastic_uneven": (3, {**UNEVEN, "stochastic_interpolation": True}),
    "tiled_uneven": (2, grid(otype="TiledGrid", base_resolution=[35, 3], n_features_per_level=1)),
    "wide": (2, {**MIXED, "n_levels": 3, "n_features_per_level": 16, "per_level_scale": 7}),
    "wide_misaligned": (3, composite(part(ODD_TABLE, 1), grid(n_features_per_level=32))),
    "planes": (3, factors([0, 1], [0, 2], [2, 1], n_features_per_level=32)),
    "planes_beside_a_grid": (
        4,
        composite(
            {**factors([1, 0], [2], n_features_per_level=1, n_levels=1), "dims": [3, 1, 0]},
            {**grid(), "dims": [2, 0]},
        ),
    ),
    "many_planes": (3, factors(*[[0], [2], [1, 2]] * 2, n_levels=6, per_level_scale=1.1)),
}
