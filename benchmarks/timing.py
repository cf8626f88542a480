"""Batches and clocks. Imports no package under test, so it can time tiny-cuda-nn as well."""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

WORKLOADS = Path(__file__).with_name("workloads.json")
N_BATCHES = 8
CALLS_PER_RUN = 48
SECONDS_PER_RUN = 0.05

Workload = dict[str, Any]
Call = Callable[[int], object]


def load_workloads() -> dict[str, Workload]:
    workloads: dict[str, Workload] = json.loads(WORKLOADS.read_text())
    return workloads


def is_same_file(a: Path | None, b: Path | None) -> bool:
    return bool(a and b and a.exists() and b.exists() and a.samefile(b))


def build(package: Any, workload: Workload) -> Any:
    config, n_inputs = workload["config"], workload["n_input_dims"]
    if "network" not in config:
        return package.Encoding(n_inputs, config["encoding"])
    return package.NetworkWithInputEncoding(
        n_inputs, workload["n_output_dims"], config["encoding"], config["network"]
    )


def make_batches(workload: Workload, n_outputs: int, device: str = "cuda") -> tuple[Tensor, Tensor]:
    """Inputs, and smooth targets in [0, 1], each [N_BATCHES, batch, width]."""
    torch.manual_seed(0)
    batch, n_inputs, points = workload["batch"], workload["n_input_dims"], workload["points"]
    if points == "rays":  # 64 consecutive samples along each short segment
        start, toward = torch.rand(2, N_BATCHES, batch // 64, 1, n_inputs, device=device)
        steps = torch.linspace(0, 0.25, 64, device=device)[:, None]
        x = torch.lerp(start, toward, steps).reshape(N_BATCHES, batch, n_inputs)
    elif points == "surface":
        directions = torch.randn(N_BATCHES, batch, n_inputs, device=device)
        x = 0.5 + 0.4 * torch.nn.functional.normalize(directions, dim=-1)
    else:
        x = torch.rand(N_BATCHES, batch, n_inputs, device=device)
        x = 0.4 + 1e-5 * x if points == "one_cell" else x
    mix = torch.randn(n_inputs, n_outputs, device=device) * 20 / n_inputs
    return x.contiguous(), (0.5 + 0.5 * torch.sin(x @ mix)).contiguous()


def microseconds(call: Call, device: torch.device | str = "cuda") -> float:
    """Per call, host included: the median of 5 runs that rotate through the batches."""

    wait = torch.cuda.synchronize if torch.device(device).type == "cuda" else lambda: None

    def run(n_calls: int) -> float:
        wait()
        start = time.perf_counter()
        for i in range(n_calls):
            call(i % N_BATCHES)
        wait()
        return (time.perf_counter() - start) / n_calls

    # Waking autograd's worker thread costs more, and varies more, than these kernels do.
    with torch.autograd.set_multithreading_enabled(False):
        run(1)  # compiles
        n_calls = max(1, min(CALLS_PER_RUN, int(SECONDS_PER_RUN / run(1))))
        runs = [run(n_calls) for _ in range(6)]
    return round(statistics.median(runs[1:]) * 1e6, 1)


def module_calls(model: Any, x: Tensor, targets: Tensor) -> dict[str, Call]:
    upstream = (torch.randn_like(targets[0]) * 1e-4).to(model(x[0]).dtype)
    parameters = list(model.parameters())

    def inference(i: int) -> None:
        with torch.no_grad():
            model(x[i])

    def forward_backward(i: int) -> None:
        for parameter in parameters:
            parameter.grad = None
        model(x[i]).backward(upstream)

    return {"module_inference": inference, "module_forward_backward": forward_backward}


def trainer_calls(trainer: Any, x: Tensor, targets: Tensor) -> dict[str, Call]:
    xs, ys = x.unbind(), targets.unbind()
    return {
        "trainer_step": lambda i: trainer.step(xs[i], ys[i]),
        "trainer_predict": lambda i: trainer.predict(xs[i]),
    }


def peak_mebibytes(call: Call) -> float:
    """What one call allocates beyond what exists before it, its result included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(0)
    return round((torch.cuda.max_memory_allocated() - before) / 2**20, 1)
