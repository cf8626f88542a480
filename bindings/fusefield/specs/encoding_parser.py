"""From an encoding's configuration to its tree."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from fusefield.config.section import Section
from fusefield.errors import ConfigError
from fusefield.specs.encoding import (
    Composite,
    Empty,
    EncodingSpec,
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
    *("Composite", "NRC", "OneBlobFrequency"),
)
REDUCTIONS = ("Concatenation", "Sum", "Product")
TRAINED_WITH = ("fusefield", "tcnn-1", "tcnn-2", "tcnn-2-jit")
MAX_FREQUENCIES = 64
MAX_BINS = 2**12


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
