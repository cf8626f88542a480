"""The torch modules."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusefield.autodiff.evaluator import Evaluator
from fusefield.autodiff.jets import split_jets
from fusefield.autodiff.operators.graph_model import GraphModel
from fusefield.backend import switches
from fusefield.base import capture
from fusefield.base.live_levels import LiveLevels
from fusefield.base.tensors import as_count, check_params, chosen_device
from fusefield.base.torch_internals import (
    disable_compiler,
    is_dynamo_compiling,
    metadata_of,
    parameter_of,
)
from fusefield.base.tracing import HAS_OPERATORS, is_building_a_graph, is_transforming
from fusefield.field.from_planes import encoding_from_planes
from fusefield.field.from_torch import network_from_torch
from fusefield.field.initialization import initial_params
from fusefield.field.module_tools import ModuleTools
from fusefield.specs.curvature import why_flat
from fusefield.specs.mismatch import explain_size_mismatch
from fusefield.specs.model import ModelSpec, parse_encoding_model, parse_network_model
from fusefield.specs.releases import doubt_about, release_of

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Module(ModuleTools):
    """A function of [..., n_input_dims] with one flat parameter vector, `params`.

    `params` is read anew on every call, and computation follows its device.
    """

    _has_voiced_doubt = False

    def __init__(self, spec: ModelSpec, seed: int | None, dtype: torch.dtype | None) -> None:
        super().__init__()
        self._live_levels = LiveLevels(spec.n_active_levels)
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
        self._place_live_levels()

    def reset_parameters(self) -> None:
        """Gives `params` the values that `seed` stands for, as is needed after `to_empty`."""
        if not self.params.is_meta:
            with torch.no_grad():
                self.params.copy_(initial_params(self._spec, self.seed))

    @property
    def dtype(self) -> torch.dtype:
        """The precision of stored activations, and if it was given of outputs too.

        Assigning None chooses float16 on a GPU and float32 elsewhere, both with float32 outputs.
        """
        return self._dtype_for(self.params)

    @dtype.setter
    def dtype(self, dtype: torch.dtype | None) -> None:
        if dtype is not None and dtype not in DTYPES:
            raise ValueError(f"dtype is {dtype!r}, but must be None or one of {DTYPES}")
        self._chosen_dtype = dtype

    @property
    def backend(self) -> str:
        """What a call would run on now: "cuda", "cpu" or "reference"."""
        return self._evaluator_for(self.params).backend

    def forward(self, x: Tensor, count: Tensor | None = None) -> Tensor:
        """The outputs for the points `x`: [..., n_input_dims], on the device of `params`.

        With `count`, an integer tensor on that device, only so many rows of a matrix are read. The
        others get zeros as outputs and gradients, and the host does not wait for the count.
        """
        params = parameter_of(self, "params")
        count = None if count is None else as_count(count, x)
        if is_building_a_graph():
            return self._forward_in_graph(x, params, count)
        evaluator = self._evaluator_for(params).within(count)
        return evaluator(x, params, self._output_dtype_for(evaluator.dtype))

    def value_and_gradient(
        self, x: Tensor, output: int = 0, count: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and the gradient of one of them by the input, from one pass.

        Both are differentiable, so a loss on normals trains the model.

        Args:
            x: Points, [..., n_input_dims]. It is faster if they require no gradient.
            output: The number of the output to differentiate.
            count: How many rows of `x` are read, as in `forward`.

        Example:
            >>> field = fusefield.Network(3, 1, {"n_neurons": 32, "activation": "Softplus"})
            >>> points = torch.rand(100, 3, device=field.params.device)
            >>> distances, normals = field.value_and_gradient(points)
            >>> (normals.norm(dim=-1) - 1).square().mean().backward()
        """
        n_outputs = self._spec.n_outputs
        if not -n_outputs <= operator.index(output) < n_outputs:
            raise IndexError(f"output is {output}, but the model has {n_outputs} outputs")
        params = parameter_of(self, "params")
        count = None if count is None else as_count(count, x)
        if is_building_a_graph():
            return self._value_and_gradient_in_graph(x, params, output, count)
        evaluator = self._evaluator_for(params).within(count)
        return evaluator.value_and_gradient(
            x, params, self._output_dtype_for(evaluator.dtype), output
        )

    def value_and_jacobian(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and their derivatives [..., n_output_dims, n_input_dims], from one pass.

        Both are differentiable, so a loss on a divergence or a curl trains the model.

        Args:
            x: Points, [..., n_input_dims]. It is much faster if they require no gradient.

        Example:
            >>> flow = fusefield.Network(3, 3, {"n_neurons": 32, "activation": "Tanh"})
            >>> velocities, jacobians = flow.value_and_jacobian(flow.params.new_ones(100, 3))
            >>> jacobians.diagonal(dim1=-2, dim2=-1).sum(-1).square().mean().backward()
        """
        return self._with_derivatives(x, ())[:2]

    def value_and_laplacian(
        self, x: Tensor, dims: int | Iterable[int] | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs, their Jacobian, and the Laplacian [..., n_output_dims] of each.

        Args:
            x: As for `value_and_jacobian`.
            dims: The inputs whose second derivatives are summed; by default all.

        Example:
            >>> heat = fusefield.Network(3, 1, {"n_neurons": 32, "activation": "Tanh"})
            >>> u, jacobian, in_space = heat.value_and_laplacian(heat.params.new_ones(9, 3), (0, 1))
            >>> (jacobian[..., 2] - 0.1 * in_space).square().mean().backward()
        """
        summed = _checked_dims(dims, self._spec.n_inputs)
        if not is_dynamo_compiling() and (reason := why_flat(self._spec, summed)):
            warnings.warn(reason, stacklevel=2)
        return self._with_derivatives(x, summed)

    def _with_derivatives(
        self, x: Tensor, summed: tuple[int, ...]
    ) -> tuple[Tensor, Tensor, Tensor]:
        params = parameter_of(self, "params")
        dtype = self._dtype_for(params)
        if not is_building_a_graph():
            jets = self._evaluator_for(params).jets(x, params, summed)
        elif _operators_serve():
            jets = self._graph_model.jets(x, params, dtype, summed)
        else:
            jets = Evaluator(self._spec, dtype).jets(x, params, summed)
        return split_jets(jets, x, self._output_dtype_for(dtype))

    def extra_repr(self) -> str:
        sizes = f"n_input_dims={self._spec.n_inputs}, n_output_dims={self._spec.n_outputs}"
        return f"{sizes}, n_params={self._spec.n_params}, seed={self.seed}, dtype={self.dtype}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        # These belong to this process.
        return {**state, "_evaluators": {}, "_graph_model": None, "_live_levels": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._live_levels = LiveLevels(self._spec.n_active_levels)
        Module._change_spec(self, self._spec)
        self._place_live_levels()

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        super()._apply(*arguments, **options)  # type: ignore[no-untyped-call]
        self._place_live_levels()
        return self

    def _place_live_levels(self) -> None:
        if self._spec.grids:
            for params in self.parameters():  # perhaps behind a parametrization
                if params.is_cuda:
                    self._live_levels.place(params.device)

    def _change_spec(self, spec: ModelSpec) -> None:
        super()._change_spec(spec)
        self._graph_model = GraphModel(spec, self._live_levels.number)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # tiny-cuda-nn's modules load this, and ignore it.
        metadata_of(destination, prefix)["trained_with"] = release_of(self._spec)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        stored, errors = state_dict.get(f"{prefix}params"), rest[-1]
        fits = isinstance(stored, Tensor) and stored.numel() == self._spec.n_params
        if fits:
            self._check_release(metadata.get("trained_with"))
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        if isinstance(stored, Tensor) and not fits:
            errors.append(f"{prefix}params: {explain_size_mismatch(self._spec, stored.numel())}")
        self._place_live_levels()

    def _check_release(self, stored_release: object) -> None:
        if not self._has_voiced_doubt and (doubt := doubt_about(self._spec, stored_release)):
            warnings.warn(doubt, stacklevel=1)
            self._has_voiced_doubt = True

    def _dtype_for(self, params: Tensor) -> torch.dtype:
        if self._chosen_dtype:
            return self._chosen_dtype
        if params.dtype is torch.float64:
            return torch.float64
        return torch.float16 if params.is_cuda else torch.float32

    def _output_dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        """Autograd would round the gradient of float16 outputs, and a mean's rounds to zero."""
        return torch.float32 if dtype is torch.float16 and not self._chosen_dtype else dtype

    def _evaluator_for(self, params: Tensor) -> Evaluator:
        device, chosen = params.device, self._chosen_dtype
        is_live = self._spec.n_levels > 0 and capture.is_capturing(device)
        if is_live:
            self._live_levels.note_capture(self._spec.fades)
        key = device, params.dtype, params.shape, chosen, switches(chosen), is_live
        evaluator = self._evaluators.get(key)
        if evaluator is None:
            check_params(params, self._spec.n_params)
            self._place_live_levels()
            spec = self._spec
            if is_live:
                spec = spec.with_all_levels(self._live_levels.on(device))
            evaluator = self._evaluators[key] = Evaluator.on(device, spec, self._dtype_for(params))
        return evaluator

    def _forward_in_graph(self, x: Tensor, params: Tensor, count: Tensor | None) -> Tensor:
        if is_dynamo_compiling() and not HAS_OPERATORS:
            outputs: Tensor = _needs_pytorch_2_11_to_join_a_graph(Module.forward, self, x, count)
            return outputs
        dtype = self._dtype_for(params)
        output_dtype = self._output_dtype_for(dtype)
        if _operators_serve():
            return self._graph_model.evaluate(x, params, dtype, output_dtype, count)
        return Evaluator(self._spec, dtype).within(count)(x, params, output_dtype)

    def _value_and_gradient_in_graph(
        self, x: Tensor, params: Tensor, output: int, count: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if is_dynamo_compiling() and not HAS_OPERATORS:
            both: tuple[Tensor, Tensor] = _needs_pytorch_2_11_to_join_a_graph(
                Module.value_and_gradient, self, x, output, count
            )
            return both
        dtype = self._dtype_for(params)
        output_dtype = self._output_dtype_for(dtype)
        if _operators_serve():
            return self._graph_model.value_and_gradient(
                x, params, dtype, output_dtype, output, count
            )
        evaluator = Evaluator(self._spec, dtype).within(count)
        return evaluator.value_and_gradient(x, params, output_dtype, output)


def _operators_serve() -> bool:
    """Transforms cannot see into an operator, and ONNX has no place for one."""
    if not HAS_OPERATORS or is_transforming():
        return False
    return is_dynamo_compiling() or not torch.onnx.is_in_onnx_export()


@disable_compiler
def _needs_pytorch_2_11_to_join_a_graph(method: Callable[..., Any], *arguments: Any) -> Any:
    """With `fullgraph=True`, this name is all of ours that PyTorch's error shows."""
    warnings.warn(
        "a Fusefield module runs outside torch.compile's graph: joining it takes PyTorch 2.11 or"
        f" newer, and this is {torch.__version__}",
        stacklevel=1,
    )
    return method(*arguments)


class Encoding(Module):
    """An encoding on its own, from [..., n_input_dims] to [..., n_output_dims].

    Args:
        n_input_dims: How many numbers make a point. Grids expect them in [0, 1].
        encoding_config: An "otype" and its keys. `n_output_dims` follows from it.
        seed: Decides the initial `params`. None draws one from PyTorch's generator.
        dtype: The precision of activations and outputs. None computes in float16 on a GPU and
            in float32 elsewhere, and returns float32.

    Example:
        >>> encoding = fusefield.Encoding(3, {"otype": "HashGrid", "n_levels": 4})
        >>> encoding(torch.rand(100, 3, device=encoding.params.device)).shape
        torch.Size([100, 8])
    """

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Mapping[str, Any],
        seed: int | None = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(parse_encoding_model(n_input_dims, encoding_config), seed, dtype)
        self.encoding_config = encoding_config

    @classmethod
    def from_planes(
        cls,
        planes: Iterable[Any],
        dims: Sequence[Any] | None = None,
        bounds: Any = None,
        dtype: torch.dtype | None = None,
    ) -> Encoding:
        """An encoding with a copy of planes and lines, as K-Planes and TensoRF store them.

        It gives the values of `grid_sample` with `align_corners=True` and border padding.

        Args:
            planes: Groups of tensors [1, channels, height, width]. Those of a group multiply each
                other, and the groups' features follow one another.
            dims: The inputs of each plane, that of its width first: one list for all groups, or one
                for each. A line has one input. None is every pair of inputs, in order.
            bounds: The inputs at the first vertices and at the last. None is from -1 to 1.
            dtype: As for `Encoding`.

        Example:
            >>> scales = [[torch.rand(1, 16, n, n) for _ in range(3)] for n in (8, 16)]
            >>> fusefield.Encoding.from_planes(scales)(torch.rand(100, 3)).shape
            torch.Size([100, 32])
        """
        return encoding_from_planes(cls, planes, dims, bounds, dtype)


class Network(Module):
    """A multilayer perceptron, from [..., n_input_dims] to [..., n_output_dims].

    Args:
        n_input_dims: The number of inputs. They are padded with ones to a multiple of 16.
        n_output_dims: The number of outputs.
        network_config: Keys such as "n_neurons", "n_hidden_layers", "activation" and "bias".
        seed: Decides the initial `params`. None draws one from PyTorch's generator.
        dtype: The precision of activations and outputs. None computes in float16 on a GPU and
            in float32 elsewhere, and returns float32.

    Example:
        >>> network = fusefield.Network(3, 1, {"n_neurons": 32, "n_hidden_layers": 2})
        >>> network(torch.rand(100, 3, device=network.params.device)).shape
        torch.Size([100, 1])
    """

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
        """A network with a copy of the weights of PyTorch's layers.

        Args:
            sequential: Linear layers of one hidden width, with one kind of activation between them.
            dtype: As for `Network`.

        Example:
            >>> from torch import nn
            >>> layers = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))
            >>> fusefield.Network.from_torch(layers).n_output_dims
            1
        """
        return network_from_torch(cls, sequential, dtype)


class NetworkWithInputEncoding(Module):
    """An encoding that feeds a multilayer perceptron. It is faster than the two apart.

    Args:
        n_input_dims: How many numbers make a point. Grids expect them in [0, 1].
        n_output_dims: The number of outputs.
        encoding_config: An "otype" and its keys, as for `Encoding`.
        network_config: As for `Network`.
        seed: Decides the initial `params`. None draws one from PyTorch's generator.
        dtype: The precision of activations and outputs. None computes in float16 on a GPU and
            in float32 elsewhere, and returns float32.

    Example:
        >>> grid = {"otype": "HashGrid", "n_levels": 4}
        >>> model = fusefield.NetworkWithInputEncoding(2, 3, grid, {"n_neurons": 32})
        >>> colours = model(torch.rand(100, 2, device=model.params.device))
        >>> colours.square().mean().backward()  # fills model.params.grad
    """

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


def _checked_dims(dims: int | Iterable[int] | None, n_inputs: int) -> tuple[int, ...]:
    given = range(n_inputs) if dims is None else dims if isinstance(dims, Iterable) else [dims]
    numbers = [operator.index(each) for each in given]
    summed = {each % n_inputs for each in numbers if -n_inputs <= each < n_inputs}
    if not 0 < len(summed) == len(numbers):
        raise ValueError(
            f"dims is {numbers}, but must name some of the {n_inputs} inputs, once each"
        )
    return tuple(sorted(summed))


def _checked_seed(seed: int | None) -> int:
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    try:
        return operator.index(seed)
    except TypeError:
        raise TypeError(f"seed is {seed!r}, but must be an integer or None") from None
