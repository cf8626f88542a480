"""Times a step on Poisson's equation in two dimensions, by each way to a Laplacian.

python benchmarks/laplacian.py [--batch N] [--device D]
"""

import argparse
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

import fusefield
from fusefield.tasks.devices import choose_device
from timing import microseconds

SIREN = {"n_neurons": 64, "n_hidden_layers": 3, "activation": "Sine", "sine_frequency": 6}
GRID = {"otype": "HashGrid", "n_levels": 8, "base_resolution": 4, "max_resolution": 128}
HEAD = {"n_neurons": 64, "n_hidden_layers": 2, "activation": "Tanh"}
MODELS = {
    "SIREN": ({"otype": "Identity"}, SIREN),
    "Smoothstep grid": (GRID | {"interpolation": "Smoothstep"}, HEAD),
    "Cubic grid": (GRID | {"interpolation": "Cubic"}, HEAD),
}


def in_one_pass(model: fusefield.NetworkWithInputEncoding, x: Tensor) -> Tensor:
    return (model.value_and_laplacian(x)[2] - 1).square().mean()


def by_autograd(model: nn.Module, x: Tensor) -> Tensor:
    x = x.clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    bends = [torch.autograd.grad(slopes[:, i].sum(), x, create_graph=True)[0][:, i] for i in (0, 1)]
    return (bends[0] + bends[1] - 1).square().mean()


def milliseconds(model: nn.Module, loss: Callable[..., Tensor], x: Tensor) -> tuple[float, float]:
    """Also returns the first loss."""
    trainer = fusefield.Trainer(model, loss, {"otype": "Adam", "learning_rate": 1e-5})
    first, *_ = [float(trainer.step(x)) for _ in range(4)]  # the later ones lead to a capture
    return microseconds(lambda _: trainer.step(x), x.device) / 1e3, first


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=2**14)
    parser.add_argument("--device")
    args = parser.parse_args()
    device = choose_device(args.device)
    warnings.filterwarnings("ignore", ".*value_and_laplacian")
    x = torch.rand(args.batch, 2, generator=torch.Generator().manual_seed(0)).to(device)
    agree = True
    for name, (encoding, network) in MODELS.items():
        ours, nested, plain = (
            fusefield.NetworkWithInputEncoding(2, 1, encoding, network | {"bias": True}).to(device)
            for _ in range(3)
        )
        results = {
            "value_and_laplacian": milliseconds(ours, in_one_pass, x),
            "nested autograd": milliseconds(nested, by_autograd, x),
            "the same on to_torch()": milliseconds(plain.to_torch(), by_autograd, x),
        }
        losses = [loss for _, loss in results.values()]
        agree &= max(losses) < 1.01 * min(losses)
        print(f"{name}: " + ", ".join(f"{way} {ms:.3f} ms" for way, (ms, _) in results.items()))
    if not agree:
        print("WRONG: the ways give different losses")
    return int(not agree)


if __name__ == "__main__":
    raise SystemExit(main())
