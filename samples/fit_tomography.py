"""Reconstruct a phantom from a few parallel projections.

    python samples/fit_tomography.py [--views N] [--steps N] [--out PICTURE]

The picture shows the phantom, and beside it what was reconstructed.
"""

import argparse
import math

import torch
from PIL import Image
from torch import Tensor

import fusefield

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE = 256 if DEVICE == "cuda" else 96  # detectors in a view, samples along a ray, and pixels
GRID = {"otype": "HashGrid", "n_levels": 8, "base_resolution": 4, "max_resolution": SIZE}
NETWORK = {"n_neurons": 32, "n_hidden_layers": 1, "output_activation": "Sigmoid"}
# The centre, radii and added density of each ellipse.
ELLIPSES = [
    ((0.5, 0.5), (0.44, 0.35), 0.9),
    ((0.51, 0.5), (0.41, 0.32), -0.6),
    ((0.47, 0.38), (0.19, 0.07), -0.25),
    ((0.5, 0.62), (0.14, 0.05), -0.25),
    ((0.24, 0.53), (0.07, 0.1), 0.3),
    ((0.78, 0.47), (0.035, 0.035), 0.5),
]


def phantom(x: Tensor) -> Tensor:
    inside = [((x - x.new_tensor(c)) / x.new_tensor(r)).norm(dim=-1) < 1 for c, r, _ in ELLIPSES]
    return torch.stack(inside, dim=-1).float() @ x.new_tensor([added for *_, added in ELLIPSES])


def loss(field: torch.nn.Module, rays: Tensor, projections: Tensor) -> Tensor:
    some = torch.randint(len(rays), (SIZE,), device=DEVICE)
    densities = field(rays[some].clamp(0, 1))[..., 0]
    # Few views leave much open. Of all that fits them, prefer what is even between its edges.
    variation = densities.diff(dim=1).abs().mean()
    return (densities.mean(1) - projections[some]).square().mean() + 1e-3 * variation


parser = argparse.ArgumentParser(description="Reconstruct a phantom from a few projections.")
parser.add_argument("--views", type=int, default=16)
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--out", default="tomography.png")
args = parser.parse_args()
if min(args.views, args.steps) < 1:
    parser.error("--views and --steps must be at least 1")

torch.manual_seed(0)
axis = (torch.arange(SIZE, device=DEVICE) + 0.5) / SIZE
pixels = torch.cartesian_prod(axis, axis).view(SIZE, SIZE, 2)
turns = torch.exp(1j * math.pi * torch.arange(args.views, device=DEVICE) / args.views)
rays = 0.5 + torch.view_as_real(turns[:, None, None] * torch.view_as_complex(pixels - 0.5))
rays = rays.flatten(0, 1)
projections = phantom(rays).mean(1)

field = fusefield.NetworkWithInputEncoding(2, 1, GRID, NETWORK)
trainer = fusefield.Trainer(field, loss, {"otype": "Adam", "epsilon": 1e-15, "l2_reg": 0})
for step in range(args.steps):
    trainer.learning_rate = 0.02 * (1 - step / args.steps)
    trainer.step(rays, projections)

truth, found = phantom(pixels), trainer.predict(pixels)[..., 0]
Image.fromarray((255 * torch.cat((truth, found), dim=1)).byte().cpu().numpy()).save(args.out)
psnr = -10 * math.log10((found - truth).square().mean())
print(f"{psnr:.1f} dB from {args.views} views; the picture is {args.out}")
