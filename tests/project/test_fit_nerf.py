import numpy as np
from PIL import Image

from commands import run_sample, workspace  # noqa: F401


def test_it_learns_a_made_scene_well_enough_for_new_views():
    run_sample("make_spheres.py", "spheres", "--width", 16)
    run_sample("fit_nerf.py", "spheres", "--steps", 80, "--rays", 128, "--samples", 16)
    reference, fit = np.split(np.asarray(Image.open("nerf.png")) / 255, 2)
    assert np.mean((fit - reference) ** 2) < 0.3 * np.mean((reference - 1) ** 2)
