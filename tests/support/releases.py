"""What tests need that the oldest supported PyTorch lacks."""

import pytest
import torch


def needs_pytorch(release, what):
    return pytest.mark.skipif(torch.__version__ < release, reason=f"{what} needs PyTorch {release}")


def set_tf32(allowed):
    if torch.__version__ < "2.9":
        torch.backends.cuda.matmul.allow_tf32 = allowed
    else:
        torch.backends.cuda.matmul.fp32_precision = "tf32" if allowed else "ieee"
