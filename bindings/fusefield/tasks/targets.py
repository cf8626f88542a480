"""Data as something to train on: batches in unit coordinates and values, and scores."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from fusefield.tasks import lattice
from fusefield.tasks.data import Array, Holes, Raster, Samples
from fusefield.tasks.domain import Domain
from fusefield.tasks.errors import TaskError, counted
from fusefield.tasks.lattice import Predictor
from fusefield.tasks.valid_cells import ValidCells
from fusefield.tasks.writers import write_raster, writing

Batch = tuple[Tensor, Tensor]
"""Points and their values, with NaN in holes."""
Step = tuple[Tensor, ...]
"""The arguments of `Trainer.step`: points, values, and a `pdf` if single channels have holes."""
Scores = dict[str, float]

MAX_PSNR = 120.0  # stands in for the infinity of an exact match
PROBE_POINTS = 2**13
# On a GPU one small torch operation costs the host a tenth of a training step, so many steps are
# drawn at once. A CPU does best with what fits in its caches.
_VALUES_PER_DRAW = {"cuda": 5 * 2**22, "cpu": 5 * 2**17}
_MAX_STEPS_PER_DRAW = 256
_MAX_CPU_COPY_BYTES = 2**28
_MAX_GRID_SAMPLE_AXES = 3
# A loss is divided by its pdf, so this switches it off. Infinity would make some losses NaN.
_PDF_OF_A_HOLE = 2.0**100
# Half the least weight that a cell has in the interpolation at a point within it.
_MIN_KNOWN_WEIGHT = 1 / 16


class Target(ABC):
    """`probe` is a small, fixed batch whose error stands for that of the whole."""

    probe: Batch
    result_file: str

    def __init__(self, domain: Domain, device: torch.device, holes: Holes | None = None) -> None:
        self.domain = domain
        self.device = device
        self._has_partial_holes = bool(holes and not holes.are_whole_pixels)

    def batches(self, batch: int, seed: int, first_step: int = 0) -> Iterator[Step]:
        """Endless batches. That of a step depends on the seed alone, so a run can resume."""
        width = len(self.domain.coordinates.low) + len(self.domain.values.low)
        n_steps = _VALUES_PER_DRAW[self.device.type] // (batch * width)
        n_steps = max(1, min(n_steps, _MAX_STEPS_PER_DRAW))
        generator = torch.Generator(self.device)
        first_draw, n_done = divmod(first_step, n_steps)
        for draw in itertools.count(first_draw):
            generator.manual_seed(mixed_seed(seed, draw))
            drawn = self._as_step(*self.draw(n_steps * batch, generator, draw * n_steps * batch))
            steps = zip(*(each.split(batch) for each in drawn), strict=True)
            yield from itertools.islice(steps, n_done, None)
            n_done = 0

    def probe_error(self, predict: Predictor) -> Tensor:
        """The mean squared error on the probe, without waiting for the device."""
        points, values = self.probe
        fit = self.limited(predict(points))
        if not self._has_partial_holes:
            return torch.nn.functional.mse_loss(fit, values)
        is_known = ~values.isnan()
        return torch.where(is_known, fit - values, 0).square().sum() / is_known.sum()

    def limited(self, outputs: Tensor) -> Tensor:
        """Outputs as they are scored and written."""
        return outputs

    @abstractmethod
    def draw(self, n: int, generator: torch.Generator, n_before: int = 0) -> Batch:
        """`n_before` is how many the run has drawn so far."""

    @abstractmethod
    def evaluate(self, predict: Predictor, path: Path | None) -> Scores:
        """Scores the field's version of the data, NaN if that is not finite, and may write it."""

    def _as_step(self, points: Tensor, values: Tensor) -> Step:
        if not self._has_partial_holes:
            return points, values
        pdf = torch.ones_like(values).masked_fill_(values.isnan(), _PDF_OF_A_HOLE)
        return points, values.nan_to_num(0.5), pdf


class RasterTarget(Target):
    """Values are interpolated linearly between pixel centres, and are flat beyond them.

    Holes have no weight in that, and no point is drawn in a pixel that is missing altogether.
    """

    def __init__(self, raster: Raster, domain: Domain, device: torch.device) -> None:
        super().__init__(domain, device, raster.holes)
        self.raster = raster
        self.result_file = f"reconstruction{raster.suffix}"
        n_cells, n_channels = math.prod(raster.size), raster.n_outputs
        n_weights = n_channels if self._has_partial_holes else 1 if raster.holes else 0
        has_room = _has_room(4 * n_cells * (n_channels + n_weights), device)
        self._copy = self._unit_copy(n_weights) if has_room else None
        self._minus_one = torch.full((), -1.0, device=device)
        self._size = torch.tensor(raster.size, dtype=torch.float64, device=device)
        home = device if has_room else torch.device("cpu")
        self._valid = ValidCells(raster, home) if raster.holes else None
        generator = torch.Generator().manual_seed(0)
        if self._valid:
            cells = self._valid.draw(PROBE_POINTS, generator)
        else:
            cells = torch.randint(n_cells, (PROBE_POINTS,), generator=generator)
        self.probe = self.at(cells.to(device))

    def limited(self, outputs: Tensor) -> Tensor:
        return lattice.clamped(outputs)

    def draw(self, n: int, generator: torch.Generator, n_before: int = 0) -> Batch:
        points = torch.rand(n, self.raster.n_inputs, generator=generator, device=self.device)
        if self._valid:
            centres = lattice.centres(self._valid.draw(n, generator), self.raster.size)
            points = centres.addcdiv_(points - 0.5, self._size).float()
        return points, self.sample(points)

    def sample(self, points: Tensor) -> Tensor:
        if self._copy is None:
            return torch.from_numpy(self._interpolate(points.cpu().numpy())).to(self.device)
        n, n_dims = points.shape
        if n_dims > _MAX_GRID_SAMPLE_AXES:
            return self._averaged(self._blend(self._copy, points))
        grid, planes = torch.add(self._minus_one, points, alpha=2), self._copy.movedim(-1, 0)[None]
        lookup = functools.partial(grid_sample, padding_mode="border", align_corners=False)
        if points.is_cuda:  # with a picture for each point, the values need no transposing
            planes = planes.expand(n, *planes.shape[1:])
            return self._averaged(lookup(planes, grid.view(n, *[1] * n_dims, n_dims)).view(n, -1))
        sums = lookup(planes, grid.view(*[1] * n_dims, n, n_dims)).view(-1, n)
        return self._averaged(sums.T).contiguous()

    def at(self, cells: Tensor) -> Batch:
        """The centres and values of cells that are counted with x fastest."""
        return lattice.centres(cells, self.raster.size).float(), self._values_of(cells, ())

    def evaluate(self, predict: Predictor, path: Path | None) -> Scores:
        """The error is taken before rounding to the data's type."""
        errors = Errors(self.domain)

        def scored() -> Iterator[Batch]:
            size = self.raster.size
            for rows in lattice.tiles(size, self.device, "Evaluating"):
                fit = self.limited(predict(lattice.row_centres(rows, size).float()))
                reference = self._values_of(rows, size[:1])
                errors.add(fit, reference)
                yield fit, reference

        def tiles() -> Iterator[Array]:
            for fit, reference in scored():
                tile = domain.restore(fit.nan_to_num().cpu().numpy())
                yield np.ma.array(tile, mask=reference.isnan().cpu().numpy()) if holes else tile

        domain, holes, shape = self.domain, self.domain.holes, self.raster.values.shape
        notes = domain.icc_profile, domain.header, holes, domain.geometry
        if path:
            write_raster(path, shape, domain.dtype, tiles(), *notes)
        else:
            collections.deque(scored(), maxlen=0)
        return errors.scores()

    def _values_of(self, items: Tensor, item_shape: tuple[int, ...]) -> Tensor:
        """Unit values (n, channels) of numbered cells, or with the shape (width,) of rows."""
        if self._copy is not None:
            n_planes = self._copy.shape[-1]
            chosen = self._copy.view(-1, *item_shape, n_planes)[items]
            return self._averaged(chosen.view(-1, n_planes))
        shape = self.raster.values.shape
        index = np.unravel_index(items.cpu().numpy(), shape[: -1 - len(item_shape)])
        unit = self.domain.values.normalise(self.raster.values_at(index).reshape(-1, shape[-1]))
        return torch.from_numpy(unit).to(self.device)

    def _unit_copy(self, n_weights: int) -> Tensor:
        """The channels, and after them weights of 0 for a hole and 1 for a value."""
        *sides, n_channels = self.raster.values.shape
        copy = torch.empty(*sides, n_channels + n_weights, dtype=torch.float32, device=self.device)
        rows, start = copy.view(-1, copy.shape[-1]), 0
        for slab in self.raster.value_slabs():
            unit = self.domain.values.normalise(slab)
            if n_weights:
                unit = np.hstack([np.nan_to_num(unit), ~np.isnan(unit[:, :n_weights])])
            rows[start : start + len(slab)] = torch.from_numpy(unit)
            start += len(slab)
        return copy

    def _averaged(self, sums: Tensor) -> Tensor:
        """Values from rows of the copy, or from weighted sums of such rows."""
        if not self.raster.holes:
            return sums
        values, weights = sums.tensor_split([self.raster.n_outputs], dim=1)
        return values / weights.masked_fill(weights < _MIN_KNOWN_WEIGHT, math.nan)

    def _blend(self, copy: Tensor, points: Tensor) -> Tensor:
        """Weighted sums of the copy's rows, as `grid_sample` gives them for fewer axes."""
        rows, stride, sides = copy.view(-1, copy.shape[-1]), 1, []
        for length, along in zip(self.raster.size, points.T, strict=True):
            position = (along * length - 0.5).clamp(0, length - 1)
            below, share = position.long(), position.frac()
            above = (below + 1).clamp(max=length - 1)
            sides.append([(below * stride, 1 - share), (above * stride, share)])
            stride *= length
        sums = rows.new_zeros(len(points), rows.shape[1])
        for corner in itertools.product(*sides):
            offsets, weights = zip(*corner, strict=True)
            cells, weight = (
                functools.reduce(torch.add, offsets),
                functools.reduce(torch.mul, weights),
            )
            sums.addcmul_(rows.index_select(0, cells), weight[:, None])
        return sums

    def _interpolate(self, points: Array) -> Array:
        """From the values as the file stores them, which takes no memory, but longer."""
        values = self.raster.values
        last = np.array(values.shape[:-1])[:, None] - 1
        # Samples go along the last axis, because NumPy is slow along a short one.
        positions = np.clip(points.T[::-1].copy() * (last + 1) - 0.5, 0, last)
        below = positions.astype(np.int64)
        indices = below, np.minimum(below + 1, last)
        weights = 1 - (positions - below), positions - below
        total = np.zeros((values.shape[-1], len(points)))
        known_weight = np.zeros_like(total)
        for corner in itertools.product((0, 1), repeat=len(last)):
            index = tuple(indices[side][axis] for axis, side in enumerate(corner))
            weight = math.prod(weights[side][axis] for axis, side in enumerate(corner))
            if self.raster.holes:
                found = self.raster.values_at(index).T
                total += weight * np.nan_to_num(found)
                known_weight += weight * ~np.isnan(found)
            else:
                for channel, sums in enumerate(total):
                    sums += weight * values[..., channel][index]
        if self.raster.holes:
            total /= np.where(known_weight < _MIN_KNOWN_WEIGHT, np.nan, known_weight)
        return np.ascontiguousarray(self.domain.values.normalise(total.T))


class SampleTarget(Target):
    """Trains on some of the samples, and is scored on the others, if they have a target."""

    result_file = "predictions.npz"

    def __init__(
        self, samples: Samples, domain: Domain, device: torch.device, held_out: float
    ) -> None:
        super().__init__(domain, device, samples.holes)
        self.samples = samples
        rows = np.flatnonzero(samples.has_target(slice(None)))
        n_samples = len(rows)
        n_held_out = max(1, round(held_out * n_samples)) if held_out else 0
        if n_held_out >= n_samples:
            raise TaskError(
                f"holding out {held_out:g} of {counted(n_samples, 'sample')} leaves none to"
                " train on"
            )
        # The split ignores the run's seed, so that all runs on a file are scored alike.
        order = rows[np.random.default_rng(0).permutation(n_samples)]
        self._held_out_rows = order[:n_held_out]
        self._training_rows = order[n_held_out:]
        self.training = self._rows(self._training_rows)
        self.held_out = self._rows(self._held_out_rows) if n_held_out else None
        points, values = self.held_out or self.training
        self.probe = points[:PROBE_POINTS], values[:PROBE_POINTS]

    def draw(self, n: int, generator: torch.Generator, n_before: int = 0) -> Batch:
        points, values = self.training
        rows = torch.randint(len(points), (n,), generator=generator, device=self.device)
        return points.index_select(0, rows), values.index_select(0, rows)

    def evaluate(self, predict: Predictor, path: Path | None) -> Scores:
        predictions = np.empty(self.samples.targets.shape, self.domain.dtype)

        def score(rows: Array, points: Tensor, values: Tensor) -> Scores:
            errors, step = Errors(self.domain), lattice.POINTS_PER_TILE[self.device.type]
            for start in range(0, len(rows), step):
                tile = slice(start, start + step)
                fit = predict(points[tile])
                errors.add(fit, values[tile])
                predictions[rows[tile]] = self.domain.restore(fit.cpu().numpy())
            return errors.scores()

        training = score(self._training_rows, *self.training)
        scores = score(self._held_out_rows, *self.held_out) if self.held_out else training
        if path:
            self._write(predictions, path)
        return {
            **scores,
            **{f"training_{name}": value for name, value in training.items()},
            "held_out_samples": len(self._held_out_rows),
        }

    def _write(self, predictions: Array, path: Path) -> None:
        predictions[np.isnan(self.samples.targets)] = np.nan
        is_held_out = np.zeros(len(predictions), bool)
        is_held_out[self._held_out_rows] = True
        with writing(path) as draft, draft.open("wb") as file:
            np.savez(
                file, inputs=self.samples.inputs, predictions=predictions, held_out=is_held_out
            )

    def _rows(self, rows: Array) -> Batch:
        points = self.domain.coordinates.normalise(self.samples.inputs[rows])
        values = self.domain.values.normalise(self.samples.targets[rows])
        return torch.from_numpy(points).to(self.device), torch.from_numpy(values).to(self.device)


class Errors:
    """Sums squared errors in unit values, for the PSNR, and in the data's own, for the RMSE.

    A reference of NaN is a hole, and does not count.
    """

    def __init__(self, domain: Domain) -> None:
        self._scale = domain.values
        self._unit = self._own = 0.0
        self._count = 0

    def add(self, fit: Tensor, reference: Tensor) -> None:
        is_hole = reference.isnan()
        fit, reference = fit.masked_fill(is_hole, 0), reference.masked_fill(is_hole, 0)
        by_channel = (fit - reference).square().sum(dim=0, dtype=torch.float64).cpu().numpy()
        self._count += fit.numel() - int(is_hole.sum())
        self._unit += by_channel.sum()
        if self._scale.knee is None:
            self._own += by_channel @ np.subtract(self._scale.high, self._scale.low) ** 2
        else:
            ours, theirs = (self._scale.restore(each.cpu().numpy()) for each in (fit, reference))
            self._own += np.square(ours - theirs).sum()

    def scores(self) -> Scores:
        return {"psnr": psnr(self._unit / self._count), "rmse": math.sqrt(self._own / self._count)}


def psnr(mean_squared_error: float) -> float:
    if not math.isfinite(mean_squared_error):
        return math.nan
    if mean_squared_error < 10 ** (-MAX_PSNR / 10):
        return MAX_PSNR
    return -10 * math.log10(mean_squared_error)


def mixed_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])


def _has_room(n_bytes: int, device: torch.device) -> bool:
    """By the device's size, not by what is free, so that a resumed run decides the same."""
    if device.type == "cpu":
        return n_bytes <= _MAX_CPU_COPY_BYTES
    return bool(n_bytes <= torch.cuda.get_device_properties(device).total_memory // 4)
