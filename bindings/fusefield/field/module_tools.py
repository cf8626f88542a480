"""What a module offers besides being called."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from fusefield.autodiff.evaluator import Evaluator
from fusefield.autodiff.operators.graph_model import GraphModel
from fusefield.autodiff.variation import total_variation
from fusefield.base.live_levels import LiveLevels
from fusefield.base.tensors import check_params
from fusefield.base.torch_internals import is_dynamo_compiling, is_exporting
from fusefield.base.tracing import (
    HAS_OPERATORS,
    is_transforming,
    needs_plain_operations,
    outside_the_graph,
)
from fusefield.config.section import as_number
from fusefield.cuda.fused.device_function import device_function
from fusefield.field.views import Layer, Level, layers_of, levels_of
from fusefield.plain.to_torch import to_torch
from fusefield.reference.variation import PlainVariation
from fusefield.specs.model import ModelSpec

T = TypeVar("T")


class _Parts(Generic[T]):
    """A read-only member that gives way to whatever a program stores under the same name."""

    def __init__(self, list_parts: Callable[[ModelSpec, Callable[[], Tensor]], T]) -> None:
        self._list_parts = list_parts

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: ModuleTools | None, owner: type) -> T:
        if module is None:
            return self  # type: ignore[return-value]
        try:
            return torch.nn.Module.__getattr__(module, self._name)  # type: ignore[return-value]
        except AttributeError:
            if module._is_foreign_subclass():
                raise
        return self._list_parts(module._spec, module._checked_params)


class ModuleTools(torch.nn.Module):
    params: torch.nn.Parameter
    _spec: ModelSpec
    _evaluators: dict[object, Evaluator]
    _live_levels: LiveLevels
    _graph_model: GraphModel

    layers: _Parts[tuple[Layer, ...]] = _Parts(layers_of)
    levels: _Parts[tuple[Level, ...]] = _Parts(levels_of)

    @property
    def active_levels(self) -> float:
        """How many levels of each grid count, from the coarsest. The others give zeros.

        A fraction fades the next level in. Assigning None restores all of them.
        """
        return self._spec.n_active_levels

    @active_levels.setter
    def active_levels(self, count: float | None) -> None:
        n_levels = self._spec.n_levels
        count = n_levels if count is None else _number("active_levels", count)
        if not 0 <= count <= n_levels:
            rule = f"be from 0 to {n_levels}" if n_levels else "be 0, as this model has no grid"
            raise ValueError(f"active_levels is {count}, but must {rule}")
        if (count, isinstance(count, float)) != (self._spec.n_active_levels, self._spec.fades):
            self._live_levels.change(count)
            self._change_spec(self._spec.with_active_levels(count))

    def total_variation(
        self, n_samples: int = 2**16, generator: torch.Generator | None = None
    ) -> Tensor:
        """The mean squared difference between neighbouring vertices, summed over active levels.

        Args:
            n_samples: A level with more vertices is estimated from this many, drawn anew.
            generator: Draws them. None is PyTorch's own.

        Example:
            >>> grid = fusefield.Encoding(2, {"otype": "HashGrid", "n_levels": 4})
            >>> (0.01 * grid.total_variation()).backward()
        """
        if is_dynamo_compiling() and (generator is not None or not HAS_OPERATORS):
            return outside_the_graph(ModuleTools.total_variation, self, n_samples, generator)
        n_samples = _integer("n_samples", n_samples)
        if n_samples < 1:
            raise ValueError(f"n_samples is {n_samples}, but must be at least 1")
        params = self._checked_params()
        draws = self._graph_model.vertices.draw(n_samples, generator, params.device)
        if is_dynamo_compiling() and not (is_exporting() or is_transforming()):
            return self._graph_model.total_variation(params, draws)
        n_active = math.ceil(self._spec.n_active_levels)
        if needs_plain_operations():  # a tracer's constants must not last
            return PlainVariation(self._spec, len(draws), params.device)(params, n_active, draws)
        return total_variation(self._spec, self._live_levels, n_active, params, draws)

    def to_torch(self) -> torch.nn.Module:
        """A copy in ordinary PyTorch layers, which exports through `torch.export` and ONNX."""
        with torch.inference_mode(False):
            return to_torch(self._spec, self._checked_params()).train(self.training)

    def device_function(self, name: str) -> str:
        """The forward pass as CUDA source, for a kernel of your own. See `compile_kernel`.

        Args:
            name: The source defines `void name(const float* params, const float* x, float* y)`.
        """
        if self._spec.attentions:
            raise ValueError("there is no device code for an Attention encoding")
        return device_function(self._spec, name)

    def _change_spec(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._evaluators = {}  # a new one, since shallow copies and replicas share the old

    def _checked_params(self) -> Tensor:
        params = self.params
        check_params(params, self._spec.n_params)
        return params

    def _is_foreign_subclass(self) -> bool:
        """Whether this class was written for another library, where our members' names are free."""
        return False


def _number(name: str, value: Any) -> float:
    number = as_number(value)
    if number is None:
        raise TypeError(f"{name} is {value!r}, but must be a finite number")
    return operator.index(value) if isinstance(value, Integral) else number


def _integer(name: str, value: Any) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} is {value!r}, but must be an integer")
