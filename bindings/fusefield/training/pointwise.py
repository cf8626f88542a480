"""Training one module on a configured loss, with all its kernels planned together."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fusefield import optimizers
from fusefield.autodiff.evaluator import Evaluator
from fusefield.base.capture import refuse_capture
from fusefield.base.tensors import as_dense, as_rows
from fusefield.base.torch_internals import parameter_of
from fusefield.config.json_copy import json_copy
from fusefield.kernels import Batch, TrainingStep
from fusefield.modules import Module
from fusefield.optimizers.guard import Guard
from fusefield.optimizers.update import refresh_master
from fusefield.quantization import CANNOT_TRAIN, QuantizedModel
from fusefield.specs.loss import parse_loss
from fusefield.specs.optimizer import parse_optimizer
from fusefield.training import checkpoint, checkpoint_file
from fusefield.training.autograd_step import AutogradStep
from fusefield.training.ranks import Ranks, digest
from fusefield.training.seeds import SEED_BITS, SEED_STRIDE, seed_of_rank
from fusefield.training.stalls import stalled_error

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class PointwiseTraining:
    """The `Trainer` of a configured loss. Pickles of the first release hold these attributes."""

    is_captured = False

    # Made by `_follow`, for the model as it is then.
    _evaluator: Evaluator | None = None
    _step: TrainingStep
    _adam: optimizers.Adam
    _max_adam_samples: int

    def __init__(
        self,
        model: Module,
        loss_config: Mapping[str, Any],
        optimizer_config: Mapping[str, Any],
        process_group: ProcessGroup | None,
    ) -> None:
        if isinstance(model, QuantizedModel):
            raise TypeError(CANNOT_TRAIN)
        if not isinstance(model, Module):
            raise TypeError(
                f"a configured loss trains one Fusefield module, not {type(model).__name__}; for"
                " other models pass a function of the model and the batch as the loss, or write a"
                " loop with fusefield.Optimizer"
            )
        self.model = model
        spec, params = model._spec, model.params.detach()
        self._loss = parse_loss(loss_config)
        self._loss.check_width(spec.n_outputs)
        optimizer = parse_optimizer(optimizer_config)
        self._loss_config = json_copy(loss_config, "loss")
        self._optimizer_config = json_copy(optimizer_config, "optimizer")
        self._ranks = None if process_group is None else Ranks(process_group)
        first_seed = digest(model.seed % 2**64, n_bytes=SEED_BITS // 8)
        if self._ranks:
            setup = spec, params.dtype, self._loss, optimizer
            self._ranks.require_same(setup, "their model, loss or optimizer", params.device)
            self._ranks.copy_from_first(params)
            first_seed = self._ranks.value_of_first(first_seed, params.device)
        self._master: Tensor | None = None  # half parameters in float32
        with torch.inference_mode(False):  # state must stay writable
            self._rule = optimizers.create(
                optimizer, spec.n_params, spec.matrices, as_dense(params)
            )
            self._guard = Guard(params.device)
            self._seed_counter = torch.tensor(first_seed, device=params.device)
        self._place_state(params)

    @property
    def learning_rate(self) -> float:
        return self._rule.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._rule.learning_rate = rate

    @property
    def n_steps(self) -> int:
        return int(self._rule.n_steps)

    @property
    def skipped_steps(self) -> int:
        return self._guard.n_skipped

    def step(self, inputs: Tensor, targets: Tensor, pdf: Tensor | None = None) -> Tensor:
        params = parameter_of(self.model, "params")
        evaluator = self.model._evaluator_for(params)
        if evaluator is not self._evaluator:
            self._follow(evaluator, params)
        spec, device = evaluator.spec, params.device
        x = as_rows(inputs, spec.n_inputs, device, "inputs")
        y = as_rows(targets, spec.n_outputs, device, "targets")
        n_samples = x.shape[0]
        if x is not inputs or y is not targets or y.shape[0] != n_samples or pdf is not None:
            pdf = _checked_batch(inputs, targets, pdf)
        if not (n_samples or self._ranks):
            return torch.zeros((), dtype=torch.float32, device=device)

        kept = self._master
        master = as_dense(params) if kept is None else refresh_master(kept, params.detach())
        seed = self._next_seed() if spec.is_stochastic else 0
        batch = Batch(as_dense(x), as_dense(y), pdf, seed)
        if x.requires_grad and torch.is_grad_enabled():
            loss = self._step_after_gradient(batch, master.detach(), tracking=evaluator)
        elif not 0 < n_samples <= self._max_adam_samples:
            loss = self._step_after_gradient(batch, master.detach())
        elif self._rule is self._adam:
            loss = self._step.step_with_adam(
                batch, master, self._adam.for_kernels(), self._guard.status
            )
        else:
            loss = self._step_around_adam(batch, master)
        # Autograd cannot see a kernel's writes, and must refuse graphs from before them.
        increment_version(master)
        if master is not params:
            self._write_back(master, params.detach())
        if self._guard.has_stalled():
            raise stalled_error(evaluator, self._loss, params, batch, bool(self._ranks))
        return loss

    def predict(self, inputs: Tensor) -> Tensor:
        params = parameter_of(self.model, "params")
        evaluator = self.model._evaluator_for(params)
        if evaluator is not self._evaluator:
            self._follow(evaluator, params)
        averaged = self._rule.inference_params(params)
        return evaluator(inputs, params if averaged is None else averaged, torch.float32, False)

    def inference_weights(self) -> list[tuple[Tensor, Tensor]]:
        params = parameter_of(self.model, "params").detach()
        self._place_state(params)
        averaged = self._rule.inference_params(params)
        return [] if averaged is None else [(params, averaged)]

    def save(self, path: str | os.PathLike[str], metadata: dict[str, Any]) -> None:
        model = self.model
        params = parameter_of(model, "params").detach()
        model._evaluator_for(params)  # checks their size
        header = checkpoint.Header(
            kind=checkpoint.kind_of(model),
            spec=model._spec,
            seed=model.seed,
            dtype=model._chosen_dtype,
            params_dtype=params.dtype,
            loss=self._loss_config,
            optimizer=self._optimizer_config,
            n_steps=self.n_steps,
            skipped_steps=self.skipped_steps,
            seed_counter=int(self._seed_counter) % 2**SEED_BITS,
            learning_rate=self.learning_rate,
            metadata=metadata,
        )
        self._place_state(params)
        if self._master is not None:
            params = refresh_master(self._master, params)
        tensors = checkpoint.tensors_of(params, self._rule)
        checkpoint_file.write(path, header.description(), tensors, checkpoint.FORMAT)

    def load(
        self, file: checkpoint_file.Reader, header: checkpoint.Header, ranks: Ranks | None
    ) -> None:
        """Into what was just made from `header`, so that an error need not be undone."""
        self._carry_on(header, file.tensor(checkpoint.PARAMS))
        checkpoint.load_optimizer(file, self._rule)
        if ranks:
            ranks.require_same(file.checksum, "the checkpoint that they load", self._rule.device)
        self._ranks = ranks

    @torch.inference_mode(False)
    def restore(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Returns the file's metadata."""
        params = parameter_of(self.model, "params").detach()
        self.model._evaluator_for(params)  # checks their size
        with checkpoint_file.reading(path) as file:
            header = checkpoint.header_of(file)
            checkpoint.require_same_model(header.spec, self.model._spec, "the model")
            stored = file.tensor(checkpoint.PARAMS)
            state = checkpoint.stored_state(file, checkpoint.OPTIMIZER_PREFIX, self._rule)
        if self._ranks:
            self._ranks.require_same(file.checksum, "the checkpoint that they load", params.device)
        self._place_state(params)
        self.model.active_levels = header.spec.n_active_levels
        self._rule.load_state_dict(state)
        self._carry_on(header, stored)
        return header.metadata

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_evaluator": None, "_step": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with torch.inference_mode(False):  # the first release stored an int
            self._seed_counter = torch.as_tensor(state["_seed_counter"], device=self._rule.device)

    def _carry_on(self, header: checkpoint.Header, stored_params: Tensor) -> None:
        self.model.params.detach().copy_(stored_params)
        if self._master is not None:
            self._master.copy_(stored_params)
        self._guard.start_from(header.skipped_steps)
        self._seed_counter.fill_(header.seed_counter)

    def _follow(self, evaluator: Evaluator, params: Tensor) -> None:
        """Catches up with a model whose device, precision, levels or back end have changed."""
        self._place_state(params.detach())
        adam = None
        if self._rule.accepts_deferred_gradient and not self._ranks:
            self._adam = optimizers.deferred_adam(self._rule)
            adam = self._adam.spec
        own = evaluator.kernels.training_step(self._loss, adam) if evaluator.kernels else None
        self._step = own or AutogradStep(evaluator, self._loss)
        self._max_adam_samples = self._step.max_adam_samples if adam else 0
        self._evaluator = evaluator

    @torch.inference_mode(False)
    def _place_state(self, params: Tensor) -> None:
        device, is_half = params.device, params.element_size() < 4
        if not is_half:
            self._master = None
        if device == self._rule.device and is_half == (self._master is not None):
            return
        refuse_capture(device, "the first step after converting a model", "take one beforehand")
        guard, master = Guard(device, self._guard.n_skipped), self._master
        if is_half:
            master = params.float() if master is None else master.to(device)
        self._rule.to(device)
        self._guard, self._master = guard, master
        self._seed_counter = self._seed_counter.to(device)

    @torch.no_grad()
    def _write_back(self, master: Tensor, params: Tensor) -> None:
        if params.dtype is torch.float64:  # a skipped step must not even round them
            master = torch.where(self._guard.enabled != 0, master, params)
        params.copy_(master)

    def _next_seed(self) -> Tensor:
        """Not from PyTorch's generator, which a checkpoint does not hold."""
        return seed_of_rank(self._seed_counter.add_(SEED_STRIDE), self._ranks)

    def _step_around_adam(self, batch: Batch, master: Tensor) -> Tensor:
        losses, status = [], self._guard.status

        def apply(adam: optimizers.Adam) -> None:
            losses.append(self._step.step_with_adam(batch, master, adam.for_kernels(), status))

        self._rule.step(master, apply, self._guard.enabled)
        return losses[0]

    def _step_after_gradient(
        self, batch: Batch, master: Tensor, tracking: Evaluator | None = None
    ) -> Tensor:
        """With a `tracking` evaluator, the inputs get their gradient too."""
        n_samples, guard = batch.x.shape[0], self._guard
        dL_dx = None
        if n_samples and tracking:
            loss, gradient, dL_dx = AutogradStep(tracking, self._loss).loss_and_gradients(
                batch, master
            )
        elif n_samples:
            loss, gradient = self._step.loss_and_gradient(batch, master)
        else:
            loss, gradient = master.new_zeros(()), torch.zeros_like(master)
        if self._ranks:
            loss, n_joined = self._ranks.average(loss, gradient, n_samples)
            dL_dx = None if dL_dx is None else dL_dx * (n_samples / n_joined)
        guard.check(loss, gradient)
        if not n_samples:  # the other ranks may have had none either
            guard.enabled.mul_(n_joined > 0)
        if dL_dx is not None:
            batch.x.backward(dL_dx.where(guard.enabled != 0, 0))
        self._rule.step(master, gradient, guard.enabled)
        return loss


def _checked_batch(inputs: Tensor, targets: Tensor, pdf: Tensor | None) -> Tensor | None:
    """Returns `pdf` as dense rows."""
    if inputs.shape[:-1] != targets.shape[:-1]:
        raise ValueError(
            f"inputs has shape {tuple(inputs.shape)} and targets {tuple(targets.shape)},"
            " but they must agree in all dimensions but the last"
        )
    if pdf is None:
        return None
    rows = as_rows(pdf, targets.shape[-1], targets.device, "pdf")
    if pdf.shape != targets.shape:
        raise ValueError(
            f"pdf has shape {tuple(pdf.shape)}, but targets has {tuple(targets.shape)}"
        )
    return as_dense(rows)
