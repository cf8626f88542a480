"""Where the headers, kernel sources and sample data are, in a wheel and in a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
_BUNDLE = _PACKAGE / "_resources"
_ROOT = _BUNDLE if _BUNDLE.is_dir() else _PACKAGE.parents[1]

INCLUDE_DIR = _ROOT / "include"
KERNEL_DIR = _ROOT / "src" / "kernels"
THIRD_PARTY_DIR = _ROOT / "third_party"
DATA_DIR = _ROOT / "data"
