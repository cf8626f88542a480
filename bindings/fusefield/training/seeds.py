"""The seeds of stochastic interpolation, from a counter that a checkpoint can hold."""

from torch import Tensor

from fusefield.reference.grid import SAMPLE_SALT
from fusefield.training.ranks import Ranks, digest

# What a step adds to the seed: the draws of as many samples as the golden ratio of 2^32, which
# keeps all steps' runs of draws apart.
SEED_STRIDE = SAMPLE_SALT * 0x9E3779B9 % 2**32
SEED_BITS = 56


def seed_of_rank(seed: Tensor, ranks: Ranks | None) -> Tensor:
    return seed + digest(ranks.rank, n_bytes=4) if ranks and ranks.rank else seed
