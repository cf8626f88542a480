"""Fit a radiance field to posed pictures, written against the `tinycudann` names.

    python samples/fit_nerf.py [FOLDER] [--steps N] [--width N] [--out FILE] [--help]

FOLDER holds transforms.json, as instant-ngp has it, or Blender's transforms_train.json. Without
one, the sample renders a few spheres and learns those. Every eighth view is held out and scored,
and some are written beside their references. The scene must lie in a cube around the origin; there
is no occupancy grid, and lens distortion is ignored.
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import mse_loss, normalize

import tinycudann as tcnn

on_gpu = torch.cuda.is_available()
device = torch.device("cuda" if on_gpu else "cpu")

parser = argparse.ArgumentParser(description="Fit a radiance field to posed pictures.")
parser.add_argument("folder", nargs="?", type=Path)
parser.add_argument("--steps", type=int, default=2000 if on_gpu else 500)
parser.add_argument("--rays", type=int, default=4096 if on_gpu else 384, help="per step")
parser.add_argument("--samples", type=int, default=192 if on_gpu else 48, help="per ray")
parser.add_argument("--width", type=int, default=400 if on_gpu else 96, help="of views, at most")
parser.add_argument("--bound", type=float, help="half the cube's side (default: from the file)")
parser.add_argument("--out", type=Path, default=Path("nerf.png"))
args = parser.parse_args()
if min(args.steps, args.rays, args.samples, args.width) < 1:
    parser.error("--steps, --rays, --samples and --width must be at least 1")
out_format = Image.registered_extensions().get(args.out.suffix.lower())
if out_format not in Image.SAVE or args.out.is_dir() or not args.out.parent.is_dir():
    parser.error(f"--out must name a picture in an existing folder, not {args.out}")


def as_input(path: Path) -> Path:
    if args.out.exists() and args.out.samefile(path):
        parser.error(f"the input {path} would be overwritten; choose another --out")
    return path


def camera_rays(pose: Tensor, width: int, height: int, fx: float, fy: float, cx: float, cy: float):
    """Origins and directions (height, width, 6). A camera looks along its -z, with y up."""
    x, y = torch.meshgrid(torch.arange(width) + 0.5, torch.arange(height) + 0.5, indexing="xy")
    local = torch.stack([(x - cx) / fx, (cy - y) / fy, -torch.ones_like(x)], dim=-1)
    directions = normalize(local @ pose[:3, :3].T, dim=-1)
    return torch.cat([pose[:3, 3].expand_as(directions), directions], dim=-1)


def load_views(folder: Path) -> tuple[list[Tensor], float]:
    """For each view (height, width, 10): rays, then RGBA. Also half the scene's width."""
    names = [folder / "transforms.json", folder / "transforms_train.json"]
    scene = json.loads(as_input(next(filter(Path.exists, names), names[0])).read_bytes())
    views = []
    for frame in scene["frames"]:
        camera = scene | frame  # a frame may have a lens of its own
        path = folder / frame["file_path"].replace("\\", "/")
        with Image.open(as_input(path if path.is_file() else Path(f"{path}.png"))) as file:
            image = file.convert("RGBA")
        w, h = camera.get("w", image.width), camera.get("h", image.height)
        fx = camera.get("fl_x") or w / 2 / math.tan(camera["camera_angle_x"] / 2)
        fy, cx, cy = camera.get("fl_y", fx), camera.get("cx", w / 2), camera.get("cy", h / 2)
        image.thumbnail((args.width, image.height))
        across, down = image.width / w, image.height / h
        pose = torch.tensor(frame["transform_matrix"], dtype=torch.float32)
        rays = camera_rays(pose, *image.size, fx * across, fy * down, cx * across, cy * down)
        views.append(torch.cat([rays, torch.from_numpy(np.array(image)) / 255], dim=-1))
    # instant-ngp's unit cube is 1 / scale wide, and aabb_scale enlarges it.
    return views, 0.5 / scene.get("scale", 0.33) * scene.get("aabb_scale", 1)


def trace_spheres(rays: Tensor) -> Tensor:
    """RGBA of three striped, shiny spheres."""
    spheres = torch.tensor([[0, -0.3, 0, 0.6], [0.55, 0.55, -0.2, 0.38], [-0.6, 0.5, 0.3, 0.3]])
    paints = torch.tensor([[0.9, 0.25, 0.15], [0.15, 0.45, 0.9], [0.95, 0.75, 0.15]])
    origins, directions = rays.split(3, dim=-1)
    offsets = spheres[:, :3] - origins[..., None, :]
    along = (offsets * directions[..., None, :]).sum(-1)
    depths = along - (along**2 - offsets.square().sum(-1) + spheres[:, 3] ** 2).sqrt()
    depth, nearest = depths.nan_to_num(100).min(dim=-1)
    normals = normalize(origins + depth[..., None] * directions - spheres[nearest, :3], dim=-1)
    light = normalize(torch.tensor([0.5, -0.4, 0.8]), dim=0)
    diffuse = 0.35 + 0.65 * (normals @ light).clamp(min=0)[..., None]
    shine = (normals * normalize(light - directions, dim=-1)).sum(-1, True).clamp(min=0) ** 40
    stripes = 0.8 + 0.2 * torch.tanh(4 * torch.sin(14 * normals[..., 2:]))
    colours = (paints[nearest] * stripes * diffuse + 0.5 * shine).clamp(max=1)
    return torch.cat([colours, (depth < 100)[..., None]], dim=-1)


def make_views(n_views: int = 32) -> tuple[list[Tensor], float]:
    views, side = [], args.width
    for i in range(n_views):
        turn, height = 2.2 * i, 0.9 - 1.3 * (i + 4) / (n_views + 4)
        back = normalize(torch.tensor([math.cos(turn), math.sin(turn), height]), dim=0)
        right = normalize(torch.tensor([-back[1], back[0], 0]), dim=0)
        pose = torch.stack([right, torch.linalg.cross(back, right), back, 4 * back], dim=1)
        rays = camera_rays(pose, side, side, 1.7 * side, 1.7 * side, side / 2, side / 2)
        views.append(torch.cat([rays, trace_spheres(rays)], dim=-1))
    return views, 1.0


class RadianceField(torch.nn.Module):
    def __init__(self, finest: int) -> None:
        super().__init__()
        n_levels, log2_size = (16, 19) if on_gpu else (8, 15)
        grid = {"otype": "HashGrid", "n_levels": n_levels, "log2_hashmap_size": log2_size}
        grid |= {"base_resolution": 8, "per_level_scale": (finest / 8) ** (1 / (n_levels - 1))}
        network = {"otype": "FullyFusedMLP", "activation": "ReLU", "n_neurons": 64}
        self.geometry = tcnn.NetworkWithInputEncoding(3, 16, grid, network | {"n_hidden_layers": 1})
        self.harmonics = tcnn.Encoding(3, {"otype": "SphericalHarmonics", "degree": 4})
        self.colour = tcnn.Network(
            32, 3, network | {"n_hidden_layers": 2, "output_activation": "Sigmoid"}
        )

    def forward(self, rays: Tensor, background: Tensor | float) -> Tensor:
        """The colours of rays (n, 6), from samples where they cross the cube."""
        origins, directions = rays[:, :3] / (2 * bound) + 0.5, rays[:, 3:]
        walls = torch.stack([-origins, 1 - origins]) / (directions + 1e-9)
        near = walls.amin(0).amax(-1, keepdim=True).clamp(min=0)
        stride = (walls.amax(0).amin(-1, keepdim=True) - near).clamp(min=0) / args.samples
        jitter = torch.rand_like(near) if self.training else 0.5
        depths = near + stride * (torch.arange(args.samples, device=device) + jitter)
        points = (origins[:, None] + depths[..., None] * directions[:, None]).clamp(0, 1)

        features = self.geometry(points.flatten(0, 1))
        view = self.harmonics(directions / 2 + 0.5).repeat_interleave(args.samples, dim=0)
        colours = self.colour(torch.cat([view, features], dim=-1)).view_as(points).float()
        thickness = features[:, 0].float().clamp(max=15).exp().view_as(depths) * stride
        light_left = torch.nn.functional.pad(thickness.cumsum(-1), (1, 0)).neg().exp()
        weights = light_left[:, :-1] - light_left[:, 1:]
        return (weights[..., None] * colours).sum(1) + light_left[:, -1:] * background


def over(background: Tensor | float, pixels: Tensor) -> Tensor:
    return pixels[..., 6:9] * pixels[..., 9:] + background * (1 - pixels[..., 9:])


try:
    views, bound = load_views(args.folder) if args.folder else make_views()
except (OSError, ValueError) as error:
    parser.error(f"cannot read {args.folder}: {error}")
except KeyError as error:
    parser.error(f"the transforms in {args.folder} lack the key {error}")
if len(views) < 2:
    parser.error("there must be a view to learn from, and one to score")
bound = args.bound or bound
pixels = torch.cat([view.flatten(0, 1) for i, view in enumerate(views) if i % 8]).to(device)

torch.manual_seed(0)
field = RadianceField(finest=max(args.width, 16))
optimizer = torch.optim.Adam(field.parameters(), lr=1e-2, betas=(0.9, 0.99), eps=1e-15)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps, 1e-3)
# The gradients of float16 outputs are tiny. The second name is for PyTorch before 2.3.
scaler = getattr(torch, "GradScaler", torch.cuda.amp.GradScaler)(enabled=on_gpu)
for step in range(1, args.steps + 1):
    batch = pixels[torch.randint(len(pixels), (args.rays,), device=device)]
    # Against a fixed background, fog of its colour would do as well as empty space.
    background = torch.rand(args.rays, 3, device=device)
    loss = mse_loss(field(batch[:, :6], background), over(background, batch))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.5f}")

field.eval()
pairs, scores = [], []
for view in views[::8]:
    with torch.no_grad():
        chunks = view.flatten(0, 1)[:, :6].to(device).split(args.rays)
        fit = torch.cat([field(rays, 1.0) for rays in chunks]).view(*view.shape[:2], 3).cpu()
    scores.append(-10 * math.log10(mse_loss(fit, over(1.0, view))))
    pairs.append(torch.cat([over(1.0, view), fit]))
sheet = torch.cat([pair for pair in pairs if len(pair) == len(pairs[0])][:4], dim=1)
Image.fromarray((sheet.clamp(0, 1) * 255).round().byte().numpy()).save(args.out)
print(f"PSNR {np.mean(scores):.2f} dB on {len(scores)} held-out views; wrote {args.out}")
