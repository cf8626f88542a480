"""A model's jets as an autograd function. Only a first derivative by `params` has kernels."""

from typing import Any

import torch
from torch import Tensor

from fusefield.autodiff.functions import awaited_inputs
from fusefield.autodiff.higher_order import Gradients
from fusefield.base.tensors import as_dense, is_batched
from fusefield.base.tracing import uncompiled
from fusefield.kernels import Kernels
from fusefield.reference.derivatives import differentiate_jets


class Jets(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, params: Tensor, kernels: Kernels, summed: tuple[int, ...]
    ) -> Tensor:
        assert kernels.jet_passes
        jets, kept = kernels.jet_passes(summed).forward(x, params)
        ctx.save_for_backward(x, params, *kept)
        ctx.call = kernels, summed
        return jets

    @staticmethod
    @uncompiled
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        (kernels, summed), (x, params, *kept) = ctx.call, ctx.saved_tensors
        wanted = awaited_inputs(ctx, 2)
        if wanted[0] or torch.is_grad_enabled() or is_batched(upstream):
            model = kernels.spec, kernels.dtype, summed
            return *differentiate_jets(*model, (x, params), upstream, wanted), None, None
        gradient = kernels.jet_passes(summed).backward(x, params, as_dense(upstream), kept)
        return None, gradient, None, None


def split_jets(jets: Tensor, x: Tensor, output_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs, their Jacobian and, if the jets have one, their Laplacian, shaped like `x`."""
    n_inputs, shape = x.shape[-1], (*x.shape[:-1], jets.shape[-1])
    jacobian = jets[1 : 1 + n_inputs].movedim(0, -1).contiguous().view(*shape, n_inputs)
    return jets[0].to(output_dtype).view(shape), jacobian, jets[-1].view(shape)
