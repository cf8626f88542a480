"""tiny-cuda-nn keeps an extension here for each GPU, such as `_90_C`. All are `tinycudann._C`."""

import tinycudann  # noqa: F401 (it makes them importable)
