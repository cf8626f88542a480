"""Running sums and products along rays."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def recurrence(
    terms: Tensor, factors: Tensor | None, is_first: Tensor, backwards: bool
) -> tuple[Tensor, Tensor]:
    """Each result is its factor times the result before it on the ray, plus its term.

    Sums, products and their gradients all have this form. Also returns those results before,
    which are zero where a ray starts. `backwards` starts at each ray's last sample instead.
    """
    if backwards:
        flipped = None if factors is None else factors.flip(0)
        results, before = recurrence(terms.flip(0), flipped, is_first.roll(-1).flip(0), False)
        return results.flip(0), before.flip(0)
    results, is_complete, reach = terms.clone(), is_first, 1
    while reach < len(terms):  # each round doubles how far back a result reaches
        earlier = _delayed(results, reach)
        if factors is not None:
            earlier = factors * earlier.masked_fill(is_complete, 0)
            factors = factors * _delayed(factors, reach).masked_fill(is_complete, 0)
        results = torch.where(is_complete, results, results + earlier)
        is_complete, reach = is_complete | _delayed(is_complete, reach), 2 * reach
    return results, results.roll(1).masked_fill(is_first, 0)


def _delayed(values: Tensor, n: int) -> Tensor:
    return pad(values[:-n], (n, 0))
