"""Launches for the optimizers' steps.

Slot 0 points at the flag that enables the step, or is null. The later slots are the tensors of the
function with the same name in reference/optimizer.py, in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusefield.cuda.device import Device, Plan
from fusefield.cuda.launch import (
    NULL,
    Argument,
    Int64,
    Launch,
    Limits,
    Slot,
    Struct,
    ceil_div,
    template,
)
from fusefield.cuda.updates.adam import (
    adam_arguments,
    adam_type,
    beta_argument,
    decay_argument,
    moments_arguments,
)
from fusefield.reference.loss_scale import LossScaleRule
from fusefield.specs import optimizer as specs
from fusefield.specs.param_layout import ParamLayout

NOVOGRAD_MAX_BLOCKS = 1024

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 16
_ENABLED = Slot(0)
_MOMENTS = "params", "gradient", "n_steps", "rate", "first_moments", "second_moments"


@dataclass(frozen=True)
class Work:
    """What a step's launches depend on, besides its spec."""

    layout: ParamLayout
    limits: Limits
    width: int  # the floats in one access: 4, or 1 if a vector is not aligned for that
    slots: tuple[Slot, ...]

    def named(self, *names: str) -> Struct:
        return dict(zip(names, self.slots, strict=True))

    def for_each_param(self, functor: str, step: Struct) -> Launch:
        n_params = self.layout.n_params
        most = self.limits.n_multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        blocks = max(1, min(ceil_div(n_params, self.width * _THREADS), most))
        kernel = template("ForEachParam", functor, self.width)
        arguments: Struct = dict(enabled=_ENABLED, n_params=Int64(n_params), step=step)
        return Launch("optimizer", kernel, (blocks, 1), _THREADS, arguments)


Launches = Callable[[Any, Work], list[Launch]]


class UpdateKernels:
    """Runs one of the functions below, on `vectors` of any alignment and aligned `state`."""

    def __init__(self, launches: Launches, spec: object, layout: ParamLayout) -> None:
        self._launches, self._spec, self._layout = launches, spec, layout
        self._plans: dict[tuple[Device, int], Plan] = {}

    def __call__(
        self, gpu: Device, enabled: Tensor | None, vectors: Sequence[Tensor], *state: Tensor
    ) -> bool:
        pointers = list(map(Tensor.data_ptr, vectors))
        width = 1 if math.gcd(16, *pointers) < 16 else 4
        pointers += map(Tensor.data_ptr, state)
        plan = self._plans.get((gpu, width))
        if plan is None:
            slots = tuple(Slot(1 + i) for i in range(len(pointers)))
            launches = self._launches(self._spec, Work(self._layout, gpu.limits, width, slots))
            plan = self._plans[gpu, width] = gpu.plan(launches)
        gpu.run(plan, 0 if enabled is None else enabled.data_ptr(), *pointers)
        return True  # only the GPU knows whether the step was enabled


def _once(functor: str, step: Struct, enabled: Argument = _ENABLED) -> Launch:
    kernel = template("ForEachParam", functor, 1)
    return Launch("optimizer", kernel, (1, 1), 32, dict(enabled=enabled, n_params=NULL, step=step))


def _count(n_steps: Argument) -> Launch:
    return _once("CountStep", dict(n_steps=n_steps))


def adam(spec: specs.AdamSpec, work: Work) -> list[Launch]:
    params, gradient, *state = work.slots
    args, n_matrix_params = adam_arguments(spec, params, state), Int64(work.layout.n_matrix_params)
    update = work.for_each_param(
        template("AdamStep", adam_type(spec), not spec.adabound),
        dict(args=args, gradient=gradient, n_matrix_params=n_matrix_params),
    )
    return [update, _count(args["n_steps"])] if spec.adabound else [update]


def sgd(spec: specs.SgdSpec, work: Work) -> list[Launch]:
    tensors = work.named("params", "gradient", "n_steps", "rate")
    return [work.for_each_param("SgdStep", dict(tensors, l2_reg=spec.l2_reg))]


def novograd(spec: specs.NovogradSpec, work: Work) -> list[Launch]:
    sizes, tensors = work.layout.layer_sizes, work.named(*_MOMENTS, "layer_bounds", "shares")
    n_shares = max(1, min(ceil_div(max(sizes), 4 * _THREADS), NOVOGRAD_MAX_BLOCKS))
    constants = dict(n_shares=n_shares, **moments_arguments(spec), decay=decay_argument(spec))
    arguments = dict(enabled=_ENABLED, **tensors, **constants)

    def per_layer(kernel: str, blocks: int) -> Launch:
        shared_bytes = 4 * _THREADS // 32
        return Launch("novograd", kernel, (blocks, len(sizes)), _THREADS, arguments, shared_bytes)

    return [
        per_layer("SumSquaredGradients", n_shares),
        per_layer("UpdateLayerMoments", 1),
        per_layer("ApplyNovograd", n_shares),
        _count(tensors["n_steps"]),
    ]


def shampoo_moments(spec: specs.ShampooSpec, work: Work) -> list[Launch]:
    step = dict(
        work.named(*_MOMENTS, "directions"), n_matrix_params=Int64(work.layout.n_matrix_params)
    )
    step |= dict(moments_arguments(spec), l2_reg=spec.l2_reg, decay=decay_argument(spec))
    return [work.for_each_param("ShampooMoments", step), _count(step["n_steps"])]


def ema(spec: specs.EmaSpec, work: Work) -> list[Launch]:
    step = dict(work.named("params", "n_steps", "average"), decay=beta_argument(spec.decay))
    return [work.for_each_param("EmaStep", step)]


def ring_stride(n_params: int) -> int:
    """Every vector in Average's ring is aligned for wide accesses."""
    return 4 * ceil_div(n_params, 4)


def average(spec: specs.AverageSpec, work: Work) -> list[Launch]:
    tensors, stride = (
        work.named("params", "n_steps", "average", "ring"),
        ring_stride(work.layout.n_params),
    )
    step = dict(tensors, ring_stride=Int64(stride), n_samples=Int64(spec.n_samples))
    return [work.for_each_param("AverageStep", step)]


def lookahead(spec: specs.LookaheadSpec, work: Work) -> list[Launch]:
    step = dict(
        work.named("params", "n_steps", "slow"), period=Int64(spec.n_steps), alpha=spec.alpha
    )
    return [work.for_each_param("LookaheadStep", step)]


def batched(spec: specs.BatchedSpec, work: Work) -> list[Launch]:
    gradient, n_steps, mean, is_complete = work.slots
    period = Int64(spec.batch_size_multiplier)
    add: Struct = dict(gradient=gradient, n_steps=n_steps, mean=mean, period=period)
    count: Struct = dict(enabled=_ENABLED, n_steps=n_steps, is_complete=is_complete, period=period)
    return [work.for_each_param("AccumulateGradient", add), _once("CountAccumulated", count, NULL)]


def exponential_decay(spec: specs.ExponentialDecaySpec, work: Work) -> list[Launch]:
    step = dict(_decaying(spec, *work.slots), base=spec.decay_base)
    return [_once(template("DecayRates", len(work.slots) - 2), step)]


def undo_decay(spec: specs.ExponentialDecaySpec, work: Work) -> list[Launch]:
    was_taken, *others = work.slots
    step = dict(_decaying(spec, *others), was_taken=was_taken)
    return [_once(template("UndoDecay", len(others) - 2), step)]


def _decaying(
    spec: specs.ExponentialDecaySpec, n_steps: Slot, earlier: Slot, *rates: Slot
) -> Struct:
    start, interval, end = map(Int64, (spec.decay_start, spec.decay_interval, spec.decay_end))
    schedule: Struct = dict(n_steps=n_steps, start=start, interval=interval, end=end)
    return dict(schedule=schedule, earlier=earlier, rates=rates)


def judge_step(spec: None, work: Work) -> list[Launch]:
    gradient, loss, found, status = work.slots
    find = work.for_each_param("FindNonFinite", dict(gradient=gradient, found=found))
    judge = _once("JudgeStep", dict(loss=loss, found=found, status=status))
    return [find, judge] if work.layout.n_params else [judge]


def choose_factor(spec: None, work: Work) -> list[Launch]:
    return [_once("ChooseFactor", work.named("loss", "found", "wanted", "factor"))]


def adapt_loss_scale(spec: LossScaleRule, work: Work) -> list[Launch]:
    step = dict(work.named("loss", "status", "scale"), steps_to_grow=float(spec.steps_to_grow))
    return [_once("AdaptLossScale", dict(step, least_share=spec.least_share))]
