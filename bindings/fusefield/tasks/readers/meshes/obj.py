"""trimesh skips a line that is indented or has a tab, and so would shift all later numbers."""

import io
import re
from typing import BinaryIO

from fusefield.tasks.readers.meshes.parts import Part, parts_of, point_of, text_of


def read(file: BinaryIO) -> list[Part]:
    from trimesh.exchange.obj import load_obj

    text = re.sub("#.*|\ufeff", "", text_of(file)).replace("\\\n", " ")
    if "\0" in text:
        raise ValueError("it is not text in UTF-8, as an OBJ file of a mesh is")
    other = "f" if re.search(r"(?m)^[ \t]*f[ \t]", text) else "vn"
    lines, n_vertices = [], 0
    for key, rest in re.findall(rf"(?m)^[ \t]*(v|{other})[ \t]+(.*)", text):
        n_vertices += key == "v"
        lines.append(f"{key} {_corners(rest, n_vertices) if key == 'f' else point_of(key, rest)}\n")
    try:
        return parts_of(load_obj(io.StringIO("".join(lines)), skip_materials=True))
    except IndexError:
        raise ValueError(f"a face names a vertex that is not among its {n_vertices:,}") from None


def _corners(face: str, n_vertices: int) -> str:
    """A negative number counts back from here, where trimesh would start from the file's end."""
    try:
        numbers = [int(corner.partition("/")[0]) for corner in face.split()]
    except ValueError:
        raise ValueError(f"the face 'f {face.strip():.60}' has more than numbers") from None
    numbers = [n + n_vertices + 1 if n < 0 else n for n in numbers]
    if min(numbers, default=1) < 1:
        raise ValueError(f"the face 'f {face.strip():.60}' names a vertex before the first")
    return " ".join(map(str, numbers))
