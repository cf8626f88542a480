"""Compiling with NVRTC, and what the cache's keys depend on."""

import concurrent.futures.thread
import locale
import os
import shutil

import pytest

from fusefield.cuda import cutlass, headers, nvrtc, nvrtc_library
from fusefield.errors import KernelError

SOURCE = """
#include "outer.cuh"
extern "C" __global__ void store(int* out) { *out = value + FUSEFIELD_ARCH; }
"""


@pytest.fixture
def include_dir(tmp_path, monkeypatch):
    directory = tmp_path / "en-têtes du noyau"
    directory.mkdir()
    (directory / "outer.cuh").write_text('// π\n#include "inner.cuh"\n', encoding="utf-8")
    (directory / "inner.cuh").write_text("constexpr int value = 1;\n")
    monkeypatch.setenv("FUSEFIELD_CACHE_DIR", str(directory / "cache"))
    headers.SEARCH_PATH.append(directory)
    yield directory
    headers.SEARCH_PATH.remove(directory)


def test_a_cached_cubin_needs_no_compiler(include_dir, monkeypatch):
    cubin = nvrtc.cached_cubin(SOURCE, 90, 90)
    assert cubin.startswith(b"\x7fELF")
    assert cubin == nvrtc.compile_cubin(SOURCE, 90, 90)
    (include_dir / "unrelated.cuh").write_text("// not included\n")
    monkeypatch.setattr(nvrtc_library, "load", lambda: pytest.fail("compiled again"))
    assert nvrtc.cached_cubin(SOURCE, 90, 90) == cubin


def test_compiling_leaves_the_encoding_of_text_files(include_dir):
    before = locale.getpreferredencoding()
    nvrtc.compile_cubin(SOURCE, 90, 90)
    assert locale.getpreferredencoding() == before


def test_hits_and_misses_come_back_in_order(include_dir, monkeypatch):
    sources = [SOURCE.replace("+", sign) for sign in "+-*+"]
    expected = [nvrtc.compile_cubin(source, 80, 80) for source in sources]
    nvrtc.cached_cubin(sources[1], 80, 80)
    assert nvrtc.cached_cubins(sources, 80, 80) == expected
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "cached_cubin", lambda *_: pytest.fail("missed"))
        assert nvrtc.cached_cubins(sources, 80, 80) == expected
    (include_dir / "inner.cuh").write_text("constexpr int value = 2;\n")
    assert not set(nvrtc.cached_cubins(sources, 80, 80)) & set(expected)


def test_all_that_shapes_a_cubin_is_in_its_key(include_dir, monkeypatch):
    cubins = [
        nvrtc.cached_cubin(SOURCE, 80, 80),
        nvrtc.cached_cubin(SOURCE, 80, 75),
        nvrtc.cached_cubin(SOURCE, 86, 80),
        nvrtc.cached_cubin(SOURCE.replace("+", "-"), 80, 80),
    ]
    (include_dir / "inner.cuh").write_text("constexpr int value = 2;\n")
    cubins.append(nvrtc.cached_cubin(SOURCE, 80, 80))
    assert len(set(cubins)) == 5
    monkeypatch.setattr(nvrtc_library, "fingerprint", lambda: "another build")
    nvrtc.cached_cubin(SOURCE, 80, 80)
    assert len(list((include_dir / "cache").iterdir())) == 6


def test_a_compile_error_carries_the_log_and_is_not_cached(include_dir):
    (include_dir / "inner.cuh").write_text("\nconstexpr int value = unheard_of;\n")
    with pytest.raises(KernelError, match=r'inner.cuh\(2\): error: identifier "unheard_of"'):
        nvrtc.cached_cubins([SOURCE], 80, 80)
    assert not (include_dir / "cache").exists()


def test_a_missing_header_is_named():
    with pytest.raises(KernelError, match="cannot find outer.cuh in"):
        nvrtc.compile_cubin(SOURCE, 80, 80)


def test_the_ptxas_report_gives_registers_and_spills(include_dir):
    report = nvrtc.ptxas_report(SOURCE, 90, 90)
    assert all(word in report for word in ("sm_90a", "registers", "0 bytes spill stores"))


def test_a_gpu_too_new_for_nvrtc_says_what_to_install():
    with pytest.raises(KernelError, match="compute capability 99.0: install a PyTorch"):
        nvrtc.compile_cubin("", 990, 990)


@pytest.mark.parametrize(("sm", "target"), [(103, 100), (121, 120)])
def test_a_gpu_that_nvrtc_does_not_know_gets_its_familys_code(include_dir, monkeypatch, sm, target):
    if nvrtc_library.release() < (12, 8):
        pytest.skip("the NVRTC of this PyTorch is older than this family")
    monkeypatch.setattr(nvrtc, "_supported_by", lambda _: [75, 90, 100, 101, 120])  # as 12.8 does
    assert f"'sm_{target}'" in nvrtc.ptxas_report(SOURCE, sm, sm)
    with pytest.raises(KernelError, match="capability 11.0: install a PyTorch built for CUDA 13.0"):
        nvrtc.compile_cubin(SOURCE, 110, 110)


def test_an_nvrtc_too_old_for_the_kernels_says_what_to_install(monkeypatch):
    monkeypatch.setattr(nvrtc_library, "version_of", lambda _: (12, 0))
    with pytest.raises(KernelError, match="release 12.0, but the kernels need 12.1: run `pip"):
        nvrtc_library.load.__wrapped__()


@pytest.mark.parametrize("name", ["chez Zoé", "张伟" if os.name == "nt" else "not UTF-8 \udce9"])
def test_cutlass_is_found_under_any_path(tmp_path, monkeypatch, name):
    shutil.copytree(cutlass.THIRD_PARTY_DIR, tmp_path / name)
    monkeypatch.setattr(cutlass, "THIRD_PARTY_DIR", tmp_path / name)
    source = "#include <cutlass/detail/helper_macros.hpp>\nCUTLASS_DEVICE void nothing() {}"
    assert nvrtc.compile_cubin(source, 80, 80).startswith(b"\x7fELF")


def test_cudas_own_headers_need_no_cutlass(tmp_path, monkeypatch):
    monkeypatch.setattr(cutlass, "THIRD_PARTY_DIR", tmp_path)
    source = "#include <cuda_fp16.h>\n__global__ void square(__half* x) { *x = __hmul(*x, *x); }"
    assert b"square" in nvrtc.compile_cubin(source, 80, 80)


def test_a_thread_that_outlives_the_main_one_can_compile(include_dir, monkeypatch):
    monkeypatch.setattr(concurrent.futures.thread, "_shutdown", True)
    assert nvrtc.cached_cubins([SOURCE], 80, 80) == [nvrtc.compile_cubin(SOURCE, 80, 80)]
