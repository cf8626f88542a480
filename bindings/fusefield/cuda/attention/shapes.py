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
    n_tiles: float  # of float32 sums, for each tile that is streamed
    rows: tuple[int, ...]  # that a tile may have
    owns_keys: bool = False


class Shape(NamedTuple):
    """As the last arguments of `Attention` in attention/problem.cuh."""

    n_rows: int
    n_stages: int
    n_groups: int
    min_blocks: int
    mode: int = 0

    def shared_bytes(self, needs: Needs, limits: Limits) -> int:
        held = 2 * GROUP_ROWS * needs.held * (limits.arch == 90)
        of_groups = self.n_groups * (held + 16 * self.n_rows * needs.owns_keys)
        return self.n_stages * self.n_rows * needs.row_bytes + RING_BYTES + of_groups

    def fits(self, needs: Needs, limits: Limits) -> bool:
        registers = needs.registers + needs.held // 4 * (limits.arch != 90) + _SPARE_REGISTERS
        registers += int((needs.n_tiles + (self.n_stages > 2) / 2) * self.n_rows / 2)
        return (
            self.n_rows in needs.rows
            and registers <= 512 // (self.n_groups * self.min_blocks) // 8 * 8
            and limits.blocks_that_fit(self.shared_bytes(needs, limits)) >= self.min_blocks
        )


# The best first.
_ON_HOPPER = [
    Shape(128, 2, 2, 2),
    Shape(128, 2, 3, 1),
    Shape(64, 2, 2, 2),
    Shape(64, 4, 3, 1),
    Shape(64, 4, 2, 1),
    Shape(64, 3, 2, 1),
    Shape(32, 3, 2, 1),
]
_ELSEWHERE = [Shape(64, 2, 2, 2), Shape(64, 2, 2, 1), Shape(32, 2, 2, 1)]


@functools.cache
def shape_for(needs: Needs, limits: Limits) -> Shape | None:
    shapes = _ON_HOPPER if limits.arch == 90 else _ELSEWHERE
    return next((shape for shape in shapes if shape.fits(needs, limits)), None)


@functools.lru_cache(maxsize=1024)
def splits_for(n_jobs: int, n_pieces: int, n_resident: int, start_cost: float) -> int:
    """Among how many blocks to split each job's pieces, so that the last wave is full."""

    def cost(n_splits: int) -> float:
        n_waves = ceil_div(n_jobs * n_splits, n_resident)
        return n_waves * (ceil_div(n_pieces, n_splits) + start_cost)

    options = {min(max(n_waves * n_resident // n_jobs, 1), n_pieces) for n_waves in range(1, 9)}
    return min(sorted(options), key=cost)
