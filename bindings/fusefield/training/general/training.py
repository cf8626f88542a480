"""The Trainer of any module, whose loss is a function."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusefield.base.nested import flatten
from fusefield.loss import Loss
from fusefield.quantization import CANNOT_TRAIN, QuantizedModel
from fusefield.training.general import checkpoint
from fusefield.training.general.descent import Descent
from fusefield.training.general.parts import REST, parse_parts
from fusefield.training.general.replay.stepper import Stepper
from fusefield.training.ranks import Ranks
from fusefield.training.stalls import stalled_because

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class GeneralTraining:
    @torch.inference_mode(False)  # state must stay writable
    def __init__(
        self,
        model: torch.nn.Module,
        loss: Callable[..., Any],
        optimizer_config: Mapping[str, Any],
        process_group: ProcessGroup | None,
        parts: Mapping[str, Mapping[str, Any]] | None,
        max_gradient_norm: float | None,
        capture: bool | None,
    ) -> None:
        _check_arguments(model, loss, max_gradient_norm, capture)
        self.model = model
        specs = parse_parts(model, optimizer_config, {} if parts is None else parts)
        ranks = None if process_group is None else Ranks(process_group)
        self._descent = descent = Descent(model, specs, max_gradient_norm, ranks)
        if ranks:
            tensors = [*model.parameters(), *model.buffers()]
            setup = [(t.shape, t.dtype, t.requires_grad) for t in tensors], specs, max_gradient_norm
            ranks.require_same(setup, "their model or optimizer", descent.device)
            for tensor in (*tensors, descent.seed_counter):
                ranks.copy_from_first(tensor.detach())
        self._stepper = Stepper(descent, loss, capture)

    @property
    def learning_rate(self) -> float:
        return self._descent.parameters.clocks[REST].learning_rate

    @learning_rate.setter
    def learning_rate(self, rate: float) -> None:
        self._descent.parameters.set_learning_rate(rate)

    @property
    def n_steps(self) -> int:
        return int(self._descent.parameters.clocks[REST].n_steps)

    @property
    def skipped_steps(self) -> int:
        return self._descent.guard.n_skipped

    @property
    def is_captured(self) -> bool:
        return self._stepper.is_captured

    def step(self, /, *batch: Any, **named: Any) -> Any:
        if torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            result = self._stepper.step(batch, named)
        else:
            with torch.inference_mode(False), torch.enable_grad():
                result = self._stepper.step(batch, named)
        if self._descent.guard.has_stalled():
            raise stalled_because(self._cause_of_stall((batch, named), result))
        return result

    def predict(self, /, *inputs: Any, **named: Any) -> Any:
        averaged = dict(self.inference_weights())
        weights = {
            name: averaged[param].view(param.shape).to(param.dtype)
            for name, param in self.model.named_parameters()
            if param in averaged
        }
        with torch.no_grad():
            if not weights:
                return self.model(*inputs, **named)
            return torch.func.functional_call(self.model, weights, inputs, named)

    def inference_weights(self) -> list[tuple[Tensor, Tensor]]:
        self._descent.follow()
        return self._descent.parameters.inference_weights()

    def save(self, path: str | os.PathLike[str], metadata: dict[str, Any]) -> None:
        self._descent.follow()
        checkpoint.save(self._descent, path, metadata)

    @torch.inference_mode(False)
    def restore(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        self._descent.follow()
        return checkpoint.restore(self._descent, path)

    def _cause_of_stall(self, batch: Any, result: Any) -> str:
        if _has_non_finite(batch):
            return "the batch holds NaN or Inf. Leave those samples out"
        for name, param in self.model.named_parameters():
            if _has_non_finite(param):
                return f"the parameter {name} holds NaN or Inf. Restore a checkpoint"
        what = "the loss" if _has_non_finite(result) else "the gradient of a finite loss"
        whose = ", here or on another rank" if self._descent.ranks else ""
        return (
            f"{what} is NaN or Inf{whose}. Look for a root, logarithm or quotient at zero with"
            " torch.autograd.detect_anomaly() and capture=False, or lower the learning rate"
        )


def _has_non_finite(tree: Any) -> bool:
    leaves: list[Any] = []
    flatten(tree, leaves)
    return any(isinstance(each, Tensor) and not each.isfinite().all() for each in leaves)


def _check_arguments(model: object, loss: object, max_norm: object, capture: object) -> None:
    if isinstance(model, QuantizedModel):
        raise TypeError(CANNOT_TRAIN)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model is a {type(model).__name__}, but must be a torch.nn.Module;"
            " torch.nn.ModuleDict joins several"
        )
    if any(isinstance(m, torch.nn.parallel.DistributedDataParallel) for m in model.modules()):
        raise TypeError("pass the module without DistributedDataParallel, and give process_group")
    if isinstance(loss, Loss) or type(loss).__module__ == torch.nn.MSELoss.__module__:
        raise TypeError(
            f"the loss is called with the model and the batch, which {type(loss).__name__} cannot"
            " take: pass lambda model, x, y: criterion(model(x), y)"
        )
    is_number = isinstance(max_norm, numbers.Real) and not isinstance(max_norm, bool)
    if max_norm is not None and not (is_number and 0 < max_norm <= math.inf):  # type: ignore[operator]
        raise ValueError(f"max_gradient_norm is {max_norm!r}, but must be None or above 0")
    if capture is not None and not isinstance(capture, bool):
        raise TypeError(f"capture is {capture!r}, but must be None, True or False")
