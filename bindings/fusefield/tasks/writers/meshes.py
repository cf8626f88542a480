"""Triangle meshes as PLY, OBJ, STL or GLB."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from fusefield.tasks.data import Array
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers.formats import MESH_SUFFIXES
from fusefield.tasks.writers import writing

# Up to this many of its own sizes from the origin, float32 keeps a fine mesh's vertices apart.
_NEAR_THE_ORIGIN = 2
_TOO_FAR_FOR_FLOAT32 = 100


def write_mesh(path: str | os.PathLike[str], vertices: Any, faces: Any) -> None:
    """Writes a .ply, .obj, .stl or .glb file, which replaces an earlier one once it is whole.

    Args:
        path: Its suffix chooses the format. Only the first two can hold a mesh that is far from
            the origin, as map coordinates are. One that cannot be written raises `TaskError`.
        vertices: (n, 3).
        faces: (m, 3) numbers of vertices.

    Example:
        >>> ball = fusefield.extract_mesh(lambda p: (p - 0.5).norm(dim=1) - 0.3, 16)
        >>> meshes.write_mesh("ball.ply", *ball)
    """
    path = Path(path)
    vertices, faces = (
        each.detach().cpu().numpy() if isinstance(each, torch.Tensor) else np.asarray(each)
        for each in (vertices, faces)
    )
    if vertices.shape[1:] != (3,) or faces.shape[1:] != (3,):
        raise ValueError(
            f"vertices and faces are {vertices.shape} and {faces.shape}, but need (n, 3)"
        )
    if (suffix := path.suffix.lower()) not in MESH_SUFFIXES:
        raise TaskError(f"cannot write {path}: its name must end in {', '.join(MESH_SUFFIXES)}")
    reach, size = (np.abs(vertices).max(), np.ptp(vertices, axis=0).max()) if len(faces) else (0, 0)
    if suffix in (".stl", ".glb") and reach > _TOO_FAR_FOR_FLOAT32 * size:
        raise TaskError(
            f"cannot write {path}: the mesh is too far from the origin for the float32 of"
            f" {suffix}; use .ply or .obj"
        )
    is_exact = vertices.dtype.itemsize <= 4 or reach <= _NEAR_THE_ORIGIN * size
    with writing(path) as draft, draft.open("wb") as file:
        if suffix == ".ply":
            _write_ply(file, vertices.astype("<f4" if is_exact else "<f8"), faces)
        elif suffix == ".obj":
            np.savetxt(file, vertices, "v" + 3 * (" %.9g" if is_exact else " %.17g"))
            np.savetxt(file, faces + 1, "f %d %d %d")
        else:
            import trimesh

            trimesh.Trimesh(vertices, faces, process=False).export(file, suffix[1:])


def _write_ply(file: BinaryIO, vertices: Array, faces: Array) -> None:
    """trimesh would round to float32."""
    number = "float" if vertices.itemsize == 4 else "double"
    header = [
        *("ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"),
        *(f"property {number} {axis}" for axis in "xyz"),
        *(f"element face {len(faces)}", "property list uchar int vertex_indices", "end_header\n"),
    ]
    rows = np.empty(len(faces), [("count", "u1"), ("corners", "<i4", 3)])
    rows["count"], rows["corners"] = 3, faces
    file.writelines(["\n".join(header).encode(), vertices.tobytes(), rows.tobytes()])
