"""The page's routes. tests/page has the page itself, in a browser."""

import logging
import re

from mistral_serve.entrypoints.http import page
from tests.http.helpers import refusal, served, wait_until


def test_the_files_need_no_key_and_the_pages_calls_do(miniature_llm):
    with served(miniature_llm, api_key="secret") as http:
        linked = re.findall(r'(?:src|href)="(page[^"]+)"', http.get("/").text)
        assert {"page.js", "page/thread.css"} < set(linked)
        for path in ["", *linked, "page/api.js"]:
            assert "default-src 'self'" in http.get(f"/{path}").headers["Content-Security-Policy"]
        refusal(http.post(page.MARKDOWN_PATH, content="*a*"), 401)
        refusal(http.get(page.MODEL_PATH), 401)


def test_the_pages_own_calls_stay_out_of_the_log(http, caplog):
    with caplog.at_level(logging.INFO, "mistral_serve"):
        assert http.post(page.MARKDOWN_PATH, content="**a**").json() == {"html": "<p><strong>a</strong></p>\n"}
        assert ".pdf" in http.get(page.MODEL_PATH).json()["suffixes"]
        http.get("/v1/models")
        wait_until(lambda: "/v1/models" in caplog.text)

    assert "/page/" not in caplog.text
