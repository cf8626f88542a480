"""What each column of an encoding holds, for code that treats a first layer's weights by kind."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fusefield.specs.encoding import Composite, EncodingSpec, Identity, Padded
from fusefield.specs.grid import Grid


@dataclass(frozen=True)
class Column:
    """Any function of the inputs. The subclasses are those that have more to say."""


@dataclass(frozen=True)
class Constant(Column):
    value: float


@dataclass(frozen=True)
class ScaledInput(Column):
    input: int
    scale: float
    offset: float


@dataclass(frozen=True)
class Feature(Column):
    """A feature of a grid, or a sum of some."""


def columns_of(node: EncodingSpec) -> list[Column]:
    match node:
        case Identity():
            return [ScaledInput(index, node.scale, node.offset) for index in node.inputs]
        case Grid():
            return [Feature()] * node.width
        case Padded(leaf=leaf):
            padding: list[Column] = [Constant(leaf.pad_value)] * node.n_columns
            return padding + columns_of(leaf) if leaf.pad_in_front else columns_of(leaf) + padding
        case Composite():
            parts = [columns_of(child) for child in node.children]
            if node.reduction == "Concatenation":
                return [column for part in parts for column in part]
            return [_reduced(node.reduction, terms) for terms in zip(*parts, strict=True)]
    return [Column()] * node.width


def constants_of(node: EncodingSpec) -> dict[int, float]:
    """The padding: the value in each column that no input changes."""
    columns = enumerate(columns_of(node))
    return {i: column.value for i, column in columns if isinstance(column, Constant)}


def _reduced(reduction: str, terms: tuple[Column, ...]) -> Column:
    values = [term.value for term in terms if isinstance(term, Constant)]
    if len(values) == len(terms):
        return Constant(sum(values) if reduction == "Sum" else math.prod(values))
    if len(terms) == 1 or (reduction == "Sum" and set(terms) == {Feature()}):
        return terms[0]
    return Column()
