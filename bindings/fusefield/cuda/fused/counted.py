"""Passes over only the first rows of a batch, whose count is on the GPU."""

from __future__ import annotations

import copy
from abc import abstractmethod
from dataclasses import replace
from typing import Any

from torch import Tensor

from fusefield.cuda.device import Device
from fusefield.cuda.launch import Launch
from fusefield.cuda.planning.schedule import Planner
from fusefield.cuda.planning.single import THREADS, launch
from fusefield.cuda.planning.slots import SLOTS
from fusefield.kernels import Kernels

_SAMPLE_COUNT = dict(of_batch=SLOTS.count, first=SLOTS.first_sample, most=SLOTS.n_samples)


class CountingKernels(Kernels):
    """Kernels that can read a count themselves."""

    backend = "cuda"
    _gpu: Device

    def within(self, count: Tensor) -> Kernels:
        counted = copy.copy(self._counting)
        counted.count = count
        return counted

    @property
    @abstractmethod
    def _counting(self) -> Kernels:
        """A twin whose plans read `count`."""

    def _clear_beyond_count(self, *results: Tensor | None) -> None:
        if self.count is not None:
            for matrix in results:
                if matrix is not None:
                    _clear_rows(self._gpu, matrix, self.count)


def counting(planner: Planner) -> Planner:
    """The same launches, with a `SampleCount` that each kernel reads."""

    def convert(launch: Launch) -> Launch:
        includes = "device_count.cuh", *launch.includes
        arguments = _with_count(launch.arguments)
        if arguments == launch.arguments:
            return launch
        return replace(launch, arguments=arguments, includes=includes)

    return lambda work: list(map(convert, planner(work)))


def _with_count(argument: Any) -> Any:
    if isinstance(argument, dict):
        return {name: _with_count(member) for name, member in argument.items()}
    return _SAMPLE_COUNT if argument == SLOTS.n_samples else argument


def _clear_rows(gpu: Device, matrix: Tensor, count: Tensor) -> None:
    """Those from `count` on."""
    if matrix.numel():
        n_threads = min(matrix.nbytes // 16, 8 * THREADS * gpu.limits.n_multiprocessors)
        sizes = dict(n_rows=len(matrix), row_words=matrix.nbytes // len(matrix) // 2)
        launch(gpu, "clear_rows", "ClearRows", n_threads, matrix=matrix, count=count, **sizes)
