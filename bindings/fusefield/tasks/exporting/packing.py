"""Vectors of weights in fewer bits. docs/export.md defines the tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

DTYPES = ("float16", "int8", "float32")
BLOCK = 32
_LARGEST_CODE = 127

Packed = dict[str, Tensor]


def pack(weights: Tensor, dtype: str, is_kept: Tensor | None = None) -> Packed:
    """In int8 each block has a scale of its own, and those that `is_kept` marks stay float16."""
    if dtype != "int8":
        return {"values": weights.to(getattr(torch, dtype), copy=True)}
    blocks = _blocks(weights)
    is_kept = blocks.new_zeros(len(blocks), dtype=torch.bool) if is_kept is None else is_kept
    rounded = blocks[~is_kept]
    scales = (rounded.abs().amax(1, keepdim=True) / _LARGEST_CODE).half()
    codes = (rounded / scales.float()).nan_to_num(0).round().clamp(-_LARGEST_CODE, _LARGEST_CODE)
    return {
        "codes": codes.to(torch.int8),
        "scales": scales,
        "kept": blocks[is_kept].half(),
        "kept_blocks": is_kept.nonzero()[:, 0].int(),
    }


def unpack(packed: Mapping[str, Tensor]) -> Tensor:
    """In float32, and perhaps with padding at the end. It has only operators that ONNX has."""
    if "values" in packed:
        return packed["values"].float()
    rounded, kept = packed["codes"].float() * packed["scales"].float(), packed["kept"].float()
    if not (len(rounded) and len(kept)):
        return (rounded if len(rounded) else kept).flatten()
    marks = torch.zeros(len(rounded) + len(kept), dtype=torch.int64, device=kept.device)
    marks = marks.scatter(0, packed["kept_blocks"].long(), 1)
    places = torch.where(marks == 1, len(rounded) + marks.cumsum(0), (1 - marks).cumsum(0)) - 1
    return torch.cat([rounded, kept]).index_select(0, places).flatten()


def harm_of_blocks(weights: Tensor, sensitivities: Tensor) -> Tensor:
    """Roughly how much each block's rounding to int8 adds to the squared error."""
    errors = (unpack(pack(weights, "int8"))[: len(weights)] - weights).square_()
    return _blocks(errors * sensitivities).sum(1)


def _blocks(weights: Tensor) -> Tensor:
    return pad(weights.float(), (0, -len(weights) % BLOCK)).view(-1, BLOCK)
