"""The operations that a step is made of. Each has a plain twin, against which its fast forms are checked."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.kernels import plain
from mistral_serve.kernels.chunks import Chunks
from mistral_serve.quant import Dense, Matrix, Reordered

Linear = Callable[[Tensor], Tensor]  # [rows, inputs] to [rows, outputs]

# By an operation's name in `Kernels`, its name in the log and the metrics.
JOBS = {
    "add_norm": "norm",
    "rope_and_store": "rope",
    "swiglu": "swiglu",
    "decode_attention": "attention",
    "prompt_attention": "prompt_attention",
}


class Projection(NamedTuple):
    """Multiplies by one matrix. The few rows of answers and the many of prompts may each have their own way."""

    linear: Linear
    of_prompts: Linear | None = None

    def __call__(self, x: Tensor, is_prompt: bool = False) -> Tensor:
        return self.of_prompts(x) if is_prompt and self.of_prompts else self.linear(x)


def plain_projection(matrix: Matrix) -> Projection:
    return Projection(matrix.matmul)


class Tables(NamedTuple):
    """The decoder's two ends."""

    embeddings: Callable[[Tensor], Tensor]  # from token ids to their rows
    head: Linear

    @classmethod
    def of(cls, embeddings: Tensor, head: Linear) -> "Tables":
        return cls(partial(F.embedding, weight=embeddings), head)


def plain_tables(embeddings: Tensor, head: Tensor) -> Tables:
    return Tables.of(embeddings, Dense(head).matmul)


@dataclass(frozen=True)
class Kernels:
    """What does each job of the decoder. `plain` says what the jobs are."""

    projection: Callable[[Matrix], Projection] = plain_projection
    tables: Callable[[Tensor, Tensor], Tables] = plain_tables
    add_norm: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]] = plain.add_norm
    rope_and_store: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor] = plain.rope_and_store
    swiglu: Callable[[Tensor], Tensor] = plain.swiglu
    decode_attention: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = plain.gather_attention
    prompt_attention: Callable[[Tensor, Tensor, Chunks], Tensor] = plain.gather_prompts

    cache_dtype: torch.dtype | None = None  # if not the activations'
    extra_rows_are_cheap: bool = False  # whether a step of five rows takes about as long as a step of one
    prompts_apart: bool = False  # whether answers get a pass of their own, so that no prompt changes their rounding
    names: dict[str, str] = field(default_factory=dict)  # by job, for the log and the metrics

    @property
    def attends_in_place(self) -> bool:
        return self.names.get("attention", "torch") != "torch"

    def project(self, matrix: Matrix) -> Projection:
        """`projection`, which need not know that a matrix may want its inputs in another order."""
        if not isinstance(matrix, Reordered):
            return self.projection(matrix)
        linear, of_prompts = self.projection(matrix.matrix)
        return Projection(*(partial(_in_order, way, matrix.order) for way in (linear, of_prompts) if way))


def _in_order(linear: Linear, order: Tensor, x: Tensor) -> Tensor:
    return linear(x.index_select(1, order))
