"""Where NVRTC finds CUTLASS's headers, and those that they need."""

import functools
from collections.abc import Iterable
from pathlib import Path

from fusefield.cuda import nvrtc_library
from fusefield.errors import KernelError
from fusefield.resources import THIRD_PARTY_DIR


def is_used_by(sources: Iterable[str]) -> bool:
    return any("#include <cut" in source for source in sources)  # cute/ or cutlass/


@functools.cache
def fingerprint() -> str:
    """Stands for the bundled headers in cache keys, so that a hit reads none of them."""
    try:
        return (THIRD_PARTY_DIR / "fingerprint").read_text(encoding="ascii")
    except FileNotFoundError:
        raise KernelError(
            f"cannot find CUTLASS's headers in {THIRD_PARTY_DIR}, where the build puts them:"
            " install Fusefield again"
        ) from None


def include_directories() -> list[Path]:
    fingerprint()
    cccl = THIRD_PARTY_DIR / "cccl" / "include"
    # CUTLASS spells CCCL's headers with cccl/ in front under CUDA 13, and without under 12.
    bundled = [THIRD_PARTY_DIR / "cutlass" / "include", cccl, cccl / "cccl"]
    return [*bundled, nvrtc_library.runtime_headers()]
