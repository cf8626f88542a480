"""One step of any model: the loss, its gradient, the decision to take it, and the update."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusefield.autodiff.held_calls import HeldCalls, held_calls
from fusefield.base.capture import refuse_capture, waiting_allowed
from fusefield.base.torch_internals import has_gradient_hooks
from fusefield.kernels import AdamStep
from fusefield.modules import Module
from fusefield.optimizers.guard import Guard
from fusefield.optimizers.update import as_vector
from fusefield.reference.model import given_seed
from fusefield.specs.optimizer import OptimizerSpec
from fusefield.training.general.loss_scale import LossScale
from fusefield.training.general.losses import Survey, copied, detached, loss_in, survey
from fusefield.training.general.parameters import Parameters
from fusefield.training.ranks import Ranks, digest
from fusefield.training.seeds import SEED_BITS, SEED_STRIDE, seed_of_rank

# Gives the loss, and whatever else the step is to return.
Forward = Callable[[], tuple[Tensor, Any]]


class Outcome(NamedTuple):
    outputs: Any
    updated: list[Tensor]
    outsiders: list[tuple[Tensor, Tensor]]  # leaves that are not the model's, with their gradients
    is_repeatable: bool  # whether the next step would run the same kernels

    def handed_over(self) -> Outcome:
        """Ends a step that is not being captured."""
        accumulate(self.outsiders)
        return self._replace(outputs=copied(self.outputs))


class Descent:
    """All that changes from step to step is on the device, so that a step can be captured.

    `generation` grows whenever any of that moves or goes, which outdates every captured step.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        specs: Mapping[str, OptimizerSpec],
        max_gradient_norm: float | None,
        ranks: Ranks | None,
    ) -> None:
        self.model, self.ranks, self._max_gradient_norm = model, ranks, max_gradient_norm
        device, self.generation = device_of(model), 0
        self.parameters = Parameters(model, specs, device)
        self.guard, self.scale = Guard(device), LossScale(None, device)
        seeds = [each.seed for each in model.modules() if isinstance(each, Module)]
        self.seed_counter = torch.tensor(digest(seeds, SEED_BITS // 8), device=device)

    @property
    def device(self) -> torch.device:
        return self.seed_counter.device

    @torch.inference_mode(False)
    def follow(self) -> None:
        """Catches up with a model that has moved, or whose parameters were replaced."""
        device = device_of(self.model)
        if device != self.device:
            refuse_capture(device, "the first step after moving a model", "take one beforehand")
            self.guard = Guard(device, self.guard.n_skipped)
            self.scale = LossScale(self.scale.state, device)
            self.seed_counter = self.seed_counter.to(device)
        self.generation += self.parameters.follow(list(self.model.parameters()), device)

    def step(self, forward: Forward, outsiders: Sequence[Tensor] | None = None) -> Outcome:
        """Of the leaves that are not the model's, all get a gradient, or only the `outsiders`."""
        self.follow()
        modules = list(self.model.modules())
        statistics = [(each, each.clone()) for each in _running_statistics(modules)]
        token = given_seed.set(self._next_seed(modules))
        try:
            # Held calls and the seed are this thread's, and waking another one takes long.
            with torch.autograd.set_multithreading_enabled(False):
                loss, outputs = forward()
                with torch.autocast(self.device.type, enabled=False), torch.no_grad():
                    outcome = self._descend(loss, outputs, outsiders)
                    for buffer, before in statistics:
                        buffer.copy_(buffer.where(self.guard.enabled != 0, before))
        finally:
            given_seed.reset(token)
            torch.clear_autocast_cache()  # of weights that have now changed
        return outcome

    def step_on(self, result_of_loss: Callable[[], Any]) -> Any:
        """A whole step that is not captured. Returns the result, detached."""

        def forward() -> tuple[Tensor, Any]:
            result = result_of_loss()
            return loss_in(result), detached(result)

        return self.step(forward).handed_over().outputs

    def _next_seed(self, modules: list[torch.nn.Module]) -> Tensor | None:
        if not any(isinstance(each, Module) and each._spec.is_stochastic for each in modules):
            return None
        return seed_of_rank(self.seed_counter.add_(SEED_STRIDE), self.ranks)

    def _descend(self, loss: Tensor, outputs: Any, only: Sequence[Tensor] | None) -> Outcome:
        everything: list[Tensor] = list(self.model.parameters())
        graph, own = survey(loss), set(everything)
        if own.isdisjoint(graph.leaves) and not graph.hides_leaves:
            raise ValueError(
                "the loss does not depend on any parameter of the model that requires a gradient:"
                " look for detach(), item(), no_grad() or frozen parameters"
            )
        params = [each for each in everything if each.requires_grad and each.numel()]
        others = [leaf for leaf in graph.leaves if leaf not in own]
        asked = None
        if only is not None and not graph.hides_leaves and not set(only).issuperset(others):
            others = list(filter(set(only).__contains__, others))
            asked = [*params, *others]
        if graph.has_half_gradients and not self.scale.is_calibrated:
            self._calibrate(loss, graph)
        held = self._calls_to_hold(graph.leaves, own)

        earlier = [leaf.grad for leaf in others]
        try:
            for leaf in (*params, *others):
                leaf.grad = None
            self._backward(loss, asked, held)
            self._separate_gradients([*others, *params], held)
            value = loss.detach().to(self.device, torch.float32).reshape(())
            updated = self._update(value, params, held)
            is_taken = self.guard.enabled != 0 if others else None
            outsiders = [
                (leaf, _unscaled(leaf.grad, self.scale.inverse, is_taken))
                for leaf in others
                if leaf.grad is not None and is_taken is not None
            ]
        finally:
            for param in params:
                param.grad = None
            for leaf, gradient in zip(others, earlier, strict=True):
                leaf.grad = gradient
        if self.ranks:
            loss.detach().copy_(value)
        self.scale.adapt(value, self.guard.status)
        is_repeatable = self.scale.is_calibrated or not graph.has_half_gradients
        return Outcome(outputs, updated, outsiders, is_repeatable)

    def _calibrate(self, loss: Tensor, graph: Survey) -> None:
        def overflows(scale: float) -> bool:
            if graph.hides_leaves:  # which rules `autograd.grad` out
                return False
            upstream = loss.new_full(loss.shape, scale, dtype=torch.float32).to(loss.dtype)
            found = torch.autograd.grad(
                loss, graph.leaves, upstream, retain_graph=True, allow_unused=True
            )
            return not all(each is None or each.to_dense().isfinite().all() for each in found)

        refuse_capture(self.device, "the first step with float16 gradients", "take one beforehand")
        with waiting_allowed(self.device):
            if loss.isfinite():
                self.scale.calibrate(overflows)
        self.generation += self.scale.is_calibrated

    def _calls_to_hold(self, leaves: list[Tensor], own: set[Tensor]) -> HeldCalls:
        """The pass of the largest parameter goes last, and decides for all."""
        free = [each for each in leaves if each in own and not has_gradient_hooks(each)]
        largest = max(free, key=Tensor.numel, default=None)
        needs_whole_gradient = self.ranks or self._max_gradient_norm is not None
        if largest is not None and largest.numel() and not needs_whole_gradient:
            self._make_state([largest])
            if self.parameters.of(largest).rule.accepts_deferred_gradient:
                return HeldCalls(largest, set(free) - {largest})
        return HeldCalls(None, set(free) - {largest})

    def _backward(self, loss: Tensor, asked: list[Tensor] | None, held: HeldCalls) -> None:
        token = held_calls.set(held)
        try:
            loss.backward(self.scale.value.to(loss).expand(loss.shape), inputs=asked)
        finally:
            held_calls.reset(token)
        held.finish()

    def _separate_gradients(self, leaves: list[Tensor], held: HeldCalls) -> None:
        """Autograd hands out views of one gradient, which are about to be scaled in place."""
        in_use = [self.scale.state, *(call.upstream for call in held.calls)]
        taken = {each.untyped_storage().data_ptr() for each in in_use}
        for leaf in leaves:
            if leaf.grad is not None and not leaf.grad.is_sparse:
                if leaf.grad.untyped_storage().data_ptr() in taken:
                    leaf.grad = leaf.grad.clone()
                taken.add(leaf.grad.untyped_storage().data_ptr())

    def _make_state(self, params: list[Tensor]) -> None:
        if missing := [each for each in params if each not in self.parameters.trained]:
            with waiting_allowed(self.device):
                for param in missing:
                    self.parameters.of(param)

    def _update(self, loss: Tensor, params: list[Tensor], held: HeldCalls) -> list[Tensor]:
        """Returns the parameters that the step may have changed."""
        guard, of = self.guard, self.parameters.of
        if not self.ranks:
            params = [each for each in params if each.grad is not None]
        self._make_state(params)
        gradients = [_gradient_of(each, of(each).rule.dtype) for each in params]
        guard.unscale(gradients, self.scale.inverse)
        flags = [guard.enabled] * len(params)
        if self.ranks:
            shares = [loss.new_full((1,), each.grad is not None) for each in params]
            mean, *averages = self.ranks.average_each([loss.view(1), *gradients, *shares])
            gradients, shares = averages[: len(params)], averages[len(params) :]
            loss.copy_(mean[0])
            guard.unscale(gradients, torch.ones_like(loss))

        deferred = held.params if held.calls else None
        if deferred is not None:
            factor = guard.factor_or_nan(loss, self.scale.inverse)
            of(deferred).update(
                lambda adam: held.apply(AdamStep(adam.for_kernels(), factor, guard.status)),
                guard.enabled,
            )
        else:
            guard.check(loss, loss.new_empty(0))
        if self.ranks:  # a parameter that no rank has used is left alone
            flags = [guard.enabled * (share[0] > 0) for share in shares]
        if self._max_gradient_norm is not None:
            _clip(gradients, self._max_gradient_norm)
        for param, gradient, enabled in zip(params, gradients, flags, strict=True):
            of(param).update(gradient, enabled)
        self.parameters.tick(guard.enabled)
        return params if deferred is None else [*params, deferred]


def accumulate(gradients: Iterable[tuple[Tensor, Tensor]]) -> None:
    for leaf, gradient in gradients:
        leaf.grad = gradient if leaf.grad is None else leaf.grad + gradient


def device_of(model: torch.nn.Module) -> torch.device:
    params = list(model.parameters())
    devices = {each.device for each in params if each.requires_grad}
    if not params:
        raise ValueError(f"the model, a {type(model).__name__}, has no parameters to train")
    if len(devices) > 1:
        raise ValueError(
            f"the model's parameters are on {' and '.join(sorted(map(str, devices)))}, but must be"
            " on one device: call model.to(device). Fusefield's modules start on the GPU"
        )
    return devices.pop() if devices else params[0].device


def _running_statistics(modules: list[torch.nn.Module]) -> list[Tensor]:
    """A skipped step must not leave NaN in those of a normalisation."""
    tracking = (m for m in modules if m.training and vars(m).get("track_running_stats"))
    buffers = (each for module in tracking for each in module.buffers(recurse=False))
    return [each for each in buffers if not torch.nn.parameter.is_lazy(each)]


def _gradient_of(param: Tensor, dtype: torch.dtype) -> Tensor:
    if param.grad is None:
        return param.new_zeros(param.numel(), dtype=dtype)
    return as_vector(param.grad.to_dense(), dtype)


def _unscaled(gradient: Tensor, inverse: Tensor, is_taken: Tensor) -> Tensor:
    wide = gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32))
    return (wide * inverse.to(wide.device)).where(is_taken.to(wide.device), 0).to(gradient.dtype)


def _clip(gradients: list[Tensor], max_norm: float) -> None:
    holders = [each.detach() for each in gradients]
    for holder, gradient in zip(holders, gradients, strict=True):
        holder.grad = gradient
    torch.nn.utils.clip_grad_norm_(holders, max_norm)
