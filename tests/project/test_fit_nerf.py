import json
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

SAMPLE = Path(__file__).parents[2] / "samples" / "fit_nerf.py"
# At (4, 0, 0), looking at the origin, with z up: the camera's right is +y.
POSE = [[0, 0, 1, 4], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]


@pytest.fixture
def run_sample(tmp_path, monkeypatch):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SAMPLE.name, "--samples", "16", *arguments])
        return runpy.run_path(str(SAMPLE), run_name="__main__")

    monkeypatch.chdir(tmp_path)
    return run


def test_it_learns_its_own_scene_well_enough_for_new_views(run_sample):
    names = run_sample("--steps", "80", "--rays", "128", "--width", "16")
    reference, fit = np.split(np.asarray(Image.open("nerf.png")) / 255, 2)
    assert np.mean((fit - reference) ** 2) < 0.3 * np.mean((reference - 1) ** 2)
    assert len(names["pixels"]) == 28 * 16**2


@pytest.mark.parametrize(
    ("file", "name", "lens", "bound"),
    [
        ("transforms_train.json", "./view", {"camera_angle_x": 2 * math.atan(0.5)}, 0.5 / 0.33),
        (
            "transforms.json",
            "view.png",
            {"fl_x": 80, "fl_y": 80, "cx": 40, "cy": 20, "w": 80, "h": 40, "aabb_scale": 4},
            2 / 0.33,
        ),
    ],
    ids=["Blender", "instant-ngp"],
)
def test_it_reads_both_kinds_of_folder(run_sample, file, name, lens, bound):
    Image.new("RGBA", (8, 4), (255, 0, 0, 51)).save("view.png")
    frames = [{"file_path": name, "transform_matrix": POSE}] * 2
    Path(file).write_text(json.dumps({**lens, "frames": frames}))
    names = run_sample(".", "--steps", "1", "--rays", "8", "--width", "4")
    top_left = torch.nn.functional.normalize(torch.tensor([-1, -1.5 / 4, 0.5 / 4]), dim=0)
    assert names["views"][0].shape == (2, 4, 10)
    assert names["views"][0][0, 0].tolist() == pytest.approx(
        [4, 0, 0, *top_left.tolist(), 1, 0, 0, 0.2]
    )
    assert names["bound"] == pytest.approx(bound)
