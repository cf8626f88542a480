"""A Trainer gives its memory back, does not grow, and survives running out."""

import gc
import random
import weakref

import pytest
import torch

import fusefield
from training_cases import (
    ADAM,
    EVERY_OPTIMIZER,
    L2,
    OPTIMIZERS,
    assert_identical,
    batch,
    small_field,
    take_steps,
    whole_state,
)

CASES = pytest.mark.parametrize(
    ("dtype", "optimizer"),
    [
        (torch.float16, OPTIMIZERS["ExponentialDecay"]),
        (torch.float16, EVERY_OPTIMIZER),
        (torch.float32, ADAM),
    ],
    ids=["adam inside", "stored gradient", "layered"],
)


@pytest.fixture
def no_collector():
    """Memory in a reference cycle would come back only when Python next looks for one."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def used_trainer(device, dtype, optimizer):
    model = small_field(device, dtype=dtype, n_levels=16, log2_hashmap_size=12)
    trainer = fusefield.Trainer(model, L2, optimizer)
    take_steps(trainer, range(2))
    trainer.predict(batch(trainer, 0)[0])
    return trainer


@pytest.mark.parametrize("optimizer", [OPTIMIZERS["EMA"], EVERY_OPTIMIZER])
def test_no_cycle_holds_the_tensors(optimizer, no_collector, tmp_path):
    used_trainer("cpu", None, optimizer)  # what PyTorch imports on first use holds on to frames
    trainer = used_trainer("cpu", None, optimizer)
    trainer.save(tmp_path / "file")
    tensors = [
        weakref.ref(t)
        for t in (trainer.model.params, *trainer._training._rule.state_dict().values())
    ]
    del trainer
    assert all(tensor() is None for tensor in tensors)


@CASES
def test_memory_returns_to_its_baseline(own_gpu, dtype, optimizer, no_collector):
    used_trainer(own_gpu.device, dtype, optimizer)  # cuBLAS keeps a workspace
    gc.collect()
    baseline = torch.cuda.memory_allocated()
    trainer = used_trainer(own_gpu.device, dtype, optimizer)
    assert torch.cuda.memory_allocated() > baseline
    del trainer
    assert torch.cuda.memory_allocated() == baseline


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=["fused", "layered"])
def test_memory_stays_flat_as_batch_sizes_change(own_gpu, dtype, no_collector):
    trainer, draw = used_trainer(own_gpu.device, dtype, OPTIMIZERS["EMA"]), random.Random(0)
    x, targets = batch(trainer, 0, 2**14)

    def memory_after(n_steps):
        for _ in range(n_steps):
            n = draw.randint(0, len(x))
            trainer.step(x[:n], targets[:n])
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    allocated, reserved = memory_after(1000)
    later = memory_after(10_000)
    assert later[0] == allocated
    assert later[1] <= reserved + 20 * 2**20  # one of the allocator's segments, for a rare size
    assert trainer.skipped_steps == 0


@CASES
def test_training_goes_on_after_running_out_of_memory(own_gpu, dtype, optimizer):
    trainer, spared = (used_trainer(own_gpu.device, dtype, optimizer) for _ in range(2))
    large = batch(trainer, 0, 2**20)
    torch.cuda.empty_cache()
    for each in (trainer, spared):
        take_steps(each, [0])  # reserves what a small batch needs
    total = torch.cuda.get_device_properties(own_gpu.device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**25) / total)
    try:
        with pytest.raises(torch.cuda.OutOfMemoryError):
            trainer.step(*large)
        losses = take_steps(trainer, range(3))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert_identical(losses, take_steps(spared, range(3)))
    assert_identical(whole_state(trainer), whole_state(spared))
    assert trainer.skipped_steps == 0
