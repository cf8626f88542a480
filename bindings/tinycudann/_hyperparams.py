"""A model's resolved configuration, with the keys and spellings that tiny-cuda-nn reports."""

from typing import Any

from fusefield.specs import encoding
from fusefield.specs.grid import Grid
from fusefield.specs.model import ModelSpec

_NETWORK_KEYS = ("activation", "n_hidden_layers", "n_neurons", "otype", "output_activation")
_LEAF_KEYS: dict[type, tuple[str, ...]] = {
    encoding.Identity: ("offset", "scale"),
    encoding.Frequency: ("n_frequencies",),
    encoding.TriangleWave: ("n_frequencies",),
    encoding.OneBlob: ("n_bins",),
    encoding.SphericalHarmonics: ("degree",),
    encoding.Empty: (),
    Grid: (
        *("base_resolution", "hash", "interpolation"),
        *("n_features_per_level", "per_level_scale", "type"),
    ),
}


def describe(spec: ModelSpec) -> dict[str, Any]:
    if not spec.network:
        return _describe_encoding(spec.encoding)
    return {
        "encoding": _describe_encoding(spec.encoding),
        "network": {key: getattr(spec.network, key) for key in _NETWORK_KEYS},
        "otype": "NetworkWithInputEncoding",
    }


def _describe_encoding(node: encoding.EncodingSpec) -> dict[str, Any]:
    """Keys that tiny-cuda-nn omits appear only when they differ from their default."""
    if isinstance(node, encoding.Padded):
        return _describe_encoding(node.leaf)
    values: dict[str, Any] = {"otype": type(node).__name__}
    if isinstance(node, encoding.Composite):
        values["nested"] = [_describe_encoding(child) for child in node.children]
        if node.reduction != "Concatenation":
            values["reduction"] = node.reduction
    else:
        values |= {key: getattr(node, key) for key in _LEAF_KEYS[type(node)]}
    if isinstance(node, Grid):
        values["n_levels"] = len(node.levels)
        if node.type == "Hash":
            values["log2_hashmap_size"] = node.log2_hashmap_size
        for flag in ("fixed_point_pos", "stochastic_interpolation"):
            if getattr(node, flag):
                values[flag] = True
    return dict(sorted(values.items()))
