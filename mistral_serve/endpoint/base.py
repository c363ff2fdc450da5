"""What every kind of endpoint does: a request becomes a call, and the call's answer becomes replies or our errors."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, ValidationError

from mistral_serve.documents.fetch import file_parts
from mistral_serve.endpoint.connection import LARGE_BYTES, TRIES, Connection
from mistral_serve.endpoint.failures import BROKE_OFF, Failure
from mistral_serve.endpoint.messages import Json, Origins
from mistral_serve.errors import EngineError, FieldPath, InvalidRequest, MistralServeError, SetupError, first_mistake
from mistral_serve.schemas import ChatRequest, Reply
from mistral_serve.settings import Settings

Model = TypeVar("Model", bound=BaseModel)
Show = Callable[[str, str], None]  # gets each new piece of the thinking, and of the answer
TokenCount = Annotated[int, Field(ge=0, le=10**7)]


@dataclass(frozen=True)
class Call:
    """A request that is ready to go. It holds its files once, in `content`."""

    content: bytes
    options: ChatRequest  # with no messages
    choices: int
    origins: Origins
    largest: FieldPath  # the part to blame if it is too large

    def mistake_in(self, failure: Failure) -> InvalidRequest | None:
        """Inferless passes on only the text of the app's error, which begins with the field."""
        named = re.search(rf"(?:^|: )({'|'.join(map(re.escape, self.origins))}): ", failure.message)
        if named and failure.field in (None, named[1]):
            return InvalidRequest(self.origins[named[1]], failure.message[named.end() :], failure.code)
        return None


class Endpoint(ABC):
    name: str  # of the model
    fingerprint: list[Any]  # as an answerer's
    at_once = 8  # requests that keep it busy

    def __init__(self, connection: Connection, settings: Settings) -> None:
        self.connection = connection
        self.settings = settings

    async def close(self) -> None:
        await self.connection.close()

    def require(self, request: ChatRequest, choices: int = 1) -> None:  # noqa: B027
        """Refuse by name an option that it lacks. Most servers would ignore it."""

    async def prepare(self, request: ChatRequest, choices: int = 1, *, stream: bool = False) -> Call:
        self.require(request, choices)
        body, origins = await self.write(request, choices, stream)
        sizes = {field: len(part.source) for field, part in file_parts(request).items()}
        largest = max(sizes, key=sizes.__getitem__, default=("messages",))
        origins = {name: (name,) for name in ChatRequest.model_fields} | origins
        return Call(encode(body), request.model_copy(update={"messages": []}), choices, origins, largest)

    async def answer(self, call: Call, show: Show | None = None) -> list[Reply]:
        """`Unavailable` and `SetupError` hold for every request. Any other error is this one's own."""
        try:
            return await self.send(call, show)
        except Failure as failure:
            raise _explained(failure, call) from None

    @abstractmethod
    async def write(self, request: ChatRequest, choices: int, stream: bool) -> tuple[Json, Origins]: ...

    @abstractmethod
    async def send(self, call: Call, show: Show | None) -> list[Reply]: ...


def encode(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def read_as(model: type[Model], answer: Any) -> Model:
    try:
        return model.model_validate(answer)
    except ValidationError as error:
        raise Failure(200, f"not in the expected form, at {first_mistake(error).field}") from None


def unknown_ids(count: int) -> list[int]:
    """No wire gives a reply's tokens, only their number."""
    return [-1] * count


def model_changed() -> SetupError:
    return SetupError("--endpoint: another model answers there now; to have it answer all, run the same command again")


def _explained(failure: Failure, call: Call) -> MistralServeError:
    size = f"{len(call.content):,} bytes"
    if failure.status == 413:
        cause = f"it is too large for the endpoint: the request has {size}, and {failure}"
        return InvalidRequest(call.largest, cause, "request_too_large")
    if failure.status in (404, 405, 410):
        return SetupError(f"--endpoint: {failure}; check the URL")
    if mistake := call.mistake_in(failure):
        return mistake
    if failure.may_pass:
        is_large = failure.status in (BROKE_OFF, 408) and len(call.content) > LARGE_BYTES
        hint = f"; at {size}, it may be too large for the endpoint" if is_large else ""
        return EngineError(f"{failure}, on each of up to {TRIES} tries of this request{hint}")
    if failure.field and failure.message.startswith(f"{failure.field}: "):
        return InvalidRequest(failure.field, failure.message.removeprefix(f"{failure.field}: "), failure.code)
    return InvalidRequest(call.origins.get(failure.field or "", "endpoint"), str(failure), failure.code)
