"""Attention of some queries to all keys."""

import math

import torch
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, top_k: int | None) -> Tensor:
    """Computed in float32 or better, and returned in the dtype of the queries."""
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = (q.to(wide) @ k.to(wide).mT) * scale
    if top_k:
        scores = scores.masked_fill(is_beaten(scores.detach(), top_k), -math.inf)
    return (scores.softmax(-1) @ v.to(wide)).to(q.dtype)


def is_beaten(scores: Tensor, top_k: int) -> Tensor:
    """Ties go to the lower index, which `topk` does not promise. NaN is never beaten."""
    best = scores.topk(top_k).values
    is_tied, n_places = scores == best[..., -1:], (best == best[..., -1:]).sum(-1, keepdim=True)
    return (scores < best[..., -1:]) | (
        is_tied & (is_tied.cumsum(-1, dtype=torch.int32) > n_places)
    )
