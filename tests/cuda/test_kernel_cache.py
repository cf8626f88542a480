"""The disk cache under faults."""

import errno
import multiprocessing
import os
from pathlib import Path

import pytest

from fusefield.cuda import cache

CONTENTS = bytes(range(256)) * 4096


class Builder:
    def __init__(self):
        self.n_calls = 0

    def __call__(self):
        self.n_calls += 1
        return CONTENTS


@pytest.fixture
def root(tmp_path, monkeypatch):
    root = tmp_path / "mémoire cachée" / "of kernels"
    monkeypatch.setenv("FUSEFIELD_CACHE_DIR", str(root))
    return root


def test_an_entry_is_built_once(root):
    build = Builder()
    assert [cache.fetch("key", build), cache.fetch("key", build)] == [CONTENTS] * 2
    assert build.n_calls == 1
    assert list(root.iterdir()) == [root / "key"]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:32], lambda b: b[:-1], lambda b: b[:99] + b"?" + b[100:]],
    ids=["empty", "checksum only", "truncated", "altered"],
)
def test_a_damaged_entry_is_rebuilt_and_replaced(root, damage):
    cache.fetch("key", Builder())
    (root / "key").write_bytes(damage((root / "key").read_bytes()))
    build = Builder()
    assert [cache.fetch("key", build), cache.fetch("key", build)] == [CONTENTS] * 2
    assert build.n_calls == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.posix
def test_eight_processes_share_a_cold_cache(root):
    context = multiprocessing.get_context("fork")
    all_missed = context.Barrier(8, timeout=60)

    def build():
        all_missed.wait()
        return CONTENTS

    def fetch_twice():
        assert cache.fetch("key", build) == CONTENTS
        assert cache.fetch("key", lambda: b"rebuilt") == CONTENTS

    processes = [context.Process(target=fetch_twice) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert list(root.iterdir()) == [root / "key"]


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_cache_that_takes_no_writes_still_serves(root, monkeypatch, code):
    def refuse(path, contents):
        if code == errno.ENOSPC:
            path.touch()
        raise OSError(code, os.strerror(code))

    cache.fetch("old", Builder())
    monkeypatch.setattr(Path, "write_bytes", refuse)  # permissions would not stop root
    assert cache.fetch("old", lambda: b"rebuilt") == CONTENTS
    assert cache.fetch("new", Builder()) == CONTENTS
    assert list(root.iterdir()) == [root / "old"]


def test_a_directory_that_cannot_be_made_is_no_obstacle(root):
    root.parent.write_text("a file")
    assert cache.fetch("key", Builder()) == CONTENTS


def test_a_user_without_a_home_gets_kernels(monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("FUSEFIELD_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(Path, "home", no_home)
    assert cache.fetch("key", Builder()) == CONTENTS


@pytest.mark.parametrize(
    ("own", "xdg", "expected"),
    [
        ("/own", "/xdg", "/own"),
        ("", "/xdg", "/xdg/fusefield"),
        ("", "relative", "/home/me/.cache/fusefield"),
        ("", "", "/home/me/.cache/fusefield"),
    ],
)
@pytest.mark.posix
def test_where_the_cache_is(monkeypatch, own, xdg, expected):
    for name, value in {"FUSEFIELD_CACHE_DIR": own, "XDG_CACHE_HOME": xdg}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", "/home/me")
    assert cache.directory() == Path(expected)
