"""An end to a number's digits. JSON's grammar has none, so a model that sees no total can write zeros for ever.

A bound in the schema would do, but llguidance then takes no exponent, and no integer past 2**53.
"""

import re

import numpy as np

from mistral_serve.tokens import Vocabulary

MAX_DIGITS = 20  # any 64-bit integer, and more than a double tells apart
_FULL = re.compile(rb"(?:(?:\d\.?){%d}|\d[eE][+-]?\d{3})\Z" % MAX_DIGITS)
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_CONTROL = b"\xff"  # stands for any control token; UTF-8 has no such byte


class NumberLimit:
    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = vocabulary
        self._digits = np.array([vocabulary.bytes_of(token_id)[:1].isdigit() for token_id in range(size)])
        [self._quote] = vocabulary.encode('"')

    def forbid(self, forbidden: np.ndarray, reply: list[int], openers: tuple[bytes, ...]) -> None:
        """Add the digits to one row of forbidden tokens, if the reply ends in a number that is full and may end."""
        if not (self._spell(reply[-1:])[-1:].isdigit() and _FULL.search(self._spell(reply[-2 * MAX_DIGITS :]))):
            return
        if not forbidden[self._quote]:  # it is free text, or a string that may end here
            return
        text = self._spell(reply)
        for opener in (_CONTROL, *openers):  # the words before the JSON may have any quotes
            text = text.rpartition(opener)[2]
        in_string = b'"' in _STRING.sub(b"", text)
        if not in_string and not (forbidden | self._digits).all():
            forbidden |= self._digits

    def _spell(self, token_ids: list[int]) -> bytes:
        control_ids, bytes_of = self._vocabulary.control_ids, self._vocabulary.bytes_of
        return b"".join(_CONTROL if token_id in control_ids else bytes_of(token_id) for token_id in token_ids)
