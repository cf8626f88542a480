"""Finding NVRTC and headers to match, in the layouts that installers leave."""

import sys

import pytest
import torch

from fusefield.base import system
from fusefield.cuda import nvrtc, nvrtc_library
from fusefield.errors import KernelError

EXTRA = r'pip install "fusefield\[nvrtc\]"'


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the given files all that can be found. An include folder is a pair with its release."""
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "site" / "torch" / "__init__.py"))
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "env"))
    for name in ("path", "load"):
        monkeypatch.setattr(nvrtc_library, name, getattr(nvrtc_library, name).__wrapped__)

    def install(cuda, *parts):
        is_windows = any(".dll" in each for each in parts)
        names = system._WINDOWS if is_windows else system._LINUX
        monkeypatch.setattr(nvrtc_library, "CUDA_FILES", names)
        monkeypatch.setenv(names.toolkit, str(tmp_path / "toolkit"))
        monkeypatch.setenv(names.library_path, "")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        for part in parts:
            folder, *files = part.split()
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            if folder.endswith("include"):
                text = f"#define CUDART_VERSION  {files[0]}\n"
                (tmp_path / folder / "cuda_runtime_api.h").write_text(text)
                files = ["cuda_fp16.h"]
            for name in files:
                (tmp_path / folder / name).touch()

    return install


def linux(folder, release):
    return f"{folder} libnvrtc.so.{release[:2]} libnvrtc-builtins.so.{release}"


def windows(folder, release):
    major, minor = release.split(".")
    return f"{folder} nvrtc64_{major}0_0.dll nvrtc-builtins64_{major}{minor}.dll"


WHEEL_12, HEADERS_12 = "site/nvidia/cuda_nvrtc/lib", "site/nvidia/cuda_runtime/include"
PAIR_12 = linux(WHEEL_12, "12.9"), f"{HEADERS_12} 12090"
PAIR_13 = linux("site/nvidia/cu13/lib", "13.0"), "site/nvidia/cu13/include 13000"
TOOLKIT = linux("toolkit/lib64", "12.4"), "toolkit/include 12040"
HASHED = "site/torch/lib libnvrtc-b51b459d.so.12 libnvrtc-builtins.so.12.1"
CUDA_11 = f"{WHEEL_12} libnvrtc.so.11.2 libnvrtc-builtins.so.11.8"
WINDOWS_PAIR = windows("site/nvidia/cuda_nvrtc/bin", "12.9"), f"{HEADERS_12} 12090"

# PyTorch's CUDA release, the library and headers to be chosen, and what else is installed.
LAYOUTS = {
    "wheels for CUDA 12": ("12.9", *PAIR_12, [*PAIR_13, *TOOLKIT]),
    "wheels for CUDA 13": ("13.0", *PAIR_13, [*PAIR_12, *TOOLKIT]),
    "no CUDA": (None, *PAIR_13, PAIR_12),
    "no CUDA and the extra": (None, *PAIR_12, []),
    "CUDA 11 and the extra": ("11.8", *PAIR_12, [CUDA_11]),
    "a toolkit": ("12.4", *TOOLKIT, PAIR_13),
    "a hashed name": ("12.1", HASHED, TOOLKIT[1], TOOLKIT[:1]),
    "conda": ("12.9", linux("env/lib", "12.9"), "env/targets/x86_64-linux/include 12090", TOOLKIT),
    "conda and pip's headers": ("12.9", linux("env/lib", "12.9"), PAIR_12[1], []),
    "conda for CUDA 13 and the extra": ("13.0", *PAIR_12, [linux("env/lib", "13.0")]),
    "conda for CUDA 12.0": ("12.0", *TOOLKIT, [linux("env/lib", "12.0")]),
    "Windows and the extra": ("13.0", *WINDOWS_PAIR, [windows("site/torch/lib", "13.0")]),
    "Windows and a toolkit": (
        "12.8",
        windows("site/torch/lib", "12.8"),
        "toolkit/include 12080",
        [],
    ),
    "Windows wheels": (None, windows("site/nvidia/cu13/bin/x86_64", "13.0"), PAIR_13[1], []),
    "Windows conda": ("12.9", windows("env/Library/bin", "12.9"), "env/Library/include 12090", []),
}


def pretend_release_of(library, monkeypatch):
    digits = "".join(filter(str.isdigit, library.split()[-1].replace("builtins64", "")))
    monkeypatch.setattr(nvrtc_library, "release", lambda: (int(digits[:2]), int(digits[2:])))


@pytest.mark.parametrize(("cuda", "library", "headers", "others"), LAYOUTS.values(), ids=LAYOUTS)
def test_what_is_chosen(install, tmp_path, monkeypatch, cuda, library, headers, others):
    install(cuda, library, headers, *others)
    pretend_release_of(library, monkeypatch)
    assert nvrtc_library.path() == tmp_path.joinpath(*library.split()[:2])
    assert nvrtc_library.runtime_headers() == tmp_path / headers.split()[0]


@pytest.mark.parametrize(
    ("library", "others", "found"),
    [
        (linux("env/lib", "12.9"), [], ":"),
        (PAIR_12[0], [f"{HEADERS_12} 12040"], "; those in .* are of 12.4:"),
        # That toolkit's own NVRTC would refuse GPUs which PyTorch's serves.
        (linux("site/torch/lib", "12.9"), TOOLKIT, "; those in .* are of 12.4:"),
        (PAIR_12[0], PAIR_13[1:], "; those in .* are of 13.0:"),
    ],
)
def test_headers_that_do_not_match_are_refused(install, monkeypatch, library, others, found):
    install("12.9", library, *others)
    pretend_release_of(library, monkeypatch)
    assert nvrtc_library.path().parent.as_posix().endswith(library.split()[0])
    with pytest.raises(KernelError, match=f"cuda_fp16.h .* NVRTC 12.9 at .*12{found} run `{EXTRA}"):
        nvrtc_library.runtime_headers()


@pytest.mark.parametrize(
    ("cuda", "installed", "message"),
    [
        ("12.8", PAIR_13, "cannot find NVRTC"),
        ("11.8", [CUDA_11], "cannot find NVRTC"),
        ("13.0", [], "cannot find NVRTC"),
        ("13.0", PAIR_13, "cannot load NVRTC"),
    ],
)
def test_a_missing_nvrtc_names_the_extra(install, cuda, installed, message):
    install(cuda, *installed)
    with pytest.raises(KernelError, match=f"{message}.*{EXTRA}"):
        nvrtc.compile_cubin("", 80, 80)
