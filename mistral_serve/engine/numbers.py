"""An end to a number's digits. JSON's grammar has none, so a model that sees no total can write zeros for ever.

A bound in the schema would do, but llguidance then takes no exponent, and no integer past 2**53.
"""

import re

import numpy as np

from mistral_serve.schemas.json_text import ends_in_string

MAX_DIGITS = 20  # any 64-bit integer, and more than a double tells apart
_FULL = re.compile(rb"(?:(?:\d\.?){%d}|\d[eE][+-]?\d{3})\Z" % MAX_DIGITS)


class NumberLimit:
    def __init__(self, tokens: list[bytes]) -> None:
        self._digits = np.array([token[:1].isdigit() for token in tokens])
        self._quote = tokens.index(b'"')

    def forbid(self, forbidden: np.ndarray, text: bytes) -> None:
        """Add the digits to one row of forbidden tokens, if the JSON ends in a number that is full and may end."""
        if not (text[-1:].isdigit() and _FULL.search(text[-2 * MAX_DIGITS :])):
            return
        if not forbidden[self._quote]:  # it is free text, or a string that may end here
            return
        if not ends_in_string(text) and not (forbidden | self._digits).all():
            forbidden |= self._digits
