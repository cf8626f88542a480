"""Which pass differentiates a backward pass, for eager functions and operators alike."""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Gradients = tuple[Tensor | None, ...]


def differentiate_backward_pass(
    weights: Sequence[Tensor | None],
    wanted: Sequence[bool],
    first_order: Callable[[Tensor], Gradients],
    second_order: Callable[[Tensor, Tensor | None], Gradients],
    by_reference: Callable[[], Gradients],
) -> Gradients:
    """From `weights`, the gradients of outputs, dL_dx and dL_dparams, to those of x, params and
    the upstream gradient.

    Kernels serve gradients, and those of an input gradient. The reference serves all beyond.
    """
    of_outputs, of_inputs, of_params = weights
    if not any(wanted):
        return None, None, None
    if of_params is not None or (of_inputs is not None and torch.is_grad_enabled()):
        if of_params is None:
            _tell_of_the_faster_way()
        return by_reference()
    if of_inputs is not None:
        return second_order(of_inputs, of_outputs)
    return (None, None, None) if of_outputs is None else (*first_order(of_outputs), None)


@functools.cache
def _tell_of_the_faster_way() -> None:
    warnings.warn(
        "differentiating an input gradient with create_graph=True is slow; for a Laplacian, a"
        " fusefield module's value_and_laplacian(x) is faster",
        stacklevel=1,
    )
