"""The configured optimizers, as a torch.optim.Optimizer for a hand-written training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, overload

import torch
from torch import Tensor

from fusefield import optimizers
from fusefield.base.capture import refuse_capture
from fusefield.base.torch_internals import disable_compiler
from fusefield.modules import Module
from fusefield.optimizers.rule import Rule, checked_rate, shortest_decimal
from fusefield.optimizers.update import as_vector, in_precision_of, refresh_master, swapped_in
from fusefield.specs.optimizer import parse_optimizer

# A parameter's state is its rule's, and these two.
_APPLIED_RATE = "lr"
_MASTER = "master_params"


class Optimizer(torch.optim.Optimizer):
    """A configured optimizer, for any module in a loop of your own.

    As in torch.optim, a parameter without a gradient is left alone, and its schedules stand still.
    A group's "lr" is the rate before any ExponentialDecay, and for a Composite the multiplier of
    its children's rates. Half parameters are updated through a float32 copy.

    Args:
        model: The module itself, not its parameters. The weights of Fusefield's networks are the
            matrix parameters, and all others non-matrix.
        config: An "otype" and its keys. A Composite's slices run through `model.parameters()` in
            order, frozen ones included.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> optimizer = fusefield.Optimizer(model, {"otype": "Adam", "learning_rate": 1e-2})
        >>> optimizer.zero_grad()
        >>> model(torch.rand(8, 2)).square().mean().backward()
        >>> optimizer.step()
    """

    # GradScaler then hands over its scale and overflow flag, rather than wait for the GPU.
    _step_supports_amp_scaling = True

    def __init__(self, model: torch.nn.Module, config: Mapping[str, Any]) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"model is a {type(model).__name__}, but must be a torch.nn.Module: "
                "pass the module itself, not its parameters"
            )
        self.spec = parse_optimizer(config)
        self.spec.check_size(sum(param.numel() for param in model.parameters()))
        self._matrices: dict[Tensor, tuple[tuple[int, int], ...]] = {
            module.params: module._spec.matrices
            for module in model.modules()
            if isinstance(module, Module)
        }
        self._rules: dict[Tensor, Rule] = {}
        self._is_swapped = False
        super().__init__(model.parameters(), {"lr": shortest_decimal(self.spec.initial_rate)})

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Updates each parameter that has a gradient, and returns what `closure` returned."""
        if self._is_swapped:
            raise RuntimeError("step() inside inference_weights() would be undone on leaving it")
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        rates = [_group_rate(group) for group in self.param_groups]
        with torch.no_grad():
            for group, rate in zip(self.param_groups, rates, strict=True):
                for param in group["params"]:
                    if param.grad is not None and param.numel() > 0:
                        self._update(param, param.grad, rate)
        return loss

    @contextlib.contextmanager
    def inference_weights(self) -> Iterator[None]:
        """Puts the weights of EMA, Average or Lookahead into the model, for the while."""
        pairs = []
        for param in filter(self.state.get, self._params()):
            weights = self._rule(param).inference_params(param.detach().reshape(-1))
            if weights is not None:
                pairs.append((param, weights))
        was_swapped, self._is_swapped = self._is_swapped, True
        try:
            with swapped_in(pairs):
                yield
        finally:
            self._is_swapped = was_swapped

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes over what `state_dict` holds. Nothing changes if it does not fit."""
        # The base class would convert moments and counters to each parameter's dtype.
        params = self._params()
        indices = [index for group in state_dict["param_groups"] for index in group["params"]]
        if len(indices) != len(params):
            raise ValueError(
                f"the optimizer state is for {len(indices)} parameter tensors, "
                f"but this optimizer has {len(params)}"
            )
        restored = {
            param: self._restore(param, state_dict["state"][index])
            for param, index in zip(params, indices, strict=True)
            if state_dict["state"].get(index)
        }
        super().load_state_dict({**state_dict, "state": {}})
        for param, (rule, state) in restored.items():
            self._rules[param], self.state[param] = rule, state

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "spec": self.spec, "_matrices": self._matrices}

    def __setstate__(self, values: dict[str, Any]) -> None:
        super().__setstate__(values)
        self._rules = {}
        self.__dict__.setdefault("_is_swapped", False)

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    @disable_compiler  # the compiler cannot follow kernels on raw pointers
    def _update(self, param: Tensor, gradient: Tensor, rate: float | Tensor) -> None:
        rule = self._rule(param)
        state = self.state[param]
        if isinstance(rate, Tensor):
            if rate.device != param.device:
                refuse_capture(param.device, 'a tensor "lr" on another device', "move it")
            rule.set_undecayed_rate(rate.to(param.device))
            state[_APPLIED_RATE] = None
        elif rate != state[_APPLIED_RATE]:
            rule.set_undecayed_rate(rate)
            state[_APPLIED_RATE] = rate

        gradient = as_vector(gradient.to_dense(), rule.dtype)
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if scale is not None:
            gradient /= scale.to(param.device)
        enabled = None if found_inf is None else (found_inf == 0).to(param.device, torch.int32)

        values = as_vector(param, param.dtype)
        if param.dtype != rule.dtype:
            values = refresh_master(state[_MASTER], values)
        rule.step(values, gradient, enabled)
        if values.data_ptr() == param.data_ptr():
            torch.autograd.graph.increment_version(param)  # kernels write behind autograd's back
        else:
            param.copy_(values.view(param.shape))

    def _rule(self, param: Tensor) -> Rule:
        """`self.state` is the truth: the rule follows when that is replaced or the model moves."""
        rule, state = self._rules.get(param), self.state[param]
        if (
            rule is None
            or rule.device != param.device
            or rule.dtype != torch.promote_types(param.dtype, torch.float32)
            or (_MASTER in state) != (param.dtype != rule.dtype)
            or any(state.get(name) is not tensor for name, tensor in rule.state_dict().items())
        ):
            refuse_capture(
                param.device, "the step that creates an optimizer's state", "take one beforehand"
            )
            rule, self.state[param] = self._restore(param, state)
            self._rules[param] = rule
        return rule

    @torch.inference_mode(False)  # state that is made during an evaluation must stay writable
    def _restore(self, param: Tensor, saved: Mapping[str, Any]) -> tuple[Rule, dict[str, Any]]:
        """A rule for `param` as it is now, with a copy of the `saved` state if there is any."""
        if not param.is_floating_point():
            raise TypeError(f"a parameter is {param.dtype}, but only real ones can be trained")
        begin = 0
        for earlier in self._params():
            if earlier is param:
                break
            begin += earlier.numel()
        spec = self.spec.restricted(begin, begin + param.numel())
        values = param.detach().reshape(-1)
        rule = optimizers.create(spec, param.numel(), self._matrices.get(param, ()), values)
        state: dict[str, Any] = dict(rule.state_dict())
        if saved:
            rule.load_state_dict(
                {
                    name: in_precision_of(state.get(name), value)
                    for name, value in saved.items()
                    if name not in (_APPLIED_RATE, _MASTER)
                }
            )
        state[_APPLIED_RATE] = saved.get(_APPLIED_RATE)
        if param.dtype != rule.dtype:
            state[_MASTER] = saved.get(_MASTER, values).to(param.device, rule.dtype, copy=True)
            if state[_MASTER].shape != values.shape:
                raise ValueError(
                    f"the optimizer state's {_MASTER} has {state[_MASTER].numel()} values, "
                    f"but the parameter has {param.numel()}"
                )
        return rule, state


def _group_rate(group: Mapping[str, Any]) -> float | Tensor:
    rate = group["lr"]
    return rate.detach().reshape(()) if isinstance(rate, Tensor) else checked_rate(rate)
