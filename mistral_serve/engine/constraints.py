"""Constrained decoding: llguidance says, before each token, which ones keep the reply inside its grammar."""

import threading
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from mistral_serve.engine.boundaries import Boundaries, Merges
from mistral_serve.engine.numbers import NumberLimit
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas.tokens import Grammar, Vocabulary


@dataclass
class Constraint:
    """One reply's place in its grammar."""

    grammar: Grammar
    matcher: LLMatcher
    shared: "Grammars"
    reply: list[int] = field(default_factory=list)
    text: bytes = b""  # of the reply, from where its JSON may have begun

    def copy(self) -> "Constraint":
        # Deep, or the copies would share a lexer, with its lock and its limit on states.
        return replace(self, matcher=self.matcher.deep_copy(), reply=[*self.reply])

    def begin_with(self, token_ids: list[int]) -> bool:
        """Skip the start of a reply that the caller wrote. False if it does not fit."""
        for token_id in token_ids:
            self._note(token_id)
        return self.matcher.try_consume_tokens(token_ids) == len(token_ids)

    def advance(self, token_id: int) -> None:
        self._note(token_id)
        self.matcher.consume_token(token_id)
        self.recover()

    def fitting(self, token_ids: list[int]) -> list[int]:
        """As many of the first as the reply could go on with, short of its end."""
        token_ids = list(takewhile(lambda token_id: token_id not in self.shared.vocabulary.stop_ids, token_ids))
        return token_ids[: self.matcher.validate_tokens(token_ids)]

    def recover(self) -> bool:
        """If the grammar has failed, go on in its fallback and return true, or else raise.

        llguidance builds its lexer as it goes, so a pattern can prove too large in the middle of a reply.
        """
        if not self.matcher.is_error():
            return False
        if self.grammar.fallback is None:
            error = self.matcher.get_error().partition("\n")[0][:300]
            cause = "no value fits it, as when a `$ref` leads only to itself" if "NoExtension" in error else error
            raise InvalidRequest(self.grammar.field, f"cannot be enforced: {cause}")
        self.grammar = self.grammar.fallback()
        self.matcher = self.shared.matcher(self.grammar)
        self.matcher.consume_tokens(self.reply)
        self.recover()
        return True

    def _note(self, token_id: int) -> None:
        vocabulary = self.shared.vocabulary
        self.reply.append(token_id)
        self.text = b"" if token_id in vocabulary.control_ids else self.text + vocabulary.bytes_of(token_id)
        for opener in self.grammar.openers:  # the words before the JSON may have any quotes
            self.text = self.text.rpartition(opener)[2]


class Masks(NamedTuple):
    forbidden: np.ndarray  # bool [constraints, size]: the tokens that may not come next
    merges: list[Merges]


def next_masks(constraints: list[Constraint], size: int) -> Masks:
    """The rows are computed side by side."""
    shared = constraints[0].shared
    allowed = allocate_token_bitmask(len(constraints), size)
    rows = list(range(len(constraints)))
    while rows:
        fill_next_token_bitmask_par(shared.executor, [(constraints[row].matcher, row) for row in rows], allowed)
        rows = [row for row in rows if constraints[row].recover()]
    forbidden = np.unpackbits(~allowed.view(np.uint8), axis=1, count=size, bitorder="little").view(np.bool_)
    tables, merges = shared.load_tables(), []
    for constraint, row in zip(constraints, forbidden, strict=True):
        tables.numbers.forbid(row, constraint.text)
        merges.append(tables.boundaries.mend(row, constraint.matcher, constraint.text))
    return Masks(forbidden, merges)


class _Tables(NamedTuple):
    tokenizer: LLTokenizer
    numbers: NumberLimit
    boundaries: Boundaries


class Grammars:
    """Compiles grammars for one model, in the caller's thread. `size` is the number of rows in the model's head."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self.vocabulary = vocabulary
        self.size = size
        self._tables: _Tables | None = None
        self._lock = threading.Lock()
        self.executor = LLExecutor()  # llguidance's threads

    def load_tables(self) -> _Tables:
        """Plain text needs none. Unlike compiling, building them holds the GIL: half a second for Mistral."""
        with self._lock:
            if self._tables is None:
                spelt = _Tokens(self.vocabulary, self.size)
                tokenizer = LLTokenizer(TokenizerWrapper(spelt), eos_token=sorted(self.vocabulary.stop_ids))
                self._tables = _Tables(
                    tokenizer, NumberLimit(spelt.tokens), Boundaries(spelt.tokens, self.vocabulary.encode)
                )
            return self._tables

    def matcher(self, grammar: Grammar) -> LLMatcher:
        tokenizer = self.load_tables().tokenizer
        return LLMatcher(tokenizer, grammar.text, log_level=0, limits=LLParserLimits(verbose_errors=False))

    def compile(self, grammar: Grammar) -> Constraint:
        constraint = Constraint(grammar, self.matcher(grammar), self)
        constraint.recover()
        # Some grammars fail only at their first mask, which should not be in the middle of a stream.
        next_masks([constraint], self.size)
        return constraint


class _Tokens:
    """A vocabulary in the shape that llguidance reads."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self.tokens = [vocabulary.bytes_of(token_id) for token_id in range(size)]
        self.eos_token_id = min(vocabulary.stop_ids)
        self.special_token_ids = [id_ for id_ in vocabulary.control_ids | vocabulary.stop_ids if id_ < size]
        self._encode = vocabulary.encode

    def __call__(self, text: str | bytes) -> list[int]:
        return self._encode(text if isinstance(text, str) else text.decode())
