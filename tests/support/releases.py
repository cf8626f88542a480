"""What tests need that the oldest supported PyTorch, or its NumPy, lacks."""

import imagecodecs
import pytest
import torch

writes_12_bits = pytest.mark.skipif(
    tuple(map(int, imagecodecs.__version__.split(".")[:2])) < (2026, 3),
    reason="the imagecodecs for NumPy 1 reads such a TIFF, but cannot write one",
)


def needs_pytorch(release, what):
    return pytest.mark.skipif(torch.__version__ < release, reason=f"{what} needs PyTorch {release}")


def set_tf32(allowed):
    if torch.__version__ < "2.9":
        torch.backends.cuda.matmul.allow_tf32 = allowed
    else:
        torch.backends.cuda.matmul.fp32_precision = "tf32" if allowed else "ieee"
