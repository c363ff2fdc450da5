"""A conversation's messages, in the shapes that clients send."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mistral_serve.schemas.fields import Lenient, Text, sent_as


class Part(Lenient):
    """A piece of a message: text, thinking, or a picture or PDF by its http(s) or data: URL."""

    type: Literal["text", "thinking", "image"]
    text: Text = ""
    url: Text = ""
    page: int = 0  # of the file, from 1; 0 is all of them. Only a batch job sets it.

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        kind = data.get("type")
        if kind in ("text", "input_text", "output_text", "refusal"):
            if "text" not in data and "refusal" not in data:
                raise ValueError("a text part needs `text`")
            return {"type": "text", "text": data.get("text", data.get("refusal"))}
        if kind in ("thinking", "reasoning", "reasoning_text", "redacted_thinking"):
            return {"type": "thinking", "text": _thought(data)}
        if data.get("file_id") and kind == "input_image":
            raise ValueError("`file_id` is not supported, since no files are stored here; send a data: URL")
        if kind in ("image", "image_url", "input_image"):
            source = data.get("image_url") or data.get("url") or data.get("image")
            url = source.get("url") if isinstance(source, Mapping) else source
            if not url:
                raise ValueError("an image part needs a `url`")
            return {"type": "image", "url": url}
        if kind in ("file", "input_file", "document_url"):
            return {"type": "image", "url": _document_url(data)}
        raise ValueError(
            f"a part's type must be text, image_url, file, document_url or thinking, not {str(kind)[:40]!r}"
        )


def _thought(part: dict[str, Any]) -> Any:
    """Mistral's API nests text parts in it, and the others hold the text itself."""
    thought = part.get("thinking") or part.get("reasoning") or part.get("text") or ""
    if not isinstance(thought, list):
        return thought
    return "".join(str(piece.get("text", "") if isinstance(piece, Mapping) else piece) for piece in thought)


def _document_url(part: dict[str, Any]) -> Any:
    source = part.get("file") or part.get("document_url") or part
    if not isinstance(source, Mapping):
        return source
    if isinstance(content := source.get("file_data"), str) and content:
        return content if content[:100].lstrip().lower().startswith("data:") else f"data:;base64,{content}"
    if url := source.get("file_url") or source.get("url"):
        return url
    if source.get("file_id"):
        raise ValueError("`file_id` is not supported, since no files are stored here; send the content in `file_data`")
    raise ValueError("a file part needs `file_data`, and a document part a `document_url`")


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str = Field(description="A data:, http or https URL.")


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class FileContent(BaseModel):
    file_data: str = Field(description="A PDF or a picture, as a data: URL or in base64.")


class FilePart(BaseModel):
    type: Literal["file"]
    file: FileContent


class DocumentPart(BaseModel):
    type: Literal["document_url"]
    document_url: str = Field(description="A data:, http or https URL of a PDF or a picture.")


class ToolCall(Lenient):
    """A call by the model. `arguments` is JSON text."""

    id: Text = ""
    name: Text
    arguments: Text = "{}"

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        function = data.get("function", data)
        if not isinstance(function, Mapping):
            raise ValueError("`function` must be an object")
        arguments = function.get("arguments") or "{}"
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {"id": str(data.get("id", "")), "name": function.get("name"), "arguments": arguments}


class FunctionCall(BaseModel):
    id: str
    type: Literal["function"]
    function: ToolCall


class Message(Lenient):
    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        sent_as(Literal["system", "developer", "user", "assistant", "tool"]),
    ]
    content: Annotated[list[Part], sent_as(str | list[TextPart | ImagePart | FilePart | DocumentPart] | None)] = []
    tool_calls: Annotated[list[ToolCall], sent_as(list[FunctionCall])] = []
    tool_call_id: Text = ""
    name: Text = Field(default="", description="The speaker's.")
    prefix: bool = Field(default=False, description="On the last message, the same as `continue_final_message`.")

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        if isinstance(data.get("role"), str):
            role = data["role"].lower()
            data["role"] = {"developer": "system", "function": "tool"}.get(role, role)
        content = data.get("content", data.get("refusal", []))
        if isinstance(content, str | Mapping):
            content = [content]
        if isinstance(content, list | tuple):
            content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
            thought = data.get("reasoning_content") or data.get("reasoning")
            if thought and isinstance(thought, str):  # last, so that the other parts keep their places in errors
                content.append({"type": "thinking", "text": thought})
        if "name" in data:
            data["name"] = str(data["name"])
        if "function_call" in data:
            data.setdefault("tool_calls", [data["function_call"]])
        return {**data, "content": content}

    def with_images(self, images: list[Part]) -> "Message":
        """They go before the question, which is where Mistral's own encoder puts a lone image."""
        return self.model_copy(update={"content": [*images, *self.content]})


def last_user_turn(messages: list[Message]) -> int | None:
    return max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
