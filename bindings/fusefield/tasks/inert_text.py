"""Users' labels and file names, written so that no terminal or spreadsheet acts on them."""

import re
import unicodedata

# Control characters, line separators, changes of direction, and halves of characters.
_INVISIBLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)


def visible(text: str) -> str:
    """`text` on one line, with what cannot be shown spelt as in Python."""
    return _INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def visible_lines(text: str) -> str:
    return "\n".join(map(visible, text.split("\n")))


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    return f"'{visible(text)}" if _is_formula(text) else visible(text)


def as_path_cell(name: str) -> str:
    """The same for a relative path, which must still lead to its file."""
    return f"./{name}" if _is_formula(name) else name


def _is_formula(text: str) -> bool:
    start = unicodedata.normalize("NFKC", visible(text)).lstrip()  # full-width signs count too
    return start.startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text)
