"""Times the programs of programs.py in an ordinary loop and in a Trainer, on a GPU.

    python benchmarks/whole_steps.py [--profile] [NAME ...]

Times are microseconds per step, with PyTorch's defaults. The exit status is 1 if a Trainer's losses
stray from those of an ordinary loop.
"""

import argparse
import importlib
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor

import fusefield
import programs
from programs import PROGRAMS, Program

TARGETS = {"image": 175, "radiance": 620, "proposals": 1350, "surface": 3000, "tomography": 250}
ADAM = {"otype": "Adam", "learning_rate": 1e-3, "beta2": 0.99, "epsilon": 1e-15, "l2_reg": 0}
STEPS_PER_RUN = 48
MAX_DEVIATION = 0.05

Step = Callable[[int], Tensor]


def build(name: str) -> Program:
    torch.manual_seed(0)
    program = PROGRAMS[name]()
    program.model.to(programs.DEVICE)
    return program


def ordinary_step(name: str) -> Step:
    model, loss, batch, uses_scaler, _ = build(name)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, betas=(0.9, 0.99), eps=1e-15)
    is_scaled = uses_scaler and programs.DEVICE == "cuda"
    scaler = torch.GradScaler(init_scale=1024) if is_scaled else None

    def step(i: int) -> Tensor:
        optimizer.zero_grad()
        value = loss(model, *batch(i))
        if scaler:
            scaler.scale(value).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            value.backward()
            optimizer.step()
        return value.detach()

    return step


def trainer_step(name: str, **adam: object) -> tuple[Step, fusefield.Trainer]:
    model, loss, batch, _, capture = build(name)
    trainer = fusefield.Trainer(model, loss, ADAM | adam, capture=capture)
    return lambda i: trainer.step(*batch(i)), trainer


def deviation(name: str, n_steps: int = 200) -> float:
    """The largest between the mean losses of 20 steps, as a share of that mean plus a tenth of the
    first loss: near their floor, two runs differ by chance. Adam visits every entry, as PyTorch's.
    """
    steps = ordinary_step(name), trainer_step(name, skip_zero_grad_non_matrix_params=False)[0]
    expected, found = (torch.stack([step(i) for i in range(n_steps)]) for step in steps)
    first = expected[0]
    expected, found = (each.view(-1, 20).mean(1) for each in (expected, found))
    return float(((found - expected).abs() / (expected + first / 10)).max())


def seconds(step: Step, numbers: range) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for i in numbers:
        step(i)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def microseconds(step: Step) -> float:
    """The median of 5 runs, after one that warms up."""
    runs = [seconds(step, range(i * STEPS_PER_RUN, (i + 1) * STEPS_PER_RUN)) for i in range(6)]
    return statistics.median(runs[1:]) / STEPS_PER_RUN * 1e6


def print_profile(name: str, step: Step, n_steps: int = 16) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds(step, range(n_steps))
    rows = sorted(profile.key_averages(), key=lambda row: -row.device_time_total)
    print(f"\n{name}: {sum(row.device_time_total for row in rows) / n_steps:.0f} us on the GPU")
    for row in (row for row in rows if row.device_time_total):
        print(f"{row.device_time_total / n_steps:9.1f}{row.count / n_steps:5.1f}  {row.key[:160]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(PROGRAMS)}")
    parser.add_argument("--profile", action="store_true", help="list the kernels of each step")
    args = parser.parse_args()
    if unknown := set(args.names) - set(PROGRAMS):
        parser.error(f"there is no program {unknown.pop()}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    columns = "loop", "Trainer", "target", "captured", "first, s", "deviation"
    print(f"{'':20}" + "".join(f"{each:>13}" for each in columns))
    steps, is_right = {}, True
    start = time.perf_counter()
    importlib.import_module("torch._dynamo")  # as the first optimizer or Trainer would
    imported = time.perf_counter() - start
    for name in args.names or PROGRAMS:
        steps[name], trainer = trainer_step(name)
        first = seconds(steps[name], range(1))
        ours, loop = microseconds(steps[name]), microseconds(ordinary_step(name))
        target, strayed = TARGETS.get(name, round(loop)), deviation(name)
        is_right &= strayed <= MAX_DEVIATION
        cells = [f"{loop:.0f}", f"{ours:.0f}", f"{'MISSED ' * (ours > target)}{target}"]
        cells += [str(trainer.is_captured), f"{first:.1f}", f"{strayed:.2%}"]
        print(f"{name:20}" + "".join(f"{each:>13}" for each in cells), flush=True)
    print(f"Importing PyTorch's compiler, which both need once, took {imported:.1f} s")
    for name, step in steps.items() if args.profile else ():  # which leaves the host slower
        print_profile(name, step)
    return int(not is_right)


if __name__ == "__main__":
    sys.exit(main())
