"""Whether stored parameters mean the same to a model as to the release that trained them."""

from __future__ import annotations

import warnings
from dataclasses import replace

from fusefield.config.section import Section
from fusefield.specs.encoding import Composite, EncodingSpec, Leaf, OneBlob, Padded
from fusefield.specs.encoding_parser import TRAINED_WITH, parse_encoding
from fusefield.specs.grid import Grid
from fusefield.specs.model import ModelSpec
from fusefield.specs.network import PADDING

_MEANINGS = {
    "tcnn-1": "tiny-cuda-nn before June 2025",
    "tcnn-2": "tiny-cuda-nn 2.0",
    "tcnn-2-jit": "2.0 with JIT fusion",
    "fusefield": "Fusefield",
}


def release_of(spec: ModelSpec) -> str:
    """Whose rules the model follows."""
    section = Section(spec.encoding_config or {}, "encoding")
    return section.choice("trained_with", "fusefield", TRAINED_WITH)


def doubt_about(spec: ModelSpec, stored_release: object) -> str | None:
    """A warning for parameters that are marked with a release, or with None, if one is due."""
    own, network = release_of(spec), spec.network
    if stored_release in TRAINED_WITH:
        if stored_release == own or _reading(spec, str(stored_release)) == _reading(spec, own):
            return None
        return (
            f'these parameters were saved by a model with "trained_with": "{stored_release}", and'
            " give other values in this one. Set that key in its outermost encoding"
        )
    is_chosen = spec.encoding_config is None or "trained_with" in spec.encoding_config
    is_ours_alone = spec.attentions or (network and (network.bias or network.skip_connections))
    if is_chosen or is_ours_alone:
        return None
    ours = _reading(spec, own)
    others = [release for release in TRAINED_WITH if _reading(spec, release) != ours]
    if not others:
        return None
    choices = ", ".join(f'"{release}" for {meaning}' for release, meaning in _MEANINGS.items())
    return (
        "these parameters do not say which release trained them, and would give wrong values here"
        f' if it was {" or ".join(others)}. Set "trained_with" in the outermost encoding, or'
        f" FUSEFIELD_TRAINED_WITH for an unedited tinycudann program: {choices}"
    )


def _reading(spec: ModelSpec, release: str) -> EncodingSpec:
    config = {**spec.encoding_config, "trained_with": release}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the model gave them when it was built
        encoding = parse_encoding(config, spec.n_inputs, feeds_network=bool(spec.network))
    return _essence(encoding.padded_to_multiple(PADDING if spec.network else 1))


def _essence(node: EncodingSpec, is_padded: bool = False) -> EncodingSpec:
    """Without the differences that change no value in and around the unit cube."""
    if isinstance(node, Composite):
        return replace(node, children=tuple(map(_essence, node.children)))
    if isinstance(node, Padded):
        return _essence(node.leaf, is_padded=True).padded(node.n_columns)
    if isinstance(node, OneBlob):
        node = replace(node, edge_period=node.edge_period or node.n_bins)
    if isinstance(node, Grid):
        levels = (replace(each, n_indexed_axes=0) if each.hashed else each for each in node.levels)
        node = replace(node, levels=tuple(levels))
    assert isinstance(node, Leaf)
    return node if is_padded else replace(node, pad_value=0, pad_in_front=False)
