"""Builds the native extension with ninja, and puts the kernels' sources into the wheel.

With FUSEFIELD_WINDOWS_PYTHON, the folder of a Python for Windows, it builds for that with MinGW.
"""

import os
import runpy
import shlex
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

RESOURCES = ("include", "src/kernels", "data", "third_party")

# The CPU back end compiles some device headers. Its twins of those with PTX come first.
SHARED_HEADERS = ("src/native/cpu/twins", "include")
# These let loops vectorise without changing what they compute.
LOOP_FLAGS = "-O3 -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off"

# The project's directory is not on the path in an isolated build.
HEADERS = runpy.run_path("collect_headers.py")
SYSTEM = runpy.run_path("bindings/fusefield/base/system.py")

NINJA_RULES = """\
rule compile
  command = $cxx $tuning $cxxflags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = $cxx -shared $in -o $out $ldflags -pthread
"""


@dataclass(frozen=True)
class Target:
    compiler: str
    how_to_install: str
    python_headers: str
    compile_flags: list[str]
    link_flags: list[str]
    licences: str = ""  # of the run-time libraries that are linked in
    python_tag: str | None = None  # of another Python than the one that builds


def windows_target(home: Path, is_foreign: bool) -> Target:
    library = next(home.glob("python3[0-9]*[0-9].dll"), None)
    if library is None:
        raise SystemExit(f"{home} holds no Python for Windows: there is no python3XY.dll in it.")
    return Target(
        "x86_64-w64-mingw32-g++-posix" if is_foreign else "g++",
        "Install Fusefield's wheel, or MinGW-w64's g++ (Debian: g++-mingw-w64-x86-64-posix)",
        str(home / "include"),
        # GCC spills AVX registers as if Windows aligned the stack to 32 bytes, which it does not.
        ["-D_USE_MATH_DEFINES", "-DMS_WIN64", "-Wa,-muse-unaligned-vector-move"],
        ["-static", "-s", str(library)],
        " AND MIT AND ZPL-2.1",
        library.stem.replace("python", "cp") if is_foreign else None,
    )


def choose_target() -> Target:
    if home := os.environ.get("FUSEFIELD_WINDOWS_PYTHON"):
        return windows_target(Path(home).resolve(), is_foreign=True)
    if sys.platform == "win32":
        return windows_target(Path(sys.base_prefix), is_foreign=False)
    headers, flags = sysconfig.get_path("include"), ["-fPIC", "-fvisibility=hidden"]
    if sys.platform == "darwin":
        lazily = ["-undefined", "dynamic_lookup"]  # Python's own symbols
        return Target("c++", "Run xcode-select --install", headers, flags, lazily)
    advice = "Install g++ (Debian and Ubuntu: apt install g++)"
    return Target("c++", advice, headers, flags, ["-ldl"])


TARGET = choose_target()


def ninja_path(path: str | Path) -> str:
    return str(Path(path).resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def words_in(variable: str) -> list[str]:
    text = os.environ.get(variable, "")
    return shlex.split(text.replace("\\", "/") if sys.platform == "win32" else text)


def ninja_file(sources: list[str]) -> str:
    compiler = words_in("CXX") or [TARGET.compiler]
    if not shutil.which(compiler[0]):
        raise SystemExit(
            f"Fusefield needs a C++ compiler, and {compiler[0]} was not found. "
            f"{TARGET.how_to_install}, or name another compiler in CXX."
        )
    flags = ["-std=c++17", "-Wall", "-Wextra", *TARGET.compile_flags]
    flags += [f"-I{Path(directory).resolve()}" for directory in SHARED_HEADERS]
    flags += ["-Wno-unknown-pragmas", "-pthread"]
    for directory in (pybind11.get_include(), TARGET.python_headers):
        flags += ["-isystem", directory]
    variables = {
        "cxx": compiler,
        "cxxflags": flags + words_in("CXXFLAGS"),
        "ldflags": words_in("LDFLAGS") + TARGET.link_flags,
    }
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    # The slowest to compile goes first.
    paths = sorted(map(Path, sources), key=lambda path: path.stem != "module")
    objects = {f"{path.parent.name}_{path.stem}.o": path for path in paths}
    lines = [
        *(f"{name} = {join(words).replace('$', '$$')}" for name, words in variables.items()),
        NINJA_RULES,
        *(
            f"build {target}: compile {ninja_path(path)}\n"
            f"  tuning = {LOOP_FLAGS if path.parent.name == 'cpu' else '-Os'}"
            for target, path in objects.items()
        ),
        f"build extension.so: link {' '.join(objects)}",
    ]
    return "\n".join(lines) + "\n"


class BuildWithNinja(build_ext):
    def get_ext_filename(self, name: str) -> str:
        if TARGET.python_tag:
            return f"{name.replace('.', os.sep)}.{TARGET.python_tag}-win_amd64.pyd"
        return super().get_ext_filename(name)

    def build_extension(self, extension: Extension) -> None:
        HEADERS["collect_headers"]()  # editable and in-place builds use them where they are
        directory = Path(self.build_temp)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "build.ninja").write_text(ninja_file(extension.sources), encoding="utf-8")
        program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
        # With more jobs than cores, the slowest file would end long after the others.
        subprocess.run([program, "-C", directory, f"-j{SYSTEM['n_usable_cores']()}"], check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running program may have it mapped
        shutil.copy(directory / "extension.so", target)


class BuildWithResources(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        HEADERS["collect_headers"]()
        bundle = Path(self.build_lib, "fusefield", "_resources")
        shutil.rmtree(bundle, ignore_errors=True)
        for name in filter(os.path.isdir, RESOURCES):
            shutil.copytree(name, bundle / name)


class SdistWithHeaders(sdist):
    def run(self) -> None:
        HEADERS["collect_headers"]()
        super().run()


commands = {
    "build_ext": BuildWithNinja,
    "build_py": BuildWithResources,
    "sdist": SdistWithHeaders,
}
options = {}
if TARGET.python_tag:
    from setuptools.command.bdist_wheel import bdist_wheel

    class WindowsWheel(bdist_wheel):
        def get_tag(self) -> tuple[str, str, str]:
            return TARGET.python_tag, TARGET.python_tag, "win_amd64"

    commands["bdist_wheel"] = WindowsWheel
    options["build"] = {"build_base": f"build/{TARGET.python_tag}-win_amd64"}

setup(
    # No spelling in pyproject.toml suits both old and new setuptools.
    license=f"Apache-2.0 AND BSD-3-Clause AND Apache-2.0 WITH LLVM-exception{TARGET.licences}",
    setup_requires=HEADERS["requirements"](),
    ext_modules=[
        Extension(
            "fusefield._native",
            sorted(path.as_posix() for path in Path("src/native").rglob("*.cpp")),
        )
    ],
    cmdclass=commands,
    options=options,
)
