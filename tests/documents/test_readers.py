"""What any reader can rely on."""

import asyncio
import hashlib
import re

import pytest

from mistral_serve import InvalidRequest, Settings
from mistral_serve.chat import Codec
from mistral_serve.documents.data_urls import data_url
from mistral_serve.documents.reading import read_documents
from mistral_serve.schemas import Part
from testbed import family, pictures
from testbed.documents import strip_pdf
from tests.chat.support import encode, request, shown, user
from tests.documents.files import mail

BILL = strip_pdf("One", "Two")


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


def test_the_model_is_told_each_name_and_is_shown_each_picture_of_a_mail():
    codec, (logo, stamp) = Codec(family.TINY, Settings()), (pictures.encoded(pictures.noise(9, 9, n)) for n in (1, 2))
    letter = mail(html='Ours <img src="cid:a"> yours <img src="cid:b">', inline={"a": logo, "b": stamp}, bill_pdf=BILL)

    prompt = encode(codec, user(Part.file(letter, "may\n.eml"), Part.file(BILL, "june.pdf"), "Total?"))

    steps = ['File "may .eml":', "Ours [Picture 1] yours [Picture 2]", "Picture 1:", "Picture 2:"]
    steps += ['Attachment "bill.pdf", page 1:\nOne', "page 2:\nTwo", 'File "june.pdf":', "Text of page 1:\nOne"]
    assert re.search(".*".join(map(re.escape, steps)), shown(codec, prompt.token_ids), re.DOTALL)
    assert len({image.digest for image in prompt.images}) == 6
    assert (prompt.images[0].load_pixels() != prompt.images[1].load_pixels()).any()


def test_a_model_that_reads_text_only_takes_a_page_without_pixels_and_no_other():
    codec = Codec(family.relative("magistral-2506"), Settings())

    prompt = encode(codec, user(Part.file("data:text/plain,Total 41.50"), "Total?"))

    assert prompt.token_ids == encode(codec, user("Text of the file:\nTotal 41.50", "Total?")).token_ids
    with pytest.raises(InvalidRequest, match=r"content\[0\]: this model reads text only"):
        encode(codec, user(Part.file(BILL), "Total?"))
