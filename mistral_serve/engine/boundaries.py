"""Keeping a reply on the token boundaries that the model was trained on.

A tokenizer joins a space or a bracket to the punctuation after it, but never to a digit. So a model that writes a lone
space after a key means to write a number. If the schema wants a string, it is left to open one with a quote of its own,
which it has never seen, and junk follows. Such a token is a *dead end*: the tokenizer writes it before nothing that may
follow. It is forbidden, and its probability goes to the token that leads on to a value, and not to `null` or `[]`.
Likewise a model that would open a string, where the schema wants a number, means that number and not `null`.
"""

import re
from collections import defaultdict
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher

from mistral_serve.schemas.json_text import ends_in_string

Merges = dict[int, list[int]]  # for an allowed token, the forbidden ones whose probability it takes

_OPENER = re.compile(rb'("?[:,])?( ?[\[{]+| )')
_SCALAR = re.compile(r' ?(-?\d?|"([$]|€|£)?)'.encode())  # the start of a number, or of a string that may hold one
_CONTENT = ['"', '{"', '["', '[{"', "[1", "[true", "[["]  # how a value that holds something starts
_SEQUELS = [*_CONTENT, *"0123456789-]}", "[]", "{}", "true", "false", "null"]


class Boundaries:
    def __init__(self, tokens: list[bytes], encode: Callable[[str], list[int]]) -> None:
        self._tokens = tokens
        self._only_in_text = encode("~")[0]
        # For each opener, the tokenizer's own tokens for it together with each sequel.
        self._spellings = {
            id_: [encode(token.decode() + sequel) for sequel in _SEQUELS]
            for id_, token in enumerate(tokens)
            if _OPENER.fullmatch(token)
        }
        # What means the same as an opener: itself before a line break, and for a space how a scalar starts.
        self._alike: dict[bytes, list[int]] = defaultdict(list)
        for id_, token in enumerate(tokens):
            if token and _OPENER.fullmatch(meaning := b" " if _SCALAR.fullmatch(token) else token.rstrip()):
                self._alike[meaning].append(id_)

    def mend(self, forbidden: np.ndarray, matcher: LLMatcher, text: bytes) -> Merges:
        """Add the dead ends to one row of forbidden tokens. `text` is the reply's JSON so far."""
        if not forbidden[self._only_in_text]:
            return {}
        heirs: dict[bytes, int] = {}
        dead_ends, needed = set(), set()
        for opener, spellings in self._spellings.items():
            if forbidden[opener] or ends_in_string(text + self._tokens[opener]):
                continue
            fitting = [ids for ids in spellings if matcher.validate_tokens(ids) == len(ids)]
            firsts = {ids[0] for ids in fitting}
            if opener in firsts:
                heirs[self._tokens[opener]] = opener
            elif firsts and not forbidden[list(firsts)].any():  # so that no value is lost
                dead_ends.add(opener)
                needed |= firsts
                if fitting[0] in spellings[: len(_CONTENT)]:
                    heirs[self._tokens[opener]] = fitting[0][0]
        forbidden[list(dead_ends - needed)] = True
        merges: Merges = defaultdict(list)
        for opener_text, heir in heirs.items():
            merges[heir] += [id_ for id_ in self._alike[opener_text] if forbidden[id_]]
        return {heir: others for heir, others in merges.items() if others}
