"""Neural fields for PyTorch: encodings, fused networks, losses and optimizers."""

from fusefield.attending import attention
from fusefield.config.files import load_config
from fusefield.errors import CheckpointError, ConfigError, KernelError, StalledError
from fusefield.loss import Loss
from fusefield.modules import Encoding, Network, NetworkWithInputEncoding
from fusefield.optimizer import Optimizer
from fusefield.quantization import QuantizedModel, quantize
from fusefield.snapshots.files import load_snapshot, save_snapshot
from fusefield.surfaces.extraction import extract_mesh
from fusefield.trainer import Trainer
from fusefield.user_kernel import compile_kernel

__all__ = [
    "CheckpointError",
    "ConfigError",
    "Encoding",
    "KernelError",
    "Loss",
    "Network",
    "NetworkWithInputEncoding",
    "Optimizer",
    "QuantizedModel",
    "StalledError",
    "Trainer",
    "attention",
    "compile_kernel",
    "extract_mesh",
    "load_config",
    "load_snapshot",
    "quantize",
    "save_snapshot",
]
