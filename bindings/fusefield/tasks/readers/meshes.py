"""OBJ, PLY, STL and GLB, through trimesh, which is spared what it would misread in silence."""

import io
import json
import re
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from fusefield.tasks.data import Array, Samples, Surface
from fusefield.tasks.readers import limits

_STL_HEADER, _STL_TRIANGLE = 84, 50
_PLY_HEADER_LINE = re.compile(
    rb"ply|format \w+ \S+|element [!-~]+ \d+|property (list \w+ )?\w+ [!-~]+|end_header"
)
_GLB_HEADER = struct.Struct("<4sIII4s")
_GL_POINTS, _GL_TRIANGLES, _GL_FAN = 0, 4, 6
_GLB_EXTENSIONS_OF_SHAPE = (
    "KHR_draco_mesh_compression",
    "KHR_meshopt_compression",
    "EXT_meshopt_compression",
    "EXT_mesh_gpu_instancing",
)


class _Part(NamedTuple):
    arrays: dict[str, Any]
    """As trimesh's loaders give them."""
    placement: Array = np.eye(4)


def read_surface(file: BinaryIO, form: str) -> Surface:
    limits.check_mesh_file(file)
    parts = list({"obj": _obj, "ply": _ply, "stl": _stl, "glb": _glb}[form](file))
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
    name = "faces" if meshes else "normals"
    return Surface(np.concatenate(vertices), form == "stl", **{name: np.concatenate(others)})


def as_oriented_points(table: Samples) -> Surface:
    rows = np.hstack([table.inputs, table.targets]).astype(np.float64)
    if rows.shape[1] != 6:
        raise ValueError(
            f"a surface needs the six columns x, y, z, nx, ny and nz, but it has {rows.shape[1]}"
        )
    return Surface(rows[:, :3], False, normals=rows[:, 3:])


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


def _text_of(file: BinaryIO) -> str:
    """Only names and comments can be other than ASCII."""
    return io.TextIOWrapper(io.BytesIO(file.read()), "utf-8-sig", "replace").read()


def _parts_of(loaded: dict[str, Any]) -> Iterator[_Part]:
    return map(_Part, loaded["geometry"].values() if "geometry" in loaded else [loaded])


def _obj(file: BinaryIO) -> Iterator[_Part]:
    """trimesh skips a line that is indented or has a tab, and so would shift all later numbers."""
    from trimesh.exchange.obj import load_obj

    text = _text_of(file).replace("\\\n", " ")
    if "\0" in text:
        raise ValueError("it is not text in UTF-8, as an OBJ file of a mesh is")
    lines, n_vertices = [], 0
    for key, rest in re.findall(r"^[ \t]*(v|vn|f)[ \t]+([^#\n]*)", text, re.MULTILINE):
        n_vertices += key == "v"
        if key == "f":
            try:
                numbers = [int(corner.partition("/")[0]) for corner in rest.split()]
            except ValueError:
                raise ValueError(f"the face 'f {rest.strip():.60}' has more than numbers") from None
            # A negative one counts back from here, and not from the end of the file.
            numbers = [n + n_vertices + 1 if n < 0 else n for n in numbers]
            if min(numbers, default=1) < 1:
                raise ValueError(f"the face 'f {rest.strip():.60}' names a vertex before the first")
            rest = " ".join(map(str, numbers))
        elif "," in rest or len(rest.split()) < 3:
            raise ValueError(f"'{key} {rest.strip():.60}' is not three numbers with decimal points")
        lines.append(f"{key} {rest}\n")
    try:
        return _parts_of(load_obj(io.StringIO("".join(lines)), skip_materials=True))
    except IndexError:
        raise ValueError(f"a face names a vertex that is not among its {n_vertices:,}") from None


def _ply(file: BinaryIO) -> Iterator[_Part]:
    from trimesh.exchange.ply import load_ply

    contents = file.read().removeprefix("\ufeff".encode())
    if not (end := re.search(rb"[\r\n]end_header[ \t]*(\r\n|\r|\n)", contents)):
        raise EOFError("its header has no end")
    # trimesh takes a comment for UTF-8, and one that has a keyword in it for that keyword.
    lines = [b" ".join(line.split()) for line in contents[: end.end()].splitlines()]
    lines = [line for line in lines if line and not line.startswith((b"comment", b"obj_info"))]
    if odd := next((line for line in lines if not _PLY_HEADER_LINE.fullmatch(line)), None):
        raise ValueError(f"its header has the line {odd[:60].decode(errors='replace')!r}")
    header, body = b"\n".join([*lines, b""]), contents[end.end() :]
    counts = {name: int(n) for name, n in re.findall(rb"element\s+(\S+)\s+(\d+)", header)}
    limits.check_mesh(max(counts.values(), default=0))
    if b"ascii" in header.split():
        rows = [row for row in body.splitlines() if row.strip()]
        if len(rows) < sum(counts.values()):
            raise EOFError(f"it has {len(rows):,} of {sum(counts.values()):,} rows")
        body = b"\n".join(rows)
    try:
        loaded = load_ply(io.BytesIO(header + body), fix_texture=False, skip_materials=True)
    except KeyError as error:
        raise ValueError(f"its header lacks {error}, or has that as an unknown type") from None
    except ValueError as error:
        if "length" not in str(error):
            raise
        raise ValueError(
            "its length is not what its header and first face say: either it is cut short, or its"
            " faces differ in their number of corners; save those as triangles, or as text"
        ) from None
    if counts.get(b"tristrips"):
        loaded["faces"] = _triangles_of_strips(loaded["metadata"]["_ply_raw"]["tristrips"]["data"])
    return _parts_of(loaded)


def _triangles_of_strips(element: Any) -> Array:
    """Scanners write them as one list, with -1 after each."""
    from trimesh.util import triangle_strips_to_faces

    lists = element["vertex_indices"]
    lists = lists["f1"] if lists.dtype.names else lists  # binary ones follow their lengths
    numbers = np.concatenate([np.append(each, -1) for each in lists]).astype(np.int64)
    strips = [each[:-1] for each in np.split(numbers, np.flatnonzero(numbers < 0) + 1)]
    return np.asarray(triangle_strips_to_faces([each for each in strips if len(each) > 2]))


def _stl(file: BinaryIO) -> Iterator[_Part]:
    from trimesh.exchange.stl import load_stl_ascii, load_stl_binary

    start = file.read(_STL_HEADER + _STL_TRIANGLE)
    file.seek(0)
    if b"solid" in start.lower() and b"\0" not in start:  # a binary one may begin with that too
        text = _text_of(file).lower()
        text = re.sub(r"(?m)^[ \t]*((end)?solid).*", r"\1", text)  # a name may hold any word
        if "vertex" in text.rpartition("endsolid")[2]:
            raise EOFError("it lacks its endsolid")
        return _parts_of(load_stl_ascii(io.StringIO(text)))
    n_triangles = int.from_bytes(start[_STL_HEADER - 4 : _STL_HEADER], "little")
    n_bytes, n_stored = _STL_HEADER + _STL_TRIANGLE * n_triangles, limits.length_of(file)
    if n_stored < n_bytes:
        raise EOFError(f"it has {n_stored:,} of {n_bytes:,} bytes")
    if n_stored >= n_bytes + _STL_TRIANGLE:
        raise ValueError(f"it declares {n_triangles:,} triangles, but has room for more")
    limits.check_mesh(n_triangles)
    return _parts_of(load_stl_binary(io.BytesIO(file.read(n_bytes))))


def _glb(file: BinaryIO) -> Iterator[_Part]:
    from trimesh.exchange.gltf import load_glb
    from trimesh.scene.transforms import SceneGraph

    start = file.read(_GLB_HEADER.size).ljust(_GLB_HEADER.size, b"\xff")
    magic, version, n_bytes, n_json, chunk = _GLB_HEADER.unpack(start)
    if magic != b"glTF" or version != 2:
        raise ValueError("it is not of version 2 of GLB, which is the one that Fusefield reads")
    if limits.length_of(file) < n_bytes:
        raise EOFError(f"it has {limits.length_of(file):,} of {n_bytes:,} bytes")
    text = json.dumps(_readable_gltf(json.loads(file.read(n_json)))).encode()
    start = _GLB_HEADER.pack(magic, version, n_bytes - n_json + len(text), len(text), chunk)
    loaded = load_glb(io.BytesIO(start + text + file.read()), skip_materials=True)
    graph = SceneGraph(loaded["base_frame"])
    for edge in loaded["graph"]:
        graph.update(**edge)
    for placement, name in map(graph.get, graph.nodes_geometry):
        arrays = loaded["geometry"][name]
        if "entities" not in arrays:  # which are lines
            is_cloud = not np.any(arrays.get("faces"))
            yield _Part(arrays | {"faces": ()} if is_cloud else arrays, placement)


def _readable_gltf(gltf: dict[str, Any]) -> dict[str, Any]:
    if used := [
        name for name in gltf.get("extensionsUsed", ()) if name in _GLB_EXTENSIONS_OF_SHAPE
    ]:
        raise NotImplementedError(f"{used[0]}; save it without")
    if any(not each.get("uri", "data:").startswith("data:") for each in gltf.get("buffers", ())):
        raise NotImplementedError("data in other files; save it as one")
    accessors = gltf.setdefault("accessors", [])
    limits.check_mesh(max((each["count"] // 3 for each in accessors), default=0))
    # trimesh keeps normals only beside triangles, so points get one with the corners 0, 0 and 0.
    accessors.append({"componentType": 5125, "count": 3, "type": "SCALAR"})
    for primitive in (each for mesh in gltf.get("meshes", ()) for each in mesh["primitives"]):
        positions = accessors[primitive["attributes"]["POSITION"]]
        if primitive.get("mode") == _GL_FAN or positions.get("normalized") or "sparse" in positions:
            raise NotImplementedError("fans, or normalised or sparse positions; save it without")
        if primitive.get("mode") == _GL_POINTS:
            primitive.update(mode=_GL_TRIANGLES, indices=len(accessors) - 1)
    return gltf
