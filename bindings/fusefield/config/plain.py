"""A lasting copy of a configuration, whatever kind of mapping it came in."""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from fusefield.config.section import MAX_NESTING

_MAX_DEPTH = 2 * MAX_NESTING + 4  # a nested section may sit in a list
_MAX_ARRAY_SIZE = 2**16


def plain_copy(config: object, _ancestors: tuple[object, ...] = ()) -> Any:
    """`config` in dicts, lists, strings and Python's numbers, for one that has been parsed.

    What JSON cannot hold becomes None. Only a key without effect can have such a value.
    """
    if len(_ancestors) > _MAX_DEPTH or any(config is each for each in _ancestors):
        return None
    path = (*_ancestors, config)
    if isinstance(config, str | int):
        return config
    if isinstance(config, Mapping):
        copy = {}
        for key in config:
            if isinstance(key, str):
                # OmegaConf raises on reading a value that is missing or cannot be resolved.
                with contextlib.suppress(Exception):
                    copy[key] = plain_copy(config[key], path)
        return copy
    if isinstance(config, Sequence) and not isinstance(config, bytes):
        return [plain_copy(item, path) for item in config]
    if hasattr(config, "tolist") and hasattr(config, "shape"):  # NumPy's and PyTorch's values
        is_small = math.prod(config.shape) <= _MAX_ARRAY_SIZE
        values = config.tolist() if is_small else None
        if type(values) is not type(config):  # a long double stays what it is
            return plain_copy(values, path)
    return float(config) if isinstance(config, numbers.Real) and math.isfinite(config) else None
