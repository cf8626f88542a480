"""Fit a signed distance field to an oriented point cloud, with an eikonal loss.

    python samples/fit_sdf.py [CLOUD] [--steps N] [--batch N] [--resolution N] [--out FOLDER]

CLOUD has a row of x, y, z, nx, ny, nz for each point, as .npy or as text, with normals that point
outwards. Without one, the shape is two linked rings. It writes mesh.obj, picture.png, and field.pt
for trace_sdf.py.
"""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

import fusefield

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
CONFIG = {
    "encoding": {
        "otype": "HashGrid",
        "n_levels": 10 if ON_GPU else 6,
        "log2_hashmap_size": 19 if ON_GPU else 16,
        "base_resolution": 8,
        "max_resolution": 256 if ON_GPU else 64,
        "bounds": [[-1, -1, -1], [1, 1, 1]],
        "include_input": True,
    },
    "network": {
        "n_neurons": 64,
        "n_hidden_layers": 2,
        "activation": "Softplus",
        "softplus_beta": 100,
        "bias": True,
        "init": "sphere",
        "sphere_radius": 0.5,
    },
}


def linked_rings(points: Tensor) -> Tensor:
    """The exact distance from the default shape."""
    x, y, z = points.unbind(-1)
    lying = torch.hypot(torch.hypot(x + 0.24, z) - 0.46, y)
    standing = torch.hypot(torch.hypot(x - 0.24, y) - 0.46, z)
    return torch.minimum(lying, standing) - 0.15


def default_cloud() -> tuple[Tensor, Tensor]:
    points = (2 * torch.rand(2**21, 3, device=DEVICE) - 1).requires_grad_()
    distances = linked_rings(points)
    (normals,) = torch.autograd.grad(distances.sum(), points)
    is_near = distances.abs() < 0.05
    return (points - distances[:, None] * normals).detach()[is_near], normals[is_near]


def read_cloud(path: Path) -> tuple[Tensor, Tensor, np.ndarray, float]:
    """Points within [-0.85, 0.85], unit normals, and the centre and scale that undo this."""
    if path.suffix.lower() == ".npy":
        rows = np.lib.format.open_memmap(path, "r").astype(float)
    else:
        rows = np.loadtxt(path.read_text().replace(",", " ").splitlines(), ndmin=2)
    if rows.ndim != 2 or rows.shape[1] != 6 or len(rows) < 4:
        raise ValueError(f"it must hold four or more rows of six numbers, not shape {rows.shape}")
    is_usable = np.isfinite(rows).all(1) & rows[:, 3:].any(1)
    if not is_usable.all():
        raise ValueError(f"row {is_usable.argmin()} is not finite, or has a normal of length zero")
    low, high = rows[:, :3].min(0), rows[:, :3].max(0)
    centre, scale = (low + high) / 2, float((high - low).max()) / 1.7
    if not scale:
        raise ValueError("all its points coincide")
    points, normals = (
        torch.tensor(each, dtype=torch.float32, device=DEVICE)
        for each in ((rows[:, :3] - centre) / scale, rows[:, 3:])
    )
    return points, normalize(normals), centre, scale


def rough_distances(places: Tensor, points: Tensor, normals: Tensor) -> Tensor:
    """To the nearest of some points, which says what is inside and what outside."""
    some = torch.randperm(len(points), device=DEVICE)[:8192]
    nearest = some[torch.cat([torch.cdist(p, points[some]).argmin(1) for p in places.split(2048)])]
    offsets = places - points[nearest]
    return offsets.norm(dim=1) * (offsets * normals[nearest]).sum(1).sign()


def fit(points: Tensor, normals: Tensor, n_steps: int, batch: int) -> torch.nn.Module:
    field = fusefield.NetworkWithInputEncoding(3, 1, CONFIG["encoding"], CONFIG["network"])
    n_levels, n = field.active_levels, batch // 2
    places = 2 * torch.rand(16 * n, 3, device=DEVICE) - 1
    rough = rough_distances(places, points, normals)

    def loss(field: fusefield.NetworkWithInputEncoding) -> Tensor:
        near, far = (torch.randint(len(each), (n,), device=DEVICE) for each in (points, places))
        offsets = 0.01 * torch.randn(n, 1, device=DEVICE)
        x = torch.cat((points[near] + offsets * normals[near], places[far]))
        distances, gradients = field.value_and_gradient(x)
        return (
            3 * (distances[:n] - offsets).abs().mean()
            + (distances[n:, 0] - rough[far]).abs().mean()
            + 0.3 * (gradients[:n] - normals[near]).square().sum(1).mean()
            + 0.1 * (gradients.norm(dim=1) - 1).square().mean()
        )

    # A tiny epsilon, because so are the gradients of a grid's entries.
    trainer = fusefield.Trainer(field, loss, {"otype": "Adam", "epsilon": 1e-11, "l2_reg": 1e-11})
    for step in range(n_steps):
        field.active_levels = min(n_levels, 3 + 2 * n_levels * step // n_steps)  # coarse to fine
        trainer.learning_rate = 5e-3 * (1 + math.cos(math.pi * step / n_steps)) / 2
        trainer.step()
    return field


@torch.no_grad()
def extract_mesh(field: torch.nn.Module, resolution: int) -> tuple[Tensor, Tensor]:
    """Surface nets: a vertex in each cell that the surface crosses, and a quad for each edge."""
    axis, cell_size = torch.linspace(-1, 1, resolution + 1, device=DEVICE), 2 / resolution
    lattice = torch.cartesian_prod(axis, axis, axis)
    inside = torch.cat([field(part) < 0 for part in lattice.split(2**18)]).view(3 * [len(axis)])
    inside = torch.nn.functional.pad(inside[1:-1, 1:-1, 1:-1], 6 * [1])  # closes it at the box
    quads, units = [], torch.eye(3, dtype=torch.long, device=DEVICE)
    for d in range(3):
        starts = inside.narrow(d, 0, resolution)
        is_crossed = starts != inside.narrow(d, 1, resolution)
        u, v = units[(d + 1) % 3], units[(d + 2) % 3]
        cells = is_crossed.nonzero()[:, None] - torch.stack((0 * u, u, u + v, v))
        quads.append(torch.where(starts[is_crossed][:, None, None], cells, cells.flip(1)))
    cells, corners = torch.cat(quads).view(-1, 3).unique(dim=0, return_inverse=True)
    vertices = centres = (cells + 0.5) * cell_size - 1
    for _ in range(3):
        distances, gradients = field.value_and_gradient(vertices)
        moved = vertices - distances * normalize(gradients)
        vertices = moved.clamp(centres - cell_size, centres + cell_size)
    return vertices, corners.view(-1, 4)[:, [0, 1, 2, 0, 2, 3]].view(-1, 3)


@torch.no_grad()
def render(field: torch.nn.Module, size: int) -> Image.Image:
    """Sphere tracing, with a call of the field for each step of all rays."""
    eye = torch.tensor([1.3, 1.6, 2.4], device=DEVICE)
    ahead = normalize(-eye, dim=0)
    right = normalize(torch.linalg.cross(ahead, eye.new_tensor([0, 1, 0])), dim=0)
    across = torch.linspace(-0.33, 0.33, size, device=DEVICE)
    basis = torch.stack((torch.linalg.cross(ahead, right), right))
    rays = normalize(ahead + torch.cartesian_prod(across, across) @ basis)
    walls = torch.stack(((-1 - eye) / rays, (1 - eye) / rays))
    depths, ends = walls.amin(0).amax(1, True), walls.amax(0).amin(1, True)
    for _ in range(48):
        depths = torch.minimum(depths + field(eye + depths * rays), ends)
    distances, gradients = field.value_and_gradient(eye + depths * rays)
    is_hit = (depths < ends) & (distances < 0.01)
    colours = torch.where(is_hit, 0.5 + 0.5 * normalize(gradients), 1.0)
    return Image.fromarray((255 * colours).byte().view(size, size, 3).cpu().numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit a distance field to an oriented point cloud.")
    parser.add_argument("cloud", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=2000 if ON_GPU else 300)
    parser.add_argument("--batch", type=int, default=2**15 if ON_GPU else 2**12)
    parser.add_argument("--resolution", type=int, default=192 if ON_GPU else 96, help="of the mesh")
    parser.add_argument("--out", type=Path, default=Path("sdf"))
    args = parser.parse_args()
    if min(args.steps, args.batch // 2, args.resolution) < 1:
        parser.error("--steps and --resolution must be at least 1, and --batch at least 2")
    torch.manual_seed(0)
    try:
        cloud = read_cloud(args.cloud) if args.cloud else (*default_cloud(), np.zeros(3), 1.0)
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(str(error))
    except ValueError as error:
        parser.error(f"cannot use {args.cloud}: {error}")
    points, normals, centre, scale = cloud
    for result in (args.out / name for name in ("field.pt", "mesh.obj", "picture.png")):
        if result.is_dir():
            parser.error(f"cannot write {result}: it is a folder")
        if args.cloud and result.exists() and result.samefile(args.cloud):
            parser.error(f"the input {args.cloud} would be overwritten; choose another --out")

    field = fit(points, normals, args.steps, args.batch)
    torch.save({"config": CONFIG, "state": field.state_dict()}, args.out / "field.pt")
    vertices, triangles = extract_mesh(field, args.resolution)
    with (args.out / "mesh.obj").open("w") as file:
        np.savetxt(file, vertices.cpu().numpy() * scale + centre, "v %.9g %.9g %.9g")
        np.savetxt(file, triangles.cpu().numpy() + 1, "f %d %d %d")
    render(field, 4 * args.resolution).save(args.out / "picture.png")
    print(f"{len(vertices)} vertices and {len(triangles)} triangles are in {args.out}")
    if not args.cloud and len(vertices):
        error = linked_rings(torch.cat((vertices, vertices[triangles].mean(1)))).abs().max() / 2
        print(f"The mesh is within {error:.3%} of the box's size from the true shape")


if __name__ == "__main__":
    main()
