"""Run by test_triton.py: compile just what the 24B model launches, for a card that is not there."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mistral_serve.model.batch import TABLE, Span, decode_batch, mixed_batch
from testbed import family, models
from tests.support import cards

SHARED_MEMORY = 99 * 1024  # what an A10G allows a program; an A100 has more


def compile_instead_of_launching(capability):
    """Returns the kernels that have been asked for so far."""
    target, compiled, run = GPUTarget("cuda", capability, 32), {}, JITFunction.run
    device = {"get_current_device": lambda: capability, "get_current_stream": lambda device: 0}
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, **device))

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    JITFunction.run = compile_only
    return compiled, run


def check(home, capability, dtype, text):
    compiled, run = compile_instead_of_launching(capability)

    decoder = cards.real_decoder(home, cards.triton_wins, dtype, layers=1, text=text)
    assert set(decoder.kernels.names.values()) == {"triton"}, decoder.kernels.names
    at_start, cache = set(compiled), decoder.new_cache(20000)

    for rows in (1, 2, 3, 5, 16, 24, 48, 64, 128):
        inputs = torch.zeros(rows, TABLE + 8192, dtype=torch.int64, device="meta")
        decoder.forward(decode_batch(inputs, decoder.kernels), cache)
    table = list(range(300))
    for length in (1, 2, 17, 64, 300, 4096):
        spans = [Span([1], 3000, table, 1), Span([1], 9, table, 1), Span([1] * length, 0, table, 1, is_prompt=True)]
        decoder.forward(mixed_batch(spans, decoder.kernels, decoder.device), cache)
    late = [kernel.name for key, kernel in compiled.items() if key not in at_start]
    assert not late, f"these were never checked, and would stall a request on the compiler: {late}"

    assert len({kernel.name for kernel in compiled.values()}) == 8
    for kernel in compiled.values():
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY, kernel.name
        if kernel.name == "_matmul":
            assert all(instruction in kernel.asm["ptx"] for instruction in ("mma", "prmt", "cp.async"))
    JITFunction.run = run
    return compiled


if __name__ == "__main__":
    for case in sys.argv[2:]:
        capability, dtype, decoder = case.split("/")
        text = {"mistral": models.REAL_TEXT, "ministral3": family.DEVSTRAL_SMALL_2}[decoder]
        check(sys.argv[1], int(capability), getattr(torch, dtype), text)
