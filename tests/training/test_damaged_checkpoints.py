"""A bad checkpoint is refused with the reason, and never crashes or hangs the loader."""

import copy
import hashlib
import json
import math
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

import fusefield
from fusefield import CheckpointError
from fusefield.training import checkpoint, checkpoint_file
from training_cases import assert_identical, take_steps, whole_state

GOOD = Path(__file__).parents[1] / "checkpoints" / "format_1.safetensors"
DATA = GOOD.read_bytes()
HEADER_END = 8 + int.from_bytes(DATA[:8], "little")
with safe_open(GOOD, "np") as _file:
    ENTRIES = _file.metadata()
    ARRAYS = {name: _file.get_tensor(name) for name in _file.keys()}  # noqa: SIM118
DESCRIPTION = {**json.loads(ENTRIES["description"]), "metadata": {}}
ODD_VALUES = [None, True, -1, 0, 3, 2**31, 10**30, 0.5, math.nan, "", "Adam", [], [{}], {}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "bad.safetensors"


def load(path):
    return fusefield.Trainer.load(path, "cpu")


def forge(path, description=DESCRIPTION, **arrays):
    """A file whose checksums are right, whatever it says."""
    tensors = {name: torch.from_numpy(array) for name, array in {**ARRAYS, **arrays}.items()}
    checkpoint_file.write(path, description, tensors, 1)


def changed(keys, value):
    description = parent = copy.deepcopy(DESCRIPTION)
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    return description


def places(tree, keys=()):
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield (*keys, key)
            yield from places(tree[key], (*keys, key))


def test_truncated_files(path):
    ends = [*range(10), HEADER_END - 1, HEADER_END, len(DATA) - 1]
    for end in ends + random.Random(0).sample(range(len(DATA)), 40):
        path.write_bytes(DATA[:end])
        with pytest.raises(CheckpointError, match=f"{path.name}: it is truncated"):
            load(path)


def test_no_changed_bit_goes_unnoticed(path):
    draw, good = random.Random(1), whole_state(load(GOOD))
    n_refused = 0
    for where in draw.sample(range(HEADER_END), 150) + draw.sample(range(len(DATA)), 50):
        data = bytearray(DATA)
        data[where] ^= 1 << draw.randrange(8)
        path.write_bytes(data)
        try:
            assert_identical(whole_state(load(path)), good)  # JSON can spell one thing in two ways
        except CheckpointError:
            n_refused += 1
    assert n_refused > 195


@pytest.mark.filterwarnings("ignore")
def test_any_description_loads_or_is_refused(path):
    draw, all_places = random.Random(2), list(places(DESCRIPTION))
    n_loaded = 0
    for _ in range(150):
        forge(path, changed(draw.choice(all_places), draw.choice(ODD_VALUES)))
        try:
            trainer = load(path)
        except CheckpointError:
            continue
        take_steps(trainer, [0])
        n_loaded += 1
    assert 0 < n_loaded < 75


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (("model", "encoding", "log2_hashmap_size"), 60, "log2_hashmap_size is 60"),
        (("model", "network", "n_hidden_layers"), 10**9, "n_hidden_layers is 1000000000"),
        (
            ("model", "encoding"),
            {"otype": "HashGrid", "log2_hashmap_size": 28},
            r"tensor params is F32 of shape \[608\]",
        ),
        (("optimizer",), {"otype": "Average", "n_samples": 2**16}, "lacks.*optimizer.ring"),
        (("model", "kind"), "os.system", "kind is 'os.system'"),
        (("model", "active_levels"), 3, "active_levels is 3"),
        (("metadata",), [], "metadata is"),
    ],
)
def test_claims_are_checked_before_anything_is_built(keys, value, message, path, monkeypatch):
    monkeypatch.delattr(checkpoint.Header, "new_model")
    forge(path, changed(keys, value))
    for reader in (load, checkpoint.read_header):
        with pytest.raises(CheckpointError, match=message):
            reader(path)


def test_a_negative_counter(path):
    name = "optimizer.nested.0.nested.0.nested.2.n_steps"
    forge(path, **{name: np.array(-1)})
    with pytest.raises(CheckpointError, match=f"{name} is out of range"):
        load(path)


def with_text(text):
    return {"description": text, "description_sha256": hashlib.sha256(text.encode()).hexdigest()}


@pytest.mark.parametrize(
    ("entries", "arrays", "message"),
    [
        ({"fusefield_format": "4"}, {}, "newer format 4.*upgrade"),
        ({"fusefield_format": "0"}, {}, "its format is '0'"),
        ({"description": ENTRIES["description"].replace("0.8", "0.7")}, {}, "description fails"),
        ({}, {"params": ARRAYS["params"][::-1].copy()}, "tensor params fails its checksum"),
        ({}, {"params": ARRAYS["params"].view(np.int32)}, "params is I32"),
        ({}, {"more": np.zeros(1)}, r"has \['more'\]"),
        (with_text("[" * 100_000), {}, "not that of a checkpoint"),
        (with_text("[]"), {}, "not that of a checkpoint"),
    ],
)
def test_altered_files(entries, arrays, message, path):
    save_file({**ARRAYS, **arrays}, path, {**ENTRIES, **entries})
    with pytest.raises(CheckpointError, match=message):
        load(path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: torch.save({}, path), "probably from torch.save"),
        (lambda path: save_file(ARRAYS, path), "a safetensors file, but not from Trainer.save"),
        (lambda path: path.write_text('{"loss": {}}'), "not a safetensors file"),
        (lambda path: path.write_bytes(b"\xff" * 8 + DATA[8:]), "damaged"),
        (lambda path: path.write_bytes(DATA + b"\0"), "damaged"),
        pytest.param(lambda path: os.mkfifo(path), "not a regular file", marks=pytest.mark.posix),
        (Path.mkdir, "not a regular file"),
    ],
)
def test_other_things(make, message, path):
    make(path)
    with pytest.raises(CheckpointError, match=message):
        load(path)


def test_a_missing_file(path):
    with pytest.raises(FileNotFoundError, match=path.name):
        load(path)
