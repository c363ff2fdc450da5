"""Run by test_triton.py: each kernel, compiled for an A100 and run by `ptx`, against its twin."""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from itertools import chain
from pathlib import Path

import pytest
import torch
import triton

from mistral_serve.kernels import plain
from mistral_serve.kernels.chunks import Chunks
from mistral_serve.kernels.gpu import packed_matmul, paged_attention
from mistral_serve.kernels.gpu.heat import RACED
from mistral_serve.kernels.gpu.operations import add_norm, rope_and_store, swiglu
from mistral_serve.kernels.gpu.repacked import Repacked
from mistral_serve.kernels.gpu.repacked_int4 import RepackedInt4
from mistral_serve.model.batch import POSITION, TABLE
from mistral_serve.quant import int4, nf4
from testbed.engines import relative_error
from tests.kernels import ptx

INTEGER_PIPE = ("PRMT", "LOP3", "PLOP3", "SHF", "IADD3", "LEA", "ISETP", "SEL", "IMNMX", "MOV")
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def assert_close(actual, expected, dtype):
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    worst = max(relative_error(got, wanted) for got, wanted in zip(actual, expected, strict=True))
    assert worst < TOLERANCES[dtype], f"{worst} in {dtype}"


def multiply(matrix, x, tiling, splits=1):
    counters = packed_matmul.new_counters(matrix.shape, x.device)
    y = packed_matmul.packed_matmul(RACED[matrix.layout][0].of(matrix, x.dtype), x, tiling, splits, counters)
    assert not counters.any()
    return y


def check_ragged_matmul(dtype, tiling):
    """The last tile and the last step are not full, and the splits are not equal. bitsandbytes is the oracle."""
    matrix, x = nf4.random_matrix((48, 320), torch.Generator()), torch.randn(tiling.rows - 3, 320).to(dtype)
    assert_close(multiply(matrix, x, tiling, splits=2), x.float() @ matrix.expanded(torch.float32).T, dtype)


def check_matmul(dtype):
    check_ragged_matmul(dtype, packed_matmul.TILINGS[16][0])

    # An identity matrix reads out every weight, so each code's place is seen exactly. Our kernels round the table
    # before they scale it, and bitsandbytes after. With powers of two, that is the same.
    matrix = nf4.random_matrix((48, 128), torch.Generator())
    matrix.absmax.log2_().round_().exp2_()
    y = multiply(matrix, torch.eye(128, dtype=dtype), packed_matmul.TILINGS[128][0])
    assert torch.equal(y.T, matrix.expanded(dtype))
    assert torch.equal(packed_matmul.expand(Repacked.of(matrix, dtype)), matrix.expanded(dtype))


def check_int4(dtype):
    """With one, two and four words of scales a step. Each weight is rounded once, so all are seen exactly."""
    for group_size in (128, 64, 32):
        matrix, x = int4.random_matrix((48, 320), group_size, torch.Generator()), torch.randn(13, 320).to(dtype)
        assert torch.equal(packed_matmul.expand(RepackedInt4.of(matrix, dtype)), matrix.expanded(dtype))
        assert_close(multiply(matrix, x, packed_matmul.TILINGS[16][0], 2), x.float() @ matrix.expanded().T, dtype)
    matrix = int4.random_matrix((48, 128), 32, torch.Generator())
    y = multiply(matrix, torch.eye(128, dtype=dtype), packed_matmul.TILINGS[128][0])
    assert torch.equal(y.T, matrix.expanded(dtype))


def check_tilings(dtype):
    for tilings in packed_matmul.TILINGS.values():
        for tiling in tilings:
            check_ragged_matmul(dtype, tiling)


def integer_instructions_a_weight(matrix, dtype, tiling):
    """In the machine code of the loop that multiplies. The integer pipe, not memory, would otherwise bound it."""
    with ptx.interpreted() as launched, tempfile.NamedTemporaryFile() as cubin:
        multiply(matrix, torch.randn(1, matrix.shape[1]).to(dtype), tiling)
        Path(cubin.name).write_bytes(launched[-1].asm["cubin"])
        dump = [Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump", "-sass", cubin.name]
        sass = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    code = re.findall(r"/\*\w{4}\*/\s+(?:@\S+ )?(\w+)(.*);", sass)  # each takes 16 bytes
    loops = (code[int(rest.split()[-1], 16) // 16 : end] for end, (name, rest) in enumerate(code) if name == "BRA")
    counts = max((Counter(name for name, _ in loop) for loop in loops), key=lambda loop: loop["HMMA"])
    weights = counts["HMMA"] * 16 * 8 * 16 / tiling.rows / 32  # of one thread
    return sum(counts[name] for name in INTEGER_PIPE) / weights


def check_instructions(dtype):
    shape, generator = (16, 128), torch.Generator()
    for matrix, most in [(nf4.random_matrix(shape, generator), 2.6), (int4.random_matrix(shape, 128, generator), 1.3)]:
        for tiling in chain(*packed_matmul.TILINGS.values()):
            found = integer_instructions_a_weight(matrix, dtype, tiling)
            assert 0.5 < found <= most, (matrix.layout, tiling, found)
            print(f"{matrix.layout}, {tiling}: {found:.2f} integer instructions a weight")


def check_that_faults_are_caught(dtype):
    for right, wrong in [
        ("0x6273", "0x7362"),  # a byte's nibbles swapped
        (r"bar\.sync\s+0;", ""),
        (r"cp\.async\.wait_group\s+\w+;", ""),
        (r"@%p\d+ st\.global", "st.global"),
    ]:
        with pytest.raises((AssertionError, ptx.PtxError)), ptx.interpreted(edit=partial(re.sub, right, wrong)):
            check_ragged_matmul(dtype, packed_matmul.TILINGS[16][0])


def check_fused(dtype):
    for width in (576, 5120):
        inputs = [*torch.randn(2, 3, width).to(dtype), torch.rand(width).to(dtype)]
        expected = plain.add_norm(*(x.float() for x in inputs), 0.1)
        for actual, wanted in zip(add_norm(*inputs, 0.1), expected, strict=True):
            assert_close(actual, wanted, dtype)

    gate_up = (3 * torch.randn(3, 2 * 1536)).to(dtype)
    assert_close(swiglu(gate_up), plain.swiglu(gate_up.float()), dtype)

    some = torch.tensor([1, 1.25, 2], dtype=dtype)
    for heads, kv_heads, dim, scales in [(32, 8, 128, None), (32, 8, 128, some), (9, 3, 96, some)]:
        qkv, angles = torch.randn(3, (heads + 2 * kv_heads) * dim).to(dtype), 9 * torch.rand(3, dim // 2)
        cos, sin, slots = (
            angles.cos().to(dtype),
            angles.sin().to(dtype),
            torch.tensor([[0, 37], [0, 2], [0, 47]])[:, 1],
        )
        cache = torch.randn(3, 16, 2 * kv_heads, dim).to(dtype)
        expected_cache = cache.float().clone()
        expected = plain.rope_and_store(qkv.float().clone(), cos.float(), sin.float(), slots, expected_cache, scales)
        assert_close(rope_and_store(qkv, cos, sin, slots, cache, scales), expected, dtype)
        assert_close(cache.flatten(0, 1), expected_cache.flatten(0, 1), dtype)  # the other slots too


def check_attention(dtype):
    # So that a short context shows a row that wants more splits than there may be, and more than it has programs.
    paged_attention.SPLIT_TOKENS, paged_attention.MAX_SPLITS, paged_attention.PROGRAMS = 64, 4, 12
    heads, kv_heads, dim = (4, 1, 128) if dtype == torch.bfloat16 else (6, 2, 32)
    cache, positions = torch.randn(30, 16, 2 * kv_heads, dim).to(dtype), [0, 63, 64, 330]
    # Strided views, as the decoder passes them.
    queries = torch.randn(74, heads + 2 * kv_heads, dim).to(dtype)[:, :heads]
    inputs = torch.randint(30, (len(positions), TABLE + 21))
    inputs[:, POSITION] = torch.tensor(positions)
    tables, positions = inputs[:, TABLE:], inputs[:, POSITION]

    attended = paged_attention.paged_attention(queries[:4], cache, tables, positions)
    assert_close(attended, plain.gather_attention(queries[:4].float(), cache.float(), tables, positions), dtype)
    assert torch.equal(paged_attention.paged_attention(queries[3:4], cache, tables[3:], positions[3:]), attended[3:])

    chunks = Chunks([(0, 3), (20, 91)], tables[:2].tolist(), cache.device)
    attended = paged_attention.prompt_attention(queries, cache, chunks)
    assert_close(attended, plain.gather_prompts(queries.float(), cache.float(), chunks), dtype)
    middle = Chunks([(55, 60)], tables[1:2].tolist(), cache.device)
    assert torch.equal(paged_attention.prompt_attention(queries[38:43], cache, middle), attended[38:43])


if __name__ == "__main__":
    torch.manual_seed(0)
    check = {
        "matmul": check_matmul,
        "int4": check_int4,
        "tilings": check_tilings,
        "instructions": check_instructions,
        "fused": check_fused,
        "attention": check_attention,
        "faults": check_that_faults_are_caught,
    }
    with ptx.interpreted():
        for case in sys.argv[2:]:
            name, dtype = case.split("/")
            check[name](getattr(torch, dtype))
