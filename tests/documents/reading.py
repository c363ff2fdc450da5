"""A file's pages, by the way that every request takes."""

import asyncio

import pytest

from mistral_serve import ChatRequest, InvalidRequest, Settings
from mistral_serve.documents.limits import blaming
from mistral_serve.documents.reading import read_documents
from mistral_serve.schemas import Part


async def checked_pages(*files, page=0, longest_side=1540, **settings):
    request = ChatRequest(messages=[{"role": "user", "content": [Part.file(data, page=page) for data in files]}])
    documents = await read_documents(request, Settings(**settings), longest_side)
    for field, document in documents.items():
        with blaming(field):
            await document.check()
    return [page for document in documents.values() for page in document.pages.values()]


def read(*files, **options):
    return asyncio.run(checked_pages(*files, **options))


def refusal(*files, **options):
    with pytest.raises(InvalidRequest) as caught:
        read(*files, **options)
    assert caught.value.field == f"messages[0].content[{len(files) - 1}]"
    return caught.value.cause


def middle(page):
    image = page.pixels.decode()
    assert (image.mode, image.size) == ("RGB", page.pixels.size)
    return image.getpixel((image.width // 2, image.height // 2))
