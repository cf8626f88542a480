"""All of NCCL that one GPU can show, for test_distributed.py: `one_nccl_rank.py FOLDER`."""

import sys
from pathlib import Path

import torch
from torch import distributed

import fusefield
from scenes import state_of, steps_of, trainer_of
from training_cases import (
    L2,
    OPTIMIZERS,
    assert_identical,
    batch,
    capture,
    no_waiting,
    small_field,
    whole_state,
)


def check_steps():
    joined, alone = (
        fusefield.Trainer(small_field("cuda"), L2, OPTIMIZERS["Batched"], group)
        for group in (distributed.group.WORLD, None)
    )
    batches = [batch(alone, seed, n) for seed, n in enumerate([50, 0, 70, 50, 50, 50])]
    with no_waiting():
        for each in batches[:3]:
            joined.step(*each)
    step = capture(joined.step, *batch(alone, 0))
    for each in batches[3:]:
        loss = step(*each)
    assert [alone.step(*each) for each in batches][-1] == loss
    assert_identical(whole_state(joined), whole_state(alone))


def check_any_model():
    joined, alone = (
        trainer_of("cuda", process_group=group, max_gradient_norm=1)
        for group in (distributed.group.WORLD, None)
    )
    assert torch.equal(steps_of(joined, range(8)), steps_of(alone, range(8)))
    assert_identical(state_of(joined.model), state_of(alone.model))
    assert joined.is_captured


if __name__ == "__main__":
    torch.cuda.set_device(0)
    meeting = Path(sys.argv[1], "meeting").as_uri()
    distributed.init_process_group("nccl", meeting, world_size=1, rank=0)
    check_steps()
    check_any_model()
    distributed.destroy_process_group()
