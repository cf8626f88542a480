"""Compiles CUDA C++ to cubins. None of this needs a GPU.

`sm` is the compute capability that the cubin is for, and `arch` the one whose instructions the
source may use, which can be lower.
"""

import ctypes
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fusefield.base.system import keeping_thread_locale, n_usable_cores, path_for_c
from fusefield.cuda import cache, cutlass, nvrtc_library
from fusefield.cuda.headers import headers_of, headers_of_each
from fusefield.errors import KernelError

# By major compute capability, for the GPUs that came after the oldest NVRTC that serves.
_FIRST_RELEASE = {10: "12.8", 11: "13.0", 12: "12.8"}
_CUDA_HEADER = re.compile(r"#\s*include\s*<cuda_")


class _Compiled(NamedTuple):
    cubin: bytes
    log: str


def compile_cubin(source: str, sm: int, arch: int) -> bytes:
    return _compile(source, headers_of(source), sm, _options(arch)).cubin


def cached_cubin(source: str, sm: int, arch: int) -> bytes:
    """`compile_cubin` through the disk cache. A hit does not even load NVRTC."""
    headers, options = headers_of(source), _options(arch)
    key = _key(source, headers, sm, options)
    return cache.fetch(key, lambda: _compile(source, headers, sm, options).cubin)


def cached_cubins(sources: Sequence[str], sm: int, arch: int) -> list[bytes]:
    """`cached_cubin` of each source. Misses compile on as many threads as there are cores."""
    cubins = {
        source: cubin
        for source, headers in zip(sources, headers_of_each(sources), strict=True)
        if (cubin := cache.find(_key(source, headers, sm, _options(arch)))) is not None
    }
    missing = [source for source in sources if source not in cubins]
    with ThreadPoolExecutor(n_usable_cores()) as pool:
        try:
            compiled = pool.map(lambda source: cached_cubin(source, sm, arch), missing)
        except RuntimeError:  # a pool takes no work from a thread that outlives the main one
            compiled = (cached_cubin(source, sm, arch) for source in missing)
        cubins.update(zip(missing, compiled, strict=True))
    return [cubins[source] for source in sources]


def ptxas_report(source: str, sm: int, arch: int) -> str:
    """Registers, spills and warnings, such as that wgmma instructions were serialised."""
    return _compile(source, headers_of(source), sm, [*_options(arch), "--ptxas-options=-v"]).log


def _key(source: str, headers: dict[str, str], sm: int, options: list[str]) -> str:
    libraries = [nvrtc_library.fingerprint()]
    if cutlass.is_used_by([source, *headers.values()]):
        libraries.append(cutlass.fingerprint())
    return cache.key_of([source, headers, sm, options, *libraries])


def _options(arch: int) -> list[str]:
    # Without -default-device, NVRTC takes a generic lambda in a template for host code.
    return ["-std=c++17", "-default-device", f"-DFUSEFIELD_ARCH={arch}"]


def _compile(source: str, headers: dict[str, str], sm: int, options: list[str]) -> _Compiled:
    nvrtc = nvrtc_library.load()
    target = _target(sm, _supported_by(nvrtc))
    options = [*options, f"--gpu-architecture={target}"]
    if nvrtc_library.release() >= (12, 9):
        options.append("--no-cache")  # its own cache would start the driver and duplicate ours
    words = [option.encode() for option in options]
    words += map(_include_option, _include_path([source, *headers.values()]))

    program = ctypes.c_void_p()
    texts, names = (
        _c_strings([each.encode() for each in strings]) for strings in (headers.values(), headers)
    )
    status = nvrtc.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"entry.cu", len(headers), texts, names
    )
    _check(nvrtc, status)
    try:
        with keeping_thread_locale():
            status = nvrtc.nvrtcCompileProgram(program, len(words), _c_strings(words))
        log = _output(nvrtc, program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        _check(nvrtc, status, f" for {target}\n{log}\nThe source was:\n{source}")
        return _Compiled(_output(nvrtc, program, "CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def _include_path(texts: list[str]) -> list[Path]:
    if cutlass.is_used_by(texts):
        return cutlass.include_directories()
    return [nvrtc_library.runtime_headers()] if any(map(_CUDA_HEADER.search, texts)) else []


def _include_option(folder: Path) -> bytes:
    try:
        return b"--include-path=" + path_for_c(folder)
    except UnicodeEncodeError:
        raise KernelError(
            f"NVRTC cannot open {folder}, whose name this system's code page cannot spell: put"
            " the Python environment into a folder with a plain name"
        ) from None


def _supported_by(nvrtc: ctypes.CDLL) -> list[int]:
    count = ctypes.c_int()
    _check(nvrtc, nvrtc.nvrtcGetNumSupportedArchs(ctypes.byref(count)))
    supported = (ctypes.c_int * count.value)()
    _check(nvrtc, nvrtc.nvrtcGetSupportedArchs(supported))
    return list(supported)


def _target(sm: int, supported: list[int]) -> str:
    if sm in supported:
        return "sm_90a" if sm == 90 else f"sm_{sm}"  # wgmma needs the suffix
    # A cubin also runs on the later members of its family, which NVRTC may be too old to know.
    if sm >= 100 and (eldest := sm // 10 * 10) in supported:
        return f"sm_{eldest}"
    first = _FIRST_RELEASE.get(sm // 10)
    wanted = f"CUDA {first} or newer" if first else "a CUDA release that supports this GPU"
    raise KernelError(
        f"NVRTC {nvrtc_library.dotted(nvrtc_library.release())} at {nvrtc_library.path()} cannot"
        f" compile for compute capability {sm / 10}: install a PyTorch built for {wanted}"
    )


def _output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, name: str) -> bytes:
    size = ctypes.c_size_t()
    _check(nvrtc, getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size)))
    buffer = ctypes.create_string_buffer(size.value)
    _check(nvrtc, getattr(nvrtc, f"nvrtcGet{name}")(program, buffer))
    return buffer.raw


def _check(nvrtc: ctypes.CDLL, status: int, details: str = "") -> None:
    if status != 0:
        reason = nvrtc.nvrtcGetErrorString(status).decode()
        raise KernelError(f"cannot compile a kernel: {reason}{details}")


def _c_strings(strings: list[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(strings))(*strings)
