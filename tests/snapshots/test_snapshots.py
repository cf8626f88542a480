"""The native Trainer's msgpack snapshots."""

import gzip
import json
import os
from pathlib import Path

import msgpack
import numpy as np
import pytest
import torch

import fusefield
import tinycudann
from fusefield import load_snapshot, save_snapshot
from training_cases import ADAM, RECORDED, assert_identical, copy_of_state, relative_error, wrap

FOLDER = Path(__file__).parents[1] / "recorded"
CONFIGS = json.loads((FOLDER / "training.json").read_text())
SNAPSHOT = FOLDER / "snapshot.msgpack"
ZIPPED = gzip.compress(SNAPSHOT.read_bytes(), mtime=0)
EMA = wrap("EMA", ADAM, decay=0.8)
X = torch.rand(64, 2, generator=torch.Generator().manual_seed(0))
Y = torch.cat([X, X[:, :1].sin()], dim=1)


def model(name="snapshot_model", package=fusefield, seed=1337, dtype=None, **grid):
    config = CONFIGS[name]
    encoding = {**config["encoding"], **grid}
    return package.NetworkWithInputEncoding(2, 3, encoding, config["network"], seed, dtype).cpu()


def trainer(optimizer=EMA, n_steps=0, **options):
    result = fusefield.Trainer(model(**options), {"otype": "L2"}, optimizer)
    for _ in range(n_steps):
        result.step(X, Y)
    return result


def read(path):
    return msgpack.unpackb(path.read_bytes())


def edited(**changes):
    tree = {**read(SNAPSHOT), **changes}
    return msgpack.packb({key: value for key, value in tree.items() if value is not None})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.msgpack"


def assert_predicts_as_recorded(predict, device="cpu"):
    outputs = predict(RECORDED["snapshot/input"].to(device))
    assert relative_error(outputs, RECORDED["snapshot/output"]) < 1e-3


@pytest.mark.parametrize("package", [fusefield, tinycudann])
def test_the_recorded_snapshot(package):
    module = model(package=package)
    load_snapshot(module, SNAPSHOT)
    assert_predicts_as_recorded(module)


def test_the_recorded_snapshot_on_the_kernels(any_gpu):
    target = trainer(dtype=torch.float16)
    target.model.to(any_gpu.device)
    load_snapshot(target, SNAPSHOT)
    assert target.model.backend == "cuda"
    assert_predicts_as_recorded(target.predict, any_gpu.device)


def test_an_export_holds_what_tiny_cuda_nn_wrote(path):
    module = model()
    load_snapshot(module, str(SNAPSHOT))
    save_snapshot(module, str(path))
    assert read(path).items() >= read(SNAPSHOT).items()


def test_the_native_trainers_initial_parameters():
    module = model("optimizer_model", seed=2150097757)
    assert_identical(module.params.detach(), RECORDED["optimizer/trainer_initial"])


def test_other_spellings_of_the_same_snapshot(path):
    halves = read(SNAPSHOT)["params_binary"]
    floats = np.frombuffer(halves, "<f2").astype("<f4").tobytes()
    for data in (
        msgpack.packb({"encoding": {}, "snapshot": read(SNAPSHOT)}),
        edited(params_type=None, n_params=7),
        edited(params_binary={"bytes": list(halves), "subtype": None}),
        edited(params_binary=floats, params_type="float"),
        edited(params_binary=floats, params_type=None),
    ):
        path.write_bytes(data)
        load_snapshot(module := model(), path)
        assert_predicts_as_recorded(module)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_a_module_comes_back_in_full_precision(path, dtype):
    source, target = model(seed=1), model(seed=2)
    save_snapshot(source, path, dtype=dtype)
    load_snapshot(target, path)
    assert len(read(path)["params_binary"]) == dtype.itemsize * source.params.numel()
    assert_identical(target.params, source.params)


@pytest.mark.parametrize(("optimizer", "dtype"), [(ADAM, torch.float16), (EMA, torch.float32)])
def test_training_resumes_exactly(path, optimizer, dtype):
    source, target = trainer(optimizer, n_steps=3), trainer(optimizer, n_steps=1, seed=2)
    save_snapshot(source, path, include_optimizer=True, dtype=dtype)
    load_snapshot(target, path)
    assert_identical(target.step(X, Y), source.step(X, Y))
    assert_identical(target.model.params, source.model.params)
    assert_identical(target.predict(X), source.predict(X))


def test_without_optimizer_state_the_averaged_weights_are_loaded(path):
    source = trainer(n_steps=3)
    assert relative_error(source.model(X), source.predict(X)) > 0.01
    save_snapshot(source, path, include_optimizer=True, dtype=torch.float32)
    load_snapshot(module := model(), path)
    assert_identical(module(X), source.predict(X))

    save_snapshot(source, path, dtype=torch.float32)
    load_snapshot(target := trainer(n_steps=2, seed=2), path)
    assert_identical(target.predict(X), source.predict(X))
    restarted = fusefield.Trainer(module, {"otype": "L2"}, EMA)
    assert_identical(target.step(X, Y), restarted.step(X, Y))
    assert_identical(target.model.params, module.params)


def test_instant_ngps_gzipped_file(tmp_path):
    path = tmp_path / "base.ingp"
    path.write_bytes(gzip.compress(msgpack.packb({"loss": {}, "snapshot": read(SNAPSHOT)})))
    load_snapshot(zipped := model(seed=1), path)
    load_snapshot(plain := model(seed=2), SNAPSHOT)
    assert_identical(zipped.params, plain.params)


def test_a_gzip_file_may_not_swell_without_bound(path, monkeypatch):
    monkeypatch.setattr("fusefield.snapshots.files._MAX_OTHER_BYTES", 0)
    module = model()
    path.write_bytes(gzip.compress(bytes(257 * module.params.numel())))
    with pytest.raises(ValueError, match="too many for this model"):
        load_snapshot(module, path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a whole msgpack file"),
        (SNAPSHOT.read_bytes()[:-9], "not a whole msgpack file"),
        (b'{"params_binary": []}', "not a whole msgpack file"),
        (b"PK\x03\x04", "torch.save"),
        pytest.param(ZIPPED[:-9], "gzip file is damaged or cut short", id="cut gzip"),
        pytest.param(ZIPPED[:-8] + bytes(8), "damaged or cut short .CRC", id="altered gzip"),
        (msgpack.packb([1, 2]), "no params_binary"),
        (edited(params_binary=None), "no params_binary"),
        (edited(params_binary="text"), "params_binary is 'text', but must be binary"),
        (edited(params_binary=b"abc"), "3 bytes"),
        (edited(params_binary=b"abcd"), "but 2 were stored"),
        (edited(params_type=["double"]), "params_type is .'double'., but must be __half or float"),
        (edited(master_params_binary=b"abcd"), "master_params_binary has 4 bytes"),
        (edited(optimizer={"current_step": 1}), "optimizer.nested is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_snapshot_changes_nothing(path, data, message):
    target = trainer(n_steps=1)
    params, state = target.model.params.detach().clone(), copy_of_state(target._training._rule)
    path.write_bytes(data)
    with pytest.raises(ValueError, match=f"model.msgpack: .*{message}"):
        load_snapshot(target, path)
    assert_identical(target.model.params.detach(), params)
    assert_identical(copy_of_state(target._training._rule), state)


def test_a_snapshot_of_another_size_names_the_cause():
    with pytest.raises(ValueError, match="probably from a grid with log2_hashmap_size 12"):
        load_snapshot(model(log2_hashmap_size=10), SNAPSHOT)


def test_a_failed_save_keeps_the_older_file(path, monkeypatch):
    path.write_bytes(b"older")
    with pytest.raises(ValueError, match="cannot hold the state of Shampoo"):
        save_snapshot(trainer({"otype": "Shampoo"}), path, include_optimizer=True)
    with pytest.raises(TypeError, match="include_optimizer needs a Trainer"):
        save_snapshot(model(), path, include_optimizer=True)
    with pytest.raises(TypeError, match="one Fusefield module or Trainer, not a Linear"):
        save_snapshot(torch.nn.Linear(1, 1), path)
    with pytest.raises(ValueError, match="dtype is torch.bfloat16"):
        save_snapshot(model(), path, dtype=torch.bfloat16)
    with pytest.raises(FileNotFoundError, match="absent.{1,2}model.msgpack"):
        save_snapshot(model(), path.parent / "absent" / path.name)

    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space left on device: .*model.msgpack"):
        save_snapshot(model(), path)
    assert [(file, file.read_bytes()) for file in path.parent.iterdir()] == [(path, b"older")]
