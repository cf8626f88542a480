"""Fit an image with an ordinary PyTorch loop over a Fusefield module.

    python samples/fit_image.py [IMAGE] [--steps N] [--batch N] [--out FILE]

It takes 8-bit images. `fusefield fit` does the same job faster, with a Trainer.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn.functional import grid_sample

import fusefield
from fusefield.resources import DATA_DIR

on_gpu = torch.cuda.is_available()
device = torch.device("cuda" if on_gpu else "cpu")

parser = argparse.ArgumentParser(description="Fit an image with an ordinary PyTorch loop.")
parser.add_argument("image", nargs="?", type=Path, default=DATA_DIR / "astronaut.png")
parser.add_argument("--steps", type=int, default=1000 if on_gpu else 400)
parser.add_argument("--batch", type=int, default=2**18 if on_gpu else 2**13)
parser.add_argument("--out", type=Path, default=Path("reconstruction.png"))
args = parser.parse_args()
if min(args.steps, args.batch) < 1:
    parser.error("--steps and --batch must be at least 1")
if not args.image.is_file():
    parser.error(f"there is no file {args.image}")
if args.out.exists() and args.out.samefile(args.image):
    parser.error(f"the input {args.image} would be overwritten; choose another --out")
out_format = Image.registered_extensions().get(args.out.suffix.lower())
if out_format not in Image.SAVE or args.out.is_dir() or not args.out.parent.is_dir():
    parser.error(f"--out must name a picture in an existing folder, not {args.out}")

with Image.open(args.image) as file:
    if file.mode.startswith(("I", "F")):
        parser.error(f"{args.image} has more than 8 bits per value; use `fusefield fit`")
    levels = np.array(ImageOps.exif_transpose(file).convert("RGB"))
image = torch.from_numpy(levels).to(device) / 255
height, width, n_channels = image.shape


def sample_image(points: torch.Tensor) -> torch.Tensor:
    """Bilinear colours at (x, y) points of the unit square."""
    planes, grid = image.permute(2, 0, 1)[None], (2 * points - 1)[None, None]
    return grid_sample(planes, grid, padding_mode="border", align_corners=False)[0, :, 0].T


config = fusefield.load_config(DATA_DIR / "config_hash.json")
model = fusefield.NetworkWithInputEncoding(2, n_channels, config["encoding"], config["network"])
loss_fn = fusefield.Loss(config["loss"])
optimizer = fusefield.Optimizer(model, config["optimizer"])

torch.manual_seed(0)
for step in range(1, args.steps + 1):
    points = torch.rand(args.batch, 2, device=device)
    loss = loss_fn(model(points), sample_image(points))

    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.5f}")

x = (torch.arange(width, device=device) + 0.5) / width
y = (torch.arange(height, device=device) + 0.5) / height
pixel_centres = torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)
with torch.no_grad():
    fit = torch.cat([model(rows).clamp(0, 1) for rows in pixel_centres.split(32)])

Image.fromarray((fit * 255).round().byte().cpu().numpy()).save(args.out)
print(f"PSNR {-10 * (fit - image).square().mean().log10():.2f} dB; wrote {args.out}")
