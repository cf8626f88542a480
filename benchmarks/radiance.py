"""Fits NeRF's lego and instant-ngp's fox with the defaults of `fusefield fit`, on a GPU.

    python benchmarks/radiance.py [--lego FOLDER] [--fox FOLDER] [--set KEY=VALUE] [--profile]

Seconds are training alone: without loading, scoring and the first step, which compiles. A frame is
the median of the held-out views, from the camera to colour, opacity and depth on the host. The
exit status is 1 if a fit stays below its PSNR.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from fusefield import Trainer
from fusefield.radiance import Cameras
from fusefield.tasks.capture_target import CaptureTarget, new_trainer
from fusefield.tasks.captures.reading import Capture
from fusefield.tasks.experiment import Choices, Experiment, caching_reader, resolve
from fusefield.tasks.stopping import StopRequest
from fusefield.tasks.team import Team
from fusefield.tasks.training import Progress, train
from fusefield.tasks.variants import Assignment, Variant, parse_assignment
from whole_steps import print_profile


class Goal(NamedTuple):
    steps: int
    psnr: float
    seconds: float


GOALS = {
    "lego": [Goal(2200, 34.2, 3.2), Goal(4400, 35.3, 6.3), Goal(10000, 35.8, 15)],
    "fox": [Goal(1000, 25.9, 2.3)],
}
FRAME_MILLISECONDS = {"lego": 3.1, "fox": 22}
DEVICE = "cuda"
read = caching_reader()


class Fit(NamedTuple):
    experiment: Experiment
    capture: Capture
    trainer: Trainer
    target: CaptureTarget
    seconds: float


def fit(folder: Path, steps: int, settings: Sequence[Assignment] = ()) -> Fit:
    team, progress = Team(torch.device(DEVICE)), Progress()
    variant = Variant({"data": str(folder)}, [("schedule.steps", steps), *settings])
    experiment, capture = resolve(variant, read, DEVICE, Choices())
    assert isinstance(capture, Capture)
    trainer = new_trainer(experiment.sections, experiment.seed, team)
    target = CaptureTarget(capture, trainer.model, team)
    plan = experiment.schedule, experiment.seed
    train(trainer, target, *plan, progress, team, StopRequest(), lambda record: None)
    return Fit(experiment, capture, trainer, target, progress.seconds - progress.startup_seconds)


def psnr_of(done: Fit) -> float:
    with TemporaryDirectory() as folder:
        return float(done.target.evaluate(done.trainer.predict, Path(folder, "views.png"))["psnr"])


def frame_milliseconds(trainer: Trainer, cameras: Cameras) -> float:
    width, height = cameras.sizes[0].tolist()
    on_host = torch.empty(height, width, 5, pin_memory=DEVICE == "cuda")
    cameras, times = cameras.to(DEVICE), []
    for view in [0, *range(len(cameras))]:
        start = time.perf_counter()
        on_host.copy_(torch.cat(trainer.predict(*cameras.rays_of_view(view)), dim=-1))
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[1:])


def profile(name: str, done: Fit) -> None:
    schedule, cameras = done.experiment.schedule, done.capture.scored.cameras.to(DEVICE)
    batches = done.target.batches(schedule.batch, done.experiment.seed, schedule.steps)
    print_profile(f"A step of {name}", lambda _: done.trainer.step(*next(batches)), 64)
    print_profile(
        f"A frame of {name}", lambda i: done.trainer.predict(*cameras.rays_of_view(i)), len(cameras)
    )


def against(figure: float, target: float, is_met: bool, unit: str) -> str:
    return f"{figure:.2f} {unit} ({'' if is_met else 'MISSED '}{target})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in GOALS:
        parser.add_argument(f"--{name}", type=Path, metavar="FOLDER")
    parser.add_argument("--set", type=parse_assignment, action="append", default=[])
    parser.add_argument("--profile", action="store_true", help="list the kernels")
    args = parser.parse_args()
    folders = {name: getattr(args, name) for name in GOALS if getattr(args, name)}
    if not folders:
        parser.error("name a scene's folder")
    if DEVICE == "cuda" and not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")

    fits, is_right = {}, True
    for name, folder in folders.items():
        for goal in GOALS[name]:
            fits[name] = done = fit(folder, goal.steps, args.set)
            psnr, seconds = psnr_of(done), done.seconds
            frame, most = (
                frame_milliseconds(done.trainer, done.capture.scored.cameras),
                FRAME_MILLISECONDS[name],
            )
            is_right &= psnr >= goal.psnr
            figures = [
                against(psnr, goal.psnr, psnr >= goal.psnr, "dB"),
                against(seconds, goal.seconds, seconds <= goal.seconds, "s"),
                against(frame, most, frame <= most, "ms a frame"),
            ]
            print(
                f"{name}, {done.experiment.schedule.steps} steps: {', '.join(figures)}", flush=True
            )
    for name, done in fits.items() if args.profile else ():  # which leaves the host slower
        profile(name, done)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
