"""From logits to tokens, for a whole batch. Each row follows its own request's settings and no other's."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mistral_serve.engine.boundaries import Merges
from mistral_serve.engine.constraints import Masks, next_masks
from mistral_serve.engine.history import History
from mistral_serve.engine.logprobs import Report
from mistral_serve.engine.sequence import Sampling, Sequence, Token
from mistral_serve.errors import EngineError
from mistral_serve.runtime.hardware import download, upload, upload_flags

GROUP = 256  # tokens; see `_draw`


class Draw(NamedTuple):
    """What a row of logits is for: the token that comes next if a sequence goes on with some guessed ones."""

    sequence: Sequence
    guessed: list[int]

    @property
    def sampling(self) -> Sampling:
        return self.sequence.sampling


Step = Callable[[Tensor, list[Draw]], Tensor]  # from some rows of scores and their draws, a result for each


class NotFinite(EngineError):
    """Logits that hold NaN or infinity, from which any token would be junk."""


class Sample:
    """A token for each row. Making it only queues work on the device, and may be repeated: the tokens are the same."""

    def __init__(self, logits: Tensor, draws: list[Draw]) -> None:
        samplings = [draw.sampling for draw in draws]
        scores = logits.to(torch.float32, copy=True)  # [draws, vocabulary]
        penalized = [row for row, sampling in enumerate(samplings) if sampling.penalized]
        _on_rows(penalized, _penalize, scores, draws, out=scores)
        _add_biases(scores, samplings)
        among_allowed = logits
        if any(draw.sequence.constraint for draw in draws):
            constrain = _constrainer(*_masks(draws, scores.shape[1]), scores.device)
            constrain(scores)
            if any(sampling.reports_allowed for sampling in samplings):
                among_allowed = constrain(logits.to(torch.float32, copy=True))

        chosen = scores.argmax(dim=1)
        # Sorting 131,072 scores is the dear part. Only top-p with no top-k needs it, so those rows are drawn apart.
        cutoffs = list(map(_cutoff, samplings))
        for cutoff, step in (("none", _draw_from_all), ("top_k", _draw_from_best), ("top_p", _draw_from_best)):
            _on_rows([row for row, own in enumerate(cutoffs) if own == cutoff], step, scores, draws, out=chosen)
        self.chosen = chosen  # on the device
        self._report = Report(chosen, logits, among_allowed, samplings)
        self._token_ids = download(chosen.where(logits.amax(dim=1).isfinite(), -1))

    def read(self) -> list[Token]:
        """The step's one wait for the device."""
        [token_ids] = self._token_ids()
        if -1 in token_ids:
            raise NotFinite("the model computed NaN or infinity for this request; its weights may need another dtype")
        return self._report.tokens(token_ids)


def _cutoff(sampling: Sampling) -> Literal["greedy", "top_k", "top_p", "none"]:
    """What first narrows the tokens that a row may draw."""
    if sampling.greedy:
        return "greedy"
    if sampling.top_k:
        return "top_k"
    return "top_p" if sampling.top_p < 1 else "none"


def _on_rows(rows: list[int], step: Step, scores: Tensor, draws: list[Draw], out: Tensor) -> None:
    if rows:
        index = upload(rows, scores.device)
        out.index_copy_(0, index, step(scores.index_select(0, index), [draws[row] for row in rows]))


def _penalize(scores: Tensor, draws: list[Draw]) -> Tensor:
    """transformers' repetition penalty, over prompt and reply; then OpenAI's two, over the reply alone."""
    places, factors, offsets = [], [], []
    for row, (sequence, guessed) in enumerate(draws):
        known = sequence.history or History.of_prompt(sequence.prompt.token_ids)
        sequence.history = known.after(sequence.token_ids[known.length :])
        (token_ids, counts, _), sampling = sequence.history.after(guessed), sequence.sampling
        places.append(row * scores.shape[1] + token_ids)
        factors.append(np.full(len(counts), sampling.repetition_penalty))
        offsets.append(sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0))
    index = upload(np.concatenate(places), scores.device)
    factor, offset = upload([np.concatenate(factors), np.concatenate(offsets)], scores.device, np.float32)
    seen = scores.view(-1).index_select(0, index)
    penalized = torch.where(seen < 0, seen * factor, seen / factor) - offset
    scores.view(-1).index_copy_(0, index, penalized)
    return scores


def _add_biases(scores: Tensor, samplings: list[Sampling]) -> None:
    uploaded: dict[int, tuple[Tensor, Tensor]] = {}  # once for all the choices of a request
    for row, sampling in enumerate(samplings):
        if bias := sampling.bias:
            if id(bias) not in uploaded:
                uploaded[id(bias)] = upload(bias[0], scores.device), upload(bias[1], scores.device, np.float32)
            scores[row].index_add_(0, *uploaded[id(bias)])


def _masks(draws: list[Draw], size: int) -> tuple[list[int], Masks]:
    """The rows that have a grammar, and their masks. Copies of the grammars walk through their guesses together.

    llguidance's `rollback` would not do: it keeps the last mask, and may give it again for another text.
    """
    places = {row: draw.sequence.constraint for row, draw in enumerate(draws) if draw.sequence.constraint}
    forbidden: dict[int, np.ndarray] = {}
    merges: dict[int, Merges] = {}
    for depth in range(1 + max(len(draws[row].guessed) for row in places)):
        level = [row for row in places if len(draws[row].guessed) == depth]
        for row in level if depth else []:
            places[row] = places[row - 1].copy() if depth == 1 else places[row - 1]
            places[row].advance(draws[row].guessed[-1])
        masks = next_masks([places[row] for row in level], size)
        forbidden.update(zip(level, masks.forbidden, strict=True))
        merges.update(zip(level, masks.merges, strict=True))
    return list(places), Masks(np.stack([forbidden[row] for row in places]), [merges[row] for row in places])


def _constrainer(rows: list[int], masks: Masks, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function that applies the masks to those rows, in place."""
    groups = [
        row * masks.forbidden.shape[1] + np.array([heir, *others])
        for row, merges in zip(rows, masks.merges, strict=True)
        for heir, others in merges.items()
    ]
    width = max(map(len, groups), default=0)
    members = upload([np.pad(group, (0, width - len(group)), constant_values=-1) for group in groups], device)
    index, forbidden = upload(rows, device), upload_flags(masks.forbidden, device)

    def constrain(scores: Tensor) -> Tensor:
        if groups:  # A running sum, whose rounding the padding cannot change.
            merged = scores.view(-1)[members].masked_fill_(members < 0, -torch.inf).logcumsumexp(dim=1)
            scores.view(-1).index_copy_(0, members[:, 0], merged[:, -1])
        if len(rows) == len(scores):  # as in a job, which is spared two copies
            return scores.masked_fill_(forbidden, -torch.inf)
        return scores.index_copy_(0, index, scores.index_select(0, index).masked_fill_(forbidden, -torch.inf))

    return constrain


def _draw_from_all(scores: Tensor, draws: list[Draw]) -> Tensor:
    return _draw(_probabilities(scores, draws), draws)


def _draw_from_best(scores: Tensor, draws: list[Draw]) -> Tensor:
    """Both cuts are at a score, and keep all that tie with it. Which of them `topk` gives depends on the other rows."""
    limits = [min(draw.sampling.top_k or scores.shape[1], scores.shape[1]) for draw in draws]
    best, token_ids = scores.topk(max(limits), dim=1)
    scores.masked_fill_(scores < best.gather(1, upload(limits, scores.device)[:, None] - 1), -torch.inf)
    probabilities = _probabilities(scores, draws)
    ranked, top_p = probabilities.gather(1, token_ids), _column([draw.sampling.top_p for draw in draws], scores.device)
    needless = ranked.cumsum(dim=1) - ranked >= top_p  # as the better ones reach top-p without it
    least = best.masked_fill_(needless, torch.inf).amin(dim=1, keepdim=True)
    return _draw(probabilities.masked_fill_(scores < least, 0), draws)


def _probabilities(scores: Tensor, draws: list[Draw]) -> Tensor:
    temperature = _column([draw.sampling.temperature for draw in draws], scores.device)
    probabilities = (scores / temperature).softmax(dim=1)
    if any(draw.sampling.min_p for draw in draws):
        min_p = _column([draw.sampling.min_p for draw in draws], scores.device)
        probabilities.masked_fill_(probabilities < min_p * probabilities.amax(dim=1, keepdim=True), 0)
    return probabilities


def _draw(weights: Tensor, draws: list[Draw]) -> Tensor:
    """The index with the largest weight over exponential noise, which is a draw in proportion to the weights.

    Searching a cumulative sum would do too, but then the rounding of another machine changes a seed's tokens.
    Drawing a group, and then a member of it, takes 768 random numbers a row in place of 131,072.
    """
    groups = F.pad(weights, (0, -weights.shape[1] % GROUP)).unflatten(1, (-1, GROUP))  # [rows, count, GROUP]
    count = groups.shape[1]
    generators = [sequence.sampling.generator(sequence.generated + len(guessed)) for sequence, guessed in draws]
    numbers = [generator.standard_exponential(count + GROUP) for generator in generators]
    noise = upload(numbers, weights.device, np.float32).clamp_(min=1e-30)
    group = (groups.sum(dim=2) / noise[:, :count]).argmax(dim=1)
    members = groups.gather(1, group[:, None, None].expand(-1, 1, GROUP))[:, 0]
    return group * GROUP + (members / noise[:, count:]).argmax(dim=1)


def _column(values: list[float], device: torch.device) -> Tensor:
    return upload([[value] for value in values], device, np.float32)
