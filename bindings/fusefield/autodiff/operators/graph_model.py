"""Puts calls of a model into the graph that PyTorch is tracing."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from fusefield.autodiff.operators.passes import as_argument
from fusefield.base.tensors import as_rows
from fusefield.base.torch_internals import as_graph_input, is_dynamo_compiling, is_exporting
from fusefield.base.tracing import HAS_OPERATORS
from fusefield.reference.variation import Vertices
from fusefield.specs.model import ModelSpec
from fusefield.specs.text import spec_to_text

if HAS_OPERATORS:
    from fusefield.autodiff.operators import definitions  # noqa: F401


class GraphModel:
    """Puts calls of a model into the graph that is being traced."""

    def __init__(self, spec: ModelSpec, live_levels: int = 0) -> None:
        """`live_levels` is the number of the module's `LiveLevels`, if it has any."""
        for name, member in vars(ModelSpec).items():
            if isinstance(member, cached_property):  # whose lock the compiler cannot trace
                getattr(spec, name)
        self._n_inputs, self._n_outputs = spec.n_inputs, spec.n_outputs
        self.vertices = Vertices.of(spec)
        self._text = spec_to_text(spec.with_all_levels())
        self._n_active_levels = as_argument(spec.n_active_levels)
        # An input of the graph, or coarse-to-fine training would compile once for each level.
        is_variable = HAS_OPERATORS and spec.grids
        levels = as_argument(spec.n_active_levels, live_levels)
        self._variable_levels = as_graph_input(levels) if is_variable else 0

    def evaluate(
        self,
        x: Tensor,
        params: Tensor,
        dtype: torch.dtype,
        output_dtype: torch.dtype,
        count: Tensor | None = None,
    ) -> Tensor:
        rows = self._rows(x, params, dtype)
        kept_for = _kept_for(rows, params)
        outputs: Tensor = torch.ops.fusefield.evaluate(
            rows,
            _widened(params, dtype),
            self._text,
            self._levels(),
            dtype,
            kept_for,
            output_dtype,
            count,
        )[0]
        return outputs.view(*x.shape[:-1], outputs.shape[1])

    def value_and_gradient(
        self,
        x: Tensor,
        params: Tensor,
        dtype: torch.dtype,
        output_dtype: torch.dtype,
        output: int,
        count: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        rows = self._rows(x, params, dtype)
        upstream = rows.new_zeros((rows.shape[0], self._n_outputs), dtype=output_dtype)
        upstream[:, output].fill_(1)  # an assignment would put a CPU scalar into the graph
        outputs, gradient, _ = torch.ops.fusefield.value_and_gradient(
            rows,
            _widened(params, dtype),
            upstream,
            self._text,
            self._levels(),
            "nothing" if _kept_for(rows, params) == "nothing" else "second_order",
            dtype,
            count,
        )
        return outputs.view(*x.shape[:-1], outputs.shape[1]), gradient.view(x.shape)

    def jets(
        self, x: Tensor, params: Tensor, dtype: torch.dtype, summed: tuple[int, ...]
    ) -> Tensor:
        rows = self._rows(x, params, dtype)
        call = self._text, self._levels(), _kept_for(rows, params), dtype, list(summed)
        jets: Tensor = torch.ops.fusefield.jets(rows, _widened(params, dtype), *call)[0]
        return jets

    def total_variation(self, params: Tensor, draws: Tensor) -> Tensor:
        value: Tensor = torch.ops.fusefield.total_variation(
            params, draws, self._text, self._levels()
        )
        return value

    def _rows(self, x: Tensor, params: Tensor, dtype: torch.dtype) -> Tensor:
        if is_dynamo_compiling() and isinstance(x, Tensor) and x.ndim:
            # The operator checks it. An error here would make the compiler give up on `forward`
            # for good, and trace the planners behind it instead.
            rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        else:
            rows = as_rows(x, self._n_inputs, params.device, "the input")
        return rows if rows.dtype is dtype is torch.float64 else rows.float()

    def _levels(self) -> int:
        is_compiling = is_dynamo_compiling() and not is_exporting()
        return self._variable_levels if is_compiling else self._n_active_levels


def _widened(params: Tensor, dtype: torch.dtype) -> Tensor:
    wide = torch.float64 if dtype is torch.float64 else torch.float32
    return params if params.dtype is wide else params.to(wide)


def _kept_for(x: Tensor, params: Tensor) -> str:
    # An exported program mostly serves inference. If it is trained, its backward pass makes do.
    if is_exporting() or not torch.is_grad_enabled():
        return "nothing"
    return "inputs" if x.requires_grad else "params" if params.requires_grad else "nothing"
