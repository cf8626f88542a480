"""Tries an installed Fusefield without a GPU: `doctor`, `fit`, and compiling two models."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from fusefield.cuda import nvrtc
from fusefield.cuda.architectures import limits_of
from fusefield.cuda.fused import passes
from fusefield.cuda.launch import Launch
from fusefield.cuda.layered.layers import Layers
from fusefield.cuda.planning.workspace import Workspace
from fusefield.specs.loss import parse_loss
from fusefield.specs.model import parse_network_model
from fusefield.specs.optimizer import parse_optimizer

LEAST_PSNR = 25  # the photograph's mean colour has about 10


def run_commands(folder: str) -> None:
    for arguments in (["doctor"], ["fit", "--steps", "200", "--device", "cpu"]):
        subprocess.run([sys.executable, "-m", "fusefield", *arguments], cwd=folder, check=True)
    metrics = json.loads(Path(folder, "fit", "metrics.json").read_text())
    if metrics["backend"] != "cpu" or not metrics["psnr"] > LEAST_PSNR:
        sys.exit(f"the fit went wrong: {metrics}")


def workspace(width: int, arch: int) -> Workspace:
    network = {"n_neurons": width, "n_hidden_layers": 2}
    spec = parse_network_model(3, 3, {"otype": "HashGrid"}, network)
    return Workspace(spec, torch.float16, limits_of(arch, 100), 2**14)


def fused(arch: int) -> list[Launch]:
    return passes.train(workspace(64, arch), parse_loss({}), parse_optimizer({}))


def layered(arch: int) -> list[Launch]:
    layers = Layers(workspace(512, arch), False)
    return layers.forward(torch.float16, True) + layers.backward(torch.float16, (True, True))


with tempfile.TemporaryDirectory() as folder:
    os.environ["FUSEFIELD_CACHE_DIR"] = str(Path(folder, "kernels"))
    run_commands(folder)
    for arch in (86, 90):
        for model in (fused, layered):
            sources = list({launch.source for launch in model(arch)})
            cubins = nvrtc.cached_cubins(sources, arch, arch)
            print(f"A {model.__name__} model's {len(cubins)} kernels compile for sm_{arch}.")
