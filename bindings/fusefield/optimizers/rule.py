"""What all update rules share: their state on the device."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fusefield import backend
from fusefield.config.section import FLOAT32_MAX
from fusefield.cuda.updates.optimizer import Launches
from fusefield.optimizers.update import OnHost, implement
from fusefield.specs.optimizer import LeafSpec, OptimizerSpec
from fusefield.specs.param_layout import ParamLayout

# A callable is given the Adam rule, and applies it in the kernels that find the gradient.
Gradient: TypeAlias = Tensor | Callable[[Any], None]


def checked_rate(value: object) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"the learning rate is {value!r}, but must be a number")
    if not 0 <= float(value) <= FLOAT32_MAX:
        raise ValueError(f"the learning rate is {value!r}, but must be finite and at least 0")
    return float(value)


def shortest_decimal(value: float) -> float:
    """0.01 rather than 0.009999999776 for the same float32."""
    return float(str(np.float32(value)))


class Rule(ABC):
    """One node of an optimizer over a flat vector, float32 or (on the reference) float64.

    Everything that changes from step to step is in `state`, on the parameters' device.
    """

    accepts_deferred_gradient = False

    def __init__(
        self, spec: OptimizerSpec, layout: ParamLayout, params: Tensor, children: Sequence[Rule]
    ) -> None:
        self.spec = spec
        self.layout = layout
        self.children = tuple(children)
        self.device = params.device
        self.dtype = params.dtype
        self.state: dict[str, Tensor] = {}
        self._workspace: dict[str, Tensor] = {}
        self._forget_cached()

    @abstractmethod
    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        """Updates `params` in place, unless `enabled`, a 0-d int32 on their device, is zero.

        A callable `gradient` decides that by itself, and leaves its answer in `enabled`.
        """

    @property
    def n_steps(self) -> Tensor:
        """How many steps this rule has completed."""
        own = self.state.get("n_steps")
        return self.children[0].n_steps if own is None else own

    @property
    def learning_rate(self) -> float:
        """The current rate, decay included. For a Composite, the multiplier of its children's."""
        return shortest_decimal(self.rates()[0].item())

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.set_current_rate(checked_rate(value))

    def rates(self) -> list[Tensor]:
        """All the rates in this tree, the outermost first."""
        own = [self.state["rate"]] if "rate" in self.state else []
        return own + [rate for child in self.children for rate in child.rates()]

    def set_current_rate(self, rate: float) -> None:
        self.set_undecayed_rate(rate)

    @abstractmethod
    def set_undecayed_rate(self, rate: float | Tensor) -> None:
        """Sets the rate that any ExponentialDecay in this tree then multiplies by its factor."""

    def inference_params(self, params: Tensor | None = None) -> Tensor | None:
        """The weights to predict with, or None if they are the parameters themselves.

        A Composite fills its gaps from `params`: by default the vector that it last saw.
        """
        return self.separate_weights(params, once_trained=True)

    def separate_weights(self, params: Tensor | None, once_trained: bool) -> Tensor | None:
        """Without `once_trained`, this never waits for the device."""
        return None

    def named_rules(self, prefix: str = "") -> Iterator[tuple[str, Rule]]:
        yield prefix, self
        for i, child in enumerate(self.children):
            yield from child.named_rules(f"{prefix}nested.{i}.")

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors, not copies."""
        return {
            prefix + name: tensor
            for prefix, rule in self.named_rules()
            for name, tensor in rule.state.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copies in place, from any device. Nothing changes if `state` does not fit."""
        own = self.state_dict()
        if own.keys() != state.keys():
            raise ValueError(
                "the optimizer state is from another kind of optimizer: it lacks "
                f"{sorted(own.keys() - state.keys())} and has {sorted(state.keys() - own.keys())}"
            )
        for name, tensor in own.items():
            if _describe(state[name]) != _describe(tensor):
                raise ValueError(
                    f"the optimizer state's {name} is {_describe(state[name])}, but must be "
                    f"{_describe(tensor)}: it is from another model or configuration"
                )
        for name, tensor in own.items():
            tensor.copy_(state[name].detach())
        for _, rule in self.named_rules():
            rule._forget_cached()

    def to(self, device: torch.device | str) -> Rule:
        """Moves all of the state, or none if memory runs out. Returns this same rule."""

        def moved(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensor.to(device) for name, tensor in tensors.items()}

        rules = [rule for _, rule in self.named_rules()]
        copies = [(moved(rule.state), moved(rule._workspace)) for rule in rules]
        for rule, (state, workspace) in zip(rules, copies, strict=True):
            rule.state, rule._workspace = state, workspace
            rule.device = next(iter(rule.state.values())).device
            rule._forget_cached()
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_updates": {}}

    def __setstate__(self, values: dict[str, Any]) -> None:
        self.__dict__.update(values)
        # torch.load may have mapped the tensors to another device.
        self.device = next(iter(self.state.values())).device
        self._forget_cached()

    def _forget_cached(self) -> None:
        self._updates: dict[Launches, backend.Implementations] = {}

    def _zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)

    def _scalar(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device=self.device)

    def _checked(self, vector: Gradient) -> Tensor:
        """Kernels check nothing."""
        if not isinstance(vector, Tensor):
            raise TypeError(f"{type(self).__name__} needs the gradient as a tensor")
        if (
            vector.shape != (self.layout.n_params,)
            or vector.dtype != self.dtype
            or vector.device != self.device
            or not vector.is_contiguous()
        ):
            raise ValueError(
                f"the optimizer works on contiguous vectors of {self.layout.n_params} {self.dtype} "
                f"on {self.device}, but got {_describe(vector)} with strides {vector.stride()} "
                f"on {vector.device}"
            )
        return vector

    def _run(
        self,
        reference: OnHost,
        launches: Launches,
        enabled: Tensor | None,
        vectors: Sequence[Gradient],
        *state: Tensor,
        native: OnHost | None = None,
    ) -> bool:
        """Runs one operation. False if the reference saw that it is not enabled."""
        checked = list(map(self._checked, vectors))
        if enabled is not None and (enabled.dtype != torch.int32 or enabled.device != self.device):
            raise ValueError(f"enabled must be an int32 tensor on {self.device}")
        if launches not in self._updates:
            self._updates[launches] = implement(self.spec, self.layout, reference, launches, native)
        update = backend.choose(self._updates[launches], self.device, self.dtype)
        return bool(update(enabled, checked, *state))


class Leaf(Rule):
    """A rule that moves parameters by their gradient, at a rate of its own."""

    def __init__(self, spec: LeafSpec, layout: ParamLayout, params: Tensor) -> None:
        super().__init__(spec, layout, params, ())
        self.state["n_steps"] = self._zeros(dtype=torch.int64)
        self.state["rate"] = self._scalar(spec.learning_rate)

    def set_undecayed_rate(self, rate: float | Tensor) -> None:
        self.state["rate"].fill_(rate)


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{value.dtype} of shape {tuple(value.shape)}"
