"""Matrix products in every precision, tile width and layout, against float64."""

import pytest
import torch

from comparing import assert_close, random, relative_error
from fusefield.cuda.device import Device
from fusefield.cuda.launch import NULL, Slot
from fusefield.cuda.layered.gemm import WIDTHS, Epilogue, Gemm, _tile_width, padded
from fusefield.cuda.layered.layers import plain_activation, unscale
from fusefield.cuda.planning.schedule import capacity_for
from precisions import PRECISIONS, every_precision

A, B, C, N_SAMPLES, SCALE = map(Slot, range(5))

# None fills its tiles. Between them they are odd, even, and whole vectors.
RESULT_WIDTHS = (3, 118, 368, 496)
OPERAND_WIDTHS = (16, 112, 368, 496)
GUARD_ROWS = 130


def tolerance(precision, result_dtype):
    """Operands are exact, so what remains is the rounding of the result, of sums, or to TF32."""
    return max(5e-4 if precision.tf32 else 1e-5, torch.finfo(result_dtype).eps / 2)


def matrix(gpu, n_rows, n_columns, dtype, seed):
    """NaN follows it in memory, which shows if a product reads too far."""
    values = random(gpu, n_rows + GUARD_ROWS, n_columns, seed=seed, low=-0.9).to(dtype)
    values[n_rows:] = torch.nan
    return values[:n_rows]


def run(gpu, launch, a, b, shape, dtype, n_samples):
    results = torch.empty((shape[0] + GUARD_ROWS, shape[1]), dtype=dtype, device=gpu.device)
    scale = torch.tensor([0.25, 0], device=gpu.device)
    pointers = a.data_ptr(), b.data_ptr(), results.data_ptr()
    gpu.runtime.run(gpu.runtime.plan([launch]), *pointers, n_samples, scale.data_ptr())
    assert results[shape[0] :].isnan().all(), "it wrote beyond its results"
    return results[: shape[0]]


def gemm_for(gpu, precision, n_samples):
    limits = gpu.runtime.limits
    return Gemm(precision.dtype, precision.tf32, limits, N_SAMPLES, capacity_for(n_samples))


def by_weights(gpu, precision, rows, weights):
    (n_samples, k), n, dtype = rows.shape, len(weights), precision.dtype
    gemm = gemm_for(gpu, precision, n_samples)
    if gemm.transposes_weights:
        weights = torch.nn.functional.pad(weights.T, (0, padded(n) - n)).contiguous()
    launch = gemm.by_weights(A, B, C, n, k, plain_activation(dtype, "NoneActivation"))
    return run(gpu, launch, rows, weights, (n_samples, n), dtype, n_samples)


def over_samples(gpu, precision, left, right):
    (n_samples, m), n = left.shape, right.shape[1]
    gemm = gemm_for(gpu, precision, n_samples)
    launch = gemm.over_samples(A, B, C, m, n, unscale(SCALE))
    shares = run(gpu, launch, left, right, (gemm.n_splits(m, n) * m, n), torch.float32, n_samples)
    return 4 * shares.view(-1, m, n).double().sum(0)


@pytest.mark.parametrize("unit", WIDTHS)
def test_the_cases_reach_every_tile_width(unit):
    for widths in (RESULT_WIDTHS, OPERAND_WIDTHS):
        assert {_tile_width(unit, n) for n in widths} == set(WIDTHS[unit])


@pytest.mark.parametrize("n", RESULT_WIDTHS)
@every_precision
def test_rows_by_weights(real_gpu, precision, n):
    precision.skip_unless_on(real_gpu)
    for n_samples, k in ((1, 16), (777, 1040), (40_001, 80)):
        rows = matrix(real_gpu, n_samples, k, precision.dtype, seed=0)
        weights = matrix(real_gpu, n, k, precision.dtype, seed=1)
        got, want = (
            by_weights(real_gpu, precision, rows, weights),
            rows.double() @ weights.double().T,
        )
        slack = 2 if n_samples == 1 else 1  # three values do not average out
        assert_close(got, want, slack * tolerance(precision, got.dtype), f"{n_samples}x{k}")


@pytest.mark.parametrize("n", OPERAND_WIDTHS)
@every_precision
def test_sums_over_samples(real_gpu, precision, n):
    precision.skip_unless_on(real_gpu)
    for n_samples, m in ((1, 16), (777, 144), (33_001, 80), (300, 20_000)):
        left = matrix(real_gpu, n_samples, m, precision.dtype, seed=0)
        right = matrix(real_gpu, n_samples, n, precision.dtype, seed=1)
        got, want = over_samples(real_gpu, precision, left, right), left.double().T @ right.double()
        assert_close(got, want, tolerance(precision, torch.float32), f"{n_samples}x{m}")


@pytest.mark.parametrize("name", ["float16", "float32"])
@pytest.mark.parametrize("n", [3, 52, 128])
def test_small_products_in_the_emulator_too(gpu, name, n):
    precision = PRECISIONS[name]
    rows, weights = (matrix(gpu, m, 80, precision.dtype, seed=m) for m in (150, n))
    got = by_weights(gpu, precision, rows, weights)
    assert_close(got, rows.double() @ weights.double().T, tolerance(precision, got.dtype), "rows")
    right = matrix(gpu, 150, padded(n), precision.dtype, seed=1)
    got, want = over_samples(gpu, precision, rows, right), rows.double().T @ right.double()
    assert_close(got, want, tolerance(precision, torch.float32), "sums over samples")


def test_float32_keeps_every_bit_of_both_operands(gpu):
    precision, identity = PRECISIONS["float32"], torch.eye(64, device=gpu.device)
    sizes = torch.logspace(-25, 38, 64, device=gpu.device)
    values = random(gpu, 64, 64, low=-1) * sizes
    values[0, 0] = torch.finfo(torch.float32).max
    assert torch.equal(by_weights(gpu, precision, values, identity), values)
    assert torch.equal(by_weights(gpu, precision, identity, values), values.T)


def test_float32_keeps_inf_and_nan_apart(gpu):
    precision = PRECISIONS["float32"]
    finite, extreme = (random(gpu, 64, 64, seed=seed, low=-3, high=3) for seed in (0, 1))
    finite[0], finite[1] = 1, 0
    extreme[0, 5], extreme[1, 40], extreme[2, 7] = torch.inf, -torch.inf, torch.nan
    extreme[3, 5], extreme[3, 60] = torch.inf, -torch.inf
    for left, right in ((finite, extreme), (extreme, finite), (extreme, extreme)):
        want = (left.double()[:, None] * right.double()).sum(2)
        transposes = left.T.contiguous(), right.T.contiguous()
        for got in (
            by_weights(gpu, precision, left, right).double(),
            over_samples(gpu, precision, *transposes),
        ):
            torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("low", [-1, 0], ids=["signed", "positive"])
def test_long_sums_in_float32_lose_no_more_than_plain_additions(real_gpu, low):
    rows, weights = (random(real_gpu, 256, 1024, seed=seed, low=low) for seed in (0, 1))
    got = by_weights(real_gpu, PRECISIONS["float32"], rows, weights)
    assert relative_error(got, rows.double() @ weights.double().T) < 1024**0.5 * 2**-25


@pytest.mark.parametrize("n", OPERAND_WIDTHS)
def test_float32_on_the_threads_of_later_gpus(own_gpu, serve, n):
    gpu, precision = serve("cuda-sm86"), PRECISIONS["float32"]
    rows, weights = (matrix(gpu, m, n, torch.float32, seed=m) for m in (777, n))
    got = by_weights(gpu, precision, rows, weights)
    assert_close(got, rows.double() @ weights.double().T, 1e-5, "rows")
    want = rows.double().T @ got.double()
    assert_close(over_samples(gpu, precision, rows, got), want, 1e-5, "sums over samples")


def test_tf32_rounds_to_nearest_and_keeps_inf_and_nan(real_gpu):
    precision, step = PRECISIONS["tf32"], 2.0**-10
    precision.skip_unless_on(real_gpu)
    cases = [(1 + 0.49 * step, 1), (1 + 0.51 * step, 1 + step), (2 - 0.49 * step, 2)]
    cases += [(2 - 0.51 * step, 2 - step), (0, 0), (torch.inf, torch.inf)]
    pairs = torch.tensor(cases, device=real_gpu.device)
    nans = torch.tensor([[2**31 - 1] * 2, [-1] * 2], dtype=torch.int32).view(torch.float32)
    given, want = torch.cat((pairs, -(2.0**40) * pairs, nans.to(pairs), pairs[:2])).T
    left = given[None].contiguous()
    got = over_samples(real_gpu, precision, left, torch.ones_like(left))[:, 0]
    torch.testing.assert_close(got, want.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("n", RESULT_WIDTHS)
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=["int8", "float8"])
def test_eight_bits(real_gpu, dtype, n):
    runtime = real_gpu.runtime
    if dtype is torch.float8_e4m3fn and runtime.limits.arch < 89:
        # The sm80 run stands in for Ada, whose mma.sync is the first to take float8.
        if runtime.limits.arch < 80 or torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("these tensor cores lack this precision")
        runtime = Device(real_gpu.device.index, 89)
    for n_samples, k in ((777, 1040), (40_001, 80)):
        rows = random(real_gpu, n_samples, k, low=-120, high=127).to(dtype)
        weights = random(real_gpu, n, k, seed=1, low=-120, high=127).to(dtype)
        factors = random(real_gpu, n + 256, 2, seed=2, low=0.5)
        results = torch.empty((n_samples, n), device=real_gpu.device)
        epilogue = Epilogue(
            "Requantize<float, NoneActivation, false>",
            dict(factors=SCALE, biases=NULL),
            torch.float32,
        )
        gemm = Gemm(dtype, False, runtime.limits, N_SAMPLES, capacity_for(n_samples))
        plan = runtime.plan([gemm.by_weights(A, B, C, n, k, epilogue)])
        pointers = rows.data_ptr(), weights.data_ptr(), results.data_ptr()
        runtime.run(plan, *pointers, n_samples, factors.data_ptr())
        want = rows.double() @ weights.double().T * factors[:n].double().prod(1)
        # The tensor cores keep only about 13 bits of float8's sums.
        assert_close(results, want, 2e-7 if dtype is torch.int8 else 2e-3, f"{n_samples}x{k}")


@pytest.mark.parametrize("name", ["float16", "float32"])
def test_operands_and_results_beyond_2_to_the_31_elements(real_gpu, name):
    precision, width = PRECISIONS[name], 496
    n_samples = 2**31 // width + 1000
    if torch.cuda.mem_get_info()[0] < 2.5 * 2**31 * precision.dtype.itemsize:
        pytest.skip("the GPU has too little memory")
    rows = torch.zeros((n_samples, width), dtype=precision.dtype, device=real_gpu.device)
    rows[-2000:] = last = matrix(real_gpu, 2000, width, precision.dtype, seed=0)
    weights = matrix(real_gpu, width, width, precision.dtype, seed=1)

    got = by_weights(real_gpu, precision, rows, weights)
    want = last.double() @ weights.double().T
    assert_close(got[-2000:], want, tolerance(precision, got.dtype), "the last rows")
    assert not got[:2000].any()
    want = last.double().T @ got[-2000:].double()
    got = over_samples(real_gpu, precision, rows, got)
    assert_close(got, want, tolerance(precision, torch.float32), "sums over all rows")
    del rows
    torch.cuda.empty_cache()
