"""Times a step with an eikonal loss on `sdf`, and what biases and skip connections cost.

    python benchmarks/eikonal.py [--tcnn]

Times are microseconds per step, Adam included. The exit status is 1 if a gradient is wrong.
"""

from __future__ import annotations

import argparse
import copy
import importlib
import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import fusefield
from fusefield.reference.model import evaluate
from timing import Call, Workload, build, load_workloads, make_batches, microseconds, trainer_calls

TOLERANCE = 5e-3
LOSS_SCALE = 1024  # float16 outputs' gradients would round to zero

Field = Callable[[Tensor], tuple[Tensor, Tensor]]


def eikonal_loss(field: Field, x: Tensor, targets: Tensor) -> Tensor:
    distances, normals = field(x)
    lengths = normals.norm(dim=1)
    eikonal = mse_loss(lengths, torch.ones_like(lengths))
    return LOSS_SCALE * torch.add(mse_loss(distances.float(), targets), eikonal, alpha=0.1)


def through_autograd(model: Callable[[Tensor], Tensor]) -> Field:
    def field(x: Tensor) -> tuple[Tensor, Tensor]:
        x = x.detach().requires_grad_()
        distances = model(x)
        ones = torch.ones_like(distances)
        return distances, torch.autograd.grad(distances, x, ones, create_graph=True)[0]

    return field


def eikonal_step(field: Field, optimizer: torch.optim.Optimizer, x: Tensor, y: Tensor) -> Call:
    parameters = [each for group in optimizer.param_groups for each in group["params"]]

    xs, ys = x.unbind(), y.unbind()

    def step(i: int) -> None:
        optimizer.zero_grad()
        eikonal_loss(field, xs[i], ys[i]).backward(inputs=parameters)
        optimizer.step()

    return step


def usual_recipe(package: Any, workload: Workload, x: Tensor, y: Tensor, half: bool) -> Call:
    """A grid from `package` that feeds PyTorch's layers, perhaps under autocast."""
    config = workload["config"]
    encoding = package.Encoding(workload["n_input_dims"], config["encoding"])
    width, layers = encoding.n_output_dims, []
    for _ in range(config["network"]["n_hidden_layers"]):
        layers += [nn.Linear(width, width := config["network"]["n_neurons"]), nn.Softplus(10)]
    network = nn.Sequential(*layers, nn.Linear(width, 1)).cuda()

    def model(points: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=half):
            return network(encoding(points) if half else encoding(points).float())

    optimizer = torch.optim.Adam([*encoding.parameters(), *network.parameters()], fused=True)
    return eikonal_step(through_autograd(model), optimizer, x, y)


def with_network(workload: Workload, **keys: object) -> Workload:
    changed = copy.deepcopy(workload)
    changed["config"]["network"].update(keys)
    return changed


def plain_call(workload: Workload, path: str = "trainer_step") -> Call:
    config, model = workload["config"], build(fusefield, workload)
    trainer = fusefield.Trainer(model, config["loss"], config["optimizer"])
    return trainer_calls(trainer, *make_batches(workload, model.n_output_dims))[path]


def compare_keys(name: str, workload: Workload, path: str, **keys: object) -> None:
    plain, changed = (
        microseconds(plain_call(each, path)) for each in (workload, with_network(workload, **keys))
    )
    print(f"  {name:30}{plain:10}{changed:10}{changed / plain - 1:+10.1%}", flush=True)


def gradient_error(workload: Workload, x: Tensor, y: Tensor) -> float:
    """The largest among matrices, biases and tables, for both ways to a second derivative."""
    model = build(fusefield, workload)
    spec = model._spec
    model.params.data[spec.n_network_params :] *= 100  # so that the normals are about 1 long
    exact = model.params.detach().double().requires_grad_()
    reference = through_autograd(lambda points: evaluate(spec, points, exact, model.dtype))
    (want,) = torch.autograd.grad(eikonal_loss(reference, x, y), exact)
    cuts, errors = [spec.network.n_weights, spec.n_network_params], []
    for field in (model.value_and_gradient, through_autograd(model)):
        (got,) = torch.autograd.grad(eikonal_loss(field, x, y), model.params)
        pairs = zip(got.tensor_split(cuts), want.tensor_split(cuts), strict=True)
        errors += [(a - b).norm() / b.norm() for a, b in pairs]
    return float(torch.stack(errors).max())


def real_tcnn() -> Any:
    package = importlib.import_module("tinycudann")
    if issubclass(package.Encoding, fusefield.Encoding):
        sys.exit("this tinycudann is Fusefield's; put the real one first on PYTHONPATH")
    return package


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tcnn", action="store_true", help="also time the real tinycudann's grid")
    packages = [fusefield, real_tcnn()] if parser.parse_args().tcnn else [fusefield]
    workloads = load_workloads()
    workload = with_network(workloads["sdf"], activation="Softplus", bias=True)
    x, y = make_batches(workload, 1)
    error = gradient_error(workload, x[0], y[0])
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, error {error:.1e}")

    def fused(field_of: Callable[[Any], Field]) -> Call:
        model = build(fusefield, workload)
        optimizer = fusefield.Optimizer(model, workload["config"]["optimizer"])
        return eikonal_step(field_of(model), optimizer, x, y)

    calls = {
        "Trainer.step, without the eikonal term": plain_call(workload),
        "value_and_gradient": fused(lambda model: model.value_and_gradient),
        "autograd.grad(create_graph=True)": fused(through_autograd),
    }
    for package, half in itertools.product(packages, (False, True)):
        name = f"{package.__name__}.Encoding and PyTorch layers{', autocast' * half}"
        calls[name] = usual_recipe(package, workload, x, y, half)
    for name, call in calls.items():
        print(f"  {name:50}{microseconds(call):10}", flush=True)

    print("Trainer.step without and with biases")
    for name, each in workloads.items():
        compare_keys(name, each, "trainer_step", bias=True)
    for path, place in itertools.product(("trainer_step", "trainer_predict"), ("middle", "last")):
        print(f"{path} without and with a skip connection into the {place} matrix")
        for name, each in workloads.items():
            last = each["config"]["network"]["n_hidden_layers"]
            if matrix := last if place == "last" else last // 2:
                compare_keys(name, each, path, skip_connections=[matrix])
    return int(not error <= TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
