"""A model's resolved configuration, with the keys and spellings that tiny-cuda-nn reports."""

from dataclasses import MISSING, fields
from typing import Any

from fusefield.specs import encoding
from fusefield.specs.grid import Grid
from fusefield.specs.model import ModelSpec

_NETWORK_KEYS = ("activation", "n_hidden_layers", "n_neurons", "otype", "output_activation")
_LEAF_KEYS: dict[type, tuple[str, ...]] = {
    encoding.Identity: ("offset", "scale"),
    encoding.Frequency: ("n_frequencies",),
    encoding.Fourier: ("frequencies",),
    encoding.TriangleWave: ("n_frequencies",),
    encoding.OneBlob: ("n_bins",),
    encoding.SphericalHarmonics: ("degree",),
    encoding.Empty: (),
    encoding.Attention: ("head_size", "n_heads", "n_latents", "top_k"),
    Grid: (
        *("base_resolution", "hash", "interpolation"),
        *("n_features_per_level", "per_level_scale", "type"),
    ),
}


def describe(spec: ModelSpec) -> dict[str, Any]:
    """Keys that tiny-cuda-nn omits or lacks appear only when they differ from their default."""
    described = _describe_encoding(spec.encoding)
    if not spec.network:
        return described
    network = {key: getattr(spec.network, key) for key in _NETWORK_KEYS}
    for field in fields(spec.network):
        value = getattr(spec.network, field.name)
        if field.default not in (MISSING, value):
            network[field.name] = list(value) if isinstance(value, tuple) else value
    return {
        "encoding": described,
        "network": dict(sorted(network.items())),
        "otype": "NetworkWithInputEncoding",
    }


def _describe_encoding(node: encoding.EncodingSpec) -> dict[str, Any]:
    if isinstance(node, encoding.Padded):
        return _describe_encoding(node.leaf)
    values: dict[str, Any] = {"otype": type(node).__name__}
    if not isinstance(node, encoding.Composite):
        values |= {key: getattr(node, key) for key in _LEAF_KEYS[type(node)]}
    elif node.is_grid_with_input:
        values = _describe_encoding(node.children[1]) | {"include_input": True}
    else:
        values["nested"] = [_describe_encoding(child) for child in node.children]
        if node.reduction != "Concatenation":
            values["reduction"] = node.reduction
    if isinstance(node, encoding.Attention):
        values["nested"] = _describe_encoding(node.nested)
    if isinstance(node, Grid):
        values["n_levels"] = len(node.levels)
        if node.type == "Hash":
            values["log2_hashmap_size"] = node.log2_hashmap_size
        for flag in ("align_corners", "fixed_point_pos", "stochastic_interpolation"):
            if getattr(node, flag):
                values[flag] = True
        if node.bounds:
            values["bounds"] = [list(corner) for corner in node.bounds]
    return dict(sorted(values.items()))
