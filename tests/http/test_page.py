"""The page's routes. tests/page has the page itself, in a browser."""

import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mistral_serve.entrypoints.http import markdown, page
from tests.http.helpers import refusal, served

TAGS = "a|blockquote|br|code|em|h[1-6]|hr|li|ol|p|pre|s|strong|table|tbody|td|th|thead|tr|ul"
ATTRIBUTES = {"class", "href", "rel", "start", "target", "title"}
PIECES = [
    *"\n`*[]()<>\"'\\| ", "![a](", "[a](", "```", "\n|-:|\n", "<script>", "<img src=x onerror=f()>", "&lt;", "&#x6a;",
    "javascript:f()", "data:image/png;base64,AA", "https://a.test/", "//a.test/", '" onclick="f()',
]  # fmt: skip


def formatted(http, text):
    return http.post(page.MARKDOWN_PATH, content=text).json()["html"]


def test_the_files_need_no_key_and_formatting_does(miniature_llm):
    with served(miniature_llm, api_key="secret") as http:
        linked = re.findall(r'(?:src|href)="(page[^"]+)"', http.get("/").text)
        assert {"page.js", "page/thread.css"} < set(linked)
        for path in ["", *linked, "page/api.js"]:
            assert "default-src 'self'" in http.get(f"/{path}").headers["Content-Security-Policy"]
        refusal(http.post(page.MARKDOWN_PATH, content="*a*"), 401)


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_formatted_text_runs_nothing_and_fetches_nothing(http, text):
    class Checker(HTMLParser):
        def handle_starttag(self, tag, attrs):
            assert re.fullmatch(TAGS, tag)
            assert dict(attrs).keys() <= ATTRIBUTES
            assert dict(attrs).get("href", "https://").startswith("https://")

    Checker().feed(formatted(http, text))


@pytest.mark.parametrize(
    "text", ["List<String>", "[a](javascript:f())", "[a](/metrics)", "![a](data:image/png;base64,AA)", "[1]: Smith"]
)
def test_what_is_not_formatted_stays_as_it_was_written(http, text):
    assert formatted(http, text) == f"<p>{text.replace('<', '&lt;').replace('>', '&gt;')}</p>\n"


def test_a_text_past_the_limit_is_refused(http):
    error = refusal(http.post(page.MARKDOWN_PATH, content="a" * (markdown.MAX_BYTES + 1)))
    assert "50,000 bytes" in error["message"]
