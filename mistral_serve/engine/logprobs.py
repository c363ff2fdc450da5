"""The log-probabilities that a request asks for: of its reply's tokens, among the allowed ones, or of its prompt."""

from torch import Tensor

from mistral_serve.engine.sequence import Sequence, Token
from mistral_serve.runtime.hardware import upload

ALLOWED_REPORTED = 32
ROWS_AT_ONCE = 64  # of a prompt: 32 MiB in float32 at the real vocabulary


def report(token_ids: list[int], logits: Tensor, among_allowed: Tensor, sequences: list[Sequence]) -> list[Token]:
    """The tokens that were drawn. `among_allowed` are the logits as their grammars left them."""
    tokens = [Token(token_id) for token_id in token_ids]
    counts = {row: s.sampling.top_logprobs for row, s in enumerate(sequences) if s.sampling.top_logprobs is not None}
    if counts:
        wanted = logits.index_select(0, upload(list(counts), logits.device))
        scored = _scored(wanted, [token_ids[row] for row in counts], max(counts.values()))
        for (row, count), token in zip(counts.items(), scored, strict=True):
            tokens[row] = Token(token.id, token.logprob, token.top[:count])

    rows = [row for row, sequence in enumerate(sequences) if sequence.sampling.reports_allowed]
    if rows:
        allowed = among_allowed.index_select(0, upload(rows, logits.device))
        for row, token in zip(rows, _scored(allowed, [token_ids[row] for row in rows], ALLOWED_REPORTED), strict=True):
            tokens[row].allowed = token
    return tokens


def score_prompt(logits: Tensor, sequence: Sequence, start: int) -> None:
    """Score the prompt's tokens that follow the positions from `start` on. A call may be repeated."""
    following = sequence.token_ids[start + 1 : start + 1 + len(logits)]
    del sequence.shared.scores[start:]
    for first in range(0, len(following), ROWS_AT_ONCE):
        token_ids = following[first : first + ROWS_AT_ONCE]
        rows = logits[first : first + len(token_ids)]
        sequence.shared.scores += _scored(rows, token_ids, sequence.sampling.top_logprobs or 0)


def _scored(logits: Tensor, token_ids: list[int], top: int) -> list[Token]:
    logprobs = logits.float().log_softmax(dim=1)
    own = logprobs.gather(1, upload(token_ids, logits.device)[:, None])[:, 0].tolist()
    best = logprobs.topk(min(top, logprobs.shape[1]), dim=1)
    tops = [tuple(zip(*row, strict=True)) for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)]
    return [Token(*fields) for fields in zip(token_ids, own, tops, strict=True)]
