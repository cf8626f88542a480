"""Every family of model kernels compiles for every architecture, and fits its limits."""

from collections import defaultdict

import pytest
import torch

from comparing import grid, mlp
from compiling import ARCHITECTURES, assert_compiles
from fusefield.cuda import nvrtc
from fusefield.cuda.architectures import limits_of, require_fit
from fusefield.cuda.fused import grid_network, passes
from fusefield.cuda.fused.mlp import can_fuse
from fusefield.cuda.launch import NULL
from fusefield.cuda.planning.workspace import Workspace
from fusefield.errors import KernelError
from fusefield.resources import KERNEL_DIR
from fusefield.specs.loss import parse_loss
from fusefield.specs.model import parse_encoding_model, parse_network_model
from fusefield.specs.optimizer import parse_optimizer

GRID = grid(n_levels=6, log2_hashmap_size=19)
FIXED = ["Identity", "Frequency", "TriangleWave", "OneBlob", "SphericalHarmonics", "Empty"]
EVERYTHING = {
    "otype": "Composite",
    "nested": [{"otype": otype, "n_dims_to_encode": 3} for otype in FIXED] + [GRID],
}


def all_families(limits):
    def work(spec, dtype=torch.float16, capacity=2**18):
        return Workspace(spec, dtype, limits, capacity)

    small = parse_network_model(3, 3, GRID, mlp(64, 2))
    smooth = parse_network_model(3, 1, GRID, mlp(32, 1, "Softplus", bias=True))
    deep = parse_network_model(3, 3, {"otype": "Identity"}, mlp(128, 8, "Softplus"))
    proposal = parse_network_model(3, 1, GRID | {"log2_hashmap_size": 16}, mlp(16, 1))
    bare = parse_network_model(3, 3, {"otype": "Identity"}, mlp(16, 1))
    encoding, tiny = parse_encoding_model(21, EVERYTHING), parse_encoding_model(2, grid())
    narrow = torch.bfloat16 if limits.arch in (80, 90, 120) else torch.float16
    return [
        *passes.train(work(small), parse_loss({}), parse_optimizer({})),
        *passes.second_order(work(smooth), torch.float16, (True, True, False)),
        grid_network.forward(work(proposal), torch.float16, NULL),
        *passes.forward(work(tiny), torch.float16)[:1],
        *passes.backward(work(tiny, capacity=1024), torch.float16, (False, True))[1:],
        *passes.forward(work(deep, narrow), torch.float32),
        *passes.backward(work(deep, narrow), torch.float16, (True, True)),
        *passes.backward(work(bare), torch.float16, (False, True)),
        *passes.forward(work(encoding, torch.float32), torch.float32),
        *passes.backward(work(encoding, torch.float32), torch.float32, (True, True)),
    ]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_compiles(arch):
    def launches(limits):
        if arch == 90:
            return all_families(limits)
        # The rest share nearly all their code, so each takes another variant of every family.
        families = defaultdict(list)
        for launch in all_families(limits):
            families[launch.file].append(launch)
        return [each[ARCHITECTURES.index(arch) % len(each)] for each in families.values()]

    assert_compiles(launches, arch)


def test_no_family_is_left_out():
    patterns = ("encode*", "grid_*", "mlp_*", "pack_*", "reduce_*")
    files = {path.stem for pattern in patterns for path in KERNEL_DIR.glob(pattern)}
    assert {launch.file for launch in all_families(limits_of(90, 132))} == files


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_fused_shape_gets_a_plan_that_fits(arch):
    limits = limits_of(arch, 40)
    for width in range(16, 257, 16):
        for n_layers in (1, 2, 3, 5, 8, 40):
            for n_inputs, n_outputs in ((3, 1), (64, 64), (200, 3), (30, 512)):
                network = mlp(width, n_layers, bias=n_layers in (2, 5))
                if n_layers in (3, 5) and width % 32:
                    network["skip_connections"] = [1, 2] if n_layers == 3 else [0, 2, 5]
                spec = parse_network_model(n_inputs, n_outputs, {"otype": "Identity"}, network)
                if width > 128 and not can_fuse(spec.network, torch.float16, limits):
                    continue
                work = Workspace(spec, torch.float16, limits, 4096)
                forward = passes.forward(work, torch.float16)
                backward = passes.backward(work, torch.float16, (True, True))
                for launch in forward + backward + passes.value_and_gradient(work, torch.float16):
                    require_fit(launch, limits)
                    assert launch.threads > 0
                    assert launch.shared_bytes > 0 or launch.file == "pack_weights"


def test_a_wide_network_stays_in_amperes_registers():
    spec = parse_network_model(3, 4, {"otype": "Frequency", "n_frequencies": 10}, mlp(256, 8))
    work = Workspace(spec, torch.float16, limits_of(86, 82), 2**18)
    launch = next(each for each in passes.forward(work, torch.float16) if "mlp" in each.file)
    assert " 0 bytes spill stores" in nvrtc.ptxas_report(launch.source, 86, 86)


def is_one_function(launches, arch):
    """A call would keep all of a pass's state in memory, and take twice as long."""
    launch = next(each for each in launches if each.file == "mlp_backward")
    return nvrtc.ptxas_report(launch.source, arch, arch).count("Function properties") == 1


def test_a_long_pass_through_a_tile_is_inlined():
    spec = parse_network_model(3, 4, {"otype": "Frequency"}, mlp(256, 8, bias=True))
    work = Workspace(spec, torch.float16, limits_of(75, 40), 2**18)
    assert is_one_function(passes.train(work, parse_loss({}), None), 75)


def test_a_long_step_through_a_layer_is_inlined():
    spec = parse_network_model(70, 20, {"otype": "Identity"}, mlp(256, 3))
    work = Workspace(spec, torch.float16, limits_of(90, 40), 2**18)
    assert is_one_function(passes.backward(work, torch.float16, (True, True), recorded=True), 90)


def test_grids_share_the_memory_of_their_records():
    def scratch_bytes(n_grids):
        part = {"otype": "HashGrid", "n_dims_to_encode": 3, "dims_to_encode_begin": 0}
        spec = parse_network_model(3, 1, {"otype": "Composite", "nested": [part] * n_grids}, mlp())
        work = Workspace(spec, torch.float16, limits_of(90, 132), 2**18)
        passes.train(work, parse_loss({}), None)
        return work.scratch_bytes

    assert scratch_bytes(4) < 2 * scratch_bytes(1)


def test_a_level_with_too_many_bins_is_refused():
    spec = parse_encoding_model(3, grid(n_levels=1, base_resolution=2000, log2_hashmap_size=30))
    limits = limits_of(75, 40)
    launches = passes.backward(
        Workspace(spec, torch.float16, limits, 4096), torch.float16, (False, True)
    )
    with pytest.raises(KernelError, match="shared memory"):
        require_fit(next(launch for launch in launches if launch.file == "grid_bin"), limits)
