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
    n_missing, key_size, value_size = -k.shape[1] % n_rows, k.shape[2], v.shape[2]
    keys, values = (
        pad(each, (0, 0, 0, n_missing)) if n_missing else each
        for each in (k / key_units, v / value_units)
    )
    # A thread has 8 of every 32 columns side by side, and 2 of every 8 keys; see `codes_of`.
    keys = keys.reshape(-1, n_rows, key_size // 32, 4, 2, 4).permute(0, 2, 4, 1, 3, 5)
    values = values.reshape(-1, n_rows // 16, 2, 4, 2, value_size // 32, 4, 4, 2)
    values = values.permute(0, 1, 5, 7, 6, 8, 3, 2, 4)
    tiles = k.new_empty((len(keys), n_rows * (key_size + value_size)), dtype=torch.uint8)
    parts = tiles.view(FLOAT8).split([n_rows * key_size, n_rows * value_size], 1)
    for part, codes in zip(parts, (keys, values), strict=True):
        part.view(codes.shape).copy_(codes)
    return tiles, key_units.contiguous(), value_units.contiguous()
