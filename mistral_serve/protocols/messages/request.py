"""A Messages request, and the chat request that says the same."""

import json
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from mistral_serve.errors import FieldPath, InvalidRequest, errors_renamed
from mistral_serve.protocols.base import Body
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.messages.blocks import History
from mistral_serve.protocols.misspellings import refuse_misspellings
from mistral_serve.protocols.rewriting import CHATS_OWN, PASSED_ON, Item, Rewriting, check_lengths
from mistral_serve.protocols.unsupported import UNSUPPORTED, Effort, refuse_unsupported, unsupported, without
from mistral_serve.schemas import Count, Lenient, Options, Text, check_parts, explained, validate
from mistral_serve.settings import Settings

_UNSUPPORTED = {
    **without(UNSUPPORTED, "system", "thinking"),
    **dict.fromkeys(("compaction", "container", "mcp_servers", "resumption", "thread"), ()),
    **CHATS_OWN,
    "context_management": ({"edits": []}, {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}),
    "parallel_tool_calls": (True,),
    "top_logprobs": (0,),
}
_ORIGINS: dict[FieldPath, FieldPath] = {("stop",): ("stop_sequences",), ("json_schema",): ("output_config", "format")}

Content = Annotated[Text | list[Item], explained("must be a text, or a list of blocks")]


class InputTurn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: Content = []
    clear_at: Literal["next_user_message", "never"] = "never"


class ThinkingConfig(Lenient):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Count | None = Field(default=None, description="Only `max_tokens` limits thinking.")


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    definition: Item = Field(alias="schema")


class OutputConfig(Lenient):
    effort: Effort | None = Field(default=None, description="The levels are alike.")
    format: OutputFormat | None = None


class ToolChoice(Lenient):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Text = ""
    disable_parallel_tool_use: bool = False


class CountTokensRequest(Options):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 20}]}
    )

    messages: list[InputTurn] = Field(min_length=1)
    system: Content = []
    stop_sequences: list[Text] = []
    tools: list[Item] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(default=None, description="The older place of `output_config.format`.")


class MessagesRequest(CountTokensRequest):
    max_tokens: Count = Field(description="It may be more than the context has room for.")
    stream: bool = False


class Reading:
    """`chat` is what the model is asked. The rest tells how to answer in the caller's terms."""

    def __init__(self, body: Body, kind: type[CountTokensRequest], settings: Settings, reasons: bool) -> None:
        refuse_unsupported(body, _UNSUPPORTED)
        refuse_misspellings(body, kind)
        check_parts(body, settings.max_parts)
        check_lengths(body, ["system"], settings.max_parts)
        self.given = given = validate(kind, body)
        self.rewriting = Rewriting({**_ORIGINS}, settings.max_parts)
        self._add_tools(self._add_turns())

        chat_body = self._chat_body() | {name: body.get(name) for name in (*PASSED_ON, "reasoning", "reasoning_effort")}
        if given.thinking and given.thinking.type == "disabled":
            chat_body["think"] = False
        elif given.thinking and reasons:  # Claude Code asks every model to think, so one that cannot just answers
            chat_body["reasoning_effort"] = "high"
        with errors_renamed(self.rewriting.renamed):
            chat = Chat(chat_body, settings).chat
        # Not marked as given, it shrinks to fit the context. Claude Code asks for up to 128,000, whatever its prompt.
        fields: dict[str, Any] = dict(chat) | {"max_tokens": given.max_tokens}
        self.chat = type(chat).model_construct(chat.model_fields_set, **fields)

    def _add_turns(self) -> History:
        history, turns = History(self.rewriting), self.given.messages
        history.add_system(self.given.system)
        last_user = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
        for index, turn in enumerate(turns):
            if turn.clear_at == "never" or index >= last_user:
                history.add_turn(turn.role, turn.content, ("messages", index))
        return history

    def _add_tools(self, history: History) -> None:
        for index, tool in enumerate(self.given.tools):
            function, name = _function(tool, index), str(tool.get("name"))
            if history.tool_changes.get(name, not tool.get("defer_loading")):
                self.rewriting.add_tool(function, ("tools", index), schema_name="input_schema")

    def _chat_body(self) -> Item:
        given, choice, last = self.given, self.given.tool_choice, self.rewriting.messages[-1]
        has_text = any(part.get("text") for part in last["content"])
        form = given.output_config.format or given.output_format
        return {
            **given.model_dump(include=Options.model_fields.keys() - {"max_tokens"}, exclude_unset=True),
            "messages": self.rewriting.messages,
            "continue_final_message": last["role"] == "assistant" and has_text and not last["tool_calls"],
            "stop": given.stop_sequences or given.stop,
            "tools": self.rewriting.tools,
            "tool_choice": {"name": choice.name} if choice.type == "tool" else choice.type,
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "json_schema": form.definition if form else None,
        }


def _function(tool: Item, index: int) -> Item:
    if tool.get("type") not in (None, "custom"):  # to leave it out would have the model make up a search's results
        raise unsupported("tools", index, "type", way_out="offer a tool with an `input_schema`, which your code runs")
    if not isinstance(tool.get("input_schema"), dict):
        raise InvalidRequest(("tools", index, "input_schema"), "is required, as an object")
    function = {name: tool.get(name) for name in ("name", "description", "strict")}
    if tool.get("input_examples"):
        examples = json.dumps(tool["input_examples"], ensure_ascii=False)
        function["description"] = f"{tool.get('description') or ''}\nExamples: {examples}"
    return function | {"parameters": tool["input_schema"]}
