"""How the attention kernels divide a multiprocessor, and their work among blocks."""

import functools
from typing import NamedTuple

from fusefield.cuda.launch import RING_BYTES, Limits, ceil_div

GROUP_ROWS = 64
GROUP_THREADS = 128
_SPARE_REGISTERS = 32  # for addresses, counters and statistics


class Needs(NamedTuple):
    """Of one kernel."""

    held: int  # columns of 16 bits, of the rows that a group owns
    row_bytes: int  # of those that are streamed
    registers: int  # that are in use throughout
    n_products: int  # of the own rows and each tile
    rows: tuple[int, ...]  # that a tile may have
    n_terms: int = 1
    owns_keys: bool = False


class Shape(NamedTuple):
    """As the last arguments of `Attention` in attention/problem.cuh."""

    n_rows: int
    n_stages: int
    n_groups: int
    min_blocks: int
    interleaves: bool = False

    def shared_bytes(self, needs: Needs, limits: Limits) -> int:
        held = 2 * GROUP_ROWS * needs.held * (limits.arch == 90)
        of_groups = self.n_groups * (held + 16 * self.n_rows * needs.owns_keys)
        return self.n_stages * self.n_rows * needs.row_bytes + RING_BYTES + of_groups

    def fits(self, needs: Needs, limits: Limits) -> bool:
        n_more_weights = (needs.n_terms - 1) * self.interleaves + (self.n_stages > 2)
        registers = needs.registers + needs.held // 4 * (limits.arch != 90) + _SPARE_REGISTERS
        registers += (2 * needs.n_products + n_more_weights) * self.n_rows // 4
        return (
            self.n_rows in needs.rows
            and registers <= 512 // (self.n_groups * self.min_blocks) // 8 * 8
            and limits.blocks_that_fit(self.shared_bytes(needs, limits)) >= self.min_blocks
        )


# The best first. Blocks drift apart, so that one's products hide another's exponentials. But the
# groups of a block share each tile, which spares the L2 cache.
_OVER_KEYS = (128, 2, 1, 4), (128, 2, 2, 2), (64, 2, 2, 2), (64, 2, 1, 3), (64, 4, 2, 1)
_OVER_QUERIES = (64, 2, 2, 2), (64, 2, 1, 3), (64, 2, 1, 2), (64, 2, 2, 1), (32, 2, 1, 2)
_WITHOUT_WGMMA = (64, 2, 2, 2), (64, 2, 2, 1), (32, 2, 2, 1)


@functools.cache
def shape_for(needs: Needs, limits: Limits) -> Shape | None:
    if limits.arch == 90:
        options = _OVER_QUERIES if needs.owns_keys else _OVER_KEYS
        shapes = [Shape(*each, interleaves) for each in options for interleaves in (True, False)]
    else:
        shapes = [Shape(*each) for each in _WITHOUT_WGMMA]
    return next((shape for shape in shapes if shape.fits(needs, limits)), None)


@functools.lru_cache(maxsize=1024)
def splits_for(n_jobs: int, n_pieces: int, n_resident: int, start_cost: float) -> int:
    """Among how many blocks to split each job's pieces, so that the last wave is full."""

    def cost(n_splits: int) -> float:
        n_waves = ceil_div(n_jobs * n_splits, n_resident)
        return n_waves * (ceil_div(n_pieces, n_splits) + start_cost)

    options = {min(max(n_waves * n_resident // n_jobs, 1), n_pieces) for n_waves in range(1, 9)}
    return min(sorted(options), key=cost)
