"""Fusefield's modules, with the attributes and private names that tiny-cuda-nn's have."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import type_before_parametrizations

from fusefield import modules as core
from fusefield.specs.model import ModelSpec
from tinycudann import _C
from tinycudann._C import free_temporary_memory, rtc_set_cache_dir, supports_jit_fusion
from tinycudann._extensions import make_extension_importable
from tinycudann._precision import dtype_of as _torch_precision
from tinycudann._precision import precision_of

__all__ = [
    "_C",
    "Encoding",
    "Module",
    "Network",
    "NetworkWithInputEncoding",
    "_module_function",
    "_module_function_backward",
    "_torch_precision",
    "free_temporary_memory",
    "rtc_set_cache_dir",
    "supports_jit_fusion",
]

make_extension_importable()


class _module_function:
    @staticmethod
    def apply(native: _C.Module, input: Tensor, params: Tensor, loss_scale: float) -> Tensor:
        """The padded outputs, differentiable to any order. Gradients need no `loss_scale`."""
        return native.evaluate(input, params)


class _module_function_backward:
    @staticmethod
    def apply(
        ctx_fwd: Any, doutput: Tensor, input: Tensor, params: Tensor, output: Tensor
    ) -> tuple[Tensor, ...]:
        """The gradients of `input` and `params`, differentiable in turn.

        One that requires none gets a scalar instead.
        """
        found = ctx_fwd.native_tcnn_module.differentiable_gradients(input, params, doutput)
        return tuple(output.new_zeros(()) if each is None else each for each in found)


class _ShadowableBackend:
    """Unlike a property, this gives way to a subclass that stores its own `backend`."""

    def __get__(self, module: Module | None, owner: type) -> Any:
        return self if module is None else core.Module.backend.__get__(module)


class _ShadowableLevelCount:
    """In a program's own subclass this is an ordinary attribute, as it is under tiny-cuda-nn."""

    def __get__(self, module: Module | None, owner: type) -> Any:
        if module is None:
            return self
        if not module._is_foreign_subclass():
            return core.Module.active_levels.__get__(module)
        if "active_levels" not in vars(module):
            raise AttributeError("active_levels")  # Python then asks Module.__getattr__
        return vars(module)["active_levels"]

    def __set__(self, module: Module, value: Any) -> None:
        if module._is_foreign_subclass():
            vars(module)["active_levels"] = value
        else:
            core.Module.active_levels.__set__(module, value)  # type: ignore[attr-defined]

    def __delete__(self, module: Module) -> None:
        if "active_levels" not in vars(module):
            raise AttributeError("active_levels")
        del vars(module)["active_levels"]


class Module(core.Module):
    """A subclass defines `_native_tcnn_module`, and sets what that needs before `__init__`."""

    backend = _ShadowableBackend()
    active_levels = _ShadowableLevelCount()
    _chosen_precision: _C.Precision | None = None

    def __init__(self, seed: int | None = 1337) -> None:
        native = self._native_tcnn_module()
        if not isinstance(native, _C.Module):
            raise TypeError(
                f"{type(self).__name__}._native_tcnn_module returned a {type(native).__name__},"
                " but must return what one of tinycudann.modules._C's create functions does"
            )
        core.Module.__init__(self, native.spec, seed, native.chosen_dtype)
        self.native_tcnn_module = native
        self.loss_scale = _C.default_loss_scale(native.param_precision())

    def _native_tcnn_module(self) -> _C.Module:
        raise NotImplementedError(f"{type(self).__name__} must define _native_tcnn_module")

    @property
    def jit_fusion(self) -> bool:
        return self.native_tcnn_module.jit_fusion

    @jit_fusion.setter
    def jit_fusion(self, enabled: bool) -> None:
        self.native_tcnn_module.jit_fusion = bool(enabled)

    def forward(self, x: Tensor, count: Tensor | None = None) -> Tensor:
        if getattr(x, "is_cpu", False) and not self.params.is_cpu:
            device = self.params.device
            warnings.warn(
                f"the input is on the CPU, so each call copies it to {device}", stacklevel=1
            )
            x = x.to(device)
        return core.Module.forward(self, x, count)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, hyperparams={self.native_tcnn_module.hyperparams()}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "native_tcnn_module" not in state:
            state = self._rebuild_from(state)
            super().__setstate__(state)
            self._check_release(None)
        else:
            super().__setstate__(state)

    def _rebuild_from(self, state: dict[str, Any]) -> dict[str, Any]:
        """tiny-cuda-nn pickles only the plain attributes. Returns those that still apply."""
        state = dict(state)
        precision = precision_of(state.pop("dtype", None))
        for name, value in state.items():
            if isinstance(value, _C.Precision):
                state[name] = precision
        if precision is _C.Precision.Fp32 and "precision" in state:
            state["_chosen_precision"] = precision
        self.__dict__.update(state)
        Module.__init__(self, state["seed"])
        return state

    def _output_dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def _is_foreign_subclass(self) -> bool:
        return type_before_parametrizations(self).__module__ != __name__

    def _change_spec(self, spec: ModelSpec) -> None:
        super()._change_spec(spec)
        jit_fusion = self.native_tcnn_module.jit_fusion
        self.native_tcnn_module = _C.Module(spec, self.native_tcnn_module.chosen_dtype)
        self.native_tcnn_module.jit_fusion = jit_fusion

    def _choose_precision(self, dtype: torch.dtype | None) -> None:
        self._chosen_precision = None if dtype is None else precision_of(dtype)


class Encoding(Module, core.Encoding):
    """`fusefield.Encoding` with tiny-cuda-nn's conventions, such as half outputs on a GPU.

    Args:
        n_input_dims: How many numbers make a point.
        encoding_config: An "otype" and its keys.
        seed: Decides the initial `params`.
        dtype: torch.float16 or torch.float32. None is float16 on a GPU.

    Example:
        >>> tinycudann.Encoding(3, {"otype": "SphericalHarmonics", "degree": 4}).n_output_dims
        16
    """

    def __init__(
        self,
        n_input_dims: int,
        encoding_config: Mapping[str, Any],
        seed: int | None = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.n_input_dims = n_input_dims
        self.encoding_config = encoding_config
        self.precision = precision_of(dtype)
        self._choose_precision(dtype)
        super().__init__(seed)

    def _native_tcnn_module(self) -> _C.Module:
        return _C.create_encoding(self.n_input_dims, self.encoding_config, self._chosen_precision)


class Network(Module, core.Network):
    """`fusefield.Network` with tiny-cuda-nn's conventions, such as half outputs on a GPU.

    Args:
        n_input_dims: The number of inputs.
        n_output_dims: The number of outputs.
        network_config: Keys such as "n_neurons", "n_hidden_layers" and "activation".
        seed: Decides the initial `params`.
        dtype: As for `Encoding`.

    Example:
        >>> network = tinycudann.Network(16, 3, {"otype": "FullyFusedMLP", "n_neurons": 64})
    """

    def __init__(
        self,
        n_input_dims: int,
        n_output_dims: int,
        network_config: Mapping[str, Any],
        seed: int | None = 1337,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.n_input_dims = n_input_dims
        self.n_output_dims = n_output_dims
        self.network_config = network_config
        self._choose_precision(dtype)
        super().__init__(seed)

    def _native_tcnn_module(self) -> _C.Module:
        return _C.create_network(
            self.n_input_dims, self.n_output_dims, self.network_config, self._chosen_precision
        )


class NetworkWithInputEncoding(Module, core.NetworkWithInputEncoding):
    """`fusefield.NetworkWithInputEncoding` with tiny-cuda-nn's conventions.

    Args:
        n_input_dims: How many numbers make a point.
        n_output_dims: The number of outputs.
        encoding_config: As for `Encoding`.
        network_config: As for `Network`.
        seed: Decides the initial `params`.
        dtype: As for `Encoding`.

    Example:
        >>> model = tinycudann.NetworkWithInputEncoding(2, 3, {"otype": "OneBlob"}, {})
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
        self.n_input_dims = n_input_dims
        self.n_output_dims = n_output_dims
        self.encoding_config = encoding_config
        self.network_config = network_config
        self._choose_precision(dtype)
        super().__init__(seed)

    def _native_tcnn_module(self) -> _C.Module:
        return _C.create_network_with_input_encoding(
            self.n_input_dims,
            self.n_output_dims,
            self.encoding_config,
            self.network_config,
            self._chosen_precision,
        )
