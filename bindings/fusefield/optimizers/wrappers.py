"""Rules that act before or after one nested rule, over the same parameters."""

from __future__ import annotations

import torch
from torch import Tensor

from fusefield.base.capture import is_capturing
from fusefield.cuda.updates import optimizer as kernels
from fusefield.optimizers.rule import Gradient, Rule
from fusefield.reference import optimizer as reference
from fusefield.specs.optimizer import AverageSpec, WrapperSpec


class Wrapper(Rule):
    def __init__(self, spec: WrapperSpec, nested: Rule, params: Tensor) -> None:
        super().__init__(spec, nested.layout, params, [nested])
        self.nested = nested
        self.accepts_deferred_gradient = nested.accepts_deferred_gradient

    def set_current_rate(self, rate: float) -> None:
        self.nested.set_current_rate(rate)

    def set_undecayed_rate(self, rate: float | Tensor) -> None:
        self.nested.set_undecayed_rate(rate)

    def separate_weights(self, params: Tensor | None, once_trained: bool) -> Tensor | None:
        return self.nested.separate_weights(params, once_trained)


class ExponentialDecay(Wrapper):
    """Scales the nested rates themselves, so the rules below need not know about it."""

    _tensors: tuple[Tensor, ...]

    def __init__(self, spec: WrapperSpec, nested: Rule, params: Tensor) -> None:
        super().__init__(spec, nested, params)
        self.state["factor"] = self._scalar(1)
        self._workspace["earlier_rates"] = self._zeros(1 + len(nested.rates()), dtype=torch.float32)

    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        tensors = self._tensors
        if not tensors:
            rates = (self.state["factor"], *self.nested.rates())
            tensors = self._tensors = (self.n_steps, self._workspace["earlier_rates"], *rates)
        decay = reference.exponential_decay, kernels.exponential_decay
        if enabled is None or not callable(gradient):
            self._run(*decay, enabled, (), *tensors)
            self.nested.step(params, gradient, enabled)
            return
        # The step needs the decayed rate before it can tell whether it is skipped.
        self._run(*decay, None, (), *tensors)
        try:
            self.nested.step(params, gradient, enabled)
        except Exception:  # out of memory, say, and the caller will try again
            enabled.zero_()
            raise
        finally:
            self._run(reference.undo_decay, kernels.undo_decay, None, (), enabled, *tensors)

    def set_undecayed_rate(self, rate: float | Tensor) -> None:
        self.nested.set_undecayed_rate(self.state["factor"] * rate)

    def _forget_cached(self) -> None:
        super()._forget_cached()
        self._tensors = ()


class Batched(Wrapper):
    """Calls the nested rule in every step, enabled only when a mean gradient is complete."""

    def __init__(self, spec: WrapperSpec, nested: Rule, params: Tensor) -> None:
        super().__init__(spec, nested, params)
        self.accepts_deferred_gradient = False
        self.state["n_steps"] = self._zeros(dtype=torch.int64)
        self.state["mean_gradient"] = self._zeros(self.layout.n_params)
        self._workspace["is_complete"] = self._zeros(dtype=torch.int32)

    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        mean, is_complete = self.state["mean_gradient"], self._workspace["is_complete"]
        tensors = (self.n_steps, mean, is_complete)
        if self._run(reference.batched, kernels.batched, enabled, (gradient,), *tensors):
            self.nested.step(params, mean, is_complete)


class WeightKeeper(Wrapper):
    """A wrapper with weights of its own, which inference uses."""

    _is_trained: bool

    def __init__(self, spec: WrapperSpec, nested: Rule, params: Tensor) -> None:
        super().__init__(spec, nested, params)
        self.state["weights"] = params.detach().clone()

    def separate_weights(self, params: Tensor | None, once_trained: bool) -> Tensor | None:
        # Until the first step, the parameters may have been written to and the copy be stale.
        if once_trained and not self._is_trained:
            if params is not None and is_capturing(self.device):
                return torch.where(self.n_steps > 0, self.state["weights"], params.detach())
            self._is_trained = bool(self.n_steps > 0)
            if not self._is_trained:
                return None
        return self.state["weights"]

    def _forget_cached(self) -> None:
        super()._forget_cached()
        self._is_trained = False


class Ema(WeightKeeper):
    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        self.nested.step(params, gradient, enabled)
        inner = self.nested.separate_weights(params, once_trained=False)
        source = params if inner is None else inner
        tensors = (self.n_steps, self.state["weights"])
        self._run(reference.ema, kernels.ema, enabled, (source,), *tensors)


class Average(WeightKeeper):
    spec: AverageSpec

    def __init__(self, spec: AverageSpec, nested: Rule, params: Tensor) -> None:
        super().__init__(spec, nested, params)
        self.state["ring"] = self._zeros(spec.n_samples, kernels.ring_stride(self.layout.n_params))

    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        self.nested.step(params, gradient, enabled)
        tensors = (self.n_steps, self.state["weights"], self.state["ring"])
        self._run(reference.average, kernels.average, enabled, (params,), *tensors)


class Lookahead(WeightKeeper):
    def __init__(self, spec: WrapperSpec, nested: Rule, params: Tensor) -> None:
        super().__init__(spec, nested, params)
        self.accepts_deferred_gradient = False  # it moves the parameters between gradient and step

    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        gradient, tensors = self._checked(gradient), (self.n_steps, self.state["weights"])
        self._run(reference.lookahead, kernels.lookahead, enabled, (params,), *tensors)
        self.nested.step(params, gradient, enabled)
