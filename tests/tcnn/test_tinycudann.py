"""What programs written for tiny-cuda-nn touch."""

import copy
import io
import pickle
import subprocess
import sys
import warnings

import pytest
import torch

import fusefield
import tinycudann as tcnn
from comparing import grid, mlp, relative_error
from tinycudann.modules import _C, Module, _module_function, _torch_precision

GRID, MLP = grid(n_levels=2), mlp(16, 1, "Tanh")
X = torch.rand(37, 3, generator=torch.Generator().manual_seed(0))
BUILDERS = {
    "encoding": lambda package, **options: package.Encoding(3, GRID, **options),
    "network": lambda package, **options: package.Network(3, 5, MLP, **options),
    "both": lambda package, **options: package.NetworkWithInputEncoding(3, 5, GRID, MLP, **options),
}
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]


def randomized(module, device="cpu"):
    values = torch.rand(module.params.shape, generator=torch.Generator().manual_seed(1))
    module.to(device).params.data.copy_(values - 0.5)
    return module


def test_the_same_function_and_checkpoints_as_fusefield(build):
    ours, theirs = randomized(build(fusefield)), build(tcnn).cpu()
    assert torch.equal(theirs.params, build(fusefield).params.cpu())
    assert list(theirs.state_dict()) == ["params"]
    theirs.load_state_dict(ours.state_dict())
    assert torch.equal(theirs(X), ours(X))
    assert isinstance(theirs, Module)
    assert isinstance(theirs, type(ours))
    assert not hasattr(ours, "native_tcnn_module")


@pytest.mark.parametrize(
    ("dtype", "precision", "loss_scale"),
    [
        (torch.float16, _C.Precision.Fp16, 128),
        (torch.float32, _C.Precision.Fp32, 1),
        (None, *((_C.Precision.Fp16, 128) if HAS_GPU else (_C.Precision.Fp32, 1))),
    ],
)
def test_precision_and_what_follows_from_it(dtype, precision, loss_scale):
    module = tcnn.Encoding(3, GRID, 7, dtype)
    native = module.native_tcnn_module
    assert module.precision == native.param_precision() == native.output_precision() == precision
    assert module.loss_scale == _C.default_loss_scale(precision) == loss_scale
    assert module(X.to(module.params)).dtype is module.dtype is _torch_precision(precision)
    assert module.params.dtype is torch.float32
    assert (module.seed, module.n_input_dims, module.n_output_dims) == (7, 3, 4)
    assert module.encoding_config is GRID


def test_other_precisions_are_refused():
    with pytest.raises(ValueError, match="dtype is torch.bfloat16, but must be None"):
        tcnn.Encoding(3, GRID, dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="precision is torch.float16, but must be Precision"):
        _C.create_encoding(3, GRID, torch.float16)


def test_jit_fusion_is_a_switch_without_effect(build):
    module = randomized(build(tcnn))
    expected = module(X)
    assert module.jit_fusion is False
    module.jit_fusion = True
    assert module.jit_fusion is module.native_tcnn_module.jit_fusion is True
    tcnn.free_temporary_memory()
    assert torch.equal(module(X), expected)
    assert tcnn.supports_jit_fusion() is HAS_GPU


def test_hyperparams_are_canonical_and_sorted():
    nested = [
        {"otype": "hashgrid", "n_dims_to_encode": 2, "n_levels": 2.0, "per_level_scale": 1.1},
        {"otype": "TiledGrid", "n_dims_to_encode": 2, "n_features": 4, "interpolation": "nearest"},
        {"otype": "SphericalHarmonics", "n_dims_to_encode": 3},
        {"otype": "Frequency", "n_dims_to_encode": 1, "n_frequencies": 2},
        {"otype": "Empty", "n_dims_to_encode": 1},
        {"otype": "NRC"},
    ]
    network = {"otype": "megakernelmlp", "activation": "Leaky ReLU", "n_hidden_layers": 1}
    module = tcnn.NetworkWithInputEncoding(18, 1, {"otype": "Composite", "nested": nested}, network)
    first_grid = {
        "base_resolution": 16,
        "hash": "CoherentPrime",
        "interpolation": "Linear",
        "log2_hashmap_size": 19,
        "n_features_per_level": 2,
        "n_levels": 2,
        "otype": "Grid",
        "per_level_scale": 1.100000023841858,
        "type": "Hash",
    }
    tiled = first_grid | {"interpolation": "Nearest", "per_level_scale": 2.0, "type": "Tiled"}
    del tiled["log2_hashmap_size"]
    radiance_cache = [
        {"n_frequencies": 12, "otype": "TriangleWave"},
        {"n_bins": 4, "otype": "OneBlob"},
        {"offset": 0.0, "otype": "Identity", "scale": 1.0},
    ]
    encodings = [
        first_grid,
        tiled,
        {"degree": 4, "otype": "SphericalHarmonics"},
        {"n_frequencies": 2, "otype": "Frequency"},
        {"otype": "Empty"},
        {"nested": radiance_cache, "otype": "Composite"},
    ]
    expected = {
        "encoding": {"nested": encodings, "otype": "Composite"},
        "network": {
            "activation": "LeakyReLU",
            "n_hidden_layers": 1,
            "n_neurons": 128,
            "otype": "FullyFusedMLP",
            "output_activation": "None",
        },
        "otype": "NetworkWithInputEncoding",
    }
    assert repr(module.native_tcnn_module.hyperparams()) == repr(expected)
    assert module.native_tcnn_module.name() == "NetworkWithInputEncoding"
    for part in ("n_input_dims=18, n_output_dims=1,", "seed=1337", f"hyperparams={expected}"):
        assert part in repr(module)


def test_hyperparams_add_unusual_settings():
    child = {**GRID, "stochastic_interpolation": True}
    config = {"otype": "Composite", "reduction": "sum", "nested": [child]}
    reported = tcnn.Encoding(3, config).native_tcnn_module.hyperparams()
    assert reported["reduction"] == "Sum"
    assert reported["nested"][0]["stochastic_interpolation"] is True


def test_native_sizes_and_padded_outputs():
    module = tcnn.Network(3, 5, MLP, seed=4, dtype=torch.float32).cpu()
    native = module.native_tcnn_module
    assert (native.n_input_dims(), native.n_output_dims(), native.n_params()) == (3, 16, 512)
    assert torch.equal(native.initial_params(4).cpu(), module.params)
    first, last = module.params.detach().view(2, 16, 16)
    expected = (torch.nn.functional.pad(X, (0, 13), value=1) @ first.T).tanh() @ last.T
    torch.testing.assert_close(native.fwd(X, module.params)[1], expected)
    with pytest.raises(ValueError, match="needs a vector of 512"):
        native.fwd(X, module.params[1:])


def check_native_passes(module):
    """fwd, bwd and bwd_bwd_input against autograd through the module."""
    native, n_outputs = module.native_tcnn_module, module.n_output_dims
    x = X.to(module.params).clone().requires_grad_()
    params = module.params.detach().to(module.dtype).requires_grad_()
    module.params.data.copy_(params.detach())
    upstream = torch.zeros(len(x), native.n_output_dims()).to(params)
    upstream[:, :n_outputs] = torch.linspace(-1, 1, n_outputs)
    upstream.requires_grad_()
    direction = x.detach().flip(0) / 16

    y = module(x)
    first = torch.autograd.grad(y, (x, module.params), upstream[:, :n_outputs], create_graph=True)
    second = torch.autograd.grad(first[0], (upstream, module.params, x), direction)

    context, padded = native.fwd(x, params)
    assert not padded.requires_grad
    found_first = native.bwd(context, x, params, padded, upstream)
    found_second = list(native.bwd_bwd_input(context, x, params, direction, upstream))
    assert [t.dtype for t in found_first] == [torch.float32, module.dtype]
    found_second[0] = found_second[0][:, :n_outputs]
    found = padded[:, :n_outputs], *found_first, *found_second
    expected = y, *first, second[0][:, :n_outputs], *second[1:]
    for got, want in zip(found, expected, strict=True):
        assert relative_error(got, want.detach()) < (1e-3 if module.dtype.itemsize == 2 else 1e-6)


def test_native_passes(build):
    check_native_passes(randomized(build(tcnn, dtype=torch.float32)))


def test_native_passes_on_the_kernels(any_gpu):
    module = randomized(BUILDERS["both"](tcnn, dtype=torch.float16), any_gpu.device)
    assert module.backend == "cuda"
    check_native_passes(module)


def test_native_gradients_only_where_required():
    module = randomized(tcnn.Encoding(3, GRID, dtype=torch.float32))
    native, params = module.native_tcnn_module, module.params
    context, y = native.fwd(X, params)
    assert [g is None for g in native.bwd(context, X, params, y, y)] == [True, False]
    assert [g is None for g in native.bwd_bwd_input(context, X, params, X, y)] == [
        True,
        False,
        True,
    ]
    assert params.grad is None
    context, y = native.fwd(X, params.detach())
    with pytest.raises(RuntimeError, match="context is empty"):
        native.bwd(context, X, params, y, y)


def test_parameters_from_elsewhere_through_module_function(any_gpu):
    native = _C.create_encoding(3, GRID, _C.Precision.Fp16)
    module = randomized(tcnn.Encoding(3, GRID, dtype=torch.float16), any_gpu.device)
    params = module.params.detach().clone().requires_grad_()
    x = torch.nn.functional.pad(X, (0, 0, 0, _C.batch_size_granularity() - len(X))).to(params)
    y = _module_function.apply(native, x, params.half(), 128.0)[: len(X)]
    expected = module(X.to(params))
    (y.sum() + expected.sum()).backward()
    assert torch.equal(y, expected)
    assert relative_error(params.grad, module.params.grad) < 1e-3


class OwnNative(Module):
    def __init__(self, width):
        self.width = width
        super().__init__(seed=3)

    def _native_tcnn_module(self):
        return _C.create_network(3, self.width, MLP)


class Decorated(tcnn.Network):
    def __init__(self):
        self.in_features, self.config, self.backend = 3, MLP, "tcnn"
        super().__init__(self.in_features, 5, network_config=self.config)
        self.net = torch.nn.Linear(5, 2)

    def forward(self, x):
        return self.net(super().forward(x).float())


def test_a_subclass_supplies_its_own_native_module():
    module = OwnNative(5).cpu()
    assert torch.equal(module(X), fusefield.Network(3, 5, MLP, seed=3).cpu()(X))
    with pytest.raises(NotImplementedError, match="must define _native_tcnn_module"):
        Module()
    with pytest.raises(TypeError, match="returned a str"):
        type("Wrong", (Module,), {"_native_tcnn_module": lambda self: "native"})()


def test_a_subclass_keeps_its_own_attributes():
    module = Decorated().cpu()
    module(X).sum().backward()
    assert (module.in_features, module.config, module.backend) == (3, MLP, "tcnn")
    assert list(module.state_dict()) == ["params", "net.weight", "net.bias"]
    assert module.params.grad.any()


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, saved_and_loaded])
def test_copies_after_use(any_gpu, clone):
    config = {**GRID}
    module = randomized(tcnn.Encoding(3, config, dtype=torch.float16), any_gpu.device)
    x = X.to(any_gpu.device)
    expected = module(x)
    module.native_tcnn_module.fwd(x, module.params)
    module.jit_fusion, config["n_levels"] = True, 9  # programs reuse and change their dicts
    twin = clone(module)
    module.params.data.zero_()
    assert torch.equal(twin(x), expected)
    assert torch.equal(twin.native_tcnn_module.fwd(x, twin.params)[1], expected)
    assert (twin.jit_fusion, module.jit_fusion) == (False, True)


def test_copies_of_subclasses():
    for module in (OwnNative(2).cpu(), Decorated().cpu()):
        assert torch.equal(pickle.loads(pickle.dumps(module))(X), module(X))


# Stands in for tiny-cuda-nn: plain attributes, and an enum that pickles as pybind11's do.
WRITE_FOREIGN_PICKLES = """
import sys, types, torch
def define(module, name, bases, **members):
    for part in (module.partition(".")[0], module):
        sys.modules.setdefault(part, types.ModuleType(part))
    kind = type(name, bases, {"__module__": module, **members})
    setattr(sys.modules[module], name, kind)
    return kind()
def module(name, params, **attributes):
    result = define("tinycudann.modules", name, (torch.nn.Module,))
    result.params = torch.nn.Parameter(params)
    vars(result).update(n_input_dims=3, seed=5, **attributes)
    return result
grid, mlp, tables, matrices = torch.load(sys.argv[1])
precision = define(sys.argv[2], "Precision", (), __getstate__=lambda self: 0)
torch.save([
    module("Encoding", tables, encoding_config=grid, n_output_dims=4, precision=precision,
           dtype=torch.float32, loss_scale=1.0),
    module("Network", matrices, network_config=mlp, n_output_dims=5, dtype=torch.float16,
           loss_scale=128.0),
], sys.argv[1])
"""


@pytest.mark.parametrize("extension", ["tinycudann_bindings._86_C", "tinycudann_bindings_75._C"])
def test_whole_modules_that_tiny_cuda_nn_pickled(tmp_path, extension):
    originals = [randomized(BUILDERS[name](tcnn)) for name in ("encoding", "network")]
    path = tmp_path / "modules.pt"
    torch.save([GRID, MLP, *(module.params.data for module in originals)], path)
    subprocess.run([sys.executable, "-c", WRITE_FOREIGN_PICKLES, path, extension], check=True)
    loaded = torch.load(path, weights_only=False)
    for module, original in zip(loaded, originals, strict=True):
        assert torch.equal(module(X), original(X))
        assert torch.equal(saved_and_loaded(module)(X), original(X))
        assert (type(module), module.seed) == (type(original), 5)
    assert (
        loaded[0].precision is loaded[0].native_tcnn_module.param_precision() is _C.Precision.Fp32
    )


@pytest.mark.parametrize(
    "device",
    [
        "meta",
        pytest.param(
            "cuda",
            marks=[pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")],
        ),
    ],
)
def test_a_cpu_input_follows_the_module_with_a_warning(device, monkeypatch):
    if device == "meta":  # stands in for a GPU, but cannot compute
        monkeypatch.setattr(fusefield.modules.Module, "forward", lambda module, x, count: x)
    module = tcnn.Network(3, 5, MLP).to(device)
    with pytest.warns(UserWarning, match=f"the input is on the CPU.*{device}"):
        assert module(X).device.type == device
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        module(X.to(device))


def test_habits_of_real_programs(any_gpu):
    module = randomized(BUILDERS["both"](tcnn, dtype=torch.float16), any_gpu.device).share_memory()
    x = X.to(any_gpu.device).half().requires_grad_()
    module(x).view(-1).sum().backward()
    unscaled, x.grad = x.grad, None

    module.params = torch.nn.Parameter(module.params.data.half(), requires_grad=False)
    module.register_full_backward_hook(lambda _, gradients, __: (gradients[0] * 2,))
    module(x).view(-1).sum().backward()
    assert unscaled.any()
    assert torch.equal(x.grad, 2 * unscaled)


def test_the_trainer_and_the_optimizer_see_the_matrices():
    config = {"otype": "Adam", "optimize_non_matrix_params": False}
    trained, stepped = (randomized(BUILDERS["both"](tcnn)) for _ in range(2))
    before, targets = trained.params.detach().clone(), torch.ones(len(X), 5)
    fusefield.Trainer(trained, {"otype": "L2"}, config).step(X, targets)
    fusefield.Loss({"otype": "L2"})(stepped(X), targets).backward()
    fusefield.Optimizer(stepped, config).step()
    torch.testing.assert_close(stepped.params, trained.params)
    changed = trained.params != before
    assert changed[:512].any()
    assert not changed[512:].any()
