"""What `fusefield doctor` says of an installation that tiny-cuda-nn's has disturbed."""

import base64
import hashlib
import json
import sys
from pathlib import Path

import pytest

from fusefield.tasks import installation
from fusefield.tasks.errors import TaskError

OURS = ("fusefield/__init__.py", "tinycudann/__init__.py", "tinycudann/modules.py")


def install(site, name, version, files=()):
    info = site / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    lines = [f"{info.name}/RECORD,,"]
    for file in files:
        (site / file).parent.mkdir(exist_ok=True)
        (site / file).write_text(f"# {name}")
        digest = base64.urlsafe_b64encode(hashlib.sha256(f"# {name}".encode()).digest())
        lines.append(f"{file},sha256={digest.decode().rstrip('=')},{len(name) + 2}")
    (info / "RECORD").write_text("\n".join(lines))
    return info


@pytest.fixture
def site(tmp_path, monkeypatch):
    install(tmp_path, "fusefield", "0.1.0", OURS)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "tinycudann", raising=False)
    monkeypatch.setattr(installation, "_PACKAGES", tmp_path.resolve())
    return tmp_path


def test_the_alias_is_no_intruder(site):
    alias = (Path(__file__).parents[2] / "tinycudann-alias" / "pyproject.toml").read_text()
    install(site, "tinycudann", alias.partition('version = "')[2].partition('"')[0])
    assert installation.check_files() == "all 3 are as they were installed"
    assert installation.check_tinycudann() == "is Fusefield's, and meets a requirement of that name"


def test_overwritten_files(site):
    install(site, "tinycudann", "1.7", OURS[1:])
    repair = "`pip uninstall tinycudann` and then `pip install .* fusefield==0.1.0`"
    with pytest.raises(TaskError, match=f"2 files overwritten .tinycudann/__init__.py.*{repair}"):
        installation.check_files()
    with pytest.raises(TaskError, match=f"tiny-cuda-nn 1.7 is installed too: run {repair}"):
        installation.check_tinycudann()


def test_removed_files_and_where_to_get_them_again(site):
    for name in OURS[1:]:
        (site / name).unlink()
    clone = site / "my clone"
    origin = {"url": clone.as_uri(), "dir_info": {}}
    (site / "fusefield-0.1.0.dist-info" / "direct_url.json").write_text(json.dumps(origin))
    with pytest.raises(TaskError, match="^2 files removed") as error:
        installation.check_files()
    assert str(error.value).endswith(f'run `pip install --force-reinstall --no-deps "{clone}"`')
    with pytest.raises(TaskError, match="cannot be imported"):
        installation.check_tinycudann()


def test_another_folder_of_that_name_comes_first(site):
    (site / "project" / "tinycudann").mkdir(parents=True)
    (site / "project" / "tinycudann" / "__init__.py").touch()
    sys.path.insert(0, str(site / "project"))
    with pytest.raises(TaskError, match="project.tinycudann is imported instead of Fusefield's"):
        installation.check_tinycudann()
