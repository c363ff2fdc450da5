"""What an answer shows of an option that its server ignored."""

import json
import re
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry

from mistral_serve.chat.grammar.dialects import standardized
from mistral_serve.endpoint.base import Call
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import AllowedTools, Reply


def require_as_asked(call: Call, replies: list[Reply]) -> None:
    asked = call.options
    mode = asked.tool_choice.mode if isinstance(asked.tool_choice, AllowedTools) else asked.tool_choice
    must_call = mode not in ("auto", "none")
    for reply in replies:
        is_whole = reply.finish_reason != "length"
        ignored = {
            "n": len(replies) != call.choices,
            "logprobs": asked.logprobs and reply.logprobs is None and not reply.tool_calls,
            "stop": asked.json_schema is None and any(string in reply.text for string in asked.stop),
            "tool_choice": must_call and is_whole and not reply.tool_calls,
        }
        for name in filter(ignored.get, ignored):
            raise InvalidRequest(name, "the endpoint ignores it", "unsupported_value")
        if asked.json_schema is not None and is_whole and not reply.tool_calls:
            _require_fit(reply.text, asked.json_schema)


def _misfits_of(text: str, schema: dict[str, Any]) -> list[ValidationError]:
    schema = _exact(json.dumps(standardized(schema)))
    kind = validator_for(schema, default=Draft202012Validator)
    validator = kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)  # which fetches no `$ref`
    return list(validator.iter_errors(_exact(text)))


def _require_fit(text: str, schema: dict[str, Any]) -> None:
    try:
        misfit = best_match(_misfits_of(text, schema))
        cause = misfit and f"at {misfit.json_path:.100}, {misfit.message:.200}"
    except re.error as error:
        cause = f"the pattern {error.pattern!r:.100} cannot be checked here"
    except (ValueError, RecursionError):
        cause = "the answer is not JSON"
    if cause:
        raise InvalidRequest("json_schema", f"the endpoint does not enforce it: {cause}", "unsupported_value")


def _exact(text: str) -> Any:
    """In binary, 19.99 is no multiple of 0.01. And `int` refuses NaN, which Python would take for JSON."""
    return json.loads(text, parse_float=Decimal, parse_constant=int)
