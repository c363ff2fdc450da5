"""Compile the C kernels for the CPU at hand, once. No wheel could hold a build for each CPU."""

import contextlib
import ctypes
import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
NATIVE = ("-march=native",)
# The threads are torch's own: it has loaded its OpenMP library first, so ours binds to that.
_FLAGS = ("-O3", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fopenmp", "-fPIC", "-shared")


def load_library(target: tuple[str, ...] = NATIVE) -> ctypes.CDLL:
    """`target` is the compiler's flags for the CPU and the type."""
    command = [*_compiler(), *_FLAGS, *target]
    # The predefined macros name the compiler's version and each feature of the CPU. A home may outlive its machine.
    macros = sorted(_run([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines())
    key = hashlib.sha256(repr([command, macros, [source.read_bytes() for source in SOURCES]]).encode()).hexdigest()

    cache = _private_cache()
    with contextlib.suppress(OSError):
        if cache and _is_whole(cache / f"{key}.so"):
            return ctypes.CDLL(str(cache / f"{key}.so"))
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        built = Path(scratch) / f"{key}.so"
        _run([*command, *(str(source) for source in SOURCES if source.suffix == ".c"), "-o", str(built), "-lm"])
        content = built.read_bytes()
        built.write_bytes(content + hashlib.sha256(content).digest())  # the loader ignores what follows a library
        library = ctypes.CDLL(str(built))
        if cache:
            built.replace(cache / built.name)
    return library


def _is_whole(library: Path) -> bool:
    """Loading a damaged library raises no error: it kills the process."""
    content = library.read_bytes()
    return hashlib.sha256(content[:-32]).digest() == content[-32:]


def _compiler() -> list[str]:
    for command in (shlex.split(os.environ.get("CC", "")), ["gcc"], ["cc"], ["clang"]):
        if command and shutil.which(command[0]):
            return command
    raise RuntimeError("there is no C compiler")


def _run(command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=300, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {' '.join(done.stderr.split())[:500]}")
    return done.stdout


def _private_cache() -> Path | None:
    """A folder that only this user can write, since what lies there is run. A container may have none."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mistral-serve" / "kernels"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):  # the second is for a user with no home
        return None
    private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return folder if private and os.access(folder, os.W_OK) else None
