"""Tokens that an answer is likely to go on with, so that one pass can compute them all.

Each is still drawn from its own row of logits, and counts only if the draw agrees. A draw is a function of the logits,
the seed and the position, so a guess changes neither a token nor a log-probability, greedy or sampled.
"""

from contextlib import suppress
from dataclasses import dataclass

from mistral_serve.engine.constraints import Constraint
from mistral_serve.engine.sequence import Sequence
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas.json_text import ends_in_string

LONGEST_MATCH = 5


@dataclass(frozen=True)
class Guessing:
    """The rows that a step's answers may grow to: by what grammars dictate, which is all but sure, and by copying."""

    dictated_rows: int = 0
    copied_rows: int = 0
    shortest_match: int = 3

    def guesses(self, answers: list[Sequence]) -> dict[Sequence, list[int]]:
        found: dict[Sequence, list[int]] = {}
        rows = len(answers)
        constrained = [sequence for sequence in answers if sequence.constraint]
        ways = (constrained, self.dictated_rows, _dictated), (answers, self.copied_rows, self._copied)
        for sequences, most_rows, guess in ways:
            for sequence in sequences:
                if rows >= most_rows:
                    break
                room = min(most_rows - rows, sequence.max_tokens - sequence.generated - 1)
                if sequence not in found and (token_ids := guess(sequence, room)):
                    found[sequence] = token_ids
                    rows += len(token_ids)
        return found

    def is_worth_waiting(self, answers: list[Sequence], guesses: dict[Sequence, list[int]]) -> bool:
        """A step can guess only once the last one's tokens are read, and the device idles meanwhile.

        That costs each answer about a fifteenth of a token. A longer guess comes from a longer match, and is surer too.
        A grammar may dictate at any step, unless the reply is in free text, as it is before a call.
        """
        if 2 * sum(len(token_ids) ** 2 for token_ids in guesses.values()) >= len(answers):
            return True
        matchers = (sequence.constraint.matcher for sequence in answers if sequence.constraint)
        return len(answers) < self.dictated_rows and not all(matcher.is_accepting() for matcher in matchers)

    def _copied(self, sequence: Sequence, room: int) -> list[int]:
        token_ids = look_up(sequence, self.shortest_match)[:room]
        return sequence.constraint.fitting(token_ids) if token_ids and sequence.constraint else token_ids


def _dictated(sequence: Sequence, room: int) -> list[int]:
    """Keys and punctuation, up to where the model has something to say."""
    assert sequence.constraint
    token_ids: list[int] = []
    ahead = sequence.constraint
    with suppress(InvalidRequest):  # the reply finds that fault itself, if it gets there
        while len(token_ids) < room and (more := _next_dictated(ahead)):
            ahead = ahead if token_ids else ahead.copy()
            for token_id in more:
                ahead.advance(token_id)
            token_ids += more
    return token_ids[:room]


def _next_dictated(constraint: Constraint) -> list[int]:
    matcher, encode = constraint.matcher, constraint.shared.vocabulary.encode
    forced = matcher.compute_ff_bytes()
    if forced and (token_ids := constraint.fitting(matcher.compute_ff_tokens())):
        return token_ids
    # llguidance leaves out an end that may be part of a longer token, and stops at the optional space of a separator.
    text, end = constraint.text + forced, forced.decode(errors="ignore")
    if text.endswith((b",", b":")) and not ends_in_string(text):
        space = "" if b'":' in constraint.text[:-1] and b'": ' not in text else " "  # as the reply has had it so far
        for opening in ('"', '{"', "1"):
            token_ids = encode(end + space + opening)
            if constraint.fitting(token_ids) == token_ids:
                return token_ids[:-1] if opening == "1" else token_ids
    return constraint.fitting(encode(end)) if end else []


def look_up(sequence: Sequence, shortest_match: int) -> list[int]:
    """What followed the latest tokens when they last occurred. The longer the match, the more is guessed."""
    sequence.spelling += "".join(map(chr, sequence.token_ids[len(sequence.spelling) :]))
    text, end, count = sequence.spelling, len(sequence.spelling) - 1, 0
    for match in range(shortest_match, LONGEST_MATCH + 1):  # each goes on from the last, so the text is read once
        start = text.rfind(text[-match:], 0, end)
        if start < 0:
            break
        end, count = start + match, match - 1
    return sequence.token_ids[end : end + count]
