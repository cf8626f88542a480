"""Small meshes with known distances, and what a sound mesh must satisfy."""

from collections import Counter, defaultdict

import torch

from fusefield.meshes import Mesh

BOX_QUADS = [[0, 2, 3, 1], [4, 5, 7, 6], [0, 1, 5, 4], [2, 6, 7, 3], [0, 4, 6, 2], [1, 3, 7, 5]]


def box(low=(0, 0, 0), high=(1, 2, 3)):
    """Faces 2i and 2i + 1 are a side: bottom, top, and then those across y and across x."""
    corners = torch.tensor([[i & 1, i >> 1 & 1, i >> 2] for i in range(8)]).double()
    low, high = torch.tensor([low, high]).double()
    faces = torch.tensor(BOX_QUADS)[:, [0, 1, 2, 0, 2, 3]].view(-1, 3)
    return Mesh(low + corners * (high - low), faces)


def box_distance(points, low=(0, 0, 0), high=(1, 2, 3)):
    low, high = points.new_tensor([low, high])
    beyond = (low - points).maximum(points - high)
    return beyond.clamp(min=0).norm(dim=-1) + beyond.amax(-1).clamp(max=0)


def ball_distance(points, centre=0.5, radius=0.3):
    return (points - points.new_tensor(centre)).norm(dim=-1) - radius


def sphere_points(n):
    return torch.nn.functional.normalize(torch.randn(n, 3, generator=seeded()).double())


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def joined(*meshes):
    offsets = torch.tensor([0, *(len(each.vertices) for each in meshes)]).cumsum(0)
    faces = [each.faces + offset for each, offset in zip(meshes, offsets, strict=False)]
    return Mesh(torch.cat([each.vertices for each in meshes]), torch.cat(faces))


def volume(vertices, faces):
    """Positive if the triangles face outwards."""
    vertices = torch.as_tensor(vertices).double()
    return float(torch.linalg.det((vertices - vertices.mean(0))[torch.as_tensor(faces)]).sum() / 6)


def euler_number(mesh):
    return len(mesh.vertices) - len(mesh.faces) / 2


def assert_closed_manifold(mesh):
    """Each edge is run once in each direction, and each vertex has one ring of faces."""
    faces = mesh.faces.tolist()
    edges = Counter((face[i - 1], face[i]) for face in faces for i in range(3))
    assert faces and all(n == 1 and edges.get((b, a)) == 1 for (a, b), n in edges.items())
    rings = defaultdict(dict)
    for face in faces:
        for i in range(3):
            rings[face[i - 2]][face[i - 1]] = face[i]
    for ring in rings.values():
        corner = next(iter(ring))
        while corner in ring:
            corner = ring.pop(corner)
        assert not ring
    assert len(rings) == len(mesh.vertices) == len(mesh.vertices.unique(dim=0))
