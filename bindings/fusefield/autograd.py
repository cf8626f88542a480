"""The kernels as autograd functions. Orders beyond the first go through the reference."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fusefield.cuda.layered_model import LayeredKernels
from fusefield.cuda.model import ModelKernels
from fusefield.reference.model import draw_seed, evaluate
from fusefield.tensors import as_dense

Kernels: TypeAlias = ModelKernels | LayeredKernels


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, params: Tensor, kernels: Kernels, output_dtype: torch.dtype
    ) -> Tensor:
        outputs, features = kernels.forward(x, params, output_dtype)
        ctx.save_for_backward(x, params, *features)
        ctx.call = kernels, output_dtype, draw_seed(kernels.spec)
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        kernels, output_dtype, seed = ctx.call
        x, params, *features = ctx.saved_tensors
        wanted = ctx.needs_input_grad[:2]
        arguments = (x, params, as_dense(upstream, output_dtype), features, wanted, seed)
        if torch.is_grad_enabled():
            return *_Backward.apply(kernels, *arguments), None, None  # type: ignore[no-untyped-call]
        return *kernels.backward(*arguments), None, None


differentiable_forward: Callable[[Tensor, Tensor, Kernels, torch.dtype], Tensor] = _Forward.apply


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        x: Tensor,
        params: Tensor,
        upstream: Tensor,
        features: list[Tensor],
        wanted: tuple[bool, bool],
        seed: int,
    ) -> tuple[Tensor | None, Tensor | None]:
        ctx.save_for_backward(x, params, upstream)
        ctx.set_materialize_grads(False)
        ctx.call = kernels, seed
        return kernels.backward(x, params, upstream, features, wanted, seed)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        kernels, seed = ctx.call
        keep_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(ctx.saved_tensors[0].device.type, enabled=False):
            # Aliases make the three independent here, even if upstream was computed from x.
            x, params, upstream = aliases = [
                saved.view_as(saved) if saved.requires_grad else saved.detach().requires_grad_()
                for saved in ctx.saved_tensors
            ]
            pairs = [(t, d) for t, d in zip((x, params), directions, strict=True) if d is not None]
            if not pairs:
                return (None,) * 7
            outputs = evaluate(kernels.spec, x, params, kernels.dtype, seed)
            first = torch.autograd.grad(
                outputs, [t for t, _ in pairs], upstream.float(), create_graph=True
            )
            terms = [(g * d).sum() for g, (_, d) in zip(first, pairs, strict=True)]
            terms += [
                alias[:0].sum().float() for alias in aliases
            ]  # zeros, so that all are reached
            second = torch.autograd.grad(torch.stack(terms).sum(), aliases, create_graph=keep_graph)
        return None, *second, None, None, None
