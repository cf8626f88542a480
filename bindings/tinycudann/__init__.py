"""Fusefield under tiny-cuda-nn's import name, so that its programs run unedited."""

import os

if os.environ.get("FUSEFIELD_HIDE_TINYCUDANN", "") not in ("", "0"):
    # Programs then take their own fallback, whose checkpoints may have other keys.
    raise ModuleNotFoundError("FUSEFIELD_HIDE_TINYCUDANN hides tinycudann", name=__name__)

from tinycudann.modules import (
    Encoding,
    Network,
    NetworkWithInputEncoding,
    free_temporary_memory,
    rtc_set_cache_dir,
    supports_jit_fusion,
)

__all__ = [
    "Encoding",
    "Network",
    "NetworkWithInputEncoding",
    "free_temporary_memory",
    "rtc_set_cache_dir",
    "supports_jit_fusion",
]
