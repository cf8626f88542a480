"""Ray-trace three striped, shiny spheres into a capture. This made data/spheres.

python samples/make_spheres.py FOLDER [--views N] [--width N]
"""

import argparse
import json
import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, normalize

SPHERES = torch.tensor([[0, -0.3, 0, 0.6], [0.55, 0.55, -0.2, 0.38], [-0.6, 0.5, 0.3, 0.3]])
PAINTS = torch.tensor([[0.9, 0.25, 0.15], [0.15, 0.45, 0.9], [0.95, 0.75, 0.15]])
LIGHT = normalize(torch.tensor([0.5, -0.4, 0.8]), dim=0)
FOCAL_LENGTH = 1.7  # in widths of a picture
RAYS_ACROSS_A_PIXEL = 3

parser = argparse.ArgumentParser(description="Ray-trace a few spheres into a capture.")
parser.add_argument("folder", type=Path, help="a new one")
parser.add_argument("--views", type=int, default=64)
parser.add_argument("--width", type=int, default=96)
args = parser.parse_args()
if args.folder.exists() or min(args.views, args.width) < 1:
    parser.error("the folder must be new, and --views and --width at least 1")


def trace(origin: Tensor, directions: Tensor) -> Tensor:
    """Colours that are multiplied by alpha, and alpha."""
    offsets = SPHERES[:, :3] - origin
    along = directions @ offsets.T
    depths = along - (along**2 - offsets.square().sum(-1) + SPHERES[:, 3] ** 2).sqrt()
    depth, nearest = depths.nan_to_num(100).min(dim=-1)
    normals = normalize(origin + depth[..., None] * directions - SPHERES[nearest, :3], dim=-1)
    diffuse = 0.35 + 0.65 * (normals @ LIGHT).clamp(min=0)[..., None]
    shine = (normals * normalize(LIGHT - directions, dim=-1)).sum(-1, True).clamp(min=0) ** 40
    stripes = 0.8 + 0.2 * torch.tanh(4 * torch.sin(14 * normals[..., 2:]))
    colours = (PAINTS[nearest] * stripes * diffuse + 0.5 * shine).clamp(max=1)
    return torch.cat([colours, torch.ones_like(shine)], dim=-1) * (depth < 100)[..., None]


args.folder.mkdir(parents=True)
n_rays, frames = args.width * RAYS_ACROSS_A_PIXEL, []
across = ((torch.arange(n_rays) + 0.5) / n_rays - 0.5) / FOCAL_LENGTH
x, y = (each[..., None] for each in torch.meshgrid(across, across, indexing="xy"))
for view in range(args.views):
    turn, height = 2.2 * view, 0.9 - 1.3 * ((0.41 * view + 0.15) % 1)
    back = normalize(torch.tensor([math.cos(turn), math.sin(turn), height]), dim=0)
    right = normalize(torch.tensor([-back[1], back[0], 0]), dim=0)
    up = torch.linalg.cross(back, right)
    samples = trace(4 * back, normalize(x * right - y * up - back, dim=-1))
    rgba = avg_pool2d(samples.movedim(-1, 0), RAYS_ACROSS_A_PIXEL).movedim(0, -1)
    rgba[..., :3] /= rgba[..., 3:].clamp(min=1e-6)
    Image.fromarray((255 * rgba).round().byte().numpy()).save(args.folder / f"{view:02}.png")
    pose = torch.stack([right, up, back, 4 * back], dim=1).double().round(decimals=6)
    frames.append(
        {"file_path": f"{view:02}.png", "transform_matrix": [*pose.tolist(), [0, 0, 0, 1]]}
    )
lens = {"camera_angle_x": 2 * math.atan(0.5 / FOCAL_LENGTH)}
(args.folder / "transforms.json").write_text(json.dumps({**lens, "frames": frames}) + "\n")
