"""`fusefield.attention` on the kernels, against its formula in float64."""

import itertools
import math
from functools import partial

import pytest
import torch

from attention_cases import by_formula, drawn
from comparing import (
    NETWORK_TOLERANCE,
    assert_close,
    emulate_only_if,
    relative_error,
    skip_if_emulated,
)
from compiling import ARCHITECTURES, assert_compiles, launches_of
from fusefield import attention
from fusefield.autodiff import attention as attending
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.cuda import nvrtc_library
from fusefield.cuda.architectures import limits_of, require_fit

NAMES = "results", "dq", "dk", "dv", "second dq", "second dk", "second dv", "second dg"


@pytest.fixture(autouse=True)
def without_reference(monkeypatch):
    monkeypatch.setattr(attending, "attend", None)


def operands(gpu, n_sets, n_queries, n_keys, size, value_size=None, dtype=torch.float16):
    """q, k, v, an upstream gradient and directions."""
    rows = (n_queries, size), (n_keys, size), (n_keys, value_size or size)
    shapes = [(n_sets, *each) for each in (*rows, (n_queries, value_size or size), rows[0])]
    return [each.detach() for each in drawn(*shapes, dtype=dtype, device=gpu.device)]


def derivatives(function, tensors):
    q, k, v, upstream, directions = (each.detach().requires_grad_() for each in tensors)
    results = function(q, k, v)
    first = torch.autograd.grad(results, (q, k, v), upstream, create_graph=True)
    second = torch.autograd.grad(first[0], (q, k, v, upstream), directions)
    return [each.detach() for each in (results, *first, *second)]


def check(tensors, function=attention, **options):
    found = derivatives(partial(function, **options), tensors)
    exact = derivatives(partial(by_formula, **options), [each.double() for each in tensors])
    tolerance = NETWORK_TOLERANCE * (8 if tensors[0].dtype is torch.bfloat16 else 1)
    for name, ours, theirs in zip(NAMES, found, exact, strict=True):
        assert ours.dtype is tensors[0].dtype
        if theirs.norm() > 1e-6 * exact[0].norm() * tensors[3].abs().max():
            assert_close(ours, theirs, tolerance, name, outliers=1e-3)
        else:  # zero but for rounding, as for one key
            assert ours.abs().max() <= 1e-4 * tensors[3].abs().max(), name
    return found


@pytest.mark.parametrize("top_k", [None, 8])
@pytest.mark.parametrize("sizes", [(32, 32), (17, 5), (64, 64), (48, 112), (128, 128)], ids=str)
def test_head_sizes(gpu, sizes, top_k):
    is_hopper = gpu.runtime.limits.arch == 90
    cases = [(32, None), (32, 8), (48, None)] if is_hopper else [(17, 8), (128, None)]
    emulate_only_if(gpu, (sizes[0], top_k) in cases)
    check(operands(gpu, 2, 261 if gpu.emulated else 5003, 150, *sizes), top_k=top_k)


@pytest.mark.parametrize("sizes", [(16, 16), (80, 96), (128, 32), (16, 128)], ids=str)
def test_other_head_sizes_over_many_tiles(own_gpu, sizes):
    check(operands(own_gpu, 40, 2000, 700, *sizes))


def test_blocks_that_take_several_tiles_of_queries(any_gpu):
    check(operands(any_gpu, 2 if any_gpu.emulated else 100, 700, 9, 32))


@pytest.mark.parametrize(
    ("n_queries", "n_keys"), [(1, 1), (130, 1), (1, 65), (128, 128), (64, 257)]
)
def test_ragged_sizes(any_gpu, n_queries, n_keys):
    check(operands(any_gpu, 3, n_queries, n_keys, 32))


@pytest.mark.parametrize("top_k", [None, 32])
def test_bfloat16(any_gpu, top_k):
    emulate_only_if(any_gpu, top_k == 32)
    check(operands(any_gpu, 1, 100, 70, 16, dtype=torch.bfloat16), top_k=top_k, scale=-0.3)


def test_scores_of_ten_thousand(any_gpu):
    q, k, v, upstream, directions = operands(any_gpu, 1, 100, 70, 32)
    q[..., 0], k[..., 0] = 8 * q[..., 0].sign(), 1250 * k[..., 0].sign()
    results = attention(q, k, v, scale=1.0)
    assert_close(results, by_formula(q.double(), k.double(), v.double(), 1.0), 5e-3, "results")
    check(
        [30 * torch.roll(q, 1, -1)[..., 2:], 30 * k[..., 2:], v, upstream, directions[..., 2:] / 99]
    )


@pytest.mark.parametrize("scale", [1e-3, 30])
def test_any_scale_of_the_upstream_gradient(any_gpu, scale):
    q, k, v, upstream, directions = operands(any_gpu, 1, 200, 600, 32)
    check([q, k, 30 * v if scale < 1 else v / 30, upstream * scale, directions])


@pytest.mark.parametrize("scale", [1e-12, 1e6])
def test_float32_tensors_keep_their_range(any_gpu, scale):
    tensors = [each.float() for each in operands(any_gpu, 1, 70, 70, 32)]
    attend = partial(attending.attend_to_sets, scale=32**-0.5, top_k=0, storage=torch.float16)
    tensors[3:] = [each * scale for each in tensors[3:]]
    found, exact = (
        derivatives(attend, tensors),
        derivatives(by_formula, [*map(torch.Tensor.double, tensors)]),
    )
    for name, ours, theirs in zip(NAMES, found, exact, strict=True):
        assert_close(ours, theirs, NETWORK_TOLERANCE, name)


def test_heads_that_share_rows_and_tensors_at_odd_addresses(any_gpu):
    q, k, v, upstream, directions = operands(any_gpu, 4, 70, 40, 32)
    want = check([q, k, v, upstream, directions])
    q, upstream = (each.transpose(0, 1).contiguous().transpose(0, 1) for each in (q, upstream))
    k = torch.cat((k.new_zeros(1), k.flatten()))[1:].view_as(k)
    found = derivatives(attention, [q, k, v.mT.contiguous().mT, upstream, directions])
    assert all(map(torch.equal, found, want))


def test_ties_go_to_the_lower_index(any_gpu):
    q, k, v, *_ = operands(any_gpu, 2, 70, 200, 32)
    q, k = q.sign() * (torch.arange(32, device=q.device) < 4), k.sign()
    q[:, 0] = 0
    exact = by_formula(q.double(), k.double(), v.double(), top_k=8)
    assert_close(attention(q, k, v, top_k=8), exact, 1e-3, "results")


@pytest.mark.parametrize("top_k", [None, 8])
def test_what_is_not_finite_shows_in_its_own_row_only(any_gpu, top_k):
    q, k, v, upstream, directions = operands(any_gpu, 1, 70, 40, 32)
    want = derivatives(partial(attention, top_k=top_k), [q, k, v, upstream, directions])
    q[0, 3, 5], upstream[0, 7, 1] = math.nan, math.inf
    results, dq, *_ = derivatives(partial(attention, top_k=top_k), [q, k, v, upstream, directions])
    assert results[0, 3].isnan().all() and not dq[0, [3, 7]].isfinite().any()
    assert_close(dq[0, 8:], want[1][0, 8:].double(), 1e-3, "other rows")


@pytest.mark.skipif(not HAS_OPERATORS, reason="torch.compile needs PyTorch 2.11")
def test_a_compiled_graph_runs_the_kernels(any_gpu):
    *tensors, upstream, _ = operands(any_gpu, 2, 70, 40, 32)
    tensors = [each.requires_grad_() for each in tensors]
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    found, want = (
        [results := f(*tensors, top_k=8), *torch.autograd.grad(results, tensors, upstream)]
        for f in (compiled, attention)
    )
    assert all(map(torch.equal, found, want))


def in_float8(tensor, axes):
    units = tensor.abs().amax(axes, True) / 448
    return (tensor / units).to(torch.float8_e4m3fn).double() * units


@pytest.mark.parametrize("arch", [89, 90])
@pytest.mark.parametrize(
    ("sizes", "dtype"), [((128, 128), torch.float16), ((40, 7), torch.float32)], ids=str
)
def test_float8(any_gpu, serve, arch, sizes, dtype):
    if arch == 89 and nvrtc_library.release() < (12, 4):
        pytest.skip("this NVRTC has no FP8 for sm_89")
    gpu = serve(f"{'emulated' if any_gpu.emulated else 'cuda'}-sm{arch}")
    q, k, v, *_ = operands(gpu, 2, 131, 150, *sizes, dtype=torch.bfloat16)
    q[:, 5] *= 2**-10
    q, k, v = (each.to(dtype) for each in (q, k + 8, v * 2.0 ** (torch.arange(sizes[1]).to(v) % 9)))
    found = attention(q, k, v, fp8=True)
    q, k, v = q.double(), k.double() - k.double().mean(1, True), v.double()
    sizes, rounded = v.abs().mean(1, True), map(in_float8, (q, k, v), (2, (1, 2), 1))
    assert found.dtype is dtype
    assert_close(found / sizes, by_formula(*rounded) / sizes, 0.03, "against rounded operands")
    assert 0.02 < relative_error(found / sizes, by_formula(q, k, v) / sizes) < 0.07


def test_an_older_gpu_keeps_the_given_precision_for_float8(any_gpu, serve):
    gpu = serve(f"{'emulated' if any_gpu.emulated else 'cuda'}-sm75")
    tensors = operands(gpu, 1, 9, 9, 128)[:3]
    assert torch.equal(attention(*tensors, fp8=True), attention(*tensors))


def test_many_queries_repeat_bit_for_bit(any_gpu):
    skip_if_emulated(any_gpu)
    tensors = operands(any_gpu, 4, 2**16, 256, 32)
    assert all(map(torch.equal, check(tensors), derivatives(attention, tensors)))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_size_fits(arch, monkeypatch):
    limits, sizes = limits_of(arch, 80), range(16, 129, 16)

    def work(gpu):
        for size, value_size, top_k in itertools.product(sizes, sizes, (None, 32)):
            derivatives(partial(attention, top_k=top_k), operands(gpu, 1, 1, 70, size, value_size))

    for launch in launches_of(work, limits, monkeypatch):
        require_fit(launch, limits)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_compiles(arch, monkeypatch):
    def work(gpu):
        size = 128 if arch in (75, 90) else 32
        derivatives(partial(attention, top_k=4), operands(gpu, 1, 10, 10, size))
        attention(*operands(gpu, 1, 10, 10, size)[:3], fp8=True)

    def launches(limits):
        found = launches_of(work, limits, monkeypatch)
        return found if arch == 90 else found[ARCHITECTURES.index(arch) % 4 :: 4] + found[-1:]

    assert_compiles(launches, arch)
