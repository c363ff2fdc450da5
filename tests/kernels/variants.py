"""The C library in each variant that this machine can build and run."""

import functools
import platform
from pathlib import Path

import pytest
import torch

from mistral_serve.kernels.cpu.library import Library
from testbed.engines import relative_error

# By variant, the CPU's flag for it and the compiler's. SIMDe spells out the instructions that this CPU lacks.
TARGETS = {
    "plain": ("", ()),
    "avx2": ("avx2", ("-mavx2", "-mfma")),
    "avx512": ("avx512bw", ("-mavx512bw", "-mfma")),
    "avx512-vnni": ("avx512_vnni", ("-mavx512vnni", "-mavx512bw", "-mfma")),
}
# Optimized fully, the emulation takes most of a minute to compile.
EMULATED = ("-Og", "-mavx2", "-mfma", "-Wno-psabi", "-include", str(Path(__file__).with_name("emulate_avx512.h")))


@functools.cache
def variant(name, dtype=torch.float32):
    flag, target = TARGETS[name]
    if flag and (platform.machine() != "x86_64" or "avx2" not in Path("/proc/cpuinfo").read_text().split()):
        pytest.skip("this CPU has no AVX2")
    if flag and flag not in Path("/proc/cpuinfo").read_text().split():
        if not Path("/usr/include/simde").is_dir():
            pytest.skip(f"this CPU has no {flag}, and libsimde-dev is not installed")
        target = (*EMULATED, "-DWITH_VNNI") if flag == "avx512_vnni" else EMULATED
    library = Library(dtype, target)
    assert library.variant == name
    return library


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def worst_row(actual, expected):
    assert actual.shape == expected.shape
    return max(map(relative_error, actual, expected))
