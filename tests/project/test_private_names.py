"""PyTorch's private names stand in one file, and Fusefield works without them."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fusefield.base import torch_internals
from releases import needs_pytorch

INTERNALS = Path(torch_internals.__file__)


def dotted(node):
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return getattr(node, "id", "")


def private_names_in(path):
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Call) and dotted(node.func) == "_find":
            names.add(f"{node.args[0].value}.{node.args[1].value}")
        else:
            names.add(dotted(node))
    return {n for n in names if n.startswith("torch.") and n.count("._") > n.count(".__")}


def test_no_other_file_uses_one():
    users = [path for path in INTERNALS.parents[2].rglob("*.py") if private_names_in(path)]
    assert users == [INTERNALS]


# PyTorch itself needs these names, so they are gone only while Fusefield looks for them.
TRAINING = """
import functools, importlib, sys, torch

device, hidden = sys.argv[1], []
for name in sys.argv[2:]:
    *path, last = name.split(".")
    try:
        owner = importlib.import_module(".".join(path))
    except ImportError:
        owner = functools.reduce(getattr, path[1:], torch)
    if hasattr(owner, last):
        hidden.append((owner, last, getattr(owner, last)))
if hidden:
    import torch._dynamo  # the public way to leave a graph needs it
for owner, last, _ in hidden:
    delattr(owner, last)
import fusefield, tinycudann
for each in hidden:
    setattr(*each)
assert fusefield.base.torch_internals.CAN_SHARE_WORK == (not hidden)

torch.manual_seed(0)
x = torch.rand(512, 2).to(device)
y = x[:, :1].sin()
grid = {"otype": "HashGrid", "n_levels": 2}
network = {"n_neurons": 16, "n_hidden_layers": 1, "activation": "Softplus"}
with torch.device(device):
    model = fusefield.NetworkWithInputEncoding(2, 1, grid, network)
assert model.backend == device
adam = {"otype": "Adam", "learning_rate": 0.02}
trainer = fusefield.Trainer(model, {"otype": "L2"}, adam)
optimizer = fusefield.Optimizer(model, adam)
for _ in range(30):
    print(float(trainer.step(x, y)))
for _ in range(3):
    optimizer.zero_grad()
    outputs = model(x.requires_grad_())
    (normals,) = torch.autograd.grad(outputs.sum(), x, create_graph=True)
    loss = fusefield.Loss({"otype": "L2"})(outputs, y) + normals.square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
"""
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])])
@needs_pytorch("2.3", "a public way to tell that the compiler runs")
def test_import_and_training_survive_their_absence(device):
    def losses(*hidden):
        command = [sys.executable, "-c", TRAINING, device, *hidden]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        return list(map(float, output.split()))

    names = private_names_in(INTERNALS) - {
        "torch.autograd.Variable._execution_engine.queue_callback"
    }
    without = losses(*names, "torch.autograd.Variable._execution_engine")
    assert without[29] < 0.2 * without[0]
    assert without == pytest.approx(losses(), rel=1e-2)
