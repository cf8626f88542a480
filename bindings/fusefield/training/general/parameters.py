"""The optimizer's state for each of a model's parameters, which may change from step to step."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusefield import optimizers
from fusefield.base.capture import refuse_capture
from fusefield.base.torch_internals import parameter_of
from fusefield.modules import Module
from fusefield.optimizers.rule import Rule, checked_rate
from fusefield.optimizers.update import as_vector, in_precision_of, refresh_master
from fusefield.specs.optimizer import OptimizerSpec
from fusefield.training.general.parts import REST, parts_of_parameters


@dataclass
class Trained:
    param: Tensor
    part: str
    rule: Rule
    master: Tensor | None  # a half parameter in float32

    @property
    def fits(self) -> bool:
        """Whether the parameter is still where, and as precise as, it was."""
        dtype = torch.promote_types(self.param.dtype, torch.float32)
        is_half = dtype != self.param.dtype
        found = self.rule.device, self.rule.dtype, self.master is not None
        return found == (self.param.device, dtype, is_half)

    def values(self) -> Tensor:
        values = as_vector(self.param.detach(), self.param.dtype)
        return values if self.master is None else refresh_master(self.master, values)

    def update(self, gradient: Tensor | Callable[[optimizers.Adam], None], enabled: Tensor) -> None:
        values = self.values()
        self.rule.step(values, gradient, enabled)
        if values.data_ptr() == self.param.data_ptr():
            increment_version(self.param)  # kernels write behind autograd's back
        else:
            self.param.detach().copy_(values.view(self.param.shape))


class Parameters:
    """A parameter gets its state with its first gradient, so a frozen one costs no memory.

    Each part has a clock: its optimizer over one number, which takes every step and so has the
    count of steps and the present rate, whichever parameters come and go.
    """

    def __init__(
        self, model: torch.nn.Module, specs: Mapping[str, OptimizerSpec], device: torch.device
    ) -> None:
        self._model, self.specs = model, specs
        self.trained: dict[Tensor, Trained] = {}
        self._zero, self._idle = torch.zeros(2, 4, dtype=torch.float32, device=device)[:, :1]
        self.clocks = {
            part: optimizers.create(spec.restricted(0, 1), 1, (), self._idle)
            for part, spec in specs.items()
        }
        owners = parts_of_parameters(model, specs)
        for part, spec in specs.items():
            spec.check_size(sum(_size(param) for param, own in owners.items() if own == part))

    def set_learning_rate(self, rate: float) -> None:
        """Parts keep their configured ratio to the rest."""
        rate, initial = checked_rate(rate), self.specs[REST].initial_rate
        rates = {part: rate * s.initial_rate / initial for part, s in self.specs.items() if initial}
        rates[REST] = rate
        rules = [*self.clocks.items(), *((each.part, each.rule) for each in self.trained.values())]
        for part, rule in rules:
            if part in rates:
                rule.set_current_rate(rates[part])

    def tick(self, enabled: Tensor) -> None:
        for clock in self.clocks.values():
            clock.step(self._idle, self._zero, enabled)

    def follow(self, params: Sequence[Tensor], device: torch.device) -> bool:
        """Catches up with the model's `params`, on `device`. Returns whether any state changed."""
        present, changed = set(params), bool(self._zero.device != device)
        if changed:
            self._zero, self._idle = self._zero.to(device), self._idle.to(device)
            for clock in self.clocks.values():
                clock.to(device)
        for param, old in list(self.trained.items()):
            if param not in present or param.numel() != old.rule.layout.n_params:
                del self.trained[param]
                changed = True
            elif not old.fits:
                self.trained[param], changed = self._converted(old), True
        return changed

    def of(self, param: Tensor) -> Trained:
        if param not in self.trained:
            self.trained[param] = trained = self.new_state(param)
            trained.rule.set_current_rate(self.clocks[trained.part].learning_rate)
        return self.trained[param]

    def new_state(self, param: Tensor) -> Trained:
        refuse_capture(param.device, "a parameter's first step", "take one beforehand")
        if not param.is_floating_point():
            raise TypeError(f"a parameter is {param.dtype}, but only real ones can be trained")
        owners, begin = parts_of_parameters(self._model, self.specs), 0
        for earlier, part in owners.items():
            if earlier is param:
                break
            begin += _size(earlier) * (part == owners[param])
        spec = self.specs[part].restricted(begin, begin + param.numel())
        module = self.module_of(param)
        values = param.detach().reshape(-1)
        rule = optimizers.create(spec, len(values), module._spec.matrices if module else (), values)
        return Trained(param, part, rule, None if param.dtype == rule.dtype else values.float())

    def module_of(self, param: Tensor) -> Module | None:
        ours = (each for each in self._model.modules() if isinstance(each, Module))
        return next((each for each in ours if parameter_of(each, "params") is param), None)

    def inference_weights(self) -> list[tuple[Tensor, Tensor]]:
        """The parameters that have averaged weights, each with those."""
        pairs = (
            (param, each.rule.inference_params(param.detach().reshape(-1)))
            for param, each in self.trained.items()
        )
        return [(param, weights) for param, weights in pairs if weights is not None]

    def _converted(self, old: Trained) -> Trained:
        new = self.new_state(old.param)
        own, kept = new.rule.state_dict(), old.rule.state_dict()
        new.rule.load_state_dict({name: in_precision_of(own[name], kept[name]) for name in own})
        if new.master is not None and old.master is not None:
            new.master.copy_(old.master)
        return new


def _size(param: Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(param) else param.numel()
