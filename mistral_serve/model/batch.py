"""From the parts of many sequences to the tensors of one forward pass."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mistral_serve.kernels import Kernels
from mistral_serve.kernels.chunks import Chunks
from mistral_serve.runtime.hardware import upload
from mistral_serve.schemas.paging import PADDING_BLOCK, blocks_for, slot_of

# A decode step's whole input is one matrix, so it takes one copy to the device. A row holds these, then its table.
TOKEN, POSITION, SLOT, TABLE = range(4)

GATHERED_TOKENS = 1 << 16  # the most that one gather copies: 256 MiB at the real shapes

Attend = Callable[[Tensor, Tensor], Tensor]  # queries [tokens, heads, dim] and a layer's cache, to the queries' shape


class Span(NamedTuple):
    """Consecutive tokens of one sequence. Those before `start` are in the cache already."""

    token_ids: list[int]
    start: int
    table: list[int]
    outputs: int  # how many of its last tokens need logits
    images: Sequence[tuple[list[int], Tensor]] = ()  # positions, and the embeddings that replace their tokens'
    is_prompt: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def is_decoding(self) -> bool:
        """Whether each token can be a row of a decode step."""
        return self.outputs == len(self.token_ids) and not self.is_prompt and not self.images


@dataclass
class Batch:
    """The tokens of many spans, end to end."""

    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    segments: list[tuple[int, Attend]]  # so many tokens attend in this way, then so many in that
    outputs: Tensor | None = None  # the tokens that need logits, if not all do
    images: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # tokens, and their embeddings
    is_prompt: bool = False  # whether any of it is


def decode_inputs(spans: list[Span], rows: int) -> np.ndarray:
    """A row for each token, padded to `rows`. A padding row reads and writes the padding block."""
    # The device waits for this, and NumPy would take several times as long to fill it.
    width = TABLE + blocks_for(max([span.end for span in spans]))
    inputs, at = array("q", [PADDING_BLOCK]) * (rows * width), 0
    for span in spans:
        table = span.table[: width - TABLE]
        for position, token_id in enumerate(span.token_ids, span.start):
            inputs[at : at + TABLE + len(table)] = array("q", [token_id, position, slot_of(table, position), *table])
            at += width
    return np.ndarray((rows, width), np.int64, inputs)


def decode_batch(inputs: Tensor, kernels: Kernels) -> Batch:
    tables, positions = inputs[:, TABLE:], inputs[:, POSITION]

    def attend(queries: Tensor, cache: Tensor) -> Tensor:
        return kernels.decode_attention(queries, cache, tables, positions)

    return Batch(inputs[:, TOKEN], positions, inputs[:, SLOT], [(len(inputs), attend)])


def mixed_batch(spans: list[Span], kernels: Kernels, device: torch.device) -> Batch:
    """Any spans, in their order. With the answers first, longest first, they need the fewest attention calls."""
    segments = []
    for group in _groups(spans, kernels.attends_in_place):
        if _is_row(group[0]):
            segments += decode_batch(upload(decode_inputs(group, len(group)), device), kernels).segments
        else:
            segments.append(_prompt_segment(group, kernels, device))

    tokens: list[tuple[int, int, int]] = []
    outputs: list[int] = []
    images = []
    for span in spans:
        for positions, embeddings in span.images:
            images.append((upload(np.array(positions) - span.start + len(tokens), device), embeddings))
        for position, token_id in enumerate(span.token_ids, span.start):
            tokens.append((token_id, position, slot_of(span.table, position)))
        outputs += range(len(tokens) - span.outputs, len(tokens))

    token_ids, token_positions, slots = upload(tokens, device).unbind(1)
    wanted = None if len(outputs) == len(tokens) else upload(outputs, device)
    return Batch(token_ids, token_positions, slots, segments, wanted, images, not all(map(_is_row, spans)))


def _is_row(span: Span) -> bool:
    return span.is_decoding and len(span.token_ids) == 1


def _prompt_segment(spans: list[Span], kernels: Kernels, device: torch.device) -> tuple[int, Attend]:
    chunks = Chunks([(span.start, span.end) for span in spans], [span.table for span in spans], device)
    tokens = sum(len(span.token_ids) for span in spans)
    return tokens, lambda queries, cache: kernels.prompt_attention(queries, cache, chunks)


def _groups(spans: list[Span], in_place: bool) -> list[list[Span]]:
    """The spans that share an attention call."""
    groups: list[list[Span]] = []
    for span in spans:
        if groups and _may_join(groups[-1], span, in_place):
            groups[-1].append(span)
        else:
            groups.append([span])
    return groups


def _may_join(group: list[Span], span: Span, in_place: bool) -> bool:
    longest = group[0]
    if not (_is_row(span) and _is_row(longest)):
        return _is_row(span) == _is_row(longest)
    # A gather pads each row to the longest, so there only rows of like length go together.
    alike = span.end <= longest.end <= 2 * span.end + 128
    return in_place or (alike and longest.end * (len(group) + 1) <= GATHERED_TOKENS)
