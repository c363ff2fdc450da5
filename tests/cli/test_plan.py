"""`mistral-serve plan`, held to what engines really take."""

import gc
import json
import re
from pathlib import Path

import pytest
import torch

from mistral_serve import LLM, Settings
from mistral_serve.checkpoint.budget import Budget
from mistral_serve.checkpoint.config import config_of, parse_config
from mistral_serve.engine import start
from mistral_serve.entrypoints.cli import main
from mistral_serve.quant import Matrices
from mistral_serve.runtime import hardware, host
from mistral_serve.runtime.cards import CARDS
from mistral_serve.schemas.paging import BLOCK_SIZE
from testbed import engines, family, models
from tests.support import cards

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
META = torch.device("meta")


@pytest.fixture
def plan(capsys):
    def run(*flags):
        status = main(["plan", *map(str, flags)])
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def figure(report, label):
    return int(re.search(rf"{label} +([\d,]+)", report)[1].replace(",", ""))


def bytes_on_meta():
    gc.collect()
    storages = {each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor and each.is_meta}
    return sum(storage.nbytes() for storage in storages)


@pytest.mark.parametrize(
    ("card", "winner"),
    [("A100", "bitsandbytes"), ("A100", "expanded"), pytest.param("L40S", "expanded", marks=pytest.mark.slow)],
)
def test_the_24b_engine_takes_what_was_planned(card, winner, tmp_path, monkeypatch):
    """The engine is built at the real shapes on `meta`, and what it finds free is the card less its live tensors."""
    settings = Settings(dtype="bfloat16", custom_kernels=False)
    planned = Budget.of_card(CARDS[card], config_of(settings), settings)
    planned = planned.with_most_copies() if winner == "expanded" else planned
    source = models.mistral3_config()
    tensors = engines.RandomTensors(source, META, torch.bfloat16)
    size = planned.free + bytes_on_meta()
    monkeypatch.setattr(hardware, "choose_device", lambda settings: META)
    monkeypatch.setattr(hardware, "free_memory", lambda device: size - bytes_on_meta())

    # A copy that won at one row too would let the packed weights go.
    with cards.card_on_meta(tmp_path, lambda key: 1.0 if key.endswith((winner, " 1 rows: bitsandbytes")) else 2.0):
        engine = start.build_engine(Matrices(parse_config(source), tensors), settings)

    cache = sum(layer.nbytes for layer in engine.runner.cache)
    weights = planned.free - hardware.free_memory(META) - cache
    assert weights == pytest.approx(planned.weight_bytes + planned.copy_bytes, rel=0.001)
    assert cache == pytest.approx(planned.cache_tokens * planned.token_bytes, rel=0.002)
    assert engine.scheduler.pool.size * BLOCK_SIZE == pytest.approx(planned.cache_tokens, rel=0.002)


def test_the_context_is_that_of_a_model_loaded_here(plan, miniature, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 4 << 30)
    monkeypatch.setenv("MISTRAL_SERVE_DEVICE", "cpu")
    monkeypatch.setenv("MISTRAL_SERVE_KV_CACHE_TOKENS", "5000")

    report = plan("--model", miniature)

    with LLM(Settings(model=str(miniature))) as llm:
        assert figure(report, "Context") == llm.context_length == 5008


@pytest.mark.parametrize(("tokens", "batch"), [(48, 64), (49, 64), (112, 64), (496, 64), (48, 3)])
def test_as_many_callers_run_at_once_as_were_planned(plan, miniature, tokens, batch):
    flags = ["--device", "cpu", "--kv-cache-tokens", 496, "--max-batch-size", batch, "--tokens", tokens]
    engine = engines.engine_for(miniature, kv_cache_tokens=496, max_batch_size=batch)
    for seed in range(20):
        engines.submit(engine, engines.random_ids(tokens, seed), 1)

    engine.scheduler.plan()

    assert figure(plan("--model", miniature, *flags), "Callers") == len(engine.scheduler.running)


def test_a_config_alone_will_do_and_the_default_models_is_built_in(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(models.mistral3_config()))

    assert plan("--model", tmp_path, "--gpu", "all") == plan("--gpu", "all")


def test_an_adapter_on_an_fp8_model_takes_what_its_base_takes_once_it_is_loaded(plan, tmp_path):
    config = models.mistral3_config(family.MINISTRAL_3B)
    files = {
        "plain/config.json": config,
        "fp8/config.json": config | {"quantization_config": family.FP8},
        "tuned/adapter_config.json": {
            "peft_type": "LORA",
            "r": 4,
            "lora_alpha": 8,
            "base_model_name_or_path": "../fp8",
        },
        "tuned/adapter_model.safetensors": None,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))

    plain, tuned = (plan("--model", tmp_path / name, "--gpu", "all") for name in ("plain", "tuned"))

    assert plain == tuned
    assert "262,144" in tuned  # its whole context


@pytest.mark.parametrize("card", ["A100", "all"])
def test_the_manual_shows_what_the_command_prints(plan, card):
    assert plan("--gpu", card) in MANUAL


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--gpu t4", "one T4 card: the weights need 15.0 GiB, and 14.0 GiB is free. It fits on: A10, L4, "),
        ("--gpu a10g --kv-cache-tokens 131072", "131,072 tokens needs 20.0 GiB, and 3.9 GiB is left"),
        ("--gpu h200 --kv-cache-tokens 1000000", "It fits on none"),
        ("--gpu rtx-4090 --tokens 40000", "0 at once, of 40,000 tokens each (that is more than the context)"),
        ("--gpu 31.3GiB", "with 30.8 GiB free"),
        ("--gpu A100 --tokens 0", "--tokens: must be at least 1"),
        ("--gpu T4 --model demo", "On a T4 the matmuls are bitsandbytes'"),
        ("--device cpu", "Try --gpu A100"),
    ],
)
def test_other_spellings_and_what_does_not_fit(plan, flags, said):
    assert said in plan(*flags.split())


@pytest.mark.parametrize("card", ["V100", "24GB"])
def test_an_unknown_card_is_answered_with_the_known_ones(card, capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--gpu", card])

    assert "choose one of T4, A10, " in capsys.readouterr().err
