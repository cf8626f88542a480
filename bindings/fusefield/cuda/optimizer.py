"""Launches for the optimizers' steps.

Slot 0 points at the flag that enables the step, or is null. The later slots are the tensors of the
function with the same name in reference/optimizer.py, in order.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusefield.cuda.adam import adam_arguments, adam_type, beta_arguments
from fusefield.cuda.launch import NULL, Argument, Int64, Launch, Limits, Slot, ceil_div, template
from fusefield.specs import optimizer as specs
from fusefield.specs.param_layout import ParamLayout

NOVOGRAD_MAX_BLOCKS = 1024

_THREADS = 256
_BLOCKS_PER_MULTIPROCESSOR = 16
_ENABLED = Slot(0)


@dataclass(frozen=True)
class Work:
    """What a step's launches depend on, besides its spec."""

    layout: ParamLayout
    limits: Limits
    width: int  # the floats in one access: 4, or 1 if a vector is not aligned for that
    n_tensors: int

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(Slot(1 + i) for i in range(self.n_tensors))

    def for_each_param(self, functor: str, *members: Argument) -> Launch:
        n_params = self.layout.n_params
        most = self.limits.n_multiprocessors * _BLOCKS_PER_MULTIPROCESSOR
        blocks = max(1, min(ceil_div(n_params, self.width * _THREADS), most))
        kernel = template("ForEachParam", functor, self.width)
        arguments = (_ENABLED, Int64(n_params), members)
        return Launch("optimizer", kernel, (blocks, 1), _THREADS, arguments)


def _once(functor: str, *members: Argument, enabled: Argument = _ENABLED) -> Launch:
    kernel = template("ForEachParam", functor, 1)
    return Launch("optimizer", kernel, (1, 1), 32, (enabled, Int64(0), members))


def _moments_arguments(spec: specs.MomentsSpec) -> tuple[Argument, ...]:
    return beta_arguments(spec.beta1), beta_arguments(spec.beta2), spec.epsilon


def _decay_arguments(spec: specs.MomentsSpec) -> Argument:
    return spec.decay.relative, spec.decay.absolute


def adam(spec: specs.AdamSpec, work: Work) -> list[Launch]:
    params, gradient, n_steps, *_ = work.slots
    update = work.for_each_param(
        template("AdamStep", adam_type(spec), not spec.adabound),
        adam_arguments(spec, params, n_steps.index),
        gradient,
        Int64(work.layout.n_matrix_params),
    )
    return [update, _once("CountStep", n_steps)] if spec.adabound else [update]


def sgd(spec: specs.SgdSpec, work: Work) -> list[Launch]:
    return [work.for_each_param("SgdStep", *work.slots, spec.l2_reg)]


def novograd(spec: specs.NovogradSpec, work: Work) -> list[Launch]:
    sizes = work.layout.layer_sizes
    n_shares = max(1, min(ceil_div(max(sizes), 4 * _THREADS), NOVOGRAD_MAX_BLOCKS))
    arguments = (_ENABLED, *work.slots, n_shares, *_moments_arguments(spec), _decay_arguments(spec))

    def per_layer(kernel: str, blocks: int) -> Launch:
        shared_bytes = 4 * _THREADS // 32
        return Launch("novograd", kernel, (blocks, len(sizes)), _THREADS, arguments, shared_bytes)

    _, _, n_steps, *_ = work.slots
    return [
        per_layer("SumSquaredGradients", n_shares),
        per_layer("UpdateLayerMoments", 1),
        per_layer("ApplyNovograd", n_shares),
        _once("CountStep", n_steps),
    ]


def shampoo_moments(spec: specs.ShampooSpec, work: Work) -> list[Launch]:
    constants = (*_moments_arguments(spec), spec.l2_reg, _decay_arguments(spec))
    n_matrix_params = Int64(work.layout.n_matrix_params)
    _, _, n_steps, *_ = work.slots
    return [
        work.for_each_param("ShampooMoments", *work.slots, n_matrix_params, *constants),
        _once("CountStep", n_steps),
    ]


def ema(spec: specs.EmaSpec, work: Work) -> list[Launch]:
    return [work.for_each_param("EmaStep", *work.slots, beta_arguments(spec.decay))]


def ring_stride(n_params: int) -> int:
    """Every vector in Average's ring is aligned for wide accesses."""
    return 4 * ceil_div(n_params, 4)


def average(spec: specs.AverageSpec, work: Work) -> list[Launch]:
    stride = Int64(ring_stride(work.layout.n_params))
    return [work.for_each_param("AverageStep", *work.slots, stride, Int64(spec.n_samples))]


def lookahead(spec: specs.LookaheadSpec, work: Work) -> list[Launch]:
    return [work.for_each_param("LookaheadStep", *work.slots, Int64(spec.n_steps), spec.alpha)]


def batched(spec: specs.BatchedSpec, work: Work) -> list[Launch]:
    gradient, n_steps, mean, is_complete = work.slots
    period = Int64(spec.batch_size_multiplier)
    return [
        work.for_each_param("AccumulateGradient", gradient, n_steps, mean, period),
        _once("CountAccumulated", _ENABLED, n_steps, is_complete, period, enabled=NULL),
    ]


def exponential_decay(spec: specs.ExponentialDecaySpec, work: Work) -> list[Launch]:
    n_steps, earlier, *rates = work.slots
    members = _decay_schedule(spec, n_steps), earlier, tuple(rates), spec.decay_base
    return [_once(template("DecayRates", len(rates)), *members)]


def undo_decay(spec: specs.ExponentialDecaySpec, work: Work) -> list[Launch]:
    was_taken, n_steps, earlier, *rates = work.slots
    members = _decay_schedule(spec, n_steps), earlier, tuple(rates), was_taken
    return [_once(template("UndoDecay", len(rates)), *members)]


def _decay_schedule(spec: specs.ExponentialDecaySpec, n_steps: Slot) -> Argument:
    return n_steps, *map(Int64, (spec.decay_start, spec.decay_interval, spec.decay_end))


def check_finite(work: Work) -> list[Launch]:
    gradient, loss, found, status = work.slots
    return [
        work.for_each_param("FindNonFinite", gradient, found),
        _once("JudgeStep", loss, found, status),
    ]
