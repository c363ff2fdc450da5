"""An end to a number's digits. JSON's grammar has none, so a model that sees no total can write zeros for ever.

A bound in the schema would do, but llguidance then takes no exponent, and no integer past 2**53.
"""

import re

import numpy as np

from mistral_serve.tokens import Vocabulary

MAX_DIGITS = 20  # any 64-bit integer, and more than a double tells apart
_FULL = re.compile(rb"(?:(?:\d\.?){%d}|\d[eE][+-]?\d{3})\Z" % MAX_DIGITS)


class NumberLimit:
    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self._digits = np.array([vocabulary.bytes_of(token_id)[:1].isdigit() for token_id in range(size)])
        [self._quote] = vocabulary.encode('"')

    def tail_after(self, tail: bytes, token_id: int) -> bytes:
        """As much of a reply's end as `forbid` needs."""
        return (tail + self._vocabulary.bytes_of(token_id))[-2 * MAX_DIGITS :]

    def forbid(self, forbidden: np.ndarray, tail: bytes) -> None:
        """Add the digits to one row of forbidden tokens, if a number is full and the grammar lets it end."""
        if not (tail[-1:].isdigit() and _FULL.search(tail)):
            return
        in_number = forbidden[self._quote]  # a quote may follow digits only in a string, or in free text
        if in_number and not (forbidden | self._digits).all():
            forbidden |= self._digits
