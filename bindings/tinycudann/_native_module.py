"""What `native_tcnn_module` holds: a model whose caller passes in the parameters."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fusefield.autodiff.evaluator import Evaluator
from fusefield.autodiff.operators.graph_model import GraphModel
from fusefield.backend import switches
from fusefield.base.tensors import as_rows, check_params
from fusefield.base.tracing import HAS_OPERATORS, is_building_a_graph
from fusefield.field.initialization import initial_params
from fusefield.specs.model import ModelSpec
from tinycudann._hyperparams import describe
from tinycudann._precision import Precision, dtype_of, precision_of


@dataclass(frozen=True)
class Context:
    """Backward passes evaluate the model again, so `fwd` has nothing else to hand them."""

    is_differentiable: bool


class NativeModule:
    """A network's outputs keep their padding here. Any batch size is accepted."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype | None) -> None:
        self.spec = spec
        self.chosen_dtype = dtype
        self.jit_fusion = False  # has no effect: kernels are always compiled at run time
        self._precision = precision_of(dtype)
        self._padded_spec = spec
        if spec.network:
            network = replace(spec.network, n_outputs=spec.network.n_padded_outputs)
            self._padded_spec = replace(spec, network=network)
        self._evaluators: dict[object, Evaluator] = {}
        self._graph_model = GraphModel(self._padded_spec)

    def n_input_dims(self) -> int:
        return self.spec.n_inputs

    def n_output_dims(self) -> int:
        return self._padded_spec.n_outputs

    def n_params(self) -> int:
        return self.spec.n_params

    def param_precision(self) -> Precision:
        return self._precision

    def output_precision(self) -> Precision:
        return self._precision

    def hyperparams(self) -> dict[str, Any]:
        return describe(self.spec)

    def name(self) -> str:
        return str(self.hyperparams()["otype"])

    def initial_params(self, seed: int) -> Tensor:
        return initial_params(self.spec, seed).to("cuda" if torch.cuda.is_available() else "cpu")

    def evaluate(self, input: Tensor, params: Tensor) -> Tensor:
        """The padded outputs, inside autograd."""
        dtype = dtype_of(self._precision)
        if HAS_OPERATORS and is_building_a_graph():
            return self._graph_model.evaluate(input, params, dtype, dtype)
        check_params(params, self.n_params())
        rows = as_rows(input, self.n_input_dims(), params.device, "the input")
        key = params.device, switches(dtype)
        if key not in self._evaluators:
            self._evaluators[key] = Evaluator.on(params.device, self._padded_spec, dtype)
        return self._evaluators[key](rows, params, dtype)

    def fwd(self, input: Tensor, params: Tensor) -> tuple[Context, Tensor]:
        with torch.no_grad():
            output = self.evaluate(input, params)
        return Context(input.requires_grad or params.requires_grad), output

    def bwd(
        self, ctx: Context, input: Tensor, params: Tensor, output: Tensor, grad_output: Tensor
    ) -> tuple[Tensor | None, ...]:
        """The gradients of `input` and `params`, or None for one that does not require any."""
        _check_differentiable(ctx)
        with torch.enable_grad():
            x, weights = _cut_loose(input), _cut_loose(params)
            return _gradients(self.evaluate(x, weights), (x, weights), grad_output)

    def differentiable_gradients(
        self, input: Tensor, params: Tensor, grad_output: Tensor
    ) -> tuple[Tensor | None, ...]:
        """Like `bwd`, but inside autograd."""
        keeps_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, so that neither gradient takes in a path through the other tensor.
            leaves = input.view_as(input), params.view_as(params)
            return _gradients(self.evaluate(*leaves), leaves, grad_output, keeps_graph)

    def bwd_bwd_input(
        self,
        ctx: Context,
        input: Tensor,
        params: Tensor,
        grad_of_input_grad: Tensor,
        grad_output: Tensor,
    ) -> tuple[Tensor | None, ...]:
        """Differentiates the input's gradient by `grad_output`, `params` and `input`."""
        _check_differentiable(ctx)
        with torch.enable_grad():
            x = input.detach().requires_grad_()
            weights, upstream = _cut_loose(params), _cut_loose(grad_output)
            output = self.evaluate(x, weights)
            (input_grad,) = torch.autograd.grad(output, x, upstream, create_graph=True)
            leaves = (upstream, weights, x if input.requires_grad else input)
            return _gradients(input_grad, leaves, grad_of_input_grad)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, self.chosen_dtype)  # the rest depends on the process


def _check_differentiable(ctx: Context) -> None:
    if not ctx.is_differentiable:
        raise RuntimeError(
            "this context is empty: neither the input nor the parameters given to fwd required grad"
        )


def _cut_loose(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _gradients(
    output: Tensor, leaves: Sequence[Tensor], upstream: Tensor, keeps_graph: bool = False
) -> tuple[Tensor | None, ...]:
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    if wanted and output.requires_grad:
        found = iter(
            torch.autograd.grad(
                output, wanted, upstream, create_graph=keeps_graph, materialize_grads=True
            )
        )
    else:
        found = map(torch.zeros_like, wanted)
    return tuple(next(found) if leaf.requires_grad else None for leaf in leaves)
