"""Every family of model kernels compiles for every architecture, and fits its limits."""

import pytest
import torch

from comparing import grid, mlp
from compiling import ARCHITECTURES, assert_compiles
from fusefield.cuda import passes
from fusefield.cuda.architectures import limits_of, require_fit
from fusefield.cuda.model import missing_kernel
from fusefield.cuda.workspace import Workspace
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
    deep = parse_network_model(3, 3, {"otype": "Identity"}, mlp(128, 9, "Softplus"))
    encoding = parse_encoding_model(21, EVERYTHING)
    narrow = torch.bfloat16 if limits.arch in (80, 90, 120) else torch.float16
    return [
        *passes.train(work(small), parse_loss({}), parse_optimizer({})),
        *passes.train(work(small, capacity=1024), parse_loss({}), None),
        *passes.forward(work(deep, narrow), torch.float32),
        *passes.backward(work(deep, narrow), torch.float16, (True, True)),
        *passes.forward(work(encoding, torch.float32), torch.float32),
        *passes.backward(work(encoding, torch.float32), torch.float32, (True, True)),
    ]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_compiles(arch):
    assert_compiles(all_families, arch)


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
                network = mlp(width, n_layers)
                spec = parse_network_model(n_inputs, n_outputs, {"otype": "Identity"}, network)
                if width > 128 and missing_kernel(spec, torch.float16, limits):
                    continue
                work = Workspace(spec, torch.float16, limits, 4096)
                forward = passes.forward(work, torch.float16)
                for launch in forward + passes.backward(work, torch.float16, (True, True)):
                    require_fit(launch, limits)
                    assert launch.threads > 0
                    assert launch.shared_bytes > 0 or launch.file == "pack_weights"
