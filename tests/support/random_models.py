"""Seeded random configurations, and their derivatives beside those in float64."""

import random
from typing import NamedTuple

import torch

import fusefield
from comparing import relative_error
from fusefield.reference.encoding import encode
from fusefield.reference.model import evaluate
from fusefield.reference.network import activate, split_layers
from fusefield.specs.activations import ACTIVATIONS
from fusefield.specs.grid import HASHES

ADAM = {"otype": "Adam", "beta2": 0.99, "epsilon": 1e-15}


class Case(NamedTuple):
    n_inputs: int
    encoding: dict
    network: dict | None
    n_outputs: int = 1
    dtype: torch.dtype = torch.float16
    n_samples: int = 2000


def draw_case(seed):
    draw = random.Random(seed)
    n_inputs = draw.choice([1, 2, 3, 3, 3, 4, 6])
    return Case(
        n_inputs,
        _encoding(draw, n_inputs, may_nest=2),
        _network(draw) if draw.random() < 0.88 else None,
        draw.choice([1, 1, 2, 3, 4, 16, 21]),
        draw.choices([torch.float16, torch.bfloat16, torch.float32], [7, 2, 1])[0],
        draw.choice([301, 1000, 2049, 5000, 40000]),
    )


def _encoding(draw, n_inputs, may_nest):
    kinds = ["Identity", "Frequency", "TriangleWave", "OneBlob"]
    kinds += ["Grid"] * 3 * (n_inputs <= 4) + ["SphericalHarmonics"] * 3 * (n_inputs == 3)
    kinds += ["Concatenation", "Concatenation", "Sum", "Product"] * (may_nest > 0)
    match kind := draw.choice(kinds):
        case "Identity":
            return {"otype": kind, "scale": draw.choice([1, 2]), "offset": draw.choice([0, -1])}
        case "Frequency" | "TriangleWave":
            return {"otype": kind, "n_frequencies": draw.randint(1, 10)}
        case "OneBlob":
            return {"otype": kind, "n_bins": draw.choice([2, 4, 8, 16, 32, 64])}
        case "SphericalHarmonics":
            return {"otype": kind, "degree": draw.randint(1, 8)}
        case "Grid":
            shape = draw.randint(2, 8), draw.choice([1, 2, 2, 4, 8])
            return _grid(draw, *shape) | {"include_input": draw.random() < 0.25}
    shape, nested = (draw.randint(2, 4), draw.choice([1, 2, 4, 8])), []
    for _ in range(draw.randint(2, 3)):
        most = n_inputs if kind == "Concatenation" else min(n_inputs, 3)
        dims = draw.sample(range(n_inputs), min(draw.choice([1, 2, 3, 3, 5]), most))
        if kind == "Concatenation":
            nested.append(_encoding(draw, len(dims), may_nest - 1) | {"dims": dims})
        else:
            nested.append(_grid(draw, *shape) | {"dims": dims})
    return {"otype": "Composite", "reduction": kind, "nested": nested}


def _grid(draw, n_levels, n_features):
    otype = draw.choice(["HashGrid", "HashGrid", "HashGrid", "DenseGrid", "TiledGrid"])
    return {
        "otype": otype,
        "n_levels": n_levels,
        "n_features_per_level": n_features,
        "base_resolution": draw.choice([3, 4, 8]),
        "max_resolution": draw.choice([16, 24] if otype == "DenseGrid" else [16, 64, 200]),
        "log2_hashmap_size": draw.choice([8, 12, 17]),
        "interpolation": draw.choice(["Linear", "Linear", "Smoothstep", "Smoothstep", "Nearest"]),
        "hash": draw.choice([*HASHES, *HASHES[:1] * 5]),
    }


def _network(draw):
    activation = draw.choice([*ACTIVATIONS, "ReLU", "ReLU", "Softplus"])
    # Exponentials of exponentials overflow in any precision.
    n_layers = 1 if activation == "Exponential" else draw.choice([0, 1, 1, 2, 2, 2, 3, 3, 5, 9])
    network = {
        "n_neurons": draw.choice([16, 16, 32, 32, 48, 64, 64, 64, 96, 100, 128, 144, 256]),
        "n_hidden_layers": n_layers,
        "activation": activation,
        "output_activation": draw.choice(["None"] * 5 + ["Sigmoid", "Softplus", "Tanh", "SiLU"]),
        "bias": draw.random() < 0.6,
    }
    if n_layers > 1 and draw.random() < 0.1:
        network["skip_connections"] = [draw.randint(0, n_layers)]
    if activation == "Sine" and draw.random() < 0.7 and n_layers:
        network["sine_frequency"] = draw.choice([3, 30])
    if activation == "Softplus" and draw.random() < 0.4 and n_layers:
        network["softplus_beta"] = 100
    return network


def trained(case, device, n_steps=20):
    """A Trainer that has taken a few steps towards smooth waves."""
    with torch.device(device):
        if case.network:
            sizes = case.n_inputs, case.n_outputs
            model = fusefield.NetworkWithInputEncoding(
                *sizes, case.encoding, case.network, dtype=case.dtype
            )
        else:
            model = fusefield.Encoding(case.n_inputs, case.encoding, dtype=case.dtype)
    network = case.network or {}
    rate = 0.1 / max(network.get("n_neurons", 0), 32) / network.get("sine_frequency", 1)
    trainer = fusefield.Trainer(model, {"otype": "L2"}, ADAM | {"learning_rate": rate})
    mix = uniform(device, 0, case.n_inputs, model.n_output_dims) * 12 / case.n_inputs
    for step in range(n_steps):
        x = points(model, case.n_samples, step + 1)
        trainer.step(x, 0.5 + 0.4 * (x @ mix).sin())
    return trainer


def uniform(device, seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)).to(device)


def points(model, n_samples, seed):
    """With harmonics they are directions, as in use. Elsewhere those polynomials grow large."""
    x = uniform(model.params.device, seed, n_samples, model.n_input_dims)
    for leaf in model._spec.encoding.leaves:
        if type(leaf).__name__ == "SphericalHarmonics":
            centred = x[:, leaf.inputs] - 0.5
            x[:, leaf.inputs] = 0.5 + centred / (2 * centred.norm(dim=1, keepdim=True)).clamp(min=1)
    return x


def is_far_from_kinks(model, x):
    """Where a rectifier's input is within rounding of zero, the gradient has no one right value."""
    spec, params = model._spec, model.params.detach().double()
    is_far, network = torch.ones_like(x[:, :1], dtype=torch.bool), spec.network
    if not (network and network.activation.endswith("ReLU")):
        return is_far
    values = encoded = encode(spec.encoding, x, params[spec.n_network_params :], model.dtype, 0)
    for i, (matrix, bias) in enumerate(split_layers(network, params[: network.n_params])[:-1]):
        if i in network.skip_connections:
            values = torch.cat((values, encoded), dim=1)
        sums = torch.nn.functional.linear(values, matrix.to(model.dtype).double(), bias)
        margin = 2.0**-12 * sums.square().mean(1, keepdim=True).sqrt()
        is_far &= (sums.abs() >= margin).all(1, keepdim=True)
        values = activate(network, network.activation, sums).to(model.dtype).double()
    assert is_far.sum() > len(x) / 2
    return is_far


def derivatives(field, params, x, upstream, directions, n_network_params, n_orders):
    x = x.clone().requires_grad_()
    outputs = field(x)
    upstream = upstream.to(outputs.dtype)
    first = torch.autograd.grad(outputs, (x, params), upstream, create_graph=True)
    orders = {"first": first}
    if n_orders == 2:
        scalar = (first[0] * directions).sum() + 0 * x.sum()
        orders["second"] = torch.autograd.grad(scalar, (x, params), materialize_grads=True)
    found = {"outputs": outputs.detach()}
    for order, (of_x, of_params) in orders.items():
        parts = of_x, *of_params.tensor_split([n_network_params])
        for name, part in zip(("inputs", "network", "tables"), parts, strict=True):
            found[f"{order} by {name}"] = part.detach()
    return found


def errors(model, n_samples, weights=1, n_orders=2):
    """Relative errors against float64, rounded where the kernels store values."""
    spec, device = model._spec, model.params.device
    x = points(model, n_samples, seed=1000)
    upstream = (uniform(device, 1001, n_samples, spec.n_outputs) - 0.4).bfloat16().float()
    upstream *= weights * is_far_from_kinks(model, x)
    batch = x, upstream, uniform(device, 1002, *x.shape) - 0.4, spec.n_network_params, n_orders
    wide = model.params.detach().double().requires_grad_()
    got = derivatives(model, model.params, *batch)
    want = derivatives(lambda x: evaluate(spec, x, wide, model.dtype), wide, *batch)
    return {name: relative_error(got[name], want[name].double()) for name in want}
