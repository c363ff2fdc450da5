"""The Triton kernels' values and builds. Each is a new process, as Triton chooses its interpreter on import."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="this build of torch has no Triton")


def run(script, home, *arguments, **environment):
    command = [sys.executable, "-m", f"tests.kernels.{script}", str(home), *arguments]
    environment = os.environ | {"TRITON_HOME": str(home), "TRITON_INTERPRET": "0"} | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_each_kernel_gives_its_twins_values_in_the_interpreter(tmp_path):
    run("interpret", tmp_path, TRITON_INTERPRET="1")


@pytest.mark.parametrize(
    "cases",
    [
        ("80/bfloat16/mistral", "90/float16/ministral3"),
        pytest.param(
            ("80/float16/mistral", "80/bfloat16/ministral3", "90/bfloat16/mistral", "86/bfloat16/mistral"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_all_that_the_24b_model_launches_compiles_and_was_checked_at_the_start(tmp_path, cases):
    run("compile", tmp_path, *cases)
