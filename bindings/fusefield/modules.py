"""The torch modules."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from fusefield._native import getenv
from fusefield.backend import choose_runner
from fusefield.initialization import initial_params
from fusefield.members import FieldMembers
from fusefield.operators import GraphModel
from fusefield.plain.from_torch import network_from_torch
from fusefield.runners import Runner
from fusefield.specs.mismatch import explain_size_mismatch
from fusefield.specs.model import ModelSpec, parse_encoding_model, parse_network_model
from fusefield.tensors import check_params, chosen_device
from fusefield.tracing import (
    HAS_OPERATORS,
    is_building_a_graph,
    is_dynamo_compiling,
    is_transforming,
)

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Module(FieldMembers):
    """A function of [..., n_input_dims] with one flat parameter vector, `params`.

    `params` is read anew on every call, and computation follows its device.
    """

    def __init__(self, spec: ModelSpec, seed: int | None, dtype: torch.dtype | None) -> None:
        super().__init__()
        Module._change_spec(self, spec)
        self.n_input_dims = spec.n_inputs
        self.n_output_dims = spec.n_outputs
        self.seed = _checked_seed(seed)
        self.dtype = dtype
        device = chosen_device()
        with torch.inference_mode(False):  # or it could never be trained
            if device.type == "meta":
                params = torch.empty(spec.n_params, dtype=torch.float32, device=device)
            else:
                params = initial_params(spec, self.seed).to(device)
            self.params = torch.nn.Parameter(params)

    def reset_parameters(self) -> None:
        """Gives `params` the values that `seed` stands for, as is needed after `to_empty`."""
        if not self.params.is_meta:
            with torch.no_grad():
                self.params.copy_(initial_params(self._spec, self.seed))

    @property
    def dtype(self) -> torch.dtype:
        """The precision of outputs and stored activations. None stands for the device's default."""
        return self._dtype_for(self.params)

    @dtype.setter
    def dtype(self, dtype: torch.dtype | None) -> None:
        if dtype is not None and dtype not in DTYPES:
            raise ValueError(f"dtype is {dtype!r}, but must be None or one of {DTYPES}")
        self._chosen_dtype = dtype

    @property
    def backend(self) -> str:
        """What a call would run on now: "cuda", "cpu" or "reference"."""
        return self._runner_for(self.params).backend

    def forward(self, x: Tensor) -> Tensor:
        params = self._current_params()
        if is_building_a_graph():
            return self._forward_in_graph(x, params)
        runner = self._runner_for(params)
        return runner(x, params, runner.dtype)

    def value_and_gradient(self, x: Tensor, output: int = 0) -> tuple[Tensor, Tensor]:
        """The outputs, and the gradient of output number `output` by `x`, from one pass.

        Both are differentiable. `x` need not require a gradient, and it is faster if it does not.
        """
        n_outputs = self._spec.n_outputs
        if not -n_outputs <= operator.index(output) < n_outputs:
            raise IndexError(f"output is {output}, but the model has {n_outputs} outputs")
        params = self._current_params()
        if is_building_a_graph():
            return self._value_and_gradient_in_graph(x, params, output)
        return self._runner_for(params).value_and_gradient(x, params, output)

    def extra_repr(self) -> str:
        sizes = f"n_input_dims={self._spec.n_inputs}, n_output_dims={self._spec.n_outputs}"
        return f"{sizes}, n_params={self._spec.n_params}, seed={self.seed}, dtype={self.dtype}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {**state, "_runners": {}, "_graph_model": None}  # these belong to this process

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        Module._change_spec(self, self._spec)

    def _change_spec(self, spec: ModelSpec) -> None:
        super()._change_spec(spec)
        self._graph_model = GraphModel(spec)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        stored, errors = state_dict.get(f"{prefix}params"), rest[-1]
        if isinstance(stored, Tensor) and stored.numel() != self._spec.n_params:
            errors.append(f"{prefix}params: {explain_size_mismatch(self._spec, stored.numel())}")

    def _current_params(self) -> Tensor:
        # Module.__getattr__ is slow, but only it sees parametrizations and replicas.
        params = self._parameters.get("params")
        return self.params if params is None else params

    def _dtype_for(self, params: Tensor) -> torch.dtype:
        if self._chosen_dtype:
            return self._chosen_dtype
        if params.dtype is torch.float64:
            return torch.float64
        return torch.float16 if params.is_cuda else torch.float32

    def _runner_for(self, params: Tensor) -> Runner:
        forced = getenv("FUSEFIELD_BACKEND")
        key = params.device, params.dtype, params.shape, self._chosen_dtype, forced
        runner = self._runners.get(key)
        if runner is None:
            check_params(params, self._spec.n_params)
            runner = choose_runner(self._spec, self._dtype_for(params), params.device)
            self._runners[key] = runner
        return runner

    def _forward_in_graph(self, x: Tensor, params: Tensor) -> Tensor:
        if is_dynamo_compiling() and not HAS_OPERATORS:
            outputs: Tensor = _needs_pytorch_2_11_to_join_a_graph(Module.forward, self, x)
            return outputs
        dtype = self._dtype_for(params)
        if _operators_serve():
            return self._graph_model.evaluate(x, params, dtype)
        return Runner(self._spec, dtype)(x, params, dtype)

    def _value_and_gradient_in_graph(
        self, x: Tensor, params: Tensor, output: int
    ) -> tuple[Tensor, Tensor]:
        if is_dynamo_compiling() and not HAS_OPERATORS:
            both: tuple[Tensor, Tensor] = _needs_pytorch_2_11_to_join_a_graph(
                Module.value_and_gradient, self, x, output
            )
            return both
        dtype = self._dtype_for(params)
        if _operators_serve():
            return self._graph_model.value_and_gradient(x, params, dtype, output)
        return Runner(self._spec, dtype).value_and_gradient(x, params, output)


def _operators_serve() -> bool:
    """Transforms cannot see into an operator, and ONNX has no place for one."""
    if not HAS_OPERATORS or is_transforming():
        return False
    return is_dynamo_compiling() or not torch.onnx.is_in_onnx_export()


@_disable_dynamo  # unlike torch.compiler.disable, this imports the compiler only when called
def _needs_pytorch_2_11_to_join_a_graph(method: Callable[..., Any], *arguments: Any) -> Any:
    """With `fullgraph=True`, this name is all of ours that PyTorch's error shows."""
    warnings.warn(
        "a Fusefield module runs outside torch.compile's graph: joining it takes PyTorch 2.11 or"
        f" newer, and this is {torch.__version__}",
        stacklevel=1,
    )
    return method(*arguments)


class Encoding(Module):
    """An encoding on its own. `n_output_dims` follows from the configuration."""

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Mapping[str, Any],
        seed: int | None = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(parse_encoding_model(n_input_dims, encoding_config), seed, dtype)
        self.encoding_config = encoding_config


class Network(Module):
    """A multilayer perceptron. Its inputs are padded with ones to a multiple of 16."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Mapping[str, Any],
        seed: int | None = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        identity = {"otype": "Identity"}
        spec = parse_network_model(n_input_dims, n_output_dims, identity, network_config)
        super().__init__(spec, seed, dtype)
        self.network_config = network_config

    @classmethod
    def from_torch(cls, sequential: torch.nn.Module, dtype: torch.dtype | None = None) -> Network:
        """A network with a copy of the weights of Linear layers, and the activations between."""
        return network_from_torch(cls, sequential, dtype)


class NetworkWithInputEncoding(Module):
    """An encoding that feeds a multilayer perceptron, planned as one."""

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        encoding_config: Mapping[str, Any],
        network_config: Mapping[str, Any],
        seed: int | None = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        spec = parse_network_model(n_input_dims, n_output_dims, encoding_config, network_config)
        super().__init__(spec, seed, dtype)
        self.encoding_config = encoding_config
        self.network_config = network_config


def _checked_seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    try:
        return operator.index(seed)
    except TypeError:
        raise TypeError(f"seed is {seed!r}, but must be an integer or None") from None
