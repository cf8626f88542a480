"""The optimizers' steps in plain PyTorch. Each updates its tensors in place, in their dtype."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from fusefield.specs import optimizer as specs
from fusefield.specs.param_layout import ParamLayout

_CPU_CHUNK = 2**17  # parameters whose temporaries stay in the cache


def newest_weight(beta: float, t: int) -> float:
    """The weight of the t-th sample in a debiased moving average."""
    return (1 - beta) / (1 - beta**t)


def decayed(params: Tensor, decay: specs.WeightDecay, rate: Tensor) -> Tensor:
    if not (decay.relative or decay.absolute):
        return params
    pull = decay.relative * params + torch.full_like(params, decay.absolute).copysign(params)
    return params - rate * pull


def _blend(mean: Tensor, sample: Tensor, weight: float) -> None:
    """With a weight of 1, not even a NaN remains of the old mean."""
    if weight == 1:
        mean.copy_(sample)
    else:
        mean.lerp_(sample, weight)


def _debiasing(spec: specs.AdamSpec, n_updates: Tensor) -> Tensor:
    """sqrt(1 - beta2^k) / (1 - beta1^k) for each count k."""
    k = n_updates.clamp(min=1)
    first, second = (
        -(k * (math.log(beta) if beta else -math.inf)).expm1() for beta in (spec.beta1, spec.beta2)
    )
    return second.sqrt() / first


@functools.lru_cache(maxsize=32)
def _debiasing_table(spec: specs.AdamSpec, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _debiasing(spec, torch.arange(spec.max_updates + 1, dtype=dtype, device=device))


def adam(
    spec: specs.AdamSpec,
    layout: ParamLayout,
    params: Tensor,
    gradient: Tensor,
    n_steps: Tensor,
    rate: Tensor,
    first_moments: Tensor,
    second_moments: Tensor,
    n_updates: Tensor,
) -> None:
    n_steps += 1
    t, split = int(n_steps), layout.n_matrix_params
    vectors = (params, gradient, first_moments, second_moments, n_updates)
    if spec.optimize_matrix_params:
        _adam_update(spec, t, rate, spec.l2_reg, False, *(vector[:split] for vector in vectors))
    if spec.optimize_non_matrix_params:
        rate = rate * spec.non_matrix_learning_rate_factor
        skips = spec.skip_zero_grad_non_matrix_params
        size = _CPU_CHUNK if params.device.type == "cpu" else max(layout.n_params, 1)
        for chunk in zip(*(vector[split:].split(size) for vector in vectors), strict=True):
            _adam_update(spec, t, rate, spec.non_matrix_l2_reg, skips, *chunk)


def _adam_update(
    spec: specs.AdamSpec,
    t: int,
    rate: Tensor,
    l2_reg: float,
    skips_zeros: bool,
    params: Tensor,
    gradient: Tensor,
    first: Tensor,
    second: Tensor,
    n_updates: Tensor,
) -> None:
    # Multiplying by ones and zeros is several times as fast as selecting.
    updated = torch.ones_like(params)
    if skips_zeros:
        torch.ne(gradient, 0, out=updated)
    if l2_reg:
        gradient = gradient.add(params, alpha=l2_reg)
    if limit := spec.gradient_clipping_magnitude:
        gradient = gradient.clamp(-limit, limit)
    first.lerp_(gradient, updated * (1 - spec.beta1))
    second.lerp_(gradient.square(), updated * (1 - spec.beta2))

    counts = n_updates.int() & spec.max_updates  # short counters are unsigned, in an int16 tensor
    counts += (spec.max_updates - counts).clamp_(max=1).mul_(updated.int())
    n_updates.copy_(counts)
    if spec.has_short_counters:
        rates = _debiasing_table(spec, params.dtype, params.device).index_select(0, counts)
    else:
        rates = _debiasing(spec, counts.to(params.dtype))
    rates.mul_(rate).mul_(updated)
    # A CPU takes ten times as long over the root of zero.
    root = second.clamp(min=torch.finfo(second.dtype).tiny).sqrt_()
    step_sizes = rates / root.add_(spec.epsilon)
    if spec.adabound:
        progress = (1 - spec.beta2) * t
        step_sizes.clamp_(0.1 - 0.1 / (progress + 1), 0.1 + 0.1 / progress).mul_(updated)
    params.copy_(decayed(params, spec.decay, rates)).addcmul_(step_sizes, first, value=-1)
    if limit := spec.clipping_magnitude:
        params.lerp_(params.clamp(-limit, limit), updated)


def sgd(
    spec: specs.SgdSpec,
    layout: ParamLayout,
    params: Tensor,
    gradient: Tensor,
    n_steps: Tensor,
    rate: Tensor,
) -> None:
    n_steps += 1
    params -= rate * (gradient + spec.l2_reg * params)


def novograd(
    spec: specs.NovogradSpec,
    layout: ParamLayout,
    params: Tensor,
    gradient: Tensor,
    n_steps: Tensor,
    rate: Tensor,
    first_moments: Tensor,
    second_moments: Tensor,
    *kernel_workspace: Tensor,
) -> None:
    """A negative second moment stands for one that has not been measured yet."""
    n_steps += 1
    layers = gradient.split(layout.layer_sizes)
    sums = torch.stack([layer.square().sum() for layer in layers])
    mixed = second_moments.lerp(sums, 1 - spec.beta2)
    second_moments.copy_(torch.where(second_moments < 0, sums, mixed))
    norms = second_moments.sqrt() + spec.epsilon
    normalized = torch.cat([layer / norm for layer, norm in zip(layers, norms, strict=True)])
    _blend(first_moments, normalized, 1 if n_steps == 1 else 1 - spec.beta1)
    params.copy_(decayed(params, spec.decay, rate) - rate * first_moments)


def shampoo_moments(
    spec: specs.ShampooSpec,
    layout: ParamLayout,
    params: Tensor,
    gradient: Tensor,
    n_steps: Tensor,
    rate: Tensor,
    first_moments: Tensor,
    second_moments: Tensor,
    matrix_directions: Tensor,
) -> None:
    """Updates the non-matrix parameters, and writes Adam's direction for the others."""
    n_steps += 1
    t, split = int(n_steps), layout.n_matrix_params
    gradient = gradient + spec.l2_reg * params
    _blend(first_moments, gradient, newest_weight(spec.beta1, t))
    _blend(second_moments, gradient.square(), newest_weight(spec.beta2, t))
    directions = first_moments / (second_moments.sqrt() + spec.epsilon)
    matrix_directions.copy_(directions[:split])
    params[split:] = decayed(params[split:], spec.decay, rate) - rate * directions[split:]


def ema(
    spec: specs.EmaSpec, layout: ParamLayout, params: Tensor, n_steps: Tensor, mean: Tensor
) -> None:
    _blend(mean, params, newest_weight(spec.decay, int(n_steps)))


def average(
    spec: specs.AverageSpec,
    layout: ParamLayout,
    params: Tensor,
    n_steps: Tensor,
    mean: Tensor,
    ring: Tensor,
) -> None:
    t = int(n_steps)
    slot = ring[t % spec.n_samples, : layout.n_params]
    if t <= spec.n_samples:
        _blend(mean, params, 1 / t)
    else:
        mean += (params - slot) / spec.n_samples
    slot.copy_(params)


def lookahead(
    spec: specs.LookaheadSpec, layout: ParamLayout, params: Tensor, n_steps: Tensor, slow: Tensor
) -> None:
    if n_steps % spec.n_steps == 0:
        _blend(slow, params, 1 if n_steps == 0 else spec.alpha)
        params.copy_(slow)


def batched(
    spec: specs.BatchedSpec,
    layout: ParamLayout,
    gradient: Tensor,
    n_steps: Tensor,
    mean: Tensor,
    is_complete: Tensor,
) -> None:
    if n_steps % spec.batch_size_multiplier == 0:
        mean.zero_()
    mean += gradient / spec.batch_size_multiplier
    n_steps += 1
    is_complete.copy_(n_steps % spec.batch_size_multiplier == 0)


def exponential_decay(
    spec: specs.ExponentialDecaySpec,
    layout: ParamLayout,
    n_steps: Tensor,
    earlier: Tensor,
    *rates: Tensor,
) -> None:
    if _is_decay_due(spec, n_steps):
        earlier.copy_(torch.stack(rates))
        for rate in rates:
            rate *= spec.decay_base


def undo_decay(
    spec: specs.ExponentialDecaySpec,
    layout: ParamLayout,
    was_taken: Tensor,
    n_steps: Tensor,
    earlier: Tensor,
    *rates: Tensor,
) -> None:
    if not was_taken and _is_decay_due(spec, n_steps):
        for rate, value in zip(rates, earlier, strict=True):
            rate.copy_(value)


def _is_decay_due(spec: specs.ExponentialDecaySpec, n_steps: Tensor) -> bool:
    return int(n_steps) in range(spec.decay_start, spec.decay_end + 1, spec.decay_interval)
