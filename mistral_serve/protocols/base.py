"""What a wire format is. The Inferless app imports this where only pydantic is installed."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from mistral_serve.errors import InvalidRequest, MistralServeError
from mistral_serve.protocols.refusals import ErrorBody, Refusal
from mistral_serve.runtime.workers import TEXT_WORKERS
from mistral_serve.schemas import ChatRequest, Delta, Reply

if TYPE_CHECKING:
    from mistral_serve.llm import LLM
    from mistral_serve.settings import Settings

Body = Mapping[str, Any]
Event = Mapping[str, Any]  # of a stream. Its `type`, if it has one, is its name there.
Replies = Sequence[Sequence[Reply]]  # for each request, its choices


class WireFormat:
    """The class describes a format's routes, with its docstring for the spec. An instance is one call to them.

    A format needs `parse` and `whole`. A stream is `opening`, `of_delta` for each delta, and `closing` or `failing`.
    """

    routes: ClassVar[dict[str, str]] = {}  # for each path, its operation id
    takes: ClassVar[Any] = None  # the type of a body. With none, a route is a GET that `describe` answers.
    gives: ClassVar[Any] = None
    refuses: ClassVar[Any] = ErrorBody
    may_stream: ClassVar[bool] = False
    ends_with_done: ClassVar[bool] = True  # as a stream's last event

    choices = 1
    stream = False  # only a call of one request can

    def __init__(self, body: Body, settings: "Settings", *, model_name: str = "", reasons: bool = False) -> None:
        """A mistake raises `InvalidRequest`. `reasons` says that the model thinks before it answers."""
        self.settings, self.model_name, self.reasons = settings, model_name, reasons
        self.requests = self.parse(body)

    @classmethod
    def read(cls, body: Body, llm: "LLM") -> "WireFormat":
        return cls(body, llm.settings, model_name=llm.model_name, reasons=llm.reasons)

    @property
    def chat(self) -> ChatRequest:
        [request] = self.requests
        return request

    def parse(self, body: Body) -> Sequence[ChatRequest]:
        raise NotImplementedError

    def rename_error(self, error: InvalidRequest, index: int = 0) -> InvalidRequest:
        """An error that `LLM` raised for one of the requests, under the name of what the caller sent."""
        return error

    def whole(self, replies: Replies) -> Any:
        raise NotImplementedError

    async def answer(self, llm: "LLM", generate: Callable[[], Awaitable[Replies]]) -> Any:
        """The body of an answer that is not streamed. A format that only counts tokens asks `llm` instead."""
        replies = await generate()
        scores = sum(len(reply.echo) + len(reply.logprobs or ()) for choices in replies for reply in choices)
        return await TEXT_WORKERS.run(100 * scores, self.whole, replies)

    def answer_from(self, outcomes: Sequence[Reply | MistralServeError]) -> Any:
        """Like `answer`, from what `LLM.map` gave for the requests. The first failure is raised."""
        replies = []
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, MistralServeError):
                raise self.rename_error(outcome, index) if isinstance(outcome, InvalidRequest) else outcome
            replies.append([outcome])
        return self.whole(replies)

    def opening(self) -> Sequence[Event]:
        return []

    def of_delta(self, delta: Delta, choice: int) -> Sequence[Event]:
        raise NotImplementedError

    def closing(self, choices: Sequence[Reply]) -> Sequence[Event]:
        return []

    def failing(self, message: str) -> Sequence[Event]:
        """What comes before the stream's last event, which is then `error`."""
        return []

    @staticmethod
    def error(refusal: Refusal) -> Body:
        return refusal.body()

    @staticmethod
    def describe(llm: "LLM") -> Any:
        raise NotImplementedError
