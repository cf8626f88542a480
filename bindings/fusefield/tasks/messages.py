"""What a task tells its user."""

import sys
from collections.abc import Sequence

from tqdm import tqdm

from fusefield.tasks.inert_text import visible, visible_lines


def tell(message: str) -> None:
    tqdm.write(f"fusefield: {visible_lines(message)}", file=sys.stderr)  # steps around a bar


def print_result(text: str) -> None:
    print(visible_lines(text))


def format_table(rows: Sequence[Sequence[str]], n_text_columns: int = 1) -> str:
    """Text is aligned left and the numbers after it right."""
    rows = [list(map(visible, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust] * n_text_columns + [str.rjust] * (len(widths) - n_text_columns)
    return "\n".join(
        "  ".join(aligns[i](cell, widths[i]) for i, cell in enumerate(row)).rstrip() for row in rows
    )
