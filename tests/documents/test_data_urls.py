import base64
import tracemalloc
from unittest import mock
from urllib.parse import quote, quote_from_bytes
from urllib.request import urlopen

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mistral_serve.documents import data_urls
from mistral_serve.documents.limits import Refused
from testbed import pictures

PNG = pictures.encoded(pictures.noise(20, 20))
HEADER = "data:image/png;base64,"


def b64(data):
    return base64.b64encode(data).decode()


SPELLINGS = {
    "plain": lambda data: HEADER + b64(data),
    "capitals": lambda data: "DATA:IMAGE/PNG;BASE64," + b64(data),
    "no type": lambda data: "data:;base64," + b64(data),
    "parameters": lambda data: "data:image/jpg; charset=utf-8; base64," + b64(data),
    "space around": lambda data: f" {HEADER} {b64(data)} ",
    "on its own line": lambda data: f"\n{HEADER}{b64(data)}\n",
    "wrapped": lambda data: HEADER + base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "no padding": lambda data: HEADER + b64(data).rstrip("="),
    "padding to spare": lambda data: HEADER + b64(data) + "===",
    "url-safe": lambda data: HEADER + base64.urlsafe_b64encode(data).decode(),
    "escaped": lambda data: HEADER + quote(b64(data), safe=""),
    "bytes in an f-string": lambda data: f"{HEADER}{base64.b64encode(data)}",
    "prefix twice": lambda data: HEADER + HEADER + b64(data),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@given(data=st.binary(max_size=150), piece=st.integers(4, 40))
def test_every_spelling_gives_the_bytes_wherever_it_is_split(spelling, data, piece):
    url = SPELLINGS[spelling](data)
    assert data_urls.is_data_url(url)
    with mock.patch.object(data_urls, "_PIECE", piece):
        assert data_urls.read_data_url(url, 1000) == data


@pytest.mark.parametrize(
    "url",
    [
        HEADER + b64(PNG).replace("+", " "),
        HEADER + base64.encodebytes(PNG).decode().replace("\n", " "),
        "data:image/png," + b64(PNG),
        "data:image/png," + quote_from_bytes(PNG),
    ],
    ids=["through a form", "echoed by a shell", "base64 unannounced", "not base64"],
)
def test_spellings_that_the_content_gives_away(url):
    assert data_urls.read_data_url(url, 10_000) == PNG


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("data:image/png;base64" + b64(PNG), "no comma"),
        (HEADER + "{base64_image}", "not valid base64"),
        (HEADER + b64(PNG)[:40] + "…", "not valid base64"),
        (HEADER + b64(PNG)[:41], "cut off"),
        (HEADER + b64(PNG[:10]) + b64(PNG[10:]), "not valid base64"),
        (HEADER + b64(b"a") + b64(b"b"), "not valid base64"),
    ],
    ids=["comma", "placeholder", "ellipsis", "cut", "joined", "joined at the end"],
)
def test_what_cannot_be_read_says_why(url, cause):
    with pytest.raises(Refused, match=cause):
        data_urls.read_data_url(url, 10_000)


def test_url_safe_base64_is_read_where_urllib_gives_other_bytes():
    """Google's APIs, such as Gmail's for an attachment, give files in this alphabet."""
    data = b"\xfb\xef\xbe" + PNG[:9]
    url = SPELLINGS["url-safe"](data)
    assert urlopen(url).read() != data == data_urls.read_data_url(url, 1000)


def test_escapes_take_little_memory(monkeypatch):
    monkeypatch.setattr(data_urls, "_PIECE", 1000)  # which is to this URL as the real one is to a large body
    url = "data:," + "%41" * 30_000
    tracemalloc.start()
    try:
        assert data_urls.read_data_url(url, 10**6) == b"A" * 30_000
        assert tracemalloc.get_traced_memory()[1] < 3 * len(url)
    finally:
        tracemalloc.stop()
