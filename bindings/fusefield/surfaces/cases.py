"""The triangles within a cell, for each choice of its corners that are inside: marching cubes.

Corner i lies at (i & 1, i >> 1 & 1, i >> 2). The surface's trace on a face of the cell depends on
that face's corners alone, so neighbouring cells agree, and the mesh has no cracks.
"""

import functools
import math
from collections.abc import Iterator, Sequence

Triangle = tuple[int, int, int]

CORNERS = [(i & 1, i >> 1 & 1, i >> 2) for i in range(8)]
EDGES = [(i, axis) for axis in range(3) for i in range(8) if not i >> axis & 1]
"""Each with its lower corner and its axis."""
MAX_TRIANGLES = 5


@functools.cache
def triangles_by_case() -> list[list[Triangle]]:
    """As numbers of edges. Bit i of a case tells whether corner i is inside."""
    return [
        [each for loop in _loops(case) for each in min(_fillings(loop), key=_outline_length)]
        for case in range(256)
    ]


def _faces() -> Iterator[list[int]]:
    """Their corners, anticlockwise from outside the cell."""
    for axis in range(3):
        u, v = 1 << (axis + 1) % 3, 1 << (axis + 2) % 3
        yield [0, v, u + v, u]
        yield [(1 << axis) + corner for corner in (0, u, u + v, v)]


def _edge_between(a: int, b: int) -> int:
    return EDGES.index((min(a, b), (a ^ b).bit_length() - 1))


_SIDES = [[(face[i - 1], face[i]) for i in range(4)] for face in _faces()]
_EDGES_OF_FACES = [{_edge_between(*side) for side in sides} for sides in _SIDES]


def _loops(case: int) -> Iterator[list[int]]:
    """Traces cut off a face's outer corners, so that inner ones stay joined across a diagonal."""
    following = {}
    for sides in _SIDES:
        crossed = [(a, b) for a, b in sides if case >> a & 1 != case >> b & 1]
        for i, (a, b) in enumerate(crossed):
            if case >> b & 1:
                following[_edge_between(a, b)] = _edge_between(*crossed[i - 1])
    while following:
        loop = [min(following)]
        while (edge := following.pop(loop[-1])) != loop[0]:
            loop.append(edge)
        yield loop


def _fillings(loop: Sequence[int], is_whole: bool = True) -> Iterator[list[Triangle]]:
    """No diagonal lies within a face of the cell, where the next cell might have it too."""
    first, last = loop[0], loop[-1]
    if len(loop) == 2:
        yield []
    elif is_whole or not any({first, last} <= edges for edges in _EDGES_OF_FACES):
        for i in range(1, len(loop) - 1):
            for before in _fillings(loop[: i + 1], is_whole=False):
                for after in _fillings(loop[i:], is_whole=False):
                    yield [*before, (first, loop[i], last), *after]


def _outline_length(triangles: list[Triangle]) -> float:
    middles = [[CORNERS[i][a] + (a == axis) / 2 for a in range(3)] for i, axis in EDGES]
    return sum(math.dist(middles[t[i - 1]], middles[t[i]]) for t in triangles for i in range(3))
