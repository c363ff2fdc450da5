"""From logits to tokens, for a whole batch. Each row follows its own request's settings and no other's."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.engine.constraints import Masks, next_masks
from mistral_serve.engine.history import History
from mistral_serve.engine.logprobs import report
from mistral_serve.engine.sequence import Sampling, Sequence, Token
from mistral_serve.errors import EngineError
from mistral_serve.runtime.hardware import upload

GROUP = 256  # tokens; see `_draw`

Step = Callable[[Tensor, list[Sequence]], Tensor]  # from some rows of scores and their sequences, a result for each


class NotFinite(EngineError):
    """Logits that hold NaN or infinity, from which any token would be junk."""


def sample(logits: Tensor, sequences: list[Sequence]) -> list[Token]:
    """Choose a token for each row. A call may be repeated: it gives the same tokens."""
    scores = logits.to(torch.float32, copy=True)  # [sequences, vocabulary]
    penalized = [row for row, sequence in enumerate(sequences) if sequence.sampling.penalized]
    _on_rows(penalized, _penalize, scores, sequences, out=scores)
    _add_biases(scores, sequences)
    constraints = {row: sequence.constraint for row, sequence in enumerate(sequences) if sequence.constraint}
    among_allowed = logits
    if constraints:
        masks = next_masks(list(constraints.values()), scores.shape[1])
        _constrain(scores, list(constraints), masks)
        if any(sequence.sampling.reports_allowed for sequence in sequences):
            among_allowed = _constrain(logits.to(torch.float32, copy=True), list(constraints), masks)

    chosen = scores.argmax(dim=1)
    # Sorting 131,072 scores is the dear part. Only top-p with no top-k needs it, so those rows are drawn apart.
    cutoffs = [_cutoff(sequence.sampling) for sequence in sequences]
    for cutoff, draw in (("none", _draw_from_all), ("top_k", _draw_from_best), ("top_p", _draw_from_best)):
        rows = [row for row in range(len(sequences)) if cutoffs[row] == cutoff]
        _on_rows(rows, draw, scores, sequences, out=chosen)

    token_ids = chosen.where(logits.amax(dim=1).isfinite(), -1).tolist()  # the step's one wait for the device
    if -1 in token_ids:
        raise NotFinite("the model computed NaN or infinity for this request; its weights may need another dtype")
    return report(token_ids, logits, among_allowed, sequences)


def _cutoff(sampling: Sampling) -> Literal["greedy", "top_k", "top_p", "none"]:
    """What first narrows the tokens that a row may draw."""
    if sampling.greedy:
        return "greedy"
    if sampling.top_k:
        return "top_k"
    return "top_p" if sampling.top_p < 1 else "none"


def _on_rows(rows: list[int], step: Step, scores: Tensor, sequences: list[Sequence], out: Tensor) -> None:
    if rows:
        index = upload(rows, scores.device)
        results = step(scores.index_select(0, index), [sequences[row] for row in rows])
        out.index_copy_(0, index, results)


def _penalize(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    """transformers' repetition penalty, over prompt and reply; then OpenAI's two, over the reply alone."""
    places, factors, offsets = [], [], []
    for row, sequence in enumerate(sequences):
        if sequence.history is None:
            sequence.history = History(sequence.prompt.token_ids)
        history = sequence.history.catch_up(sequence.token_ids)
        counts, sampling = history.counts, sequence.sampling
        places.append(row * scores.shape[1] + history.token_ids)
        factors.append(np.full(len(counts), sampling.repetition_penalty))
        offsets.append(sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0))
    index = upload(np.concatenate(places), scores.device)
    factor, offset = upload([np.concatenate(factors), np.concatenate(offsets)], scores.device, np.float32)
    seen = scores.view(-1).index_select(0, index)
    penalized = torch.where(seen < 0, seen * factor, seen / factor) - offset
    scores.view(-1).index_copy_(0, index, penalized)
    return scores


def _add_biases(scores: Tensor, sequences: list[Sequence]) -> None:
    uploaded: dict[int, tuple[Tensor, Tensor]] = {}  # once for all the choices of a request
    for row, sequence in enumerate(sequences):
        if bias := sequence.sampling.bias:
            if id(bias) not in uploaded:
                uploaded[id(bias)] = upload(bias[0], scores.device), upload(bias[1], scores.device, np.float32)
            scores[row].index_add_(0, *uploaded[id(bias)])


def _constrain(scores: Tensor, rows: list[int], masks: Masks) -> Tensor:
    """In place. `masks` has one for each of `rows`."""
    groups = [
        row * scores.shape[1] + np.array([heir, *others])
        for row, merges in zip(rows, masks.merges, strict=True)
        for heir, others in merges.items()
    ]
    if groups:
        width = max(map(len, groups))
        index = upload([np.pad(group, (0, width - len(group)), constant_values=-1) for group in groups], scores.device)
        merged = scores.view(-1)[index].masked_fill_(index < 0, -torch.inf).logsumexp(dim=1)
        scores.view(-1).index_copy_(0, index[:, 0], merged)
    index, forbidden = upload(rows, scores.device), upload(masks.forbidden, scores.device, np.bool_)
    return scores.index_copy_(0, index, scores.index_select(0, index).masked_fill_(forbidden, -torch.inf))


def _draw_from_all(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    return _draw(_probabilities(scores, sequences), sequences)


def _draw_from_best(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    limits = [min(sequence.sampling.top_k or scores.shape[1], scores.shape[1]) for sequence in sequences]
    best, token_ids = scores.topk(max(limits), dim=1)
    ranks = torch.arange(max(limits), device=scores.device)
    best.masked_fill_(ranks >= upload(limits, scores.device)[:, None], -torch.inf)
    probabilities = _probabilities(best, sequences)
    top_p = _column([sequence.sampling.top_p for sequence in sequences], scores.device)
    mass_of_better = probabilities.cumsum(dim=1) - probabilities
    probabilities.masked_fill_(mass_of_better >= top_p, 0)
    return _draw(torch.zeros_like(scores).scatter_(1, token_ids, probabilities), sequences)


def _probabilities(scores: Tensor, sequences: list[Sequence]) -> Tensor:
    temperature = _column([sequence.sampling.temperature for sequence in sequences], scores.device)
    probabilities = (scores / temperature).softmax(dim=1)
    if any(sequence.sampling.min_p for sequence in sequences):
        min_p = _column([sequence.sampling.min_p for sequence in sequences], scores.device)
        probabilities.masked_fill_(probabilities < min_p * probabilities.amax(dim=1, keepdim=True), 0)
    return probabilities


def _draw(weights: Tensor, sequences: list[Sequence]) -> Tensor:
    """The index with the largest weight over exponential noise, which is a draw in proportion to the weights.

    Searching a cumulative sum would do too, but then the rounding of another batch shape changes a seed's tokens.
    Drawing a group, and then a member of it, takes 768 random numbers a row in place of 131,072.
    """
    groups = F.pad(weights, (0, -weights.shape[1] % GROUP)).unflatten(1, (-1, GROUP))  # [rows, count, GROUP]
    count = groups.shape[1]
    generators = [sequence.sampling.generator(sequence.generated) for sequence in sequences]
    draws = [generator.standard_exponential(count + GROUP) for generator in generators]
    noise = upload(draws, weights.device, np.float32).clamp_(min=1e-30)
    group = (groups.sum(dim=2) / noise[:, :count]).argmax(dim=1)
    members = groups.gather(1, group[:, None, None].expand(-1, 1, GROUP))[:, 0]
    return group * GROUP + (members / noise[:, count:]).argmax(dim=1)


def _column(values: list[float], device: torch.device) -> Tensor:
    return upload([[value] for value in values], device, np.float32)
