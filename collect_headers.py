"""Copies the CUTLASS and CCCL headers that our kernels include into third_party/.

They come from NVIDIA's wheels, at pinned releases. Those are no build requirements, because
nvidia-cutlass would bring SciPy and more along, which doubles the time that installing takes.
"""

import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
import warnings
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TARGET = ROOT / "third_party"

RELEASES = {"nvidia-cutlass": "4.2.0.0", "nvidia-cuda-cccl": "13.0.85"}
# For each wheel: the directories in it that #include searches, and what they are called here.
INCLUDE_PATHS = {
    "nvidia-cutlass": {"cutlass_library/source/include": "cutlass/include"},
    "nvidia-cuda-cccl": {
        "nvidia/cu13/include/cccl": "cccl/include/cccl",
        "nvidia/cu13/include": "cccl/include",
    },
}
NOTICE = """\
These headers are NVIDIA's, copied unchanged from {wheels}.
Each names its licence: BSD-3-Clause for CUTLASS, and Apache-2.0 WITH LLVM-exception for CCCL
(https://llvm.org/LICENSE.txt). The licence file of each wheel lies beside its headers.
"""

# Megabytes of further wgmma shapes, which only a macro that we never define brings in.
_UNUSED = re.compile(r"_ext\.hpp$")
_INCLUDE = re.compile(r'^\s*#\s*include\s*(?:[<"]([^>"]+)[>"]|CUDA_STD_HEADER\((\w+)\))', re.M)


def collect_headers() -> None:
    with tempfile.TemporaryDirectory() as directory:
        try:
            wheels = {name: _pinned_wheel(name, Path(directory)) for name in RELEASES}
        except LookupError as missing:
            # An offline build still gives everything but the matrix products built on CUTLASS.
            warnings.warn(f"{missing} Without it, only fused networks have kernels.", stacklevel=1)
        else:
            _copy_from(wheels)


def _copy_from(wheels: dict[str, metadata.Distribution]) -> None:
    directories = {
        Path(str(wheels[name].locate_file(inside))).resolve(): here
        for name, paths in INCLUDE_PATHS.items()
        for inside, here in paths.items()
    }
    # CCCL may share its directory with CUDA's own headers, which must match the user's NVRTC.
    owned = {Path(str(file.locate())).resolve() for w in wheels.values() for file in w.files or ()}
    files = {}
    for header in _included_files(list(directories), owned):
        directory = next(each for each in directories if header.is_relative_to(each))
        files[f"{directories[directory]}/{header.relative_to(directory)}"] = header.read_bytes()
    for name, wheel in wheels.items():
        (licence,) = (file for file in wheel.files or () if file.name.lower() == "license.txt")
        files[f"{name.rpartition('-')[2]}/LICENSE.txt"] = licence.read_binary()
    releases = " and ".join(f"{name} {wheel.version}" for name, wheel in wheels.items())
    files["NOTICE.txt"] = NOTICE.format(wheels=releases).encode()
    digest = hashlib.sha256(b"".join(files[name] for name in sorted(files)))
    files["fingerprint"] = digest.hexdigest().encode()

    if {path.relative_to(TARGET).as_posix(): path.read_bytes() for path in _collected()} == files:
        return
    shutil.rmtree(TARGET, ignore_errors=True)
    for name, contents in files.items():
        (TARGET / name).parent.mkdir(parents=True, exist_ok=True)
        (TARGET / name).write_bytes(contents)


def _collected() -> list[Path]:
    return [path for path in TARGET.rglob("*") if path.is_file()]


def _pinned_wheel(name: str, directory: Path) -> metadata.Distribution:
    """The installed one, or else a copy that pip fetches into `directory`."""
    for wheel in metadata.distributions(name=name):
        if wheel.version == RELEASES[name]:
            return wheel
    requirement = f"{name}=={RELEASES[name]}"
    options = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", "--retries=1"]
    command = [sys.executable, "-m", "pip", "install", *options, "--target", directory / name]
    subprocess.run([*command, requirement], check=False)
    for wheel in metadata.distributions(name=name, path=[str(directory / name)]):
        return wheel
    raise LookupError(
        f"Fusefield's build copies headers from {requirement}, which pip could not fetch."
        f" To build offline, run `pip install --no-deps {requirement}` first."
    )


def _included_files(directories: list[Path], owned: set[Path]) -> set[Path]:
    """All of `owned` that our sources include, directly or not, whatever `#if` says."""
    unread = [*ROOT.glob("include/**/*.cuh"), *ROOT.glob("src/kernels/*.cu")]
    found: set[Path] = set()
    while unread:
        file = unread.pop()
        beside = [file.parent] if file in found else []
        for name, standard in _INCLUDE.findall(file.read_text("utf-8", errors="replace")):
            places = (each / (name or f"cuda/std/{standard}") for each in beside + directories)
            header = next((place.resolve() for place in places if place.is_file()), None)
            if header in owned and header not in found and not _UNUSED.search(header.name):
                found.add(header)
                unread.append(header)
    return found


if __name__ == "__main__":
    collect_headers()
