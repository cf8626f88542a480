"""`help()` is enough: each public name explains its arguments, with an example that runs."""

import doctest
import inspect
from pathlib import Path

import pytest
import torch

import fusefield
import tinycudann
from fusefield import captures, exports, meshes, radiance, rays

ROOT = Path(__file__).parents[2]
PACKAGES = fusefield, captures, exports, meshes, radiance, rays, tinycudann
PUBLIC = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in PACKAGES
    for name in package.__all__
}


def own_members(thing):
    """Those that Fusefield defines, and not PyTorch."""
    for owner in getattr(thing, "__mro__", ()):
        for name, member in vars(owner).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            is_ours = owner.__module__.startswith("fusefield") and inspect.isfunction(function)
            if is_ours and not name.startswith("_") and name != "extra_repr":
                yield function


def arguments_of(thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return []
    return [name for name in inspect.signature(thing).parameters if name not in ("self", "cls")]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_explained(name):
    for thing in (PUBLIC[name], *own_members(PUBLIC[name])):
        text = thing.__doc__
        assert text, thing
        missing = [a for a in arguments_of(thing) if f" {a}: " not in text and f"`{a}`" not in text]
        assert not missing, thing


@pytest.mark.parametrize("name", [name for name in PUBLIC if arguments_of(PUBLIC[name])])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(ROOT / "data")
    torch.manual_seed(0)
    assert ">>>" in PUBLIC[name].__doc__
    for thing in (PUBLIC[name], *own_members(PUBLIC[name])):
        names = {each.__name__.rpartition(".")[2]: each for each in (torch, *PACKAGES)}
        examples = doctest.DocTestParser().get_doctest(thing.__doc__, names, name, None, 0)
        assert doctest.DocTestRunner(verbose=False).run(examples).failed == 0
