"""A whole module."""

import torch
from torch import Tensor

from fusefield.reference.encoding import encode
from fusefield.reference.network import run_network
from fusefield.specs.model import ModelSpec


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
    return int(torch.randint(2**32, (), device="cpu")) if spec.is_stochastic else 0
