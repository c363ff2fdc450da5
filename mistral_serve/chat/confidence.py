"""How sure the model was of each value in a JSON reply: its probability among the values that the schema allows.

A token's own probability does not say that. One text can be cut into tokens in many ways, which compete with each
other, and one token can span the end of a value and the start of the next. So the reply is scored a byte at a time:
of the tokens that have agreed with it so far, what share agrees on this byte too? A value's score is the product.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from mistral_serve.errors import FieldPath, InvalidRequest
from mistral_serve.schemas.json_text import parse_json

# UTF-8 has neither byte.
_STOP = b"\xfe"
_UNLISTED = b"\xff"  # stands for all the tokens that were too unlikely to be listed, and agrees with nothing

_IN_NUMBER = b"0123456789.eE+-"
_LEXEME = re.compile(rb'"(?:[^"\\]|\\.)*"|[\w.+-]+|\S')
_IDLE_ZEROS = re.compile(rb"-?\d+(?:\.\d*[1-9]|(?=\.))(\.?0*)")  # the end of 2.50 or 2.00, without which it is the same


class Choice(NamedTuple):
    """One step of a reply. Probabilities are among the tokens that the grammar allowed. A stop token has no bytes."""

    token: bytes
    probability: float
    likeliest: Sequence[tuple[bytes, float]]  # with or without the token that was taken


def field_confidence(choices: Sequence[Choice]) -> dict[FieldPath, float]:
    """A probability for each value, by its path. There are none if the reply is not whole JSON.

    A list or an object has the least of its values' scores and of its own shape's: its length, or which keys it has.
    """
    text = b"".join(choice.token for choice in choices)
    try:
        parse_json(text, "reply")
    except InvalidRequest:
        return {}
    scorer = _Scorer(text, _Rivals(choices))
    scorer.value(())
    return scorer.scores


class _Rivals:
    """The tokens that could have been taken and agree with the reply so far, each by the bytes that it has left.

    One that has run out says nothing of the next byte, since the model was never asked what follows it. It is taken to
    go on as the others do (the Kaplan-Meier estimate), until the reply's next token gives it a distribution again.
    """

    def __init__(self, choices: Sequence[Choice]) -> None:
        self._choices = iter(choices)
        self._shares = {b"": 1.0}
        self._left = 0  # bytes of the token that was taken

    def respell(self, same_meaning: Callable[[bytes], bytes]) -> None:
        """Rewrite what is left of each rival, where JSON has several ways to say one thing."""
        self._refill()
        shares: dict[bytes, float] = defaultdict(float)
        for rest, share in self._shares.items():
            shares[rest and same_meaning(rest)] += share
        self._shares = shares

    def narrow(self, agrees: Callable[[int], bool]) -> float:
        """Drop the rivals whose next byte does not agree, and return the chance that it does."""
        self._refill()
        ended = self._shares.pop(b"", 0.0)
        agreeing = {rest: share for rest, share in self._shares.items() if agrees(rest[0])}
        known, kept = sum(self._shares.values()), sum(agreeing.values())
        self._shares = {rest: share / kept * known for rest, share in agreeing.items() if kept}
        self._shares[b""] = ended if kept else 1.0
        return kept / known if kept else 0.0

    def take(self, byte: int) -> float:
        """Move past the reply's next byte, and return its chance."""
        chance = self.narrow(lambda other: other == byte)
        self.respell(lambda rest: rest[1:])
        self._left -= 1
        return chance

    def skip_spaces(self, count: int) -> None:
        """Move past white space between lexemes, which is free: a rival may have more of it, or none."""
        self.respell(_unspaced)
        for _ in range(count):
            self._left -= 1
            self.respell(_unspaced)

    def _refill(self) -> None:
        if self._left:
            return
        choice = next(self._choices, Choice(b"", 1.0, ()))
        tokens = list(choice.likeliest)
        if all(token != choice.token for token, _ in tokens):
            tokens.append((choice.token, choice.probability))
        tokens.append((_UNLISTED, max(1 - sum(probability for _, probability in tokens), 0)))

        ended = self._shares.pop(b"", 0.0)
        for token, probability in tokens:
            rest = token or _STOP
            self._shares[rest] = self._shares.get(rest, 0.0) + ended * probability
        self._left = len(choice.token or _STOP)


class _Scorer:
    """Walks valid JSON, and charges each byte's chance to the value that it decides."""

    def __init__(self, text: bytes, rivals: _Rivals) -> None:
        self.scores: dict[FieldPath, float] = {}
        self._rivals = rivals
        self._lexemes = _lexemes(text)
        self._spaces, self._next = next(self._lexemes)

    def value(self, path: FieldPath) -> float:
        if self._next in (b"{", b"["):
            score = self._container(path)
        elif self._next[0] in _IN_NUMBER:
            score = self._number()
        else:
            score = self._take(self._begin())
        self.scores[path] = score
        return score

    def _container(self, path: FieldPath) -> float:
        has_keys = self._next == b"{"
        shape = self._take(self._begin())
        scores: list[float] = []
        while self._next not in (b"}", b"]"):
            step: str | int = len(scores)
            if scores:
                shape *= self._take(self._begin())  # the comma
            if has_keys:
                step = json.loads(self._next)
                shape *= self._take(self._begin())
                shape *= self._take(self._begin())  # the colon
            scores.append(self.value((*path, step)))
        shape *= self._take(self._begin())
        return min([shape, *scores])

    def _number(self) -> float:
        """A number has no closing mark, so it is also charged for ending where it does."""
        number = self._begin()
        fraction = _IDLE_ZEROS.fullmatch(number)
        zeros = fraction[1] if fraction else b""
        score = self._take(number.removesuffix(zeros))
        for index, byte in enumerate(zeros):
            self._rivals.respell(partial(_padded, zeros=zeros[index:]))
            score *= self._rivals.take(byte)
        if fraction:
            self._rivals.respell(lambda rest: rest.lstrip(b"0"))
        return score * self._rivals.narrow(lambda byte: byte not in _IN_NUMBER + _UNLISTED)

    def _begin(self) -> bytes:
        """Move to the start of the next lexeme, and return it."""
        lexeme = self._next
        self._rivals.skip_spaces(self._spaces)
        self._spaces, self._next = next(self._lexemes, (0, b""))
        return lexeme

    def _take(self, text: bytes) -> float:
        return math.prod(map(self._rivals.take, text))


def _lexemes(text: bytes) -> Iterator[tuple[int, bytes]]:
    """Each with the count of spaces before it."""
    end = 0
    for match in _LEXEME.finditer(text):
        yield match.start() - end, match[0]
        end = match.end()


def _unspaced(rest: bytes) -> bytes:
    return rest.lstrip(b" \t\r\n")


def _padded(rest: bytes, zeros: bytes) -> bytes:
    """A rival that ends the number before its idle zeros gives the same value."""
    return rest if rest[0] in _IN_NUMBER + _UNLISTED else zeros + rest
