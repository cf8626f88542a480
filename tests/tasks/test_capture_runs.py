"""`fusefield fit`, `run`, `render` and `info` on captures."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from capture_cases import FOCAL_LENGTH, ball, pose_of, write_capture, write_transforms
from commands import read_json, read_metrics, signal_at_step, snapshot, table_of, workspace  # noqa: F401
from fusefield.captures import read_capture
from fusefield.cli import main
from fusefield.resources import DATA_DIR
from fusefield.tasks.captures.orbit import Orbit

STORED = Path(__file__).parents[1] / "checkpoints" / "radiance_run"
SMALL = ["--device", "cpu", "--batch", "1024", "--set", "scene.steps_across=24"]
SMALL += ["--set", "scene.occupancy_resolution=8", "--set", "schedule.report_every=50"]


def fit(steps, *options):
    return main(["fit", "ball", "--steps", str(steps), *SMALL, *options])


@pytest.mark.figures
def test_a_far_away_ball_is_learnt_and_rendered(capsys):
    centre = (4e5, -5.5e6, 30)  # in a map's coordinates
    write_capture(n_views=49, side=24, centre=centre, distance=40)
    assert fit(300, "--batch", "2048", "--held-out", "0.0625") == 0
    metrics = read_metrics()
    assert metrics["psnr"] > 21 and metrics["ssim"] > 0.8
    assert [view["name"] for view in metrics["views"]] == [
        f"images/{i}.png" for i in (0, 16, 32, 48)
    ]
    assert "4 held-out views" in capsys.readouterr().out
    assert Image.open("fit/reconstruction.png").size == (24, 96)
    assert np.asarray(Image.open("fit/comparison.png")).std() > 20

    frames = [{"transform_matrix": pose_of(50, centre, 40).tolist()}]
    write_transforms({"camera_angle_x": np.pi / 4, "frames": frames}, ".", "path.json")
    shutil.rmtree("ball")
    assert main(["render", "fit", "--cameras", "path.json", "--size", "32"]) == 0
    expected = ball(pose_of(50), 32) / 255
    colour, opacity = (
        np.asarray(Image.open(f"render/0000_{n}.png")) / 255 for n in ("colour", "opacity")
    )
    assert np.abs(colour - expected[..., :3] * expected[..., 3:]).mean() < 0.04
    assert np.abs(opacity - expected[..., 3]).mean() < 0.08
    assert np.load("render/0000_depth.npy")[14:18, 14:18].mean() == pytest.approx(30, abs=4)

    before = snapshot("render")
    assert main(["render", "fit", "--orbit", "3"]) == 1
    assert "exists; replace it" in capsys.readouterr().err and snapshot("render") == before
    assert main(["render", "fit", "--orbit", "3", "--size", "32x16", "--overwrite"]) == 0
    wide = np.asarray(Image.open("render/0002_opacity.png")) > 127
    assert wide.shape == (16, 32) and abs(wide[8].sum() - wide[:, 16].sum()) <= 2 and wide[8, 16]


@pytest.mark.parametrize(
    "options", [[], ["--set", "scene.aabb_scale=4"]], ids=["bounded", "unbounded"]
)
def test_a_ball_before_a_plain_sky_is_learnt(options):
    write_capture(n_views=25, side=16, around="sky")
    assert fit(200, *options) == 0
    assert read_metrics()["psnr"] > 22


@pytest.mark.parametrize(("views", "angle"), [(range(12), 2 * np.pi), ((0, 3, 6), 0.634)])
def test_an_orbit_keeps_to_where_the_cameras_were(views, angle):
    write_capture(n_views=12)
    cameras = read_capture("ball", held_out=0).training.cameras[list(views)]
    orbit = Orbit.around([0, 0, 0], cameras, (8, 8))
    poses = orbit.cameras(3).poses
    assert orbit.up == pytest.approx([0, 0, 1], abs=0.05)
    assert orbit.angle == pytest.approx(angle, abs=0.05)
    torch.testing.assert_close(
        poses[..., 2] * poses[..., 3].norm(dim=1, keepdim=True), poses[..., 3]
    )
    assert (poses[:, 2, 1] > 0.5).all() and (angle > 6 or (poses[:, 0, 3] > 2).all())


def test_a_white_backdrop_behind_transparent_pictures_and_a_lens_without_a_size():
    keys = write_capture(n_views=25, side=32)
    write_transforms(keys | {"fl_x": 32 * FOCAL_LENGTH, "cx": 16, "cy": 16})
    assert fit(150, "--set", "scene.backdrop=[1,1,1]", "--set", "data.max_side=16") == 0
    assert read_metrics()["psnr"] > 20
    assert main(["render", "fit", "--cameras", "ball/transforms.json"]) == 0
    opacity = np.asarray(Image.open("render/0000_opacity.png")) / 255
    assert np.abs(opacity - ball(pose_of(0), 16)[..., 3] / 255).mean() < 0.15


def test_a_stopped_run_resumes_bit_for_bit(monkeypatch, capsys):
    keys = write_capture()
    assert fit(40, "--out", "whole") == 0
    with signal_at_step(20, signal.SIGTERM):
        assert fit(40) == 128 + signal.SIGTERM
    write_transforms(keys | {"camera_angle_x": 0.7})
    assert fit(40, "--resume") == 1
    assert "does not hold the data that it began with" in capsys.readouterr().err
    write_transforms(keys)
    monkeypatch.setattr("fusefield.tasks.kinds.MAX_VIEW_SIDE", {"cpu": 4})  # another device's
    assert fit(40, "--resume") == 0
    found, expected = (load_file(f"{name}/checkpoint.safetensors") for name in ("fit", "whole"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert main(["run", "fit/resolved.json", "--device", "cpu", "--out", "again"]) == 0
    assert read_metrics("again")["views"] == read_metrics()["views"]


def test_a_sweep_over_a_configuration_in_the_manner_of_instant_ngp(capsys):
    write_capture()
    harmonics = {"n_dims_to_encode": 3, "otype": "SphericalHarmonics", "degree": 2}
    config = {
        "data": "ball",
        "encoding": {"otype": "HashGrid", "n_levels": 2, "log2_hashmap_size": 10},
        "dir_encoding": {"otype": "Composite", "nested": [harmonics, {"otype": "Identity"}]},
        "optimizer": {"otype": "Ema", "decay": 0.95, "nested": {"otype": "Adam"}},
        "envmap": {},
        "scene": {"side": 2.5},
        "sweep": {"rgb_network.n_neurons": [16, 32]},
    }
    Path("e.json").write_text(json.dumps(config))
    assert main(["run", "e.json", "--steps", "2", *SMALL]) == 0
    first, second = table_of("runs/e")
    assert first["status"] == "finished" and int(first["parameters"]) < int(second["parameters"])
    assert "warning" not in capsys.readouterr().err
    scene = read_json(f"runs/e/{first['folder']}/resolved.json")["scene"]
    assert (scene["side"], scene["aabb_scale"]) == (2.5, 1)
    for path in ("e.json", f"runs/e/{first['folder']}"):
        assert main(["info", path]) == 0
        assert "Colour: 20 inputs, 3 outputs" in capsys.readouterr().out


@pytest.mark.posix
def test_two_processes_share_each_batch():
    write_capture(n_views=33)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "fusefield", "fit", "ball", "--steps", "60", *SMALL]
    ranks = [subprocess.Popen(command, env=os.environ | shared | {"RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    assert fit(60, "--out", "alone") == 0
    assert read_json("fit/versions.json")["processes"] == 2
    assert read_metrics()["psnr"] == pytest.approx(read_metrics("alone")["psnr"], abs=1)


def test_an_unknown_key_is_named_in_its_own_section_only(capsys):
    write_capture()
    assert fit(1, "--set", "dir_encoding.degre=2", "--set", "rgb_network.n_neuron=16") == 0
    named = re.findall(r"(\w+)\.\w+ is unknown", capsys.readouterr().err)
    assert sorted(named) == ["dir_encoding", "rgb_network"]


def test_a_picture_of_the_capture_is_never_overwritten(capsys):
    keys = write_capture()
    Path("ball/images/1.png").rename("ball/loss.png")
    keys["frames"][1]["file_path"] = "loss.png"
    write_transforms(keys)
    assert fit(1, "--out", "ball", "--overwrite") == 1
    assert "would be overwritten" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["render", "fit", "--crop", "0:1,0:1"], "takes --cameras or --orbit"),
        (["render", "fit", "--out", "view.png"], "--out needs a folder"),
        (["fit", "ball", "--set", "scene.centre=[0,1]"], "scene.centre is .* list of 3"),
        (["fit", "ball", "--set", "scene.near=100"], "no camera sees the scene"),
        (["info", "ball/transforms.json"], "is a transforms file"),
        (["fit", "ball", "--set", "scene=3"], "scene is 3"),
        (["fit", "ball", "--set", "rgb_network.n_neurons=0"], "rgb_network.n_neurons is 0"),
        (["fit", "ball", "--set", "dir_encoding.degree=99"], "dir_encoding.degree is 99"),
    ],
)
def test_wrong_options_are_named(arguments, cause, capsys):
    write_capture()
    assert fit(1) == 0
    assert main(arguments) == 1
    assert re.search(cause, capsys.readouterr().err)


def test_a_stored_run_renders_as_it_did_and_resumes():
    assert main(["render", str(STORED), "--orbit", "1", "--device", "cpu"]) == 0
    found, stored = (np.int16(Image.open(f"{f}/0000_colour.png")) for f in ("render", STORED))
    assert stored.max() > 100 and np.abs(found - stored).max() <= 1
    shutil.copytree(STORED, "fit")
    spheres = f"data.path={DATA_DIR / 'spheres'}"
    options = ["--resume", "--out", "fit", "--set", spheres, "--device", "cpu"]
    assert main(["run", "fit/resolved.json", *options]) == 0
    assert read_metrics()["steps"] == 120 and read_metrics()["psnr"] > 17.5
