"""Whether Fusefield's files are as they were installed. tiny-cuda-nn has some of the same names."""

import base64
import csv
import hashlib
import json
from importlib import metadata, util
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from fusefield.tasks.errors import TaskError, counted

_PACKAGES = Path(__file__).resolve().parents[2]
_ALIAS_MARK = "+fusefield"  # ends the version of tinycudann-alias/


def check_files() -> str:
    installed = _distribution("fusefield")
    # Distribution.files leaves out what is missing.
    record = installed and installed.read_text("RECORD")
    if not installed or not record:
        return "not checked, as no installer has listed them"
    hashes = {name: digest for name, digest, _ in csv.reader(record.splitlines()) if digest}
    # Scripts lie outside, and installers rewrite them.
    ours = [name for name in hashes if name.startswith(("fusefield/", "tinycudann"))]
    if not ours:
        return "not checked, as they are a clone's own"
    files = {name: Path(str(installed.locate_file(name))) for name in ours}
    removed = [name for name in ours if not files[name].is_file()]
    changed = [n for n in ours if n not in removed and not _has_hash(files[n], hashes[n])]
    findings = [
        f"{counted(len(names), 'file')} {fate} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        for names, fate in ((changed, "overwritten"), (removed, "removed"))
        if names
    ]
    if findings:
        raise TaskError(f"{' and '.join(findings)}: {_repair()}")
    return f"all {len(ours)} are as they were installed"


def check_tinycudann() -> str:
    if other := _tiny_cuda_nn():
        raise TaskError(f"tiny-cuda-nn {other.version} is installed too: {_repair()}")
    found = util.find_spec("tinycudann")
    if not (found and found.origin):
        raise TaskError(f"it cannot be imported: {_repair()}")
    folder = Path(found.origin).parent
    if folder.resolve().parent != _PACKAGES:
        raise TaskError(f"{folder} is imported instead of Fusefield's: remove it, or rename it")
    if _distribution("tinycudann"):
        return "is Fusefield's, and meets a requirement of that name"
    return "is Fusefield's; to meet a requirement of that name, install tinycudann-alias"


def _has_hash(file: Path, recorded: str) -> bool:
    algorithm, _, digest = recorded.partition("=")
    found = hashlib.new(algorithm, file.read_bytes()).digest()
    return base64.urlsafe_b64encode(found).rstrip(b"=").decode() == digest


def _distribution(name: str) -> metadata.Distribution | None:
    """A build leaves an .egg-info in the clone, which is no installation."""
    found = list(metadata.distributions(name=name))
    return next((each for each in found if each.read_text("RECORD")), found[0] if found else None)


def _tiny_cuda_nn() -> metadata.Distribution | None:
    found = metadata.distributions(name="tinycudann")
    return next((each for each in found if not each.version.endswith(_ALIAS_MARK)), None)


def _repair() -> str:
    first = "`pip uninstall tinycudann` and then " if _tiny_cuda_nn() else ""
    return f"run {first}`pip install --force-reinstall --no-deps {_source()}`"


def _source() -> str:
    """What Fusefield was installed from, as pip takes it."""
    installed = _distribution("fusefield")
    if not installed:
        return "."
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if "url" not in origin:
        return f"fusefield=={installed.version}"
    if repository := origin.get("vcs_info"):
        return f'"{repository["vcs"]}+{origin["url"]}@{repository["commit_id"]}"'
    url = urlsplit(origin["url"])
    place = url2pathname(url.path) if url.scheme == "file" else origin["url"]
    return f'{"-e " * origin.get("dir_info", {}).get("editable", False)}"{place}"'
