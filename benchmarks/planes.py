"""Times K-Planes' encoding beside `grid_sample`, and what the total variation adds to a step.

    python benchmarks/planes.py [--batch N] [--shrink N] [--device D]

Times are microseconds. The exit status is 1 if the two give different values or gradients.
"""

import argparse
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

import fusefield
from fusefield.tasks.devices import choose_device
from timing import build, load_workloads, microseconds

PAIRS = list(itertools.combinations(range(4), 2))
TOLERANCE = 5e-3


def by_grid_sample(scales: list[list[Tensor]], x: Tensor) -> Tensor:
    read = partial(grid_sample, align_corners=True, padding_mode="border")
    products = [
        math.prod(
            read(plane, x[None, None, :, pair]) for plane, pair in zip(planes, PAIRS, strict=True)
        )
        for planes in scales
    ]
    return torch.cat(products, 1)[0, :, 0].T


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=2**18)
    parser.add_argument("--shrink", type=int, default=1, help="divides the resolutions")
    parser.add_argument("--device")
    args = parser.parse_args()
    device = choose_device(args.device)
    torch.manual_seed(0)
    scales = []
    for side in (64, 128, 256, 512):
        sides = [each // args.shrink for each in (side, side, side, 150)]
        planes = [0.5 + torch.rand(1, 32, sides[b], sides[a], device=device) for a, b in PAIRS]
        scales.append([plane.requires_grad_() for plane in planes])
    x = (2 * torch.rand(args.batch, 4, device=device) - 1).requires_grad_()
    upstream = torch.randn(args.batch, 128, device=device)
    encoding = fusefield.Encoding.from_planes(scales)

    def measure(
        name: str, encode: Callable[[Tensor], Tensor], params: Sequence[Tensor]
    ) -> list[Tensor]:
        def both(_: int) -> tuple[Tensor, ...]:
            return torch.autograd.grad(encode(x), (x, *params), upstream)

        with torch.no_grad():
            values, forward = encode(x), microseconds(lambda _: encode(x), device)
        print(f"{name}: {forward:,} forward, {microseconds(both, device):,} with both gradients")
        return [values, *both(0)]

    ours = measure("Fusefield", encoding, [encoding.params])
    planes = list(itertools.chain(*scales))
    values, by_x, *by_planes = measure("PyTorch", partial(by_grid_sample, scales), planes)
    as_params = fusefield.Encoding.from_planes(
        [by_planes[i : i + 6] for i in range(0, 24, 6)]
    ).params
    pairs = zip(ours, (values, by_x, as_params.detach()), strict=True)
    error = max(float((a - b).norm() / b.norm()) for a, b in pairs)
    print(f"They differ by {error:.1e}")

    workload = load_workloads()["image_small_batch"]
    points, colours = torch.rand(workload["batch"], 5, device=device).split([2, 3], 1)
    for name, n_samples in (("without", 0), ("with", 2**16 // args.shrink**2)):

        def loss(model: fusefield.NetworkWithInputEncoding, n_samples: int = n_samples) -> Tensor:
            squares = (model(points) - colours).square().mean()
            return squares + 1e-3 * model.total_variation(n_samples) if n_samples else squares

        model = build(fusefield, workload).to(device)
        trainer = fusefield.Trainer(model, loss, workload["config"]["optimizer"])
        time = microseconds(lambda _, trainer=trainer: trainer.step(), device)
        print(f"A small step {name} the total variation: {time:,}")
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    raise SystemExit(main())
