"""/v1/responses/compact: a shorter history, in which the model's summary stands for its own turns and its tools'."""

import time
from typing import Literal

from pydantic import ConfigDict, Field
from typing_extensions import TypedDict

from mistral_serve.errors import InvalidRequest
from mistral_serve.protocols.base import Body, Replies, WireFormat
from mistral_serve.protocols.responses.format import ResponseUsage, usage
from mistral_serve.protocols.responses.outputs import new_id
from mistral_serve.protocols.responses.request import SUMMARY_MARK, Reading, ResponsesRequest, type_of
from mistral_serve.protocols.rewriting import Item
from mistral_serve.schemas import ChatRequest, Message, validate
from mistral_serve.schemas.json_text import MAX_DEPTH, write_json

_ASK = Message.model_validate(
    {
        "role": "user",
        "content": "Write a summary of this conversation, from which you could go on with the work if all else were "
        "lost. Keep what was decided, done and found, what is still to do, and every name, path and number that "
        "matters. Write only the summary.",
    }
)


class CompactRequest(ResponsesRequest):
    model_config = ConfigDict(json_schema_extra={"examples": [{"model": "any", "input": "Hello"}]})

    model: str = Field(description="Any name reaches the loaded model.")


class Compacted(TypedDict):
    id: str
    object: Literal["response.compaction"]
    created_at: int
    output: list[Item]
    usage: ResponseUsage


class Compact(WireFormat):
    """A shorter `input` for the next response: the caller's own messages, and a summary of the rest."""

    routes = {"/v1/responses/compact": "compact"}
    takes, gives = CompactRequest, Compacted

    def parse(self, body: Body) -> list[ChatRequest]:
        self._reading = Reading(body, self.settings, self.reasons)
        validate(CompactRequest, body)
        self._kept = [_as_output(item) for item in self._reading.given.items if _is_the_callers(item)]
        write_json(self._kept, "input", MAX_DEPTH)  # NaN and 1e999 can be read, and not written back
        chat = self._reading.chat
        summing_up = {"messages": [*chat.messages, _ASK], "tool_choice": "none", "json_schema": None, "think": False}
        return [chat.model_copy(update=summing_up)]

    def rename_error(self, error: InvalidRequest, index: int = 0) -> InvalidRequest:
        return self._reading.rewriting.renamed(error)

    def whole(self, replies: Replies) -> Compacted:
        [[reply]] = replies
        if reply.finish_reason == "length" and len(reply.token_ids) != self.chat.max_tokens:
            cause = "the context has no room left for its whole summary; compact it sooner, or leave out old items"
            raise InvalidRequest("input", cause, "context_length_exceeded")
        summary = {"type": "compaction", "id": new_id("cmp"), "encrypted_content": SUMMARY_MARK + reply.text}
        return Compacted(
            id=new_id("resp"),
            object="response.compaction",
            created_at=int(time.time()),
            output=[*self._kept, summary],
            usage=usage(reply),
        )


def _is_the_callers(item: Item) -> bool:
    return type_of(item) in ("message", "additional_tools") and item.get("role") in ("system", "developer", "user")


def _as_output(item: Item) -> Item:
    output = {"id": new_id("msg"), "status": "completed", **item, "type": type_of(item)}
    if isinstance(item.get("content"), str):
        output["content"] = [{"type": "input_text", "text": item["content"]}]
    return output
