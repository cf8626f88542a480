"""Matrix products compile for every architecture, and every plan of them fits its limits."""

from types import SimpleNamespace

import pytest
import torch

from comparing import grid, mlp
from compiling import ARCHITECTURES, TRAP, assert_compiles
from fusefield.cuda import cutlass, headers, nvrtc
from fusefield.cuda.architectures import limits_of, require_fit
from fusefield.cuda.layered import quantized, quantized_mlp
from fusefield.cuda.layered.kernels import LayeredKernels
from fusefield.cuda.layered.layers import Layers
from fusefield.cuda.layered.tangents import Request, second_order
from fusefield.cuda.planning.workspace import Workspace
from fusefield.errors import KernelError
from fusefield.specs.model import ModelSpec, parse_network_model
from fusefield.specs.quantized import quantized_layers
from precisions import PRECISIONS

KEYS = {"bias": True, "skip_connections": [0]}


def both_passes(limits, precision, network, n_outputs=3):
    spec = parse_network_model(5, n_outputs, {"otype": "Identity"}, network)
    layers = Layers(Workspace(spec, precision.dtype, limits, 4096), precision.tf32)
    return layers.forward(precision.dtype, True) + layers.backward(precision.dtype, (True, True))


def second_order_pass(limits, precision, network, n_outputs=3):
    spec = parse_network_model(5, n_outputs, {"otype": "Identity"}, network)
    layers = Layers(Workspace(spec, precision.dtype, limits, 4096), precision.tf32)
    return second_order(layers, Request(precision.dtype, True, False, True, True, True))


def precisions_of(arch):
    return [precision for precision in PRECISIONS.values() if arch >= precision.oldest_arch]


def some_products(launches, *indices):
    """CUTLASS's headers alone take two seconds for each."""
    products = list({each.source: each for each in launches if "gemm" in each.file}.values())
    return [products[i] for i in indices] + [each for each in launches if "gemm" not in each.file]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_compiles(arch):
    def launches(limits):
        chosen = []
        for i, precision in enumerate(precisions_of(arch)):
            if arch > 80 and arch != 90 and (i + ARCHITECTURES.index(arch)) % 2:
                continue  # these share sm_80's code, and take half of its precisions each
            network = mlp(512, 2, ("ReLU", "Sine")[i % 2], "Sigmoid", bias=arch in (80, 120))
            # Forward, over the samples and backward. They take turns, but for the first
            # precision on each architecture that has code of its own.
            is_whole = arch in (75, 80, 90) and i == 0
            products = (0, 3, 4) if is_whole else ((0, 3, 4)[(arch + i) % 3],)
            if arch == 90 and precision.dtype is torch.float16:
                products = (3,)  # the others are compiled for their reports, below
            chosen += some_products(both_passes(limits, precision, network), *products)
        spec = parse_network_model(3, 3, grid(), mlp(512, 2, bias=True, skip_connections=[2]))
        for dtype in (torch.int8, torch.float8_e4m3fn):
            obstacle = quantized.compiler_obstacle(spec, dtype, limits)
            if quantized.has_kernels(spec, dtype, limits) and not obstacle:
                work = Workspace(spec, dtype, limits, 64)
                _, between_hidden, of_skip, _ = quantized.layer_launches(work)
                chosen += [between_hidden, *quantized.table_launches(spec, dtype)]
                chosen += [of_skip] * (arch == 89 and dtype is torch.float8_e4m3fn)
        return chosen

    assert_compiles(launches, arch)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_quantised_networks_compile_as_one_kernel(arch):
    def launches(limits):
        spec = parse_network_model(3, 3, grid(), mlp(256, 5, bias=True, skip_connections=[2]))
        dtype = torch.float8_e4m3fn if arch in (89, 120) else torch.int8
        if quantized.compiler_obstacle(spec, dtype, limits):
            dtype = torch.int8
        work = Workspace(ModelSpec(3, spec.encoding, None), torch.float16, limits, 64)
        small = parse_network_model(3, 1, grid(log2_hashmap_size=14), mlp(16, 1))
        of_small = Workspace(ModelSpec(3, small.encoding, None), torch.float16, limits, 2**17)
        joined = quantized_mlp.infer(of_small, quantized_layers(small), dtype)
        assert joined[-1].file == "grid_network"
        return quantized_mlp.infer(work, quantized_layers(spec), dtype) + joined

    assert_compiles(launches, arch)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_shape_gets_a_plan_that_fits(arch):
    limits = limits_of(arch, 40)
    for precision in precisions_of(arch):
        for width in (1, 64, 100, 192, 256, 1000, 2**14):
            for n_layers, n_outputs in ((0, 1), (1, 200), (3, 2**16)):
                plain, with_keys = mlp(width, n_layers), mlp(width, n_layers, "Tanh", **KEYS)
                launches = both_passes(limits, precision, plain, n_outputs)
                for launch in launches + second_order_pass(limits, precision, with_keys, n_outputs):
                    require_fit(launch, limits)
                    assert min(launch.blocks) > 0


@pytest.mark.parametrize(("arch", "kib"), [(75, 64), (80, 164), (86, 100)])
def test_weight_gradients_fill_one_wave_of_the_blocks_that_fit(arch, kib):
    launches = both_passes(limits_of(arch, 40), PRECISIONS["float16"], mlp(256, 2))
    products = [each for each in launches if ", 128, true, 2>" in each.kernel]
    assert products
    for launch in products:
        assert kib * 1024 // (launch.shared_bytes + 1024 * (arch >= 80)) >= 2
    assert max(launch.blocks[0] for launch in products) == 64  # 16 splits


@pytest.mark.parametrize("arch", [75, 90])
def test_second_derivatives_compile(arch):
    def launches(limits):
        planned = second_order_pass(limits, PRECISIONS["float16"], mlp(64, 2, "Tanh", **KEYS))
        return [each for each in planned if "Twice" in each.kernel or "gemm" not in each.file]

    assert_compiles(launches, arch)


@pytest.mark.parametrize(
    ("name", "part"), [("float16", "Activate"), ("float16", "Differentiate"), ("tf32", "256, true")]
)
def test_hoppers_wgmma_runs_unserialised_and_without_spills(name, part):
    launches = both_passes(limits_of(90, 132), PRECISIONS[name], mlp(512, 2, bias=True))
    launch = next(each for each in launches if part in each.kernel)
    report = nvrtc.ptxas_report(launch.source, 90, 90)
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report
    assert "ignored" not in report  # of setmaxnreg


def test_float8_is_kept_from_exactly_the_nvrtc_that_makes_a_trap_of_it():
    spec, limits = parse_network_model(3, 3, grid(), mlp(512, 2)), limits_of(89, 108)
    launch = quantized.layer_launches(Workspace(spec, torch.float8_e4m3fn, limits, 64))[1]
    has_trap = TRAP in nvrtc.cached_cubin(launch.source, 89, 89)
    assert has_trap == bool(quantized.compiler_obstacle(spec, torch.float8_e4m3fn, limits))


def test_biases_do_not_shrink_the_chunks():
    gpu = SimpleNamespace(limits=limits_of(90, 132))
    for bias in (False, True):
        spec = parse_network_model(32, 16, {"otype": "Identity"}, mlp(1024, 4, bias=bias))
        assert LayeredKernels(spec, torch.float16, gpu, tf32=False).chunk == 2**16


def test_only_products_depend_on_cutlass():
    for launch in both_passes(limits_of(80, 108), PRECISIONS["float32"], mlp(512, 2)):
        texts = headers.headers_of(launch.source).values()
        assert cutlass.is_used_by(texts) == launch.file.startswith("gemm")


def test_missing_headers_say_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setattr(cutlass, "THIRD_PARTY_DIR", tmp_path)
    with pytest.raises(KernelError, match="CUTLASS's headers.*install Fusefield again"):
        cutlass.fingerprint.__wrapped__()


def test_a_pass_pads_its_small_matrices_once_and_before_all_else():
    network = mlp(20, 2, "Tanh", "Sigmoid", bias=True, skip_connections=[1])
    launches = second_order_pass(limits_of(90, 132), PRECISIONS["float16"], network)
    paddings = [(i, each.blocks[1]) for i, each in enumerate(launches) if "Pad" in each.kernel]
    assert paddings == [(0, 7)]  # three layers forward, and their four blocks back
