"""A function's work on a GPU, as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fusefield.base.capture import is_renewable
from fusefield.base.torch_internals import abandon_pool


def is_possible(device: torch.device) -> bool:
    """Not within a capture of the user's own."""
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


class Recording:
    """Making one runs nothing on the GPU. It shares its memory with `other`, if there is one."""

    def __init__(
        self,
        function: Callable[[], Any],
        device: torch.device,
        leaves: Iterable[Tensor],
        other: Recording | None,
    ) -> None:
        self._graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        pool = other._graph.pool() if other else torch.cuda.graph_pool_handle()
        if other is None:
            torch.cuda.empty_cache()  # a new pool cannot take what other work has left
        with _on_capture_stream(device), _with_new_accumulators(list(leaves)), _without_collector():
            # Other threads, such as a DataLoader's, may go on using the GPU.
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._results = _renewably(function)
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the first error tells why
                    _end(self._graph, device, pool)
                raise
            _end(self._graph, device, pool)

    def replay(self) -> Any:
        """What the function returned. Any later replay may overwrite its tensors."""
        self._graph.replay()
        return self._results


_failed: list[torch.cuda.CUDAGraph] = []  # which the allocator may still point to


def _renewably(function: Callable[[], Any]) -> Any:
    token = is_renewable.set(True)
    try:
        return function()
    finally:
        is_renewable.reset(token)


def _end(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """Where that fails, PyTorch leaves its allocator and its generator in the capture."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a graph is empty
        try:
            graph.capture_end()
        except RuntimeError:
            _failed.append(graph)
            abandon_pool(device, pool)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
            raise


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    """A capture begins by resetting the generator's offset, which earlier replays read."""
    usual, stream = torch.cuda.current_stream(device), _capture_stream(device)
    stream.wait_stream(usual)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        yield
    usual.wait_stream(stream)


@contextlib.contextmanager
def _with_new_accumulators(leaves: list[Tensor]) -> Iterator[None]:
    """A leaf's node in autograd is tied to one stream, and lives as long as any graph through it.

    PyTorch lets go of the node when the leaf changes its type.
    """

    def renew() -> None:
        for leaf in leaves:
            values = leaf.data
            other = torch.float64 if values.dtype is torch.float32 else torch.float32
            leaf.data = values.new_empty(0, dtype=other)
            leaf.data = values

    renew()
    try:
        yield
    finally:
        renew()


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """Freeing an older graph would end the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
