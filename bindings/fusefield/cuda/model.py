"""Runs a model's passes on tensors that are already checked, contiguous and aligned.

Large batches go through in chunks, which bounds the scratch memory. A small batch takes less time
on the GPU than in Python, so the way for a single chunk is kept short.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from fusefield.cuda import mlp, passes
from fusefield.cuda.device import Device
from fusefield.cuda.encoding import grid_columns
from fusefield.cuda.launch import CUDA_TYPES, Limits
from fusefield.cuda.schedule import Planner, Schedule, largest_chunk
from fusefield.errors import KernelError
from fusefield.kernels import Kernels
from fusefield.reference.grid import SAMPLE_SALT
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


def chunk_seed(seed: int, first_sample: int) -> int:
    """The seed with which a chunk draws what the whole batch would have drawn."""
    return (seed + first_sample * SAMPLE_SALT) % 2**32


class ModelKernels(Kernels):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        self.spec = spec
        self.dtype = dtype
        self.gpu = gpu
        self._schedules: dict[object, Schedule] = {}
        # A backward pass runs the network again, and a product needs its factors.
        self._needs_features = bool(spec.grids) and (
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
        outputs = _empty(x.device, output_dtype).new_empty((n, self.spec.n_outputs))
        schedule = self._schedules.get(output_dtype)
        if schedule is None:
            schedule = self._add(output_dtype, partial(passes.infer, output_dtype=output_dtype))
        if n > schedule.chunk:
            for parts in zip(x.split(schedule.chunk), outputs.split(schedule.chunk), strict=True):
                self._run_forward(schedule, *parts, params, 0)
        elif n:
            self._run_forward(schedule, x, outputs, params, 0)
        return outputs

    def forward(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, for_inputs: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """The outputs, and for each chunk what `backward` will need, if anything."""
        n = x.shape[0]
        records = n <= self._max_recorded_samples
        if not (n and (self._needs_features or records)):
            return self.infer(x, params, output_dtype), []
        outputs = _empty(x.device, output_dtype).new_empty((n, self.spec.n_outputs))
        key = "forward", output_dtype, records
        schedule = self._schedules.get(key)
        if schedule is None:
            planner = partial(passes.forward, output_dtype=output_dtype)
            schedule = self._add_differentiable(key, planner, records)
        features = []
        for x_part, outputs_part in _chunks(schedule.chunk, x, outputs):
            features.append(x.new_empty(schedule[x_part.shape[0]].n_feature_floats))
            self._run_forward(schedule, x_part, outputs_part, params, features[-1].data_ptr())
        return outputs, features

    def backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        features: Sequence[Tensor],
        wanted: tuple[bool, bool],
        seed: int,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of `x` and `params`, each if `wanted`."""
        dL_dx = torch.empty_like(x) if wanted[0] else None
        dL_dparams = torch.empty_like(params) if wanted[1] else None
        if not x.shape[0]:
            return dL_dx, None if dL_dparams is None else dL_dparams.zero_()
        records = x.shape[0] <= self._max_recorded_samples
        key = upstream.dtype, wanted, records
        schedule = self._schedules.get(key)
        if schedule is None:
            planner = partial(passes.backward, upstream_dtype=upstream.dtype, wanted=wanted)
            schedule = self._add_differentiable(key, planner, records)
        chunks = _chunks(schedule.chunk, x, upstream, x if dL_dx is None else dL_dx)
        for i, (x_part, upstream_part, dL_dx_part) in enumerate(chunks):
            n = x_part.shape[0]
            plan, scratch_bytes, _ = schedule[n]
            self.gpu.run_with_scratch(
                plan,
                scratch_bytes,
                x_part.data_ptr(),
                n,
                params.data_ptr(),
                upstream_part.data_ptr(),
                features[i].data_ptr() if features else 0,
                chunk_seed(seed, i * schedule.chunk),
                0 if dL_dx is None else dL_dx_part.data_ptr(),
                *(0, 0, 0),  # what a loss would need
                0 if dL_dparams is None else dL_dparams.data_ptr(),
                i,
            )
        return dL_dx, dL_dparams

    @cached_property
    def _differentiable_chunk(self) -> int:
        """Forward and backward passes share features, so they must cut a batch alike."""
        planner = partial(passes.backward, upstream_dtype=torch.float32, wanted=(True, True))
        return largest_chunk(self.spec, self.dtype, self.gpu, planner)

    def _add_differentiable(self, key: object, planner: Planner, records: bool) -> Schedule:
        if records:
            planner = partial(passes.keeping_activations, planner=planner)
        return self._add(key, planner, self._differentiable_chunk)

    def _add(self, key: object, planner: Planner, chunk: int = 0) -> Schedule:
        self._schedules[key] = Schedule(self.spec, self.dtype, self.gpu, planner, chunk)
        return self._schedules[key]

    def _run_forward(
        self, schedule: Schedule, x: Tensor, outputs: Tensor, params: Tensor, features: int
    ) -> None:
        n = x.shape[0]
        plan, scratch_bytes, _ = schedule[n]
        self.gpu.run_with_scratch(
            plan, scratch_bytes, x.data_ptr(), n, params.data_ptr(), outputs.data_ptr(), features
        )


@cache
def _empty(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Its `new_empty` needs no keywords, which halves the cost."""
    return torch.empty(0, dtype=dtype, device=device)


def _chunks(size: int, *tensors: Tensor) -> Sequence[tuple[Tensor, ...]]:
    if tensors[0].shape[0] <= size:
        return (tensors,)
    return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))
