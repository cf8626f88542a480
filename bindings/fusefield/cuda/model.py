"""Runs a model's passes on tensors: plans by batch size, scratch memory, and chunks.

Tensors arrive checked, contiguous and aligned. Large batches go through in chunks, which bounds
the scratch memory and keeps offsets within a chunk to 32 bits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusefield.cuda import grid_gradient, mlp, passes
from fusefield.cuda.device import Device, Plan
from fusefield.cuda.launch import CUDA_TYPES, Launch, ceil_div
from fusefield.cuda.workspace import Workspace
from fusefield.optimizers import Rule
from fusefield.reference.grid import SAMPLE_SALT
from fusefield.specs.loss import LossSpec
from fusefield.specs.model import ModelSpec

MAX_SCRATCH_BYTES = 900 * 2**20
_MAX_ELEMENTS = 2**30
_MIN_CAPACITY = 64


def missing_kernel(spec: ModelSpec, dtype: torch.dtype) -> str | None:
    """What keeps this model from running on kernels, if anything."""
    if dtype not in CUDA_TYPES:
        return str(dtype)
    if spec.network and dtype is not torch.float16:
        return f"a network in {dtype}"
    if spec.network and not mlp.can_fuse(spec.network):
        return f"{spec.network.n_hidden_layers} hidden layers of {spec.network.n_neurons} neurons"
    return None if spec.encoding.width else "an encoding without outputs"


def capacity_for(n_samples: int) -> int:
    """Rounds up by a quarter at most, so that changing batch sizes need few plans."""
    step = max(1 << (n_samples - 1).bit_length() >> 3, _MIN_CAPACITY)
    return -(-n_samples // step) * step


class _Pass(NamedTuple):
    plan: Plan
    scratch_bytes: int
    feature_bytes: int


def _forward_in_scratch(work: Workspace, output_dtype: torch.dtype) -> list[Launch]:
    work.features = work.allocate(work.feature_bytes)
    return passes.forward(work, output_dtype)


class ModelKernels:
    def __init__(self, spec: ModelSpec, dtype: torch.dtype, gpu: Device) -> None:
        self.spec = spec
        self.dtype = dtype
        self._gpu = gpu
        self._passes: dict[tuple[Any, ...], _Pass] = {}
        self._chunk = self._largest_chunk()
        # A backward pass runs the network again, and a product needs its factors.
        self._needs_features = bool(spec.grids) and (
            spec.network is not None or passes.encoding.grid_columns(spec.encoding) is None
        )

    def forward(
        self, x: Tensor, params: Tensor, output_dtype: torch.dtype, keep_features: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The outputs, and what `backward` needs if `keep_features`."""
        n, n_outputs, chunk = x.shape[0], self.spec.n_outputs, self._chunk
        outputs = x.new_empty((n, n_outputs), dtype=output_dtype)
        if not n:
            return outputs, None
        keep = keep_features and self._needs_features
        planner = passes.forward if keep else _forward_in_scratch
        plan, scratch_bytes, feature_bytes = self._pass(n, planner, output_dtype)
        scratch = _allocate(x, scratch_bytes)
        features = _allocate(x, feature_bytes * ceil_div(n, chunk)) if keep else None
        for first in range(0, n, chunk):
            self._gpu.run(
                plan,
                x.data_ptr() + 4 * self.spec.n_inputs * first,
                min(n - first, chunk),
                params.data_ptr(),
                _address(scratch),
                _address(features, first // chunk * feature_bytes),
                outputs.data_ptr() + output_dtype.itemsize * n_outputs * first,
            )
        return outputs, features

    def backward(
        self,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        features: Tensor | None,
        wanted: tuple[bool, bool],
        seed: int,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The gradients of `x` and `params`, each if `wanted`."""
        n, spec, chunk = x.shape[0], self.spec, self._chunk
        input_gradient = torch.empty_like(x) if wanted[0] else None
        gradient = torch.empty_like(params) if wanted[1] else None
        if not n:
            return input_gradient, None if gradient is None else gradient.zero_()
        plan, scratch_bytes, feature_bytes = self._pass(n, passes.backward, upstream.dtype, *wanted)
        scratch = _allocate(x, scratch_bytes)
        for first in range(0, n, chunk):
            input_offset = 4 * spec.n_inputs * first
            self._gpu.run(
                plan,
                x.data_ptr() + input_offset,
                min(n - first, chunk),
                params.data_ptr(),
                _address(scratch),
                _address(features, first // chunk * feature_bytes),
                upstream.data_ptr() + upstream.element_size() * spec.n_outputs * first,
                seed + first * SAMPLE_SALT % 2**32,
                _address(input_gradient, input_offset),
                *(0, n, 0),
                _address(gradient),
                first,
            )
        return input_gradient, gradient

    def train(
        self,
        x: Tensor,
        targets: Tensor,
        pdf: Tensor | None,
        params: Tensor,
        loss_spec: LossSpec,
        rule: Rule,
        seed: int,
    ) -> Tensor:
        """One step on a batch that is not empty. Returns the loss."""
        n, spec, chunk = x.shape[0], self.spec, self._chunk
        loss = x.new_empty(())

        def run(ready: _Pass, scratch: Tensor | None, first: int, *sink: int) -> None:
            target_offset = 4 * spec.n_outputs * first
            self._gpu.run(
                ready.plan,
                x.data_ptr() + 4 * spec.n_inputs * first,
                min(n - first, chunk),
                params.data_ptr(),
                _address(scratch),
                0,
                targets.data_ptr() + target_offset,
                seed + first * SAMPLE_SALT % 2**32,
                0,
                _address(pdf, target_offset),
                n,
                loss.data_ptr(),
                *sink,
            )

        def run_with_adam(adam: Any) -> None:
            ready = self._pass(n, passes.train, loss_spec, adam.spec)
            run(ready, _allocate(x, ready.scratch_bytes), 0, *adam.pointers())

        if n <= chunk and rule.accepts_deferred_gradient:
            rule.step(params, run_with_adam)
            return loss
        ready = self._pass(n, passes.train, loss_spec, None)
        scratch, gradient = _allocate(x, ready.scratch_bytes), torch.empty_like(params)
        for first in range(0, n, chunk):
            run(ready, scratch, first, gradient.data_ptr(), first)
        rule.step(params.detach(), gradient)
        return loss

    def _pass(
        self, n_samples: int, planner: Callable[..., list[Launch]], *options: object
    ) -> _Pass:
        capacity = capacity_for(min(n_samples, self._chunk))
        key = capacity, planner, options
        ready = self._passes.get(key)
        if ready is None:
            work = Workspace(self.spec, self.dtype, self._gpu.limits, capacity)
            plan = self._gpu.plan(planner(work, *options))
            ready = self._passes[key] = _Pass(plan, work.scratch_bytes, work.feature_bytes)
        return ready

    def _largest_chunk(self) -> int:
        spec = self.spec
        widest = max(spec.n_inputs, spec.encoding.width, spec.n_outputs)
        chunk = 1 << (_MAX_ELEMENTS // widest).bit_length() - 1
        if spec.grids:
            chunk = min(chunk, grid_gradient.MAX_SAMPLES)
        while chunk > _MIN_CAPACITY:
            work = Workspace(spec, self.dtype, self._gpu.limits, chunk)
            passes.backward(work, torch.float32, wants_inputs=True, wants_params=True)
            if work.scratch_bytes + work.feature_bytes <= MAX_SCRATCH_BYTES:
                break
            chunk //= 2
        return chunk


def _allocate(like: Tensor, n_bytes: int) -> Tensor | None:
    return like.new_empty(n_bytes // 4) if n_bytes else None


def _address(tensor: Tensor | None, offset: int = 0) -> int:
    return 0 if tensor is None else tensor.data_ptr() + offset
