"""The type and arguments of include/fusefield/optimizers/adam.cuh, for any kernel that uses it."""

import math

from fusefield.cuda.launch import Argument, Slot, template
from fusefield.specs.optimizer import AdamSpec

N_ADAM_POINTERS = 5


def adam_type(spec: AdamSpec) -> str:
    decays = bool(spec.decay.relative or spec.decay.absolute)
    clips = bool(spec.gradient_clipping_magnitude or spec.clipping_magnitude)
    counter = "u16" if spec.has_short_counters else "int"
    return template("Adam", counter, decays, clips, spec.adabound)


def adam_arguments(spec: AdamSpec, params: Slot, first_state_slot: int) -> Argument:
    """An `AdamArgs`. The rule's `pointers()` fill the slots from `first_state_slot` on."""
    return (
        params,
        *(Slot(first_state_slot + i) for i in range(N_ADAM_POINTERS)),
        beta_arguments(spec.beta1),
        beta_arguments(spec.beta2),
        spec.epsilon,
        (spec.optimize_matrix_params, False, spec.l2_reg, 1.0),
        (
            spec.optimize_non_matrix_params,
            spec.skip_zero_grad_non_matrix_params,
            spec.non_matrix_l2_reg,
            spec.non_matrix_learning_rate_factor,
        ),
        (spec.decay.relative, spec.decay.absolute),
        spec.gradient_clipping_magnitude or math.inf,
        spec.clipping_magnitude or math.inf,
    )


def beta_arguments(beta: float) -> Argument:
    """A `Beta`."""
    return (beta, math.log(beta) if beta else -math.inf)
