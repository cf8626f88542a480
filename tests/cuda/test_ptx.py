"""Each PTX primitive against PyTorch. On a GPU, this also vouches for the emulator."""

import math

import pytest
import torch

from compiling import ARCHITECTURES, assert_compiles
from fusefield.cuda.launch import Launch, Slot, template

pytestmark = pytest.mark.usefixtures("test_kernels")

WGMMA_WIDTHS = (16, 32, 64, 128)


def probe(kernel, threads=32, blocks=1):
    return Launch("primitives", kernel, (blocks, 1), threads, {"in": Slot(0), "out": Slot(1)}, 8192)


def run(gpu, launch, inputs, outputs):
    inputs, outputs = (t.to(gpu.device).contiguous().clone() for t in (inputs, outputs))
    gpu.runtime.run(gpu.runtime.plan([launch]), inputs.data_ptr(), outputs.data_ptr())
    return outputs.cpu()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def integers(*shape, dtype=torch.half):
    """Small enough for every sum of products to be exact."""
    generator = torch.Generator().manual_seed(math.prod(shape))
    return torch.randint(-30, 31, shape, generator=generator).to(dtype)


def every_half():
    return torch.arange(-(2**15), 2**15).short().view(torch.half)


def blocks_of(matrix):
    """[row of blocks, column of blocks, 8, 8]"""
    return matrix.unflatten(1, (-1, 8)).unflatten(0, (-1, 8)).transpose(1, 2)


def fragments(matrix):
    """What each thread holds of an A operand or of sums, with a warp for every 16 rows."""
    by_lane = blocks_of(matrix).reshape(len(matrix) // 16, 2, -1, 32, 2)
    return by_lane.permute(0, 3, 2, 1, 4).reshape(2 * len(matrix), -1)


def require_arch(gpu, satisfied):
    if not satisfied:
        pytest.skip(f"sm_{gpu.runtime.limits.arch} lacks the instruction")


@pytest.mark.parametrize("relu", [False, True])
def test_pack_rounds_to_nearest_even(gpu, relu):
    exact = every_half().float()
    ties = (exact + exact.roll(1)) / 2
    edges = torch.tensor([65519.99, 65520.0, -65520.0, 1e30]).repeat(128)
    values = torch.cat([exact, ties, ties * (1 + 2**-22), ties * (1 - 2**-22), edges])
    launch = probe(template("Pack", relu), 256, len(values) // 512)
    packed = run(gpu, launch, values, torch.empty(len(values), dtype=torch.half))
    assert_equal(packed, (values.relu() if relu else values).half())


def test_float8_rounds_to_nearest_even_and_saturates(gpu):
    require_arch(gpu, gpu.runtime.limits.arch >= 89)
    values = every_half().float()
    packed = run(gpu, probe("PackFloat8", 256, 64), values, torch.empty(2**16, dtype=torch.uint8))
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert_equal(packed.view(expected.dtype).float(), expected.float())


def test_unpack_is_exact(gpu):
    unpacked = run(gpu, probe("Unpack", 256, 128), every_half(), torch.empty(2**16))
    assert_equal(unpacked, every_half().float())


def test_keep_where_positive(gpu):
    values, signs = integers(2, 32, 2)
    signs[:3] = torch.tensor([[0.0, -0.0], [math.nan, 6e-8], [math.inf, -math.inf]])
    inputs = torch.cat([values, signs], 1)
    kept = run(gpu, probe("KeepWherePositive"), inputs, torch.empty_like(values))
    assert_equal(kept, values * (signs > 0))


def test_fast_math(any_gpu):
    x = torch.linspace(0.01, 3.1, 32)
    expected = torch.stack([x.exp2(), x.log2(), x.sqrt(), 1 / x, x.sin()], 1)
    results = run(any_gpu, probe("FastMath"), x, torch.empty(32, 5))
    torch.testing.assert_close(results, expected, rtol=1e-6, atol=1e-6)


def test_conversions_to_integers_saturate(any_gpu):
    x = torch.tensor([0.5, 1.5, -2.5, -0.25, 3e9, -3e9, 5e9, math.inf, -math.inf, math.nan])
    wide = x.double().nan_to_num(0)
    signed = torch.stack([wide.round(), wide.floor()], 1).clamp(-(2**31), 2**31 - 1)
    expected = torch.cat([signed, wide.round().clamp(0, 2**32 - 1)[:, None]], 1).long()
    assert_equal(run(any_gpu, probe("Rounding", len(x)), x, torch.empty_like(expected)), expected)


def test_warp_exchanges(gpu):
    x = integers(2, 32, dtype=torch.int) + 30
    lane = torch.arange(32)
    columns = [
        x.amax(1, keepdim=True),
        x.sum(1, keepdim=True),
        x[:, lane // 8 * 8 + 3],
        x[:, torch.where(lane >= 2, lane - 2, lane)],
        x[:, torch.where(lane < 30, lane + 2, lane)],
        x[:, lane ^ 5],
        (x & 1).sum(1, keepdim=True),
        torch.ones_like(x),
    ]
    expected = torch.stack([column.int().expand(2, 32) for column in columns], 2)
    assert_equal(run(gpu, probe("WarpExchanges", 64), x, torch.empty_like(expected)), expected)


def test_named_barriers(any_gpu):
    x = integers(4, 64, dtype=torch.int)
    assert_equal(run(any_gpu, probe("NamedBarriers", 128, 2), x, torch.empty_like(x)), x.flip(1))


def test_async_copies(gpu):
    x = integers(32, 8, dtype=torch.float)
    assert_equal(run(gpu, probe("AsyncCopies"), x, torch.empty_like(x)), x)


def test_mma(gpu):
    a, b, sums = integers(16, 16), integers(8, 16), integers(16, 8, dtype=torch.float) + 1
    b_fragments = blocks_of(b).reshape(2, 32, 2).transpose(0, 1).flatten(1)
    result = run(gpu, probe("Mma"), torch.cat([fragments(a), b_fragments], 1), fragments(sums))
    assert_equal(result, fragments(sums + a.float() @ b.float().T))


@pytest.mark.parametrize("transpose", [False, True])
def test_load_four_blocks(gpu, transpose):
    rows = torch.arange(256).half().view(32, 8)
    blocks = rows.flip(0).view(4, 8, 8)
    expected = (blocks.mT if transpose else blocks).reshape(4, 32, 2).transpose(0, 1)
    launch = probe(template("LoadBlocks", transpose))
    assert_equal(run(gpu, launch, rows, torch.empty_like(expected)), expected)


def test_store_four_blocks(any_gpu):
    require_arch(any_gpu, any_gpu.runtime.limits.arch >= 90)
    rows = torch.arange(256).half().view(32, 8)
    registers = rows.flip(0).view(4, 32, 2).transpose(0, 1)
    assert_equal(run(any_gpu, probe("StoreBlocks"), registers, torch.empty_like(rows)), rows)


@pytest.mark.parametrize("n", WGMMA_WIDTHS)
@pytest.mark.parametrize("rows_along_n", [False, True])
@pytest.mark.parametrize(("add", "k_is_outer"), [(False, False), (True, True)])
def test_wgmma(any_gpu, n, rows_along_n, add, k_is_outer):
    require_arch(any_gpu, any_gpu.runtime.limits.arch == 90)
    a, b, sums = integers(64, 16), integers(16, n), integers(64, n, dtype=torch.float) + 1
    blocks = blocks_of(b) if rows_along_n else blocks_of(b).mT
    blocks, strides = (
        (blocks, (16 * n, 128)) if k_is_outer else (blocks.transpose(0, 1), (128, 256))
    )
    launch = probe(template("Wgmma", n, add, rows_along_n, *strides), 128)
    inputs = torch.cat([fragments(a).flatten(), blocks.flatten()])
    expected = a.float() @ b.float() + sums * add
    assert_equal(run(any_gpu, launch, inputs, fragments(sums)), fragments(expected))


@pytest.mark.parametrize(("n", "add"), [(32, True), (64, False), (128, True)])
def test_wgmma_from_shared(any_gpu, n, add):
    require_arch(any_gpu, any_gpu.runtime.limits.arch == 90)
    a, b, sums = integers(64, 16), integers(n, 16).flip(0), integers(64, n, dtype=torch.float) + 1
    inputs = torch.cat([blocks_of(a).flatten(), blocks_of(b).flatten()])
    launch = probe(template("WgmmaFromShared", n, add), 128)
    expected = a.float() @ b.float().T + sums * add
    assert_equal(run(any_gpu, launch, inputs, fragments(sums)), fragments(expected))


@pytest.mark.parametrize("n", WGMMA_WIDTHS)
def test_wgmma_outer(any_gpu, n):
    require_arch(any_gpu, any_gpu.runtime.limits.arch == 90)
    a, b, sums = integers(16, 64), integers(16, n).flip(0), integers(64, n, dtype=torch.float)
    inputs = torch.cat([blocks_of(a).flatten(), blocks_of(b).flatten()])
    result = run(any_gpu, probe(template("WgmmaOuter", n), 128), inputs, fragments(sums))
    assert_equal(result, fragments(sums + a.float().T @ b.float()))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_primitives_compile(arch):
    kernels = ["Pack<false>", "Pack<true>", "Unpack", "KeepWherePositive", "FastMath", "Rounding"]
    kernels += ["WarpExchanges", "NamedBarriers", "AsyncCopies", "Mma"]
    kernels += ["LoadBlocks<false>", "LoadBlocks<true>"]
    if arch >= 90:
        kernels += ["StoreBlocks"]
    if arch == 90:
        kernels += [template("WgmmaOuter", n) for n in WGMMA_WIDTHS]
        kernels += [template("Wgmma", n, n > 32, n != 64, 128, 256) for n in WGMMA_WIDTHS]
    assert_compiles(lambda limits: [probe(kernel, 128) for kernel in kernels], arch)
