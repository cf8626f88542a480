"""The names that programs reach for in tiny-cuda-nn's C++ extension."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fusefield.config.section import Section
from fusefield.cuda import cache
from fusefield.specs.encoding_parser import TRAINED_WITH
from fusefield.specs.model import ModelSpec, parse_encoding_model, parse_network_model
from tinycudann._log import LogSeverity, logging_warnings, set_log_callback
from tinycudann._native_module import NativeModule as Module
from tinycudann._precision import Precision, default_loss_scale, dtype_of, preferred_precision

__all__ = [
    "LogSeverity",
    "Module",
    "Precision",
    "batch_size_granularity",
    "create_encoding",
    "create_network",
    "create_network_with_input_encoding",
    "default_loss_scale",
    "free_temporary_memory",
    "has_networks",
    "preferred_precision",
    "rtc_set_cache_dir",
    "rtc_set_include_dir",
    "set_log_callback",
    "supports_jit_fusion",
]

_ORIGIN_VARIABLE = "FUSEFIELD_TRAINED_WITH"


@logging_warnings()
def create_encoding(
    n_input_dims: int, encoding: Mapping[str, Any], precision: Precision | None = None
) -> Module:
    """A precision of None, here and below, is the device's default."""
    return _create(parse_encoding_model(n_input_dims, _with_origin(encoding)), precision)


def create_network(
    n_input_dims: int,
    n_output_dims: int,
    network: Mapping[str, Any],
    precision: Precision | None = None,
) -> Module:
    identity = {"otype": "Identity"}
    return create_network_with_input_encoding(
        n_input_dims, n_output_dims, identity, network, precision
    )


@logging_warnings()
def create_network_with_input_encoding(
    n_input_dims: int,
    n_output_dims: int,
    encoding: Mapping[str, Any],
    network: Mapping[str, Any],
    precision: Precision | None = None,
) -> Module:
    spec = parse_network_model(n_input_dims, n_output_dims, _with_origin(encoding), network)
    return _create(spec, precision)


def batch_size_granularity() -> int:
    """What tiny-cuda-nn's batches are multiples of. Fusefield takes any size."""
    return 256


def has_networks() -> bool:
    """tiny-cuda-nn can be built without networks. Fusefield cannot."""
    return True


def rtc_set_cache_dir(dir: str | os.PathLike[str] | None) -> None:
    """Says where compiled kernels are kept from now on, in place of FUSEFIELD_CACHE_DIR.

    Args:
        dir: A folder that exists. With an empty name or None, nothing is kept.

    Example:
        >>> import os
        >>> if os.path.isdir("compiled-kernels"):
        ...     tinycudann.rtc_set_cache_dir("compiled-kernels")
    """
    if dir and not Path(dir).is_dir():
        raise NotADirectoryError(f"the cache of kernels must be a folder that exists, not {dir}")
    cache.set_directory(Path(dir).absolute() if dir else None)


def rtc_set_include_dir(dir: str | os.PathLike[str]) -> None:
    """Has no effect, because the kernels do not use tiny-cuda-nn's headers."""


def supports_jit_fusion() -> bool:
    """Whether the current GPU can run the kernels, which are all compiled at run time."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)


def free_temporary_memory() -> None:
    """Scratch memory comes from PyTorch's allocator, so this empties that one's cache."""
    torch.cuda.empty_cache()


def _create(spec: ModelSpec, precision: Precision | None) -> Module:
    return Module(spec, None if precision is None else dtype_of(precision))


def _with_origin(encoding: object) -> object:
    """An unedited program cannot set "trained_with", so the environment gives its default."""
    if not os.environ.get(_ORIGIN_VARIABLE) or not isinstance(encoding, Mapping):
        return encoding
    origin = Section(os.environ, "environment").choice(_ORIGIN_VARIABLE, None, TRAINED_WITH)
    return {"trained_with": origin, **encoding}
