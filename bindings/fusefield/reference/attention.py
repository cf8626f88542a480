"""Attention of some queries to all keys."""

import math

import torch
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, top_k: int | None) -> Tensor:
    """Computed in the dtype of the keys and values, and returned in that of the queries."""
    scores = (q.to(k.dtype) @ k.mT) * scale
    if top_k:
        scores = scores.masked_fill(_is_beaten(scores.detach(), top_k), -math.inf)
    return (scores.softmax(-1) @ v).to(q.dtype)


def _is_beaten(scores: Tensor, top_k: int) -> Tensor:
    """Ties go to the lower index, which `topk` does not promise. NaN is never beaten."""
    best = scores.topk(top_k).values
    is_tied, n_places = scores == best[..., -1:], (best == best[..., -1:]).sum(-1, keepdim=True)
    return (scores < best[..., -1:]) | (
        is_tied & (is_tied.cumsum(-1, dtype=torch.int32) > n_places)
    )
