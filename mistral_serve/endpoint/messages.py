"""A conversation as OpenAI's messages. No URL is among them: a file goes as its bytes, or as its pages."""

import asyncio
import base64
import io
from typing import Any

from mistral_serve.documents.data_urls import data_url
from mistral_serve.documents.document import Document, Pixels
from mistral_serve.documents.fetch import fetch_files, file_parts
from mistral_serve.documents.limits import Limits, blaming
from mistral_serve.documents.reading import as_sent, read_document
from mistral_serve.errors import FieldPath
from mistral_serve.schemas import ChatRequest, Message, Part
from mistral_serve.settings import Settings

Json = dict[str, Any]
Origins = dict[str, FieldPath]  # for a field as an endpoint's error names it, the place in our request

USUAL_SIDE = 1540  # Mistral Small 3.1's, for an endpoint that does not tell its own


async def write_messages(
    request: ChatRequest, settings: Settings, longest_side: int, *, reads_files: bool
) -> tuple[list[Json], Origins]:
    """An endpoint that `reads_files` gets them whole. One page is drawn here, or each would upload the whole file."""
    files, limits = await fetch_files(request, settings), Limits(settings, longest_side or USUAL_SIDE)
    written: dict[FieldPath, list[Json]] = {}
    for field, part in file_parts(request).items():
        data = as_sent(files[part.source], part)
        if reads_files and not part.page:
            name = {"filename": part.name} if part.name else {}
            written[field] = [{"type": "file", "file": {"file_data": data_url(data), **name}}]
            continue
        with blaming(field):
            document = await read_document(data, limits, part.name, part.page)
            # Our own encoder must do the shrinking, or the model would see other pixels than in a local run.
            written[field] = await asyncio.to_thread(_pages, document, None if reads_files else limits.longest_side)

    messages: list[Json] = []
    origins: Origins = {}
    for index, message in enumerate(request.messages):
        content: list[Json] = []
        for position, part in enumerate(message.content):
            field = ("messages", index, "content", position)
            for item in written[field] if part.type == "file" else [_text(part)]:
                origins[f"messages[{index}].content[{len(content)}]"] = field
                content.append(item)
        messages.append(_envelope(message) | {"content": content})
    return messages, origins


def picture_part(png: bytes) -> Json:
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(png).decode()}}


def _pages(document: Document, shrink_to: int | None) -> list[Json]:
    return [
        {"type": "text", "text": shown}
        if isinstance(shown, str)
        else picture_part(_png(document.pages[shown[0]].pictures[shown[1]], shrink_to))
        for shown in document.shown()
    ]


def _png(pixels: Pixels, shrink_to: int | None) -> bytes:
    image, file = pixels.decode(), io.BytesIO()
    if shrink_to:
        image.thumbnail((shrink_to, shrink_to))
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()


def _text(part: Part) -> Json:
    return {"type": part.type, part.type: part.text}


def _envelope(message: Message) -> Json:
    fields = message.model_dump(exclude={"content", "tool_calls"}, exclude_defaults=True)
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    return fields | ({"tool_calls": calls} if calls else {})
