"""From a request's URLs to their bytes, within the limits, and never from this machine's files."""

from mistral_serve.documents.data_urls import is_data_url, read_data_url
from mistral_serve.documents.limits import Limits, blaming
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
