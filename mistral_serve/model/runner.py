"""The decoder and its cache behind one call: spans in, logits out."""

from dataclasses import dataclass, field

from torch import Tensor

from mistral_serve.model.batch import Span, mixed_batch
from mistral_serve.model.decoder import Decoder
from mistral_serve.model.graphs import Graph


@dataclass
class Runner:
    decoder: Decoder
    cache: list[Tensor]
    graphs: list[Graph] = field(default_factory=list)

    def forward(self, spans: list[Span]) -> Tensor:
        """Logits for each span's outputs, in order. Repeating a call does no harm: it writes the same cache."""
        if self.graphs and all(span.is_decoding for span in spans):
            rows, context = sum(span.outputs for span in spans), max(span.end for span in spans)
            for graph in self.graphs:
                if graph.fits(rows, context):
                    return graph.run(spans)
        return self.decoder.forward(mixed_batch(spans, self.decoder.kernels, self.decoder.device), self.cache)

    def clear(self, blocks: list[int]) -> None:
        for layer in self.cache:
            layer[blocks] = 0
