"""A file's pages, by the way that every request takes."""

import asyncio

import pytest

from mistral_serve import ChatRequest, InvalidRequest, Settings
from mistral_serve.documents.data_urls import data_url
from mistral_serve.documents.reading import fetch_pages


async def checked_pages(*files, page=0, longest_side=1540, **settings):
    content = [{"type": "image_url", "image_url": data_url(data)} for data in files]
    request = ChatRequest(messages=[{"role": "user", "content": content}])
    parts = request.messages[0].content
    parts[:] = [part.model_copy(update={"page": page}) for part in parts]
    by_file = await fetch_pages(request, Settings(**settings), longest_side)
    pages = [page for pages in by_file.values() for page in pages]
    for page in pages:
        await page.check()
    return pages


def read(*files, **options):
    return asyncio.run(checked_pages(*files, **options))


def refusal(*files, **options):
    with pytest.raises(InvalidRequest) as caught:
        read(*files, **options)
    assert caught.value.field == f"messages[0].content[{len(files) - 1}]"
    return caught.value.cause


def middle(page):
    image = page.decode()
    assert (image.mode, image.size) == ("RGB", page.size)
    return image.getpixel((image.width // 2, image.height // 2))
