"""Five training programs as people write them, on the `tinycudann` names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import tinycudann as tcnn

DEVICE = "cuda"
SHRINK = 1  # divides the batches
MAX_LOG2_SIZE = 19


class Program(NamedTuple):
    model: nn.Module
    loss: Callable[..., Tensor]
    batch: Callable[[int], tuple[Tensor, ...]]  # of step i
    uses_scaler: bool = True
    capture: bool | None = None


def grid(levels: int, log2_size: int, finest: int) -> dict[str, Any]:
    return {
        "otype": "HashGrid",
        "n_levels": levels,
        "log2_hashmap_size": min(log2_size, MAX_LOG2_SIZE),
        "n_features_per_level": 2,
        "base_resolution": 16,
        "per_level_scale": (finest / 16) ** (1 / (levels - 1)),
    }


def mlp(width: int, depth: int, output: str = "None") -> dict[str, Any]:
    return {
        "otype": "FullyFusedMLP",
        "n_neurons": width,
        "n_hidden_layers": depth,
        "activation": "ReLU",
        "output_activation": output,
    }


def along_rays(n_rays: int, n_samples: int, length: float) -> Tensor:
    """Eight batches."""
    start, toward = torch.rand(2, 8, n_rays // SHRINK, 1, 3, device=DEVICE)
    return torch.lerp(start, toward, torch.linspace(0, length, n_samples, device=DEVICE)[:, None])


def cycle(*tensors: Tensor) -> Callable[[int], tuple[Tensor, ...]]:
    batches = list(zip(*tensors, strict=True))
    return lambda i: batches[i % len(batches)]


def weights_of(log_density: Tensor) -> Tensor:
    thickness = log_density.float().clamp(max=15).exp() / log_density.shape[1]
    return (thickness - thickness.cumsum(1)).exp() * (1 - (-thickness).exp())


class Radiance(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.geometry = tcnn.NetworkWithInputEncoding(3, 16, grid(16, 19, 2048), mlp(64, 1))
        self.view = tcnn.Encoding(3, {"otype": "SphericalHarmonics", "degree": 4})
        self.colour = tcnn.Network(31, 3, mlp(64, 2, "Sigmoid"))

    def forward(self, points: Tensor) -> Tensor:
        flat = points.flatten(0, 1)
        features = self.geometry(flat)
        colours = self.colour(torch.cat([self.view(flat), features[:, 1:]], dim=1))
        weights = weights_of(features[:, 0].view(points.shape[:2]))
        return (weights[..., None] * colours.view(points.shape)).sum(1)


def radiance_loss(model: nn.Module, points: Tensor) -> Tensor:
    return (model(points) - 0.3).square().mean()


def image() -> Program:
    """A picture under a relative L2 loss."""
    model = tcnn.NetworkWithInputEncoding(2, 3, grid(16, 15, 7006), mlp(64, 2))
    x, y = (torch.rand(8, 2**18 // SHRINK, width, device=DEVICE) for width in (2, 3))

    def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        fit = model(x).float()
        return ((fit - y) ** 2 / (fit.detach() ** 2 + 0.01)).mean()

    return Program(model, loss, cycle(x, y))


def radiance() -> Program:
    """Two networks and volume rendering."""
    return Program(Radiance(), radiance_loss, cycle(along_rays(3840, 64, 0.25)))


def changing_radiance() -> Program:
    """The same, with a batch whose size changes on every step."""
    points = along_rays(4352, 64, 0.25).unbind()
    return Program(
        Radiance(), radiance_loss, lambda i: (points[i % 8][: (3840 + 37 * i % 512) // SHRINK],)
    )


def proposals() -> Program:
    """A radiance field behind two small proposal networks."""
    small = [tcnn.NetworkWithInputEncoding(3, 1, grid(5, 17, n), mlp(16, 1)) for n in (128, 256)]

    def loss(model: nn.ModuleList, *points: Tensor) -> Tensor:
        total = radiance_loss(model[2], points[2])
        for network, x in zip(model[:2], points[:2], strict=True):
            total = total + weights_of(network(x.flatten(0, 1)).view(x.shape[:2])).square().mean()
        return total

    batch = cycle(*(along_rays(4096, n, 1.0) for n in (256, 96, 48)))
    return Program(nn.ModuleList([*small, Radiance()]), loss, batch)


def surface() -> Program:
    """A grid under PyTorch's layers, with an eikonal loss."""
    encoding = tcnn.Encoding(3, grid(16, 19, 2048))
    layers = nn.Sequential(nn.Linear(35, 64), nn.Softplus(100), nn.Linear(64, 1)).to(DEVICE)

    def loss(model: nn.ModuleList, points: Tensor) -> Tensor:
        x = points.clone().requires_grad_()
        distance = model[1](torch.cat([x, model[0](x).float()], dim=1))
        (normal,) = torch.autograd.grad(distance.sum(), x, create_graph=True)
        return distance.abs().mean() + 0.1 * (normal.norm(dim=1) - 1).square().mean()

    batch = cycle(along_rays(4096, 64, 0.25).flatten(1, 2))
    return Program(nn.ModuleList([encoding, layers]), loss, batch, capture=True)


def tomography() -> Program:
    """Line integrals through a volume, in a small batch."""
    model = tcnn.NetworkWithInputEncoding(3, 1, grid(16, 19, 512), mlp(128, 2, "Sigmoid"))

    def loss(model: nn.Module, x: Tensor) -> Tensor:
        return (model(x.flatten(0, 1)).view(x.shape[:2]).float().mean(1) - 0.3).abs().mean()

    return Program(model, loss, cycle(along_rays(256, 256, 1.0)), uses_scaler=False)


PROGRAMS = {
    make.__name__: make
    for make in (image, radiance, proposals, surface, tomography, changing_radiance)
}
