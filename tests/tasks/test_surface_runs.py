"""`fusefield fit` on meshes, and `fusefield render` to meshes."""

import itertools
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import fusefield
from commands import (
    fit,
    read_json,
    read_metrics,
    run,
    signal_at_step,
    snapshot,
    table_of,
    workspace,  # noqa: F401
)
from fusefield import meshes
from fusefield.cli import main
from fusefield.exports import load_field
from fusefield.surfaces.mesh import is_closed
from fusefield.tasks import surface_target
from fusefield.tasks.new_target import new_target
from fusefield.tasks.readers import read_data
from shapes import box, box_distance, joined, seeded, sphere_points, volume

STORED = Path(__file__).parents[1] / "checkpoints"
LOW, HIGH = (4e5, 5e6, -3), (4e5 + 1, 5e6 + 2, 0)


@pytest.fixture(autouse=True)
def _small(workspace, monkeypatch):  # noqa: F811
    monkeypatch.setattr(surface_target, "_POINTS_FOR_OVERLAP", 2**14)
    monkeypatch.setattr(surface_target, "_POINTS_ON_THE_INPUT", 2**12)
    vertices, faces = box(LOW, HIGH)
    meshes.write_mesh("box.obj", vertices, torch.cat([faces[:5].flip(1), faces[5:]]))


def fit_surface(*options, data="box.obj", steps=250, device="cpu"):
    sizes = "--set=data.resolution=32", "--set=data.samples=20000", "--batch=1024"
    return main(["fit", data, *sizes, f"--steps={steps}", f"--device={device}", *options])


def render(*options, source="fit", out="render.ply"):
    assert (
        main(["render", str(source), "--device=cpu", f"--out={out}", "--overwrite", *options]) == 0
    )
    return mesh_in(out)


def mesh_in(path):
    surface = read_data(Path(path))
    return meshes.Mesh(torch.tensor(surface.vertices), torch.tensor(surface.faces))


def check_the_box():
    mesh, metrics = mesh_in("fit/reconstruction.ply"), read_metrics()
    errors = box_distance(mesh.vertices, LOW, HIGH).abs() / 3
    assert errors.max() < 0.01 and volume(*mesh) == pytest.approx(6, rel=0.03)
    assert (metrics["closed"], metrics["pieces"], metrics["triangles"]) == (
        True,
        1,
        len(mesh.faces),
    )
    assert 0.97 < metrics["iou"] < 1 and 0 < metrics["mean_distance"] < 0.003
    assert errors.max() - 1e-6 <= metrics["max_distance"] < 0.03  # the corners are cut off
    return mesh


@pytest.mark.figures
def test_a_mesh_is_fitted_rendered_and_exported(capsys):
    assert fit_surface() == 0
    mesh = check_the_box()
    assert "in 1 piece, and is closed" in capsys.readouterr().out
    picture = np.asarray(Image.open("fit/comparison.png").convert("RGB")).astype(int)
    is_clay = picture[..., 0] > picture[..., 2] + 3
    reference, shown = (is_clay[:, part].sum() for part in (slice(500), slice(500, 960)))
    assert reference > 100_000 and 0.9 < shown / reference < 1  # the outline is all edges
    manual = (Path(__file__).parents[2] / "docs/meshes.md").read_text("utf-8")
    assert all(f"`{key}`" in manual for key in ("iou", "max_distance", "data.samples"))

    torch.testing.assert_close(render("--size=32").vertices, mesh.vertices, rtol=0, atol=1e-4)
    larger = render("--size=24", "--level=0.1", out="larger.obj")
    assert (box_distance(larger.vertices, LOW, HIGH) - 0.1).abs().median() < 0.01
    half = render("--size=24", "--crop=:,:,-1.5:")
    assert half.vertices[:, 2].min() == -1.5 and not is_closed(half.faces)

    assert main(["export", "fit", "--out=small.safetensors", "--dtype=int8", "--device=cpu"]) == 0
    assert "intersection over union 0.9" in capsys.readouterr().out
    assert volume(*render("--size=32", source="small.safetensors")) == pytest.approx(6, rel=0.03)
    field = load_field("small.safetensors", "cpu")
    assert volume(*fusefield.extract_mesh(field, 32, 0, field.bounds)) == pytest.approx(6, rel=0.03)
    assert main(["info", "small.safetensors"]) == 0
    assert "(surface)" in capsys.readouterr().out


def test_on_a_gpu(own_gpu):
    assert fit_surface(device="cuda", steps=1000) == 0
    check_the_box()
    assert main(["render", "fit", "--size=40"]) == 0
    assert volume(*mesh_in("render.ply")) == pytest.approx(6, rel=0.03)


def test_every_late_step_has_right_distances_both_near_and_far():
    surface = read_data(Path("box.obj"))
    target = new_target(surface, {"samples": 5000, "resolution": 32}, torch.device("cpu"))
    for points, values in itertools.islice(target.batches(1001, seed=0, first_step=1000), 5):
        places = torch.from_numpy(target.domain.coordinates.restore(points.numpy()))
        distances = torch.from_numpy(target.domain.values.restore(values.numpy()))[:, 0]
        errors = (distances - box_distance(places, LOW, HIGH)).abs()
        assert len(points) == 1001 and errors.quantile(0.97) < 1e-5 and errors.max() < 0.03
        assert (distances.abs() < 0.03).sum() > 750 and (distances > 0.3).sum() > 10


def test_a_thin_plate_is_kept():
    meshes.write_mesh("a.ply", *joined(box(high=(1, 1, 1)), box((2, 0, 0), (2.004, 1, 1))))
    assert fit_surface(data="a.ply") == 0
    assert read_metrics()["max_distance"] < 0.04 and read_metrics()["pieces"] == 2
    assert len(render().faces) == pytest.approx(read_metrics()["triangles"], rel=0.02)


def test_a_gap_that_is_lost_shows_in_the_error_also_of_a_sweep(capsys):
    meshes.write_mesh("a.ply", *joined(box(high=(1, 1, 0.3)), box((0, 0, 0.301), (1, 1, 1))))
    assert fit_surface(data="a.ply", steps=150) == 0
    assert read_metrics()["max_distance"] > 0.1 and "data.resolution=N" in capsys.readouterr().out
    assert run("--set=sweep.seed=[1]", "--out=sweep", experiment="fit/resolved.json") == 0
    (row,) = table_of("sweep")
    assert float(row["max_distance"]) > 0.1 and 0.9 < float(row["iou"]) < 1


def test_oriented_points():
    points = sphere_points(2000).numpy()
    np.savetxt("ball.xyz", np.hstack([7 * points + 100, points]))
    assert fit_surface("--kind=surface", data="ball.xyz", steps=150) == 0
    assert ((mesh_in("fit/reconstruction.ply").vertices - 100).norm(dim=1) - 7).abs().max() < 0.15
    assert read_metrics()["max_distance"] < 0.01


@pytest.mark.posix
def test_a_stopped_fit_resumes_to_the_same_bits():
    assert fit_surface("--out=whole", steps=20) == 0
    with signal_at_step(7, 15):
        assert fit_surface(steps=20) == 128 + 15
    assert main(["fit", "box.obj", "--resume", "--device=cpu"]) == 0
    assert snapshot("fit")["reconstruction.ply"] == snapshot("whole")["reconstruction.ply"]


@pytest.mark.figures
@pytest.mark.parametrize(("rate", "status"), [(1e-9, 0), (1e30, 1)])
def test_a_field_that_has_learnt_nothing_ends_soon(rate, status):
    settings = "--set=data.resolution=2048", f"--set=optimizer.learning_rate={rate}"
    assert fit_surface(*settings, "--set=encoding.log2_hashmap_size=10", steps=3) == status
    assert read_metrics().get("triangles", 0) < 5 * 32**3


def test_a_grid_without_a_scale_follows_the_resolution():
    assert fit("--set=data.resolution=20", "--set=data.samples=99", data="box.obj") == 0
    assert read_json("fit/resolved.json")["encoding"]["max_resolution"] == 40


def test_the_input_is_not_replaced_and_a_useless_one_changes_nothing(capsys):
    assert fit_surface(steps=30) == 0
    before = snapshot("fit")
    assert fit_surface("--overwrite", data="fit/reconstruction.ply") == 1
    assert "would be overwritten" in capsys.readouterr().err
    meshes.write_mesh("line.obj", *box(high=(1, 0, 0)))
    assert fit_surface("--overwrite", data="line.obj") == 1
    assert "none of its faces has an area" in capsys.readouterr().err
    assert snapshot("fit") == before


@pytest.mark.parametrize("sign", [1, -1])
def test_a_scan_gives_a_mesh_in_the_scanners_coordinates(sign, capsys):
    affine = np.array([[-2.0, 0, 0, 10], [0, 0, 3, 20], [0, -1, 0, 30], [0, 0, 0, 1]])
    cells = np.indices((20, 40, 14)).transpose(1, 2, 3, 0) @ affine[:3, :3].T + affine[:3, 3]
    centre = torch.tensor([-8.0, 38, 12])
    radii = np.linalg.norm(cells - centre.numpy(), axis=-1)
    values = sign * 100 * np.tanh((12 - radii) / 3) + 300
    nibabel.save(nibabel.Nifti1Image(values.astype(np.float32), affine), "a.nii")
    assert main(["fit", "a.nii", "--steps=200", "--batch=1024", "--device=cpu"]) == 0
    mesh = render("--level=300")
    assert ((mesh.vertices - centre).norm(dim=1) - 12).abs().max() < 0.5
    assert is_closed(mesh.faces) and volume(*mesh) == pytest.approx(4 / 3 * np.pi * 12**3, rel=0.05)
    assert ((render().vertices - centre).norm(dim=1) - 12).abs().max() < 1.5
    assert main(["render", "fit", "--out=none.ply", "--level=1000"]) == 1
    assert "does not cross the level 1000" in capsys.readouterr().err


def test_a_rod_of_one_voxel_is_kept():
    values = np.zeros((9, 9, 9), np.float32)
    values[2:7, 4, 4] = 1
    np.save("a.npy", values)
    assert main(["fit", "a.npy", "--steps=200", "--batch=2048", "--device=cpu"]) == 0
    low, high = render("--level=0.5").vertices.aminmax(dim=0)
    assert [*low, *high] == pytest.approx([4, 4, 2, 5, 5, 7], abs=0.2)


def test_the_holes_of_a_volume_are_outside():
    values = np.zeros((12, 12, 12), np.float32)
    values[2:10, 2:10, 2:10], values[2:10, 2:10, 6:10] = 1, np.nan
    np.save("a.npy", values)
    assert main(["fit", "a.npy", "--steps=150", "--batch=1024", "--device=cpu"]) == 0
    assert render("--size=48").vertices.aminmax(dim=0).max.tolist() == pytest.approx(
        [6, 10, 10], abs=0.4
    )


def test_a_programs_own_field_is_cut_at_zero():
    model = fusefield.Network(3, 1, {"n_neurons": 32, "bias": True}).cpu()
    trainer = fusefield.Trainer(model, {"otype": "L2"}, {"otype": "Adam"})
    x = torch.rand(256, 3, generator=seeded())
    for _ in range(100):
        trainer.step(x, x[:, :1] - 0.2)
    trainer.save("own.safetensors")
    vertices, _ = render("--size=8", source="own.safetensors")
    assert model(vertices.float()).abs().max() < 0.02


def test_a_radiance_field_gives_the_surface_that_its_rays_meet():
    field = load_field(STORED / "radiance_run", "cpu")
    solid = meshes.Solid(*render("--size=48", source=STORED / "radiance_run"))
    directions = sphere_points(1000).float()
    origins = field.centre.float() - field.scene.side * directions
    _, opacity, depth = field(origins, directions)
    ends = (origins + depth * directions)[opacity[:, 0] > 0.5]
    assert len(ends) > 50 and solid.distance(ends).abs().median() < 0.03 * field.scene.side
    assert not solid.contains(origins).any()


def test_a_stored_run_opens_and_carries_on():
    shutil.copytree(STORED / "surface_run", "stored")
    before = mesh_in("stored/reconstruction.ply")
    torch.testing.assert_close(
        render("--level=0", source="stored").vertices, before.vertices, rtol=0, atol=1e-3
    )
    assert main(["run", "stored/experiment.json", "--out=stored", "--resume", "--device=cpu"]) == 0
    assert read_metrics("stored")["status"] == "finished" and read_metrics("stored")["iou"] > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--out=a.ply"], "a mesh needs a field of x, y and z"),
        (["--out=a.gltf"], ".gif, .ply, .obj, .stl, .glb"),
        (["--level=1"], "--level is for a mesh"),
        (["--out=a.ply", "--points=photo.png"], "takes no --cameras, --orbit or --points"),
    ],
)
def test_options_that_do_not_fit_are_named(options, message, capsys):
    assert fit() == 0
    assert main(["render", "fit", *options]) == 1
    assert message in capsys.readouterr().err
