"""What any reader can rely on."""

import asyncio
import hashlib

import pytest

from mistral_serve import InvalidRequest, Settings
from mistral_serve.chat import Codec
from mistral_serve.documents import readers
from mistral_serve.documents.data_urls import data_url
from mistral_serve.documents.document import Page, Reader
from mistral_serve.documents.reading import read_documents
from mistral_serve.schemas import Part
from testbed import family
from testbed.documents import strip_pdf
from tests.chat.support import encode, request, user

BILL = strip_pdf("One", "Two")


class Note(Reader):
    @staticmethod
    def recognizes(data):
        return data.startswith(b"NOTE ")

    async def pages(self, numbers):
        return [Page(self.data[5:].decode())]


@pytest.mark.parametrize(
    "part",
    [
        {"type": "file", "file": {"filename": "bill.pdf", "file_data": data_url(BILL)}},
        {"type": "input_file", "filename": "bill.pdf", "file_data": data_url(BILL)},
        {"type": "document_url", "document_name": "bill.pdf", "document_url": data_url(BILL)},
        Part.file(BILL, "bill.pdf"),
    ],
)
def test_a_document_has_its_name_its_digest_and_its_pages(part):
    [document] = asyncio.run(read_documents(request(user(part)), Settings(), 64)).values()
    assert (document.name, document.digest) == ("bill.pdf", hashlib.sha256(BILL).digest())
    assert {number: page.text for number, page in document.pages.items()} == {1: "One", 2: "Two"}


def test_a_page_is_known_to_the_cache_by_its_file_and_its_number():
    codec = Codec(family.TINY, Settings())
    first, second, alone = encode(codec, user(Part.file(BILL), Part.file(BILL, page=2))).images
    assert first.digest != second.digest == alone.digest


def test_a_model_that_reads_text_only_takes_a_page_without_pixels_and_no_other(monkeypatch):
    monkeypatch.setitem(readers.READERS, Note, ".note")
    codec = Codec(family.relative("magistral-2506"), Settings())

    prompt = encode(codec, user(Part.file(b"NOTE Total 41.50"), "Total?"))

    assert prompt.token_ids == encode(codec, user("Text of page 1:\nTotal 41.50", "Total?")).token_ids
    with pytest.raises(InvalidRequest, match=r"content\[0\]: this model reads text only"):
        encode(codec, user(Part.file(BILL), "Total?"))
