"""Unknown keys are ignored, since clients send many. But to ignore a misspelt option would change the answer."""

import functools
from collections.abc import Mapping
from string import ascii_lowercase
from typing import Any

from pydantic import BaseModel

from mistral_serve.errors import InvalidRequest

SENT_ON_PURPOSE = ("models", "reasoningEffort")  # by the clients of other servers
SHORT = 5  # letters. One more, fewer or other makes another word of such a name, as `speed` is to `seed`.


def refuse_misspellings(body: Mapping[str, Any], model: type[BaseModel], *path: str) -> None:
    """Also within the options that are objects. A client may send one value under two spellings."""
    options = {each.alias or name: each.default for name, each in model.model_fields.items() if not each.is_required()}
    slips = _slips(*options)
    for key, value in body.items():
        if isinstance(options.get(key), BaseModel) and isinstance(value, Mapping):
            refuse_misspellings(value, type(options[key]), *path, key)
        meant = None if key in options or key in SENT_ON_PURPOSE else slips.get(_letters(key))
        if meant and value not in (None, body.get(meant)):
            raise InvalidRequest((*path, key[:80]), f"no such option; did you mean `{meant}`?")


@functools.cache
def _slips(*options: str) -> dict[str, str]:
    """The option for each spelling that is one slip from it. A table, since a body may hold half a million keys."""
    slips: dict[str, str] = {}
    for option in options:
        word = _letters(option)
        cuts = [(word[:place], word[place:]) for place in range(len(word) + 1)]
        near = [word + "s", word.removesuffix("s"), *(start + rest[1::-1] + rest[2:] for start, rest in cuts)]
        for letter in ("", *ascii_lowercase) if len(word) > SHORT else ():
            near += [start + letter + rest[replaced:] for start, rest in cuts for replaced in (0, 1)]
        slips |= dict.fromkeys(near, option)
    return slips


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")
