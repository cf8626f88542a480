"""The training loop of a task, with its progress bar."""

import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice

import torch
from tqdm import tqdm

from fusefield import Trainer

# A report waits for the GPU to finish its queue, so reports must be rare.
SECONDS_BETWEEN_REPORTS = 0.5
# At a constant rate the PSNR swings by several decibels from step to step, so the result would be
# a matter of luck. The rate falls linearly towards zero over this last share of the steps.
COOL_DOWN_SHARE = 0.2


@dataclass(frozen=True)
class TrainingRun:
    steps: int
    loss: float
    seconds: float
    """From before the first batch is drawn until the device has finished the last step."""
    startup_seconds: float
    """The part of `seconds` spent on the first step and report, which compile or load kernels."""
    interrupted: bool


def train(
    trainer: Trainer,
    batches: Iterable[tuple[torch.Tensor, torch.Tensor]],
    steps: int,
    estimate_psnr: Callable[[], float],
) -> TrainingRun:
    """Take `steps` steps, or fewer if Ctrl-C is pressed or `estimate_psnr` gives NaN."""
    done, loss, interrupted = 0, torch.tensor(math.nan), False
    startup_seconds = next_report = full_rate = 0.0
    n_cooling = int(COOL_DOWN_SHARE * steps)
    with tqdm(total=steps, unit="step", mininterval=SECONDS_BETWEEN_REPORTS, smoothing=0) as bar:
        start = time.perf_counter()
        try:
            for inputs, targets in islice(batches, steps):
                if steps - done <= n_cooling:
                    full_rate = full_rate or trainer.learning_rate
                    trainer.learning_rate = full_rate * (steps - done) / n_cooling
                loss = trainer.step(inputs, targets)
                done += 1
                if done < steps and time.perf_counter() < next_report:
                    continue
                psnr = estimate_psnr()
                bar.set_postfix_str(f"loss {loss.item():.3g}, PSNR ~{psnr:.1f} dB", refresh=False)
                bar.update(done - bar.n)
                now = time.perf_counter()
                startup_seconds = startup_seconds or now - start
                next_report = now + SECONDS_BETWEEN_REPORTS
                if math.isnan(psnr):
                    break
        except KeyboardInterrupt:
            if done == 0:
                raise
            interrupted = True
            bar.update(done - bar.n)
        last_loss = loss.item()
        seconds = time.perf_counter() - start
    return TrainingRun(done, last_loss, seconds, startup_seconds or seconds, interrupted)
