"""Fit a signed distance field to a mesh or to oriented points, with an eikonal loss.

    python samples/fit_sdf.py [SHAPE] [--steps N] [--batch N] [--resolution N] [--out FOLDER]

SHAPE is an OBJ, PLY, STL or GLB file, or has a row of x, y, z, nx, ny, nz for each point, as .npy
or as text. Without one, the shape is two linked rings. It writes mesh.obj, picture.png, and
field.pt for trace_sdf.py.
"""

import argparse
import math
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

import fusefield
from fusefield import meshes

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


def fit(
    solid: meshes.Solid, centre: Tensor, scale: float, n_steps: int, batch: int
) -> torch.nn.Module:
    """The field's coordinates are the solid's, less `centre` and divided by `scale`."""
    field = fusefield.NetworkWithInputEncoding(3, 1, CONFIG["encoding"], CONFIG["network"])
    n_levels, n = field.active_levels, batch // 2
    points, normals = solid.surface_points(64 * n)
    near = points + 0.01 * scale * torch.randn(len(points), 1) * normals
    normals = normals.to(DEVICE, torch.float32)
    anywhere = centre + scale * (2 * torch.rand(16 * n, 3) - 1)
    far = torch.cat(
        (anywhere, solid.points_near(0.05 * scale * torch.rand(16 * n)))
    )  # also at holes
    places = ((torch.cat((near, far)) - centre) / scale).to(DEVICE, torch.float32)
    truth = (solid.distance(torch.cat((near, far))) / scale).to(DEVICE, torch.float32)

    def loss(field: fusefield.NetworkWithInputEncoding) -> Tensor:
        rows = torch.cat(
            (
                torch.randint(len(near), (n,), device=DEVICE),
                torch.randint(len(near), len(places), (n,), device=DEVICE),
            )
        )
        distances, gradients = field.value_and_gradient(places[rows])
        errors = (distances[:, 0] - truth[rows]).abs()
        eikonal = (gradients.norm(dim=1) - 1).square().mean()
        askew = (gradients[:n] - normals[rows[:n]]).square().sum(1).mean()
        return 3 * errors[:n].mean() + errors[n:].mean() + 0.3 * askew + 0.1 * eikonal

    # A tiny epsilon, because so are the gradients of a grid's entries.
    trainer = fusefield.Trainer(field, loss, {"otype": "Adam", "epsilon": 1e-11, "l2_reg": 1e-11})
    for step in range(n_steps):
        field.active_levels = min(n_levels, 3 + 2 * n_levels * step // n_steps)  # coarse to fine
        trainer.learning_rate = 5e-3 * (1 + math.cos(math.pi * step / n_steps)) / 2
        trainer.step()
    return field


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
    parser = argparse.ArgumentParser(description="Fit a distance field to a shape.")
    parser.add_argument("shape", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=2000 if ON_GPU else 300)
    parser.add_argument("--batch", type=int, default=2**15 if ON_GPU else 2**12)
    parser.add_argument("--resolution", type=int, default=192 if ON_GPU else 96, help="of the mesh")
    parser.add_argument("--out", type=Path, default=Path("sdf"))
    args = parser.parse_args()
    if min(args.steps, args.batch // 2, args.resolution) < 1:
        parser.error("--steps and --resolution must be at least 1, and --batch at least 2")
    for result in (args.out / name for name in ("field.pt", "mesh.obj", "picture.png")):
        if result.is_dir():
            parser.error(f"cannot write {result}: it is a folder")
        if args.shape and result.exists() and args.shape.exists() and result.samefile(args.shape):
            parser.error(f"the input {args.shape} would be overwritten; choose another --out")
    torch.manual_seed(0)
    try:
        if args.shape:
            solid = meshes.read_solid(args.shape)
            low, high = solid.bounds
            centre, scale = (low + high) / 2, float((high - low).max()) / 1.7
        else:
            solid = meshes.Solid(*fusefield.extract_mesh(linked_rings, 256, bounds=(-1, 1)))
            centre, scale = torch.zeros(3), 1.0
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, meshes.TaskError) as error:
        parser.error(str(error))

    field = fit(solid, centre, scale, args.steps, args.batch)
    torch.save({"config": CONFIG, "state": field.state_dict()}, args.out / "field.pt")
    vertices, triangles = fusefield.extract_mesh(field, args.resolution, bounds=(-1, 1))
    vertices = centre + scale * vertices.cpu().double()
    meshes.write_mesh(args.out / "mesh.obj", vertices, triangles)
    render(field, 4 * args.resolution).save(args.out / "picture.png")
    print(f"{len(vertices)} vertices and {len(triangles)} triangles are in {args.out}")
    if len(vertices):
        error = solid.distance(vertices).abs().max() / (2 * scale)
        print(f"They are within {error:.3%} of the box's size from the shape")


if __name__ == "__main__":
    main()
