"""The processes that share a run: several under torchrun, and otherwise one."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from fusefield.errors import CheckpointError, ConfigError
from fusefield.tasks.devices import choose_device
from fusefield.tasks.errors import TaskError

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1
    group: Any = None

    @property
    def leads(self) -> bool:
        """Only the leader writes and speaks."""
        return self.rank == 0

    def share(self, batch: int) -> slice:
        return slice(batch * self.rank // self.size, batch * (self.rank + 1) // self.size)

    def largest(self, number: int) -> int:
        if self.size == 1:
            return number
        shared = torch.tensor(number, device="cpu")
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        return int(shared)

    def copy_from_leader(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def by_leader(self, work: Callable[[], T]) -> T:
        """Everyone gets the leader's result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except (CheckpointError, ConfigError, TaskError) as error:
                outcome = [TaskError(str(error))]
        dist.broadcast_object_list(outcome, device=torch.device("cpu"))
        if isinstance(outcome[0], TaskError):
            raise outcome[0]
        result: T = outcome[0]
        return result


@contextmanager
def joining(device_name: str | None) -> Iterator[Team]:
    device = choose_device(device_name)
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield Team(device)
        return
    backend = "gloo"
    if device.type == "cuda":
        n_gpus = torch.cuda.device_count()
        # NCCL refuses two processes on one GPU.
        if device.index is None and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= n_gpus:
            backend = "cpu:gloo,cuda:nccl"
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % n_gpus)
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    try:
        yield Team(device, dist.get_rank(), dist.get_world_size(), dist.group.WORLD)
    finally:
        # gloo's threads need the GIL to free their last tensors. Some releases of PyTorch hold it
        # while they wait for those threads, and so never exit.
        time.sleep(0.1)
        dist.destroy_process_group()
