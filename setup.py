"""Builds the native extension with ninja, and puts the kernels' sources into the wheel."""

import functools
import os
import runpy
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

RESOURCES = ("include", "src/kernels", "data", "third_party")

# The CPU back end compiles some device headers. Its twins of those with PTX come first.
SHARED_HEADERS = ("src/native/cpu/twins", "include")
# These let loops vectorise without changing what they compute.
LOOP_FLAGS = "-O3 -fopenmp-simd -fno-math-errno -fno-trapping-math -ffp-contract=off"

# The project's directory is not on the path in an isolated build.
collect_headers = functools.cache(runpy.run_path("collect_headers.py")["collect_headers"])

NINJA_RULES = """\
rule compile
  command = $cxx $tuning $cxxflags -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = $cxx -shared $in -o $out $ldflags -ldl -pthread
"""


def ninja_path(path: str | Path) -> str:
    return str(Path(path).resolve()).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def ninja_file(sources: list[str]) -> str:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        raise SystemExit(
            f"Fusefield needs a C++ compiler, and {compiler[0]} was not found. "
            "Install g++ (Debian and Ubuntu: apt install g++), or name another in CXX."
        )
    flags = ["-std=c++17", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden"]
    flags += [f"-I{Path(directory).resolve()}" for directory in SHARED_HEADERS]
    flags += ["-Wno-unknown-pragmas", "-pthread"]
    for directory in (pybind11.get_include(), sysconfig.get_path("include")):
        flags += ["-isystem", directory]
    variables = {
        "cxx": compiler,
        "cxxflags": flags + shlex.split(os.environ.get("CXXFLAGS", "")),
        "ldflags": shlex.split(os.environ.get("LDFLAGS", "")),
    }
    # The slowest to compile goes first.
    paths = sorted(map(Path, sources), key=lambda path: path.stem != "module")
    objects = {f"{path.parent.name}_{path.stem}.o": path for path in paths}
    lines = [
        *(f"{name} = {shlex.join(words).replace('$', '$$')}" for name, words in variables.items()),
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
    def build_extension(self, extension: Extension) -> None:
        collect_headers()  # editable and in-place builds use them where they are
        directory = Path(self.build_temp)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "build.ninja").write_text(ninja_file(extension.sources), encoding="utf-8")
        program = shutil.which("ninja") or Path(ninja.BIN_DIR, "ninja")
        # With more jobs than cores, the slowest file would end long after the others.
        n_jobs = len(os.sched_getaffinity(0))
        subprocess.run([program, "-C", directory, f"-j{n_jobs}"], check=True)
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # a running program may have it mapped
        shutil.copy(directory / "extension.so", target)


class BuildWithResources(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        collect_headers()
        bundle = Path(self.build_lib, "fusefield", "_resources")
        shutil.rmtree(bundle, ignore_errors=True)
        for name in filter(os.path.isdir, RESOURCES):
            shutil.copytree(name, bundle / name)


setup(
    license="Apache-2.0",  # no spelling in pyproject.toml suits both old and new setuptools
    ext_modules=[
        Extension("fusefield._native", sorted(map(str, Path("src/native").rglob("*.cpp"))))
    ],
    cmdclass={"build_ext": BuildWithNinja, "build_py": BuildWithResources},
)
