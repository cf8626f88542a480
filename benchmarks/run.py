"""Times Fusefield on a GPU, beside tiny-cuda-nn and plain PyTorch, and checks what it times.

    python benchmarks/run.py [--sweep] [--tcnn FILE] [--json FILE] [NAME ...]

Times are microseconds per call. The exit status is 1 if a result is wrong.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import fusefield
from checking import WrongResult, largest_error
from fusefield.cuda.device import device_for
from fusefield.cuda.fused import passes
from fusefield.cuda.fused.mlp import can_fuse
from fusefield.cuda.launch import Launch
from fusefield.cuda.planning.workspace import Workspace
from fusefield.specs.loss import parse_loss
from fusefield.specs.model import parse_encoding_model, parse_network_model
from fusefield.specs.optimizer import AdamSpec, parse_optimizer
from pytorch_baseline import PlainModel, PlainTrainer
from sweep import sweep_cases
from timing import (
    WORKLOADS,
    Workload,
    build,
    is_same_file,
    load_workloads,
    make_batches,
    microseconds,
    module_calls,
    peak_mebibytes,
    trainer_calls,
)

_PLAIN_MAX_BATCH = 2**20  # beyond it, plain PyTorch's grid needs tens of gigabytes
_COLUMNS = ("path", "ours", "target", "tcnn", "ratio", "PyTorch", "ratio", "peak MiB")


def compile_ahead(workloads: Iterable[Workload]) -> None:
    """Compiles on all cores what the cases would otherwise compile one after the other."""
    gpu = device_for(torch.device("cuda"))
    assert gpu
    launches: list[Launch] = []
    for workload in workloads:
        config, n_inputs = workload["config"], workload["n_input_dims"]
        spec = parse_encoding_model(n_inputs, config["encoding"])
        if "network" in config:
            sizes = n_inputs, workload["n_output_dims"]
            spec = parse_network_model(*sizes, config["encoding"], config["network"])
        if spec.network and not can_fuse(spec.network, torch.float16, gpu.limits):
            continue
        work = Workspace(spec, torch.float16, gpu.limits, min(workload["batch"], 2**18))
        launches += passes.forward(work, torch.float32)
        launches += passes.backward(work, torch.float32, (False, True))
        if spec.network:
            adam = parse_optimizer(config["optimizer"])
            assert isinstance(adam, AdamSpec)
            launches += passes.train(work, parse_loss(config["loss"]), adam)
    gpu.plan(launches)


def measure(workload: Workload, with_plain: bool, deterministic: bool) -> dict[str, Any]:
    config = workload["config"]
    model = build(fusefield, workload)
    x, targets = make_batches(workload, model.n_output_dims)
    result: dict[str, Any] = {"backend": model.backend, "plain": {}}
    try:
        result["error"] = largest_error(model, config, x[0], targets[0])
    except WrongResult as wrong:
        result["wrong"] = str(wrong)

    def calls_of(module: Any, trainer: Any) -> dict[str, Any]:
        calls = module_calls(module, x, targets)
        return calls | trainer_calls(trainer, x, targets) if "network" in config else calls

    if with_plain and workload["batch"] <= _PLAIN_MAX_BATCH:
        plain = PlainModel(model._spec, model.params)
        calls = calls_of(plain, PlainTrainer(plain))
        result["plain"] = {path: microseconds(call) for path, call in calls.items()}
    calls = calls_of(model, fusefield.Trainer(model, config["loss"], config["optimizer"]))
    torch.use_deterministic_algorithms(deterministic)
    result["ours"] = {path: microseconds(call) for path, call in calls.items()}
    torch.use_deterministic_algorithms(False)
    model.params.grad = None
    result["peak_mib"] = {path: peak_mebibytes(call) for path, call in calls.items()}
    return result


def print_result(name: str, result: dict[str, Any]) -> None:
    verdict = f"WRONG: {result['wrong']}" if "wrong" in result else f"error {result['error']:.1e}"
    print(f"\n{name} ({result['backend']}, {verdict})\n{_row(_COLUMNS)}")
    for path, ours in result["ours"].items():
        target = result["target"].get(path)
        cells = [path, ours, f"{'MISSED ' * (ours > target)}{target}" if target else "-"]
        for other in (result["tcnn"].get(path), result["plain"].get(path)):
            cells += [other, f"{other / ours:.2f}"] if other else ["-", "-"]
        print(_row([*cells, result["peak_mib"][path]]), flush=True)


def _row(cells: Iterable[object]) -> str:
    first, *others = cells
    return f"  {first!s:24}" + "".join(f"{cell!s:>12}" for cell in others)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only cases whose name starts with one of these")
    parser.add_argument("--sweep", action="store_true", help="run the cases of sweep.py")
    parser.add_argument(
        "--tcnn", type=Path, help="time_tcnn.py's output, to replace recorded times"
    )
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--no-plain", action="store_true", help="leave out plain PyTorch")
    parser.add_argument("--deterministic", action="store_true", help="ask PyTorch for determinism")
    args = parser.parse_args()
    if any(is_same_file(args.json, each) for each in (WORKLOADS, args.tcnn)):
        parser.error(f"{args.json} is an input; give --json another file")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    cases = sweep_cases() if args.sweep else load_workloads()
    cases = {
        name: case for name, case in cases.items() if name.startswith(tuple(args.names or [""]))
    }
    if not cases:
        parser.error(f"no case's name starts with any of {args.names}")
    fresh = json.loads(args.tcnn.read_text()) if args.tcnn else {}

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    compile_ahead(cases.values())
    results = {}
    for name, workload in cases.items():
        results[name] = result = measure(workload, not args.no_plain, args.deterministic)
        result["tcnn"] = workload.get("tcnn_us", {}) | fresh.get(name, {})
        result["target"] = workload.get("target_us", {})
        print_result(name, result)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    return int(any("wrong" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
