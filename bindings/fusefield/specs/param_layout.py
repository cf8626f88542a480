"""What an optimizer knows about a flat parameter vector."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ParamLayout:
    """Row-major matrices, as (rows, columns), and after them the non-matrix parameters."""

    n_params: int
    matrices: tuple[tuple[int, int], ...]

    def __post_init__(self) -> None:
        if self.n_matrix_params > self.n_params:
            raise ValueError(
                f"the matrices hold {self.n_matrix_params} parameters, "
                f"but there are only {self.n_params}"
            )

    @property
    def n_matrix_params(self) -> int:
        return sum(rows * columns for rows, columns in self.matrices)

    @property
    def layer_sizes(self) -> list[int]:
        """Each matrix's size, then the number of other parameters, which may be 0."""
        sizes = [rows * columns for rows, columns in self.matrices]
        return [*sizes, self.n_params - sum(sizes)]

    def restricted(self, begin: int, end: int) -> ParamLayout:
        """The layout of a slice. The pieces of a row that it cuts are matrices of their own."""
        pieces, offset = [], 0
        for rows, columns in self.matrices:
            low, high = max(begin - offset, 0), min(end - offset, rows * columns)
            offset += rows * columns
            if low < high:
                head = min(-low % columns, high - low)
                whole_rows, tail = divmod(high - low - head, columns)
                pieces += [(1, head), (whole_rows, columns), (1, tail)]
        return ParamLayout(end - begin, tuple(piece for piece in pieces if 0 not in piece))
