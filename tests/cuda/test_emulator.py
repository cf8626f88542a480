"""The emulator exposes mistakes that a GPU may let pass."""

import re
from dataclasses import replace

import pytest
import torch

from emulator import EmulatedDevice, build
from fusefield.cuda.architectures import limits_of
from fusefield.cuda.launch import Launch, Slot
from fusefield.errors import KernelError
from fusefield.resources import INCLUDE_DIR

pytestmark = pytest.mark.usefixtures("test_kernels")

DEVICE = EmulatedDevice(limits_of(90, 1))


def run(kernel, n, threads=64, blocks=1, shared_bytes=520):
    data = torch.ones(256)
    launch = Launch("mistakes", kernel, (blocks, 1), threads, dict(data=Slot(0), n=n), shared_bytes)
    DEVICE.run(DEVICE.plan([launch]), data.data_ptr())
    return data


@pytest.mark.parametrize(
    ("kernel", "valid", "invalid", "message"),
    [
        ("WriteShared", 129, 130, "wrote byte 520 of 520 bytes of shared memory"),
        ("WriteShared", 0, -1, "wrote byte -4 of 520 bytes"),
        ("WriteShared", 0, 160, "access to byte 640 of 520 bytes"),
        ("ReadShared", 0, 50000, "access to byte 200000 of 520 bytes"),
        ("CopyVector", 4, 2, r"misaligned access to .*types.cuh:\d+"),
        ("IndexRegisters", 3, 5, "index 5 is outside its array"),
        ("LoadBlocksAt", 16, 8, "ldmatrix of a misaligned row"),
        ("LoadBlocksAt", 496, 512, "ldmatrix of byte 512 of 520"),
        ("Diverge", 64, 40, "deadlock: 40 threads wait at barriers and 24 for lanes"),
        ("WaitForTooMany", 64, 96, "deadlock: 64 threads wait at barriers"),
    ],
)
def test_faults_are_errors_and_the_next_launch_works(kernel, valid, invalid, message):
    with pytest.raises(KernelError, match=message):
        run(kernel, invalid)
    run(kernel, valid)


def test_a_null_pointer_is_an_error():
    plan = DEVICE.plan(
        [Launch("mistakes", "ReadShared", (1, 1), 64, dict(data=Slot(0) + 8, n=0), 4)]
    )
    with pytest.raises(KernelError, match=r"block \(0, 0\), thread 0: invalid access .* 0x8"):
        DEVICE.run(plan, 0)


def test_shared_memory_starts_as_nan():
    run("WriteShared", 3)
    assert run("ReadShared", 3)[0].isnan()


@pytest.mark.parametrize(("writer", "exposing_block"), [(0, 1), (63, 0)])
def test_a_missing_barrier_shows_in_either_direction(writer, exposing_block):
    blocks = run("Race", writer, blocks=2)[:128].view(2, 64)
    assert blocks[exposing_block].isnan().sum() == 63


def test_a_copy_lands_only_at_its_wait():
    early, late = run("ReadBeforeCopyEnds", 0, threads=1)[4:6]
    assert early.isnan()
    assert late == 1


@pytest.mark.parametrize("mistake", range(4), ids=["none", "publish", "wait", "overwrite"])
def test_wgmma_is_right_only_without_a_mistake(mistake):
    sums = run("MultiplyOnes", mistake, threads=128)[:128]
    assert bool((sums == 16).all()) == (mistake == 0)


def test_wgmma_needs_its_fence():
    with pytest.raises(KernelError, match="wgmma.fence"):
        run("MultiplyOnes", 4, threads=128)


def test_launches_are_held_to_the_limits():
    launch = Launch("mistakes", "ReadShared", (1, 1), 64, dict(data=Slot(0), n=0), 65 * 1024)
    turing = EmulatedDevice(limits_of(75, 1))
    with pytest.raises(KernelError, match="66560 bytes of shared memory"):
        turing.plan([launch])
    assert turing.plan([replace(launch, blocks=(0, 1))]) == []


def test_every_ptx_function_has_a_twin():
    def functions(root):
        return {
            (path.name, name)
            for path in (root / "fusefield" / "ptx").glob("*.cuh")
            for name in re.findall(r"^\w[\w *&<>,]* (\w+)\(", path.read_text(), re.MULTILINE)
        }

    assert ("mma.cuh", "load_four_blocks") in functions(INCLUDE_DIR)
    assert functions(INCLUDE_DIR) - functions(build.INCLUDE_DIR) == set()


def test_fixtures_poison_new_tensors(any_gpu):
    like = torch.zeros(5, device=any_gpu.device)
    for tensor in (torch.empty(5, device=like.device), torch.empty_like(like), like.new_empty(5)):
        assert tensor.isnan().all()
