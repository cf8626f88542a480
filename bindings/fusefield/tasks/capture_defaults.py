"""The model that suits a capture, where a run's settings leave it open."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fusefield.config.files import load_config
from fusefield.errors import ConfigError
from fusefield.radiance.field import N_FEATURES
from fusefield.radiance.scene import Scene, parse_scene
from fusefield.rays import ray_aabb_intersect
from fusefield.resources import DATA_DIR
from fusefield.specs.encoding_parser import parse_encoding
from fusefield.specs.loss import parse_loss
from fusefield.specs.model import ModelSpec, parse_network_model
from fusefield.specs.network import parse_network
from fusefield.specs.optimizer import parse_optimizer
from fusefield.tasks.captures.reading import Capture
from fusefield.tasks.defaults import max_resolution_for, unscaled_grids
from fusefield.tasks.variants import Config

SECTIONS = ("encoding", "network", "dir_encoding", "rgb_network", "loss", "optimizer", "scene")
# instant-ngp's configurations have these, for features that it has off by default.
IGNORED_SECTIONS = ("distortion_map", "envmap")
_STEPS_ACROSS = 64, 512
_LOG2_TABLE = 14, 19
_DISTORTION_LOSS = 0.01


def default_sections(capture: Capture) -> Config:
    config = load_config(DATA_DIR / "config_radiance.json")
    grid, finest = config["encoding"], _finest_resolution(capture, dict(capture.scene))
    del grid["max_resolution"]
    # A surface crosses about finest² cells.
    grid["log2_hashmap_size"] = _within(_LOG2_TABLE, math.ceil(2 * math.log2(finest)))
    return config | {"scene": {}}


def complete(sections: Config, capture: Capture) -> None:
    """Fills in the scene, and the scale of each grid that has none."""
    parse_scene(sections["scene"])
    scene = sections["scene"] = {**capture.scene, **sections["scene"]}
    steps = scene.setdefault("steps_across", _within(_STEPS_ACROSS, _pixels_across(capture, scene)))
    steps_per_cell = 4 if scene["aabb_scale"] > 1 else 2  # several grids take long to update
    scene.setdefault(
        "occupancy_resolution", _within((32, 128), int(steps / steps_per_cell / 4) * 4)
    )
    scene.setdefault("near", 0.05)
    scene.setdefault("distortion_loss", _DISTORTION_LOSS if scene["aabb_scale"] > 1 else 0)
    scene.setdefault("high_dynamic_range", capture.training.is_linear)
    _require_in_view(parse_scene(scene), capture)
    finest = _finest_resolution(capture, scene)
    for config, grid in unscaled_grids(sections["encoding"], 3):
        config["max_resolution"] = max_resolution_for(grid, finest)


def parse_sections(sections: Config) -> tuple[ModelSpec, ModelSpec]:
    """Checks all without allocating it. Returns the models of the density and of the colour."""
    parse_loss(sections["loss"]).check_width(3)
    parse_optimizer(sections["optimizer"])
    # On their own first, so that an error names the right section.
    n_inputs = N_FEATURES + parse_encoding(sections["dir_encoding"], 3, False, "dir_encoding").width
    parse_network(sections["rgb_network"], n_inputs, 3, "rgb_network")
    geometry = parse_network_model(3, N_FEATURES, sections["encoding"], sections["network"])
    with keys_already_checked():
        return geometry, parse_network_model(
            n_inputs, 3, {"otype": "Identity"}, sections["rgb_network"]
        )


@contextmanager
def keys_already_checked() -> Iterator[None]:
    """A module would name the unknown keys of any section as those of "encoding" or "network"."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(encoding|network)\..* is unknown")
        yield


def _require_in_view(scene: Scene, capture: Capture) -> None:
    origins, directions, _ = capture.training.draw(4096, torch.Generator().manual_seed(0))
    origins = (origins - origins.new_tensor(scene.centre)) / scene.side
    box = origins.new_tensor([[-0.5] * 3 + [0.5] * 3]) * scene.aabb_scale
    if not (ray_aabb_intersect(origins, directions, box, miss_value=0)[1] > scene.near).any():
        raise ConfigError(
            f"no camera sees the scene, a cube of side {scene.side * scene.aabb_scale:g} around"
            f" {list(scene.centre)}; check scene.centre, scene.side and scene.near, or the offset"
            " and scale of the transforms file"
        )


def _pixels_across(capture: Capture, scene: Config) -> int:
    """How wide the inner cube is in a typical picture."""
    cameras, side = capture.training.cameras, float(scene["side"])
    distances = (cameras.poses[:, :, 3] - cameras.poses.new_tensor(scene["centre"])).norm(dim=1)
    widths = cameras.intrinsics[:, 0] * side / distances.clamp(min=side)
    return math.ceil(float(widths.median()))


def _finest_resolution(capture: Capture, scene: Config) -> int:
    """Two cells to a pixel. Of an unbounded scene's grid, the inner cube has half the width."""
    return _pixels_across(capture, scene) * (4 if scene["aabb_scale"] > 1 else 2)


def _within(limits: tuple[int, int], number: int) -> int:
    return min(max(number, limits[0]), limits[1])
