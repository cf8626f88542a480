"""Keys and values, which are few, laid out as the kernels stream them. See `Blocked`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.reference.quantized import LARGEST_CODE

_LARGEST_CODE = LARGEST_CODE[torch.float8_e4m3fn]
_LEAST_MAGNITUDE = 1e-15


def key_tiles(k: Tensor, v: Tensor, n_rows: int) -> Tensor:
    """From [sets, keys, size] in 16 bits."""
    return torch.cat([_blocked(_in_tiles(each, n_rows)) for each in (k, v)], 2).contiguous()


def float8_tiles(k: Tensor, v: Tensor, n_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tiles, the scale of each set's keys, and that of each column of its values."""
    k = k.float() - k.mean(1, keepdim=True, dtype=torch.float32)  # which no softmax notices
    key_units, value_units = (
        each.abs().amax(axes, True).float().clamp(min=_LEAST_MAGNITUDE) / _LARGEST_CODE
        for each, axes in ((k, (1, 2)), (v, (1,)))
    )
    keys, values = _in_tiles(k / key_units, n_rows), _in_tiles(v / value_units, n_rows).mT
    tiles = torch.cat([_blocked(_as_pairs_of_codes(each)).flatten(2) for each in (keys, values)], 2)
    return tiles, key_units.contiguous(), value_units.contiguous()


def _in_tiles(rows: Tensor, n_rows: int) -> Tensor:
    n_missing = -rows.shape[1] % n_rows
    rows = pad(rows, (0, 0, 0, n_missing)) if n_missing else rows
    return rows.view(rows.shape[0], -1, n_rows, rows.shape[2])


def _blocked(tiles: Tensor) -> Tensor:
    return tiles.view(*tiles.shape[:3], -1, 8).transpose(2, 3)


def _as_pairs_of_codes(tiles: Tensor) -> Tensor:
    """In the order in which a thread packs its own; see `codes_of`."""
    reordered = tiles.reshape(*tiles.shape[:3], -1, 2, 4, 2).transpose(4, 5).flatten(3)
    return reordered.to(torch.float8_e4m3fn).view(torch.uint8).contiguous().view(torch.int16)
