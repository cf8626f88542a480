"""Running sums and products along each ray."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from fusefield.autodiff.operation import Operation
from fusefield.backend import Implementations
from fusefield.cpu import rays as cpu
from fusefield.cuda.rays import samples as cuda
from fusefield.rays.pack import first_samples
from fusefield.reference import scans as reference


def inclusive_sum(
    inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None
) -> Tensor:
    """The sum of each sample and those before it on its ray.

    Args:
        inputs: Batched, with the samples along the last dimension, or flattened.
        packed_info: For flattened samples, each ray's first sample and count.
        indices: Or else the ray of each sample.

    Example:
        >>> rays.inclusive_sum(torch.ones(3), indices=torch.tensor([0, 1, 1])).tolist()
        [1.0, 1.0, 2.0]
    """
    return _scan(inputs, packed_info, indices, multiplies=False, includes=True)


def exclusive_sum(
    inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None
) -> Tensor:
    """The sum of the samples before each one on its ray.

    Args:
        inputs: Batched, with the samples along the last dimension, or flattened.
        packed_info: For flattened samples, each ray's first sample and count.
        indices: Or else the ray of each sample.

    Example:
        >>> rays.exclusive_sum(torch.ones(3), indices=torch.tensor([0, 1, 1])).tolist()
        [0.0, 0.0, 1.0]
    """
    return _scan(inputs, packed_info, indices, multiplies=False, includes=False)


def inclusive_prod(
    inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None
) -> Tensor:
    """The product of each sample and those before it on its ray. Zeros get their gradient too.

    Args:
        inputs: Batched, with the samples along the last dimension, or flattened.
        packed_info: For flattened samples, each ray's first sample and count.
        indices: Or else the ray of each sample.

    Example:
        >>> rays.inclusive_prod(torch.tensor([[2.0, 3.0, 4.0]])).tolist()
        [[2.0, 6.0, 24.0]]
    """
    return _scan(inputs, packed_info, indices, multiplies=True, includes=True)


def exclusive_prod(
    inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None
) -> Tensor:
    """The product of the samples before each one on its ray. Zeros get their gradient too.

    Args:
        inputs: Batched, with the samples along the last dimension, or flattened.
        packed_info: For flattened samples, each ray's first sample and count.
        indices: Or else the ray of each sample.

    Example:
        >>> rays.exclusive_prod(torch.tensor([[2.0, 3.0, 4.0]])).tolist()
        [[1.0, 2.0, 6.0]]
    """
    return _scan(inputs, packed_info, indices, multiplies=True, includes=False)


def _scan(
    inputs: Tensor,
    packed_info: Tensor | None,
    indices: Tensor | None,
    multiplies: bool,
    includes: bool,
) -> Tensor:
    neutral = int(multiplies)
    if packed_info is None and indices is None:
        inputs = inputs if includes else pad(inputs, (1, 0), value=neutral)[..., :-1]
        return inputs.cumprod(-1) if multiplies else inputs.cumsum(-1)
    is_first = first_samples(inputs, packed_info, indices)
    if is_first.device != inputs.device:
        raise ValueError(f"the samples are on {inputs.device}, their rays on {is_first.device}")
    is_real = inputs.is_floating_point()
    values = inputs.to(
        torch.promote_types(inputs.dtype, torch.float32 if is_real else torch.double)
    )
    if not includes:  # subtracting afterwards would lose digits, and fail at infinity
        values = values.roll(1).masked_fill(is_first, neutral)
    terms, factors = (values.masked_fill(~is_first, 0), values) if multiplies else (values, None)
    return _RECURRENCE(terms, factors, is_first, False).to(inputs.dtype if is_real else torch.long)


def _gradients(
    upstream: Tensor,
    kept: Sequence[Tensor],
    terms: Tensor,
    factors: Tensor | None,
    is_first: Tensor,
    backwards: bool,
) -> tuple[Tensor, Tensor | None]:
    following = None if factors is None else factors.roll(1 if backwards else -1)
    of_terms = _RECURRENCE(upstream, following, is_first, not backwards)
    return of_terms, None if factors is None else of_terms * kept[0]


_RECURRENCE: Operation = Operation(
    "recurrence",
    "(Tensor terms, Tensor? factors, Tensor is_first, bool backwards) -> (Tensor, Tensor)",
    Implementations(reference.recurrence, cuda.recurrence, cpu.recurrence),
    _gradients,
    n_differentiable=2,
)
