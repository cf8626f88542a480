"""Training with encoding, network, loss and optimizer planned together."""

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
from fusefield.base.torch_internals import is_dynamo_compiling, parameter_of
from fusefield.base.tracing import outside_the_graph
from fusefield.config.json_copy import json_copy
from fusefield.kernels import Batch, TrainingStep
from fusefield.modules import Module
from fusefield.optimizers.guard import Guard
from fusefield.optimizers.update import refresh_master
from fusefield.quantization import CANNOT_TRAIN, QuantizedModel
from fusefield.reference.grid import SAMPLE_SALT
from fusefield.specs.loss import parse_loss
from fusefield.specs.optimizer import parse_optimizer
from fusefield.training import checkpoint, checkpoint_file
from fusefield.training.autograd_step import AutogradStep
from fusefield.training.ranks import Ranks, digest
from fusefield.training.stalls import stalled_error

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# What a step adds to the seed: the draws of as many samples as the golden ratio of 2^32, which
# keeps all steps' runs of draws apart.
_SEED_STRIDE = SAMPLE_SALT * 0x9E3779B9 % 2**32
_SEED_BITS = 56


class Trainer:
    """The fastest way to train a module: its passes, loss and optimizer run as one plan.

    Args:
        model: A Fusefield module. Its `params` change in place, and you may write them too.
        loss_config: An "otype" and its keys, as for `Loss`.
        optimizer_config: The same, as for `Optimizer`.
        process_group: With one, all its ranks construct a Trainer and take each step together.

    Example:
        >>> model = fusefield.Network(2, 1, {"n_neurons": 32, "n_hidden_layers": 2})
        >>> trainer = fusefield.Trainer(model, {"otype": "L2"}, {"otype": "Adam"})
        >>> points = torch.rand(256, 2, device=model.params.device)
        >>> for _ in range(10):
        ...     loss = trainer.step(points, points[:, :1].sin())
        >>> trainer.save("field.safetensors")
        >>> fusefield.Trainer.load("field.safetensors").n_steps
        10
    """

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
        process_group: ProcessGroup | None = None,
    ) -> None:
        if isinstance(model, QuantizedModel):
            raise TypeError(CANNOT_TRAIN)
        if not isinstance(model, Module):
            raise TypeError(
                f"Trainer takes one Fusefield module, not {type(model).__name__}; for other models"
                " write a loop with fusefield.Loss and fusefield.Optimizer"
            )
        self.model = model
        self.metadata: dict[str, Any] = {}
        spec, params = model._spec, model.params.detach()
        self._loss = parse_loss(loss_config)
        self._loss.check_width(spec.n_outputs)
        optimizer = parse_optimizer(optimizer_config)
        self._loss_config = json_copy(loss_config, "loss")
        self._optimizer_config = json_copy(optimizer_config, "optimizer")
        self._ranks = None if process_group is None else Ranks(process_group)
        first_seed = digest(model.seed % 2**64, n_bytes=_SEED_BITS // 8)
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
        """The present rate. You can set it. Reading it waits for the GPU."""
        return self._rule.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._rule.learning_rate = rate

    @property
    def n_steps(self) -> int:
        """How many steps were taken, without skipped and empty ones. This waits for the GPU."""
        return int(self._rule.n_steps)

    @property
    def skipped_steps(self) -> int:
        """How many steps had a non-finite loss or gradient. This waits for the GPU."""
        return self._guard.n_skipped

    def step(self, inputs: Tensor, targets: Tensor, pdf: Tensor | None = None) -> Tensor:
        """Updates the parameters once. Returns the loss before that, without waiting for the GPU.

        If the loss or the gradient is not finite, only `skipped_steps` changes. After 100 such
        steps in a row this raises `StalledError`.

        Args:
            inputs: [..., n_input_dims]. If they require a gradient, they get that of the loss.
            targets: [..., n_output_dims].
            pdf: The density that each target was drawn with, in the shape of `targets`.
        """
        if is_dynamo_compiling():
            return outside_the_graph(Trainer.step, self, inputs, targets, pdf)  # fused already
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
        if batch.x.requires_grad and torch.is_grad_enabled():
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
        """float32 outputs at `inputs`, from the optimizer's averaged weights if it keeps any."""
        if is_dynamo_compiling():
            return outside_the_graph(Trainer.predict, self, inputs)
        params = parameter_of(self.model, "params")
        evaluator = self.model._evaluator_for(params)
        if evaluator is not self._evaluator:
            self._follow(evaluator, params)
        averaged = self._rule.inference_params(params)
        return evaluator(inputs, params if averaged is None else averaged, torch.float32, False)

    def save(self, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None) -> None:
        """Writes all that `load` needs to carry on. A failure leaves an older file as it was.

        Args:
            path: The file, by custom a .safetensors.
            metadata: A dict of your own, in JSON's values. By default it is `self.metadata`.
        """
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
            seed_counter=int(self._seed_counter) % 2**_SEED_BITS,
            learning_rate=self.learning_rate,
            metadata=checkpoint.checked_metadata(self.metadata if metadata is None else metadata),
        )
        self._place_state(params)
        if self._master is not None:
            params = refresh_master(self._master, params)
        checkpoint_file.write(path, header.description(), checkpoint.tensors_of(params, self._rule))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str | None = None,
        process_group: ProcessGroup | None = None,
    ) -> Trainer:
        """The Trainer that `save` wrote, with its model.

        Args:
            path: The file. One that is truncated, altered or newer raises `CheckpointError`.
            device: Where the model goes; by default the current GPU, if there is one.
            process_group: As for `Trainer`. Each rank reads the file.
        """
        ranks = None if process_group is None else Ranks(process_group)
        with checkpoint_file.reading(path) as file, torch.inference_mode(False):
            header = checkpoint.header_of(file)
            model = header.new_model(device)
            params, stored = model.params.detach(), file.tensor(checkpoint.PARAMS)
            params.copy_(stored)
            trainer = cls(model, header.loss, header.optimizer)
            if trainer._master is not None:
                trainer._master.copy_(stored)
            checkpoint.load_optimizer(file, trainer._rule)
            trainer._guard = Guard(params.device, header.skipped_steps)
            trainer._seed_counter.fill_(header.seed_counter)
        if ranks:
            ranks.require_same(file.checksum, "the checkpoint that they load", params.device)
        trainer._ranks, trainer.metadata = ranks, header.metadata
        return trainer

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_evaluator": None, "_step": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        with torch.inference_mode(False):  # the first release stored an int
            self._seed_counter = torch.as_tensor(state["_seed_counter"], device=self._rule.device)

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
        seed = self._seed_counter.add_(_SEED_STRIDE)
        rank = self._ranks.rank if self._ranks else 0
        return seed + digest(rank, n_bytes=4) if rank else seed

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
