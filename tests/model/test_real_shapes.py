"""The GPU's step at the 24B shapes, as far as a CPU can follow it. tests/test_gpu.py has the rest."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mistral_serve import Settings
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.engine import logprobs, sampling
from mistral_serve.engine.sampling import Draw, Sample
from mistral_serve.engine.sequence import Sampling, Sequence
from mistral_serve.kernels import Kernels
from mistral_serve.model.batch import TABLE, Span, decode_batch, mixed_batch
from mistral_serve.model.calibration import held_projections
from mistral_serve.model.decoder import Decoder
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices, feedback
from mistral_serve.runtime import hardware
from mistral_serve.schemas.tokens import Prompt
from testbed import family, models
from testbed.engines import RandomTensors
from tests.support import cards
from tests.support.modes import Capturable, CountLaunches, CountReads, tensors

DECODERS = pytest.mark.parametrize("text", [models.REAL_TEXT, family.DEVSTRAL_SMALL_2], ids=["mistral", "ministral3"])


@pytest.fixture
def launches(monkeypatch):
    """Triton launches nothing, and notes the arguments here."""
    noted = []
    kernel = pytest.importorskip("triton.runtime.jit").JITFunction
    monkeypatch.setattr(kernel, "run", lambda self, *arguments, **options: noted.append(arguments))
    return noted


def twins_win(key):
    return -cards.triton_wins(key)


def decode(decoder, rows):
    cache, inputs = decoder.new_cache(20000), torch.zeros(rows, TABLE + 128, dtype=torch.int64, device="meta")
    return lambda: decoder.forward(decode_batch(inputs, decoder.kernels), cache)


@pytest.mark.parametrize("seconds", [cards.triton_wins, twins_win])
@DECODERS
def test_a_decode_step_can_be_captured(launches, tmp_path, seconds, text):
    decoder = cards.real_decoder(tmp_path, seconds, layers=2, text=text)
    for rows in (1, 64):
        step = decode(decoder, rows)
        with Capturable("meta"), CountReads() as host:
            logits = step()
        assert (logits.shape, logits.dtype, host.reads) == ((rows, 131072), torch.bfloat16, 0)


@DECODERS
def test_a_decode_step_takes_at_most_450_launches(launches, tmp_path, text):
    decoder = cards.real_decoder(tmp_path, text=text)
    for rows in (1, 8, 64):
        step = decode(decoder, rows)
        launches.clear()
        with CountLaunches() as others:
            step()
        assert len(launches) == 40 * 10 + 1
        assert 0 < others.launches <= 450 - len(launches)


def test_all_decoding_rows_share_one_attention_call_only_where_it_reads_in_place():
    spans = [Span([1], start, list(range(200)), 1) for start in (3000, 2000, 40, 9)]
    in_place, cpu = Kernels(names={"attention": "triton"}), torch.device("cpu")
    assert [rows for rows, _ in mixed_batch(spans, in_place, cpu).segments] == [4]
    assert [rows for rows, _ in mixed_batch(spans, Kernels(), cpu).segments] == [2, 2]


@pytest.mark.parametrize(
    "fault", [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.ones(4), torch.rand_like]
)
def test_the_guard_catches_planted_faults(fault):
    x = torch.ones(4, device="meta")
    with pytest.raises((AssertionError, RuntimeError), match=r"captured|device"), Capturable("meta"):
        fault(x)


@pytest.mark.skipif(torch.__version__ < "2.11", reason="fake CUDA tensors need a driver in older versions")
@pytest.mark.parametrize("seconds", [cards.triton_wins, twins_win])
@torch.no_grad()
def test_a_mixed_step_keeps_every_tensor_on_the_gpu(launches, tmp_path, monkeypatch, seconds):
    kernels, cuda = cards.real_decoder(tmp_path, seconds, layers=2).kernels, torch.device("cuda", 0)
    source = models.mistral3_config(models.REAL_TEXT | {"num_hidden_layers": 2})
    stored, table = RandomTensors(source, "meta", torch.bfloat16), list(range(1, 200))
    monkeypatch.setattr("mistral_serve.model.decoder.held_projections", partial(cards.empty_projections, device=cuda))
    launches.clear()
    with FakeTensorMode(allow_non_fake_inputs=True):
        on_disk = {key: torch.empty(shape, dtype=torch.bfloat16) for key, shape in stored.shapes.items()}
        decoder = Decoder(Weights(Matrices(parse_config(source), on_disk), cuda, torch.bfloat16, "nf4"), kernels)
        picture = ([3, 4], torch.empty(2, 5120, dtype=torch.bfloat16, device=cuda))
        spans = [Span([1], 2999, table, 1), Span([1], 39, table, 1), Span([1] * 700, 0, table, 1, [picture])]
        logits = decoder.forward(mixed_batch(spans, kernels, cuda), decoder.new_cache(200))
    assert (logits.shape, logits.device) == ((3, 131072), cuda)
    # The matmul's counters were made with the kernels, on `meta`.
    assert {tensor.device for tensor in tensors(launches) if tensor.dtype != torch.int32} <= {cuda}


@pytest.mark.parametrize("samples", [[], [Prompt([1] * 9)]], ids=["by default", "calibrated"])
def test_quantizing_keeps_every_tensor_on_the_device_and_never_waits_for_it(samples):
    source, meta = models.mistral3_config(models.MINIATURE_TEXT | {"num_hidden_layers": 1}), torch.device("meta")
    weights = Weights(Matrices(parse_config(source), RandomTensors(source, "cpu", torch.bfloat16)), meta, None, "nf4")
    with mock.patch.object(feedback, "_round_in_turn", lambda grid, ideal, *_: ideal.byte()):  # slow on `meta`
        held = [part for parts in held_projections(weights, samples) for part in parts]
    assert [part.packed.device for part in held] == [meta] * 7


def test_sampling_and_scoring_never_wait_for_the_device(monkeypatch):
    """Tensors on `meta` have no values, so only the queued copies to the host are left out."""
    copies = []
    for module in (sampling, logprobs):
        monkeypatch.setattr(module, "download", lambda *tensors: copies.extend(tensors))
    kinds = [{}, {"top_k": 5}, {"top_p": 0.5}, {"repetition_penalty": 1.2}, {"temperature": 0, "top_logprobs": 3}]
    draws = [Draw(Sequence(Prompt([1, 2]), Sampling(**{"temperature": 1} | kind), 9), [7]) for kind in kinds]
    Sample(torch.empty(5, 131072, device="meta"), draws)
    assert sum(copy.numel() for copy in copies) == 5 + 2 * (1 + 3)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_card_without_bfloat16_computes_in_float16(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert hardware.choose_dtype(Settings(), torch.device("cuda")) == dtype
