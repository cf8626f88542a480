"""The private names that programs and tiny-cuda-nn's own scripts reach for."""

import importlib
import os
import pickle
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import tinycudann as tcnn
from comparing import grid, mlp
from fusefield.cuda import cache
from tinycudann.modules import _C, _module_function_backward

IMPORT_DIRECTLY = """
import importlib, torch

_C = importlib.import_module("tinycudann_bindings._90_C")
assert _C.has_networks()
native = _C.create_encoding(2, {"otype": "Identity", "scale": 2}, _C.Precision.Fp32)
x = torch.tensor([[0.25, 1.0]])
assert native.fwd(x, native.initial_params(0).cpu())[1].tolist() == [[0.5, 2.0]]
"""


def test_an_extension_is_imported_without_tinycudann():
    subprocess.run([sys.executable, "-c", IMPORT_DIRECTLY], check=True)


@pytest.mark.parametrize("capability", [61, 75, 89, 120])
def test_every_gpus_extension_is_the_same(capability):
    extension = importlib.import_module(f"tinycudann_bindings._{capability}_C")
    assert (extension.Precision, extension.create_network) == (_C.Precision, _C.create_network)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tinycudann_bindings.other")


def test_a_precision_that_tiny_cuda_nn_pickled_serves_a_programs_own_class():
    # pybind11's: a blank instance of the class, and then its number as the state.
    loaded = pickle.loads(b"\x80\x02ctinycudann_bindings._86_C\nPrecision\n)\x81K\x01b.")
    assert loaded == _C.Precision.Fp16 != _C.Precision.Fp32
    assert {_C.Precision.Fp16: 1}[loaded] == int(loaded)
    assert tcnn.modules._torch_precision(loaded) is torch.float16
    assert pickle.loads(pickle.dumps(loaded)) is _C.Precision.Fp16


def test_the_backward_function_is_differentiable():
    module = tcnn.Encoding(3, grid(interpolation="Smoothstep"), dtype=torch.float32).cpu()
    native, generator = module.native_tcnn_module, torch.Generator().manual_seed(0)
    x, params, upstream = (
        torch.rand(shape, generator=generator, requires_grad=True)
        for shape in ((5, 3), module.params.shape, (5, module.n_output_dims))
    )
    context, y = native.fwd(x, params)
    forward = SimpleNamespace(native_tcnn_module=native, loss_scale=1.0, native_ctx=context)
    of_x, of_params = _module_function_backward.apply(forward, upstream, x, params, y)
    torch.testing.assert_close((of_x, of_params), native.bwd(context, x, params, y, upstream))
    torch.testing.assert_close(
        torch.autograd.grad(of_x.sum(), (upstream, params, x)),
        native.bwd_bwd_input(context, x, params, torch.ones_like(x), upstream),
    )
    assert _module_function_backward.apply(forward, upstream, x.detach(), params, y)[0].shape == ()


def test_the_log_callback_takes_the_warnings_about_a_configuration():
    log = []
    _C.set_log_callback(lambda *entry: log.append(entry))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            tcnn.Network(2, 1, mlp(n_nuerons=3))
    finally:
        _C.set_log_callback(None)
    ((severity, message),) = log
    assert severity == _C.LogSeverity.Warning and "n_nuerons" in message
    with pytest.warns(UserWarning, match="n_nuerons"):
        tcnn.Network(2, 1, mlp(n_nuerons=3))


def test_the_cache_can_be_moved_and_switched_off(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_chosen_by_program", [])
    tcnn.modules.rtc_set_cache_dir(tmp_path)
    with pytest.raises(OSError, match="a folder that exists"):
        _C.rtc_set_cache_dir(str(tmp_path / "absent"))
    cache.fetch("kept", lambda: b"cubin")
    _C.rtc_set_cache_dir("")
    assert cache.fetch("kept", lambda: b"anew") == b"anew"
    assert [path.name for path in tmp_path.iterdir()] == ["kept"]


def test_a_program_can_be_kept_on_its_own_fallback():
    script = "import fusefield\ntry: import tinycudann\nexcept ModuleNotFoundError: exit(7)"
    hiding = {**os.environ, "FUSEFIELD_HIDE_TINYCUDANN": "1"}
    assert subprocess.run([sys.executable, "-c", script], env=hiding).returncode == 7
