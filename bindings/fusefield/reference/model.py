"""A whole module."""

from contextvars import ContextVar

import torch
from torch import Tensor

from fusefield.base.capture import is_capturing
from fusefield.reference.encoding import encode, encode_unrounded
from fusefield.reference.grid import Seed
from fusefield.reference.network import run_network
from fusefield.specs.model import ModelSpec

# The Trainer sets this, so that a run that is loaded draws what the unbroken one would have.
given_seed: ContextVar[Seed | None] = ContextVar("given_seed", default=None)


def evaluate(
    spec: ModelSpec,
    x: Tensor,
    params: Tensor,
    storage: torch.dtype,
    seed: Seed = 0,
    is_bare: bool = False,
) -> Tensor:
    """[batch, inputs] to [batch, outputs], computed in the dtype of `params`.

    Values are rounded to `storage` wherever the kernels store them in that precision, which
    leaves out the outputs. `seed` drives stochastic interpolation. If `is_bare`, autograd may find
    that they do not depend on `x` or `params`.
    """
    matrices, tables = params.split([spec.n_network_params, spec.n_params - spec.n_network_params])
    if spec.network:
        encoded = encode(spec.encoding, x, tables, storage, seed)
        outputs = run_network(spec.network, encoded, matrices, storage)
    else:
        outputs = encode_unrounded(spec.encoding, x, tables, storage, seed)
    if is_bare:
        return outputs
    # Adds zero. Inputs and parameters without effect then get a zero gradient, as from the kernels.
    zero: Tensor = x[:, :0].sum().to(outputs.dtype) + matrices[:0].sum()
    return outputs + zero


def draw_seed(spec: ModelSpec, device: torch.device | None = None) -> Seed:
    """A fresh seed for one call. Only a stochastic model touches PyTorch's generator."""
    if not spec.is_stochastic:
        return 0
    if (seed := given_seed.get()) is not None:
        return seed
    if device and is_capturing(device):  # the GPU's generator advances with each replay
        return torch.randint(2**32, (), device=device)
    return int(torch.randint(2**32, (), device="cpu"))
