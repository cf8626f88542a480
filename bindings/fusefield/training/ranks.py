"""The processes of a torch.distributed group that train one model together."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor, distributed

from fusefield.base.capture import refuse_capture

_LARGE = 2**16  # a vector that is worth an exchange of its own, to spare two copies


def digest(value: object, n_bytes: int) -> int:
    """A hash of how `value` prints, which unlike Python's is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:n_bytes], "little")


class Ranks:
    """Every method is collective: all ranks call it, in the same order."""

    def __init__(self, group: distributed.ProcessGroup) -> None:
        if not (distributed.is_available() and isinstance(group, distributed.ProcessGroup)):
            raise TypeError(
                f"process_group is {group!r}, but must be a torch.distributed.ProcessGroup that"
                " this process is in, such as torch.distributed.group.WORLD"
            )
        self._group = group
        self.rank = distributed.get_rank(group)
        self.size = distributed.get_world_size(group)
        self.can_capture = "nccl" in distributed.get_backend(group)

    def require_same(self, value: object, what: str, device: torch.device) -> None:
        """Raises on all ranks if one of them has another `value`."""
        own = digest(value, n_bytes=7)
        extremes = torch.tensor([own, -own], device=device)
        distributed.all_reduce(extremes, distributed.ReduceOp.MAX, self._group)
        if extremes.sum().item() != 0:
            raise ValueError(f"the ranks of process_group differ in {what}")

    def copy_from_first(self, tensor: Tensor) -> None:
        if tensor.numel():
            dense = tensor.contiguous().view(-1)
            first = distributed.get_global_rank(self._group, 0)
            # As bytes, since not every back end knows every dtype.
            distributed.broadcast(dense.view(torch.uint8), first, self._group)
            tensor.copy_(dense.view(tensor.shape))

    def value_of_first(self, value: int, device: torch.device) -> int:
        tensor = torch.tensor([value], device=device)
        self.copy_from_first(tensor)
        return int(tensor)

    def average_each(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        """The mean over the ranks of each vector, which it may overwrite. One must be small."""
        if not self.can_capture:
            refuse_capture(vectors[0].device, "a step across ranks", "only NCCL allows that")
        small = [each for each in vectors if len(each) < _LARGE]
        joined = torch.cat(small)
        for each in (joined, *(each for each in vectors if len(each) >= _LARGE)):
            distributed.all_reduce(each.div_(self.size), group=self._group)
        parts = iter(joined.split(list(map(len, small))))
        return [next(parts).to(each.dtype) if len(each) < _LARGE else each for each in vectors]

    def average(self, loss: Tensor, gradient: Tensor, n_samples: int) -> tuple[Tensor, Tensor]:
        """Turns `gradient` into that of the joined batch. Returns its loss, and its size.

        The sizes meet on the device, so only the back end itself can make the host wait.
        """
        if not self.can_capture:
            refuse_capture(gradient.device, "a step across ranks", "only NCCL allows that")
        sums = torch.full((2,), n_samples, dtype=torch.float64, device=gradient.device)
        weighted_loss, n_joined = sums
        weighted_loss.mul_(loss)
        distributed.all_reduce(sums, group=self._group)
        divisor = n_joined.clamp(min=1)
        if gradient.numel():
            gradient.mul_((n_samples / divisor).float())
            distributed.all_reduce(gradient, group=self._group)
        return (weighted_loss / divisor).float(), n_joined
