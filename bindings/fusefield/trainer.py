"""The Trainer's public face. What it does is in training/."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from fusefield.base.torch_internals import is_dynamo_compiling
from fusefield.base.tracing import outside_the_graph
from fusefield.optimizers.update import swapped_in
from fusefield.training import checkpoint, checkpoint_file
from fusefield.training.general.training import GeneralTraining
from fusefield.training.pointwise import PointwiseTraining
from fusefield.training.ranks import Ranks

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# Pickles of the first release hold these in the Trainer itself.
_POINTWISE_STATE = (
    *("model", "_loss", "_loss_config", "_optimizer_config", "_ranks", "_master", "_rule"),
    *("_guard", "_seed_counter", "_evaluator", "_step", "_adam", "_max_adam_samples"),
)


class Trainer:
    """The fastest way to train: one call runs the model, the loss, its gradient and the optimizer.

    With a function as the loss, it trains any module, and on a GPU replays each step from a CUDA
    graph. With a configured loss, it fits one Fusefield module to targets, in a few kernels.

    Args:
        model: The module. Its parameters change in place, and you may write them too.
        loss_config: A function `loss(model, *batch)`, or an "otype" and its keys as for `Loss`.
            The function returns a scalar, a dict with the key "loss", or a scalar and a dict.
        optimizer_config: An "otype" and its keys, as for `Optimizer`.
        process_group: With one, all its ranks construct a Trainer and take each step together.
        parts: Other optimizer settings for submodules or parameters, by name. Those with an
            "otype" are a whole configuration, and others replace keys of the innermost optimizer.
        max_gradient_norm: The gradient of all parameters together is scaled down to this length.
        capture: None captures steps where no change that the loss reads can be missed. True also
            captures where that is not certain, and False never does.

    Example:
        >>> model = fusefield.Network(2, 1, {"n_neurons": 32, "n_hidden_layers": 2})
        >>> points = torch.rand(256, 2, device=model.params.device)
        >>> trainer = fusefield.Trainer(model, {"otype": "L2"}, {"otype": "Adam"})
        >>> for _ in range(10):
        ...     value = trainer.step(points, points[:, :1].sin())
        >>> trainer.save("field.safetensors")
        >>> fusefield.Trainer.load("field.safetensors").n_steps
        10
        >>> def loss(model, points):
        ...     return (model(points) - model(1 - points)).square().mean()
        >>> trainer = fusefield.Trainer(model, loss, {"otype": "Adam"})
        >>> value = trainer.step(points)
    """

    _training: PointwiseTraining | GeneralTraining
    _is_swapped = False

    def __init__(
        self,
        model: Any,
        loss_config: Mapping[str, Any] | Callable[..., Any],
        optimizer_config: Mapping[str, Any],
        process_group: ProcessGroup | None = None,
        *,
        parts: Mapping[str, Mapping[str, Any]] | None = None,
        max_gradient_norm: float | None = None,
        capture: bool | None = None,
    ) -> None:
        self.metadata: dict[str, Any] = {}
        options: Any = dict(parts=parts, max_gradient_norm=max_gradient_norm, capture=capture)
        given = [name for name, value in options.items() if value is not None]
        if callable(loss_config) and not isinstance(loss_config, Mapping):
            self._training = GeneralTraining(
                model, loss_config, optimizer_config, process_group, **options
            )
        elif given:
            raise TypeError(f"{given[0]} needs a function as the loss, not a configuration")
        else:
            self._training = PointwiseTraining(model, loss_config, optimizer_config, process_group)

    @property
    def model(self) -> Any:
        """The module that is trained."""
        return self._training.model

    @property
    def learning_rate(self) -> float:
        """The present rate. You can set it, and parts follow. Reading it waits for the GPU."""
        return self._training.learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._training.learning_rate = rate

    @property
    def n_steps(self) -> int:
        """How many steps were taken, without skipped and empty ones. This waits for the GPU."""
        return self._training.n_steps

    @property
    def skipped_steps(self) -> int:
        """How many steps had a non-finite loss or gradient. This waits for the GPU."""
        return self._training.skipped_steps

    @property
    def is_captured(self) -> bool:
        """Whether steps like the last one are replayed from a CUDA graph of the Trainer's own."""
        return self._training.is_captured

    def step(self, /, *batch: Any, **named: Any) -> Any:
        """Updates the parameters once. Returns the loss before that, without waiting for the GPU.

        If the loss or the gradient is not finite, only `skipped_steps` changes. After 100 such
        steps in a row this raises `StalledError`. Tensors that require a gradient get it.

        Args:
            batch: What the loss function takes after the model. For a configured loss: `inputs`
                of shape [..., n_input_dims], `targets` of shape [..., n_output_dims], and perhaps
                `pdf`, the density that each target was drawn with, in the shape of `targets`.
            named: More of the same, by name.
        """
        if is_dynamo_compiling():
            return outside_the_graph(lambda: Trainer.step(self, *batch, **named))
        if self._is_swapped:
            raise RuntimeError("step() inside inference_weights() would be undone on leaving it")
        return self._training.step(*batch, **named)

    def predict(self, /, *inputs: Any, **named: Any) -> Any:
        """The model's outputs, from the optimizer's averaged weights if it keeps any.

        Args:
            inputs: What the model takes. With a configured loss, the outputs are float32.
            named: More of the same, by name.
        """
        if is_dynamo_compiling():
            return outside_the_graph(lambda: Trainer.predict(self, *inputs, **named))
        return self._training.predict(*inputs, **named)

    @contextlib.contextmanager
    def inference_weights(self) -> Iterator[None]:
        """Puts the weights of EMA, Average or Lookahead into the model, for the while."""
        was_swapped, self._is_swapped = self._is_swapped, True
        try:
            with swapped_in(self._training.inference_weights()):
                yield
        finally:
            self._is_swapped = was_swapped

    def save(self, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None) -> None:
        """Writes all that is needed to carry on. A failure leaves an older file as it was.

        Args:
            path: The file, by custom a .safetensors.
            metadata: A dict of your own, in JSON's values. By default it is `self.metadata`.
        """
        if self._is_swapped:
            raise RuntimeError("save() inside inference_weights() would lose the trained weights")
        metadata = self.metadata if metadata is None else metadata
        self._training.save(path, checkpoint.checked_metadata(metadata))

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Carries on from what `save` wrote, in this Trainer and its model.

        Args:
            path: The file. One that is damaged, or from another model or kind of optimizer, raises
                `CheckpointError`, and nothing changes.
        """
        if self._is_swapped:
            raise RuntimeError("restore() inside inference_weights() would be undone on leaving it")
        self.metadata = self._training.restore(path)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        device: torch.device | str | None = None,
        process_group: ProcessGroup | None = None,
    ) -> Trainer:
        """The Trainer of a configured loss that `save` wrote, with its model.

        Args:
            path: The file. One that is truncated, altered or newer raises `CheckpointError`.
            device: Where the model goes; by default the current GPU, if there is one.
            process_group: As for `Trainer`. Each rank reads the file.
        """
        ranks = None if process_group is None else Ranks(process_group)
        with checkpoint_file.reading(path) as file, torch.inference_mode(False):
            header = checkpoint.header_of(file)
            trainer = cls(header.new_model(device), header.loss, header.optimizer)
            assert isinstance(trainer._training, PointwiseTraining)
            trainer._training.load(file, header, ranks)
        trainer.metadata = header.metadata
        return trainer

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_training" not in state:
            training = PointwiseTraining.__new__(PointwiseTraining)
            training.__setstate__({k: state.pop(k) for k in _POINTWISE_STATE if k in state})
            state["_training"] = training
        self.__dict__.update(state)
