"""The log-probabilities that a request asks for: of its reply's tokens, among the allowed ones, or of its prompt."""

from collections import defaultdict

from torch import Tensor

from mistral_serve.engine.sequence import Sampling, Sequence, Token
from mistral_serve.runtime.hardware import download, upload

ALLOWED_REPORTED = 32
ROWS_AT_ONCE = 64  # of a prompt: 32 MiB in float32 at the real vocabulary


class Scores:
    """Of one token for each row. Making them only queues work on the device, and `read` waits for it."""

    def __init__(self, logits: Tensor, token_ids: Tensor, top: int) -> None:
        logprobs = logits.float().log_softmax(dim=1)
        best = logprobs.topk(min(top, logprobs.shape[1]), dim=1)
        self._values = download(token_ids, logprobs.gather(1, token_ids[:, None])[:, 0], best.indices, best.values)

    def read(self) -> list[Token]:
        rows = zip(*self._values(), strict=True)
        return [Token(token_id, own, tuple(zip(*best, strict=True))) for token_id, own, *best in rows]


class Report:
    """What each row's request wants to know of its chosen token. `among_allowed` are the logits under the grammars."""

    def __init__(self, chosen: Tensor, logits: Tensor, among_allowed: Tensor, samplings: list[Sampling]) -> None:
        def scores(of: Tensor, rows: list[int], top: int) -> tuple[list[int], Scores]:
            index = upload(rows, of.device)
            return rows, Scores(of.index_select(0, index), chosen.index_select(0, index), top)

        by_count = defaultdict(list)  # apart, since the order in which `topk` gives equals depends on their count
        for row, sampling in enumerate(samplings):
            if sampling.top_logprobs is not None:
                by_count[sampling.top_logprobs].append(row)
        self._own = [scores(logits, rows, count) for count, rows in by_count.items()]
        rows = [row for row, sampling in enumerate(samplings) if sampling.reports_allowed]
        self._allowed = [scores(among_allowed, rows, ALLOWED_REPORTED)] if rows else []

    def tokens(self, token_ids: list[int]) -> list[Token]:
        tokens = list(map(Token, token_ids))
        for rows, scores in self._own:
            for row, token in zip(rows, scores.read(), strict=True):
                tokens[row] = token
        for rows, scores in self._allowed:
            for row, token in zip(rows, scores.read(), strict=True):
                tokens[row].allowed = token
        return tokens


def score_prompt(logits: Tensor, sequence: Sequence, start: int) -> None:
    """Score the prompt's tokens that follow the positions from `start` on. A call may be repeated."""
    following = sequence.token_ids[start + 1 : start + 1 + len(logits)]
    del sequence.shared.scores[start:]
    for first in range(0, len(following), ROWS_AT_ONCE):
        token_ids = upload(following[first : first + ROWS_AT_ONCE], logits.device)
        rows = logits[first : first + len(token_ids)]
        sequence.shared.scores += Scores(rows, token_ids, sequence.sampling.top_logprobs or 0).read()
