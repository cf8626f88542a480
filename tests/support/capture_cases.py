"""Small captures of a coloured ball."""

import json
import math
from pathlib import Path

import numpy as np
from PIL import Image

ANGLE = math.pi / 4
FOCAL_LENGTH = 0.5 / math.tan(ANGLE / 2)  # in widths


def pose_of(view, centre=(0, 0, 0), distance=4):
    back = np.array([math.cos(2.2 * view), math.sin(2.2 * view), 0.8 - 1.4 * (0.41 * view % 1)])
    back /= np.linalg.norm(back)
    right = np.cross([0, 0, 1], back)
    right /= np.linalg.norm(right)
    pose = np.eye(4)
    pose[:3] = np.stack([right, np.cross(back, right), back, distance * back + centre], 1)
    return pose


def ball(pose, side, around=None):
    """RGBA of a ball with a quarter of the camera's distance as radius, and a "sky" or "valley"."""
    x, y = np.meshgrid(*2 * [((np.arange(side) + 0.5) / side - 0.5) / FOCAL_LENGTH])
    rays = np.stack([x, -y, -np.ones_like(x)], -1) @ pose[:3, :3].T
    rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
    along = -4 * rays @ pose[:3, 2]
    normals = 4 * pose[:3, 2] + (along - np.sqrt(np.maximum(along**2 - 15, 0)))[..., None] * rays
    hits = along[..., None] ** 2 > 15
    far = 4 * pose[:3, 2] + (along + np.sqrt(along**2 + 84))[..., None] * rays
    is_ground = (far[..., 2:] < 0) & (around == "valley")
    behind = np.where(is_ground, 0.4 + 0.3 * np.sin(0.6 * far), 0.7 + 0.1 * rays)
    colours = np.where(hits, 0.4 + 0.4 * normals, behind)
    return (255 * np.dstack([colours, hits | bool(around)])).astype(np.uint8)


def write_capture(folder="ball", n_views=9, side=8, centre=(0, 0, 0), distance=4, around=None):
    """Returns the contents of its transforms file."""
    Path(folder, "images").mkdir(parents=True)
    frames = []
    for view in range(n_views):
        pose, name = pose_of(view, centre, distance), f"images/{view}.png"
        Image.fromarray(ball(pose, side, around)).save(Path(folder, name))
        frames.append({"file_path": name, "transform_matrix": pose.tolist()})
    return write_transforms({"camera_angle_x": ANGLE, "frames": frames}, folder)


def write_transforms(keys, folder="ball", name="transforms.json"):
    Path(folder, name).write_text(json.dumps(keys))
    return keys
