"""Trainer.save and Trainer.load: a loaded run carries on as if it had never stopped."""

import math
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fusefield
import tinycudann
from fusefield.base.atomic_file import replacing
from fusefield.training import checkpoint, checkpoint_file
from training_cases import (
    ADAM,
    EVERY_OPTIMIZER,
    L2,
    OPTIMIZERS,
    SMALL_GRID,
    SMALL_MLP,
    assert_identical,
    batch,
    small_field,
    take_steps,
    whole_state,
    wrap,
)

FORMAT_1 = Path(__file__).parents[1] / "checkpoints" / "format_1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a field é.safetensors"


def assert_carries_on(trainer, path):
    take_steps(trainer, range(5))
    trainer.learning_rate *= 0.7
    trainer.save(path)
    device = trainer.model.params.device
    loaded = fusefield.Trainer.load(path, device)
    x, _ = batch(trainer, 99)
    assert_identical(loaded.predict(x), trainer.predict(x))
    assert_identical(take_steps(loaded, range(5, 11)), take_steps(trainer, range(5, 11)))
    assert_identical(whole_state(loaded), whole_state(trainer))
    assert (loaded.n_steps, loaded.learning_rate) == (11, trainer.learning_rate)
    return loaded


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_carries_on(name, path):
    assert_carries_on(fusefield.Trainer(small_field(), L2, OPTIMIZERS[name]), path)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_carries_on_with_the_kernels(own_gpu, name, path):
    model = small_field(own_gpu.device, stochastic_interpolation=True)
    assert_carries_on(fusefield.Trainer(model, L2, OPTIMIZERS[name]), path)


@pytest.mark.parametrize("backend", ["", "reference"])
def test_stochastic_interpolation_carries_on(backend, path, monkeypatch):
    monkeypatch.setenv("FUSEFIELD_BACKEND", backend)
    assert_carries_on(fusefield.Trainer(small_field(stochastic_interpolation=True), L2, ADAM), path)


def test_each_step_interpolates_with_other_numbers():
    sgd = {"otype": "SGD", "learning_rate": 1}
    trainer = fusefield.Trainer(small_field(stochastic_interpolation=True), L2, sgd)
    params, results = trainer.model.params.detach(), []
    start = params.clone()
    for _ in range(2):
        params.copy_(start)
        take_steps(trainer, [0])
        results.append(params.clone())
    assert not torch.equal(*results)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_converted_params_carry_on(dtype, path):
    trainer = fusefield.Trainer(small_field().to(dtype), L2, {**ADAM, "learning_rate": 1e-5})
    assert assert_carries_on(trainer, path).model.params.dtype is dtype


@pytest.mark.parametrize("package", [fusefield, tinycudann])
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("Encoding", (2, SMALL_GRID)),
        ("Encoding", (2, {"otype": "Frequency", "n_frequencies": 1})),
        ("Network", (3, 2, SMALL_MLP)),
        ("NetworkWithInputEncoding", (2, 1, SMALL_GRID, SMALL_MLP)),
    ],
)
def test_every_kind_of_model_comes_back(package, kind, arguments, path):
    model = getattr(package, kind)(*arguments, seed=-5, dtype=torch.float32).cpu()
    model.active_levels = min(model.active_levels, 1)
    loaded = assert_carries_on(fusefield.Trainer(model, {"otype": "L1"}, ADAM), path).model
    assert type(loaded) is getattr(fusefield, kind)
    assert (loaded._spec, loaded.seed, loaded._chosen_dtype) == (model._spec, -5, torch.float32)


def test_the_release_that_a_model_imitates_is_kept(path, monkeypatch):
    monkeypatch.setenv("FUSEFIELD_TRAINED_WITH", "tcnn-2")
    model = tinycudann.Encoding(1, {"otype": "OneBlob", "n_bins": 64})
    fusefield.Trainer(model, L2, ADAM).save(path)
    monkeypatch.delenv("FUSEFIELD_TRAINED_WITH")
    spec = fusefield.Trainer.load(path).model._spec
    assert spec == model._spec != tinycudann.Encoding(1, model.encoding_config)._spec


@pytest.mark.filterwarnings("ignore:.*is unknown and has no effect")
def test_configurations_are_kept_as_they_were_parsed(path):
    OmegaConf = pytest.importorskip("omegaconf").OmegaConf
    encoding = OmegaConf.create({**SMALL_GRID, "n_levels": "${n_features_per_level}", "a": "???"})
    network = {**SMALL_MLP, "n_neurons": np.int64(16), "stray": object(), 1: math.nan}
    network["itself"] = network
    optimizer = wrap("EMA", {**ADAM, "beta1": np.float32(0.7)}, decay=torch.tensor(0.9))
    model = fusefield.NetworkWithInputEncoding(2, 3, encoding, network).cpu()
    encoding.interpolation, network["activation"] = "Nearest", "Tanh"
    trainer = fusefield.Trainer(model, OmegaConf.create(L2), optimizer)
    optimizer["nested"]["beta1"] = 0.1
    assert_carries_on(trainer, path)


def test_the_header_tells_all_but_the_tensors(path, monkeypatch):
    trainer = fusefield.Trainer(small_field(), L2, ADAM)
    x, targets = batch(trainer, 0)
    for factor in (1, math.nan, 1):
        trainer.step(x, targets * factor)
    trainer.save(path, {"psnr": np.float32(math.inf), "size": (4, np.int64(3)), "name": "é"})
    loaded = fusefield.Trainer.load(path)
    assert (loaded.n_steps, loaded.skipped_steps, trainer.metadata) == (2, 1, {})
    loaded.metadata["more"] = None
    loaded.save(path)
    monkeypatch.delattr(checkpoint_file.Reader, "tensor")
    header = checkpoint.read_header(path)
    assert header.metadata == {"psnr": math.inf, "size": [4, 3], "name": "é", "more": None}
    assert (header.n_steps, header.skipped_steps, header.learning_rate) == (2, 1, 0.01)
    assert (header.spec, header.loss, header.optimizer) == (trainer.model._spec, L2, ADAM)


def test_files_move_between_cpu_and_gpu(own_gpu, path):
    trainer = fusefield.Trainer(small_field(), L2, EVERY_OPTIMIZER)
    for device in (own_gpu.device, torch.device("cpu")):
        take_steps(trainer, range(3))
        trainer.save(path)
        state, trainer = whole_state(trainer), fusefield.Trainer.load(path, device)
        assert {tensor.device for tensor in whole_state(trainer).values()} == {device}
        assert_identical(whole_state(trainer), state)
    assert fusefield.Trainer.load(path).model.params.device == own_gpu.device


def test_format_1_loads_for_good():
    """The file has every optimizer, and holds what its run predicted before and after going on."""
    trainer = fusefield.Trainer.load(FORMAT_1, "cpu")
    recorded = {name: torch.tensor(values) for name, values in trainer.metadata.items()}
    x, targets = recorded["inputs"], recorded["targets"]
    assert (trainer.n_steps, trainer.skipped_steps, trainer.learning_rate) == (7, 1, 0.25)
    torch.testing.assert_close(trainer.predict(x), recorded["predicted"], rtol=0, atol=1e-5)
    for _ in range(5):
        trainer.step(x, targets)
    torch.testing.assert_close(trainer.predict(x), recorded["five_steps_on"], rtol=0, atol=1e-4)


@pytest.mark.posix
def test_a_full_disk_leaves_the_previous_file_whole(path):
    import resource

    trainer = fusefield.Trainer(small_field(), L2, ADAM)
    trainer.save(path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    take_steps(trainer, [0])
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OSError, match=f"File too large.*{path.name}"):
            trainer.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.posix
def test_the_file_is_whole_and_synced_before_it_gets_its_name(path, monkeypatch):
    trainer, synced = fusefield.Trainer(small_field(), L2, ADAM), []
    trainer.save(path)
    take_steps(trainer, [0])

    def note(descriptor):
        target = Path(f"/proc/self/fd/{descriptor}").readlink()
        what = "folder" if target == path.parent else fusefield.Trainer.load(target).n_steps
        synced.append((what, fusefield.Trainer.load(path).n_steps))

    monkeypatch.setattr("os.fsync", note)
    trainer.save(path)
    assert synced == [(1, 0), ("folder", 1)]


DIE_WHILE_SAVING = """
import os, sys
from fusefield.base.atomic_file import replacing

with replacing(sys.argv[1]) as draft:
    draft.with_name(".tmp of a library").write_bytes(b"half")
    os._exit(9)
"""


def test_a_save_removes_the_drafts_of_killed_processes_only(path):
    trainer = fusefield.Trainer(small_field(), L2, ADAM)
    trainer.save(path)
    before = path.read_bytes()
    assert subprocess.run([sys.executable, "-c", DIE_WHILE_SAVING, path]).returncode == 9
    assert (path.read_bytes(), len(list(path.parent.iterdir()))) == (before, 2)
    with replacing(path) as draft:
        draft.write_bytes(b"slow")
        trainer.save(path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (b"slow", [path])


@pytest.mark.posix
def test_links_and_permissions_are_kept(path):
    trainer, link, other = (
        fusefield.Trainer(small_field(), L2, ADAM),
        path.with_name("link"),
        path.with_name("other"),
    )
    other.touch()
    link.symlink_to(path)
    trainer.save(link)
    assert link.is_symlink()
    assert path.stat().st_mode == other.stat().st_mode
    path.chmod(0o640)
    trainer.save(path)
    assert path.stat().st_mode & 0o777 == 0o640


def nested_lists(depth):
    return [nested_lists(depth - 1)] if depth else []


@pytest.mark.parametrize(
    ("name", "metadata", "error", "message"),
    [
        ("missing/file", None, FileNotFoundError, "missing.{1,2}file"),
        (".", None, IsADirectoryError, "not a regular file"),
        ("file", [1], TypeError, "must be a dict"),
        ("file", {"path": Path()}, TypeError, f"holds a {type(Path()).__name__}"),
        ("file", {"deep": nested_lists(100)}, ValueError, "nested more than 64"),
        ("file", {"long": " " * 2**23}, ValueError, "the limit is 8,388,608"),
    ],
)
def test_what_cannot_be_saved_leaves_nothing(name, metadata, error, message, tmp_path):
    folder = tmp_path / "folder"
    folder.mkdir()
    with pytest.raises(error, match=message):
        fusefield.Trainer(small_field(), L2, ADAM).save(folder / name, metadata)
    assert list(tmp_path.rglob("*")) == [folder]


def test_stored_planes_frequencies_and_latents_keep_their_values():
    path = Path(__file__).parents[1] / "checkpoints" / "planes_and_latents.safetensors"
    trainer = fusefield.Trainer.load(path, "cpu")
    x, y = (torch.tensor(trainer.metadata[name]) for name in "xy")
    torch.testing.assert_close(trainer.predict(x), y)
