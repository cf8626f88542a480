"""Launches of src/kernels/loss.cu."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fusefield.cuda.device import Device, Plan
from fusefield.cuda.launch import CUDA_TYPES, Launch, Slot, Struct, ceil_div, template
from fusefield.specs.loss import LossSpec

_THREADS = 256
_SHARED_BYTES = 4 * _THREADS // 32
_ELEMENTS_PER_BLOCK = 4 * _THREADS
_MAX_BLOCKS = 1024


def loss_type(spec: LossSpec) -> str:
    """The struct in losses.cuh."""
    return f"{spec.otype}Loss"


def loss_launches(spec: LossSpec, dtype: torch.dtype, n_blocks: int) -> list[Launch]:
    names = "prediction", "target", "pdf", "gradient", "shares", "n_elements", "width"
    arguments: Struct = {name: Slot(i) for i, name in enumerate(names)}
    of_sum = dict(shares=arguments["shares"], loss=Slot(len(names)), n_shares=n_blocks)
    evaluate = template("EvaluateLoss", loss_type(spec), CUDA_TYPES[dtype])
    return [
        Launch("loss", evaluate, (n_blocks, 1), _THREADS, arguments, _SHARED_BYTES),
        Launch("loss", "AddLossShares", (1, 1), _THREADS, of_sum, _SHARED_BYTES),
    ]


@functools.lru_cache(maxsize=256)
def _plan(gpu: Device, spec: LossSpec, dtype: torch.dtype, n_blocks: int) -> Plan:
    return gpu.plan(loss_launches(spec, dtype, n_blocks))


def value_and_gradient(
    gpu: Device, spec: LossSpec, prediction: Tensor, target: Tensor, pdf: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For tensors of one shape that are not empty."""
    if prediction.dtype is not torch.float16:
        prediction = prediction.float()
    prediction, target = prediction.contiguous(), target.float().contiguous()
    pdf = None if pdf is None else pdf.float().contiguous()
    n_elements = prediction.numel()
    # Powers of two keep the plans few when the batch size changes.
    wanted_blocks = ceil_div(n_elements, _ELEMENTS_PER_BLOCK)
    n_blocks = min(1 << (wanted_blocks - 1).bit_length(), _MAX_BLOCKS)
    gradient = target.new_empty(target.shape)
    shares, loss = target.new_empty(n_blocks), target.new_empty(())
    gpu.run(
        _plan(gpu, spec, prediction.dtype, n_blocks),
        prediction.data_ptr(),
        target.data_ptr(),
        0 if pdf is None else pdf.data_ptr(),
        gradient.data_ptr(),
        shares.data_ptr(),
        n_elements,
        prediction.shape[-1],
        loss.data_ptr(),
    )
    return loss, gradient
