"""A conversation's messages, in the shapes that clients send."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from mistral_serve.schemas.fields import Lenient, Text, sent_as


class Part(Lenient):
    """A piece of a message: text, thinking, or a file such as a picture or a PDF."""

    type: Literal["text", "thinking", "file"]
    text: Text = ""
    url: Text = ""  # a file's, which is http(s) or data:
    name: Text = ""  # a file's, if it was given one
    for_picture: bool = False  # it was sent as one, so a web page is a mistake
    # Validation passes neither of these on, so only `file` sets them, and no remote caller can.
    data: bytes | None = Field(default=None, repr=False)  # in place of a URL
    page: int = 0  # of the file, from 1; 0 is all of them

    @classmethod
    def file(cls, source: str | bytes, name: str = "", page: int = 0) -> "Part":
        """Unvalidated, which also keeps a path that is not in UTF-8 as it is."""
        url, data = (source, None) if isinstance(source, str) else ("", source)
        return cls.model_construct(type="file", url=url, data=data, name=name, page=page)

    def with_data(self, data: bytes) -> "Part":
        """In place of its URL."""
        return self.model_copy(update={"url": "", "data": data})

    @property
    def source(self) -> str | bytes:
        return self.url if self.data is None else self.data

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        kind = data.get("type")
        if kind in ("text", "input_text", "output_text", "refusal"):
            if "text" not in data and "refusal" not in data:
                raise ValueError("a text part needs `text`")
            return {"type": "text", "text": data.get("text", data.get("refusal"))}
        if kind in ("thinking", "reasoning", "reasoning_text", "redacted_thinking"):
            return {"type": "thinking", "text": _thought(data)}
        if kind in ("image", "image_url", "input_image", "file", "input_file", "document_url"):
            return {"type": "file", "for_picture": "image" in kind, **_file(data)}
        raise ValueError(
            f"a part's type must be text, image_url, file, document_url or thinking, not {str(kind)[:40]!r}"
        )


def _thought(part: dict[str, Any]) -> Any:
    """Mistral's API nests text parts in it, and the others hold the text itself."""
    thought = part.get("thinking") or part.get("reasoning") or part.get("text") or ""
    if not isinstance(thought, list):
        return thought
    return "".join(str(piece.get("text", "") if isinstance(piece, Mapping) else piece) for piece in thought)


def _file(part: dict[str, Any]) -> dict[str, Any]:
    """Some APIs nest a file's fields under one of these keys, and others put its URL there."""
    inner: Any = next(filter(None, map(part.get, ("image_url", "file", "document_url", "url", "image"))), {})
    fields = {**part, **inner} if isinstance(inner, Mapping) else {**part, "url": inner}
    url = fields.get("file_url") or fields.get("url")
    if isinstance(content := fields.get("file_data"), str) and content:
        url = content if content[:100].lstrip().lower().startswith("data:") else f"data:;base64,{content}"
    if fields.get("file_id") and not url:
        raise ValueError("`file_id` is not supported, as no files are stored here; send `file_data` or a data: URL")
    if not url:
        raise ValueError("an image part needs a `url`, a file part `file_data`, and a document part a `document_url`")
    return {"url": url, "name": str(fields.get("filename") or fields.get("document_name") or "")}


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ImageUrl(BaseModel):
    url: str = Field(description="A data:, http or https URL.")


class ImagePart(BaseModel):
    type: Literal["image_url"]
    image_url: ImageUrl


class FileContent(BaseModel):
    file_data: str = Field(description="A document or a picture, as a data: URL or in base64.")
    filename: str = Field(default="", description="The model is told it. Its suffix says what kind of text a file is.")


class FilePart(BaseModel):
    type: Literal["file"]
    file: FileContent


class DocumentPart(BaseModel):
    type: Literal["document_url"]
    document_url: str = Field(description="A data:, http or https URL of a document or a picture.")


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
