"""Which files pass for text, and what an archive may unpack to."""

import asyncio
import base64
import re
import zipfile

import pytest

from mistral_serve import InvalidRequest, Settings
from mistral_serve.documents.data_urls import data_url
from mistral_serve.documents.fetch import decode_in_place
from mistral_serve.documents.kinds import labelled
from mistral_serve.documents.reading import read_documents
from mistral_serve.documents.refusal import Refused
from testbed.documents import strip_pdf
from tests.chat.support import request, user
from tests.documents.files import paragraph, pieces, with_password, word, zipped
from tests.documents.reading import refusal

LOGIN = b"<!DOCTYPE html><p>Log in"


def first_text(part):
    documents = asyncio.run(read_documents(request(user(part)), Settings(allow_private_image_hosts=True), 64))
    return next(iter(documents.values())).pages[1].text


def inline(data, label="", name=None):
    url = f"data:{label};base64,{base64.b64encode(data).decode()}"
    return {"type": "file", "file": {"file_data": url, "filename": name}}


def linked(url, **more):
    return {"type": "document_url", "document_url": url, **more}


def test_text_is_read_under_its_name_or_its_label(host):
    parts = [
        inline(b"Log in", name="NOTES.md"),
        inline(b"Log in", "text/plain"),
        inline(b"Log in", "application/vnd.ms-excel", "a.csv"),
        inline("Log in".encode("utf-16-le"), "text/plain;charset=utf-16le"),
        inline(LOGIN, name="a.html"),
        inline(strip_pdf("Log in"), "text/plain", "a.txt"),
        linked(data_url(labelled(LOGIN, "a.html"))),
        linked(host.serve("/a.html", LOGIN) + "?signed=a.png"),
        linked(host.serve("/export", b"Log in", Content_Type="text/csv")),
        linked(host.serve("/terms", LOGIN, Content_Type="text/html"), document_name="terms.html"),
    ]
    assert [first_text(part) for part in parts] == ["Log in"] * len(parts)


def test_a_page_that_comes_in_place_of_another_file_is_refused(host):
    page = host.serve("/login.html", LOGIN, Content_Type="text/html")
    parts = [
        inline(LOGIN),
        inline(LOGIN, "text/html", "bill.pdf"),
        inline(b"Access denied", "text/plain", "scan.png"),
        {"type": "image_url", "image_url": {"url": page}},
        {"type": "image_url", "image_url": {"url": data_url(labelled(LOGIN, "a.html"))}},
        linked(host.serve("/bill.pdf", status=302, Location=page)),
        linked(host.serve("/bank.csv", LOGIN, Content_Type="text/html")),
        linked(host.serve("/download", LOGIN, Content_Type="text/html")),
        linked(host.serve("/denied", b"Access denied", Content_Type="text/plain")),
    ]
    for part in parts:
        with pytest.raises(InvalidRequest, match=r"it is (a web page|text), which is read only"):
            first_text(part)


def test_a_waiting_request_keeps_a_files_bytes_and_label_and_not_its_base64():
    broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,!"}}
    chat = request(user(inline(LOGIN, "text/html", "terms"), broken))

    decode_in_place([chat], Settings())

    page, other = chat.messages[0].content
    assert (page.url, page.data, page.name, first_text(page)) == ("", LOGIN, "terms", "Log in")
    assert other.url == broken["image_url"]["url"]


def nested(depth):
    return zipped(("a.zip", nested(depth - 1)) if depth > 1 else ("a.txt", "Hi"))


def understated(archive):
    size = archive.index(b"PK\x01\x02") + 24
    return archive[:size] + (9).to_bytes(4, "little") + archive[size + 4 :]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: zipped(*[(f"{n}.txt", "a" * 900_000) for n in range(3)]), "2,000,000 bytes (max_total_image_bytes)"),
        (lambda: word(paragraph("a" * 1_000_000)), '"word/document.xml": it unpacks to more than the limit'),
        (lambda: understated(zipped(("a.txt", "a" * 9_000_000))), "cut off or damaged"),
        (lambda: zipped(*[(f"{n}.txt", "a") for n in range(33)]), "holds 33 others or more, and the limit is 32"),
        (lambda: zipped(*[(str(n), "") for n in range(10_001)], method=0), "10,001 members, and the limit is 10,000"),
        (lambda: nested(6), "nested more than 5 deep"),
        (lambda: with_password(zipped(("a.txt", "Hi"))), 'file "a.txt": it is protected by a password'),
        (lambda: zipped(("a.txt", "Hi"), method=zipfile.ZIP_BZIP2), "another method"),
        (lambda: zipped(("[Content_Types].xml", ""), ("ppt/presentation.xml", "")), "a presentation"),
        (lambda: zipped(("[Content_Types].xml", "<"), ("word/document.xml", "")), "the file is damaged"),
        (lambda: word()[:-99], "cut off or damaged"),
    ],
)
def test_an_archive_past_a_limit_or_out_of_reach_is_refused(make, cause):
    with pytest.raises(Refused, match=re.escape(cause)):
        pieces(make(), settings=Settings(max_image_bytes=1_000_000, max_total_image_bytes=2_000_000))


def test_an_archive_at_the_limit_of_nesting_is_read():
    assert [piece["text"] for piece in pieces(nested(5))] == ["Hi"]


def test_what_a_requests_files_unpack_to_counts_together():
    first, second = (zipped((name, "a" * 6000)) for name in ("a.txt", "b.txt"))
    assert "max_total_image_bytes" in refusal(first, second, max_total_image_bytes=10_000)


def test_a_picture_that_cannot_be_shown_is_marked_so_and_half_an_emoji_is_replaced():
    page = b'+2D0- <img src="data:image/svg+-xml,%3Csvg/%3E">'
    assert first_text(inline(page, "text/html;charset=utf-7")) == "\ufffd [A picture in a format that cannot be shown]"


def test_a_file_that_shows_nothing_is_refused():
    assert refusal(labelled(b"<script>load()</script>", "a.html")) == "the file shows no text and no picture"
