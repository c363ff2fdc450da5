"""The C kernels between the matmuls, against their twins computed in float32."""

import pytest
import torch

from mistral_serve.kernels import plain
from mistral_serve.kernels.chunks import Chunks
from mistral_serve.kernels.cpu.library import Library
from mistral_serve.schemas.paging import BLOCK_SIZE
from tests.kernels.variants import TARGETS, noise, variant

AVX512 = pytest.param("avx512", marks=pytest.mark.runtime)  # whose build that run has made already
SHAPES = [(32, 8, 128), (9, 3, 64), (2, 2, 6)]  # heads, KV heads, and their size


@pytest.fixture(scope="module", params=["float32", "bfloat16", "narrow cache", "plain", AVX512])
def library(request):
    if request.param in TARGETS:
        return variant(request.param)
    if request.param == "narrow cache":
        return Library(torch.float32, cache_dtype=torch.bfloat16)
    return Library(getattr(torch, request.param))


def assert_rounded(actual, exact):
    torch.testing.assert_close(actual, exact.to(actual.dtype))


@pytest.mark.parametrize(("rows", "width"), [(1, 5120), (9, 577)])
def test_add_norm(library, rows, width):
    stream, update, weight = (part.to(library.dtype) for part in (*noise(2, rows, width), noise(width)))
    added, normed = library.add_norm(stream, update, weight, 0.1)
    assert torch.equal(added, stream + update)
    assert_rounded(normed, plain.add_norm(added.float(), 0, weight.float(), 0.1)[1])


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), SHAPES)
@pytest.mark.parametrize("scaled", [False, True])
def test_rope_writes_its_slots_and_no_others(library, heads, kv_heads, dim, scaled):
    qkv, angles = noise(9, (heads + 2 * kv_heads) * dim).to(library.dtype), noise(9, dim // 2).to(library.dtype)
    cache = noise(3, BLOCK_SIZE, 2 * kv_heads, dim).to(library.cache_dtype)
    slots = torch.arange(47, 2, -5).repeat(2, 1).T.contiguous()[:, 0]  # a column, as in a step
    exact_cache, turn = cache.float().clone(), (angles.cos(), angles.sin())
    scales = torch.linspace(1, 3, 9).to(library.dtype) if scaled else None
    exact = plain.rope_and_store(qkv.float().clone(), *(part.float() for part in turn), slots, exact_cache, scales)

    assert_rounded(library.rope_and_store(qkv, *turn, slots, cache, scales), exact)
    assert_rounded(cache, exact_cache)


def test_swiglu_over_the_whole_range_of_gates(library):
    gates = torch.cat([torch.linspace(-100, 100, 2001), torch.tensor([-1e30, 1e30, torch.nan])]).repeat(3, 1)
    gate_up = torch.cat([gates, noise(*gates.shape)], dim=1).to(library.dtype)
    exact = plain.swiglu(gate_up.float()).to(library.dtype)
    torch.testing.assert_close(library.swiglu(gate_up), exact, equal_nan=True)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), SHAPES)
@pytest.mark.parametrize("sharpness", [1, 30])
def test_attention_reads_each_rows_own_tokens_and_no_further(library, heads, kv_heads, dim, sharpness):
    positions = torch.tensor([70, 0, 15, 16, 31])
    tables = torch.randperm(25, generator=torch.Generator().manual_seed(0)).view(5, 5)
    queries = (sharpness * noise(5, heads, dim)).to(library.dtype)
    cache = noise(25, BLOCK_SIZE, 2 * kv_heads, dim).to(library.cache_dtype)
    exact = plain.gather_attention(queries.float(), cache.float(), tables, positions)

    for table, position in zip(tables, positions, strict=True):
        slots = (table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()
        cache.flatten(0, 1)[slots[position + 1 :]] = torch.nan
    actual = library.decode_attention(queries, cache, tables, positions)
    torch.testing.assert_close(actual, exact.to(library.dtype), atol=1e-4, rtol=torch.finfo(library.dtype).eps)


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), SHAPES)
def test_a_prompt_attends_as_its_tokens_would_one_by_one_to_the_bit(library, heads, kv_heads, dim):
    tables = torch.randperm(30, generator=torch.Generator().manual_seed(0)).view(3, 10)
    bounds = [(0, 101), (31, 33), (90, 157)]
    chunks = Chunks(bounds, tables.tolist(), torch.device("cpu"))
    queries = (3 * noise(170, heads, dim)).to(library.dtype)
    cache = noise(30, BLOCK_SIZE, 2 * kv_heads, dim).to(library.cache_dtype)
    together, exact = (
        library.prompt_attention(queries, cache, chunks),
        plain.gather_prompts(queries.float(), cache, chunks),
    )
    torch.testing.assert_close(together, exact.to(library.dtype), atol=1e-4, rtol=torch.finfo(library.dtype).eps)

    positions = torch.cat([torch.arange(*each) for each in bounds])
    tables = tables.repeat_interleave(torch.tensor([end - start for start, end in bounds]), dim=0)
    assert torch.equal(library.decode_attention(queries, cache, tables, positions), together)
