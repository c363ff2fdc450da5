"""From a row's question to the task for an answerer, and from what comes of it to the row's answer."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mistral_serve.batch.answerer import Outcome, Replies, Task, Version
from mistral_serve.batch.prompts import Question
from mistral_serve.errors import FieldPath, InvalidRequest
from mistral_serve.protocols.chat import Chat, completion
from mistral_serve.protocols.flags import FLAGS
from mistral_serve.schemas import ChatRequest, Reply
from mistral_serve.schemas.json_text import parse_json
from mistral_serve.settings import Settings


class Answer(BaseModel):
    """A journal stores these fields by their names."""

    generated_text: str | None = None
    finish_reason: str | None = None
    error: str | None = None
    code: str | None = None  # OpenAI's, for the error
    tokens: int = 0
    prompt_tokens: int = 0
    reasoning: str | None = None
    confidence: list[tuple[FieldPath, float]] | None = None
    completion: Any = None  # the whole response, to a request in OpenAI's format
    links: dict[str, Version] = {}
    sources: list[tuple[FieldPath, str]] | None = None  # found later, and stored in a line of their own


@dataclass(frozen=True)
class Work:
    """What all of a job's rows share."""

    shared: ChatRequest  # the options
    folder: Path
    settings: Settings

    def task(self, row: int, question: Question) -> Task:
        own = self._own_options(question)
        options, choices = (own.chat, own.choices) if own else (self.shared, 1)
        request = options.model_copy(update={"messages": question.messages})
        return Task(row, request, choices, self.folder, question.digests)

    def answer(self, question: Question, outcome: Outcome) -> Answer:
        if isinstance(outcome, InvalidRequest):
            return Answer(error=f"{self._blame(outcome, question)}: {outcome.cause}", code=outcome.code)
        if not isinstance(outcome, Replies):
            return Answer(error=str(outcome), code="engine_error")
        reply = outcome.choices[0]
        return Answer(
            generated_text=reply.text,
            finish_reason=reply.finish_reason,
            error=None if self.shared.json_schema is None else _json_problem(reply),
            tokens=sum(len(choice.token_ids) for choice in outcome.choices),
            prompt_tokens=len(reply.prompt_token_ids),
            reasoning=reply.reasoning or None,
            confidence=None if reply.confidence is None else list(reply.confidence.items()),
            completion=None if question.body is None else completion(outcome.model_name, outcome.choices),
            links=outcome.links or {},
        )

    def _own_options(self, question: Question) -> Chat | None:
        if question.body is None:
            return None
        return Chat({"messages": [{"role": "user"}], **question.body}, self.settings)

    def _blame(self, error: InvalidRequest, question: Question) -> str:
        """Name what the user wrote, where the error names a field of the request that was made from it."""
        match error.path:
            case ("messages", int(index), "content", int(position)):
                part = question.messages[index].content[position]
                if part.type == "file":
                    named = part.url and not part.url.startswith("data:")
                    return f"image {part.url.removeprefix('./'):.200}" if named else "image"
        if own := self._own_options(question):
            return own.rename_error(error).field
        name = error.path[0]
        return question.column if name == "messages" else FLAGS.get(name, error.field)


def _json_problem(reply: Reply) -> str | None:
    if reply.finish_reason == "length":
        return f"the JSON was cut off after {len(reply.token_ids):,} tokens; raise --max-tokens"
    try:
        parse_json(reply.text, "generated_text")  # a grammar allows nesting and digits past what a parser takes
    except InvalidRequest as error:
        return str(error)
    return None
