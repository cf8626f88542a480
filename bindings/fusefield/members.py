"""What a module offers besides being called."""

from __future__ import annotations

import torch

from fusefield.runners import Runner
from fusefield.specs.model import ModelSpec


class FieldMembers(torch.nn.Module):
    params: torch.nn.Parameter
    _spec: ModelSpec
    _runners: dict[object, Runner]
