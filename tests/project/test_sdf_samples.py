"""samples/fit_sdf.py and samples/trace_sdf.py."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import fusefield
from commands import SAMPLES, run_sample
from fusefield import meshes
from shapes import box, box_distance, sphere_points, volume


def read_mesh(path):
    rows = np.loadtxt(path, dtype=str)
    vertices, triangles = (rows[rows[:, 0] == kind, 1:] for kind in "vf")
    return vertices.astype(float), triangles.astype(int) - 1


def test_a_cloud_gives_a_closed_mesh_in_its_own_coordinates(tmp_path):
    normals = np.random.default_rng(0).normal(size=(2000, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    centre, radius = np.array([100, -20, 3]), 7
    np.savetxt(tmp_path / "ball.xyz", np.hstack((centre + radius * normals, normals)))
    sizes = "--steps", 50, "--batch", 512, "--resolution", 16
    run_sample("fit_sdf.py", tmp_path / "ball.xyz", *sizes, "--out", tmp_path)

    vertices, triangles = read_mesh(tmp_path / "mesh.obj")
    assert np.abs(np.linalg.norm(vertices - centre, axis=1) / radius - 1).max() < 0.05
    assert len(vertices) - len(triangles) / 2 == 2  # Euler's number of a sphere
    assert volume(vertices, triangles) == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.1)
    picture = np.asarray(Image.open(tmp_path / "picture.png"))
    assert picture[0, 0].min() == 255 > picture[32, 32].min()


def test_a_mesh_with_flipped_faces_and_a_hole_gives_no_other_surface(tmp_path):
    vertices, faces = box()
    meshes.write_mesh(tmp_path / "box.stl", vertices, torch.cat([faces[1:6].flip(1), faces[6:]]))
    sizes = "--steps", 100, "--batch", 512, "--resolution", 24
    run_sample("fit_sdf.py", tmp_path / "box.stl", *sizes, "--out", tmp_path)
    vertices, triangles = read_mesh(tmp_path / "mesh.obj")
    assert box_distance(torch.from_numpy(vertices)).abs().max() < 0.15
    assert volume(vertices, triangles) == pytest.approx(6, rel=0.1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.ones((10, 3)), "six columns x, y, z, nx, ny and nz, but it has 3"),
        (np.eye(6), "it has 1 different points with a normal"),
        (np.where(np.eye(6, k=-2), np.nan, 1), "3 NaNs among"),
        (np.full((6, 6), "word"), "the type of its array is"),
        (None, "it is empty"),
    ],
)
def test_a_useless_cloud_is_refused(tmp_path, capsys, content, message):
    path = tmp_path / "cloud.npy"
    path.touch() if content is None else np.save(path, content)
    with pytest.raises(SystemExit):
        run_sample("fit_sdf.py", path, "--out", tmp_path)
    assert message in capsys.readouterr().err


def test_clouds_may_have_commas_or_integers(tmp_path):
    rows = (30000 * sphere_points(300).repeat(1, 2)).short().numpy()
    np.save(tmp_path / "cloud.npy", rows)
    np.savetxt(tmp_path / "cloud.csv", rows, delimiter=",")
    for path in tmp_path.iterdir():
        assert meshes.read_solid(path).distance(torch.zeros(3)) == pytest.approx(-30000, rel=0.05)


def test_the_tracer_compiles():
    config = runpy.run_path(str(SAMPLES / "fit_sdf.py"))["CONFIG"]
    field = fusefield.NetworkWithInputEncoding(3, 1, config["encoding"], config["network"])
    source = (
        field.device_function("field") + runpy.run_path(str(SAMPLES / "trace_sdf.py"))["TRACER"]
    )
    with pytest.raises(TypeError, match="argument 1 of trace.*takes torch.uint8"):
        fusefield.compile_kernel(source, "trace")(1, field.params, field.params, 1)


def test_the_default_shape_is_fitted_and_traced(own_gpu, tmp_path):
    distance = run_sample("fit_sdf.py", "--out", tmp_path)["linked_rings"]
    vertices, triangles = read_mesh(tmp_path / "mesh.obj")
    assert distance(torch.from_numpy(vertices)).abs().max() < 0.005 * 2
    assert volume(vertices, triangles) == pytest.approx(4 * np.pi**2 * 0.46 * 0.15**2, rel=0.01)

    stepwise = np.asarray(Image.open(tmp_path / "picture.png"))
    run_sample("trace_sdf.py", tmp_path, "--size", len(stepwise))
    traced = np.asarray(Image.open(tmp_path / "traced.png"))
    shapes = [picture.min(2) < 255 for picture in (stepwise, traced)]
    assert (shapes[0] & shapes[1]).sum() > 0.97 * (shapes[0] | shapes[1]).sum()
