"""Fit a radiance field to posed pictures, with `fusefield.rays` and the Trainer.

    python samples/fit_nerf.py [FOLDER] [--steps N] [--width N] [--out FILE] [--help]

FOLDER holds a transforms file; by default it is the bundled scene of spheres. Held-out views are
scored, and written below their references. `fusefield fit FOLDER` does all this with a model that
is better at unbounded scenes.
"""

import argparse
import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn

import fusefield
from fusefield import rays
from fusefield.captures import TaskError, read_capture
from fusefield.resources import DATA_DIR

on_gpu = torch.cuda.is_available()
device = torch.device("cuda" if on_gpu else "cpu")

parser = argparse.ArgumentParser(description="Fit a radiance field to posed pictures.")
parser.add_argument("folder", nargs="?", type=Path, default=DATA_DIR / "spheres")
parser.add_argument("--steps", type=int, default=2000 if on_gpu else 500)
parser.add_argument("--rays", type=int, default=16384 if on_gpu else 512, help="per step")
parser.add_argument("--samples", type=int, default=512 if on_gpu else 96, help="across the cube")
parser.add_argument("--width", type=int, default=400 if on_gpu else 96, help="of views, at most")
parser.add_argument("--bound", type=float, help="half the cube's side (default: from the capture)")
parser.add_argument("--out", type=Path, default=Path("nerf.png"))
args = parser.parse_args()
if min(args.steps, args.rays, args.samples, args.width) < 1:
    parser.error("--steps, --rays, --samples and --width must be at least 1")
out_format = Image.registered_extensions().get(args.out.suffix.lower())
if out_format not in Image.SAVE or args.out.is_dir() or not args.out.parent.is_dir():
    parser.error(f"--out must name a picture in an existing folder, not {args.out}")
try:
    capture = read_capture(args.folder, args.width, scored_views=4)
except TaskError as error:
    parser.error(str(error))
if args.out.exists() and any(map(args.out.samefile, capture.files)):
    parser.error(f"the input {args.out} would be overwritten; choose another --out")

centre = torch.tensor(capture.scene["centre"], dtype=torch.float64, device=device)
side = 2 * args.bound if args.bound else capture.scene["side"] * min(capture.scene["aabb_scale"], 4)
backdrop = torch.tensor(rgb, device=device) if (rgb := capture.scene["backdrop"]) else None


class Scene(nn.Module):
    """It lies in the unit cube."""

    def __init__(self) -> None:
        super().__init__()
        grid = {"otype": "HashGrid", "n_levels": 8, "n_features_per_level": 4}
        grid |= {
            "log2_hashmap_size": 19 if on_gpu else 15,
            "max_resolution": max(3 * args.width, 16),
        }
        network = {"n_neurons": 64, "n_hidden_layers": 1}
        self.geometry = fusefield.NetworkWithInputEncoding(3, 16, grid, network)
        self.harmonics = fusefield.Encoding(3, {"otype": "SphericalHarmonics", "degree": 4})
        self.colour = fusefield.Network(32, 3, network | {"output_activation": "Sigmoid"})
        self.grid = rays.OccGridEstimator([0, 0, 0, 1, 1, 1], 128 if on_gpu else 32)

    def density(self, points: Tensor, count: Tensor | None = None) -> Tensor:
        return self.geometry(points, count)[:, 0].clamp(max=15).exp()

    def forward(
        self,
        origins: Tensor,
        directions: Tensor,
        background: Tensor | float,
        budget: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Each ray's colour, and whether its samples were within the budget."""
        origins = ((origins - centre) / side + 0.5).float()
        with torch.no_grad():
            steps = {"render_step_size": 1 / args.samples, "stratified": self.training}
            samples = self.grid.march(origins, directions, budget and 4 * budget, **steps)
            samples = rays.visible(samples, self.density(samples.positions, samples.count), budget)
        features = self.geometry(samples.positions, samples.count)
        views = self.harmonics(directions[samples.ray_indices] / 2 + 0.5, samples.count)
        colours = self.colour(torch.cat([features, views], 1), samples.count)
        shown, opacity, *_ = rays.composite(samples, features[:, 0].clamp(max=15).exp(), colours)
        return shown + background * (1 - opacity), samples.is_whole


def over(background: Tensor | float, rgba: Tensor) -> Tensor:
    return rgba[..., :3] * rgba[..., 3:] + background * (1 - rgba[..., 3:])


def loss(scene: Scene, origins: Tensor, directions: Tensor, rgba: Tensor) -> Tensor:
    # Against a fixed background, fog of its colour would do as well as empty space.
    background = torch.rand_like(directions) if backdrop is None else backdrop
    # A budget of samples gives every step the same shapes, so the Trainer can capture it.
    shown, is_whole = scene(origins, directions, background, 16 * args.rays + 2 * args.samples)
    errors = (shown - over(background, rgba)).square().mean(1)
    return (errors * is_whole).sum() / is_whole.sum()


torch.manual_seed(0)
scene, training = Scene().to(device), capture.training.to(device)
adam = {"otype": "Adam", "learning_rate": 1e-2, "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 0}
trainer = fusefield.Trainer(scene, loss, adam)
for step in range(args.steps):
    trainer.learning_rate = 1e-2 * min(5 * (1 - step / args.steps), 1)
    scene.grid.update_every_n_steps(step, scene.density, occ_thre=5, ema_decay=0.85)
    value = trainer.step(*training.draw(args.rays))
    if step % 100 == 99:
        print(f"step {step + 1}: loss {value.item():.5f}")

scene.eval()
behind = 1.0 if backdrop is None else backdrop
scored, pairs, scores = capture.scored.to(device), [], []
for view in range(len(scored)):
    reference = over(1.0, scored.picture(view))
    chunks = (each.flatten(0, 1).split(args.rays) for each in scored.cameras.rays_of_view(view))
    fit = torch.cat([trainer.predict(*chunk, behind)[0] for chunk in zip(*chunks, strict=True)])
    scores.append(-10 * math.log10((fit.view_as(reference) - reference).square().nanmean()))
    pairs.append(torch.cat([reference.nan_to_num(), fit.view_as(reference)]).cpu())
sheet = torch.cat([pair for pair in pairs if len(pair) == len(pairs[0])], dim=1)
Image.fromarray((sheet.clamp(0, 1) * 255).round().byte().numpy()).save(args.out)
print(f"PSNR {sum(scores) / len(scores):.2f} dB on {len(scores)} held-out views; wrote {args.out}")
