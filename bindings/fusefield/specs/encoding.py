"""An encoding as a tree whose padding is explicit, so that no back end needs the layout rules."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

MAX_TOP_K = 32


@dataclass(frozen=True)
class EncodingSpec:
    """A node of the tree: a function from a sample to `width` columns."""

    @property
    def width(self) -> int:
        raise NotImplementedError

    @property
    def alignment(self) -> int:
        """In a concatenation, this node starts at a multiple of this column."""
        return 1

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        raise NotImplementedError

    def padded(self, n_columns: int) -> EncodingSpec:
        """This node with `n_columns` more columns, filled by its own rule."""
        raise NotImplementedError

    def padded_to_multiple(self, multiple: int) -> EncodingSpec:
        return self.padded(-self.width % multiple)


@dataclass(frozen=True, kw_only=True)
class Leaf(EncodingSpec):
    inputs: tuple[int, ...]  # counted among the inputs of the whole module
    pad_value: int = 1
    pad_in_front: bool = False

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return (self,)

    @property
    def reads_a_range(self) -> bool:
        return self.inputs == tuple(range(self.inputs[0], self.inputs[-1] + 1))

    def padded(self, n_columns: int) -> EncodingSpec:
        return Padded(self, n_columns) if n_columns else self


@dataclass(frozen=True)
class Identity(Leaf):
    scale: float
    offset: float

    @property
    def width(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True)
class Frequency(Leaf):
    n_frequencies: int

    @property
    def width(self) -> int:
        return 2 * len(self.inputs) * self.n_frequencies


@dataclass(frozen=True)
class Fourier(Leaf):
    """A sine and a cosine for each row of `frequencies`, which are in turns per unit of input."""

    frequencies: tuple[tuple[float, ...], ...]

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class TriangleWave(Leaf):
    n_frequencies: int

    @property
    def width(self) -> int:
        return len(self.inputs) * self.n_frequencies


@dataclass(frozen=True)
class OneBlob(Leaf):
    """A bin is the difference of a cumulative distribution between its two edges.

    With a non-zero `edge_period`, the last bin of each run of that many takes the run's first edge
    as its upper one, and the very last bin gains 1. At `n_bins` that only matters far outside
    [0, 1]. At 32 it reproduces a fault of tiny-cuda-nn that some checkpoints depend on.
    """

    n_bins: int
    edge_period: int

    @property
    def width(self) -> int:
        return len(self.inputs) * self.n_bins


@dataclass(frozen=True)
class SphericalHarmonics(Leaf):
    degree: int

    @property
    def width(self) -> int:
        return self.degree**2


@dataclass(frozen=True)
class Empty(Leaf):
    @property
    def width(self) -> int:
        return 0


@dataclass(frozen=True)
class Attention(Leaf):
    """`nested` is projected to a query for each head, which attends to that head's latents."""

    nested: EncodingSpec
    n_latents: int
    n_heads: int
    head_size: int
    top_k: int  # 0 for all

    @property
    def width(self) -> int:
        return self.n_heads * self.head_size

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return self, *self.nested.leaves

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """Of its own parameters: the projection's matrix and biases, the keys and the values."""
        latents = self.n_heads, self.n_latents, self.head_size
        return (self.width, self.nested.width), (self.width,), latents, latents

    @property
    def n_params(self) -> int:
        return sum(map(math.prod, self.shapes))


@dataclass(frozen=True)
class Padded(EncodingSpec):
    leaf: Leaf
    n_columns: int

    @property
    def width(self) -> int:
        return self.leaf.width + self.n_columns

    @property
    def alignment(self) -> int:
        return self.leaf.alignment

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return self.leaf.leaves

    def padded(self, n_columns: int) -> EncodingSpec:
        return Padded(self.leaf, self.n_columns + n_columns)


@dataclass(frozen=True)
class Composite(EncodingSpec):
    reduction: str  # Concatenation, Sum or Product
    children: tuple[EncodingSpec, ...]
    is_grid_with_input: bool = False  # an Identity and a Grid, which "include_input" joined

    @property
    def width(self) -> int:
        if self.reduction == "Concatenation":
            return sum(child.width for child in self.children)
        return self.children[0].width

    @property
    def alignment(self) -> int:
        if self.is_grid_with_input:
            return 1
        return math.lcm(*(child.alignment for child in self.children))

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        return tuple(leaf for child in self.children for leaf in child.leaves)

    def padded(self, n_columns: int) -> EncodingSpec:
        n_kept = len(self.children) - 1 if self.reduction == "Concatenation" else 0
        padded = tuple(child.padded(n_columns) for child in self.children[n_kept:])
        return replace(self, children=self.children[:n_kept] + padded)


def map_leaves(node: EncodingSpec, change: Callable[[Leaf], Leaf]) -> EncodingSpec:
    """The same tree with other leaves, which must be as wide as those that they replace."""
    if isinstance(node, Composite):
        return replace(node, children=tuple(map_leaves(child, change) for child in node.children))
    if isinstance(node, Padded):
        return map_leaves(node.leaf, change).padded(node.n_columns)
    if isinstance(node, Attention):
        node = replace(node, nested=map_leaves(node.nested, change))
    assert isinstance(node, Leaf)
    return change(node)
