"""Attention and its derivatives on the kernels, for tensors [sets, rows, size] with elements."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.base.tensors import ALIGNMENT
from fusefield.cuda import nvrtc_library
from fusefield.cuda.attention.float8 import FLOAT8
from fusefield.cuda.attention.launches import Launches, Term
from fusefield.cuda.device import Device

MAX_SIZE = 128
_SUMS_OVER_KEYS, _SUMS_OVER_QUERIES = (0, 3), (1, 2)  # among the gradients of q, k, v and g


def serves(gpu: Device, q: Tensor, v: Tensor, storage: torch.dtype) -> bool:
    arch = gpu.limits.arch
    if storage is FLOAT8:
        has_type = arch > 89 or (
            arch == 89 and nvrtc_library.release() >= nvrtc_library.FIRST_WITH_FLOAT8_ON_ADA
        )
    else:
        has_type = storage is torch.float16 or (storage is torch.bfloat16 and arch >= 80)
    return has_type and max(q.shape[2], v.shape[2]) <= MAX_SIZE and q.numel() * v.numel() > 0


class AttentionKernels:
    """Operands are rounded to `storage`, and results have the types of the tensors as given."""

    def __init__(
        self,
        gpu: Device,
        tensors: Sequence[Tensor],
        scale: float,
        storage: torch.dtype,
        normalisers: Tensor,
        chosen: Tensor,
    ) -> None:
        self._is_float8 = storage is FLOAT8
        if self._is_float8:  # its kernel reads 16 bits
            storage = torch.float16 if tensors[0].dtype is torch.float16 else torch.bfloat16
        self._gpu, self._given, self._scale, self._storage = gpu, tensors, scale, storage
        self._kept = normalisers, chosen
        self._operands = dict(zip("qkv", map(self._operand, tensors), strict=True))
        self._units: dict[str, Tensor] = {}

    def forward(self) -> Tensor:
        """It also fills `normalisers` and `chosen`, except in FP8."""
        q, _, v = self._given
        return _unpadded(self._launches().forward(q.dtype), v)

    def backward(
        self, upstream: Tensor, results: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """The gradients of q, k and v, each if `wanted`."""
        self._take("g", upstream)
        terms = [Term("of_score", 0)], [Term("of_score", 0)], [Term("p", 1)]
        return self._gradients(terms, wanted, self._given, self._operand(results))

    def second_order(
        self, upstream: Tensor, directions: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Those of `directions` · dL_dq by q, k, v and `upstream`, each if `wanted`."""
        self._take("g", upstream)
        self._take("u", directions)
        moving, of_moving = Term("moving_p", 1), Term("of_moving_score", 0)
        terms = [of_moving], [of_moving, Term("of_score", 2)], [moving], [moving]
        return self._gradients(terms, wanted, (*self._given, upstream))

    def _launches(self) -> Launches:
        return Launches(self._gpu, self._operands, self._scale, *self._kept, self._is_float8)

    def _operand(self, tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.dtype is self._storage else tensor.to(self._storage)
        if n_missing := -tensor.shape[2] % (32 if self._is_float8 else 16):
            tensor = pad(tensor, (0, n_missing))
        start, (of_sets, of_rows, of_columns) = tensor.data_ptr(), tensor.stride()
        if of_columns == 1 and start and not (start | 2 * of_sets | 2 * of_rows) % ALIGNMENT:
            return tensor
        return tensor.new_empty(tensor.shape).copy_(tensor)

    def _take(self, name: str, gradient: Tensor) -> None:
        """A wider one is first brought into float16's range."""
        if self._storage is torch.float16 and gradient.dtype is not torch.float16:
            largest = gradient.float().nan_to_num(0.0, 0.0, 0.0).abs_().amax()
            unit = torch.exp2(largest.clamp(min=1e-30).log2().ceil() - 8)
            self._units[name], gradient = unit, gradient / unit
        self._operands[name] = self._operand(gradient)

    def _gradients(
        self,
        terms: Sequence[list[Term]],
        wanted: Sequence[bool],
        tensors: Sequence[Tensor],
        results: Tensor | None = None,
    ) -> list[Tensor | None]:
        """Each is the sum of its terms."""
        over_keys, over_queries = (
            [(i, term) for i in numbers if i < len(terms) and wanted[i] for term in terms[i]]
            for numbers in (_SUMS_OVER_KEYS, _SUMS_OVER_QUERIES)
        )
        first, later = ([term for _, term in jobs] for jobs in (over_keys, over_queries))
        sums = self._launches().sums(first, later, results, tensors[0].dtype)
        found: list[Tensor | None] = [None] * len(terms)
        for (i, _), total in zip(over_keys + over_queries, sums, strict=True):
            found[i] = total if (earlier := found[i]) is None else earlier + total
        for i, like in enumerate(tensors):
            if (gradient := found[i]) is not None:
                for name, unit in self._units.items():
                    gradient = gradient if (name, i) == ("g", 3) else gradient * unit
                found[i] = _unpadded(gradient, like).to(like.dtype)
        return found


def _unpadded(tensor: Tensor, like: Tensor) -> Tensor:
    size = like.shape[2]
    return (tensor if tensor.shape[2] == size else tensor[..., :size]).contiguous()
