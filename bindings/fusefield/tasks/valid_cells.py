"""Drawing among the cells of a raster that are not holes."""

import numpy as np
import torch
from torch import Tensor

from fusefield.tasks.data import Raster, slab_slices

_WORD = 16


class ValidCells:
    """The cells that have a value in any channel, in order, with x fastest.

    It keeps a bit for each cell and a running count for each word of those, which takes a
    thirteenth of a list. Unlike drawing again after a miss, a look-up has a fixed shape, so it
    never waits for a GPU.
    """

    def __init__(self, raster: Raster, device: torch.device) -> None:
        n_cells = raster.values.size // raster.n_outputs
        words = np.zeros(-(-n_cells // _WORD), "<i2")
        start, left_over = 0, np.zeros(0, bool)
        for rows in slab_slices(raster.values):
            is_valid = np.append(left_over, ~raster.missing_at(rows).all(axis=-1))
            packed = np.packbits(is_valid, bitorder="little")
            words.view(np.uint8)[start : start + len(packed)] = packed
            start += len(is_valid) // 8
            left_over = is_valid[len(is_valid) // 8 * 8 :]

        # Tables over all words: how many bits each has, and where they are.
        bits = (np.arange(2**_WORD)[:, None] >> np.arange(_WORD)) & 1
        places = np.argsort(-bits, axis=1, kind="stable").astype(np.uint8)
        before = np.zeros(len(words) + 1, np.int64)
        before[1:] = bits.sum(axis=1, dtype=np.uint8)[words]
        np.cumsum(before, out=before)
        self.count = int(before[-1])
        self._words, self._before, self._places = (
            torch.from_numpy(each).to(device) for each in (words, before, places)
        )

    def draw(self, n: int, generator: torch.Generator) -> Tensor:
        """Uniformly, on the generator's device."""
        ranks = torch.randint(self.count, (n,), generator=generator, device=generator.device)
        return self.numbered(ranks.to(self._words.device)).to(generator.device)

    def numbered(self, ranks: Tensor) -> Tensor:
        word = torch.searchsorted(self._before, ranks, right=True) - 1
        pattern = self._words[word].long() & (2**_WORD - 1)
        return word * _WORD + self._places[pattern, ranks - self._before[word]]
