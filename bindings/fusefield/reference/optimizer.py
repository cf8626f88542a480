"""The optimizers' steps in plain PyTorch. Each updates its tensors in place, in their dtype."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fusefield.specs import optimizer as specs
from fusefield.specs.param_layout import ParamLayout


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


def _one_minus_power(beta: float, t: Tensor) -> Tensor:
    return (t * (math.log(beta) if beta else -math.inf)).expm1_().neg_()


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
        _adam_update(spec, t, rate, spec.l2_reg, *(vector[:split] for vector in vectors))
    if not spec.optimize_non_matrix_params:
        return
    rate = rate * spec.non_matrix_learning_rate_factor
    rest = [vector[split:] for vector in vectors]
    if not spec.skip_zero_grad_non_matrix_params:
        _adam_update(spec, t, rate, spec.non_matrix_l2_reg, *rest)
        return
    touched = gradient[split:].nonzero().squeeze(1)
    gathered = [vector.index_select(0, touched) for vector in rest]
    _adam_update(spec, t, rate, spec.non_matrix_l2_reg, *gathered)
    for written in (0, 2, 3, 4):  # all but the gradient
        rest[written].index_copy_(0, touched, gathered[written])


def _adam_update(
    spec: specs.AdamSpec,
    t: int,
    rate: Tensor,
    l2_reg: float,
    params: Tensor,
    gradient: Tensor,
    first: Tensor,
    second: Tensor,
    n_updates: Tensor,
) -> None:
    gradient = gradient.add(params, alpha=l2_reg)
    if spec.gradient_clipping_magnitude:
        gradient.clamp_(-spec.gradient_clipping_magnitude, spec.gradient_clipping_magnitude)
    first.mul_(spec.beta1).add_(gradient, alpha=1 - spec.beta1)
    second.mul_(spec.beta2).addcmul_(gradient, gradient, value=1 - spec.beta2)
    # Short counters are unsigned, in an int16 tensor.
    counts = (n_updates.int() & spec.max_updates).clamp_(max=spec.max_updates - 1).add_(1)
    n_updates.copy_(counts)
    k = counts.to(params.dtype)
    rates = _one_minus_power(spec.beta2, k).sqrt_().div_(_one_minus_power(spec.beta1, k)).mul_(rate)
    step_sizes = rates / second.sqrt().add_(spec.epsilon)
    if spec.adabound:
        progress = (1 - spec.beta2) * t
        step_sizes.clamp_(0.1 - 0.1 / (progress + 1), 0.1 + 0.1 / progress)
    params.copy_(decayed(params, spec.decay, rates)).addcmul_(step_sizes, first, value=-1)
    if spec.clipping_magnitude:
        params.clamp_(-spec.clipping_magnitude, spec.clipping_magnitude)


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
    spec: specs.ExponentialDecaySpec, layout: ParamLayout, n_steps: Tensor, *rates: Tensor
) -> None:
    if int(n_steps) in range(spec.decay_start, spec.decay_end + 1, spec.decay_interval):
        for rate in rates:
            rate *= spec.decay_base
