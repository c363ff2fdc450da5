"""The Triton kernels' values and builds. Each is a new process, since it replaces Triton's driver."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

from mistral_serve import Settings
from mistral_serve.kernels.gpu.surroundings import prepare_for_triton

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="this build of torch has no Triton")

BFLOAT16 = ("matmul/bfloat16", "int4/bfloat16", "fused/bfloat16", "attention/bfloat16", "instructions/bfloat16")
FILL_THE_CACHE = """
import os, subprocess, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

@triton.jit
def store(pointer):
    tl.store(pointer, 1.0)

triton.compile(triton.compiler.ASTSource(store, {"pointer": "*fp32"}), target=GPUTarget("cuda", 80, 32))
subprocess.run(["gcc", "-shared", "-x", "c", os.devnull, "-o", __file__ + ".so"], check=True)
get_cache_manager("ab" * 32).put(open(__file__ + ".so", "rb").read(), "launcher.so")
"""


def run(script, home, *arguments):
    command = [sys.executable, "-m", f"tests.kernels.{script}", str(home), *arguments]
    environment = os.environ | {"TRITON_HOME": str(home)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(BFLOAT16, marks=pytest.mark.runtime),
        pytest.param(BFLOAT16, marks=pytest.mark.slow),
        pytest.param(
            (
                "tilings/bfloat16",
                "faults/bfloat16",
                "matmul/float16",
                "int4/float16",
                "fused/float16",
                "attention/float16",
            ),
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_each_compiled_kernel_gives_its_twins_values(tmp_path, cases):
    """`make test-runtime` has the container's Triton, and `make test-slow` the newest."""
    run("twins", tmp_path, *cases)


@pytest.mark.parametrize(
    "cases",
    [
        pytest.param(("80/bfloat16/mistral", "90/float16/ministral3"), marks=pytest.mark.runtime),
        pytest.param(
            ("80/float16/mistral", "80/bfloat16/ministral3", "90/bfloat16/mistral", "86/bfloat16/mistral"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_all_that_the_24b_model_launches_compiles_and_was_checked_at_the_start(tmp_path, cases):
    run("compile", tmp_path, *cases)


def test_what_is_cut_off_in_tritons_cache_is_dropped_and_nothing_else(tmp_path, monkeypatch):
    """Triton builds again whatever its cache lacks."""
    (tmp_path / "fill.py").write_text(FILL_THE_CACHE)
    monkeypatch.setattr(os, "environ", os.environ | {"TRITON_HOME": str(tmp_path)})
    subprocess.run([sys.executable, tmp_path / "fill.py"], env=os.environ, check=True)
    cache = tmp_path / ".triton" / "cache"
    whole = shutil.copytree(cache, tmp_path / "whole")

    for pattern in ("*/*.so", "*/*.cubin", "*/store.json"):
        [path] = cache.glob(pattern)
        content = path.read_bytes()
        for length in (0, 40, len(content) // 2, len(content) - 1):
            path.write_bytes(content[:length])
            prepare_for_triton(Settings())
            assert set(os.listdir(whole)) - set(os.listdir(cache)) == {path.parent.name}
            shutil.copytree(whole, cache, dirs_exist_ok=True)
