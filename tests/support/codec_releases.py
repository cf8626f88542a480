"""What tests need that the codecs for NumPy 1 lack."""

import imagecodecs
import pytest

writes_12_bits = pytest.mark.skipif(
    tuple(map(int, imagecodecs.__version__.split(".")[:2])) < (2026, 3),
    reason="the imagecodecs for NumPy 1 reads such a TIFF, but cannot write one",
)
