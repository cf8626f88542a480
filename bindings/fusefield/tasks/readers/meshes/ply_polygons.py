"""trimesh takes every face of a binary PLY to be as long as the first. Blender's often are not."""

import re
from typing import Literal, NamedTuple

import numpy as np

from fusefield.tasks.data import Array
from fusefield.tasks.readers import limits

_ELEMENT = re.compile(rb"element (\S+) (\d+)\n((?:property .*\n)*)")
_PROPERTY = re.compile(rb"property (?:list (\w+) )?(\w+) (\S+)\n")
_BYTES = {b"char": 1, b"short": 2, b"int": 4, b"float": 4, b"double": 8}


class _Property(NamedTuple):
    count_bytes: int  # 0 unless it is a list
    item_bytes: int
    item_type: bytes
    name: bytes


def with_even_faces(header: bytes, body: bytes) -> tuple[bytes, bytes]:
    """The same, or with triangles in place of faces that differ in length."""
    order: Literal["big", "little"] = "big" if b"big_endian" in header else "little"
    start = 0
    for element in _ELEMENT.finditer(header):
        properties = [
            _Property(_size(count) if count else 0, _size(item), item, name)
            for count, item, name in _PROPERTY.findall(element[3])
        ]
        n_rows, lists = int(element[2]), [each for each in properties if each.count_bytes]
        if lists:
            break
        start += n_rows * sum(each.item_bytes for each in properties)
    else:
        return header, body
    corners = next((each for each in lists if each.name.startswith(b"vertex_ind")), None)
    if element[1] != b"face" or not corners:
        return header, body

    data = np.frombuffer(body, np.uint8)
    first, end = _walk(body, start, 1, properties, order)
    if start + n_rows * (end - start) <= len(body):
        count_bytes = [
            place - i
            for each, place in zip(lists, first[0, :, 0], strict=True)
            for i in range(1, each.count_bytes + 1)
        ]
        if all((data[at :: end - start][:n_rows] == data[at]).all() for at in count_bytes):
            return header, body

    found, end = _walk(body, start, n_rows, properties, order)
    places, counts = found[:, lists.index(corners)].T
    triangles = _fans(data, places, counts, corners.item_bytes)
    plain = b"element face %d\nproperty list uchar %s vertex_indices\n"
    return (
        header.replace(element[0], plain % (len(triangles), corners.item_type)),
        body[:start] + triangles.tobytes() + body[end:],
    )


def _size(kind: bytes) -> int:
    if bits := re.fullmatch(rb"(?:u?int|float)(8|16|32|64)", kind):
        return int(bits[1]) // 8
    if size := _BYTES.get(kind.removeprefix(b"u")):
        return size
    raise ValueError(f"its header has the unknown type {kind.decode()!r}")


def _walk(
    body: bytes, at: int, n_rows: int, properties: list[_Property], order: Literal["big", "little"]
) -> tuple[Array, int]:
    """[row, list] of where its items start and how many they are, and where the rows end."""
    found: list[int] = []
    for _ in range(n_rows):
        for count_bytes, item_bytes, _, _ in properties:
            count = int.from_bytes(body[at : at + count_bytes], order) if count_bytes else 1
            at += count_bytes
            if count_bytes:
                found += at, count
            at += count * item_bytes
        if at > len(body):
            raise EOFError("it ends within its faces")
    return np.array(found).reshape(n_rows, -1, 2), at


def _fans(data: Array, places: Array, counts: Array, item_bytes: int) -> Array:
    """Each row is a count of 3, and the bytes of a triangle's corners."""
    n_triangles = np.maximum(counts - 2, 0)
    limits.check_mesh(int(n_triangles.sum()))
    numbers = np.arange(n_triangles.sum()) - (n_triangles.cumsum() - n_triangles).repeat(
        n_triangles
    )
    corners = np.stack([np.zeros_like(numbers), numbers + 1, numbers + 2], 1)
    starts = places.repeat(n_triangles)[:, None] + item_bytes * corners
    items = np.lib.stride_tricks.sliding_window_view(data, item_bytes)[starts]
    rows: Array = np.insert(items.reshape(len(starts), 3 * item_bytes), 0, 3, axis=1)
    return rows
