"""Measures the `fusefield fit` command.

    python benchmarks/fit.py [quality] [scaling] [overhead] [--megapixels M] [--steps N]

quality    PSNR and time of the whole command with its defaults, on the CPU
scaling    time and peak memory of fitting, and of rendering, at M and at 10 M megapixels
overhead   on a GPU, its PSNR, and the time of its steps over that of as many bare Trainer steps

It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import io
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from PIL import Image

import fusefield
from fusefield import cli
from fusefield.resources import DATA_DIR

MIN_PSNR, MAX_SECONDS = 38, 60
MIN_GPU_PSNR = 39
MAX_GROWTH = 10
MAX_OVERHEAD = 1.3
N_ROUNDS = 3
# A child's peak starts at that of the process which forks it, so a small one goes in between.
LAUNCHER = (
    "import resource, subprocess, sys;"
    "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
    "print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)"
)


def measure(*arguments: object) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak MiB of a command in a new process."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "fusefield", *arguments]
    start = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    cpu_seconds, mebibytes = map(float, result.stdout.split())
    return time.perf_counter() - start, cpu_seconds, mebibytes


def quality(folder: Path, options: list[str]) -> bool:
    seconds, cpu_seconds, _ = measure(
        "fit", "--device", "cpu", "--out", folder / "quality", *options
    )
    metrics = json.loads((folder / "quality" / "metrics.json").read_text())
    print(
        f"quality: {metrics['psnr']:.2f} dB in {seconds:.1f} s ({cpu_seconds:.1f} CPU s) on"
        f" {len(os.sched_getaffinity(0))} cores, backend {metrics['backend']};"
        f" the target is {MIN_PSNR} dB within {MAX_SECONDS} s"
    )
    return metrics["psnr"] > MIN_PSNR and seconds < MAX_SECONDS


def scaling(folder: Path, megapixels: float, options: list[str]) -> bool:
    costs: dict[str, list[tuple[float, float, float]]] = {"fit": [], "render": []}
    for factor in (1, 10):
        side = round(math.sqrt(factor * megapixels * 1e6))
        image, out = folder / f"{side}.jpg", folder / str(side)
        with Image.open(DATA_DIR / "astronaut.png") as photograph:
            photograph.resize((side, side)).save(image)
        costs["fit"].append(measure("fit", image, "--out", out, *options))
        costs["render"].append(measure("render", out, "--out", out / "render.png"))
    is_met = True
    for name, (small, large) in costs.items():
        print(
            f"scaling: {name} at {megapixels:g} and {10 * megapixels:g} megapixels takes"
            f" {small[0]:.1f} and {large[0]:.1f} s ({small[1]:.1f} and {large[1]:.1f} CPU s),"
            f" and {small[2]:.0f} and {large[2]:.0f} MiB; the target is {MAX_GROWTH} times at most"
        )
        is_met &= large[0] <= MAX_GROWTH * small[0] and large[2] <= MAX_GROWTH * small[2]
    return is_met


def bare_seconds_per_step(settings: dict) -> float:
    """The same model on batches that are ready, with nothing else in the loop."""
    model = fusefield.NetworkWithInputEncoding(2, 3, settings["encoding"], settings["network"])
    trainer = fusefield.Trainer(model, settings["loss"], settings["optimizer"])
    steps, batch = settings["schedule"]["steps"], settings["schedule"]["batch"]
    points = torch.rand(8, batch, 2, device="cuda")
    batches = list(zip(points, 0.5 + 0.5 * torch.sin(20 * points[..., [0, 1, 0]]), strict=True))
    trainer.step(*batches[0])
    torch.cuda.synchronize()
    start = time.perf_counter()
    for step in range(steps):
        trainer.step(*batches[step % len(batches)])
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def overhead(folder: Path, options: list[str]) -> bool:
    out, ours, bare = folder / "overhead", [], []
    for _ in range(N_ROUNDS):
        with contextlib.redirect_stdout(io.StringIO()):
            if cli.main(["fit", "--device", "cuda", "--out", str(out), "--overwrite", *options]):
                raise SystemExit(1)
        metrics = json.loads((out / "metrics.json").read_text())
        # Start-up includes the first step.
        ours.append((metrics["seconds"] - metrics["startup_seconds"]) / (metrics["steps"] - 1))
        bare.append(bare_seconds_per_step(json.loads((out / "resolved.json").read_text())))
    ratio = statistics.median(ours) / statistics.median(bare)
    rounds = [", ".join(f"{1e6 * each:.1f}" for each in times) for times in (ours, bare)]
    print(
        f"overhead: a step of the fit takes {rounds[0]} us, and a bare one {rounds[1]} us:"
        f" {ratio:.2f} times, for {metrics['psnr']:.2f} dB;"
        f" the targets are {MAX_OVERHEAD} at most and {MIN_GPU_PSNR} dB"
    )
    return ratio <= MAX_OVERHEAD and metrics["psnr"] > MIN_GPU_PSNR


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--megapixels", type=float, default=2)
    parser.add_argument("--steps", help="instead of the command's default")
    args = parser.parse_args()
    options = ["--steps", args.steps] if args.steps else []
    parts = {
        "quality": quality,
        "scaling": lambda folder, options: scaling(folder, args.megapixels, options),
        "overhead": overhead,
    }
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    chosen = args.parts or [p for p in parts if p != "overhead" or torch.cuda.is_available()]
    with tempfile.TemporaryDirectory() as folder:
        results = [parts[name](Path(folder), options) for name in chosen]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
