"""Runs a model's passes on tensors that are already checked, contiguous and aligned.

Large batches go through in chunks, which bounds the scratch memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from fusefield.base.tensors import address_of, in_chunks
from fusefield.cuda.device import Device
from fusefield.cuda.encodings.splines import with_products
from fusefield.cuda.encodings.tree import grid_columns
from fusefield.cuda.fused import mlp, passes
from fusefield.cuda.fused.counted import CountingKernels, counting
from fusefield.cuda.fused.step import FusedStep
from fusefield.cuda.jets import JetKernels
from fusefield.cuda.launch import CUDA_TYPES, Limits
from fusefield.cuda.planning.schedule import Schedule, Schedules, largest_chunk
from fusefield.cuda.planning.seeds import seed_on_device
from fusefield.cuda.planning.slots import Values
from fusefield.errors import KernelError
from fusefield.kernels import AdamStep, SecondOrder, TrainingStep
from fusefield.reference.grid import Seed
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec
from fusefield.specs.optimizer import AdamSpec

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


class FusedKernels(CountingKernels):
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        self.spec, self.dtype, self._gpu = spec, dtype, gpu
        self._planned = with_products(spec), dtype, gpu
        self._inference = Schedules(*self._planned)
        self.jet_passes = cache(partial(JetKernels, spec, dtype, gpu))
        self._empties: dict[torch.dtype, Tensor] = {}
        # A backward pass runs the network again, and a product needs its factors.
        self._needs_features = bool(spec.grids) and (
            spec.network is not None or grid_columns(self._planned[0].encoding) is None
        )

    def infer(self, x: Tensor, params: Tensor, output_dtype: torch.dtype) -> Tensor:
        n, schedule = x.shape[0], self._inference[passes.infer, output_dtype]
        outputs = self._new_outputs(x, n, output_dtype)
        # The loop would be a tenth of a small batch's time.
        if 0 < n <= schedule.chunk and self.count is None:
            schedule.run(Values(x.data_ptr(), n, params.data_ptr(), outputs.data_ptr()))
            return outputs
        for first, n, (rows, results) in in_chunks(schedule.chunk, x, outputs):
            tensors = params.data_ptr(), results.data_ptr()
            schedule.run(Values(rows.data_ptr(), n, *tensors, **self._place(first)))
        self._clear_beyond_count(outputs)
        return outputs

    def forward(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, for_inputs: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """It keeps one block for each chunk."""
        records, has_slopes = self._records(x), for_inputs and bool(self.spec.grids)
        if not (self._needs_features or records or has_slopes):
            return self.infer(x, params, output_dtype), []
        outputs, kept = self._new_outputs(x, x.shape[0], output_dtype), []
        schedule = self._schedules[passes.forward, output_dtype, records, has_slopes]
        for first, n, (rows, results) in in_chunks(schedule.chunk, x, outputs):
            kept.append(x.new_empty(schedule[n].n_kept_floats))
            tensors = params.data_ptr(), results.data_ptr(), *_bounds(kept[-1])
            schedule.run(Values(rows.data_ptr(), n, *tensors, **self._place(first)))
        self._clear_beyond_count(outputs)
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
        schedule = self._schedules[passes.backward, upstream.dtype, wanted, self._records(x)]
        return self._run_backward(schedule, x, params, kept, wanted, seed, upstream)

    @property
    def max_adam_samples(self) -> int:
        return self._schedules.chunk if self.spec.network and self.spec.grids else 0

    def backward_with_adam(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        kept: Sequence[Tensor],
        seed: Seed,
        step: AdamStep,
    ) -> None:
        options = upstream.dtype, step.adam.spec, self._records(x)
        own_seed, no_loss = seed_on_device(self.spec, seed, 0, x), x.new_empty(())
        start, end = _bounds(kept[0])
        values = Values(
            x.data_ptr(),
            x.shape[0],
            params.data_ptr(),
            kept=start,
            end_of_kept=end,
            seed=address_of(own_seed),
            upstream=upstream.data_ptr(),
            loss=no_loss.data_ptr(),
            step_status=step.status.data_ptr(),
            upstream_factor=step.factor.data_ptr(),
            **self._place(0),
        )
        self._schedules[(passes.backward_with_adam, *options)].run(values, step.adam.addresses)

    def value_and_gradient(
        self, x: Tensor, params: Tensor, upstream: Tensor
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        if self.spec.network is None or self._records(x):
            return super().value_and_gradient(x, params, upstream)
        schedule = self._schedules[passes.value_and_gradient, upstream.dtype]
        outputs = torch.empty_like(upstream)
        kept = [x.new_empty(schedule[n].n_kept_floats) for _, n, _ in in_chunks(schedule.chunk, x)]
        dL_dx, _ = self._run_backward(
            schedule, x, params, kept, (True, False), 0, upstream, outputs=outputs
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
        schedule = self._schedules[passes.second_order, scalar.upstream.dtype, wanted]
        tangents = x.new_empty(scalar.upstream.shape) if wanted[2] else None
        return *self._run_backward(
            schedule, x, params, kept, wanted, seed, *scalar, tangents
        ), tangents

    def training_step(self, loss: LossSpec, adam: AdamSpec | None) -> TrainingStep | None:
        return FusedStep(*self._planned, loss, adam) if self.spec.network else None

    @cached_property
    def _schedules(self) -> Schedules:
        """All passes that share features must cut a batch alike."""
        planner = partial(passes.backward, upstream_dtype=torch.float32, wanted=(True, True))
        return Schedules(*self._planned, largest_chunk(*self._planned, planner))

    @cached_property
    def _counting(self) -> FusedKernels:
        twin = FusedKernels(self.spec, self.dtype, self._gpu)
        twin._inference = Schedules(*self._planned, adapt=counting)
        twin._schedules = Schedules(*self._planned, self._schedules.chunk, counting)
        return twin

    def _place(self, first: int) -> dict[str, int]:
        return dict(first_sample=first, count=address_of(self.count))

    @cached_property
    def _max_recorded_samples(self) -> int:
        network = self.spec.network
        n_bytes = mlp.recorded_bytes(network, self._gpu.limits) if network else 0
        return MAX_RECORDED_BYTES // n_bytes if n_bytes else 0

    def _records(self, x: Tensor) -> bool:
        """Whether activations are kept for the backward pass, and not computed again."""
        return 0 < x.shape[0] <= self._max_recorded_samples

    def _run_backward(
        self,
        schedule: Schedule,
        x: Tensor,
        params: Tensor,
        kept: Sequence[Tensor],
        wanted: Sequence[bool],
        seed: Seed,
        upstream: Tensor,
        directions: Tensor | None = None,
        value_upstream: Tensor | None = None,
        output_tangents: Tensor | None = None,
        outputs: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        dL_dx = torch.empty_like(x) if wanted[0] else None
        dL_dparams = torch.empty_like(params) if wanted[1] else None
        if not x.shape[0] and dL_dparams is not None:
            dL_dparams.zero_()
        rows = upstream, dL_dx, directions, value_upstream, output_tangents, outputs
        for first, n, (inputs, *parts) in in_chunks(schedule.chunk, x, *rows):
            start, end = _bounds(kept[first // schedule.chunk]) if kept else (0, 0)
            own_seed = seed_on_device(self.spec, seed, first, x)
            given, of_inputs, along, of_values, tangents, results = map(address_of, parts)
            values = Values(
                inputs.data_ptr(),
                n,
                params.data_ptr(),
                outputs=results,
                kept=start,
                end_of_kept=end,
                seed=address_of(own_seed),
                upstream=given,
                input_gradient=of_inputs,
                gradient=address_of(dL_dparams),
                directions=along,
                value_upstream=of_values,
                output_tangents=tangents,
                **self._place(first),
            )
            schedule.run(values)
        self._clear_beyond_count(dL_dx, output_tangents, outputs)
        return dL_dx, dL_dparams

    def _new_outputs(self, x: Tensor, n: int, dtype: torch.dtype) -> Tensor:
        empty = self._empties.get(dtype)  # its `new_empty` needs no keywords, which halves the cost
        if empty is None:
            empty = self._empties[dtype] = torch.empty(0, dtype=dtype, device=x.device)
        return empty.new_empty(n, self.spec.n_outputs)


def _bounds(block: Tensor) -> tuple[int, int]:
    start = block.data_ptr()
    return start, start + block.nbytes
