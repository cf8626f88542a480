"""Shampoo. Its products and roots are torch's, and the host decides when roots are due."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from fusefield.base.capture import refuse_capture
from fusefield.cuda.updates import optimizer as kernels
from fusefield.optimizers.rule import Gradient, Leaf
from fusefield.reference import optimizer as reference
from fusefield.specs.optimizer import ShampooSpec
from fusefield.specs.param_layout import ParamLayout

_SIDES = ("left", "right")


class Shampoo(Leaf):
    """Consecutive matrices of one shape form a run, which is handled as one batch."""

    spec: ShampooSpec
    _most_steps: int | None  # the step count if none was skipped since the host last read it

    def __init__(self, spec: ShampooSpec, layout: ParamLayout, params: Tensor) -> None:
        super().__init__(spec, layout, params)
        self.state["first_moments"] = self._zeros(layout.n_params)
        self.state["second_moments"] = self._zeros(layout.n_params)
        self._workspace["directions"] = self._zeros(layout.n_matrix_params)
        self._run_shapes = [
            (len(list(run)), *shape) for shape, run in itertools.groupby(layout.matrices)
        ]
        for run, (count, rows, columns) in enumerate(self._run_shapes):
            self.state[f"momentum.{run}"] = self._zeros(count, rows, columns)
            for side, size in zip(_SIDES, (rows, columns), strict=True):
                self.state[f"{side}_statistics.{run}"] = self._zeros(count, size, size)
                self.state[f"{side}_root.{run}"] = self._zeros(count, size, size)

    def step(self, params: Tensor, gradient: Gradient, enabled: Tensor | None = None) -> None:
        refuse_capture(self.device, "Shampoo", "the host decides when its roots are due")
        gradient, directions = self._checked(gradient), self._workspace["directions"]
        state = [self.state[n] for n in ("n_steps", "rate", "first_moments", "second_moments")]
        operation = (reference.shampoo_moments, kernels.shampoo_moments)
        may_be_enabled = self._run(*operation, enabled, (params, gradient), *state, directions)
        if not (may_be_enabled and self._run_shapes):
            return
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            self._update_matrices(params, gradient, enabled)
            self._renew_roots(enabled)

    def _update_matrices(self, params: Tensor, gradient: Tensor, enabled: Tensor | None) -> None:
        """Computes a skipped step too, and the device discards it, so the host need not wait."""
        spec, state, t = self.spec, self.state, self.n_steps.double()
        measures = t > 0 if enabled is None else enabled != 0
        moves = measures & (t > 1)  # the first step has no roots yet
        statistics_weight, momentum_weight = (
            ((1 - beta) / (1 - torch.full_like(t, beta) ** t)).to(self.dtype)
            for beta in (spec.beta3, spec.beta_shampoo)
        )
        directions = self._workspace["directions"]
        vectors, end = (params, directions, directions if spec.cg_on_momentum else gradient), 0
        for run, shape in enumerate(self._run_shapes):
            begin, end = end, end + math.prod(shape)
            weights, direction, measured = (v[begin:end].view(shape) for v in vectors)
            for side, factor in zip(_SIDES, (measured, measured.mT), strict=True):
                mean = state[f"{side}_statistics.{run}"]
                _replace_if(measures, mean, mean.lerp(factor @ factor.mT, statistics_weight))
            preconditioned = state[f"left_root.{run}"] @ direction @ state[f"right_root.{run}"]
            momentum, rate = state[f"momentum.{run}"], state["rate"]
            _replace_if(moves, momentum, momentum.lerp(preconditioned, momentum_weight))
            if spec.frobenius_normalization:
                wanted, found = (
                    torch.linalg.matrix_norm(m, keepdim=True) for m in (direction, momentum)
                )
                rate = rate * torch.where(found == 0, 0, wanted / found)
            moved = reference.decayed(weights, spec.decay, rate) - rate * momentum
            _replace_if(moves, weights, moved)

    def _renew_roots(self, enabled: Tensor | None) -> None:
        """Waits for the device only when roots may be due, whose eigenvalues wait in any case."""
        if self._most_steps is not None and not self._runs_due(self._most_steps + 1):
            self._most_steps += 1
            return
        t = self._most_steps = int(self.n_steps)
        if enabled is not None and not enabled:
            return
        for run, side in itertools.product(self._runs_due(t), _SIDES):
            root = self._inverse_fourth_root(self.state[f"{side}_statistics.{run}"])
            self.state[f"{side}_root.{run}"].copy_(root)

    def _forget_cached(self) -> None:
        super()._forget_cached()
        self._most_steps = None

    def _runs_due(self, t: int) -> list[int]:
        n_runs = len(self._run_shapes)
        if t == 1:
            return list(range(n_runs))
        turn, remainder = divmod(t, max(1, (10 if t < 100 else 200) // n_runs))
        return [] if remainder else [turn % n_runs]

    def _inverse_fourth_root(self, statistics: Tensor) -> Tensor:
        if not statistics.isfinite().all():  # eigh would raise; other optimizers give NaN
            return torch.full_like(statistics, torch.nan)
        values, vectors = torch.linalg.eigh(statistics.double())
        damped = (1 - self.spec.identity) * values.clamp(min=0) + self.spec.identity
        root: Tensor = (vectors * damped.pow(-0.25).unsqueeze(-2)) @ vectors.mT
        return root


def _replace_if(condition: Tensor, old: Tensor, new: Tensor) -> None:
    torch.where(condition, new, old, out=old)
