"""JSON with comments and trailing commas.

The extras are overwritten with spaces and the rest goes to the standard parser, so the line and
column of its errors are those of the original text.
"""

import json
import re
from typing import Any

MAX_DEPTH = 128
MAX_LITERAL_LENGTH = 512  # Python refuses to convert very long integers

# An unclosed string or comment matches too, so no text is ever scanned twice.
_TOKEN = re.compile(
    r"""
      (?P<string>   " [^"\\\n]* (?: \\. [^"\\\n]* )* "? )
    | (?P<ignored>  (?: \# | // ) [^\n]* | /\* [\s\S]*? \*/ | \f )
    | (?P<unclosed> /\* )
    | (?P<opening>  [\[{] )
    | (?P<closing>  [\]}] )
    | (?P<literal>  [\w.+-]+ )
    | [^ \t\r\n]
    """,
    re.VERBOSE,
)


def parse_commented_json(data: bytes, allows_nan: bool = False) -> Any:
    """The value that `data` spells. Every failure is a `json.JSONDecodeError`."""
    return json.loads(_to_strict_json(_decode(data), allows_nan))


def _decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding, "surrogatepass")
    except UnicodeDecodeError as error:
        valid = error.object[: error.start].decode(encoding, "replace")
        message = f"Not valid {error.encoding.upper()} text (save the file as UTF-8)"
        raise json.JSONDecodeError(message, data.decode(encoding, "replace"), len(valid)) from None
    # Where lines end in a bare carriage return, a comment would swallow the rest of the file.
    return text if "\n" in text else text.replace("\r", "\n")


def _to_strict_json(text: str, allows_nan: bool) -> str:
    characters = list(text)
    depth = 0
    last_comma: int | None = None
    for token in _TOKEN.finditer(text):
        kind, start = token.lastgroup, token.start()
        if kind == "ignored":
            characters[start : token.end()] = re.sub(r"[^\n]", " ", token[0])
            continue
        if kind == "opening":
            depth += 1
        elif kind == "closing":
            depth -= 1
            if last_comma is not None:
                characters[last_comma] = " "
        if problem := _problem_with(token, depth, allows_nan):
            raise json.JSONDecodeError(problem, text, start)
        last_comma = start if token[0] == "," else None
    return "".join(characters)


def _problem_with(token: re.Match[str], depth: int, allows_nan: bool) -> str | None:
    """What the standard parser would accept wrongly, or refuse without saying where."""
    if depth > MAX_DEPTH:
        return f"Nested more than {MAX_DEPTH} deep"
    if token.lastgroup == "unclosed":
        return "This comment is never closed with */"
    if token.lastgroup == "literal" and len(token[0]) > MAX_LITERAL_LENGTH:
        return f"A number may have at most {MAX_LITERAL_LENGTH} characters"
    if token[0] in ("NaN", "Infinity", "-Infinity") and not allows_nan:
        return f"{token[0]} is not a JSON number"
    return None
