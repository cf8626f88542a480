"""trimesh gets a header that names only what makes the shape."""

import io
import re
from typing import Any, BinaryIO

import numpy as np

from fusefield.tasks.data import Array
from fusefield.tasks.readers import limits
from fusefield.tasks.readers.meshes.parts import Part, parts_of
from fusefield.tasks.readers.meshes.ply_polygons import with_even_faces

_HEADER_LINE = re.compile(
    rb"ply|format \w+ \S+|element [!-~]+ \d+|property (list \w+ )?\w+ [!-~]+|end_header"
)
_REWRITES = {
    rb"element \S+ 0\n(property .*\n)*": b"",
    rb"element edge ": b"element unused ",
    rb" texcoord\n": b" unused\n",
    rb" normal_([xyz])\n": rb" n\1\n",
}


def read(file: BinaryIO) -> list[Part]:
    contents = file.read().removeprefix("\ufeff".encode())
    if not (end := re.search(rb"[\r\n]end_header[ \t]*(\r\n|\r|\n)", contents)):
        raise EOFError("its header has no end")
    header, body = _plain(contents[: end.end()]), contents[end.end() :]
    counts = {name: int(n) for name, n in re.findall(rb"element (\S+) (\d+)", header)}
    limits.check_mesh(max(counts.values(), default=0))
    if b"format ascii" in header:
        rows = [row for row in body.splitlines() if row.strip()]
        if len(rows) < sum(counts.values()):
            raise EOFError(f"it has {len(rows):,} of {sum(counts.values()):,} rows")
        last = rows[-1].split() if [*counts][-1:] == [b"face"] and rows else []
        if re.search(rb"face \d+\nproperty list", header) and last and len(last) <= int(last[0]):
            raise EOFError("its last face lacks a corner")
        # Text may have more digits than the type that it declares.
        header, body = (
            re.sub(rb"property float(32)? ", b"property double ", header),
            b"\n".join(rows),
        )
    else:
        header, body = with_even_faces(header, body)
    loaded = _load(header, body)
    if b"tristrips" in counts:
        loaded["faces"] = _triangles_of_strips(loaded["metadata"]["_ply_raw"]["tristrips"]["data"])
    return parts_of(loaded)


def _plain(header: bytes) -> bytes:
    header = header.decode("ascii", "backslashreplace").encode()
    lines = [b" ".join(line.split()) for line in header.splitlines()]
    lines = [line for line in lines if line and not line.startswith((b"comment", b"obj_info"))]
    if odd := next((line for line in lines if not _HEADER_LINE.fullmatch(line)), None):
        raise ValueError(f"its header has the line {odd[:60].decode()!r}")
    header = b"\n".join([*lines, b""])
    for pattern, replacement in _REWRITES.items():
        header = re.sub(pattern, replacement, header)
    return header


def _load(header: bytes, body: bytes) -> dict[str, Any]:
    from trimesh.exchange.ply import load_ply

    try:
        return dict(load_ply(io.BytesIO(header + body), fix_texture=False, skip_materials=True))
    except KeyError as error:
        raise ValueError(f"its header lacks {error}, or has that as an unknown type") from None
    except ValueError as error:
        if "length" not in str(error):
            raise
        if body.endswith((b"\n", b"\r")) and not body[-4:].isspace():  # some end binary data so
            return _load(header, body[:-1])
        raise ValueError("its length is not what its header says") from None


def _triangles_of_strips(element: Any) -> Array:
    """Scanners write them as one list, with -1 after each."""
    from trimesh.util import triangle_strips_to_faces

    lists = element["vertex_indices"]
    lists = lists["f1"] if lists.dtype.names else lists  # binary ones follow their lengths
    numbers = np.concatenate([np.append(each, -1) for each in lists]).astype(np.int64)
    strips = [each[:-1] for each in np.split(numbers, np.flatnonzero(numbers < 0) + 1)]
    return np.asarray(triangle_strips_to_faces([each for each in strips if len(each) > 2]))
