"""Which kernels serve on a CPU, and what happens when one is missing or wrong."""

import logging

import pytest

from mistral_serve.kernels import JOBS
from mistral_serve.kernels.cpu import build
from mistral_serve.model.batch import Span
from mistral_serve.runtime import hardware
from testbed.engines import all_logits, engine_for, generate, random_ids, relative_error

NF4 = {"quantization": "nf4", "dtype": "auto"}
FAULTS = {
    "no build": ("#include <math.h>", "#include <none.h>"),
    "wrong": ("? 4 : 0", "? 0 : 4"),
    "norm": (" * widen(weight[i])", ""),
    "rope": ("widen(keys[i])", "widen(own[i])"),
    "swiglu": ("exponential(-gate)", "exponential(gate)"),
    "attention": (" * decays[q]", ""),
}


def stepwise_logits(runner):
    """Of a token after a prompt, so that decode attention has a part in them."""
    token_ids, table = random_ids(40), [3, 1, 2]
    runner.forward([Span(token_ids[:39], 0, table, outputs=0)])
    return runner.forward([Span(token_ids[39:], 39, table, outputs=1)])


def test_our_kernel_is_the_default_and_float32_keeps_exact_arithmetic(miniature):
    default, exact = engine_for(miniature, **NF4), engine_for(miniature, quantization="nf4", dtype="float32")
    assert default.runner.decoder.kernels.names["matmul"].startswith("c-")
    assert not any(name.startswith("c") for name in exact.runner.decoder.kernels.names.values())
    error = relative_error(*(all_logits(engine.runner, random_ids(40)) for engine in (default, exact)))
    assert 0.001 < error < 0.05
    assert (
        not engine_for(miniature, custom_kernels=False, **NF4).runner.decoder.kernels.names["matmul"].startswith("c-")
    )


def test_unquantized_bfloat16_weights_are_read_as_they_are_stored_and_lose_nothing(miniature, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: False)  # so `auto` is float32
    ours, exact = engine_for(miniature, dtype="auto").runner, engine_for(miniature).runner
    assert (ours.decoder.kernels.names["matmul"][:2], exact.decoder.kernels.names["matmul"]) == ("c-", "torch")
    assert relative_error(all_logits(ours, random_ids(40)), all_logits(exact, random_ids(40))) < 1e-4


def plant(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if kind == "no compiler":
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.delenv("CC", raising=False)
        return
    for source in build.SOURCES:
        (tmp_path / source.name).write_text(source.read_text().replace(*FAULTS[kind]))
    monkeypatch.setattr(build, "SOURCES", sorted(tmp_path.glob("*.[ch]")))


@pytest.mark.parametrize(
    ("fault", "line"), [("no compiler", "Install gcc"), ("no build", "none.h"), ("wrong", "differs from the plain")]
)
def test_without_the_kernel_one_line_says_why_and_the_answer_is_the_same(
    miniature, tmp_path, monkeypatch, caplog, fault, line
):
    expected = all_logits(engine_for(miniature, quantization="nf4").runner, random_ids(40))
    plant(fault, tmp_path, monkeypatch)
    engine = engine_for(miniature, **NF4)
    [warning] = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert line in warning
    assert engine.runner.decoder.kernels.names["matmul"] == "bitsandbytes"
    assert relative_error(all_logits(engine.runner, random_ids(40)), expected) < 0.05
    assert len(generate(engine, [[1, 2000]], 3)[0]) == 3


@pytest.mark.parametrize("job", [job for job in JOBS.values() if job in FAULTS])
def test_an_operation_that_is_wrong_gives_way_alone(miniature, tmp_path, monkeypatch, caplog, job):
    expected = stepwise_logits(engine_for(miniature, quantization="nf4").runner)
    plant(job, tmp_path, monkeypatch)
    runner = engine_for(miniature, **NF4).runner
    in_torch = {name for name, kernel in runner.decoder.kernels.names.items() if kernel == "torch"}
    assert in_torch == ({job, "prompt_attention"} if job == "attention" else {job})
    assert f"For {job}, our kernel is not used" in caplog.text
    assert relative_error(stepwise_logits(runner), expected) < 0.05


@pytest.mark.parametrize(("dtype", "fused"), [("bfloat16", "c"), ("float16", "torch")])
def test_a_narrow_type_that_is_asked_for_still_gets_our_matmul(miniature, dtype, fused):
    runner = engine_for(miniature, quantization="nf4", dtype=dtype).runner
    names = runner.decoder.kernels.names
    assert (names["matmul"][:2], names["attention"]) == ("c-", fused)
    assert (
        relative_error(stepwise_logits(runner), stepwise_logits(engine_for(miniature, quantization="nf4").runner))
        < 0.05
    )


def test_with_no_rounding_our_operations_give_the_plain_paths_tokens(miniature, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_bfloat16", lambda: False)  # so `auto` is float32
    ours, prompts = engine_for(miniature, dtype="auto", tokens_per_step=24), [random_ids(n, n) for n in (1, 15, 70)]
    assert ours.runner.decoder.kernels.attends_in_place
    assert generate(ours, prompts, 20) == generate(engine_for(miniature), prompts, 20)
