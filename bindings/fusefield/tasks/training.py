"""The training loop of a task, with its progress bar."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from tqdm import tqdm

from fusefield import Trainer
from fusefield.errors import StalledError
from fusefield.tasks.capture_target import CaptureTarget
from fusefield.tasks.experiment import Schedule
from fusefield.tasks.stopping import StopRequest
from fusefield.tasks.targets import Target, psnr
from fusefield.tasks.team import Team

Record = dict[str, float]

_SECONDS_BETWEEN_REDRAWS = 0.5


@dataclass
class Progress:
    """What a checkpoint needs beyond the Trainer to carry on."""

    step: int = 0
    loss: float = math.nan
    seconds: float = 0.0
    """From before the first batch is drawn until the device has finished the last step."""
    startup_seconds: float = 0.0
    """The part of `seconds` spent on the first step and report, which compile or load kernels."""
    full_rate: float | None = None
    """The learning rate before the cool-down, once that has begun."""
    diverged: bool = False


def train(
    trainer: Trainer,
    target: Target | CaptureTarget,
    schedule: Schedule,
    seed: int,
    progress: Progress,
    team: Team,
    stop: StopRequest,
    report: Callable[[Record], None],
) -> StalledError | None:
    """Advances `progress` to the end of the schedule, a request to stop, or divergence.

    A Trainer that stalls has diverged too. Its error is returned, because that names the cause.
    """
    steps, first_step = schedule.steps, progress.step
    # At a constant rate the PSNR swings by several decibels from step to step, so the result
    # would be a matter of luck. The rate falls linearly towards zero over the last steps.
    n_cooling = int(schedule.cool_down * steps)
    batches = target.batches(schedule.batch, seed, first_step)
    bar = tqdm(
        total=steps,
        initial=first_step,
        unit="step",
        mininterval=_SECONDS_BETWEEN_REDRAWS,
        smoothing=0,
        disable=not team.leads,
    )
    seconds_before, startup_before = progress.seconds, progress.startup_seconds
    start = time.perf_counter()

    def read_the_clock(loss: float) -> None:
        elapsed = time.perf_counter() - start
        if progress.step == first_step + 1:
            progress.startup_seconds = startup_before + elapsed
        progress.loss, progress.seconds = loss, seconds_before + elapsed

    with bar:
        for step, batch in zip(range(first_step, steps), batches, strict=False):
            if steps - step <= n_cooling:
                if progress.full_rate is None:
                    progress.full_rate = trainer.learning_rate
                trainer.learning_rate = progress.full_rate * (steps - step) / n_cooling
            if team.size > 1:
                batch = tuple(each[team.share(len(each))] for each in batch)
            try:
                loss = trainer.step(*batch)
            except StalledError as stall:
                progress.diverged = True
                read_the_clock(math.nan)
                return stall
            progress.step = done = step + 1
            bar.update()

            is_due = done in (1, steps) or done % schedule.report_every == 0
            if is_due or step == first_step:
                error = target.probe_error(trainer.predict)
                value, squared_error = torch.stack([loss, error]).tolist()
                estimate = psnr(squared_error)
                # The Trainer skips a step whose loss is not finite, so one alone does no harm.
                was_finite = done == 1 or math.isfinite(progress.loss)
                progress.diverged = math.isnan(estimate) or not (was_finite or math.isfinite(value))
                read_the_clock(value)
                bar.set_postfix_str(f"loss {value:.3g}, PSNR ~{estimate:.1f} dB", refresh=False)
                if is_due:
                    report(
                        {
                            "step": done,
                            "seconds": progress.seconds - progress.startup_seconds,
                            "loss": value,
                            "psnr": estimate,
                            "learning_rate": trainer.learning_rate,
                        }
                    )
                if step == first_step:  # the first report also prepares the folder
                    read_the_clock(value)
                progress.diverged = bool(team.largest(progress.diverged))
            # A signal may reach the processes at different steps, or only one of them.
            if signal_number := team.largest(stop.signal_number):
                stop.signal_number = signal_number
                read_the_clock(loss.item())
                break
            if progress.diverged:
                break
    return None
