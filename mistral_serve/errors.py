"""What can go wrong, sorted by who can mend it. Each message is fit to show without a traceback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pydantic import ValidationError

FieldPath = tuple[str | int, ...]  # the keys and indices that lead to a value, such as ("messages", 0, "content", 1)
Where = FieldPath | str  # a name alone is a path of one step


class MistralServeError(Exception):
    """The base of every error that this package raises on purpose."""


class InvalidRequest(MistralServeError, ValueError):
    """The caller's mistake. `cause` says what it is, and `path` where. `field` spells that path out for people."""

    def __init__(self, field: Where, cause: str, code: str | None = None) -> None:
        super().__init__(field, cause, code)
        self.path: FieldPath = field if isinstance(field, tuple) else (field,)
        self.field = _spell(self.path)
        self.cause = cause
        self.code = code

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}"

    def at(self, *path: str | int) -> "InvalidRequest":
        """The same mistake under another path. An entry point names a field as its own callers know it."""
        return InvalidRequest(path, self.cause, self.code)


class SetupError(MistralServeError):
    """The settings, the model or the machine are unfit. The message says what to do."""


class EngineError(MistralServeError):
    """A valid request could not be finished: memory ran out, or the engine has stopped."""


class Overloaded(MistralServeError):
    """A limit on load is reached. Only the HTTP server's clients meet this; other callers wait."""


def too_long(field: str, context_length: int, cause: str) -> InvalidRequest:
    """LiteLLM and agents match on these first words, and on this code, before they shorten a history and go on."""
    limit = f"this model's maximum context length is {context_length} tokens"
    return InvalidRequest(field, f"{limit} with the reply, and {cause}", code="context_length_exceeded")


@contextmanager
def errors_renamed(rename: Callable[[InvalidRequest], InvalidRequest]) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise rename(error) from None


def first_mistake(error: ValidationError) -> InvalidRequest:
    """The first of Pydantic's findings, without the input, which may be huge or private."""
    finding = error.errors(include_input=False, include_url=False)[0]
    path = tuple(step[:80] if isinstance(step, str) else step for step in finding["loc"])
    if finding["type"] == "extra_forbidden":
        cause = "no such option"
    elif finding["type"] == "model_type":  # Pydantic would name a class of ours
        cause = "input should be an object"
    elif finding["type"] == "value_error":
        cause = str(finding["ctx"]["error"])
    else:
        cause = finding["msg"][0].lower() + finding["msg"][1:]
    return InvalidRequest(path or "request", cause)


def _spell(path: FieldPath) -> str:
    steps = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in path]
    return "".join(steps).removeprefix(".")
