"""Two real processes over gloo on loopback, against each other and against one on both batches."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fusefield
import two_ranks
from training_cases import L2, SGD, assert_identical, relative_error, small_field

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def run_python(*arguments):
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # looking for a GPU must not spoil a fork
    }
    subprocess.run([sys.executable, *arguments], env=environment, check=True, timeout=300)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=[pytest.mark.gpu, NO_GPU])])
def test_two_ranks(device, tmp_path):
    """One test, since starting the processes takes longer than all that they do."""
    run_python(two_ranks.__file__, device, tmp_path)
    first, second = (torch.load(tmp_path / f"results {rank}", "cpu") for rank in range(2))
    tolerance = 1e-4 if device == "cpu" else 5e-3  # a GPU rounds each rank's deltas to float16
    check_errors(first.pop("errors"), second.pop("errors"))
    check_subgroup(second.pop("subgroup"), device)
    assert first.pop("bad loss").isnan() and second.pop("bad loss").isnan()
    assert_identical(first, second)
    check_against_one_process(first, device, tolerance)
    check_skipping(first["before a bad step"], first["after a bad step"])
    assert_identical(first["resumed"], first["unbroken"])
    check_data_parallel(first, device, tolerance)
    alone = two_ranks.train_a_scene(device, two_ranks.loss_of_both)
    assert first["scene"]["counts"].tolist() == [5, 1]
    torch.testing.assert_close(
        first["scene"], alone, rtol=tolerance, atol=tolerance / 10, check_device=False
    )


def check_errors(first, second):
    assert first[:2] == second[:2]
    assert "differ in their model, loss or optimizer" in first[0]
    assert "differ in the checkpoint" in first[1]
    assert "that this process is in" in first[2]
    assert second[2] is None


def check_subgroup(found, device):
    alone = fusefield.Trainer(small_field(device, seed=1), L2, SGD)
    assert_identical(found, two_ranks.train(alone, [0]))


def check_against_one_process(results, device, tolerance):
    start = small_field(seed=0).params.detach()
    for name, optimizer in two_ranks.TRAINED.items():
        alone = fusefield.Trainer(small_field(device, seed=0), L2, optimizer)
        found, want = results[name], two_ranks.train(alone, range(len(two_ranks.SIZES)))
        assert found["counts"].tolist() == [5, 0]
        assert relative_error(found["losses"], want["losses"].cpu()) < tolerance
        # The others divide by the gradient's size, which magnifies float16's rounding at will.
        if name == "SGD" or device == "cpu":
            moved = want["params"].cpu() - start
            assert relative_error(found["params"] - start, moved) < tolerance


def check_skipping(before, after):
    assert (before.pop("counts").tolist(), after.pop("counts").tolist()) == ([1, 0], [1, 1])
    assert after.pop("losses") == 0 < before.pop("losses")
    assert_identical(after, before)


def check_data_parallel(results, device, tolerance):
    want = two_ranks.gradients(two_ranks.Parts(seed=0).to(device), device)
    assert [len(each) > 0 for each in results["parts"]] == [True, False, True, True]
    for mean, total in zip(results["parts"], want, strict=True):
        assert not len(mean) or relative_error(2 * mean, total.cpu()) < tolerance
    assert [each.shape for each in results["no parameters"]] == [(0,)]


def test_something_else_than_a_group():
    with pytest.raises(TypeError, match="process_group is True.*group.WORLD"):
        fusefield.Trainer(small_field(), L2, SGD, process_group=True)


@pytest.mark.gpu
@NO_GPU
def test_one_rank_over_nccl(tmp_path):
    run_python(Path(two_ranks.__file__).with_name("one_nccl_rank.py"), tmp_path)
