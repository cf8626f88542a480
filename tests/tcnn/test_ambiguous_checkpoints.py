"""Parameters that do not say which release trained them."""

import io
import pickle

import msgpack
import pytest
import torch

import fusefield
import tinycudann
from comparing import grid, mlp

pytestmark = pytest.mark.filterwarnings("error")

WRAPPING = grid(log2_hashmap_size=16, base_resolution=16, per_level_scale=16)
HARMONICS = {"otype": "SphericalHarmonics", "degree": 3}
BLOBS = {"otype": "OneBlob", "n_bins": 64}


def field(encoding, package=tinycudann, **network):
    return package.NetworkWithInputEncoding(3, 1, encoding, mlp(16, 1, **network))


def unmarked(model):
    return {"params": model.params.detach().clone()}


@pytest.mark.parametrize("package", [tinycudann, fusefield])
@pytest.mark.parametrize(
    ("encoding", "releases"),
    [
        (WRAPPING, "tcnn-1"),
        (grid(otype="TiledGrid"), "tcnn-1"),
        (BLOBS, "tcnn-1 or tcnn-2"),
        (grid(fixed_point_pos=True), "tcnn-1 or tcnn-2"),
        (HARMONICS, "tcnn-2-jit"),
        ({"otype": "Composite", "nested": [WRAPPING | {"dims": [2, 1, 0]}]}, "tcnn-1"),
    ],
)
def test_it_is_said_once_with_the_choices(package, encoding, releases):
    model = field(encoding, package)
    state = {"params": model.params.detach() + 1}
    with pytest.warns(match=f'if it was {releases}\\. Set "trained_with".*"tcnn-2-jit" for'):
        model.load_state_dict(state)
    assert torch.equal(model.params, state["params"])
    model.load_state_dict(state)


@pytest.mark.parametrize(
    ("encoding", "network"),
    [
        (grid(), {}),
        ({"otype": "OneBlob", "n_bins": 32}, {}),
        (HARMONICS | {"degree": 4}, {}),
        (WRAPPING | {"trained_with": "fusefield"}, {}),
        (WRAPPING | {"trained_with": "tcnn-1"}, {}),
        (WRAPPING, {"bias": True}),
    ],
)
def test_nothing_is_said_without_a_doubt(encoding, network):
    model = field(encoding, **network)
    model.load_state_dict(unmarked(model))


def test_the_environment_settles_it(monkeypatch):
    monkeypatch.setenv("FUSEFIELD_TRAINED_WITH", "tcnn-2")
    model = field(WRAPPING)
    model.load_state_dict(unmarked(model))


def test_our_own_are_marked_without_a_key():
    def scene(**keys):
        return torch.nn.ModuleDict({"field": field(WRAPPING | keys)})

    file = io.BytesIO()
    torch.save(scene().state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list(state) == ["field.params"]
    scene().load_state_dict(state)
    scene(trained_with="tcnn-2").load_state_dict(state)
    pickle.loads(pickle.dumps(scene()))
    with pytest.warns(match='saved by a model with "trained_with": "tcnn-1"'):
        scene().load_state_dict(scene(trained_with="tcnn-1").state_dict())


def test_a_module_that_tiny_cuda_nn_pickled():
    model = tinycudann.Encoding(3, BLOBS)
    plain = {"n_input_dims": 3, "encoding_config": BLOBS, "seed": 1337, "dtype": model.dtype}
    with pytest.warns(match="trained_with"):
        object.__new__(tinycudann.Encoding).__setstate__(vars(torch.nn.Module()) | plain)


def test_snapshots(tmp_path):
    path = tmp_path / "field.msgpack"
    fusefield.save_snapshot(field(BLOBS), path, dtype=torch.float32)
    fusefield.load_snapshot(field(BLOBS), path)
    ours = msgpack.unpackb(path.read_bytes())
    path.write_bytes(msgpack.packb({k: ours[k] for k in ("n_params", "params_binary")}))
    with pytest.warns(match="trained_with"):
        fusefield.load_snapshot(field(BLOBS), path)
