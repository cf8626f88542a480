"""A binary file may begin with "solid" too, so its length tells it from text."""

import io
import re
from typing import BinaryIO

from fusefield.tasks.readers import limits
from fusefield.tasks.readers.meshes.parts import Part, parts_of, point_of, text_of

_HEADER_BYTES, _TRIANGLE_BYTES, _START_BYTES = 84, 50, 1024


def read(file: BinaryIO) -> list[Part]:
    from trimesh.exchange.stl import load_stl_binary

    start = file.read(_START_BYTES)
    n_triangles = int.from_bytes(start[_HEADER_BYTES - 4 : _HEADER_BYTES], "little")
    n_bytes, n_stored = _HEADER_BYTES + _TRIANGLE_BYTES * n_triangles, limits.length_of(file)
    file.seek(min(n_bytes, n_stored))
    is_padded = n_triangles and not any(file.read(_START_BYTES))
    file.seek(0)
    if n_bytes <= n_stored and (n_stored < n_bytes + _TRIANGLE_BYTES or is_padded):
        limits.check_mesh(n_triangles)
        return parts_of(load_stl_binary(io.BytesIO(file.read(n_bytes))))
    if re.search(rb"(?i)outer\s+loop|end\s*solid", start):
        return _read_text(text_of(file).lower())
    if b"s\0o\0l\0i\0d" in start[:16].lower():
        raise ValueError("it is text in UTF-16; save it as UTF-8")
    if n_stored < n_bytes:
        raise EOFError(f"it has {n_stored:,} of {n_bytes:,} bytes")
    raise ValueError(f"it declares {n_triangles:,} triangles, but has room for more")


def _read_text(text: str) -> list[Part]:
    """trimesh gets only the vertices, since it would take words of a name for keywords."""
    from trimesh.exchange.stl import load_stl_ascii

    if not re.search(r"end\s*solid", text.rpartition("endloop")[2]):
        raise EOFError("it lacks its endsolid")
    rows = re.findall(r"vertex\s+([-+.\d]\S*\s+\S+\s+\S+)(?=\s+(?:vertex|endloop))", text)
    if len(rows) != 3 * text.count("endloop"):
        raise ValueError("some of its facets are not three vertices of three numbers")
    lines = "".join(f"vertex {point_of('vertex', row)}\n" for row in rows)
    return parts_of(load_stl_ascii(io.StringIO(f"solid\n{lines}endsolid\n")))
