"""Standalone grids on the kernels."""

import pytest
import torch

from comparing import (
    assert_params_close,
    build,
    by_kernels,
    by_reference,
    check,
    emulate_only_if,
    grid,
    mlp,
    random,
    skip_if_emulated,
)
from encoding_cases import MIXED, SPLINES, VARIANTS
from fusefield import backend
from fusefield.cuda.encodings import grid as grid_planner
from fusefield.cuda.encodings import grid_gradient
from fusefield.cuda.fused import passes
from fusefield.cuda.planning import schedule, tuning
from fusefield.cuda.planning.workspace import Workspace
from fusefield.cuda.updates import reduction


@pytest.fixture(autouse=True, params=["scanned", "scattered"])
def strategy(request, monkeypatch):
    """Either way serves any batch, whichever its size would choose."""
    monkeypatch.setattr(grid_gradient, "scan_pays", lambda *_: request.param == "scanned")
    return request.param


@pytest.fixture
def staged(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_LOOKUPS_TO_STAGE", 0)


def backward_kernels(gpu, module, capacity):
    work = Workspace(module._spec, torch.float16, gpu.runtime.limits, capacity)
    return [launch.file for launch in passes.backward(work, torch.float16, (False, True))]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("n_samples", [0, 1, 127, 129, 100_003])
def test_batch_sizes(gpu, n_samples, dtype):
    if n_samples > 1000:
        skip_if_emulated(gpu)
    emulate_only_if(gpu, gpu.runtime.limits.arch == 90 or dtype is torch.float16)
    check(gpu, build(gpu, 3, MIXED, dtype=dtype), n_samples)


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(any_gpu, name, staged, strategy):
    scanned = "one_feature", "nearest", "tiled_odd", "four_axes", "stochastic", "bounded"
    like_others = "dense", "prime", "reversed_prime", "base_convert", "rng", "release_1"
    is_chosen = name in scanned if strategy == "scanned" else name not in like_others
    emulate_only_if(any_gpu, is_chosen)
    module = build(any_gpu, *VARIANTS[name])
    check(any_gpu, module, 131 if any_gpu.emulated else 3001)


@pytest.mark.parametrize("n_features", [1, 4, 8])
def test_float32_features(any_gpu, n_features, staged):
    emulate_only_if(any_gpu, n_features == 8)
    config = {**MIXED, "n_levels": 4, "n_features_per_level": n_features}
    check(any_gpu, build(any_gpu, 3, config, dtype=torch.float32), 300)


def test_bfloat16(any_gpu, staged):
    check(any_gpu, build(any_gpu, 3, MIXED, dtype=torch.bfloat16), 300)


@pytest.mark.parametrize("count", [0, 1, 4])
def test_inactive_levels(any_gpu, count, staged):
    module = build(any_gpu, 3, MIXED)
    module.active_levels = count
    assert not check(any_gpu, module, 300)[0][:, 2 * count :].any()


def test_fixed_point_positions(any_gpu):
    module = build(any_gpu, 3, {**MIXED, "fixed_point_pos": True}, dtype=torch.float32)
    bits = torch.randint(-(2**31), 2**31, (300, 3), generator=torch.Generator().manual_seed(0))
    bits[:3] = torch.tensor([0, -1, 2**31 - 1])[:, None]
    check(any_gpu, module, bits.int().view(torch.float32).to(any_gpu.device))


def test_staging_does_not_change_a_bit(any_gpu, monkeypatch):
    x = random(any_gpu, 333, 3)
    direct = build(any_gpu, 3, MIXED)(x)
    monkeypatch.setattr(tuning, "MIN_LOOKUPS_TO_STAGE", 0)
    assert torch.equal(build(any_gpu, 3, MIXED)(x), direct)


def test_outside_the_unit_cube(any_gpu, staged):
    check(any_gpu, build(any_gpu, 3, MIXED), random(any_gpu, 1500, 3, low=-3, high=4))


def test_pairs_that_all_straddle_slices(any_gpu):
    x = random(any_gpu, 1100, 3)
    x[:, 0] = -0.75 / 95  # cell -1 of the finest level, whose neighbour is cell 0
    check(any_gpu, build(any_gpu, 3, MIXED), x)


def test_wild_coordinates_leave_other_samples_alone(any_gpu, staged):
    module = build(any_gpu, 3, MIXED)
    x = random(any_gpu, 200, 3)
    wild = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 2.0**31, -(2.0**24)])
    x[:49, :2] = torch.cartesian_prod(wild, wild).to(x.device)
    upstream = torch.ones(200, module.n_output_dims, dtype=torch.float16, device=x.device)
    got, want = by_kernels(module, x, upstream), by_kernels(module, x[49:], upstream[49:])
    assert torch.equal(got[0][49:], want[0])
    assert torch.equal(got[1][49:], want[1])


def along_rays(gpu, n_samples, n_inputs, length):
    """With 50 samples on each, and lengths that fall to a quarter, so that sources differ."""
    n_rays = -(-n_samples // 50)
    start, toward = random(gpu, 2, n_rays, 1, n_inputs, low=-0.1, high=1.1)
    lengths = torch.linspace(length, length / 4, n_rays, device=gpu.device)[:, None, None]
    steps = torch.linspace(0, 1, 50, device=gpu.device)[:, None]
    return torch.lerp(start, toward, lengths * steps).flatten(0, 1)[:n_samples]


ALONG_RAYS = {name: VARIANTS[name] for name in ("one_feature", "four_features", "smoothstep")}
ALONG_RAYS |= {name: VARIANTS[name] for name in ("prime", "one_axis", "many_levels", "shared_bins")}
ALONG_RAYS |= {name: SPLINES[name] for name in ("uneven", "cubic_line")}


@pytest.mark.parametrize("name", ALONG_RAYS)
@pytest.mark.parametrize("strategy", ["scattered"], indirect=True)
def test_neighbours_along_rays(any_gpu, name):
    emulate_only_if(any_gpu, name in ("smoothstep", "prime", "four_features"))
    n_inputs, config = ALONG_RAYS[name]
    module = build(any_gpu, n_inputs, config)
    length = 0.5 / (1 if n_inputs == 3 and name != "shared_bins" else 10 ** (4 - n_inputs))
    x = along_rays(any_gpu, 3111 if any_gpu.emulated else 50_111, n_inputs, length)
    first, second = check(any_gpu, module, x), check(any_gpu, module, x)
    assert all(map(torch.equal, first, second)), "two runs differ"


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("strategy", ["scattered"], indirect=True)
def test_more_stretches_than_the_guess_expects(any_gpu, dtype):
    x = along_rays(any_gpu, 2048, 3, 0.05)
    x[512:1024] = random(any_gpu, 512, 3)  # the guess looks at each source's first half
    check(any_gpu, build(any_gpu, 3, MIXED, dtype=dtype), x)


@pytest.mark.parametrize("strategy", ["scattered"], indirect=True)
def test_stretches_whose_pairs_all_straddle_slices(any_gpu):
    x = random(any_gpu, 550, 3).repeat_interleave(2, 0)
    x[:, 0] = -0.75 / 95
    check(any_gpu, build(any_gpu, 3, MIXED), x)


@pytest.mark.parametrize("name", ["hashed", "prime", "dense"])
@pytest.mark.parametrize("strategy", ["scattered"], indirect=True)
def test_levels_that_are_summed_in_halves(gpu, monkeypatch, name):
    monkeypatch.setattr(tuning, "MIN_SAMPLES_TO_HALVE", 0)
    most = gpu.runtime.limits.shared_bytes // 6
    sizes = dict(n_levels=2, per_level_scale=1.02, log2_hashmap_size=most.bit_length())
    config = grid(
        **sizes, base_resolution=300, hash="Prime" if name == "prime" else "CoherentPrime"
    )
    if name == "dense":
        config |= dict(otype="DenseGrid", base_resolution=round((1.4 * most) ** (1 / 3)))
    module = build(gpu, 3, config)
    assert "grid_bin" not in backward_kernels(gpu, module, 2**15)
    x = torch.cat([random(gpu, 300, 3, low=-2, high=3), along_rays(gpu, 301, 3, 0.1)])
    check(gpu, module, x)


@pytest.mark.parametrize("n_features", [1, 2, 8])
def test_tables_that_are_staged_in_part(gpu, monkeypatch, n_features):
    emulate_only_if(gpu, n_features == 2)
    log2_size = (gpu.runtime.limits.shared_bytes // (2 * n_features)).bit_length()
    config = grid(base_resolution=20, log2_hashmap_size=log2_size, n_features_per_level=n_features)
    x = random(gpu, 333, 3)
    direct = build(gpu, 3, config)(x)
    monkeypatch.setattr(tuning, "MIN_LOOKUPS_TO_STAGE", 0)
    module = build(gpu, 3, config)
    work = Workspace(module._spec, torch.float16, gpu.runtime.limits, 384)
    assert "grid_gather" not in [launch.file for launch in passes.infer(work, torch.float16)]
    assert torch.equal(module(x), direct)


@pytest.mark.parametrize("sign", [1, -1])
def test_all_samples_in_one_cell(any_gpu, sign):
    n = 2100 if any_gpu.emulated else schedule.MAX_GRID_SAMPLES
    module = build(any_gpu, 3, MIXED)
    upstream = sign * random(any_gpu, n, module.n_output_dims, low=1.9, high=1.99).half()
    check(any_gpu, module, random(any_gpu, n, 3, low=0.4, high=0.4001), upstream)


@pytest.mark.parametrize("strategy", ["scattered"], indirect=True)
def test_a_whole_chunk_of_the_largest_terms_on_one_vertex(any_gpu):
    """float16 records round these gradients up to the next power of two."""
    skip_if_emulated(any_gpu)
    n, config = schedule.MAX_GRID_SAMPLES, grid(n_levels=1, base_resolution=129)
    module = build(any_gpu, 3, config | dict(log2_hashmap_size=19))
    x = torch.full((n, 3), 10.5 / 128, device=any_gpu.device)
    upstream = torch.full((n, 2), 1.99999, device=any_gpu.device)
    params = module.params.detach()
    kernels = backend.choose_kernels(module._spec, torch.float16, x.device)
    gradient = kernels.backward(x, params, upstream, [], (False, True), 0)[1]
    assert gradient[gradient != 0].tolist() == pytest.approx([1.99999 * n] * 2, rel=1e-3)


@pytest.mark.parametrize("n_features", [1, 2, 4, 8])
@pytest.mark.parametrize("alignment", [1, 2, 4])
def test_wrapping_sums_in_tables_of_any_alignment(any_gpu, alignment, n_features, strategy):
    is_chosen = (alignment, n_features) in [(1, 4), (2, 1), (2, 8)] and strategy == "scanned"
    emulate_only_if(any_gpu, is_chosen)
    shift = grid(
        otype="TiledGrid", n_levels=1, n_features_per_level=1, base_resolution=4 + alignment
    )
    shifted = {**MIXED, "n_levels": 4, "n_features_per_level": n_features}
    nested = [{**shift, "dims": [0]}, {**shifted, "dims": [0, 1, 2]}]
    module = build(any_gpu, 3, {"otype": "Composite", "nested": nested})
    spec = module._spec
    assert grid_planner.table_alignment(spec, spec.grids[1]) == alignment
    n, width = 600, module.n_output_dims
    signs = random(any_gpu, 1, width, low=-1).sign()
    upstream = (signs * random(any_gpu, n, width, low=1.9, high=1.99)).half()
    check(any_gpu, module, random(any_gpu, n, 3, low=0.4, high=0.4001), upstream)


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1e3, 1e20])
def test_any_gradient_scale(any_gpu, scale):
    module = build(any_gpu, 3, MIXED, dtype=torch.float32)
    check(any_gpu, module, 300, scale * random(any_gpu, 300, module.n_output_dims, low=-1))


def test_small_gradients_beside_large_ones(any_gpu):
    module = build(any_gpu, 3, MIXED, dtype=torch.float32)
    x, upstream = random(any_gpu, 200, 3), random(any_gpu, 200, module.n_output_dims, low=-1)
    touched_by_large = by_reference(module, x[:5], upstream[:5])[2] != 0
    upstream[5:] *= 2.0**-16
    got, want = by_kernels(module, x, upstream)[2], by_reference(module, x, upstream)[2]
    assert_params_close(module._spec, got * ~touched_by_large, want * ~touched_by_large, 0.01)


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("level", [0, 4])
def test_non_finite_upstream_comes_through(any_gpu, poison, level):
    module = build(any_gpu, 3, MIXED)
    x, upstream = random(any_gpu, 200, 3), random(any_gpu, 200, module.n_output_dims).half()
    upstream[77, 2 * level] = poison
    got, want = by_kernels(module, x, upstream)[2], by_reference(module, x, upstream)[2]
    assert not want.isfinite().all()
    assert not got[~want.isfinite()].isfinite().any()


@pytest.mark.parametrize("n_samples", [100, 2100], ids=["one_source", "three_sources"])
@pytest.mark.parametrize("strategy", ["scattered"], indirect=True)
def test_binning_reduces_partial_sums_as_their_own_launch_would(any_gpu, monkeypatch, n_samples):
    def gradient(has_own_launch):
        module = build(any_gpu, 3, MIXED, mlp(16, 1, bias=True))
        assert ("reduce_gradient" in backward_kernels(any_gpu, module, 4096)) == has_own_launch
        return check(any_gpu, module, n_samples)[2]

    lent = gradient(has_own_launch=False)
    monkeypatch.setattr(reduction, "_MAX_LENT_SUMS", 0)
    assert torch.equal(gradient(has_own_launch=True), lent)


@pytest.mark.parametrize("name", ["one_feature", "eight_features", "nearest", "stochastic"])
@pytest.mark.parametrize("strategy", ["scattered"], indirect=True)
def test_small_batches_sort_small_levels_too(any_gpu, name):
    emulate_only_if(any_gpu, name == "one_feature")
    n_inputs, config = VARIANTS[name]
    module = build(any_gpu, n_inputs, {**config, "base_resolution": 16, "n_levels": 3}, mlp(16, 1))
    assert "grid_scatter" in backward_kernels(any_gpu, module, 2**15)
    assert "grid_scatter" not in backward_kernels(any_gpu, module, 2**14)
    check(any_gpu, module, 1100 if any_gpu.emulated else 2**14)


def test_chunks_add_up(any_gpu, monkeypatch):
    monkeypatch.setattr(schedule, "MAX_GRID_SAMPLES", 128)
    check(any_gpu, build(any_gpu, *VARIANTS["stochastic"]), 300)


@pytest.mark.parametrize("n_axes, log2_size, growth", [(2, 15, 1.5), (3, 19, 1.3819)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_full_size(any_gpu, n_axes, log2_size, growth, dtype):
    skip_if_emulated(any_gpu)
    config = grid(
        n_levels=16, base_resolution=16, log2_hashmap_size=log2_size, per_level_scale=growth
    )
    module = build(any_gpu, n_axes, config, dtype=dtype)
    first, second = check(any_gpu, module, 2**18), check(any_gpu, module, 2**18)
    assert all(map(torch.equal, first, second)), "two runs differ"
