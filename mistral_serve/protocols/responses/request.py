"""A Responses request, and the chat request that says the same."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from mistral_serve.errors import FieldPath, InvalidRequest, errors_renamed
from mistral_serve.protocols.base import Body
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.misspellings import refuse_misspellings
from mistral_serve.protocols.responses.tools import Toolbox, function_choice, function_name
from mistral_serve.protocols.rewriting import CHATS_OWN, PASSED_ON, Item, Rewriting, check_lengths
from mistral_serve.protocols.unsupported import UNSUPPORTED, Effort, refuse_unsupported, unsupported, without
from mistral_serve.schemas import Count, Integer, Lenient, Options, Text, explained, validate
from mistral_serve.settings import Settings

# What a compaction item's content starts with. Clients store those, so a changed form needs another mark.
SUMMARY_MARK = "mistral-serve summary 1\n"

_UNSUPPORTED = {
    **without(UNSUPPORTED, "max_output_tokens", "reasoning"),
    **dict.fromkeys(("context_management", "conversation", "previous_response_id", "prompt"), ()),
    **CHATS_OWN,
    **dict.fromkeys(("messages", "reasoning_effort"), ()),
    "background": (False,),
}
_ORIGINS: dict[FieldPath, FieldPath] = {
    ("max_tokens",): ("max_output_tokens",),
    ("messages",): ("input",),
    ("response_format",): ("text", "format"),
    ("response_format", "json_schema"): ("text", "format"),
    ("json_schema",): ("text", "format"),
    ("verbosity",): ("text", "verbosity"),
}


class TextOptions(Lenient):
    format: Item = {"type": "text"}
    verbosity: str = "medium"


class Reasoning(Lenient):
    effort: Literal["none", Effort] | None = Field(default=None, description="At all but `none`, a model thinks.")
    summary: str | None = Field(default=None, description="With any but `none`, the summary holds the thoughts.")

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        summary = data.get("summary", data.get("generate_summary"))  # its older name
        return {"effort": data.get("effort") or None, "summary": None if summary == "none" else summary}


class ResponsesRequest(Options):
    """Nothing is stored, so `input` holds the whole conversation."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Hello", "max_output_tokens": 20}]})

    input: Annotated[Text | list[Item], explained("must be a text, or a list of items")]
    instructions: Text | None = None
    max_output_tokens: Count | None = None
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    tools: list[Item] = Field(default=[], description="Hosted tools are left out.")
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Item, explained("must be auto, none, required, or an object")
    ] = "auto"
    parallel_tool_calls: bool = True
    max_tool_calls: Count | None = Field(default=None, description="It limits hosted tools, of which none run.")
    include: list[str] = []
    top_logprobs: Integer = Field(default=0, ge=0, le=20)
    metadata: dict[str, Any] = {}
    safety_identifier: Text | None = None
    prompt_cache_key: Text | None = Field(default=None, description="The prefix cache needs none.")
    stream: bool = False

    @property
    def items(self) -> Sequence[Item]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input


class Reading:
    """`chat` is what the model is asked. The rest tells how to answer in the caller's terms."""

    def __init__(self, body: Body, settings: Settings, reasons: bool) -> None:
        refuse_unsupported(body, _UNSUPPORTED)
        refuse_misspellings(body, ResponsesRequest)
        check_lengths(body, ["input", "tools"], settings.max_parts)
        self.given = given = validate(ResponsesRequest, body)
        effort = given.reasoning.effort or ("medium" if given.reasoning.summary else None)
        # Codex asks every model to think. The response shows that one which cannot has made no effort.
        self.effort = effort if reasons else effort and "none"
        self.rewriting = Rewriting({**_ORIGINS}, settings.max_parts)
        self.toolbox = Toolbox(self.rewriting)
        self.tools = self.toolbox.offer(given.tools, "tools")
        if given.instructions:
            self.rewriting.add_message({"role": "system", "content": given.instructions}, ("instructions",))
        for item, path in self.rewriting.parts_at(given.items, "input"):
            self._add(item, path)
        chat_body = self._chat_body() | {name: body.get(name) for name in (*PASSED_ON, "thinking")}
        with errors_renamed(self.rewriting.renamed):
            self.chat = Chat(chat_body, settings).chat

    def _chat_body(self) -> Item:
        given, form = self.given, self.given.text.format
        if form.get("type") == "json_schema":
            if not isinstance(form.get("schema"), dict):
                raise InvalidRequest(("text", "format", "schema"), "is required, as an object")
            form = {"type": "json_schema", "json_schema": form}
        shared = {*Options.model_fields, "parallel_tool_calls", "top_logprobs"}
        return {
            **given.model_dump(include=shared, exclude_unset=True),
            "messages": self.rewriting.messages,
            "max_tokens": given.max_output_tokens or given.max_tokens,
            "response_format": form,
            "verbosity": given.text.verbosity,
            "reasoning_effort": self.effort,
            "logprobs": "message.output_text.logprobs" in given.include or given.top_logprobs > 0,
            "tools": self.rewriting.tools,
            "tool_choice": function_choice(given.tool_choice),
        }

    def _add(self, item: Item, path: FieldPath) -> None:
        """The codec joins an assistant's thinking, text and calls into one turn."""
        match type_of(item):
            case "message":
                self.rewriting.add_message(item, path)
            case "reasoning":
                thought = {"type": "thinking", "thinking": item.get("content") or item.get("summary")}
                self.rewriting.add_message({"role": "assistant", "content": [thought]}, path)
            case "function_call":
                self._add_call(item, path, item.get("name"), item.get("arguments"))
            case "custom_tool_call":
                self._add_call(item, path, item.get("name"), {"input": item.get("input")})
            case "tool_search_call":
                self._add_call(item, path, "tool_search", item.get("arguments"))
            case "function_call_output" | "custom_tool_call_output":
                self._add_result(item, path, item.get("output"))
            case "tool_search_output":
                found = [tool.get("name") for tool in self.toolbox.offer(item.get("tools"), *path, "tools")]
                self._add_result(item, path, {"now_among_your_tools": found})
            case "additional_tools":
                self.toolbox.offer(item.get("tools"), *path, "tools")
            case "compaction":
                self.rewriting.add_message({"role": "user", "content": _summary_in(item, path)}, path)
            case "item_reference":
                raise unsupported(*path, way_out="nothing is stored, so set `store: false` and send the item itself")
            case other:
                kinds = "message, reasoning, compaction, or a function's or a custom tool's call or output"
                raise InvalidRequest((*path, "type"), f"must be {kinds}, not {other!r:.40}", "unsupported_value")

    def _add_call(self, item: Item, path: FieldPath, name: Any, arguments: Any) -> None:
        call = {"id": item.get("call_id"), "name": function_name(name, item.get("namespace")), "arguments": arguments}
        self.rewriting.add_message({"role": "assistant", "tool_calls": [call]}, path, {("tool_calls", 0): path})

    def _add_result(self, item: Item, path: FieldPath, output: Any) -> None:
        content = output if isinstance(output, str | list | None) else json.dumps(output, ensure_ascii=False)
        result = {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
        self.rewriting.add_message(result, path, {("content",): (*path, "output")})


def type_of(item: Item) -> Any:
    return item.get("type") or ("message" if "role" in item or "id" not in item else "item_reference")


def _summary_in(item: Item, path: FieldPath) -> str:
    content = str(item.get("encrypted_content"))
    if not content.startswith(SUMMARY_MARK):
        cause = "only the server that wrote it can read it; send the conversation that it stands for"
        raise InvalidRequest((*path, "encrypted_content"), cause)
    return f"Your own summary of the conversation so far:\n{content.removeprefix(SUMMARY_MARK)}"
