"""What differs between operating systems. src/native/system.h does the same for C++."""

import contextlib
import ctypes
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class CudaFiles(NamedTuple):
    """What NVIDIA's files are called, and where they lie."""

    driver: str
    nvrtc: str  # a regular expression for the name, whose group is the major release
    builtins: str  # and one for NVRTC's companion, whose groups are the major and minor release
    folders: tuple[str, ...]  # of libraries, within a wheel or a toolkit
    prefix: str  # where conda puts packages, within its environment
    library_path: str  # the variable that lists further folders of libraries
    toolkit: str  # and the one that names the CUDA toolkit


_LINUX = CudaFiles(
    driver="libcuda.so.1",
    # PyTorch's self-contained wheels put a hash into the names of the libraries that they bundle.
    nvrtc=r"libnvrtc(?:-[0-9a-f]{8})?\.so\.(\d\d)",
    builtins=r"libnvrtc-builtins(?:-[0-9a-f]{8})?\.so(?:\.(\d\d)\.(\d+))?",
    folders=("lib", "lib64"),
    prefix="",
    library_path="LD_LIBRARY_PATH",
    toolkit="CUDA_HOME",
)
_WINDOWS = CudaFiles(
    driver="nvcuda.dll",
    nvrtc=r"nvrtc64_(\d\d)0_0\.dll",
    builtins=r"nvrtc-builtins64_(\d\d)(\d+)\.dll",
    folders=("bin", "bin/x86_64", "bin/x64"),
    prefix="Library",
    library_path="PATH",
    toolkit="CUDA_PATH",
)
CUDA_FILES = _WINDOWS if sys.platform == "win32" else _LINUX
HAS_CUDA = sys.platform != "darwin"

# With the last three, batch systems say that time is up.
_SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK", "SIGUSR1", "SIGUSR2", "SIGXCPU"
STOPPING_SIGNALS = [getattr(signal, name) for name in _SIGNAL_NAMES if hasattr(signal, name)]


def n_usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_bytes() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the total
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return int(status[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def path_for_c(path: Path) -> bytes:
    """What a C library's `fopen` takes for an existing `path`. Windows may have no such name."""
    if sys.platform == "win32":
        with contextlib.suppress(UnicodeEncodeError):
            return str(path).encode("mbcs")
        short = ctypes.create_unicode_buffer(2**15)
        ctypes.windll.kernel32.GetShortPathNameW(str(path), short, len(short))
        return (short.value or str(path)).encode("mbcs")
    return os.fsencode(path)


def is_reserved(name: str) -> bool:
    """Whether a file's name stands for a device."""
    devices = r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?"
    return sys.platform == "win32" and bool(re.fullmatch(devices, name))


def sync(path: Path) -> None:
    """Waits until a file or folder is on the disk. Windows refuses a folder, with an OSError."""
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locking(path: Path) -> Iterator[None]:
    """Locks a file or folder that exists, until the block or the process ends.

    Raises BlockingIOError if it is locked already, and another OSError where there are no locks.
    """
    if sys.platform == "win32":
        import filelock

        lock = filelock.FileLock(path / ".fusefield-lock" if path.is_dir() else path)
        try:
            held = lock.acquire(timeout=0)
        except filelock.Timeout:
            raise BlockingIOError(f"{path} is locked") from None
        with held:
            yield
    else:
        import fcntl

        # NFS locks only what is open for writing.
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def keeping_thread_locale() -> Iterator[None]:
    """NVRTC before 12.6 leaves its thread in the C locale, where `open` reads only ASCII."""
    if sys.platform != "linux":
        yield
        return
    uselocale = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("uselocale", ctypes.CDLL(None)))
    before = uselocale(None)
    try:
        yield
    finally:
        uselocale(before)
