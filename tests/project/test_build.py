"""A build has all of NVIDIA's headers, unaltered and with their licences, or it fails."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEADER = "cutlass/include/cutlass/detail/helper_macros.hpp"


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """As in an sdist. NVIDIA's wheels are not installed."""
    for name in ("include", "src/kernels", "third_party"):
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "collect_headers.py", tmp_path)
    monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
    return tmp_path


def run(clone, function):
    return runpy.run_path(str(clone / "collect_headers.py"))[function]()


def install_wheels(clone):
    """Turns third_party/ back into the wheels that it came from."""
    names = runpy.run_path(str(clone / "collect_headers.py"))
    for name, release in names["RELEASES"].items():
        inside, here = list(names["INCLUDE_PATHS"][name].items())[-1]
        folder = shutil.copytree(clone / "third_party" / here, clone / "site" / inside)
        info = clone / "site" / f"{name.replace('-', '_')}-{release}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {release}\n")
        files = (path.relative_to(clone / "site").as_posix() for path in folder.rglob("*"))
        (info / "RECORD").write_text("".join(f"{file},,\n" for file in files))
    shutil.rmtree(clone / "third_party")


def test_whole_headers_need_nothing_fetched(clone):
    assert run(clone, "requirements") == []
    run(clone, "collect_headers")
    assert (clone / "third_party" / HEADER).exists()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda clone: shutil.rmtree(clone / "third_party"),
        lambda clone: (clone / "third_party" / HEADER).unlink(),
        lambda clone: (clone / "third_party" / HEADER).write_text("altered"),
        lambda clone: (clone / "src/kernels/new.cu").write_text("#include <cute/tensor.hpp>"),
    ],
    ids=["absent", "partial", "altered", "outdated"],
)
def test_an_offline_build_fails_with_the_remedy(clone, spoil):
    spoil(clone)
    requirements = run(clone, "requirements")
    assert len(requirements) == 2
    with pytest.raises(SystemExit, match=f"pip install --no-deps {' '.join(requirements)}"):
        run(clone, "collect_headers")


def test_what_was_fetched_is_checked(clone):
    install_wheels(clone)
    fetched = next((clone / "site").rglob(Path(HEADER).name))
    original = fetched.read_bytes()
    fetched.write_bytes(original + b"\n")
    with pytest.raises(SystemExit, match="have the SHA-256"):
        run(clone, "collect_headers")
    assert not (clone / "third_party").exists()
    fetched.write_bytes(original)
    run(clone, "collect_headers")
    assert run(clone, "requirements") == []


def test_every_bundled_header_names_a_licence_that_is_shipped():
    shipped = (ROOT / "LICENSES-BUNDLED.txt").read_text(encoding="utf-8")
    headers = [path for path in ROOT.glob("third_party/*/**/*") if path.is_file()]
    assert len(headers) > 300
    for path in headers:
        named = re.search(r"SPDX-License-Identifier: (.*)", path.read_text(encoding="utf-8"))
        assert f"third_party/{path.relative_to(ROOT).parts[1]} ({named[1]})" in shipped
