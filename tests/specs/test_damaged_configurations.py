"""Whatever a configuration holds, the answer is a result or a ConfigError that names the key."""

import copy
import json
import math
import random
import re
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
import torch

import fusefield
from comparing import mlp
from field_cases import BOX, ENCODINGS, composite, points, tiny_grid
from fusefield import ConfigError
from fusefield.cuda.architectures import limits_of
from fusefield.cuda.fused import passes
from fusefield.cuda.planning.workspace import Workspace
from fusefield.specs.loss import parse_loss
from fusefield.specs.model import parse_network_model
from fusefield.specs.optimizer import parse_optimizer

pytestmark = pytest.mark.filterwarnings("ignore:.*(no effect|single entry|unknown keys)")

GRID = {"otype": "HashGrid", "n_levels": 2, "n_features_per_level": 2, "log2_hashmap_size": 5}
GRID |= {"base_resolution": 3, "max_resolution": 9, "bounds": BOX, "include_input": True}
GRID |= {"hash": "Prime", "interpolation": "Smoothstep", "stochastic_interpolation": False}
FIXED = ("identity", "frequency", "triangle_wave", "oneblob", "harmonics", "tiled_grid")
ADAM = {"otype": "Adam", "learning_rate": 0.01, "beta1": 0.9, "epsilon": 1e-9, "adabound": False}
PARTS = [
    {"otype": "EMA", "decay": 0.9, "nested": ADAM},
    {"otype": "Average", "n_samples": 2, "nested": {"otype": "SGD", "l2_reg": 0.1}},
    {"otype": "Lookahead", "alpha": 0.5, "n_steps": 2, "nested": {"otype": "Novograd"}},
    {"otype": "Batched", "batch_size_multiplier": 2},
    {"otype": "ExponentialDecay", "decay_base": 0.5, "decay_start": 1, "decay_interval": 1},
    {"otype": "Shampoo", "identity": 0.1, "beta3": 0.5},
]
SOUND = json.dumps(
    {
        "encoding": composite(
            GRID | {"dims": [2, 0, 1]},
            *(
                ENCODINGS[name][1] | {"dims_to_encode_begin": 0, "n_dims_to_encode": 3}
                for name in FIXED
            ),
        ),
        "network": mlp(16, 2, "Softplus")
        | {"bias": True, "skip_connections": [1], "softplus_beta": 50}
        | {"init": "sphere", "sphere_radius": 0.3},
        "loss": {"otype": "Huber"},
        "optimizer": {
            "otype": "Composite",
            "nested": [part | {"n_params_to_optimize": 20} for part in PARTS],
        },
    }
)
NEVER_RIGHT = [None, math.nan, math.inf, -(10**400), "3", b"x", 1j, {1}, [None], np.zeros((2, 2))]
SOMETIMES_RIGHT = [0, 1, 2, 7, -1, 0.5, 1e-30, 1e30, 2**31, 60, True, [], {}, [0], "Sum", "Empty"]
SOMETIMES_RIGHT += [10**5000, Fraction(10**400), torch.ones(1), np.float16(3), "Sine", "Grid"]


def parse(config):
    spec = parse_network_model(3, 3, config.get("encoding"), config.get("network"))
    return spec, parse_loss(config.get("loss")), parse_optimizer(config.get("optimizer"))


def places(node, path=""):
    """Each value's container and key, and the path that an error about it must name."""
    for key, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
        inner = f"{path}.{key}".lstrip(".") if isinstance(node, dict) else f"{path}[{key}]"
        yield node, key, re.sub(r"(\[\d+\])+$", "", inner)
        if isinstance(value, dict | list):
            yield from places(value, inner)


def test_each_impossible_value_names_its_key():
    config, draw = json.loads(SOUND), random.Random(0)
    for node, key, path in places(config):
        sound = node[key]
        values = [None, math.nan, *draw.sample(NEVER_RIGHT, 3)]
        if not path.endswith((".scale", ".offset", ".bounds")):
            values += [-1, -0.5]
        if re.search(
            "resolution|n_levels|n_neurons|_beta|radius|per_level|n_bins|n_s|interval", path
        ):
            values.append(0)
        for node[key] in values:
            with pytest.raises(ConfigError, match=re.escape(path)):
                parse(config)
        node[key] = sound
    parse(config)


def attempt(config, runs):
    """Whether it was accepted. A small model is then also trained for a step, if it `runs`."""
    try:
        spec = parse(config)[0]
        if runs and spec.n_params < 10**5:
            model = fusefield.NetworkWithInputEncoding(3, 3, config["encoding"], config["network"])
            trainer = fusefield.Trainer(model.cpu(), config["loss"], config["optimizer"])
            assert trainer.step(points(model, 2), points(model, 2)).shape == ()
    except ConfigError as error:
        assert len(str(error)) < 1000
        return False
    return True


def damaged(draw):
    config = json.loads(SOUND)
    for _ in range(draw.randint(1, 2)):
        spots = list(places(config))
        (node, key, _), (other, other_key, _) = draw.choice(spots), draw.choice(spots)
        kind = draw.randrange(5)
        if kind == 0:
            del node[key]
        elif kind == 1:
            node[other_key if isinstance(node, dict) else key] = copy.deepcopy(other[other_key])
        else:
            node[key] = copy.deepcopy(draw.choice(SOMETIMES_RIGHT))
    return config


def test_damaged_dicts(monkeypatch):
    monkeypatch.setenv("FUSEFIELD_BACKEND", "reference")
    draw = random.Random(0)
    accepted = [attempt(damaged(draw), runs=i % 8 == 0) for i in range(300)]
    assert 30 < sum(accepted) < 270


def test_damaged_files(tmp_path):
    draw, path, accepted = random.Random(0), tmp_path / "config.json", []
    for _ in range(200):
        data = bytearray(SOUND.encode())
        start = draw.randrange(len(data))
        pieces = [b"", b"0", b"-", b"9e99", b".", b"null", b'"', b"},{", b"/*", b"\\ud800", b"\xff"]
        data[start : start + draw.choice([0, 1, 2, 20])] = draw.choice(pieces)
        path.write_bytes(data)
        try:
            config = fusefield.load_config(path)
        except ConfigError as error:
            assert str(path) in str(error)
        else:
            accepted.append(attempt(config, runs=False))
    assert 10 < sum(accepted) < len(accepted) - 10


def nested(depth, wrap):
    config = {}
    for _ in range(depth):
        config = wrap(config)
    return config


def twice(config):
    return {"otype": "Composite", "nested": [config, config]}


@pytest.mark.parametrize(
    ("section", "config", "message"),
    [
        ("encoding", tiny_grid(log2_hashmap_size=60), "log2_hashmap_size is 60"),
        ("encoding", tiny_grid(n_levels=10**9), "n_levels is 1000000000"),
        ("encoding", tiny_grid(type="Dense", base_resolution=2000), "parameters; the limit"),
        ("encoding", nested(10_000, composite), "nested more than 32 deep"),
        ("encoding", composite(*[{"dims": [0]}] * 10**5), "at most 1024 parts"),
        ("encoding", composite({"dims": range(10**12)}), "dims is range"),
        ("network", {"n_hidden_layers": 10**9}, "n_hidden_layers is 1000000000"),
        ("network", {"n_neurons": 10**5000}, "n_neurons is a huge integer"),
        ("network", {"n_neurons": 2**16, "n_hidden_layers": 1024}, "parameters; the limit"),
        ("optimizer", nested(10_000, lambda c: {"otype": "EMA", "nested": c}), "32 deep"),
        ("optimizer", nested(30, twice), "at most 1024 parts"),
        ("loss", {"otype": nested(10_000, twice)}, "loss.otype is {"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_limits_come_before_any_large_allocation(section, config, message, monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda *_, **__: pytest.fail("allocated"))
    config = json.loads(SOUND) | {"network": mlp(), section: config}
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match=re.escape(message)):
            parse(config)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_stray_keys_cannot_be_endless(monkeypatch):
    monkeypatch.setattr("fusefield.config.json_copy.MAX_VALUES", 20_000)  # reached sooner
    with pytest.raises(ConfigError, match="network may hold at most 20,000 values"):
        fusefield.Network(3, 1, {"notes": nested(30, lambda value: [value] * 4)})
    with pytest.warns(UserWarning) as seen:
        fusefield.Network(3, 1, dict.fromkeys([10**5000, *map(str, range(10**4))]))
    assert len(seen) == 33 and "9,969 more unknown keys" in str(seen[-1].message)


def test_no_text_of_a_configuration_reaches_cuda_source():
    def sources(config):
        spec, loss, _ = parse(config)
        work = Workspace(spec, torch.float16, limits_of(90, 132), 4096)
        adam = parse_optimizer(config["optimizer"]["nested"][0]["nested"])
        launches = passes.forward(work, torch.float16) + passes.train(work, loss, adam)
        return [launch.source for launch in launches]

    class Sly(str):
        def __str__(self):
            return "#error"

        def __format__(self, _):
            return "#error"

    config = json.loads(SOUND)
    expected = sources(config)
    for node, key, path in places(config):
        if isinstance(node[key], str):
            sound, node[key] = node[key], f"{node[key]}>;\n#error"
            with pytest.raises(ConfigError, match=re.escape(path)):
                parse(config)
            node[key] = Sly("_ ".join(sound.swapcase()))
        if isinstance(node, dict):
            node["#error"] = "#error"
    assert sources(config) == expected
    assert "Softplus" in "".join(expected)
