"""Compiling and caching the C library."""

import subprocess
import sys

import pytest

from mistral_serve.kernels.cpu import build


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A small program in place of the kernels, and a cache of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "SOURCES", [tmp_path / "one.c"])
    build.SOURCES[0].write_text("int answer(void) { return 1; }")
    return tmp_path / "mistral-serve" / "kernels"


def test_a_build_is_reused_until_its_source_or_its_cpu_changes(sources):
    assert build.load_library().answer() == 1
    [library] = sources.iterdir()
    built = library.stat().st_ino
    assert (build.load_library().answer(), library.stat().st_ino, sources.stat().st_mode & 0o777) == (1, built, 0o700)

    build.SOURCES[0].write_text("int answer(void) { return 2; }")
    assert build.load_library().answer() == 2
    build.load_library(())
    assert len(list(sources.iterdir())) == 3


def test_the_same_flags_on_another_cpu_get_their_own_build(sources, tmp_path, monkeypatch):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\nexec gcc -DFEATURE="$FEATURE" "$@"\n')
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    build.SOURCES[0].write_text("int answer(void) { return FEATURE; }")
    for feature in (5, 6):
        monkeypatch.setenv("FEATURE", str(feature))
        assert build.load_library().answer() == feature


# By its path, since the package would import torch.
START = """
import pathlib, runpy, sys
load_library = runpy.run_path(sys.argv[1])["load_library"]
load_library.__globals__["SOURCES"] = [pathlib.Path(sys.argv[2])]
print(load_library().answer())
"""


def test_a_damaged_build_is_made_again(sources):
    def start():
        return subprocess.check_output([sys.executable, "-c", START, build.__file__, build.SOURCES[0]], text=True)

    start()
    [library] = sources.iterdir()
    whole = library.read_bytes()
    cuts = [whole[:length] for length in (0, 40, 1000, 4096, len(whole) // 2, len(whole) - 1)]
    for damaged in [*cuts, whole[:4096].ljust(len(whole), b"\0")]:
        library.write_bytes(damaged)
        assert start() == "1\n"
        assert len(library.read_bytes()) == len(whole)


@pytest.mark.parametrize("home", ["open to all", "not a folder"])
def test_a_cache_that_is_not_private_is_not_used(sources, home):
    sources.parent.mkdir()
    if home == "open to all":
        sources.mkdir()
        sources.chmod(0o777)
    else:
        sources.touch()
    assert build.load_library().answer() == 1
    assert not list(sources.parent.rglob("*.so"))
