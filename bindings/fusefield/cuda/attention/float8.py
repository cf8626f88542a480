"""Keys and values in FP8, laid out as attention_float8.cu streams them. See `Blocked`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.reference.quantized import LARGEST_CODE

FLOAT8 = torch.float8_e4m3fn
_LEAST_MAGNITUDE = 1e-15


def float8_tiles(k: Tensor, v: Tensor, n_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tiles, the scale of each set's keys, and that of each column of its values."""
    k = k - k.mean(1, keepdim=True, dtype=torch.float32)  # which no softmax notices
    key_units, value_units = (
        torch.linalg.vector_norm(each, torch.inf, axes, True, dtype=torch.float32)
        .clamp_(min=_LEAST_MAGNITUDE)
        .div_(LARGEST_CODE[FLOAT8])
        for each, axes in ((k, (1, 2)), (v, (1,)))
    )
    keys, values = _codes(k / key_units, n_rows), _codes(v / value_units, n_rows)
    # A thread has 8 of every 32 columns side by side, and 2 of every 8 keys; see `codes_of`.
    keys = keys.view(len(keys), n_rows, -1, 4, 2, 4).permute(0, 2, 4, 1, 3, 5)
    values = values.view(len(values), n_rows // 16, 2, 4, 2, -1, 4, 4, 2)
    values = values.permute(0, 1, 5, 7, 6, 8, 3, 2, 4)
    tiles = torch.cat([each.reshape(len(each), -1) for each in (keys, values)], 1)
    return tiles, key_units.contiguous(), value_units.contiguous()


def _codes(rows: Tensor, n_rows: int) -> Tensor:
    """[tiles, n_rows, size]"""
    codes, n_missing = rows.to(FLOAT8).view(torch.uint8), -rows.shape[1] % n_rows
    codes = pad(codes, (0, 0, 0, n_missing)) if n_missing else codes
    return codes.contiguous().view(-1, n_rows, rows.shape[2])
