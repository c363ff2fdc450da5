"""What a request's files show the model: a list of pages for each. A plain picture is a file of one page."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial

from PIL import Image

from mistral_serve.concurrency.workers import TEXT_WORKERS
from mistral_serve.errors import FieldPath, Where
from mistral_serve.media.fetch import fetch_images, file_parts
from mistral_serve.media.images import check_image, decode_image, image_size
from mistral_serve.schemas import ChatRequest
from mistral_serve.settings import Settings


@dataclass(frozen=True, eq=False)
class Page:
    """It holds its file's bytes and no pixels, since a request may wait long for its turn."""

    size: tuple[int, int]  # upright width and height
    digest: bytes  # of all that decides its pixels
    decode: Callable[[], Image.Image]  # blocks
    check: Callable[[], Awaitable[None]]  # raises what `decode` would, and keeps no pixels
    text: str = ""  # what the model reads before the picture


Pages = Mapping[FieldPath, list[Page]]  # by the place of each file in its request


async def fetch_pages(request: ChatRequest, settings: Settings, longest_side: int) -> Pages:
    """`longest_side` is the most pixels that the model uses, and 0 if it reads text only."""
    files = await fetch_images(request, settings)
    read: dict[str, list[Page]] = {}
    for field, part in file_parts(request).items():
        if part.url not in read:
            data = files[part.url]
            read[part.url] = await TEXT_WORKERS.run(len(data), read_pages, data, field, settings, longest_side)
    return {field: read[part.url] for field, part in file_parts(request).items()}


def read_pages(data: bytes, field: Where, settings: Settings, longest_side: int) -> list[Page]:
    return [
        Page(
            size=image_size(data, field, settings),
            digest=hashlib.sha256(data).digest(),
            decode=partial(decode_image, data, field, settings, longest_side),
            check=partial(check_image, data, field, settings),
        )
    ]
