"""A whole module."""

from contextvars import ContextVar

import torch
from torch import Tensor

from fusefield.reference.encoding import encode
from fusefield.reference.network import run_network
from fusefield.specs.model import ModelSpec

# The Trainer sets this, so that a run that is loaded draws what the unbroken one would have.
given_seed: ContextVar[int | None] = ContextVar("given_seed", default=None)


def evaluate(
    spec: ModelSpec, x: Tensor, params: Tensor, storage: torch.dtype, seed: int = 0
) -> Tensor:
    """[batch, inputs] to [batch, outputs], computed in the dtype of `params`.

    Values are rounded to `storage` wherever the kernels store them in that precision. `seed`
    drives stochastic interpolation.
    """
    matrices, tables = params.split([spec.n_network_params, spec.n_params - spec.n_network_params])
    encoded = encode(spec.encoding, x, tables, storage, seed)
    outputs = run_network(spec.network, encoded, matrices, storage) if spec.network else encoded
    # Adds zero. Inputs and parameters without effect then get a zero gradient, as from the kernels.
    zero: Tensor = x[:, :0].sum().to(outputs.dtype) + matrices[:0].sum()
    return outputs + zero


def draw_seed(spec: ModelSpec) -> int:
    """A fresh seed for one call. Only a stochastic model touches PyTorch's generator."""
    if not spec.is_stochastic:
        return 0
    seed = given_seed.get()
    return int(torch.randint(2**32, (), device="cpu")) if seed is None else seed
