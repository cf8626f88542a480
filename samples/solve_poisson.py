"""Solve Poisson's equation in the unit square, with a loss on the field's Laplacian.

    python samples/solve_poisson.py [--model siren|grid] [--steps N] [--batch N] [--out PICTURE]

The solution is sin(2 pi x) sin(3 pi y), which is zero on the border. The picture shows what was
found, and beside it the error.
"""

import argparse
import math

import torch
from matplotlib.figure import Figure
from torch import Tensor

import fusefield

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SPLINES = {"n_levels": 3, "base_resolution": 4, "max_resolution": 16, "interpolation": "Cubic"}
# Each with its encoding, its network and its learning rate.
MODELS = {
    "siren": (
        {"otype": "Identity", "scale": 2, "offset": -1},
        {
            "n_neurons": 64,
            "n_hidden_layers": 3,
            "activation": "Sine",
            "sine_frequency": 6,
            "bias": True,
        },
        1e-3,
    ),
    "grid": (
        {"otype": "DenseGrid", **SPLINES},
        {"n_neurons": 32, "n_hidden_layers": 1, "activation": "Tanh", "bias": True},
        1e-2,
    ),
}
EIGENVALUE = -13 * math.pi**2


def solution(x: Tensor) -> Tensor:
    return torch.sin(2 * math.pi * x[..., :1]) * torch.sin(3 * math.pi * x[..., 1:])


def loss(field: fusefield.NetworkWithInputEncoding, batch: int) -> Tensor:
    inner, along = torch.rand(batch, 2, device=DEVICE), torch.rand(batch // 8 + 1, 2, device=DEVICE)
    border = torch.stack((along[:, 0].round(), along[:, 1]), 1)
    _, _, laplacian = field.value_and_laplacian(inner)
    residual = laplacian / EIGENVALUE - solution(inner)
    return residual.square().mean() + field(torch.cat((border, border.flip(1)))).square().mean()


parser = argparse.ArgumentParser(description="Solve Poisson's equation with a neural field.")
parser.add_argument("--model", choices=MODELS, default="siren")
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--batch", type=int, default=2**14 if DEVICE == "cuda" else 2**11)
parser.add_argument("--out", default="poisson.png")
args = parser.parse_args()
if min(args.steps, args.batch) < 1:
    parser.error("--steps and --batch must be at least 1")

torch.manual_seed(0)
encoding, network, rate = MODELS[args.model]
field = fusefield.NetworkWithInputEncoding(2, 1, encoding, network)
trainer = fusefield.Trainer(
    field, loss, {"otype": "Adam", "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 0}
)
for step in range(args.steps):
    trainer.learning_rate = rate * (1 + math.cos(math.pi * step / args.steps)) / 2
    trainer.step(args.batch)

axis = torch.linspace(0, 1, 256, device=DEVICE)
pixels = torch.cartesian_prod(axis, axis).flip(1).view(256, 256, 2)
found, truth = trainer.predict(pixels), solution(pixels)
relative_error = float((found - truth).norm() / truth.norm())
figure = Figure((9, 3.8), layout="constrained")
for axes, (title, values) in zip(
    figure.subplots(1, 2), {"Found": found, "Error": found - truth}.items(), strict=True
):
    most = float(values.abs().max())
    shown = axes.imshow(
        values[..., 0].cpu().numpy(),
        "RdBu_r",
        vmin=-most,
        vmax=most,
        origin="lower",
        extent=(0, 1, 0, 1),
    )
    axes.set_title(title)
    figure.colorbar(shown)
figure.savefig(args.out)
print(f"The relative L2 error is {relative_error:.1e}; the picture is {args.out}")
