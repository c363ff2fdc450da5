"""From a request's image URLs to their bytes, within the limits, and never from this machine's files."""

import asyncio

from mistral_serve.documents.data_urls import is_data_url, read_data_url
from mistral_serve.documents.limits import Allowance, Refused
from mistral_serve.errors import FieldPath, InvalidRequest, Where
from mistral_serve.runtime.many import in_order
from mistral_serve.runtime.workers import TEXT_WORKERS
from mistral_serve.schemas import ChatRequest, Part
from mistral_serve.settings import Settings


def file_parts(request: ChatRequest) -> dict[FieldPath, Part]:
    """The parts that name a file, by their place in the request."""
    return {
        ("messages", index, "content", position): part
        for index, message in enumerate(request.messages)
        for position, part in enumerate(message.content)
        if part.type == "image"
    }


async def fetch_images(request: ChatRequest, settings: Settings) -> dict[str, bytes]:
    """The bytes of every image in the request, by URL. The first failure cancels the other downloads."""
    images = file_parts(request)
    if len(images) > settings.max_images:
        raise InvalidRequest(
            list(images)[settings.max_images],
            f"the request has {len(images):,} images, and the limit is {settings.max_images} (max_images)",
        )
    fields: dict[str, FieldPath] = {}  # each URL with the first place that has it
    for field, part in images.items():
        fields.setdefault(part.url, field)
    allowance = Allowance(settings)
    files = await in_order(lambda url: _fetch(url, fields[url], settings, allowance), list(fields), len(fields))
    return dict(zip(fields, files, strict=True))


async def fetch_image(url: str, field: Where, settings: Settings) -> bytes:
    return await _fetch(url, field, settings, Allowance(settings))


async def _fetch(url: str, field: Where, settings: Settings, allowance: Allowance) -> bytes:
    try:
        if is_data_url(url):
            return await _decode(url, settings, allowance)
        from mistral_serve.documents.download import download  # only now, to keep an HTTP client out of the cold start

        # httpx's own timeouts are for each read, which a host that drips bytes never meets.
        return await asyncio.wait_for(download(url, settings, allowance), settings.image_fetch_seconds)
    except Refused as refusal:
        raise InvalidRequest(field, str(refusal)) from None
    except asyncio.TimeoutError:
        seconds = settings.image_fetch_seconds
        raise InvalidRequest(field, f"the image did not arrive within {seconds:g} s (image_fetch_seconds)") from None


async def _decode(url: str, settings: Settings, allowance: Allowance) -> bytes:
    try:
        data = await TEXT_WORKERS.run(len(url), read_data_url, url, settings.max_image_bytes)
    except ValueError as error:
        raise Refused(error) from None
    allowance.check_file(len(data))
    allowance.spend(len(data))
    return data
