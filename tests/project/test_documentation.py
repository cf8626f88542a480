"""The pages' Python examples and `fusefield` commands run, and their links lead somewhere."""

import argparse
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from commands import fit, read_json, workspace  # noqa: F401
from fusefield import meshes
from fusefield.cli import main
from fusefield.tasks.options import build_parser
from shapes import box

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORTENING = {
    "fit": ["--steps", "2", "--batch", "256"],
    "run": ["--steps", "2", "--batch", "256", "--set", "data.path=photo.png"],
}
SHORTENING_FOR_A_MESH = [
    "--steps=50",
    "--batch=256",
    "--set=data.samples=2000",
    "--set=data.resolution=16",
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands_of(page):
    """The arguments of each call, also of one after `&&`, in an environment or under torchrun."""
    shell = "".join(blocks(page, "sh")).replace("\\\n", " ")
    calls = re.findall(r"(?:^|&& |bin/|-m )fusefield ([^&\n]*)", shell, re.MULTILINE)
    return [shlex.split(call, comments=True) for call in calls]


def pages_with(find):
    return pytest.mark.parametrize("page", list(filter(find, PAGES)), ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _like_a_clone(workspace):  # noqa: F811
    Path("data").symlink_to(ROOT / "data")


@pages_with(lambda page: blocks(page, "python"))
def test_examples_run(page):
    names = {"__name__": "example"}
    for number, example in enumerate(blocks(page, "python"), 1):
        if "export.Dim" in example and torch.__version__ < "2.11":
            continue
        exec(compile(example, f"{page.name}, example {number}", "exec"), names)
    losses = (names.get(name) for name in ("loss", "value"))
    assert all(each.isfinite().all() for each in losses if isinstance(each, torch.Tensor))


@pages_with(commands_of)
def test_commands_run(page):
    Image.open("photo.png").resize((200, 200)).save("photo.jpg")
    values = np.random.default_rng(0).random((6, 8, 10), np.float32)
    tifffile.imwrite("scan.tif", values)
    np.savez("table.npz", inputs=values.reshape(-1, 2), targets=values.ravel()[::2])
    table = {"delimiter": ",", "header": "east,north,depth", "comments": ""}
    np.savetxt("survey.csv", values.reshape(-1, 3), **table)
    meshes.write_mesh("statue.obj", *box())
    Path("bonsai.raw").write_bytes(bytes(range(256)) * 8)
    for block in blocks(page, "jsonc"):
        if name := re.match(r"// (\S+\.json)\n", block):
            Path(name[1]).write_text(block)
    for arguments in commands_of(page):
        shortening = (
            SHORTENING_FOR_A_MESH if "statue.obj" in arguments else SHORTENING.get(arguments[0], [])
        )
        assert main(arguments + shortening) == 0, arguments


def test_every_option_key_and_result_is_documented():
    pages = ("fit.md", "formats.md", "export.md", "experiments.md")
    text = "".join((ROOT / "docs" / name).read_text() for name in pages)
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    names = {
        name
        for command, parser in commands.choices.items()
        for name in (f"fusefield {command}", *parser._option_string_actions)
    }
    np.savez("table.npz", inputs=np.arange(10), targets=np.arange(10))
    fit(data="table.npz")
    resolved = read_json("fit/resolved.json")
    names |= {f"{section}.{key}" for section in ("data", "schedule") for key in resolved[section]}
    names |= {*read_json("fit/metrics.json"), *(path.name for path in Path("fit").iterdir())}
    assert {name for name in names if f"`{name}" not in text} == {"-h", "--help"}


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in (*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md")
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert len(links) > 10
    assert [link for link in links if not link.exists()] == []


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/internals.md"])
def test_the_files_that_contributors_are_sent_to_exist(page):
    roots = [ROOT / each for each in ("", "bindings/fusefield", "include/fusefield")]
    paths = re.findall(r"`([\w.]+/[\w./]+)`", (ROOT / page).read_text())
    assert len(paths) > 5
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
