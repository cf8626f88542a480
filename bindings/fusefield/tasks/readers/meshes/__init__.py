"""OBJ, PLY, STL and GLB, through trimesh, which is spared what it would misread in silence."""

from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import numpy as np

from fusefield.tasks.data import Array, Samples, Surface
from fusefield.tasks.readers import limits
from fusefield.tasks.readers.meshes import glb, obj, ply, stl
from fusefield.tasks.readers.meshes.parts import Part

_READERS: dict[str, Callable[[BinaryIO], Iterable[Part]]] = {
    "obj": obj.read,
    "ply": ply.read,
    "stl": stl.read,
    "glb": glb.read,
}
_COLUMNS = "x", "y", "z", "nx", "ny", "nz"


def read_surface(file: BinaryIO, form: str) -> Surface:
    limits.check_mesh_file(file)
    parts = list(_READERS[form](file))
    parts = [part for part in parts if len(part.arrays.get("vertices", ()))]
    meshes = [part for part in parts if np.size(part.arrays.get("faces", ()))]
    if not parts:
        raise ValueError("it has neither faces nor points")
    if not meshes and any(part.arrays.get("vertex_normals") is None for part in parts):
        raise ValueError(
            "it has points without faces or normals, so nothing tells its inside; estimate their"
            " normals first"
        )
    limits.check_mesh(
        sum(len(p.arrays["faces" if meshes else "vertices"]) for p in meshes or parts)
    )
    vertices, others, n_vertices = [], [], 0
    for arrays, placement in meshes or parts:
        linear, own = placement[:3, :3], np.asarray(arrays["vertices"], np.float64)
        if own.shape[1:] != (3,):
            raise ValueError("some of its vertices lack a coordinate")
        vertices.append(own @ linear.T + placement[:3, 3])
        if meshes:
            faces = _triangles(np.asarray(arrays["faces"], np.int64), len(own))
            others.append(n_vertices + (faces[:, ::-1] if np.linalg.det(linear) < 0 else faces))
        else:
            others.append(_normals(arrays["vertex_normals"], len(own)) @ np.linalg.pinv(linear))
        n_vertices += len(own)
    points, rows = np.concatenate(vertices), np.concatenate(others)
    if meshes:
        return Surface(points, form == "stl", faces=rows)
    is_missing = np.isnan(points).all(axis=1)  # a depth camera marks its empty pixels so
    if is_missing.all():
        raise ValueError("all its points are NaN")
    return Surface(points[~is_missing], False, normals=rows[~is_missing])


def as_oriented_points(table: Samples) -> Surface:
    rows = np.hstack([table.inputs, table.targets]).astype(np.float64)
    names = [name.lower().replace("normal_", "n") for name in table.names]
    if set(_COLUMNS) <= set(names):
        rows = rows[:, [names.index(name) for name in _COLUMNS]]
    needed = "a surface needs the six columns x, y, z, nx, ny and nz"
    if rows.shape[1] != len(_COLUMNS):
        raise ValueError(f"{needed}, but it has {rows.shape[1]}")
    points, normals = rows[:, :3], rows[:, 3:]
    lengths = np.linalg.norm(normals[normals.any(axis=1)], axis=1)
    if (normals >= 0).all() and 2 * np.isclose(lengths, 1, atol=0.02).sum() < len(lengths):
        raise ValueError(f"{needed}, but its last three are never negative, as colours are")
    return Surface(points, False, normals=normals)


def _triangles(polygons: Array, n_vertices: int) -> Array:
    if polygons.shape[1] < 3:
        raise ValueError("its faces have fewer than three corners")
    if polygons.min() < 0 or polygons.max() >= n_vertices:
        raise ValueError(f"a face names a vertex that is not among its {n_vertices:,}")
    return np.concatenate([polygons[:, [0, i - 1, i]] for i in range(2, polygons.shape[1])])


def _normals(given: Any, n_points: int) -> Array:
    if np.shape(given) != (n_points, 3):
        raise ValueError(f"it has no faces, and {n_points:,} points but {len(given):,} normals")
    return np.asarray(given, np.float64)
