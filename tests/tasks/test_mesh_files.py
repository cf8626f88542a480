"""OBJ, PLY, STL and GLB as people and their programs save them."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

from commands import workspace  # noqa: F401
from fusefield import meshes
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers import limits, read_data
from shapes import BOX_QUADS, box, joined, sphere_points, volume

VERTICES, FACES = (each.numpy() for each in box())
POINTS = sphere_points(50).numpy()


def read(name, contents=None, kind=None):
    if contents is not None:
        Path(name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_data(Path(name), kind)


def assert_is(surface, vertices=VERTICES, faces=FACES):
    """The same triangles, facing the same way, in any order."""

    def triangles(vertices, faces):
        corners = [list(map(tuple, each)) for each in np.asarray(vertices)[faces].round(5).tolist()]
        return sorted(min(each[i:] + each[:i] for i in range(3)) for each in corners)

    assert triangles(surface.vertices, surface.faces) == triangles(vertices, faces)


def rows(template, numbers):
    return "".join(template.format(*row) + "\n" for row in np.asarray(numbers).tolist())


V, F = rows("v {} {} {}", VERTICES), rows("f {} {} {}", FACES + 1)
OBJS = {
    "plain": V + F,
    "a byte-order mark": "\ufeff" + V + F,
    "two files joined": V + "\ufeff" + F,
    "Windows": (V + F).replace("\n", "\r\n"),
    "old Mac": (V + F).replace("\n", "\r"),
    "Latin-1": ("# Würfel\no Würfel\n" + V + F).encode("latin-1"),
    "tabs": V.replace(" ", "\t", 6) + F.replace(" ", "\t"),
    "indented": V.replace("\nv", "\n  v", 2) + F.replace("\nf", "\n\tf", 3),
    "comments": V.replace("\n", " # 1 2\n", 3) + F.replace("\n", "#x\n"),
    "continued": V + F.replace("f 1 ", "f 1 \\\n"),
    "colours": rows("v {} {} {} 0.1 0.2 0.3", VERTICES) + F,
    "some weights": "".join(
        f"{line}{more}\n"
        for line, more in zip(V.splitlines(), 2 * [" 1", "", " 1 1", " 1"], strict=True)
    )
    + F,
    "quads": V + rows("f {} {} {} {}", np.add(BOX_QUADS, 1)),
    "mixed": V
    + rows("f {} {} {} {}", np.add(BOX_QUADS[1:], 1))
    + rows("f {} {} {}", FACES[:2] + 1),
    "textured": "mtllib absent.mtl\nusemtl a\nvt 0 0\nvn 0 0 1\nl 1 2\n"
    + V
    + rows("f {}/1/1 {}//1 {}/1", FACES + 1),
    "a folder in a comment": "# C:\\models\\\n" + V + F,
    "unused normals": V + "vn -1.#IND00 -1.#IND00 -1.#IND00\n" + F,
    "counted back": V + rows("f {} {} {}", FACES - 8) + "v 9 9 9\n",
}


@pytest.mark.parametrize("variant", OBJS)
def test_obj(variant):
    assert_is(read("a.OBJ", OBJS[variant]))


def ply(encoding, vertices, faces=(), properties="xyz", element="face"):
    header = f"ply\nformat {encoding} 1.0\ncomment Würfel, an element of ascii art\n"
    header += f"element vertex {len(vertices)}\n" + rows(
        "property double {}", [[p] for p in properties]
    )
    header += (
        f"element {element} {len(faces)}\nproperty list uchar int vertex_indices\nend_header\n"
    )
    if encoding == "ascii":
        lines = [*np.asarray(vertices).tolist(), *([len(each), *each] for each in faces)]
        body = "".join(" ".join(map(str, line)) + "\n" for line in lines).encode()
    else:
        order = "<" if "little" in encoding else ">"
        body = np.asarray(vertices, f"{order}f8").tobytes()
        body += b"".join(struct.pack(f"{order}B{len(f)}i", len(f), *f) for f in faces)
    return header.encode("latin-1") + body


ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_ply(encoding):
    assert_is(read("a.ply", ply(encoding, VERTICES, FACES.tolist())))
    assert_is(read("a.ply", ply(encoding, VERTICES, BOX_QUADS)))
    strips = [number for a, b, c, d in BOX_QUADS for number in (b, c, a, d, -1)]
    assert_is(read("a.ply", ply(encoding, VERTICES, [strips], element="tristrips")))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_ply_with_mixed_faces(encoding):
    assert_is(read("a.ply", ply(encoding, VERTICES, [*BOX_QUADS[1:], *FACES[:2].tolist()])))
    as_long_as_three_quads = [[0, 1, 2, 3], [4, 5, 6], [0, 2, 4, 6, 7]]
    fans = [[0, 1, 2], [0, 2, 3], [4, 5, 6], [0, 2, 4], [0, 4, 6], [0, 6, 7]]
    assert_is(read("a.ply", ply(encoding, VERTICES, as_long_as_three_quads)), faces=np.array(fans))


def test_mixed_faces_with_colours_and_textures():
    faces = [*BOX_QUADS[1:], *FACES[:2].tolist()]
    more = b"property short flags\nproperty list ushort uint vertex_index\n"
    more += b"property list uchar float texcoord\nproperty uchar red\n"
    start = ply(ENCODINGS[1], VERTICES).replace(b"face 0", b"face 7")
    start = start.replace(b"property list uchar int vertex_indices\n", more)
    rows = (
        struct.pack(f"<hH{n}IB{2 * n}fB", -1, n, *face, 2 * n, *[0.5] * 2 * n, 9)
        for face, n in zip(faces, map(len, faces), strict=True)
    )
    assert_is(read("a.ply", start + b"".join(rows)))


def test_ply_as_text_from_windows_with_mixed_faces():
    text = ply("ascii", VERTICES, [*BOX_QUADS[1:], *FACES[:2].tolist()]) + b"\n\n"
    assert_is(read("a.ply", b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n")))
    assert_is(read("a.ply", text.replace(b"\n", b"\r")))


@pytest.mark.parametrize("encoding", ENCODINGS[:2])
def test_what_else_a_ply_has_is_ignored(encoding):
    whole, is_text = ply(encoding, VERTICES, FACES.tolist()), encoding == "ascii"
    edges = b"element edge 1\nproperty int vertex1\nproperty int vertex2\nelement none 0\nend_h"
    edge = b"0 1\n" if is_text else struct.pack("<2i", 0, 1)
    assert_is(read("a.ply", whole.replace(b"end_h", edges) + edge + b"\r\n"))


def test_text_keeps_more_digits_than_its_type():
    far = VERTICES * 0.7 + 5e6
    assert_is(read("a.ply", ply("ascii", far, FACES.tolist()).replace(b"double", b"float")), far)


STL = trimesh.Trimesh(VERTICES, FACES).export(file_type="stl")
STL_TEXT = trimesh.Trimesh(VERTICES, FACES).export(file_type="stl_ascii")


@pytest.mark.parametrize(
    "contents",
    [
        STL,
        STL + bytes(500),
        "solid Würfel".encode("latin-1").ljust(80) + STL[80:],
        b"BM".ljust(80, b"\0") + STL[80:] + b"\r\n",
        STL_TEXT,
        STL_TEXT.replace("endsolid", "end solid"),
        STL_TEXT.replace("solid", "solid a\0", 1),
        STL_TEXT.replace("normal 0.0", "normal -1.#IND00"),
        STL_TEXT.replace("\n", " "),
        STL_TEXT.upper().replace("\n", "\r\n"),
        STL_TEXT.replace("solid", "solid a solid vertex Würfel").encode("latin-1"),
    ],
    ids=range(11),
)
def test_stl(contents):
    surface = read("a.stl", contents)
    assert_is(surface)
    assert surface.is_z_up


def glb(change=lambda gltf: None, mesh=None):
    whole = trimesh.Scene(mesh or trimesh.Trimesh(VERTICES, FACES, process=False)).export(
        file_type="glb"
    )
    (length,) = struct.unpack_from("<I", whole, 12)
    gltf = json.loads(whole[20 : 20 + length])
    change(gltf)
    text = json.dumps(gltf).encode()
    sizes = struct.pack("<II", len(whole) - length + len(text), len(text))
    return whole[:8] + sizes + b"JSON" + text + whole[20 + length :]


def test_glb_places_each_instance():
    def place(gltf):
        mirrored = {"mesh": 0, "scale": [-1, 1, 1]}
        gltf["nodes"] = [{"mesh": 0}, {"translation": [-2, 0, 0], "children": [2]}, mirrored]
        gltf["scenes"] = [{"nodes": [0, 1]}]

    surface = read("a.glb", glb(place))
    assert surface.box.tolist() == [[-3, 0, 0], [1, 2, 3]]
    assert volume(surface.vertices, surface.faces.copy()) == pytest.approx(12)


@pytest.mark.parametrize(
    ("parent", "child", "shift"),
    [({"name": "world"}, {}, 5), ({"camera": 0}, {}, 5), ({}, {"skin": 0}, 0)],
)
def test_glb_nodes_of_other_kinds(parent, child, shift):
    def place(gltf):
        gltf["nodes"] = [{"translation": [5] * 3, "children": [1]} | parent, {"mesh": 0} | child]
        gltf["scenes"], gltf["cameras"] = [{"nodes": [0]}], [{"type": "perspective"}]
        gltf["meshes"][0]["primitives"].append({"attributes": {}})

    assert_is(read("a.glb", glb(place)), VERTICES + shift)


def test_oriented_points_in_every_format():
    def as_points(gltf):
        gltf["meshes"][0]["primitives"][0]["mode"] = 0
        del gltf["meshes"][0]["primitives"][0]["indices"]

    both, names = np.hstack([3 * POINTS, POINTS]), [*"xyz", "nx", "ny", "nz"]
    np.save("a.npy", both)
    found = [
        *(read("a.ply", ply(encoding, both, properties=names)) for encoding in ENCODINGS),
        read("a.obj", rows("v {0} {1} {2}\nvn {3} {4} {5}", both)),
        read(
            "a.glb", glb(as_points, trimesh.Trimesh(3 * POINTS, FACES, None, POINTS, process=False))
        ),
        read("a.xyzn", rows("{} {} {} {} {} {}", both), "surface"),
        read("a.csv", ",".join(names) + "\n" + rows("{},{},{},{},{},{}", both), "surface"),
        read("a.csv", "NX,NY,NZ,i,X,Y,Z\n" + rows("{3},{4},{5},7,{0},{1},{2}", both), "surface"),
        read("a.ply", ply("ascii", both, properties=[*"xyz", *(f"normal_{a}" for a in "xyz")])),
        read("a.ply", ply("ascii", np.vstack([both, [np.nan] * 6]), properties=names)),
        read("a.ply", ply("ascii", both[:, [*range(6), 0]], properties=[*names, "Intensité"])),
        read("a.npy", kind="surface"),
    ]
    for surface in found:
        assert surface.faces is None
        np.testing.assert_allclose(np.hstack([surface.vertices, surface.normals]), both, atol=1e-6)


BINARY = ply(ENCODINGS[1], VERTICES, FACES.tolist())
DRACO = "KHR_draco_mesh_compression"
REFUSED = [
    ("a.obj", V, "points without faces or normals"),
    ("a.obj", V + "vn 0 0 1\n", "8 points but 1 normals"),
    ("a.obj", "# nothing\n", "neither faces nor points"),
    ("a.obj", (V + F).encode("utf-16"), "not text in UTF-8"),
    ("a.obj", V.replace(".", ",") + F, "decimal points"),
    ("a.obj", "v 1 2\n" + V + F, "'v 1 2' is not three numbers"),
    ("a.obj", V + F + "f 1 2 9\n", "not among its 8"),
    ("a.obj", V + rows("f {} {} {}", FACES), "before the first"),
    ("a.obj", V + F + "f 1 2 x\n", "'f 1 2 x' has more than numbers"),
    ("a.obj", V.replace("3.0", "nan", 1) + F, "NaNs? among"),
    ("a.obj", "v 1 1 1\n" * 8 + F, "coincide"),
    ("a.ply", BINARY[:-5], "cut short"),
    ("a.ply", BINARY.replace(b"double z", b"double z z"), "the line 'property double z z'"),
    ("a.ply", ply("ascii", VERTICES, FACES.tolist())[:-3], "last face lacks a corner"),
    ("a.ply", BINARY[:40], "cut short"),
    ("a.ply", ply("ascii", VERTICES, FACES.tolist())[:-20], "cut short"),
    ("a.ply", ply(ENCODINGS[1], VERTICES, [[0, 1, 2], [0, 1, 2, 3]])[:-4], "cut short"),
    ("a.ply", BINARY + bytes(7), "its length"),
    ("a.ply", BINARY.replace(b"double z", b"real z"), "unknown type 'real'"),
    ("a.ply", ply("ascii", VERTICES, [[0, 1, -2]]), "not among its 8"),
    ("a.ply", ply("ascii", VERTICES, properties="abc"), "lacks 'x'"),
    ("a.ply", BINARY.replace(b"face 12", b"face 9999999999"), "the limit is"),
    ("a.stl", STL[:-5], "cut short"),
    ("a.stl", STL[:80] + bytes(4) + STL[84:], "declares 0 triangles"),
    ("a.stl", STL_TEXT[:-40], "cut short"),
    ("a.stl", STL_TEXT.encode("utf-16"), "UTF-16"),
    ("a.stl", STL_TEXT.replace(".", ","), "decimal points"),
    ("a.stl", STL_TEXT.replace("vertex", "vertex 1", 1), "not three vertices of three numbers"),
    ("a.glb", glb()[:-5], "cut short"),
    ("a.glb", glb().replace(b"glTF\2", b"glTF\1"), "version 2"),
    ("a.glb", glb(lambda gltf: gltf.update(extensionsUsed=[DRACO])), f"not supported .{DRACO}"),
    ("a.glb", glb(lambda gltf: gltf["buffers"][0].update(uri="a.bin")), "in other files"),
    ("a.glb", glb(lambda gltf: gltf["accessors"][0].update(count=10**10)), "the limit is"),
]


@pytest.mark.parametrize(("name", "contents", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_used_is_named(name, contents, message):
    with pytest.raises(TaskError, match=message):
        read(name, contents)


def test_limits_and_kinds(monkeypatch):
    with pytest.raises(TaskError, match="needs the six columns"):
        read("a.xyz", rows("{} {} {}", POINTS), "surface")
    with pytest.raises(TaskError, match="as colours are"):
        read("a.xyz", rows("{} {} {} 0.5 0.1 0.3", POINTS), "surface")
    with pytest.raises(TaskError, match="given as volume, but it holds a mesh of 12 triangles"):
        read("a.stl", STL, "volume")
    monkeypatch.setattr(limits, "MAX_MESH_BYTES", 100)
    with pytest.raises(TaskError, match="the limit for a mesh is 100"):
        read("a.stl")


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".stl", ".GLB"])
def test_what_is_written_is_read(suffix):
    vertices, faces = joined(box(), box((2, 2, 2), (3, 3, 3.25)))
    meshes.write_mesh(f"a{suffix}", vertices, faces)
    assert_is(read(f"a{suffix}"), vertices, faces)
    far = vertices / 7 + torch.tensor([4e5, 5.3e6, 0])
    if suffix in (".ply", ".obj"):
        meshes.write_mesh(f"a{suffix}", far.tolist(), faces.numpy().astype("u4")[::-1])
        assert_is(read(f"a{suffix}"), far, faces)
    else:
        with pytest.raises(TaskError, match="too far from the origin"):
            meshes.write_mesh(f"a{suffix}", far, faces)
        assert_is(read(f"a{suffix}"), vertices, faces)
