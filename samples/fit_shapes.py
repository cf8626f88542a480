"""Train one decoder on several shapes, each with its own latents, and extract their meshes.

    python samples/fit_shapes.py [--steps N] [--batch N] [--resolution N] [--out FOLDER]

A point becomes a query, which attends to a shape's latents. A small network turns the result into
a signed distance, and an eikonal loss keeps that distance's slope at 1.
"""

import argparse
import math
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import fusefield
from fusefield import meshes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
N_HEADS, HEAD_SIZE, N_LATENTS = 2, 16, 64
WIDTH = N_HEADS * HEAD_SIZE


def around(offsets: Tensor) -> Tensor:
    """The distance from a corner, given those from the planes that meet there."""
    return offsets.clamp(min=0).norm(dim=-1) + offsets.amax(-1).clamp(max=0)


def radial(x: Tensor) -> Tensor:
    return torch.stack((x[..., :2].norm(dim=-1), x[..., 2].abs()), -1)


SHAPES = {
    "sphere": lambda x: x.norm(dim=-1) - 0.6,
    "box": lambda x: around(x.abs() - 0.4) - 0.1,
    "cylinder": lambda x: around(radial(x) - 0.45) - 0.05,
    "torus": lambda x: torch.hypot(radial(x)[..., 0] - 0.55, x[..., 2]) - 0.22,
}


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.randn(len(SHAPES), 2, N_HEADS, N_LATENTS, HEAD_SIZE))
        smooth = {"n_neurons": 32, "n_hidden_layers": 1, "activation": "GELU", "bias": True}
        waves = {"otype": "Fourier", "n_frequencies": 16, "scale": 0.3}
        self.query = fusefield.NetworkWithInputEncoding(3, WIDTH, waves, smooth)
        self.head = fusefield.Network(WIDTH, 1, smooth)

    def forward(self, x: Tensor, latents: Tensor) -> Tensor:
        """From points [..., n, 3] to distances [..., n]."""
        queries = self.query(x).unflatten(-1, (N_HEADS, HEAD_SIZE)).transpose(-2, -3)
        with torch.autocast(DEVICE, enabled=ON_GPU):  # the kernels take half precision
            heads = fusefield.attention(queries, *latents.unbind(-4))
        return self.head(heads.transpose(-2, -3).flatten(-2).float())[..., 0]


def loss(decoder: Decoder, x: Tensor, targets: Tensor) -> Tensor:
    distances = decoder(x.requires_grad_(), decoder.latents)
    (slopes,) = torch.autograd.grad(distances.sum(), x, create_graph=True)
    errors = (distances - targets).abs() / (1 + 10 * targets.abs())
    return errors.mean() + 0.01 * (slopes.norm(dim=-1) - 1).square().mean()


parser = argparse.ArgumentParser(description="Fit several shapes with one decoder.")
parser.add_argument("--steps", type=int, default=2000 if ON_GPU else 800)
parser.add_argument("--batch", type=int, default=2**13 if ON_GPU else 2**9, help="for each shape")
parser.add_argument("--resolution", type=int, default=256 if ON_GPU else 64, help="of the meshes")
parser.add_argument("--out", type=Path, default=Path("shapes"))
args = parser.parse_args()
if min(args.steps, args.batch, args.resolution) < 1:
    parser.error("--steps, --batch and --resolution must be at least 1")
try:
    args.out.mkdir(parents=True, exist_ok=True)
except OSError as error:
    parser.error(str(error))

torch.manual_seed(0)
decoder = Decoder().to(DEVICE)
adam = {"otype": "Adam", "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 0}
trainer = fusefield.Trainer(decoder, loss, adam, capture=ON_GPU)
for step in range(args.steps):
    trainer.learning_rate = 0.01 * (1 + math.cos(math.pi * step / args.steps)) / 2
    points = 2 * torch.rand(len(SHAPES), args.batch, 3, device=DEVICE) - 1
    pairs = zip(SHAPES.values(), points, strict=True)
    trainer.step(points, torch.stack([shape(each) for shape, each in pairs]))

errors = {}
for (name, shape), own in zip(SHAPES.items(), decoder.latents, strict=True):
    field, beam = partial(decoder, latents=own), 4 * args.resolution**2
    vertices, faces = fusefield.extract_mesh(field, args.resolution, bounds=(-1, 1), beam=beam)
    meshes.write_mesh(args.out / f"{name}.ply", vertices, faces)
    errors[name] = float(shape(vertices).abs().max()) / 2 if len(faces) else math.inf
    print(f"{name}: {len(faces):,} triangles, within {errors[name]:.2%} of the box from the shape")
