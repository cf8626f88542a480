"""What the tests of losses and optimizers share."""

import contextlib
import json
from pathlib import Path

import numpy as np
import torch

import fusefield
from fusefield import optimizers
from fusefield.specs.optimizer import parse_optimizer

_RECORDED = Path(__file__).parents[1] / "recorded"
RECORDED_CONFIGS = json.loads((_RECORDED / "training.json").read_text())["optimizers"]
with np.load(_RECORDED / "training.npz") as _arrays:
    RECORDED = {name: torch.from_numpy(array) for name, array in _arrays.items()}

# Neither the matrices' end nor the vector's is a multiple of 4.
MATRICES = ((6, 5), (6, 6), (6, 6), (3, 7))
N_MATRIX_PARAMS = 123
N_PARAMS = 301

ADAM = {"otype": "Adam", "learning_rate": 0.01}
SGD = {"otype": "SGD", "learning_rate": 0.5, "l2_reg": 0}


def wrap(otype, nested, **keys):
    return {"otype": otype, "nested": nested, **keys}


def composite(*sized_children):
    nested = [{**child, "n_params_to_optimize": size} for size, child in sized_children]
    return {"otype": "Composite", "nested": nested}


def halving(nested, **keys):
    schedule = {"decay_start": 2, "decay_interval": 3, "decay_base": 0.5, **keys}
    return wrap("ExponentialDecay", nested, **schedule)


EVERY_WRAPPER = wrap(
    "EMA",
    halving(
        composite(
            (41, wrap("Lookahead", {"otype": "Novograd", "learning_rate": 0.05}, n_steps=3)),
            (150, wrap("Batched", wrap("Average", ADAM, n_samples=2), batch_size_multiplier=2)),
            (100, SGD),
        )
    ),
    decay=0.8,
)

L2 = {"otype": "L2"}
SMALL_GRID = {
    "otype": "HashGrid",
    "n_levels": 2,
    "n_features_per_level": 2,
    "log2_hashmap_size": 5,
    "base_resolution": 4,
}
SMALL_MLP = {"otype": "FullyFusedMLP", "n_neurons": 16, "n_hidden_layers": 1}
# For `small_field`, which has 512 weights and 96 table values.
EVERY_OPTIMIZER = wrap(
    "EMA",
    halving(
        composite(
            (64, {"otype": "Shampoo", "learning_rate": 0.01}),
            (200, wrap("Lookahead", {"otype": "Novograd", "learning_rate": 0.05}, n_steps=3)),
            (290, wrap("Batched", wrap("Average", ADAM, n_samples=2), batch_size_multiplier=2)),
            (20, {**ADAM, "beta2": 0.9999}),
            (30, SGD),
        )
    ),
    decay=0.8,
)
OPTIMIZERS = {
    "Adam": ADAM,
    "AdaBound": {**ADAM, "adabound": True},
    "SGD": SGD,
    "Novograd": {"otype": "Novograd", "learning_rate": 0.05},
    "Shampoo": {"otype": "Shampoo", "learning_rate": 0.01},
    "EMA": wrap("EMA", halving(ADAM), decay=0.8),
    "Average": wrap("Average", ADAM, n_samples=3),
    "Batched": wrap("Batched", halving(ADAM), batch_size_multiplier=2),
    "Lookahead": wrap("Lookahead", ADAM, n_steps=2),
    "ExponentialDecay": halving(halving(ADAM), decay_start=0, decay_interval=1, decay_base=0.9),
    "Composite": EVERY_WRAPPER,
}


def small_field(device="cpu", seed=1337, dtype=None, **grid_keys):
    encoding = {**SMALL_GRID, **grid_keys}
    return fusefield.NetworkWithInputEncoding(2, 3, encoding, SMALL_MLP, seed, dtype).to(device)


def batch(trainer, seed, n_samples=50):
    model, generator = trainer.model, torch.Generator().manual_seed(seed)
    return [
        torch.rand(n_samples, width, generator=generator).to(model.params.device)
        for width in (model.n_input_dims, model.n_output_dims)
    ]


def take_steps(trainer, seeds):
    return torch.stack([trainer.step(*batch(trainer, seed)) for seed in seeds])


def whole_state(trainer):
    return {
        "params": trainer.model.params.detach().clone(),
        **copy_of_state(trainer._training._rule),
    }


@contextlib.contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(function, *arguments):
    """A function that copies its arguments into these, and replays."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(*arguments)

    def replay(*values):
        for argument, value in zip(arguments, values, strict=True):
            argument.copy_(value)
        graph.replay()
        return result

    return replay


def relative_error(found, expected):
    found, expected = found.detach().cpu().double(), expected.double()
    return float((found - expected).norm() / expected.norm())


def start_and_gradients(n_steps, n_params=N_PARAMS, seed=0):
    """A third of each gradient is zero, as where no sample touched a table."""
    generator = torch.Generator().manual_seed(seed)
    start = torch.rand(n_params, generator=generator) - 0.5
    gradients = 0.02 * torch.randn(n_steps, n_params, generator=generator)
    return start, gradients * (torch.rand(gradients.shape, generator=generator) > 1 / 3)


def make_rule(config, params, matrices=MATRICES):
    return optimizers.create(parse_optimizer(config), len(params), matrices, params)


def train(rule, params, gradients):
    for gradient in gradients:
        rule.step(params, gradient.to(params, copy=True))


def trained(config, start, gradients, matrices=MATRICES):
    params = start.clone()
    rule = make_rule(config, params, matrices)
    train(rule, params, gradients)
    return rule, params


def copy_of_state(rule):
    return {name: tensor.clone() for name, tensor in rule.state_dict().items()}


def assert_identical(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)
