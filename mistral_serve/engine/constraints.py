"""Constrained decoding: llguidance says, before each token, which ones keep the reply inside its grammar."""

import threading
from dataclasses import dataclass, replace

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from mistral_serve.engine.numbers import NumberLimit
from mistral_serve.errors import InvalidRequest
from mistral_serve.tokens import Grammar, Vocabulary


@dataclass
class Constraint:
    """One reply's place in its grammar."""

    matcher: LLMatcher
    field: str  # of the request, which an error names
    executor: LLExecutor  # llguidance's threads, which all of a model's constraints share
    numbers: NumberLimit
    tail: bytes = b""  # the end of the reply so far

    def copy(self) -> "Constraint":
        # Deep, or the copies would share a lexer, with its lock and its limit on states.
        return replace(self, matcher=self.matcher.deep_copy())

    def advance(self, token_id: int) -> None:
        self.matcher.consume_token(token_id)
        self.tail = self.numbers.tail_after(self.tail, token_id)
        self.raise_if_failed()

    def begin_with(self, token_ids: list[int]) -> bool:
        """Skip the start of a reply that the caller wrote. False if it does not fit."""
        return self.matcher.try_consume_tokens(token_ids) == len(token_ids)

    def raise_if_failed(self) -> None:
        if self.matcher.is_error():
            error = self.matcher.get_error().partition("\n")[0][:300]
            cause = "no value fits it, as when a `$ref` leads only to itself" if "NoExtension" in error else error
            raise InvalidRequest(self.field, f"cannot be enforced: {cause}")


def forbidden_tokens(constraints: list[Constraint], size: int) -> np.ndarray:
    """bool [constraints, size]: true for each token that may not come next. The rows are computed side by side."""
    allowed = allocate_token_bitmask(len(constraints), size)
    rows = [(constraint.matcher, row) for row, constraint in enumerate(constraints)]
    fill_next_token_bitmask_par(constraints[0].executor, rows, allowed)
    forbidden = np.unpackbits(~allowed.view(np.uint8), axis=1, count=size, bitorder="little").view(np.bool_)
    for constraint, row in zip(constraints, forbidden, strict=True):
        constraint.raise_if_failed()
        constraint.numbers.forbid(row, constraint.tail)
    return forbidden


class Grammars:
    """Compiles grammars for one model, in the caller's thread. `size` is the number of rows in the model's head."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self.size = size
        self._tables: tuple[LLTokenizer, NumberLimit] | None = None
        self._lock = threading.Lock()
        self._executor = LLExecutor()

    def load_tables(self) -> tuple[LLTokenizer, NumberLimit]:
        """Plain text needs none. Unlike compiling, building them holds the GIL: half a second for Mistral."""
        with self._lock:
            if self._tables is None:
                tokens = TokenizerWrapper(_Tokens(self._vocabulary, self.size))
                tokenizer = LLTokenizer(tokens, eos_token=sorted(self._vocabulary.stop_ids))
                self._tables = tokenizer, NumberLimit(self._vocabulary, self.size)
            return self._tables

    def compile(self, grammar: Grammar) -> Constraint:
        tokenizer, numbers = self.load_tables()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(tokenizer, grammar.text, log_level=0, limits=limits)
        constraint = Constraint(matcher, grammar.field, self._executor, numbers)
        # Some grammars fail only at their first mask, which should not be in the middle of a stream.
        forbidden_tokens([constraint], self.size)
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
