"""Adam in native code, on the state that the reference and the GPU use."""

import functools
import math

from torch import Tensor

from fusefield._native import CpuAdamStep
from fusefield.cpu.borrowed import thread_count
from fusefield.kernels import AdamState
from fusefield.specs.optimizer import AdamSpec
from fusefield.specs.param_layout import ParamLayout


def adam(
    spec: AdamSpec, layout: ParamLayout, params: Tensor, gradient: Tensor, *state: Tensor
) -> None:
    """Takes the reference's arguments, which must be checked."""
    step = adam_step(AdamState(spec, layout, tuple(map(Tensor.data_ptr, state))), params)
    step.run(layout.n_params, gradient.data_ptr(), thread_count())


def adam_step(adam: AdamState, params: Tensor) -> CpuAdamStep:
    addresses = [params.data_ptr(), *adam.addresses]
    return _without_tensors(adam.spec).with_tensors(addresses, adam.layout.n_matrix_params)


@functools.lru_cache(maxsize=32)
def _without_tensors(spec: AdamSpec) -> CpuAdamStep:
    reals = (
        *(spec.beta1, math.log(spec.beta1) if spec.beta1 else -math.inf),
        *(spec.beta2, math.log(spec.beta2) if spec.beta2 else -math.inf),
        *(spec.epsilon, spec.decay.relative, spec.decay.absolute),
        spec.gradient_clipping_magnitude or math.inf,
        spec.clipping_magnitude or math.inf,
    )
    return CpuAdamStep(
        reals,
        (spec.optimize_matrix_params, False, spec.l2_reg, 1.0),
        (
            spec.optimize_non_matrix_params,
            spec.skip_zero_grad_non_matrix_params,
            spec.non_matrix_l2_reg,
            spec.non_matrix_learning_rate_factor,
        ),
        spec.has_short_counters,
        spec.adabound,
    )
