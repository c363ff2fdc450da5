"""A stand-in for an A100, for the code that chooses and launches GPU kernels. Tensors are on a CPU, or on `meta`."""

import contextlib
import os
from functools import partial
from unittest import mock

import torch

from mistral_serve import Settings
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.kernels.gpu import race
from mistral_serve.kernels.gpu.choice import gpu_kernels
from mistral_serve.model import decoder
from mistral_serve.model.decoder import Decoder
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices, nf4
from mistral_serve.runtime import hardware
from testbed import models
from testbed.engines import RandomTensors

A100 = hardware.Card("NVIDIA A100-SXM4-80GB", multiprocessors=108)


@contextlib.contextmanager
def card(home, seconds, model=A100):
    """`seconds(key)` says how long a candidate takes for a job. Yields the keys that were timed."""
    timed, ranking = [], race.Race.ranking

    def rank(self, job, candidates):
        def clock(work):
            key = f"{job}: {next(name for name in candidates if candidates[name] is work)}"
            timed.append(key)
            return seconds(key)

        self._clock = clock
        return ranking(self, job, candidates)

    with (
        mock.patch.object(hardware, "card", return_value=model),
        mock.patch.object(race.Race, "ranking", rank),
        mock.patch.dict(os.environ, TRITON_HOME=str(home)),
    ):
        yield timed


def triton_wins(key):
    return 1.0 if ": triton" in key else 2.0


def empty_matrix(shape, device):
    weights = shape[0] * shape[1]
    packed = torch.empty(weights // 2, 1, dtype=torch.uint8, device=device)
    return nf4.Matrix4bit(packed, torch.empty(weights // 64, device=device), tuple(shape))


def empty_projections(weights, device):
    """In place of the quantizer, which has a test of its own on such tensors."""
    return ([empty_matrix(part.shape, device) for part in parts] for _, _, parts in weights.projections())


@contextlib.contextmanager
def card_on_meta(home, seconds):
    """Tensors have no memory behind them, and so no values to check. The caller sees that Triton launches nothing."""
    generator = torch.Generator()
    with (
        card(home, seconds),
        mock.patch.object(race, "require_close"),
        mock.patch.object(torch, "Generator", return_value=generator),
        mock.patch.object(nf4, "random_matrix", lambda shape, generator: empty_matrix(shape, "meta")),
        mock.patch.object(decoder, "held_projections", partial(empty_projections, device="meta")),
    ):
        yield


def real_decoder(home, seconds=triton_wins, dtype=torch.bfloat16, layers=40, room_for_copies=0, text=models.REAL_TEXT):
    """The 24B decoder as a GPU holds it, on `meta`."""
    source, meta = models.mistral3_config(text | {"num_hidden_layers": layers}), torch.device("meta")
    config, tensors = parse_config(source), RandomTensors(source, meta, dtype)
    with card_on_meta(home, seconds):
        kernels = gpu_kernels(config, Settings(), meta, dtype, room_for_copies)
        return Decoder(Weights(Matrices(config, tensors), meta, dtype, "nf4"), kernels)
