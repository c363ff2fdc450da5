"""Run by test_triton.py: each kernel against its twin, in Triton's interpreter.

The interpreter runs no PTX, and multiplies bfloat16 as integers. It is taught both, so the kernels run unchanged.
"""

import re
import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from mistral_serve import Settings
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.kernels import Kernels, plain
from mistral_serve.kernels.gpu import nf4_matmul, paged_attention
from mistral_serve.kernels.gpu.choice import gpu_kernels
from mistral_serve.kernels.gpu.operations import add_norm, rope_and_store, swiglu
from mistral_serve.model.batch import POSITION, TABLE, Span
from mistral_serve.model.decoder import Decoder
from mistral_serve.model.runner import Runner
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices, nf4
from testbed import family, models
from testbed.engines import RandomTensors, relative_error
from tests.support import cards

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def prmt(a, b, selectors):
    """As NVIDIA's manual has it, in the default mode."""
    assert not np.any(selectors & 0x8888), "a selector's top bit would copy a sign"
    eight = np.int64(b) << 32 | a
    return sum((eight >> 8 * (selectors >> 4 * i & 7) & 255) << 8 * i for i in range(4))


def run_ptx(self, ptx, constraints, values, types, is_pure, pack):
    assert (constraints, pack) == ("=r,=r,r", 4)
    operations = {"mov": np.copy, "and": np.bitwise_and, "or": np.bitwise_or, "shr": np.right_shift, "prmt": prmt}
    codes = np.ascontiguousarray(values[0].data)
    registers = {"$2": codes.view(np.uint32).astype(np.int64)}
    for line in ptx.splitlines()[2:-1]:
        name, target, sources = re.fullmatch(r"(\w+)\.b32 (\S+), (.*);", line).groups()
        operands = [registers[source] if source in registers else int(source, 0) for source in sources.split(", ")]
        registers[target] = operations[name](*operands)
    halves = np.stack([registers["$0"], registers["$1"]], axis=-1).astype(np.uint32).view(np.uint16)
    dtype = types[0].scalar
    result = TensorHandle(halves.reshape(codes.shape).view(np.float16 if dtype == tl.float16 else np.uint16), dtype)
    return SimpleNamespace(get_result=lambda index: result)


def dot(self, a, b, total, *_):
    a, b = ((x.data.astype(np.uint32) << 16).view(np.float32) if x.dtype == tl.bfloat16 else x.data for x in (a, b))
    return TensorHandle(a.astype(np.float32) @ b.astype(np.float32) + total.data, tl.float32)


def assert_close(actual, expected, dtype):
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    worst = max(relative_error(got, wanted) for got, wanted in zip(actual, expected, strict=True))
    assert worst < TOLERANCES[dtype], f"{worst} in {dtype}"


def check_matmul():
    for dtype in nf4_matmul.DTYPES:
        for rows, shape, tiling in [
            (1, (128, 192), (64, 1)),
            (17, (100, 448), (64, 3)),  # the last tile is not full, and the splits are not equal
            (64, (256, 256), (128, 2)),
        ]:
            matrix, x = nf4.random_matrix(shape, torch.Generator()), torch.randn(rows, shape[1]).to(dtype)
            counters = nf4_matmul.new_counters(shape, x.device)
            y = nf4_matmul.nf4_matmul(matrix, x, nf4_matmul.Tiling(*tiling), counters)
            assert_close(y, x.float() @ matrix.expanded(torch.float32).T, dtype)  # bitsandbytes is the oracle
            assert not counters.any()

        # One input at a time reads out every weight, so each code and each nibble's place is seen exactly.
        matrix = nf4.Matrix4bit(torch.arange(2048).to(torch.uint8)[:, None], torch.ones(64), (64, 64))
        y = nf4_matmul.nf4_matmul(matrix, torch.eye(64, dtype=dtype), nf4_matmul.Tiling(64, 1), counters)
        assert torch.equal(y.T, matrix.expanded(torch.float32).to(dtype))


def check_fused():
    for dtype in TOLERANCES:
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
            expected = plain.rope_and_store(
                qkv.float().clone(), cos.float(), sin.float(), slots, expected_cache, scales
            )
            assert_close(rope_and_store(qkv, cos, sin, slots, cache, scales), expected, dtype)
            assert_close(cache.flatten(0, 1), expected_cache.flatten(0, 1), dtype)  # the other slots too


def check_attention():
    paged_attention.MIN_SPLITS, paged_attention.PROGRAMS = 4, 16  # so that few programs show a row that wants more
    for dtype, heads, kv_heads, dim, positions in [
        (torch.float32, 32, 8, 128, [0, 130]),  # the real shapes
        (torch.float16, 9, 3, 64, [1100]),
        (torch.bfloat16, 4, 2, 32, [15, 16, 63, 64, 127, 128, 600]),
    ]:
        cache = torch.randn(80, 16, 2 * kv_heads, dim).to(dtype)
        # Strided views, as the decoder passes them.
        queries = torch.randn(len(positions), heads + 2 * kv_heads, dim).to(dtype)[:, :heads]
        inputs = torch.randint(80, (len(positions), TABLE + 70))
        inputs[:, POSITION] = torch.tensor(positions)
        step = inputs[:, TABLE:], inputs[:, POSITION]
        expected = plain.gather_attention(queries.float(), cache.float(), *step)
        assert_close(paged_attention.paged_attention(queries, cache, *step), expected, dtype)


def check_decoder(home):
    """The start-up's own checks pass on the real kernels, and a prefill and a decode give the twins' logits."""
    text = family.LAYOUTS["short-ministral"][0] | {"vocab_size": 64, "num_key_value_heads": 1, "num_hidden_layers": 1}
    text["rope_parameters"] = text["rope_parameters"] | {"original_max_position_embeddings": 4}
    source, cpu, dtype = models.mistral3_config(text, models.SMALL_VISION), torch.device("cpu"), torch.float16
    weights = Weights(Matrices(parse_config(source), RandomTensors(source, cpu, dtype)), cpu, dtype, "nf4")
    with cards.card(home, cards.triton_wins):
        kernels = gpu_kernels(weights.config, Settings(), cpu, dtype, room_for_copies=0)
    assert set(kernels.names.values()) == {"triton"}, kernels.names

    def logits(kernels):
        decoder = Decoder(weights, kernels)
        runner = Runner(decoder, decoder.new_cache(4))
        prefill = runner.forward([Span(list(range(20)), 0, [2, 1], 1)])
        return torch.cat([prefill, runner.forward([Span([7], 20, [2, 1], 1), Span([1, 2, 3], 0, [3], 1)])])

    assert relative_error(logits(kernels), logits(Kernels())) < 0.01


if __name__ == "__main__":
    InterpreterBuilder.create_inline_asm, InterpreterBuilder.create_dot = run_ptx, dot
    torch.manual_seed(0)
    if sys.argv[2] == "decoder":
        check_decoder(sys.argv[1])
    else:
        check_matmul()
        check_fused()
        check_attention()
