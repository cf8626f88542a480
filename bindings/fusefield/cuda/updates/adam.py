"""The type and arguments of include/fusefield/optimizers/adam.cuh, for any kernel that uses it."""

import math
from collections.abc import Sequence

from fusefield.cuda.launch import Slot, Struct, template
from fusefield.specs.optimizer import AdamSpec, MomentsSpec


def adam_type(spec: AdamSpec) -> str:
    decays = bool(spec.decay.relative or spec.decay.absolute)
    clips = bool(spec.gradient_clipping_magnitude or spec.clipping_magnitude)
    counter = "u16" if spec.has_short_counters else "int"
    return template("Adam", counter, decays, clips, spec.adabound)


def adam_arguments(spec: AdamSpec, params: Slot, state: Sequence[Slot]) -> Struct:
    """An `AdamArgs`."""
    names = "n_steps", "rate", "first_moments", "second_moments", "n_updates"
    return dict(
        params=params,
        **dict(zip(names, state, strict=True)),
        **moments_arguments(spec),
        matrix=dict(
            is_optimized=spec.optimize_matrix_params,
            skips_zero_gradients=False,
            l2_reg=spec.l2_reg,
            rate_factor=1.0,
        ),
        non_matrix=dict(
            is_optimized=spec.optimize_non_matrix_params,
            skips_zero_gradients=spec.skip_zero_grad_non_matrix_params,
            l2_reg=spec.non_matrix_l2_reg,
            rate_factor=spec.non_matrix_learning_rate_factor,
        ),
        decay=decay_argument(spec),
        max_gradient=spec.gradient_clipping_magnitude or math.inf,
        max_param=spec.clipping_magnitude or math.inf,
    )


def moments_arguments(spec: MomentsSpec) -> Struct:
    return dict(
        beta1=beta_argument(spec.beta1), beta2=beta_argument(spec.beta2), epsilon=spec.epsilon
    )


def decay_argument(spec: MomentsSpec) -> Struct:
    """A `WeightDecay`."""
    return dict(relative=spec.decay.relative, absolute=spec.decay.absolute)


def beta_argument(beta: float) -> Struct:
    """A `Beta`."""
    return dict(value=beta, logarithm=math.log(beta) if beta else -math.inf)
