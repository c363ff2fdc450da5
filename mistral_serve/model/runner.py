"""The decoder and its cache behind one call: spans in, logits out."""

from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from mistral_serve.model.batch import Span, decode_batch, decode_inputs, mixed_batch
from mistral_serve.model.decoder import Decoder
from mistral_serve.model.graphs import Graph
from mistral_serve.runtime.hardware import upload


class Ahead(NamedTuple):
    """A pass that was launched before anyone asked for it."""

    spans: list[Span]
    logits: Tensor

    def logits_of(self, spans: list[Span]) -> Tensor | None:
        """None unless it has computed them all. A sequence is known by its table, which it loses with its blocks."""
        rows = {(id(span.table), span.start, span.end): row for row, span in enumerate(self.spans)}
        found = [rows.get((id(span.table), span.start, span.end)) for span in spans]
        return None if None in found else self.logits.index_select(0, upload(found, self.logits.device))


@dataclass
class Runner:
    decoder: Decoder
    cache: list[Tensor]
    graphs: list[Graph] = field(default_factory=list)
    _ahead: Ahead | None = None

    @property
    def queues_work(self) -> bool:
        """Whether `forward` returns for a decode step while the device is still at it."""
        return bool(self.graphs)

    def forward(self, spans: list[Span]) -> Tensor:
        """Logits for each span's outputs, with the answers first. A call may be repeated: it writes the same cache."""
        ahead, self._ahead = self._ahead, None
        if ahead and (logits := ahead.logits_of(spans)) is not None:
            return logits
        if not self.decoder.kernels.prompts_apart:
            return self._pass(spans)
        parts = [self._pass(list(alike)) for _, alike in groupby(spans, attrgetter("is_decoding"))]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def can_run_ahead(self, rows: int, context: int) -> bool:
        return any(graph.fits(rows, context) for graph in self.graphs)

    def run_ahead(self, spans: list[Span], token_ids: Tensor) -> None:
        """Launch the pass that follows some single rows, for the next `forward`. Only the device has its tokens."""
        following = [Span([0], span.end, span.table, outputs=1) for span in spans]
        if graph := self._graph_for(following):
            self._ahead = Ahead(following, graph.run(following, token_ids))

    def _pass(self, spans: list[Span]) -> Tensor:
        kernels, device = self.decoder.kernels, self.decoder.device
        if all(span.is_decoding for span in spans):
            if graph := self._graph_for(spans):
                return graph.run(spans)
            if kernels.prompts_apart:
                inputs = decode_inputs(spans, sum(span.outputs for span in spans))
                return self.decoder.forward(decode_batch(upload(inputs, device), kernels), self.cache)
        return self.decoder.forward(mixed_batch(spans, kernels, device), self.cache)

    def _graph_for(self, spans: list[Span]) -> Graph | None:
        rows, context = sum(span.outputs for span in spans), max(span.end for span in spans)
        return next((graph for graph in self.graphs if graph.fits(rows, context)), None)
