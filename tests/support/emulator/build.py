"""Compiles kernels and the runtime into shared libraries, cached on disk by their contents."""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

from fusefield.cuda import cache, cutlass
from fusefield.cuda.headers import SEARCH_PATH, headers_of
from fusefield.errors import KernelError

INCLUDE_DIR = Path(__file__).parent / "include"
RUNTIME_DIR = Path(__file__).parent / "runtime"

FLAGS = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
# A fortified longjmp refuses to switch stacks.
RUNTIME_FLAGS = ["-O2", "-Wall", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition"]
KERNEL_FLAGS = [
    "-Og",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-Werror=return-type",
    "-Wno-invalid-offsetof",
    "-fsanitize=alignment,bounds-strict,integer-divide-by-zero",
]


@functools.cache
def runtime():
    source = "".join(f'#include "{path.name}"\n' for path in sorted(RUNTIME_DIR.glob("*.cpp")))
    library = _load(source, [RUNTIME_DIR, INCLUDE_DIR], RUNTIME_FLAGS, ctypes.RTLD_GLOBAL)
    library.launch.argtypes = [ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_uint] * 4]
    library.launch.restype = ctypes.c_char_p
    return library


@functools.cache
def kernel(source, name, arch):
    """The entry point `name` of `source`, taking a pointer to its arguments. Needs `runtime()`."""
    search_path = [INCLUDE_DIR, *SEARCH_PATH]
    if cutlass.is_used_by(headers_of(source, search_path).values()):
        source = f'#include "cute.h"\n{source}'
    source = (
        f'#include "prelude.h"\n{source}'
        'extern "C" __attribute__((visibility("default")))\n'
        f"void emulated_entry(const fusefield::Kernel::Args* args) {{ {name}(*args); }}\n"
    )
    flags = [*KERNEL_FLAGS, f"-DFUSEFIELD_ARCH={arch}"]
    if int(_compiler_version().split(".")[0]) >= 12:
        flags.append("-ftrivial-auto-var-init=pattern")  # an unset float is -1.7e38, not luck
    return _load(source, search_path, flags, ctypes.RTLD_LOCAL).emulated_entry


def _load(source, search_path, flags, mode):
    headers, flags = headers_of(source, search_path), FLAGS + flags
    key = cache.key_of([source, headers, flags, _compiler_version(), os.uname().machine])
    binary = cache.fetch(key, lambda: _compile(source, headers, flags))
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"{key}.so")
        path.write_bytes(binary)
        return ctypes.CDLL(str(path), mode)


def _compile(source, headers, flags):
    # Compiling copies keeps a header that is edited meanwhile from entering the cache unnoticed.
    # CuTe's headers are empty, as include/cute.h stands in for them.
    of_cute = dict.fromkeys(re.findall(r"#include <(cute/.*)>", "".join(headers.values())), "")
    with tempfile.TemporaryDirectory() as directory:
        for name, text in {**headers, **of_cute, "entry.cpp": source}.items():
            Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
            Path(directory, name).write_text(text, encoding="utf-8")
        _gxx(*flags, "-I.", "-c", "entry.cpp", cwd=directory)
        # Linking without -fsanitize leaves the checks' handlers to our runtime.
        _gxx("-shared", "entry.o", "-o", "entry.so", cwd=directory)
        return Path(directory, "entry.so").read_bytes()


@functools.cache
def _compiler_version():
    return _gxx("-dumpfullversion")


def _gxx(*arguments, cwd=None):
    done = subprocess.run(["g++", *arguments], cwd=cwd, capture_output=True, text=True)
    if done.returncode != 0:
        raise KernelError(f"cannot compile a kernel for the emulator:\n{done.stderr}")
    return done.stdout
