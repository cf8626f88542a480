"""Finds and opens NVRTC, and finds CUDA's headers of a release that suits it."""

import ctypes
import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from fusefield.base.system import CUDA_FILES
from fusefield.errors import KernelError

Release = tuple[int, int]
FIRST_WITH_FLOAT8_ON_ADA: Release = (12, 4)

OLDEST_RELEASE = (12, 1)
HOW_TO_INSTALL = 'run `pip install "fusefield[nvrtc]"`'

_FIRST_FOR_BLACKWELL = (12, 8)
# Under site-packages, for CUDA 13 on and for CUDA 12.
_NVRTC_WHEELS = ("nvidia/cu[0-9]*", "nvidia/cuda_nvrtc")
_RUNTIME_WHEELS = ("nvidia/cu[0-9]*", "nvidia/cuda_runtime")
_RUNTIME_RELEASE = re.compile(rb"#\s*define\s+CUDART_VERSION\s+(\d+)")


@functools.cache
def path() -> Path:
    """The first library that is found, unless a later one has headers to match and it has none.

    Only names are read, because a process whose kernels are all cached need not load NVRTC.
    """
    found = sorted(_libraries(), key=lambda each: each[1] < OLDEST_RELEASE)
    if not found:
        raise KernelError(f"cannot find NVRTC, which compiles the GPU kernels: {HOW_TO_INSTALL}")
    first, its_release = found[0]
    oldest = min(its_release, _FIRST_FOR_BLACKWELL)  # another must know the same GPUs
    for library, release in found:
        if release >= oldest and any(_suit(release, each) for _, each in _header_folders(library)):
            return library
    return first


@functools.cache
def fingerprint() -> str:
    """Tells builds apart without loading one: the first page holds a build ID or a time stamp."""
    with path().open("rb") as file:
        return f"{path().stat().st_size}-{hashlib.sha256(file.read(4096)).hexdigest()}"


@functools.cache
def load() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path()))
        found = version_of(library)
        # NVRTC opens this one by its bare name, which finds nothing in a wheel unless it is loaded.
        builtins = _builtins_in(path().parent)
        if companion := builtins.get(found) or builtins.get(None):
            ctypes.CDLL(str(companion))
    except OSError as error:
        raise KernelError(f"cannot load NVRTC ({error}): {HOW_TO_INSTALL}") from None
    if found < OLDEST_RELEASE:
        raise KernelError(
            f"NVRTC at {path()} is release {dotted(found)}, but the kernels need"
            f" {dotted(OLDEST_RELEASE)}: {HOW_TO_INSTALL}"
        )
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def release() -> Release:
    return version_of(load())


def runtime_headers() -> Path:
    """The folder of cuda_fp16.h and its like, which CUTLASS's headers include."""
    folders = list(_header_folders(path()))
    for folder, found in folders:
        if _suit(release(), found):
            return folder
    others = "".join(f"; those in {each} are of {dotted(found)}" for each, found in folders[:1])
    raise KernelError(
        f"cannot find cuda_fp16.h and CUDA's other headers for NVRTC {dotted(release())} at"
        f" {path()}{others}: {HOW_TO_INSTALL}"
    )


def version_of(library: ctypes.CDLL) -> Release:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def dotted(release: Release) -> str:
    return "{}.{}".format(*release)


def _suit(nvrtc: Release, headers: Release) -> bool:
    """With an NVRTC for Blackwell, CCCL names types that older headers lack."""
    return nvrtc[0] == headers[0] and not headers < _FIRST_FOR_BLACKWELL <= nvrtc


def _libraries() -> Iterator[tuple[Path, Release]]:
    """Those of PyTorch's own CUDA release, whose cubins the driver is sure to accept, then older.

    A PyTorch for CUDA 11 needs NVRTC 12 too. Any release serves one without CUDA, which can only
    compile.
    """
    if torch.version.cuda:
        own = max(int(torch.version.cuda.partition(".")[0]), OLDEST_RELEASE[0])
        preferences = [[major] for major in range(own, OLDEST_RELEASE[0] - 1, -1)]
    else:
        preferences = [list(range(OLDEST_RELEASE[0], 100))]
    for majors in preferences:
        for folder in _library_folders():
            for library, name in _files_like(CUDA_FILES.nvrtc, folder):
                if (major := int(name[1])) in majors:
                    known = [each for each in _builtins_in(folder) if each and each[0] == major]
                    yield library, max(known, default=max((major, 0), OLDEST_RELEASE))


def _builtins_in(folder: Path) -> dict[Release | None, Path]:
    """Their names tell the minor release, which NVRTC's own does not."""
    return {
        (int(name[1]), int(name[2])) if name[1] else None: file
        for file, name in _files_like(CUDA_FILES.builtins, folder)
    }


def _files_like(pattern: str, folder: Path) -> list[tuple[Path, re.Match[str]]]:
    try:
        files = sorted(folder.glob("*nvrtc*"), reverse=True)
    except OSError:  # such as another user's folder on the library path
        return []
    return [(file, name) for file in files if (name := re.fullmatch(pattern, file.name))]


def _library_folders() -> Iterator[Path]:
    """NVIDIA's wheels, PyTorch's own copy, and what a conda or source build of it would use."""

    def within(*roots: Path) -> list[Path]:
        return [root / folder for root in roots for folder in CUDA_FILES.folders]

    yield from within(*_wheels(_NVRTC_WHEELS))
    yield Path(torch.__file__).parent / "lib"
    yield from within(Path(sys.prefix, CUDA_FILES.prefix))
    yield from map(Path, filter(None, os.getenv(CUDA_FILES.library_path, "").split(os.pathsep)))
    yield from within(_toolkit())


def _header_folders(library: Path) -> Iterator[tuple[Path, Release]]:
    """Those that were installed with `library` come first."""
    home = library.parent.parent
    if home.name == "bin":
        home = home.parent
    roots = [home, home.parent / "cuda_runtime", *_wheels(_RUNTIME_WHEELS)]
    for root in [*roots, Path(sys.prefix, CUDA_FILES.prefix), _toolkit()]:
        try:
            for folder in [root / "include", *sorted(root.glob("targets/*/include"))]:
                if (folder / "cuda_fp16.h").is_file():
                    text = (folder / "cuda_runtime_api.h").read_bytes()
                    if number := _RUNTIME_RELEASE.search(text):
                        yield folder, divmod(int(number[1]) // 10, 100)
        except OSError:
            continue


def _wheels(layouts: tuple[str, ...]) -> Iterator[Path]:
    """Those beside PyTorch come first."""
    for site in (Path(torch.__file__).parents[1], *map(Path, sys.path)):
        for layout in layouts:
            yield from sorted(site.absolute().glob(layout), reverse=True)


def _toolkit() -> Path:
    return Path(os.getenv(CUDA_FILES.toolkit) or "/usr/local/cuda")
