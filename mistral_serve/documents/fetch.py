"""From a request's URLs to their bytes, within the limits, and never from this machine's files."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial

from mistral_serve.documents.data_urls import is_data_url, read_data_url
from mistral_serve.documents.limits import Limits, Refused, blaming
from mistral_serve.errors import FieldPath, InvalidRequest
from mistral_serve.runtime.many import in_order
from mistral_serve.runtime.workers import TEXT_WORKERS
from mistral_serve.schemas import ChatRequest, Part
from mistral_serve.settings import Settings


def file_parts(request: ChatRequest) -> dict[FieldPath, Part]:
    return {
        ("messages", index, "content", position): part
        for index, message in enumerate(request.messages)
        for position, part in enumerate(message.content)
        if part.type == "file"
    }


def decode_in_place(requests: Iterable[ChatRequest], settings: Settings) -> None:
    """Give each data: URL's place to its bytes, or a request would hold both for as long as it waits.

    This blocks, and changes the requests, so it is for whoever made them. A URL that is at fault stays, to be refused.
    """
    decode = cache(partial(read_data_url, max_bytes=settings.max_image_bytes))  # a table's rows may share one
    for content in (message.content for request in requests for message in request.messages):
        for position, part in enumerate(content):
            if is_data_url(part.url):
                with suppress(Refused):
                    content[position] = part.with_data(decode(part.url))


async def fetch_files(request: ChatRequest, settings: Settings) -> dict[str | bytes, bytes]:
    """The bytes of every file in the request, by its source. The first failure cancels the other downloads."""
    parts, limits = file_parts(request), Limits(settings)
    if len(parts) > settings.max_images:
        cause = f"the request has {len(parts):,} images, and the limit is {settings.max_images} (max_images)"
        raise InvalidRequest(list(parts)[settings.max_images], cause)
    fields: dict[str | bytes, FieldPath] = {}  # each source with the first place that has it
    for field, part in parts.items():
        fields.setdefault(part.source, field)

    async def fetch(source: str | bytes) -> bytes:
        with blaming(fields[source]):
            return await fetch_file(source, limits)

    return dict(zip(fields, await in_order(fetch, list(fields), len(fields)), strict=True))


async def fetch_file(source: str | bytes, limits: Limits) -> bytes:
    if isinstance(source, str):
        if not is_data_url(source):
            from mistral_serve.documents.download import download  # only now, to keep HTTP out of the cold start

            return await download(source, limits)
        source = await TEXT_WORKERS.run(len(source), read_data_url, source, limits.settings.max_image_bytes)
    limits.check_file(len(source))
    limits.add_bytes(len(source))
    return source
