"""A saved radiance field, seen by the cameras of a transforms file or from an orbit."""

from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from fusefield.radiance import Cameras
from fusefield.radiance.views import to_linear
from fusefield.tasks.captures.orbit import Orbit
from fusefield.tasks.captures.transforms import MAX_SIDE, read_transforms
from fusefield.tasks.errors import TaskError, counted
from fusefield.tasks.exporting.files import load_model
from fusefield.tasks.lattice import predictor_of
from fusefield.tasks.output_folder import explaining_errors
from fusefield.tasks.rendering import check_free
from fusefield.tasks.saved_runs import SavedRun
from fusefield.tasks.writers import SUFFIXES, write_raster

ORBIT_VIEWS = 24


def choose_cameras(
    orbit: Orbit, transforms: Path | None, n_views: int | None, size: Sequence[int] | None
) -> Cameras:
    """By default each picture's longer side is that of the pictures in training."""
    if transforms:
        usual = orbit.picture_size[0], orbit.picture_size[1]
        frames = read_transforms(transforms).frames
        cameras = Cameras.joined([frame.camera(frame.declared_size() or usual) for frame in frames])
    else:
        cameras = orbit.cameras(n_views or ORBIT_VIEWS)
    size = size or [max(orbit.size)]
    if len(size) > 2 or max(size) > MAX_SIDE:
        raise TaskError(f"--size needs the longer side, or width x height, up to {MAX_SIDE}")
    if len(size) == 1:
        zoom = size[0] / cameras.sizes.amax(1, keepdim=True)
        return cameras.resized((cameras.sizes * zoom).round().long().clamp(min=1))
    # Another shape shows more to the sides, or above and below, and stretches nothing.
    sizes = torch.tensor(size).expand_as(cameras.sizes)
    zoom = (sizes / cameras.sizes).amin(1, keepdim=True)
    focal_lengths, centres = cameras.intrinsics.split(2, dim=1)
    lenses = [focal_lengths * zoom, (centres - cameras.sizes / 2) * zoom + sizes / 2]
    return Cameras(
        cameras.poses, torch.cat(lenses, 1), sizes, cameras.distortions, cameras.is_fisheye
    )


def render_views(
    checkpoint: Path,
    saved: SavedRun,
    cameras: Cameras,
    device: torch.device,
    folder: Path,
    overwrite: bool,
) -> str:
    """Returns a description of what it wrote."""
    if folder.suffix.lower() in SUFFIXES and not folder.is_dir():
        raise TaskError(
            f"a radiance field gives several files, so --out needs a folder, not {folder}"
        )
    is_linear = saved.experiment["scene"]["high_dynamic_range"]
    kinds = ["colour.tif" if is_linear else "colour.png", "opacity.png", "depth.npy"]
    files = [[folder / f"{view:04}_{kind}" for kind in kinds] for view in range(len(cameras))]
    for paths in files:
        for path in paths:
            check_free(path, overwrite, [checkpoint])
    render = predictor_of(load_model(checkpoint, device))
    with explaining_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
    cameras = cameras.to(device)
    for view, paths in enumerate(tqdm(files, "Rendering", unit="view")):
        colour, opacity, depth = render(*cameras.rays_of_view(view))
        if not torch.cat([colour, opacity, depth], dim=-1).isfinite().all():
            raise TaskError(f"the field in {checkpoint} gives values that are not finite")
        colour = to_linear(colour) if is_linear else _as_levels(colour)
        for path, values in zip(paths, (colour, _as_levels(opacity), depth), strict=True):
            array = values.cpu().numpy()
            write_raster(path, array.shape, array.dtype.name, [array.reshape(-1, array.shape[-1])])
    return f"the colour, opacity and depth of {counted(len(cameras), 'view')}"


def _as_levels(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(0, 1).mul(255).round().byte()
