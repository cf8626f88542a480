"""to_torch, its export through torch.export and ONNX, and from_torch."""

import pytest
import torch
from torch import nn

import fusefield
import tinycudann
from comparing import mlp
from field_cases import CASES, ENCODINGS, NETWORKS, build, composite, points, tiny_grid
from releases import needs_pytorch


@pytest.mark.parametrize(("encoding", "network"), CASES)
def test_the_copy_computes_the_same(encoding, network):
    model = build(encoding, network).double()
    plain, x = model.to_torch(), points(model).view(4, 5, -1).requires_grad_()
    found, expected = plain(x), model(x)
    torch.testing.assert_close(found, expected)
    if encoding != "nearest_grid":
        gradients = [torch.autograd.grad(y.square().sum(), x) for y in (found, expected)]
        torch.testing.assert_close(*gradients)
    assert plain(x[:0]).shape == (0, 5, model.n_output_dims)


def test_a_network_becomes_linear_layers_without_padding():
    state = torch.get_rng_state()
    plain = fusefield.Network(3, 2, mlp(32, 1)).half().to_torch()
    assert [type(layer) for layer in plain] == [nn.Linear, nn.ReLU, nn.Linear]
    assert [p.shape for p in plain.parameters()] == [(32, 3), (32,), (2, 32)]
    assert {p.dtype for p in plain.parameters()} == {torch.float32}
    assert torch.equal(torch.get_rng_state(), state)


def test_the_copy_trains_on_its_own_and_keeps_the_active_levels():
    model = build((3, tiny_grid(stochastic_interpolation=True)), "skips")
    model.active_levels = 1
    x, before = points(model), model.params.detach().clone()
    with torch.inference_mode():
        plain = model.to_torch()
    torch.testing.assert_close(plain(x), model(x))
    plain(x).sum().backward()
    assert all(parameter.grad.any() for parameter in plain.parameters())
    torch.optim.SGD(plain.parameters(), 1).step()
    assert torch.equal(model.params, before)
    with pytest.raises(ValueError, match=r"needs \[..., 3\]"):
        plain(torch.zeros(3, 2))


def exported(model):
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(model.to_torch().eval(), (points(model),), dynamic_shapes=shapes)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(target, "namespace", "aten") for target in calls} == {"aten"}
    return program


@needs_pytorch("2.2", "a dynamic batch")
def test_fixed_point_positions_export():
    model = build((1, tiny_grid(fixed_point_pos=True, n_levels=1)))
    x = points(model, 7)
    torch.testing.assert_close(exported(model).module()(x), model(x))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@needs_pytorch("2.6", "ONNX from an exported program")
def test_onnxruntime_agrees():
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    # So fine that one wrong rounding of a position, or of a hash, would show.
    fine = tiny_grid(n_levels=1, base_resolution=3_000_001, log2_hashmap_size=8)
    nested = [fine | {"hash": "Prime", "dims": [2, 0], "bounds": [[0.5, 0], [0.7, 3]]}]
    nested.append(tiny_grid(type="Tiled", n_levels=1, dims=[1], interpolation="Nearest"))
    nested += [ENCODINGS[name][1] | {"dims": [1]} for name in ("frequency", "triangle_wave")]
    nested.append({"otype": "OneBlob", "n_bins": 4, "dims": [0]})
    nested.append({"otype": "SphericalHarmonics", "degree": 2, "dims": [0, 1, 2]})
    model = build((3, composite(*nested)), NETWORKS["softplus"] | {"skip_connections": [1]})
    program, x = exported(model), points(model, 500)
    torch.testing.assert_close(program.module()(x), model(x))

    onnx = torch.onnx.export(program, verbose=False, optimize=False).model_proto
    session = onnxruntime.InferenceSession(onnx.SerializeToString())
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def chain(*parts):
    """A pair of numbers stands for a Linear layer."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(*part) if type(part) is tuple else part for part in parts))


def sine(frequency):
    return Apply(lambda x: torch.sin(frequency * x))


@pytest.mark.parametrize(
    ("layers", "keys"),
    [
        (chain((3, 20), nn.ReLU(True), (20, 2)), {"n_neurons": 20, "activation": "ReLU"}),
        (chain((16, 2, False), nn.Sigmoid()), {"bias": False, "output_activation": "Sigmoid"}),
        (chain((3, 8, False), nn.Tanh(), (8, 20)), {"bias": True, "n_hidden_layers": 1}),
        (chain((3, 8), nn.Sigmoid(), (8, 24), nn.Sigmoid(), (24, 1)), {"n_neurons": 24}),
        (chain((3, 8), nn.Softplus(100), (8, 1)), {"softplus_beta": 100}),
        (chain((3, 8), nn.Softplus(), (8, 1)), {"softplus_beta": 1}),
        (chain(chain((2, 8), sine(30)), (8, 1), sine(30)), {"sine_frequency": 30}),
        (chain((3, 8), nn.SiLU(), nn.Dropout().eval(), (8, 1)), {"activation": "SiLU"}),
        (chain(nn.Identity(), (3, 8), (8, 1), Apply(torch.exp)), {"activation": "None"}),
        (chain(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)), nn.LeakyReLU()), {}),
    ],
)
def test_from_torch(layers, keys):
    model = fusefield.Network.from_torch(layers)
    assert keys.items() <= model.network_config.items()
    torch.testing.assert_close(model(points(model)), layers(points(model)))


@pytest.mark.parametrize("package", [fusefield, tinycudann])
@pytest.mark.parametrize("network", NETWORKS)
def test_there_and_back(package, network):
    model = build((3, {"otype": "Identity"}), network).double()
    back = package.Network.from_torch(model.to_torch())
    assert type(back) is package.Network
    torch.testing.assert_close(back(points(model)), model(points(model)))


class ScaledLinear(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (chain(), "no Linear layer"),
        (chain(nn.ReLU(), (3, 1)), r"sequential\[0\] \(ReLU\) comes first"),
        (chain((3, 8), (9, 1)), r"\[1\] \(Linear\) takes 9 inputs, but gets 8"),
        (chain((3, 8), nn.LayerNorm(8)), r"\[1\] \(LayerNorm\) has parameters"),
        (chain(ScaledLinear(3, 1)), "only a plain Linear"),
        (chain(nn.LazyLinear(3)), "forward hooks"),
        (chain((3, 8), nn.ReLU(), (8, 8), nn.Tanh(), (8, 1)), "activation is Tanh .* ReLU before"),
        (chain((3, 8), sine(30), (8, 8), sine(1), (8, 1)), "sine_frequency is 1.0"),
        (chain((3, 8), nn.Unflatten(1, (3, 3))), "is no activation"),
        *(
            (chain((3, 8), layer), f"{type(layer).__name__}. computes none of")
            for layer in (
                *(nn.GELU("tanh"), nn.ReLU6(), nn.LeakyReLU(0.2), nn.Softplus(threshold=2)),
                *(nn.Dropout(0.1), nn.Softmax(1), nn.GLU(), nn.BatchNorm1d(8, affine=False)),
            )
        ),
    ],
)
def test_what_a_network_cannot_be(layers, message):
    with pytest.raises(ValueError, match=message):
        fusefield.Network.from_torch(layers)


def test_only_chains_are_taken():
    with pytest.raises(TypeError, match="not a ModuleList"):
        fusefield.Network.from_torch(nn.ModuleList([nn.Linear(3, 1)]))


def test_conversions_on_a_gpu(own_gpu):
    model = build("hash_grid", mlp(64, 2, "Tanh")).to(own_gpu.device)
    x = points(model)
    torch.testing.assert_close(model.to_torch()(x), model(x).float(), atol=5e-3, rtol=5e-3)
    layers = chain((3, 64), nn.Tanh(), (64, 1)).to(own_gpu.device)
    back = fusefield.Network.from_torch(layers)
    assert back.backend == "cuda"
    torch.testing.assert_close(back(x).float(), layers(x), atol=5e-3, rtol=5e-3)
