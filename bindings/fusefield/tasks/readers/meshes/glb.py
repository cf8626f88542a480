"""trimesh gets a description without what it would drop or misplace."""

import io
import json
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from fusefield.tasks.readers import limits
from fusefield.tasks.readers.meshes.parts import Part

_HEADER = struct.Struct("<4sIII4s")
_GL_POINTS, _GL_TRIANGLES, _GL_FAN = 0, 4, 6
_EXTENSIONS_OF_SHAPE = (
    "KHR_draco_mesh_compression",
    "KHR_meshopt_compression",
    "EXT_meshopt_compression",
    "EXT_mesh_gpu_instancing",
)


def read(file: BinaryIO) -> Iterator[Part]:
    from trimesh.exchange.gltf import load_glb
    from trimesh.scene.transforms import SceneGraph

    start = file.read(_HEADER.size).ljust(_HEADER.size, b"\xff")
    magic, version, n_bytes, n_json, chunk = _HEADER.unpack(start)
    if magic != b"glTF" or version != 2:
        raise ValueError("it is not of version 2 of GLB, which is the one that Fusefield reads")
    if limits.length_of(file) < n_bytes:
        raise EOFError(f"it has {limits.length_of(file):,} of {n_bytes:,} bytes")
    text = json.dumps(_readable_gltf(json.loads(file.read(n_json)))).encode()
    start = _HEADER.pack(magic, version, n_bytes - n_json + len(text), len(text), chunk)
    loaded = load_glb(io.BytesIO(start + text + file.read()), skip_materials=True)
    graph = SceneGraph(loaded["base_frame"])
    for edge in loaded["graph"]:
        graph.update(**edge)
    for placement, name in map(graph.get, graph.nodes_geometry):
        arrays = loaded["geometry"][name]
        if "entities" not in arrays:  # which are lines
            is_cloud = not np.any(arrays.get("faces"))
            yield Part(arrays | {"faces": ()} if is_cloud else arrays, placement)


def _readable_gltf(gltf: dict[str, Any]) -> dict[str, Any]:
    if used := [name for name in gltf.get("extensionsUsed", ()) if name in _EXTENSIONS_OF_SHAPE]:
        raise NotImplementedError(f"{used[0]}; save it without")
    if any(not each.get("uri", "data:").startswith("data:") for each in gltf.get("buffers", ())):
        raise NotImplementedError("data in other files; save it as one")
    accessors = gltf.setdefault("accessors", [])
    limits.check_mesh(max((each["count"] // 3 for each in accessors), default=0))
    # trimesh keeps normals only beside triangles, so points get one with the corners 0, 0 and 0.
    accessors.append({"componentType": 5125, "count": 3, "type": "SCALAR"})
    for mesh in gltf.get("meshes", ()):
        mesh["primitives"] = [p for p in mesh["primitives"] if "POSITION" in p["attributes"]]
        for primitive in mesh["primitives"]:
            positions, mode = accessors[primitive["attributes"]["POSITION"]], primitive.get("mode")
            if mode == _GL_FAN or positions.get("normalized") or "sparse" in positions:
                raise NotImplementedError(
                    "fans, or normalised or sparse positions; save it without"
                )
            if mode == _GL_POINTS:
                primitive.update(mode=_GL_TRIANGLES, indices=len(accessors) - 1)
    _simplify_nodes(gltf)
    return gltf


def _simplify_nodes(gltf: dict[str, Any]) -> None:
    """trimesh loses what is below a camera, or a node with its own root's name."""
    if not gltf.get("scenes"):
        return
    nodes, roots = gltf.get("nodes", []), gltf["scenes"][gltf.get("scene", 0)].get("nodes", [])
    shown, seen = list(roots), set()
    while shown:
        if (number := shown.pop()) in seen:
            continue
        seen.add(number)
        node = nodes[number]
        shown += node.get("children", ())
        node.pop("name", None)
        node.pop("camera", None)
        if "skin" in node and "mesh" in node:  # which only its joints would move
            roots.append(len(nodes))
            nodes.append({"mesh": node.pop("mesh")})
