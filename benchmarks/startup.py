"""Times a model's first use, with an empty kernel cache and then with a full one.

    python benchmarks/startup.py [WORKLOAD ...]

First use is building the model and its Trainer, one step and one prediction, in a new process
that has imported PyTorch and Fusefield and started CUDA.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

import fusefield
from timing import build, load_workloads, make_batches


def first_use(name: str) -> str:
    workload = load_workloads()[name]
    x, targets = make_batches(workload, workload["n_output_dims"])
    torch.cuda.synchronize()
    start = time.perf_counter()
    config = workload["config"]
    trainer = fusefield.Trainer(build(fusefield, workload), config["loss"], config["optimizer"])
    built = time.perf_counter()
    trainer.step(x[0], targets[0])
    trainer.predict(x[0])
    torch.cuda.synchronize()
    return f"{built - start:.3f} s to build, {time.perf_counter() - built:.3f} s to run"


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        print(first_use(sys.argv[2]))
        return
    for name in sys.argv[1:] or ["image", "sdf", "oneblob_128"]:
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "FUSEFIELD_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
            for state in ("empty", "full"):
                command = [sys.executable, __file__, "--child", name]
                times = subprocess.check_output(command, env=environment, text=True).strip()
                print(f"{name}, {state} cache: {times}", flush=True)


if __name__ == "__main__":
    main()
