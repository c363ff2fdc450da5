import math

import psutil
import pytest
import torch

from mistral_serve import LLM, Settings, SetupError
from mistral_serve.checkpoint.budget import Budget, GiB, too_little_memory
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.runtime import host
from testbed import models
from testbed.engines import RandomTensors

CONFIG = parse_config(models.mistral3_config())


def on_gpu(free=0, **settings):
    return Budget(CONFIG, Settings(**settings), on_gpu=True, itemsize=2, cache_itemsize=2, free=free)


def test_the_sizes_are_those_of_the_published_model():
    parameters = sum(map(math.prod, RandomTensors(CONFIG.source, "meta", torch.bfloat16).shapes.values()))
    assert parameters == 24_011_361_280
    assert on_gpu(quantization="none").weight_bytes == pytest.approx(2 * parameters, rel=1e-4)
    assert (round(on_gpu().weight_bytes / 1e9, 1), on_gpu().token_bytes) == (16.1, 160 * 1024)


@pytest.mark.parametrize("settings", [{}, {"kv_cache_tokens": 50_000}, {"quantization": "none"}])
def test_a_card_that_passes_before_the_download_has_room_after_it(settings):
    verdicts = set()
    for free in range(10 * GiB, 80 * GiB, GiB // 4):
        budget = on_gpu(free, **settings)
        verdicts.add("refused" if budget.shortfall else "passed")
        if not budget.shortfall:
            left = free - budget.weight_bytes - budget.room_for_copies
            assert budget.tokens_in(left) * budget.token_bytes <= left - 2.5 * GiB
    assert verdicts == {"passed", "refused"}


@pytest.mark.parametrize(
    ("free", "settings", "message"),
    [
        (15.5, {}, "KV cache of 1,024 tokens.*needs a GPU with 24 GB"),
        (20, {"quantization": "none"}, "need 44.7 GiB, and 20.0 GiB is free. Keep --quantization nf4"),
        (79, {"kv_cache_tokens": 1_000_000}, "1,000,000 tokens needs 152.6 GiB.*--kv-cache-tokens"),
    ],
)
def test_too_little_memory_is_told_from_the_config_alone(free, settings, message):
    with pytest.raises(SetupError, match=message):
        raise too_little_memory(on_gpu(int(free * GiB), **settings).shortfall)


@pytest.mark.parametrize(
    ("free", "copies_fit", "tokens"),
    [(78.5, True, 131072), (38.5, False, 131072), (21.5, False, 24000)],
    ids=["A100", "A100-40", "A10G"],
)
def test_copies_never_cost_context(free, copies_fit, tokens):
    budget = on_gpu(int(free * GiB))
    assert (budget.room_for_copies >= 12.5 * GiB) == copies_fit  # of `down_proj`
    assert budget.tokens_in(budget.free - budget.weight_bytes - budget.room_for_copies) >= tokens
    assert on_gpu(budget.free, expand_weights=False).room_for_copies == 0


V2 = {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 500\nactive_file 50\ninactive_file 100"}
V1 = {"memory.limit_in_bytes": "1000", "memory.usage_in_bytes": "700", "memory.stat": "total_inactive_file 150"}


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def mount(own, groups):
        (tmp_path / "own").write_text(own)
        for group, files in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / group / name).write_text(content + "\n")
        monkeypatch.setattr(host, "OWN_GROUPS", tmp_path / "own")
        monkeypatch.setattr(host, "CGROUPS", tmp_path)

    return mount


@pytest.mark.parametrize(
    ("own", "groups"),
    [
        ("0::/\n", {".": V2}),
        ("0::/pods/a/b\n", {"pods/a/b": V2 | {"memory.max": "max"}, "pods/a": V2, "pods": V2 | {"memory.max": "9000"}}),
        ("5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n", {"memory": V1}),
    ],
    ids=["a container", "a limit on the pod", "version 1, where only the own group is mounted"],
)
def test_a_containers_limit_counts_and_its_cached_files_do_not(cgroups, own, groups):
    cgroups(own, groups)
    assert host.available_memory() == 450


def test_with_no_limit_the_machines_memory_counts(cgroups):
    cgroups("0::/\n", {".": V2 | {"memory.max": "max"}})
    assert host.available_memory() == pytest.approx(psutil.virtual_memory().available, rel=0.2)


def test_the_cache_is_sized_to_the_container(cgroups, miniature):
    cgroups("0::/\n", {".": V2 | {"memory.max": str(100 << 20)}})
    with LLM(Settings(model=str(miniature), device="cpu", dtype="float32")) as llm:
        assert llm.context_length == pytest.approx(0.75 * 100 * 1024, rel=0.01)  # a token takes 1 KiB
    cgroups("0::/\n", {".": V2})
    with pytest.raises(SetupError, match="Too little memory"):
        LLM(Settings(model=str(miniature), device="cpu"))
