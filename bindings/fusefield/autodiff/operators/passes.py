"""What the operators do with real tensors.

`model` is a spec as text. `kept_for` says which derivatives a ticket serves: "nothing", those by
"params", those by "inputs" too, or the "second_order" ones. `dtype` is that of stored
activations. Where it or `output_dtype` is left out, it is the same as the other. With a
`count`, only so many rows are read.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fusefield.autodiff import variation
from fusefield.autodiff.evaluator import Evaluator
from fusefield.autodiff.operators.tickets import Tickets
from fusefield.backend import switches
from fusefield.base import capture
from fusefield.base.live_levels import STEPS, LiveLevels
from fusefield.base.tensors import as_count, as_dense, as_leaf, check_params
from fusefield.kernels import SecondOrder
from fusefield.reference.derivatives import weighted_gradients
from fusefield.reference.model import draw_seed
from fusefield.reference.variation import PlainVariation
from fusefield.specs.model import ModelSpec
from fusefield.specs.text import spec_from_text

_WHOLE_RADIX = 256
LEVELS_RADIX = _WHOLE_RADIX * STEPS


def as_argument(count: float, live_levels: int = 0) -> int:
    """`active_levels`, whose digits are the number of a `LiveLevels`, a fraction and a count."""
    whole, fraction = divmod(round(count * STEPS), STEPS)
    return live_levels * LEVELS_RADIX + fraction * _WHOLE_RADIX + whole


@functools.lru_cache(maxsize=256)
def spec_of(model: str) -> ModelSpec:
    return spec_from_text(model)


def evaluator_for(
    model: str, active_levels: int, dtype: torch.dtype, device: torch.device
) -> tuple[Evaluator, Tickets]:
    number, levels = divmod(active_levels, LEVELS_RADIX)
    if number and capture.is_capturing(device):
        LiveLevels.numbered(number).note_capture(spec_of(model).fades)
        levels = number * LEVELS_RADIX
    return _evaluator_for(model, levels, dtype, device, switches(dtype))


def evaluate(
    x: Tensor,
    params: Tensor,
    model: str,
    active_levels: int,
    dtype: torch.dtype,
    kept_for: str,
    output_dtype: torch.dtype | None = None,
    count: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    call = _Call(x, params, model, active_levels, dtype, kept_for, count)
    dtype = output_dtype or dtype
    if call.kernels is None or kept_for == "nothing":
        outputs = call.evaluator(x, params, dtype, differentiable=False).contiguous()
        return outputs, call.ticket([], outputs)
    outputs, kept = call.kernels.forward(as_dense(x), as_dense(params), dtype, kept_for != "params")
    return outputs, call.ticket(kept, outputs)


def value_and_gradient(
    x: Tensor,
    params: Tensor,
    upstream: Tensor,
    model: str,
    active_levels: int,
    kept_for: str,
    dtype: torch.dtype | None = None,
    count: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    call = _Call(x, params, model, active_levels, dtype or upstream.dtype, kept_for, count)
    upstream = call.checked(upstream, call.evaluator.spec.n_outputs, upstream.dtype)
    kept: list[Tensor] = []
    if call.kernels is None:
        with _recording():
            both = _both_by_autograd(call.evaluator, *map(as_leaf, (x, params, upstream)))
            outputs, dL_dx = (each.detach() for each in both)
    else:
        outputs, dL_dx, kept = call.kernels.value_and_gradient(
            as_dense(x), as_dense(params), upstream
        )
    outputs, dL_dx = outputs.contiguous(), dL_dx.to(x.dtype).contiguous()
    return outputs, dL_dx, call.ticket(kept, outputs, dL_dx, upstream)


def backward(
    x: Tensor,
    params: Tensor,
    upstream: Tensor,
    ticket: Tensor,
    model: str,
    active_levels: int,
    kept_for: str,
    wanted: Sequence[bool],
    dtype: torch.dtype | None = None,
    count: Tensor | None = None,
) -> tuple[Tensor, ...]:
    call = _Call(x, params, model, active_levels, dtype or upstream.dtype, kept_for, count)
    evaluator, tensors = call.evaluator, (x, params)
    upstream = call.checked(upstream, evaluator.spec.n_outputs, upstream.dtype)
    kept = call.kept(ticket, by_inputs=wanted[0])
    found: Sequence[Tensor | None]
    if call.kernels is None or kept is None:
        found = _by_autograd(
            lambda x, params: [evaluator(x, params, upstream.dtype)],
            tensors,
            [upstream],
            wanted,
        )
    else:
        wants, seed = (wanted[0], wanted[1]), draw_seed(evaluator.spec, x.device)
        found = call.kernels.backward(as_dense(x), as_dense(params), upstream, kept, wants, seed)
    return _as_results(found, tensors)


def second_order(
    x: Tensor,
    params: Tensor,
    upstream: Tensor,
    directions: Tensor,
    value_upstream: Tensor | None,
    ticket: Tensor,
    model: str,
    active_levels: int,
    kept_for: str,
    wanted: Sequence[bool],
    dtype: torch.dtype | None = None,
    count: Tensor | None = None,
) -> tuple[Tensor, ...]:
    call = _Call(x, params, model, active_levels, dtype or upstream.dtype, kept_for, count)
    spec = call.evaluator.spec
    upstream = call.checked(upstream, spec.n_outputs, upstream.dtype)
    directions = call.checked(directions, spec.n_inputs, x.dtype)
    if value_upstream is not None:
        value_upstream = call.checked(value_upstream, spec.n_outputs, upstream.dtype)
    kept, tensors = call.kept(ticket, by_inputs=True), (x, params, upstream)
    if call.kernels is None or kept is None:
        weights = value_upstream, directions
        both = functools.partial(_both_by_autograd, call.evaluator)
        found = _by_autograd(both, tensors, weights, wanted)
    else:
        scalar = SecondOrder(upstream, as_dense(directions), value_upstream)
        wants = wanted[0], wanted[1], wanted[2]
        with _recording(), torch.no_grad():  # a back end may leave this pass to the reference
            x, params = as_dense(as_leaf(x)), as_dense(as_leaf(params))
            seed = draw_seed(spec, x.device)
            found = call.kernels.second_order(x, params, scalar, kept, wants, seed)
    return _as_results(found, tensors)


def jets(
    x: Tensor,
    params: Tensor,
    model: str,
    active_levels: int,
    kept_for: str,
    dtype: torch.dtype,
    summed: Sequence[int],
) -> tuple[Tensor, Tensor]:
    call = _Call(x, params, model, active_levels, dtype, kept_for, None, tuple(summed))
    kept: list[Tensor] = []
    if call.kernels and call.kernels.jet_passes:
        found, kept = call.kernels.jet_passes(tuple(summed)).forward(as_dense(x), as_dense(params))
    else:
        found = call.evaluator.jets(x.detach(), params.detach(), tuple(summed)).contiguous()
    return found, call.ticket(kept, found)


def jets_backward(
    x: Tensor,
    params: Tensor,
    upstream: Tensor,
    ticket: Tensor,
    model: str,
    active_levels: int,
    kept_for: str,
    dtype: torch.dtype,
    wanted: Sequence[bool],
    summed: Sequence[int],
) -> tuple[Tensor, ...]:
    call = _Call(x, params, model, active_levels, dtype, kept_for, None, tuple(summed))
    if wanted[0] or not (call.kernels and call.kernels.jet_passes):
        plain, tensors = Evaluator(call.evaluator.spec, dtype), (x, params)
        found = _by_autograd(
            lambda x, params: [plain.jets(x, params, tuple(summed))], tensors, [upstream], wanted
        )
        return _as_results(found, tensors)
    passes, kept = call.kernels.jet_passes(tuple(summed)), call.kept(ticket, by_inputs=False)
    return x.new_empty(0), passes.backward(as_dense(x), as_dense(params), upstream, kept or [])


def total_variation(params: Tensor, draws: Tensor, model: str, active_levels: int) -> Tensor:
    """Differentiable, where autograd is not shut out."""
    number, levels = divmod(active_levels, LEVELS_RADIX)
    fraction, whole = divmod(levels, _WHOLE_RADIX)
    spec, n_active = spec_of(model), whole + (fraction > 0)
    if not spec.grids:
        return PlainVariation(spec, len(draws), params.device)(params, 0, draws)
    return variation.total_variation(spec, LiveLevels.numbered(number), n_active, params, draws)


def total_variation_backward(
    params: Tensor, upstream: Tensor, draws: Tensor, model: str, active_levels: int
) -> Tensor:
    def value(params: Tensor) -> list[Tensor]:
        return [total_variation(params, as_leaf(draws), model, active_levels)]

    return _as_results(_by_autograd(value, [params], [upstream], [True]), [params])[0]


@functools.lru_cache(maxsize=128)
def _evaluator_for(
    model: str, active_levels: int, dtype: torch.dtype, device: torch.device, switched: object
) -> tuple[Evaluator, Tickets]:
    spec = spec_of(model)
    if number := active_levels // LEVELS_RADIX:
        spec = spec.with_all_levels(LiveLevels.numbered(number).on(device))
    else:
        fraction, whole = divmod(active_levels, _WHOLE_RADIX)
        spec = spec.with_active_levels(whole + fraction / STEPS if spec.fades else whole)
    return Evaluator.on(device, spec, dtype), Tickets()


class _Call:
    """Checks its tensors again, since an exported program hands on whatever it is given."""

    def __init__(
        self,
        x: Tensor,
        params: Tensor,
        model: str,
        active_levels: int,
        dtype: torch.dtype,
        kept_for: str,
        count: Tensor | None,
        summed: tuple[int, ...] | None = None,
    ) -> None:
        whole, self._tickets = evaluator_for(model, active_levels, dtype, params.device)
        self.evaluator = whole.within(None if count is None else as_count(count, x))
        self.kernels = self.evaluator.kernels
        self._x, self._params, self._kept_for = x, params, kept_for
        check_params(params, self.evaluator.spec.n_params)
        self._require_rows(x, self.evaluator.spec.n_inputs)
        self._key = self.kernels and whole.kernels, x.shape[0], kept_for, summed

    def checked(self, tensor: Tensor, width: int, dtype: torch.dtype) -> Tensor:
        self._require_rows(tensor, width)
        return as_dense(tensor, dtype)

    def ticket(self, kept: Sequence[Tensor], *results: Tensor) -> Tensor:
        if self._kept_for == "nothing":
            return self._x.new_empty(0, dtype=torch.uint8)
        return self._tickets.issue(self._key, kept, (self._x, self._params, *results))

    def kept(self, ticket: Tensor, by_inputs: bool) -> list[Tensor] | None:
        if (by_inputs and self._kept_for == "params") or ticket.device != self._x.device:
            return None
        return self._tickets.redeem(self._key, ticket)

    def _require_rows(self, tensor: Tensor, width: int) -> None:
        shape, device = (*self._x.shape[:1], width), self._params.device
        if tensor.ndim != 2 or tensor.shape != shape or tensor.device != device:
            raise ValueError(
                f"a tensor has shape {tuple(tensor.shape)} and is on {tensor.device}, but the"
                f" model takes a matrix of shape {shape} on {device}"
            )


def _by_autograd(
    function: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Tensor],
    weights: Sequence[Tensor | None],
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Runs the forward pass again, and differentiates the weighted sum of its results."""
    with _recording():
        leaves = [
            as_leaf(t).requires_grad_(wants) for t, wants in zip(tensors, wanted, strict=True)
        ]
        terms = list(zip(function(*leaves), weights, strict=True))
        asked = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(weighted_gradients(terms, asked, keeps_graph=False))
        return tuple(next(found).detach() if wants else None for wants in wanted)


def _both_by_autograd(
    evaluator: Evaluator, x: Tensor, params: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor]:
    """Not by torch.func, which does not work inside an operator."""
    x = x if x.requires_grad else x.detach().requires_grad_()
    outputs = evaluator(x, params, upstream.dtype)
    return outputs, torch.autograd.grad(outputs, x, upstream, create_graph=True)[0]


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """An operator runs with autograd shut out. Leaving inference mode lets it back in."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def _as_results(found: Sequence[Tensor | None], tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """An empty tensor stands for a gradient that is not wanted."""
    return tuple(
        tensor.new_empty(0) if gradient is None else gradient.to(tensor.dtype).contiguous()
        for gradient, tensor in zip(found, tensors, strict=True)
    )
