"""`trained_with` against small scalar implementations, and what a size mismatch says."""

import itertools
import math

import pytest
import torch

import fusefield
import tinycudann
from recorded_cases import CASES, RECORDED, build, observe

PRIMES = (1, 2654435761, 805459861)
# With 2^16 vertices to an axis, the last level's 32-bit stride wraps to zero.
WRAPPING_GRID = {
    "otype": "HashGrid",
    "n_levels": 4,
    "n_features_per_level": 1,
    "log2_hashmap_size": 16,
    "base_resolution": 16,
    "per_level_scale": 16,
}
TILED_GRID = {**WRAPPING_GRID, "otype": "TiledGrid", "base_resolution": 5, "per_level_scale": 4}


def points(n_rows, n_dims):
    """Multiples of 2^-8, so that positions on a grid are exact."""
    return torch.randint(256, (n_rows, n_dims), generator=torch.Generator().manual_seed(0)) / 256


def index_in_release_1(vertex, resolution, n_entries, is_hash_grid):
    index, stride = 0, 1
    for coordinate in vertex:
        index, stride = index + coordinate * stride, stride * resolution % 2**32
        if stride > n_entries:
            break
    if is_hash_grid and stride > n_entries:
        index = 0
        for coordinate, prime in zip(vertex, PRIMES, strict=True):
            index ^= coordinate * prime
    return index % 2**32 % n_entries


def grid_in_release_1(config, table, x):
    is_hash_grid, base = config["otype"] == "HashGrid", config["base_resolution"]
    features, offset = [], 0
    for level in range(config["n_levels"]):
        resolution = base * config["per_level_scale"] ** level
        n_entries = min(
            resolution**3, 2 ** config["log2_hashmap_size"] if is_hash_grid else base**3
        )
        position = [(resolution - 1) * value + 0.5 for value in x]
        total = 0
        for vertex in itertools.product(*[(int(p), int(p) + 1) for p in position]):
            weight = math.prod(1 - abs(p - v) for p, v in zip(position, vertex, strict=True))
            entry = index_in_release_1(vertex, resolution, n_entries, is_hash_grid)
            total += weight * table[offset + entry]
        features.append(total)
        offset += n_entries
    return features


def check_release_1(config, device):
    x = points(20, 3)
    old, new = (
        fusefield.Encoding(3, {**config, "trained_with": origin}, dtype=torch.float32).to(device)
        for origin in ("tcnn-1", "tcnn-2")
    )
    old.params.data.uniform_(-1, 1)
    new.load_state_dict(old.state_dict())
    table = old.params.tolist()
    expected = torch.tensor([grid_in_release_1(config, table, row) for row in x.tolist()])
    torch.testing.assert_close(old(x.to(device)).cpu(), expected)
    assert (new(x.to(device)).cpu() - expected).abs().max() > 0.1


def oneblob_with_period_32(x, n_bins):
    def kernel_integral(u):
        return min(max(0.5 + 15 / 16 * (u - 2 * u**3 / 3 + u**5 / 5), 0), 1)

    def cumulative(edge):
        return sum(kernel_integral(n_bins * (edge / n_bins - x + shift)) for shift in (-1, 0, 1))

    return [
        cumulative(k - 31 if k % 32 == 31 else k + 1) - cumulative(k) + (k == n_bins - 1)
        for k in range(n_bins)
    ]


def check_oneblob(origin, n_bins, device):
    x, config = points(20, 1), {"otype": "OneBlob", "n_bins": n_bins, "trained_with": origin}
    module = fusefield.Encoding(1, config, dtype=torch.float32).to(device)
    expected = torch.tensor([oneblob_with_period_32(value, n_bins) for (value,) in x.tolist()])
    torch.testing.assert_close(module(x.to(device)).cpu(), expected)


def first_layer_input(encoding, x):
    """Through a single identity matrix."""
    module = fusefield.NetworkWithInputEncoding(3, 16, encoding, {"n_hidden_layers": 0}).cpu()
    module.params.data.copy_(torch.eye(16).flatten())
    return module(x)


@pytest.mark.parametrize("config", [WRAPPING_GRID, TILED_GRID], ids=["hash", "tiled"])
def test_grids_of_release_1(config):
    check_release_1(config, "cpu")


@pytest.mark.parametrize("origin", ["tcnn-1", "tcnn-2"])
@pytest.mark.parametrize("n_bins", [32, 64, 128])
def test_oneblobs_of_the_standard_path(origin, n_bins):
    check_oneblob(origin, n_bins, "cpu")


def test_the_kernels_follow_the_option(any_gpu):
    check_release_1(WRAPPING_GRID, any_gpu.device)
    check_release_1(TILED_GRID, any_gpu.device)
    check_oneblob("tcnn-2", 64, any_gpu.device)


def test_the_recorded_oneblob_with_64_bins(monkeypatch):
    monkeypatch.setenv("FUSEFIELD_TRAINED_WITH", "tcnn-2")
    case = next(case for case in CASES if case["name"] == "oneblob_64")
    outputs = observe(build(tinycudann, case).cpu(), case)["output"]
    assert outputs == pytest.approx(RECORDED["oneblob_64/output"], abs=1e-3)


@pytest.mark.parametrize("origin", ["fusefield", "tcnn-2-jit"])
def test_other_oneblobs_are_true_distributions(origin):
    bins = fusefield.Encoding(1, {"n_bins": 64, "trained_with": origin}).cpu()(points(20, 1))
    assert bins.min() > -1e-6
    torch.testing.assert_close(bins.sum(1), torch.ones(20))


@pytest.mark.parametrize("origin", ["fusefield", "tcnn-1", "tcnn-2", "tcnn-2-jit"])
def test_padding_under_jit(origin):
    x, jit = points(5, 3), origin == "tcnn-2-jit"
    u, v, w = (2 * x - 1).T
    harmonics = torch.stack([0 * u + 0.28209479, *(0.48860251 * t for t in (-v, w, -u))], dim=1)
    parts = [harmonics, torch.ones(5, 12)]
    config = {"otype": "SphericalHarmonics", "degree": 2, "trained_with": origin}
    expected = torch.cat(parts if jit else parts[::-1], dim=1)
    torch.testing.assert_close(first_layer_input(config, x), expected)

    nested = [{"otype": "Identity", "n_dims_to_encode": 2}, {"otype": "Empty"}]
    config = {"otype": "Composite", "nested": nested, "trained_with": origin}
    expected = torch.cat([x[:, :2], torch.full((5, 14), 0.0 if jit else 1.0)], dim=1)
    torch.testing.assert_close(first_layer_input(config, x), expected)


def test_the_environment_is_only_a_default_and_only_for_tinycudann(monkeypatch):
    config = dict(TILED_GRID)
    current = fusefield.Encoding(3, config)._spec
    old = fusefield.Encoding(3, {**config, "trained_with": "tcnn-1"})._spec
    monkeypatch.setenv("FUSEFIELD_TRAINED_WITH", "tcnn-1")
    assert tinycudann.Encoding(3, config)._spec == old != current
    assert config == TILED_GRID
    assert tinycudann.Encoding(3, {**config, "trained_with": "tcnn-2"})._spec == current
    assert fusefield.Encoding(3, config)._spec == current
    monkeypatch.setenv("FUSEFIELD_TRAINED_WITH", "1.7")
    with pytest.raises(fusefield.ConfigError, match="FUSEFIELD_TRAINED_WITH is '1.7', .* tcnn-1"):
        tinycudann.Encoding(3, config)


def field(n_outputs=3, **changes):
    grid = {"otype": "HashGrid", "n_levels": 5, "log2_hashmap_size": 11, "base_resolution": 5}
    grid |= {"n_features_per_level": 2, "per_level_scale": 1.5}
    network = {"otype": "CutlassMLP", "n_neurons": 32, "n_hidden_layers": 1}
    configs = [{key: changes.get(key, c[key]) for key in c} for c in (grid, network)]
    return torch.nn.Sequential(fusefield.NetworkWithInputEncoding(3, n_outputs, *configs))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"log2_hashmap_size": 9}, "log2_hashmap_size 9"),
        ({"log2_hashmap_size": 19}, "log2_hashmap_size 15 or more"),
        ({"n_features_per_level": 1}, "n_features_per_level 1"),
        ({"n_levels": 3}, "n_levels 3"),
        ({"per_level_scale": 1.3}, "another per_level_scale"),
        ({"n_neurons": 128}, "n_neurons 128"),
        ({"n_hidden_layers": 4}, "n_hidden_layers 4"),
        ({"n_outputs": 17}, "another number of inputs or outputs"),
    ],
)
def test_a_size_mismatch_names_its_likely_cause(changes, cause):
    source, target = field(**changes), field()
    before = target[0].params.detach().clone()
    sizes = f"has {len(before):,} parameters, but {len(source[0].params):,} were stored"
    with pytest.raises(RuntimeError, match=f"0.params: this model {sizes}.*{cause}"):
        target.load_state_dict(source.state_dict())
    assert torch.equal(target[0].params, before)


def test_a_checkpoint_padded_to_multiples_of_8_is_recognised():
    target = fusefield.Network(3, 3, {"otype": "CutlassMLP", "n_neurons": 64, "n_hidden_layers": 2})
    with pytest.raises(RuntimeError, match="before 1.6, whose CutlassMLP pads to multiples of 8"):
        target.load_state_dict({"params": torch.zeros(64 * 8 + 64 * 64 + 8 * 64)})
