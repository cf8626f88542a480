"""Shampoo. Its products and roots are torch's, and the host decides when roots are due."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from fusefield.capture import refuse_capture
from fusefield.cuda import optimizer as kernels
from fusefield.optimizers.rule import Gradient, Leaf
from fusefield.reference import optimizer as reference
from fusefield.specs.optimizer import ShampooSpec
from fusefield.specs.param_layout import ParamLayout

_SIDES = ("left", "right")


class Shampoo(Leaf):
    """Consecutive matrices of one shape form a run, which is handled as one batch."""

    spec: ShampooSpec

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
        if enabled is not None and not enabled:
            return
        gradient, directions = self._checked(gradient), self._workspace["directions"]
        state = [self.state[n] for n in ("n_steps", "rate", "first_moments", "second_moments")]
        operation = (reference.shampoo_moments, kernels.shampoo_moments)
        self._run(*operation, None, (params, gradient), *state, directions)
        if not self._run_shapes:
            return
        t, begin = int(self.n_steps), 0
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            for run, shape in enumerate(self._run_shapes):
                end = begin + shape[0] * shape[1] * shape[2]
                matrices = (v[begin:end].view(shape) for v in (params, gradient, directions))
                self._update_run(run, t, *matrices)
                begin = end
            for run in self._runs_due(t):
                for side in _SIDES:
                    root = self._inverse_fourth_root(self.state[f"{side}_statistics.{run}"])
                    self.state[f"{side}_root.{run}"].copy_(root)

    def _update_run(
        self, run: int, t: int, params: Tensor, gradient: Tensor, direction: Tensor
    ) -> None:
        spec, state = self.spec, self.state
        measured = direction if spec.cg_on_momentum else gradient
        weight = reference.newest_weight(spec.beta3, t)
        state[f"left_statistics.{run}"].lerp_(measured @ measured.mT, weight)
        state[f"right_statistics.{run}"].lerp_(measured.mT @ measured, weight)
        if t == 1:  # there are no roots yet
            return
        preconditioned = state[f"left_root.{run}"] @ direction @ state[f"right_root.{run}"]
        momentum = state[f"momentum.{run}"]
        momentum.lerp_(preconditioned, reference.newest_weight(spec.beta_shampoo, t))
        rate = state["rate"]
        if spec.frobenius_normalization:
            wanted, found = (
                torch.linalg.matrix_norm(m, keepdim=True) for m in (direction, momentum)
            )
            rate = rate * torch.where(found == 0, 0, wanted / found)
        params.copy_(reference.decayed(params, spec.decay, rate) - rate * momentum)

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
