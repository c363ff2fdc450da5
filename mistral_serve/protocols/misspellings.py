"""Unknown keys are ignored, since clients send many. But to ignore a misspelt option would change the answer."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas.slips import letters, names_by_slip

SENT_ON_PURPOSE = ("models", "reasoningEffort")  # by the clients of other servers


def refuse_misspellings(body: Mapping[str, Any], model: type[BaseModel], *path: str) -> None:
    """Also within the options that are objects. A client may send one value under two spellings."""
    options = {each.alias or name: each.default for name, each in model.model_fields.items() if not each.is_required()}
    slips = names_by_slip(*options)
    for key, value in body.items():
        if isinstance(options.get(key), BaseModel) and isinstance(value, Mapping):
            refuse_misspellings(value, type(options[key]), *path, key)
        meant = None if key in options or key in SENT_ON_PURPOSE else slips.get(letters(key))
        if meant and value not in (None, body.get(meant)):
            raise InvalidRequest((*path, key[:80]), f"no such option; did you mean `{meant}`?")
