"""The decoder and its cache behind one call: spans in, logits out."""

from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter

import torch
from torch import Tensor

from mistral_serve.model.batch import Span, decode_batch, decode_inputs, mixed_batch
from mistral_serve.model.decoder import Decoder
from mistral_serve.model.graphs import Graph
from mistral_serve.runtime.hardware import upload


@dataclass
class Runner:
    decoder: Decoder
    cache: list[Tensor]
    graphs: list[Graph] = field(default_factory=list)

    @property
    def queues_work(self) -> bool:
        """Whether `forward` returns for a decode step while the device is still at it."""
        return bool(self.graphs)

    def forward(self, spans: list[Span]) -> Tensor:
        """Logits for each span's outputs, with the answers first. A call may be repeated: it writes the same cache."""
        if not self.decoder.kernels.prompts_apart:
            return self._pass(spans)
        logits = [self._pass(list(alike)) for _, alike in groupby(spans, attrgetter("is_decoding"))]
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def _pass(self, spans: list[Span]) -> Tensor:
        kernels, device = self.decoder.kernels, self.decoder.device
        if all(span.is_decoding for span in spans):
            rows, context = sum(span.outputs for span in spans), max(span.end for span in spans)
            for graph in self.graphs:
                if graph.fits(rows, context):
                    return graph.run(spans)
            if kernels.prompts_apart:
                return self.decoder.forward(
                    decode_batch(upload(decode_inputs(spans, rows), device), kernels), self.cache
                )
        return self.decoder.forward(mixed_batch(spans, kernels, device), self.cache)
