"""Fits meshes with the defaults of `fusefield fit`, and extracts their fields' surfaces again.

    python benchmarks/surfaces.py MESH... [--set KEY=VALUE] [--resolutions N...] [--device D]

Preparing is mending the mesh and finding the distances to train on. Training leaves out the first
step, which compiles. An extraction is the quickest of three; on a GPU its peak memory is shown.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from fusefield import NetworkWithInputEncoding, Trainer, extract_mesh
from fusefield.tasks.devices import choose_device
from fusefield.tasks.experiment import Choices, caching_reader, resolve
from fusefield.tasks.kinds import MODEL_SECTIONS
from fusefield.tasks.new_target import new_target
from fusefield.tasks.stopping import StopRequest
from fusefield.tasks.team import Team
from fusefield.tasks.training import Progress, train
from fusefield.tasks.variants import Assignment, Variant, parse_assignment


def fit(path: Path, settings: Sequence[Assignment], device: torch.device) -> Trainer:
    variant = Variant({"data": {"path": str(path), "kind": "surface"}}, list(settings))
    experiment, surface = resolve(variant, caching_reader(), device.type, Choices())
    start = time.perf_counter()
    target = new_target(surface, experiment.reading, device)
    next(target.batches(1, 0))
    preparing = time.perf_counter() - start

    encoding, network, loss, optimizer = (experiment.sections[name] for name in MODEL_SECTIONS)
    model = NetworkWithInputEncoding(3, 1, encoding, network, experiment.seed)
    trainer, progress = Trainer(model.to(device), loss, optimizer), Progress()
    plan = experiment.schedule, experiment.seed
    train(trainer, target, *plan, progress, Team(device), StopRequest(), lambda record: None)
    with TemporaryDirectory() as folder:
        scores = target.evaluate(trainer.predict, Path(folder, target.result_file))
    training = progress.seconds - progress.startup_seconds
    figures = ", ".join(f"{name} {value:.6g}" for name, value in scores.items())
    print(f"{path.name}: {preparing:.2f} s preparing, {training:.2f} s training, {figures}")
    return trainer


def time_extraction(trainer: Trainer, resolution: int, device: torch.device) -> None:
    on_gpu, times, n_points = device.type == "cuda", [], 0

    def field(points: torch.Tensor) -> torch.Tensor:
        nonlocal n_points
        n_points += len(points)
        return trainer.predict(points)

    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    for _ in range(3):
        start, n_points = time.perf_counter(), 0
        n_faces = len(extract_mesh(field, resolution, device=device).faces)
        if on_gpu:
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    memory = f", {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB" if on_gpu else ""
    print(
        f"  {resolution} cells a side: {min(times):.3f} s, {n_faces:,} triangles,"
        f" {n_points / (resolution + 1) ** 3:.2%} of the points evaluated{memory}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meshes", type=Path, nargs="+", metavar="MESH")
    parser.add_argument("--set", type=parse_assignment, action="append", default=[])
    parser.add_argument("--resolutions", type=int, nargs="*", default=[512, 2048])
    parser.add_argument("--device")
    args = parser.parse_args()
    device = choose_device(args.device)
    for path in args.meshes:
        trainer = fit(path, args.set, device)
        for resolution in args.resolutions:
            time_extraction(trainer, resolution, device)


if __name__ == "__main__":
    main()
