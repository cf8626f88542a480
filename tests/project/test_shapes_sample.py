"""samples/fit_shapes.py."""

import trimesh

from commands import run_sample


def test_each_shape_gets_its_own_closed_mesh(tmp_path):
    sizes = "--steps", 400, "--batch", 128, "--resolution", 24
    names = run_sample("fit_shapes.py", *sizes, "--out", tmp_path)
    assert max(names["errors"].values()) < 0.04
    found = {name: trimesh.load(tmp_path / f"{name}.ply") for name in names["SHAPES"]}
    assert all(mesh.is_watertight for mesh in found.values())
    assert [mesh.euler_number for mesh in found.values()] == [2, 2, 2, 0]
