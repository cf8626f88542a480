"""A model's spec as JSON, which is how a traced graph names its model.

Exported programs store this text, so classes and fields keep their names, and a new field needs a
default that means what its absence did.
"""

import dataclasses
import json
from typing import Any

from fusefield.errors import ConfigError
from fusefield.specs import encoding, grid, model, network
from fusefield.specs.model import ModelSpec

_CLASSES = {
    name: member
    for module in (encoding, grid, model, network)
    for name, member in vars(module).items()
    if isinstance(member, type) and dataclasses.is_dataclass(member)
}


def spec_to_text(spec: ModelSpec) -> str:
    return json.dumps(spec, default=_fields_of, separators=(",", ":"))


def spec_from_text(text: str) -> ModelSpec:
    try:
        spec = _build(json.loads(text))
        if not isinstance(spec, ModelSpec):
            raise ValueError("it describes no model")
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ConfigError(
            f"this program's model is damaged, or needs a newer Fusefield: {error!r}"
        ) from None
    return spec


def _fields_of(node: Any) -> dict[str, Any]:
    values = ((f, getattr(node, f.name)) for f in dataclasses.fields(node) if f.compare)
    return {type(node).__name__: {f.name: value for f, value in values if value != f.default}}


def _build(value: Any) -> Any:
    if isinstance(value, dict):
        ((name, fields),) = value.items()
        return _CLASSES[name](**{key: _build(field) for key, field in dict(fields).items()})
    if isinstance(value, list):
        return tuple(map(_build, value))
    if isinstance(value, str) and not value.isalnum():  # names become parts of CUDA source
        raise ValueError(f"{value!r} is not a name")
    return value
