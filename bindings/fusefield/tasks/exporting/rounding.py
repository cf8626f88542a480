"""Rounding a model's weights as far as its quality allows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fusefield.modules import Module
from fusefield.tasks.errors import TaskError
from fusefield.tasks.exporting.files import modules_of
from fusefield.tasks.exporting.packing import Packed, harm_of_blocks, pack, unpack
from fusefield.tasks.exporting.quality import Judge

MAX_LOSS_DB = 1.0
_AIM_DB = 0.5  # on an estimate, so that the score seldom has to be taken twice
_SENSITIVITY_DRAWS, _POINTS_PER_DRAW = 8, 2**15
_KEPT_SHARES = (0, *(2.0**-n for n in (12, 10, 8, 6, 5, 4, 3, 2, 1)), 1)


@dataclass(frozen=True)
class Rounded:
    packed: dict[str, Packed]
    psnr: float
    kept_share: float
    """Of the blocks of int8, those that stay float16."""


class Weights:
    """The parameters of a model's modules, or with `grids_only` those of their grids."""

    def __init__(self, model: nn.Module, grids_only: bool = False) -> None:
        self._modules, self._views = {}, {}
        for name, module in modules_of(model).items():
            first = module._spec.n_network_params if grids_only else 0
            if first < len(module.params):
                self._modules[name], self._views[name] = module, module.params.data[first:]
        self._exact = {name: view.float().clone() for name, view in self._views.items()}
        if not all(each.isfinite().all() for each in self._exact.values()):
            raise TaskError("the run has diverged: its weights are not all finite")

    def rounded(self, dtype: str, judge: Judge, psnr: float) -> Rounded:
        """`psnr` is the judge's score of the weights as they are.

        In int8, ever more of the blocks that suffer most stay float16, until little is lost.
        """
        if dtype != "int8" or not self._exact:
            packed = {name: pack(each, dtype) for name, each in self._exact.items()}
            with self.replaced_by(packed):
                return Rounded(packed, judge.score(), 0)
        harms = [
            harm_of_blocks(each, _sensitivities(self._modules[name])[-len(each) :])
            for name, each in self._exact.items()
        ]
        ranks = torch.cat(harms).argsort(descending=True, stable=True).argsort()
        least_estimate = judge.estimate() - _AIM_DB
        for n_kept in sorted({math.ceil(share * len(ranks)) for share in _KEPT_SHARES}):
            marks = (ranks < n_kept).split([len(each) for each in harms])
            packed = {
                name: pack(each, dtype, is_kept)
                for (name, each), is_kept in zip(self._exact.items(), marks, strict=True)
            }
            with self.replaced_by(packed):
                is_last = n_kept == len(ranks)
                score = (
                    judge.score() if is_last or judge.estimate() >= least_estimate else -math.inf
                )
            if score >= psnr - MAX_LOSS_DB:
                break
        return Rounded(packed, score, n_kept / len(ranks))

    @contextmanager
    def replaced_by(self, packed: dict[str, Packed]) -> Iterator[None]:
        before = {name: view.clone() for name, view in self._views.items()}
        try:
            for name, view in self._views.items():
                view.copy_(_finite(unpack(packed[name])[: len(view)]))
            yield
        finally:
            for name, view in self._views.items():
                view.copy_(before[name])


def _sensitivities(module: Module) -> Tensor:
    """The squares of the outputs' derivatives by each parameter, summed over the unit cube.

    With a random sign for each output, the square of a gradient is that sum on average.
    """
    params, generator = module.params, torch.Generator().manual_seed(0)
    total = torch.zeros_like(params, dtype=torch.float32)
    params.requires_grad_(True)
    try:
        for _ in range(_SENSITIVITY_DRAWS):
            points = torch.rand(_POINTS_PER_DRAW, module.n_input_dims, generator=generator)
            outputs = module(points.to(params.device))
            signs = torch.randint(2, outputs.shape, generator=generator) * 2 - 1
            (gradient,) = torch.autograd.grad(outputs, params, signs.to(outputs))
            total += gradient.float().square()
    finally:
        params.requires_grad_(False)
    return total.nan_to_num_()


def _finite(weights: Tensor) -> Tensor:
    if not weights.isfinite().all():
        raise TaskError("some weights are too large for float16; use --dtype float32")
    return weights
