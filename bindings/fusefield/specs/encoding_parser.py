"""From an encoding's configuration to its tree."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fusefield.config.section import Section
from fusefield.errors import ConfigError
from fusefield.specs.encoding import (
    MAX_TOP_K,
    Attention,
    Composite,
    Empty,
    EncodingSpec,
    Fourier,
    Frequency,
    Identity,
    Leaf,
    OneBlob,
    Padded,
    SphericalHarmonics,
    TriangleWave,
)
from fusefield.specs.grid import GRID_TYPES, Grid, parse_grid
from fusefield.specs.sharing import Inputs, share_inputs

OTYPES = (
    *GRID_TYPES,
    *("Identity", "Frequency", "TriangleWave", "OneBlob", "SphericalHarmonics", "Empty"),
    *("Fourier", "Attention", "Composite", "NRC", "OneBlobFrequency"),
)
REDUCTIONS = ("Concatenation", "Sum", "Product")
TRAINED_WITH = ("fusefield", "tcnn-1", "tcnn-2", "tcnn-2-jit")
MAX_FREQUENCIES = 64
MAX_BINS = 2**12
MAX_FOURIER_VALUES = 2**12  # each is a constant in the kernels
_NESTED_IN_ATTENTION = {"otype": "Frequency", "n_frequencies": 8}


def parse_encoding(
    config: object, n_inputs: int, feeds_network: bool, path: str = "encoding"
) -> EncodingSpec:
    section = Section(config, path)
    parser = _Parser(section.choice("trained_with", "fusefield", TRAINED_WITH))
    tree = parser.parse(section, tuple(range(n_inputs)))
    return _open_oneblobs(tree, feeds_network and _led_by_grid_or_harmonics(tree))


@dataclass
class _Parser:
    trained_with: str
    grids: list[Grid] = field(default_factory=list)

    def parse(self, section: Section, inputs: Inputs) -> EncodingSpec:
        node = self._parse_node(section, section.choice("otype", "OneBlob", OTYPES), inputs)
        section.warn_about_unknown_keys()
        return node

    def _parse_node(self, section: Section, otype: str, inputs: Inputs) -> EncodingSpec:
        jit = self.trained_with == "tcnn-2-jit"
        match otype:
            case "Identity":
                return Identity(section.real("scale", 1), section.real("offset", 0), inputs=inputs)
            case "Frequency":
                return _periodic(Frequency, section, inputs)
            case "Fourier":
                return _fourier(section, inputs)
            case "TriangleWave":
                return _periodic(TriangleWave, section, inputs)
            case "OneBlob":
                return self._oneblob(section, inputs, default_bins=16)
            case "SphericalHarmonics":
                if len(inputs) != 3:
                    raise _wrong_input_count(section, inputs, "SphericalHarmonics takes 3")
                degree = section.integer("degree", 4, 1, 8)
                return SphericalHarmonics(degree, inputs=inputs, pad_in_front=not jit)
            case "Empty":
                return Empty(inputs=inputs, pad_value=0 if jit else 1)
            case "Attention":
                return self._attention(section, inputs)
            case "Composite":
                return self._composite(section, inputs)
            case "NRC" | "OneBlobFrequency":
                return self._radiance_cache(section, inputs)
        return self._grid(section, otype, inputs)

    def _grid(self, section: Section, otype: str, inputs: Inputs) -> EncodingSpec:
        grid = parse_grid(section, otype, inputs, self.grids, self.trained_with)
        self.grids.append(grid)
        if not section.flag("include_input", False):
            return grid
        if grid.fixed_point_pos:
            raise section.error("include_input", "be false with fixed_point_pos")
        children = Identity(1.0, 0.0, inputs=inputs), grid
        return Composite("Concatenation", children, is_grid_with_input=True)

    def _attention(self, section: Section, inputs: Inputs) -> Attention:
        n_latents = section.integer("n_latents", 256, 1, 2**20)
        sizes = section.integer("n_heads", 4, 1, 256), section.integer("head_size", 32, 1, 256)
        top_k = section.integer("top_k", 0, 0, min(MAX_TOP_K, n_latents))
        given = section.child("nested") if "nested" in section else None
        nested = self.parse(
            given or Section(_NESTED_IN_ATTENTION, section.path + ".nested"), inputs
        )
        if not nested.width:
            raise section.error("nested", "be an encoding with outputs")
        return Attention(nested, n_latents, *sizes, top_k, inputs=inputs)

    def _oneblob(self, section: Section, inputs: Inputs, default_bins: int) -> OneBlob:
        n_bins = section.integer("n_bins", default_bins, 1, MAX_BINS)
        if n_bins & (n_bins - 1):
            raise section.error("n_bins", "be a power of two")
        periods = {"fusefield": n_bins, "tcnn-2-jit": 0}
        return OneBlob(n_bins, periods.get(self.trained_with, min(n_bins, 32)), inputs=inputs)

    def _radiance_cache(self, section: Section, inputs: Inputs) -> Composite:
        if len(inputs) < 8:
            raise _wrong_input_count(section, inputs, "NRC takes at least 8")
        children = (
            _periodic(TriangleWave, section, inputs[:3]),
            self._oneblob(section, inputs[3:8], default_bins=4),
            Identity(1.0, 0.0, inputs=inputs[8:]),
        )
        return Composite("Concatenation", tuple(child for child in children if child.inputs))

    def _composite(self, section: Section, inputs: Inputs) -> Composite:
        reduction = section.choice("reduction", "Concatenation", REDUCTIONS)
        nested = section.children("nested")
        children = []
        for child_section, child_inputs in zip(nested, share_inputs(nested, inputs), strict=True):
            if child_inputs:
                child = self.parse(child_section, child_inputs)
                children.append(child.padded_to_multiple(child.alignment))
        if not children:
            raise section.error("nested", "give at least one encoding an input")

        if reduction == "Concatenation":
            end = 0
            for i, following in enumerate(children[1:]):
                children[i] = children[i].padded(-(end + children[i].width) % following.alignment)
                end += children[i].width
        else:
            alignment = math.lcm(*(child.alignment for child in children))
            children = [child.padded_to_multiple(alignment) for child in children]
            widths = [child.width for child in children]
            if len(set(widths)) > 1:
                raise section.error("nested", f"have equal widths for a {reduction}, not {widths}")
        return Composite(reduction, tuple(children))


def _periodic(kind: type[Frequency | TriangleWave], section: Section, inputs: Inputs) -> Leaf:
    n_frequencies = section.integer("n_frequencies", 12, 0, MAX_FREQUENCIES)
    return kind(n_frequencies, inputs=inputs) if n_frequencies else Empty(inputs=inputs)


def _fourier(section: Section, inputs: Inputs) -> Fourier:
    count = section.integer("n_frequencies", 64, 1, MAX_FOURIER_VALUES // len(inputs))
    # Among more inputs, so few frequencies of a large scale would leave out all low ones.
    scale = section.real("scale", min(10, 80 / len(inputs) ** 3), above=0, maximum=2**20)
    # NumPy keeps this generator's numbers for ever, so a stored configuration gives them again.
    generator = np.random.RandomState(section.integer("seed", 1337, 0, 2**32 - 1))
    rows = generator.normal(0, scale, (count, len(inputs))).astype(np.float32)
    return Fourier(tuple(map(tuple, rows.tolist())), inputs=inputs)


def _wrong_input_count(section: Section, inputs: Inputs, rule: str) -> ConfigError:
    return ConfigError(f"{section.path} has {len(inputs)} inputs, but {rule}")


def _led_by_grid_or_harmonics(node: EncodingSpec) -> bool:
    while isinstance(node, Composite):
        node = node.children[-1 if node.is_grid_with_input else 0]
    return isinstance(node.leaves[0], Grid | SphericalHarmonics)


def _open_oneblobs(node: EncodingSpec, is_open: bool) -> EncodingSpec:
    """In tiny-cuda-nn, a OneBlob that follows a grid or harmonics has no edge period."""
    match node:
        case OneBlob() if is_open:
            return replace(node, edge_period=0)
        case Padded():
            return _open_oneblobs(node.leaf, is_open).padded(node.n_columns)
        case Composite():
            if node.reduction != "Concatenation":
                is_open = _led_by_grid_or_harmonics(node)
            return replace(node, children=tuple(_open_oneblobs(c, is_open) for c in node.children))
    return node
