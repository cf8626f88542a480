"""An export as ONNX, which needs nothing of Fusefield."""

import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusefield.modules import Module
from fusefield.tasks.domain import Domain
from fusefield.tasks.errors import TaskError
from fusefield.tasks.exporting.fields import Field
from fusefield.tasks.exporting.packing import Packed, unpack
from fusefield.tasks.readers.extras import import_onnxscript

_MAX_BYTES = 2**31 - 2**24  # of a protocol buffer, with room for the graph


def check_exportable(model: nn.Module) -> None:
    if not isinstance(model, Module):
        raise TaskError("ONNX cannot march rays; export a radiance field as .safetensors")
    if any(grid.fixed_point_pos for grid in model._spec.grids):
        raise TaskError(
            "ONNX cannot express a grid with fixed_point_pos; export it as .safetensors"
        )
    if torch.__version__ < "2.6":
        raise TaskError(f"ONNX files need PyTorch 2.6 or later, and this is {torch.__version__}")
    import_onnxscript()


def write_onnx(path: Path, model: Module, domain: Domain, tables: Packed | None) -> None:
    """The file holds the grids as packed, and its graph unpacks them."""
    if sum(each.nbytes for each in (tables or {}).values()) > _MAX_BYTES:
        raise TaskError("an ONNX file holds 2 GiB at most; use int8, or .safetensors")
    plain = model.to_torch().to("cpu", torch.float32)
    field = Field(_WithPackedTables(plain, tables) if tables else plain, domain)
    # Scattered samples may have coordinates, such as times, that differ only in their last digits.
    dtype = torch.float32 if domain.size or domain.is_unit else torch.float64
    example = torch.zeros(2, model.n_input_dims, dtype=dtype)
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)  # it lists the operators of torchvision that it skips
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            batch = {0: torch.export.Dim("batch")}
            traced = torch.export.export(field.eval(), (example,), dynamic_shapes=[batch])
            # Optimising would unpack the grids for good.
            program: Any = torch.onnx.export(
                traced,
                input_names=["points"],
                output_names=["values"],
                verbose=False,
                optimize=False,
            )
    finally:
        logger.setLevel(level)
    proto = program.model_proto
    graph = proto.graph
    nodes = [node for owner in (graph, *proto.functions) for node in owner.node]
    for each in (graph, *graph.input, *graph.output, *graph.value_info, *graph.initializer, *nodes):
        del each.metadata_props[:]  # tracebacks, with this machine's folders
    path.write_bytes(proto.SerializeToString())


class _WithPackedTables(nn.Module):
    def __init__(self, plain: nn.Module, packed: Packed) -> None:
        super().__init__()
        self.plain = plain
        self._encoding: list[Any] = [getattr(plain, "encoding", plain)]  # a list is no submodule
        self._n_params, self._names = len(self._encoding[0].tables), list(packed)
        del self._encoding[0].tables
        self._encoding[0].tables = None
        for name, tensor in packed.items():
            self.register_buffer(name, tensor.cpu())

    def forward(self, points: Tensor) -> Tensor:
        tables = unpack({name: self.get_buffer(name) for name in self._names})
        self._encoding[0].tables = tables[: self._n_params]
        try:
            outputs: Tensor = self.plain(points)
        finally:
            self._encoding[0].tables = None
        return outputs
