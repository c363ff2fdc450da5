"""What a request says outside its messages' text, put into words that the model reads."""

from dataclasses import replace
from itertools import takewhile

from mistral_serve.chat.grammar.outline import instruction
from mistral_serve.chat.thinking import BEGIN_TAG, Thinking
from mistral_serve.chat.turns import Thought, Turn, TurnPart, pictures_in, to_turns, with_system_note
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import ChatRequest, Message, Part, ThinkingRequest
from mistral_serve.schemas.json_text import parse_json, write_json

_VERBOSITY = {"low": "Keep your answers brief.", "medium": "", "high": "Give thorough, detailed answers."}


def framed_turns(request: ChatRequest, thinking: Thinking | None, usual_prompt: str, max_json_depth: int) -> list[Turn]:
    """`usual_prompt` is the chat template's own system prompt, if it has one."""
    # A lone assistant is told its name once. With the name before each of its turns, it would write that too.
    assistants = {message.name for message in request.messages if message.role == "assistant"} - {""}
    named_roles = ("system", "user", "assistant") if len(assistants) > 1 else ("system", "user")
    messages = [_with_name(message) if message.role in named_roles else message for message in request.messages]
    turns = to_turns(messages, max_json_depth)
    turns = [replace(turn, parts=[_as_written(part, thinking) for part in turn.parts]) for turn in turns]

    turns = _told_to_think(turns, request, thinking.default_prompt if thinking else None)
    name_note = f"Your name is {assistants.pop()}." if len(assistants) == 1 else ""
    notes = [note for note in (name_note, _VERBOSITY[request.verbosity]) if note]
    if (notes or request.json_schema is not None) and usual_prompt and all(turn.role != "system" for turn in turns):
        notes.insert(0, usual_prompt)  # the template writes it only where there is no system turn
    for note in notes:
        turns = with_system_note(turns, note)
    if request.json_schema is None:
        return turns
    # Unseen, a schema leaves the model to fill its first field without knowing of the rest. But a small model copies
    # from it if it stands near the answer, or in braces beside a picture (benchmarks.fields, benchmarks.receipts).
    schema = parse_json(write_json(request.json_schema, "json_schema", max_json_depth), "json_schema")
    return [Turn("system", [instruction(schema, in_words=bool(pictures_in(turns)))]), *turns]


def begun_reply(request: ChatRequest) -> str:
    """The text that the model is to go on with, if the caller wrote the start of the reply."""
    if not request.messages or not (request.continue_final_message or request.messages[-1].prefix):
        return ""
    last = request.messages[-1]
    kinds = {part.type for part in last.content if part.text or part.source}
    if last.role != "assistant" or last.tool_calls or "file" in kinds or kinds == {"thinking"}:
        place = ("messages", len(request.messages) - 1, "prefix") if last.prefix else "continue_final_message"
        raise InvalidRequest(place, "the last message must be the assistant's, and end in text")
    return "\n\n".join(part.text for part in last.content if part.type == "text" and part.text)


def _told_to_think(turns: list[Turn], request: ChatRequest, prompt: Turn | None) -> list[Turn]:
    """A caller's system turn replaces the model's own `prompt`, unless the caller also asks for thinking."""
    opening = [part for turn in takewhile(lambda turn: turn.role == "system", turns) for part in turn.parts]
    if not isinstance(request, ThinkingRequest):
        replaced = any(turn.role == "system" for turn in turns)
    elif prompt:  # the caller may have copied it
        replaced = any(isinstance(part, Thought) or BEGIN_TAG in str(part) for part in opening)
    else:
        cause = "this is no reasoning model, so it cannot think; leave it out"
        raise InvalidRequest("reasoning_effort", cause, "unsupported_value")
    return [prompt, *turns] if prompt and request.think and not replaced else turns


def _with_name(message: Message) -> Message:
    """Before the first text, so that each part keeps its place for errors."""
    if not message.name or not message.content:
        return message
    content = list(message.content)
    first = next((place for place, part in enumerate(content) if part.type == "text" and part.text), None)
    if first is None:
        content.append(Part(type="text", text=f"(from {message.name})"))
    else:
        content[first] = Part(type="text", text=f"{message.name}: {content[first].text}")
    return message.model_copy(update={"content": content})


def _as_written(part: TurnPart, thinking: Thinking | None) -> TurnPart:
    if not isinstance(part, Thought):
        return part
    return thinking.written(part.text) if thinking else f"(Thinking: {part.text})"
