"""Times the CPU back end beside the PyTorch reference, and checks what it times.

    python benchmarks/cpu.py [--batch N] [--threads N] [--portable] [--json FILE] [NAME ...]

Times are milliseconds per call. The exit status is 1 if a result is wrong.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch

import fusefield
from checking import WrongResult, largest_error
from fusefield._native import use_avx2
from timing import (
    N_BATCHES,
    WORKLOADS,
    Call,
    Workload,
    build,
    is_same_file,
    load_workloads,
    make_batches,
    module_calls,
    trainer_calls,
)

BACKENDS = ("cpu", "reference")
N_ROUNDS = 5
SECONDS_PER_RUN = 0.2
TARGET_RATIOS = {("image", "trainer_step"): 4, ("sdf", "trainer_step"): 4}


def seconds_per_call(backend: str, call: Call) -> float:
    os.environ["FUSEFIELD_BACKEND"] = backend
    n_calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < SECONDS_PER_RUN or not n_calls:
        call(n_calls % N_BATCHES)
        n_calls += 1
    return elapsed / n_calls


def milliseconds(calls: dict[str, Call]) -> dict[str, float]:
    """Medians after a round to warm up. The back ends take turns, so other load hits both."""
    rounds = [{b: seconds_per_call(b, calls[b]) for b in BACKENDS} for _ in range(1 + N_ROUNDS)]
    return {b: round(statistics.median(each[b] for each in rounds[1:]) * 1e3, 2) for b in BACKENDS}


def measure(workload: Workload) -> dict[str, Any]:
    config, calls = workload["config"], {}
    x, targets = make_batches(workload, workload["n_output_dims"], "cpu")
    result: dict[str, Any] = {}
    for backend in BACKENDS:
        os.environ["FUSEFIELD_BACKEND"] = backend
        model = build(fusefield, workload).cpu()
        if backend == "cpu":
            try:
                result["error"] = largest_error(model, config, x[0], targets[0])
            except WrongResult as wrong:
                result["wrong"] = str(wrong)
        trainer = fusefield.Trainer(model, config["loss"], config["optimizer"])
        calls[backend] = trainer_calls(trainer, x, targets) | module_calls(model, x, targets)
    paths = calls["cpu"]
    result["ms"] = {path: milliseconds({b: calls[b][path] for b in BACKENDS}) for path in paths}
    return result


def print_result(name: str, result: dict[str, Any]) -> None:
    verdict = f"WRONG: {result['wrong']}" if "wrong" in result else f"error {result['error']:.1e}"
    print(f"\n{name} ({verdict})\n  {'path':24}{'cpu':>12}{'reference':>12}{'ratio':>12}  target")
    for path, times in result["ms"].items():
        ratio, target = times["reference"] / times["cpu"], TARGET_RATIOS.get((name, path))
        note = f"{'MISSED ' * (ratio < target)}{target}" if target else "-"
        print(f"  {path:24}{times['cpu']:12}{times['reference']:12}{ratio:12.1f}  {note}")


def main() -> int:
    workloads = load_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["image", "sdf"], help=", ".join(workloads))
    parser.add_argument("--batch", type=int, default=2**14)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--portable", action="store_true", help="keep our own loops from AVX2")
    parser.add_argument("--json", type=Path, help="also write the results here")
    args = parser.parse_args()
    if is_same_file(args.json, WORKLOADS):
        parser.error(f"{args.json} is an input; give --json another file")
    if unknown := set(args.names) - set(workloads):
        parser.error(f"there is no workload named {min(unknown)}")
    torch.set_num_threads(args.threads)
    code = "AVX2" if use_avx2(not args.portable) else "portable code"

    print(f"PyTorch {torch.__version__}, {args.threads} threads, {code}, batch {args.batch}")
    results = {}
    for name in args.names:
        results[name] = measure({**workloads[name], "batch": args.batch})
        print_result(name, results[name])
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    return int(any("wrong" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
