"""Runs a model's passes on tensors that are already checked, contiguous and aligned.

Large batches go through in chunks, which bounds the scratch memory. A small batch takes less time
on the GPU than in Python, so the way for a single chunk is kept short.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from fusefield.cuda import mlp, passes
from fusefield.cuda.device import Device
from fusefield.cuda.encoding import grid_columns
from fusefield.cuda.launch import CUDA_TYPES, Launch, Limits
from fusefield.cuda.schedule import Schedule, largest_chunk
from fusefield.cuda.workspace import Workspace
from fusefield.errors import KernelError
from fusefield.kernels import Kernels, SecondOrder
from fusefield.reference.grid import SAMPLE_SALT, Seed
from fusefield.specs.model import ModelSpec

MAX_RECORDED_BYTES = 2**31


def missing_kernel(spec: ModelSpec, dtype: torch.dtype, limits: Limits) -> str | None:
    """What keeps this model from running on any kernels, if anything."""
    if dtype not in CUDA_TYPES:
        return str(dtype)
    if dtype is torch.bfloat16 and limits.arch < 80:
        raise KernelError(
            f"bfloat16 needs compute capability 8.0, and this GPU has {limits.arch / 10}:"
            " use torch.float16 or torch.float32"
        )
    return None if spec.encoding.width else "an encoding without outputs"


def chunk_seed(seed: Seed, first_sample: int) -> Seed:
    """The seed with which a chunk draws what the whole batch would have drawn."""
    return seed + first_sample * SAMPLE_SALT % 2**32 if first_sample else seed


def seed_on_device(spec: ModelSpec, seed: Seed, x: Tensor) -> Tensor | None:
    if not spec.is_stochastic:
        return None
    return seed if isinstance(seed, Tensor) else x.new_full((), seed, dtype=torch.int64)


class ModelKernels(Kernels):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        self.spec = spec
        self.dtype = dtype
        self.gpu = gpu
        self._schedules: dict[object, Schedule] = {}
        self._empties: dict[torch.dtype, Tensor] = {}
        self._has_grids = bool(spec.grids)
        # A backward pass runs the network again, and a product needs its factors.
        self._needs_features = self._has_grids and (
            spec.network is not None or grid_columns(spec.encoding) is None
        )

    @cached_property
    def _max_recorded_samples(self) -> int:
        """Up to this batch, activations are kept for the backward pass and not computed again."""
        network = self.spec.network
        n_bytes = mlp.recorded_bytes(network, self.gpu.limits) if network else 0
        return MAX_RECORDED_BYTES // n_bytes if n_bytes else 0

    def infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        n = x.shape[0]
        outputs = self._new_outputs(x, n, output_dtype)
        schedule = self._schedules.get(output_dtype)
        if schedule is None:
            planner = partial(passes.infer, output_dtype=output_dtype)
            schedule = Schedule(self.spec, self.dtype, self.gpu, planner)
            self._schedules[output_dtype] = schedule
        if n > schedule.chunk:
            for parts in zip(x.split(schedule.chunk), outputs.split(schedule.chunk), strict=True):
                self._infer_chunk(schedule, len(parts[0]), parts[0], params, parts[1])
        elif n:
            self._infer_chunk(schedule, n, x, params, outputs)
        return outputs

    def forward(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, for_inputs: bool
    ) -> tuple[Tensor, list[Tensor]]:
        n = x.shape[0]
        records, has_slopes = n <= self._max_recorded_samples, for_inputs and self._has_grids
        if not (n and (self._needs_features or records or has_slopes)):
            return self.infer(x, params, output_dtype), []
        outputs = self._new_outputs(x, n, output_dtype)
        schedule = self._schedule(passes.forward, records, has_slopes, output_dtype)
        if n <= schedule.chunk:
            return outputs, [self._forward_chunk(schedule, n, x, params, outputs)]
        parts = zip(x.split(schedule.chunk), outputs.split(schedule.chunk), strict=True)
        kept = [self._forward_chunk(schedule, len(a), a, params, rows) for a, rows in parts]
        return outputs, kept

    def backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        kept: Sequence[Tensor],
        wanted: tuple[bool, bool],
        seed: Seed,
    ) -> tuple[Tensor | None, Tensor | None]:
        records = x.shape[0] <= self._max_recorded_samples
        schedule = self._schedule(passes.backward, records, False, upstream.dtype, wanted)
        return self._run_backward(schedule, x, params, upstream, kept, wanted, seed)

    def value_and_gradient(
        self, x: Tensor, params: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        if self.spec.network is None or x.shape[0] <= self._max_recorded_samples:
            return super().value_and_gradient(x, params, upstream)
        schedule = self._schedule(passes.value_and_gradient, False, True, upstream.dtype)
        n, chunk, outputs = x.shape[0], schedule.chunk, torch.empty_like(upstream)
        kept = [x.new_empty(schedule[min(n - i, chunk)].n_kept_floats) for i in range(0, n, chunk)]
        dL_dx, _ = self._run_backward(
            schedule, x, params, upstream, kept, (True, False), 0, (None, None, outputs)
        )
        assert dL_dx is not None
        return outputs, dL_dx, kept

    def second_order(
        self,
        x: Tensor,
        params: Tensor,
        scalar: SecondOrder,
        kept: Sequence[Tensor],
        wanted: tuple[bool, bool, bool],
        seed: Seed,
    ) -> tuple[Tensor | None, ...]:
        upstream = scalar.upstream
        schedule = self._schedule(passes.second_order, False, True, upstream.dtype, wanted)
        tangents = x.new_empty(upstream.shape) if wanted[2] else None
        more = scalar.directions, scalar.value_upstream, tangents
        gradients = self._run_backward(schedule, x, params, upstream, kept, wanted, seed, more)
        return *gradients, tangents

    @cached_property
    def _differentiable_chunk(self) -> int:
        """All passes that share features must cut a batch alike."""
        planner = partial(passes.backward, upstream_dtype=torch.float32, wanted=(True, True))
        return largest_chunk(self.spec, self.dtype, self.gpu, planner)

    def _schedule(
        self, plan: Callable[..., list[Launch]], records: bool, has_slopes: bool, *arguments: object
    ) -> Schedule:
        key = plan, records, has_slopes, arguments
        schedule = self._schedules.get(key)
        if schedule is None:

            def planner(work: Workspace) -> list[Launch]:
                work.keeps_activations, work.has_slopes = records, has_slopes
                return plan(work, *arguments)

            chunk = self._differentiable_chunk
            schedule = Schedule(self.spec, self.dtype, self.gpu, planner, chunk)
            self._schedules[key] = schedule
        return schedule

    def _run_backward(
        self,
        schedule: Schedule,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        kept: Sequence[Tensor],
        wanted: Sequence[bool],
        seed: Seed,
        more: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
    ) -> tuple[Tensor | None, Tensor | None]:
        """`more` is the directions, the upstream gradient's tangents, and a place for results."""
        dL_dx = torch.empty_like(x) if wanted[0] else None
        dL_dparams = torch.empty_like(params) if wanted[1] else None
        n, chunk = x.shape[0], schedule.chunk
        if not n:
            return dL_dx, None if dL_dparams is None else dL_dparams.zero_()
        whole = x, upstream, dL_dx, *more
        if n <= chunk:
            block = kept[0] if kept else None
            self._backward_chunk(schedule, n, params, dL_dparams, block, seed, 0, whole)
            return dL_dx, dL_dparams
        for i, first in enumerate(range(0, n, chunk)):
            parts = [None if each is None else each[first : first + chunk] for each in whole]
            size, block = min(n - first, chunk), kept[i] if kept else None
            own_seed = chunk_seed(seed, first)
            self._backward_chunk(schedule, size, params, dL_dparams, block, own_seed, i, parts)
        return dL_dx, dL_dparams

    def _new_outputs(self, x: Tensor, n: int, dtype: torch.dtype) -> Tensor:
        empty = self._empties.get(dtype)  # its `new_empty` needs no keywords, which halves the cost
        if empty is None:
            empty = self._empties[dtype] = torch.empty(0, dtype=dtype, device=x.device)
        return empty.new_empty(n, self.spec.n_outputs)

    def _infer_chunk(
        self, schedule: Schedule, n: int, x: Tensor, params: Tensor, outputs: Tensor
    ) -> None:
        plan, scratch_bytes, _ = schedule[n]
        self.gpu.run_with_scratch(
            plan, scratch_bytes, x.data_ptr(), n, params.data_ptr(), outputs.data_ptr()
        )

    def _forward_chunk(
        self, schedule: Schedule, n: int, x: Tensor, params: Tensor, outputs: Tensor
    ) -> Tensor:
        """Returns the block that it keeps."""
        plan, scratch_bytes, n_kept_floats = schedule[n]
        block = x.new_empty(n_kept_floats)
        start = block.data_ptr()
        self.gpu.run_with_scratch(
            plan,
            scratch_bytes,
            x.data_ptr(),
            n,
            params.data_ptr(),
            outputs.data_ptr(),
            start,
            0,
            0,
            start + 4 * n_kept_floats,
        )
        return block

    def _backward_chunk(
        self,
        schedule: Schedule,
        n: int,
        params: Tensor,
        dL_dparams: Tensor | None,
        block: Tensor | None,
        seed: Seed,
        index: int,
        parts: Sequence[Any],
    ) -> None:
        x, upstream, dL_dx, directions, tangents, results = parts
        plan, scratch_bytes, _ = schedule[n]
        placed_seed = seed_on_device(self.spec, seed, x)
        start, n_bytes = (0, 0) if block is None else (block.data_ptr(), block.nbytes)
        self.gpu.run_with_scratch(
            plan,
            scratch_bytes,
            x.data_ptr(),
            n,
            params.data_ptr(),
            upstream.data_ptr(),
            start,
            address_of(placed_seed),
            0 if dL_dx is None else dL_dx.data_ptr(),
            start + n_bytes,
            0 if directions is None else directions.data_ptr(),
            0 if tangents is None else tangents.data_ptr(),
            0 if dL_dparams is None else dL_dparams.data_ptr(),
            index,
            0 if results is None else results.data_ptr(),
        )


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
