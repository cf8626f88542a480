"""Copies the CUTLASS and CCCL headers that our kernels include into third_party/.

They come from NVIDIA's wheels. Those are build requirements, so the installer fetches them with
the user's own settings, but only while third_party/ is not whole. An sdist carries that folder.
"""

import hashlib
import re
import shutil
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TARGET = ROOT / "third_party"

RELEASES = {"nvidia-cutlass": "4.2.0.0", "nvidia-cuda-cccl": "13.0.85"}
REQUIREMENTS = [f"{name}=={release}" for name, release in RELEASES.items()]
# What `_digest` gives for the headers of those releases.
SHA256 = "5775c4c5072363a5bd2567b9cbb70e67b0dd4130da86dd77b88172a0a09c2108"
# For each wheel: the directories in it that #include searches, and what they are called here.
INCLUDE_PATHS = {
    "nvidia-cutlass": {"cutlass_library/source/include": "cutlass/include"},
    "nvidia-cuda-cccl": {
        "nvidia/cu13/include/cccl": "cccl/include/cccl",
        "nvidia/cu13/include": "cccl/include",
    },
}
_FINGERPRINT = "fingerprint"  # holds SHA256, and stands for the headers in the kernels' cache keys

# Megabytes of further wgmma shapes, which only a macro that we never define brings in.
_UNUSED = re.compile(r"_ext\.hpp$")
_INCLUDE = re.compile(r'^\s*#\s*include\s*(?:[<"]([^>"]+)[>"]|CUDA_STD_HEADER\((\w+)\))', re.M)


def requirements() -> list[str]:
    """What must be installed for `collect_headers`."""
    return [] if _is_done() else REQUIREMENTS


def collect_headers() -> None:
    if _is_done():
        return
    files = _headers_in({name: _pinned_wheel(name) for name in RELEASES})
    if (digest := _digest(files)) != SHA256:
        raise SystemExit(
            f"The headers in {' and '.join(REQUIREMENTS)} have the SHA-256 {digest}, and not the"
            " one in collect_headers.py. Fetch those wheels again, past any cache or mirror. If"
            " you have changed which of them the kernels include, put the new value there."
        )
    shutil.rmtree(TARGET, ignore_errors=True)
    for name, contents in {**files, _FINGERPRINT: digest.encode()}.items():
        (TARGET / name).parent.mkdir(parents=True, exist_ok=True)
        (TARGET / name).write_bytes(contents)


def _is_done() -> bool:
    if sys.platform == "darwin":  # which has neither CUDA nor those wheels
        return True
    paths = filter(Path.is_file, TARGET.rglob("*"))
    files = {path.relative_to(TARGET).as_posix(): path.read_bytes() for path in paths}
    return files.pop(_FINGERPRINT, None) == SHA256.encode() and _digest(files) == SHA256


def _digest(files: dict[str, bytes]) -> str:
    """Also covers what our sources ask for, so that a copy without a new #include is not whole."""
    included = {name for file in _our_sources() for name in _includes_of(file)}
    asked = sorted(name for name in included if name.startswith(("cute/", "cutlass/", "cuda/")))
    found = [f"{name} {hashlib.sha256(files[name]).hexdigest()}" for name in sorted(files)]
    return hashlib.sha256("\n".join(asked + found).encode()).hexdigest()


def _pinned_wheel(name: str) -> metadata.Distribution:
    for wheel in metadata.distributions(name=name):
        if wheel.version == RELEASES[name]:
            return wheel
    raise SystemExit(
        f"Fusefield's build copies headers from {name}=={RELEASES[name]}, which is not installed."
        f" Run `pip install --no-deps {' '.join(REQUIREMENTS)}` first, or install from Fusefield's"
        " wheel or sdist, which hold those headers."
    )


def _headers_in(wheels: dict[str, metadata.Distribution]) -> dict[str, bytes]:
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
        name = f"{directories[directory]}/{header.relative_to(directory).as_posix()}"
        files[name] = header.read_bytes()
    return files


def _included_files(directories: list[Path], owned: set[Path]) -> set[Path]:
    """All of `owned` that our sources include, directly or not, whatever `#if` says."""
    unread = _our_sources()
    found: set[Path] = set()
    while unread:
        file = unread.pop()
        beside = [file.parent] if file in found else []
        for name in _includes_of(file):
            places = (each / name for each in beside + directories)
            header = next((place.resolve() for place in places if place.is_file()), None)
            if header in owned and header not in found and not _UNUSED.search(header.name):
                found.add(header)
                unread.append(header)
    return found


def _our_sources() -> list[Path]:
    return [*ROOT.glob("include/**/*.cuh"), *ROOT.glob("src/kernels/*.cu")]


def _includes_of(file: Path) -> list[str]:
    lines = _INCLUDE.findall(file.read_text("utf-8", errors="replace"))
    return [name or f"cuda/std/{standard}" for name, standard in lines]


if __name__ == "__main__":
    collect_headers()
