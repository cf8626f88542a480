"""Carries what a forward pass keeps through a graph that must know all shapes beforehand.

Only a back end knows how much it keeps. So the graph gets a ticket: a tensor of one byte, whose
storage goes on to hold all of it. PyTorch then owns that memory like any other, in CUDA graphs too.
A copy of a ticket has only the one byte, which shows, and the backward pass computes the rest anew.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 512  # as from PyTorch's allocator
_MAX_LAYOUTS = 1024


class _Place(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class Tickets:
    """A `key` stands for all that decides the number and the shapes of the kept tensors."""

    def __init__(self) -> None:
        self._layouts: dict[object, tuple[int, list[_Place]]] = {}

    def issue(self, key: object, kept: Sequence[Tensor], others: Sequence[Tensor]) -> Tensor:
        """`others` are the operator's inputs and outputs, with which it must share no memory."""
        addresses = {_address(each) for each in kept}
        if len(addresses) != 1 or not addresses.isdisjoint([0, *map(_address, others)]):
            storage, kept = _copied_together(kept, others[0])
        else:
            storage = kept[0].untyped_storage()
        if len(self._layouts) >= _MAX_LAYOUTS and key not in self._layouts:
            self._layouts.clear()
        places = [_Place(t.dtype, int(t.storage_offset()), t.shape, t.stride()) for t in kept]
        self._layouts[key] = storage.nbytes(), places
        return others[0].new_empty(0, dtype=torch.uint8).set_(storage, 0, (1,), (1,))

    def redeem(self, key: object, ticket: Tensor) -> list[Tensor] | None:
        """The kept tensors, or None if they are lost."""
        n_bytes, places = self._layouts.get(key, (None, []))
        storage = ticket.untyped_storage()
        if storage.nbytes() != n_bytes:
            return None
        return [ticket.new_empty(0, dtype=dtype).set_(storage, *rest) for dtype, *rest in places]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _copied_together(
    kept: Sequence[Tensor], like: Tensor
) -> tuple[torch.UntypedStorage, list[Tensor]]:
    sizes = [each.nbytes + -each.nbytes % _ALIGNMENT for each in kept]
    if not any(sizes):
        return like.new_zeros(1, dtype=torch.uint8).untyped_storage(), list(kept)
    block = like.new_empty(sum(sizes), dtype=torch.uint8)
    copies = [
        part[: each.nbytes].view(each.dtype).view(each.shape).copy_(each)
        for part, each in zip(block.split(sizes), kept, strict=True)
    ]
    return block.untyped_storage(), copies
