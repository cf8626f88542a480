"""The seed of stochastic interpolation, for a batch that goes through in chunks."""

import torch
from torch import Tensor

from fusefield.reference.grid import SAMPLE_SALT, Seed
from fusefield.specs.model import ModelSpec


def chunk_seed(seed: Seed, first_sample: int) -> Seed:
    """The seed with which a chunk draws what the whole batch would have drawn."""
    return seed + first_sample * SAMPLE_SALT % 2**32 if first_sample else seed


def seed_on_device(spec: ModelSpec, seed: Seed, first_sample: int, x: Tensor) -> Tensor | None:
    if not spec.is_stochastic:
        return None
    seed = chunk_seed(seed, first_sample)
    return seed if isinstance(seed, Tensor) else x.new_full((), seed, dtype=torch.int64)
