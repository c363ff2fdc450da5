"""Decode steps recorded once and replayed. A step is hundreds of small kernels, too many to launch from Python."""

import logging
import random
from dataclasses import dataclass

import torch
from torch import Tensor

from mistral_serve.kernels.check import require_close
from mistral_serve.model.batch import TABLE, TOKEN, Span, decode_batch, decode_inputs
from mistral_serve.model.decoder import Decoder
from mistral_serve.runtime.hardware import Capture, Replay, upload
from mistral_serve.schemas.paging import BLOCK_SIZE, blocks_for

log = logging.getLogger(__name__)

ROW_BUCKETS = (1, 2, 3, 4, 5, 8, 16, 24, 32, 48, 64, 96, 128)  # 2 to 5 are a lone stream with its guesses
GATHER_CONTEXTS = [512, 2048]  # a graph that gathers copies its whole width, so longer contexts run eagerly


@dataclass(frozen=True)
class Graph:
    inputs: Tensor  # [rows, TABLE + blocks]
    replay: Replay
    logits: Tensor

    def fits(self, rows: int, context: int) -> bool:
        return rows <= len(self.inputs) and TABLE + blocks_for(context) <= self.inputs.shape[1]

    def run(self, spans: list[Span], token_ids: Tensor | None = None) -> Tensor:
        """The logits are valid until any graph runs again. `token_ids` are on the device, and replace the spans'."""
        inputs = decode_inputs(spans, len(self.inputs))
        # The tables' further columns keep earlier steps' blocks, which lie past every row's position.
        self.inputs[:, : inputs.shape[1]].copy_(upload(inputs, self.inputs.device))
        if token_ids is not None:
            self.inputs[: len(token_ids), TOKEN] = token_ids
        self.replay()
        return self.logits[: sum(span.outputs for span in spans)]


def capture_graphs(decoder: Decoder, cache: list[Tensor], capture: Capture, max_rows: int) -> list[Graph]:
    """A checked graph for each bucket, smallest first. If any fails there are none, and decoding runs eagerly."""
    contexts = [decoder.config.max_positions] if decoder.kernels.attends_in_place else GATHER_CONTEXTS
    tokens = (len(cache[0]) - 1) * BLOCK_SIZE
    max_rows = min(max_rows, ROW_BUCKETS[-1], tokens, *contexts)
    buckets = [rows for rows in ROW_BUCKETS if rows < max_rows] + [max_rows]
    widths = {blocks_for(min(context, tokens)) for context in contexts}

    def record(rows: int, width: int) -> Graph:
        inputs = torch.zeros(rows, TABLE + width, dtype=torch.int64, device=decoder.device)
        replay, logits = capture(lambda: decoder.forward(decode_batch(inputs, decoder.kernels), cache))
        return Graph(inputs, replay, logits)

    try:
        # Largest first, so that the others fit in the memory that it has claimed.
        shapes = sorted(((rows, width) for rows in buckets for width in widths), reverse=True)
        graphs = [record(rows, width) for rows, width in shapes]
        for graph in graphs:
            _check(graph, decoder, cache)
    except Exception as error:
        log.warning("CUDA graphs are off and decoding runs eagerly, which is slower. A graph failed: %r", error)
        return []
    return graphs[::-1]


def _check(graph: Graph, decoder: Decoder, cache: list[Tensor]) -> None:
    """Replay on other tokens, positions and blocks than were recorded, and compare with the eager step."""
    rows, width = len(graph.inputs), graph.inputs.shape[1] - TABLE
    draw, length = random.Random(rows * width), min(rows + 40, width * BLOCK_SIZE)
    token_ids = [draw.randrange(decoder.config.vocabulary_size) for _ in range(rows)]
    table = draw.sample(range(1, len(cache[0])), blocks_for(length))

    replayed = graph.run([Span(token_ids, length - rows, table, outputs=rows)]).clone()
    require_close(replayed, decoder.forward(decode_batch(graph.inputs.clone(), decoder.kernels), cache))
