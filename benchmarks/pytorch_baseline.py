"""The same model as one would write it in PyTorch: torch operations, and cuBLAS in float16."""

from typing import Any

import torch
from torch import Tensor

from fusefield.reference.encoding import encode
from fusefield.reference.network import activate
from fusefield.specs.model import ModelSpec


class PlainModel(torch.nn.Module):
    def __init__(self, spec: ModelSpec, params: Tensor) -> None:
        super().__init__()
        self.spec = spec
        *flat, tables = params.detach().split(
            [*(r * c for r, c in spec.matrices), spec.n_params - spec.n_network_params]
        )
        self.tables = torch.nn.Parameter(tables.clone(), requires_grad=bool(spec.grids) or not flat)
        self.matrices = torch.nn.ParameterList(
            values.view(shape).clone() for values, shape in zip(flat, spec.matrices, strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = encode(self.spec.encoding, x, self.tables, torch.float32, 0).half()
        if network := self.spec.network:
            for i, matrix in enumerate(self.matrices, start=1):
                name = network.activation if i < len(self.matrices) else network.output_activation
                x = activate(network, name, torch.nn.functional.linear(x, matrix.half()))
        return x[:, : self.spec.n_outputs]


class PlainTrainer:
    """An L2 loss and PyTorch's fused Adam."""

    def __init__(self, model: PlainModel) -> None:
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def step(self, x: Tensor, targets: Tensor) -> None:
        self.optimizer.zero_grad()
        loss: Any = torch.nn.functional.mse_loss(self.model(x).float(), targets)
        loss.backward()
        self.optimizer.step()

    def predict(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            outputs: Tensor = self.model(x).float()
        return outputs
