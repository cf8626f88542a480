"""When the CPU back end is chosen, and how it behaves among threads and processes."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import fusefield
from comparing import by_kernels, grid, mlp
from cpu_cases import build, random
from fusefield import backend
from fusefield.optimizers import leaves
from training_cases import ADAM, L2, assert_identical, whole_state, wrap


@pytest.fixture(autouse=True)
def _restore_settings(monkeypatch):
    monkeypatch.delenv("FUSEFIELD_BACKEND", raising=False)
    n_threads = torch.get_num_threads()
    yield
    torch.set_num_threads(n_threads)


def network(**keys):
    return fusefield.Network(2, 3, mlp(16, 1), **keys).cpu()


def test_it_serves_float32_and_leaves_other_precisions_to_the_reference(monkeypatch):
    assert network().backend == network().half().backend == "cpu"
    others = network().double(), network(dtype=torch.float16), network(dtype=torch.bfloat16)
    assert [each.backend for each in others] == ["reference"] * 3
    monkeypatch.setenv("FUSEFIELD_BACKEND", "reference")
    assert network().backend == "reference"
    monkeypatch.setenv("FUSEFIELD_BACKEND", "cpu")
    assert network().backend == "cpu"
    for each in others:
        with pytest.raises(fusefield.ConfigError, match=f"is cpu.*no kernel for {each.dtype}"):
            each(random(4, 2))
    with pytest.raises(fusefield.ConfigError, match="is cpu.*no kernels for cuda:0"):
        backend.choose_kernels(network()._spec, torch.float32, torch.device("cuda:0"))
    monkeypatch.setenv("FUSEFIELD_BACKEND", "gpu")
    with pytest.raises(fusefield.ConfigError, match="must be cpu, cuda or reference"):
        network()(random(4, 2))


WITHOUT_BLAS = """
import sys, pytest
from fusefield._native import borrow_from

assert not borrow_from("no such library")  # only the first search counts
sys.exit(pytest.main(sys.argv[1:]))
"""


def test_networks_are_right_without_pytorchs_blas(tmp_path):
    tests = Path(__file__).with_name("test_cpu_kernels.py")
    options = [
        "-q",
        "-k",
        "network_shapes or each_gradient or chunks",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}",
    ]
    subprocess.run([sys.executable, "-c", WITHOUT_BLAS, tests, *options], check=True)


@pytest.mark.parametrize(("forced", "unused"), [("", "reference"), ("reference", "native")])
def test_the_optimizer_follows_the_back_end(monkeypatch, forced, unused):
    monkeypatch.setenv("FUSEFIELD_BACKEND", forced)
    monkeypatch.setattr(getattr(leaves, unused), "adam", None)
    model = torch.nn.Linear(2, 3)
    optimizer, before = fusefield.Optimizer(model, wrap("EMA", ADAM)), model.bias.detach().clone()
    model(random(4, 2)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.bias.detach(), before - 0.01)


def everything(n_samples=3000):

    model = build(3, grid(stochastic_interpolation=True), {**mlp(32), "bias": True})
    x, targets = random(n_samples, 3), random(n_samples, 3, seed=1)
    trainer = fusefield.Trainer(model, L2, ADAM)
    losses = [trainer.step(x, targets) for _ in range(2)]
    return losses, whole_state(trainer), by_kernels(model, x, targets)


@pytest.mark.parametrize("n_samples", [3000, 20_000])
def test_any_number_of_threads_gives_the_same_bits(n_samples):
    results = []
    for n_threads in (1, 2, 5):
        torch.set_num_threads(n_threads)
        results.append(everything(n_samples))
    assert_identical(results[1:], results[:1] * 2)


def test_one_model_in_several_python_threads():
    torch.set_num_threads(2)
    model = build(3, grid(), mlp(32))
    batches = [random(1000 + 300 * i, 3, seed=i) for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda x: by_kernels(model, x, x), batches))
    assert_identical(together, [by_kernels(model, x, x) for x in batches])


def test_python_runs_during_a_native_call():
    model, x = build(3, grid(), mlp()), random(2**16, 3)
    kernels = model._evaluator_for(model.params).kernels
    ((_, batch),) = kernels.batches(x, model.params)
    outputs, go, has_run = torch.empty(len(x), 3), threading.Event(), []
    other = threading.Thread(target=lambda: has_run.append(go.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread now runs only if this one lets go of the GIL
    try:
        go.set()
        for _ in range(200):
            if not has_run:
                kernels.native.forward(batch, (0, 0), outputs.data_ptr())
        assert has_run
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.posix
def test_a_forked_child_runs_on_several_threads():
    torch.set_num_threads(2)
    model, x = build(3, grid(), mlp(32)).requires_grad_(False), random(3000, 3)
    want = model(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not torch.equal(model(x), want)), daemon=True
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_the_callers_arithmetic_keeps_subnormal_numbers():
    everything(300)
    assert torch.tensor(1e-40) * 2 > 0
