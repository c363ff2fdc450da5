"""Keeping a reply on the token boundaries that the model was trained on.

A tokenizer joins a space or a bracket to the punctuation after it, but never to a digit. So a model that writes a lone
space after a key means to write a number. If the schema wants a string, it is left to open one with a quote of its own,
which it has never seen, and junk follows. Such a token is a *dead end*: all that may follow it would have been joined
to it. It is forbidden, and its probability goes to the token that leads on to a value, and not to `null` or `[]`.
"""

import re
from collections import defaultdict

import numpy as np
from llguidance import LLMatcher

from mistral_serve.schemas.json_text import ends_in_string

Merges = dict[int, list[int]]  # for an allowed token, the forbidden ones whose probability it takes

_PUNCTUATION = re.compile(rb'[\s":,\[\]{}-]+[\dtfn]?|[\dtfn]')
_OPENER = re.compile(rb'("?[:,])?( ?[\[{]+| )')
_NUMBER = re.compile(rb" ?-?\d?")
_MAY_FOLLOW = [bytes([byte]) for byte in b'0123456789-tfn"[]{}']
_TO_A_VALUE = [b"", b'"', b'{"', b'["', b"{", b"["]


class Boundaries:
    def __init__(self, tokens: list[bytes]) -> None:
        spellings = {id_: token for id_, token in enumerate(tokens) if _PUNCTUATION.fullmatch(token)}
        self._id_of = {token: id_ for id_, token in spellings.items()}
        self._openers = {id_: token for id_, token in spellings.items() if _OPENER.fullmatch(token)}
        # What means the same as an opener: itself before a line break, and for a space any start of a number.
        self._alike: dict[bytes, list[int]] = defaultdict(list)
        for id_, token in spellings.items():
            meaning = b" " if _NUMBER.fullmatch(token) else token.rstrip()
            if _OPENER.fullmatch(meaning):
                self._alike[meaning].append(id_)

    def mend(self, forbidden: np.ndarray, matcher: LLMatcher, text: bytes) -> Merges:
        """Add the dead ends to one row of forbidden tokens. `text` is the reply's JSON so far."""
        if not forbidden[self._id_of[b"t"]] and not forbidden[self._id_of[b" "]] and not forbidden[self._id_of[b":"]]:
            return {}  # it is free text, or a string of any characters
        allowed = {id_: token for id_, token in self._openers.items() if not forbidden[id_]}
        dead_ends = [id_ for id_, token in allowed.items() if self._is_dead_end(id_, forbidden, matcher, text)]
        forbidden[dead_ends] = True
        merges: Merges = defaultdict(list)
        for opener in dict.fromkeys(allowed.values()):
            for heir in self._allowed(opener, _TO_A_VALUE, forbidden)[:1]:
                merges[heir] += [id_ for id_ in self._alike[opener] if forbidden[id_]]
        return {heir: others for heir, others in merges.items() if others}

    def _is_dead_end(self, token_id: int, forbidden: np.ndarray, matcher: LLMatcher, text: bytes) -> bool:
        opener = self._openers[token_id]
        apart = (self._id_of[byte] for byte in _MAY_FOLLOW if opener + byte not in self._id_of)
        return (
            bool(self._allowed(opener, _MAY_FOLLOW, forbidden))
            and not any(matcher.validate_tokens([token_id, following]) == 2 for following in apart)
            and not ends_in_string(text + opener)  # where any byte may follow
        )

    def _allowed(self, opener: bytes, endings: list[bytes], forbidden: np.ndarray) -> list[int]:
        longer = (self._id_of.get(opener + ending) for ending in endings)
        return [id_ for id_ in longer if id_ is not None and not forbidden[id_]]
