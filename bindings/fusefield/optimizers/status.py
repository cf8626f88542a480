"""The three int64 of `StepStatus` in verdicts.cuh."""

from torch import Tensor

WAS_TAKEN, N_SKIPPED, N_SKIPPED_IN_A_ROW = range(3)


def note_step(status: Tensor, is_taken: bool) -> None:
    status[WAS_TAKEN] = is_taken
    if is_taken:
        status[N_SKIPPED_IN_A_ROW] = 0
    else:
        status[N_SKIPPED:] += 1
