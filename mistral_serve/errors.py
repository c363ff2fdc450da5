"""What can go wrong, sorted by who can mend it. Each message is fit to show without a traceback."""

from pydantic import ValidationError


class MistralServeError(Exception):
    """The base of every error that this package raises on purpose."""


class InvalidRequest(MistralServeError, ValueError):
    """The caller's mistake. `field` says where it is, such as `messages[0].content[1]`, and `cause` what it is."""

    def __init__(self, field: str, cause: str, code: str | None = None) -> None:
        super().__init__(field, cause, code)
        self.field, self.cause, self.code = field, cause, code

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}"


class SetupError(MistralServeError):
    """The settings, the model or the machine are unfit. The message says what to do."""


class EngineError(MistralServeError):
    """A valid request could not be finished: memory ran out, or the engine has stopped."""


class Overloaded(MistralServeError):
    """Too many requests are in flight. Only the HTTP server meets this; other callers wait."""


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The field and the cause of a validation error, without the input, which may be huge or private."""
    problem = error.errors(include_input=False, include_url=False)[0]
    field = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in problem["loc"])
    cause = "no such option" if problem["type"] == "extra_forbidden" else problem["msg"].removeprefix("Value error, ")
    return field.lstrip(".") or "request", cause[0].lower() + cause[1:]
