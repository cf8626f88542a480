"""`fusefield doctor --benchmark`: a few workloads beside plain PyTorch, as a table in Markdown."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from fusefield.base.tensors import chosen_device
from fusefield.modules import NetworkWithInputEncoding
from fusefield.trainer import Trainer

_BATCH = {"cuda": 2**18, "cpu": 2**13}
_RUNS, _SECONDS_PER_RUN = 3, 0.1
# Compiling takes long on few cores, so no further workload is begun after this.
_LAST_START_SECONDS = 30
_COLUMNS = "Workload", "Step, ms", "PyTorch's", "Ratio", "Inference, ms", "PyTorch's", "Ratio"


class Workload(NamedTuple):
    n_inputs: int
    n_outputs: int
    encoding: dict[str, Any]
    n_neurons: int
    n_hidden_layers: int


def _hash_grid(log2_size: int, scale: float) -> dict[str, Any]:
    return {"otype": "HashGrid", "log2_hashmap_size": log2_size, "per_level_scale": scale}


WORKLOADS = {
    "image": Workload(2, 3, _hash_grid(15, 1.5), 64, 2),
    "sdf": Workload(3, 1, _hash_grid(19, 1.3819), 64, 2),
    "mlp_64": Workload(32, 3, {"otype": "Identity"}, 64, 2),
    "oneblob_128": Workload(2, 3, {"otype": "OneBlob", "n_bins": 64}, 128, 5),
    "wide_256": Workload(3, 4, {"otype": "Frequency", "n_frequencies": 10}, 256, 8),
}


def report() -> Iterator[str]:
    """Its lines, as they become known."""
    device, start = chosen_device(), time.perf_counter()
    on_gpu = device.type == "cuda"
    name = (
        torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
    )
    precision = "under autocast to float16" if on_gpu else "in float32"
    yield f"{name}, {_BATCH[device.type]:,} samples. PyTorch runs to_torch() {precision}.\n"
    yield _row(*_COLUMNS)
    yield _row("---", *["--:"] * (len(_COLUMNS) - 1))
    for label, workload in WORKLOADS.items():
        if time.perf_counter() - start > _LAST_START_SECONDS:
            yield _row(label, "no time left")
            continue
        try:
            yield _row(label, *_figures(workload, device))
        except torch.cuda.OutOfMemoryError:
            yield _row(label, "out of memory")


def model_of(workload: Workload) -> NetworkWithInputEncoding:
    network = {"n_neurons": workload.n_neurons, "n_hidden_layers": workload.n_hidden_layers}
    return NetworkWithInputEncoding(*workload[:3], network)


def _figures(workload: Workload, device: torch.device) -> Iterator[str]:
    model, on_gpu = model_of(workload), device.type == "cuda"
    plain, trainer = model.to_torch(), Trainer(model, {"otype": "L2"}, {"otype": "Adam"})
    adam = torch.optim.Adam(plain.parameters(), fused=on_gpu)
    x, targets = (torch.rand(_BATCH[device.type], width, device=device) for width in workload[:2])

    def plain_outputs() -> torch.Tensor:
        with torch.autocast(device.type, enabled=on_gpu):
            outputs: torch.Tensor = plain(x)
        return outputs.float()

    def plain_step() -> None:
        adam.zero_grad()
        torch.nn.functional.mse_loss(plain_outputs(), targets).backward()
        adam.step()

    for calls in (
        (lambda: trainer.step(x, targets), plain_step),
        (lambda: trainer.predict(x), torch.no_grad()(plain_outputs)),
    ):
        ours, theirs = (_milliseconds(call, device) for call in calls)
        yield from (f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}")


def _milliseconds(call: Callable[[], object], device: torch.device) -> float:
    def seconds_per_call(n_calls: int) -> float:
        start = time.perf_counter()
        for _ in range(n_calls):
            call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / n_calls

    seconds_per_call(1)  # compiles
    n_calls = max(1, int(_SECONDS_PER_RUN / seconds_per_call(1)))
    return 1e3 * statistics.median(seconds_per_call(n_calls) for _ in range(_RUNS))


def _row(label: str, *cells: str) -> str:
    cells += ("",) * (len(_COLUMNS) - 1 - len(cells))
    padded = (cell.rjust(len(title)) for cell, title in zip(cells, _COLUMNS[1:], strict=True))
    return f"| {label:<11} | {' | '.join(padded)} |"
