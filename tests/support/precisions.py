"""The precisions that matrix products come in."""

from typing import NamedTuple

import pytest
import torch


class Precision(NamedTuple):
    dtype: torch.dtype
    tf32: bool
    oldest_arch: int

    def skip_unless_on(self, gpu):
        if gpu.runtime.limits.arch < self.oldest_arch:
            pytest.skip("these tensor cores lack this precision")


PRECISIONS = {
    "float16": Precision(torch.float16, False, 75),
    "bfloat16": Precision(torch.bfloat16, False, 80),
    "tf32": Precision(torch.float32, True, 80),
    "float32": Precision(torch.float32, False, 75),
}

every_precision = pytest.mark.parametrize("precision", PRECISIONS.values(), ids=PRECISIONS)
