"""In headless Chromium: a page from another origin, and Swagger UI."""

import pytest
from playwright.sync_api import expect

from mistral_serve import Settings, SetupError
from tests.http.helpers import CHAT, PATIENCE, SHORT, served
from tests.support.browser import browser  # noqa: F401
from tests.support.server import serving
from tests.support.sharing import variant

# With a header of the kind that OpenAI's client adds. A browser tells a page nothing about a call that it has blocked.
CALL = """async ([url, key, body]) => {
    const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json", "X-Stainless-Lang": "js" };
    const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) }).catch(() => null);
    if (!response) return null;
    return { status: response.status, text: await response.text(), ...Object.fromEntries(response.headers) };
}"""


@pytest.fixture
def page(browser):  # noqa: F811
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        yield context.new_page()


@pytest.fixture
def call(page, url):
    """Posts to a server from a page whose origin is `url`."""
    page.goto(f"{url}/health")
    return lambda http, body=SHORT, key="sesame": page.evaluate(CALL, [str(http.base_url.join(CHAT)), key, body])


@pytest.mark.parametrize("origins", ["https://app.example.com, {url}/", "*"])
def test_a_page_from_an_allowed_origin_reads_answers_streams_and_refusals(miniature_llm, url, call, origins):
    settings = {"allowed_origins": origins.format(url=url), "max_in_flight": 1, "max_body_bytes": 1000}
    with served(miniature_llm, api_key="sesame", **settings) as http:
        with http.llm.reserve():
            overloaded = call(http)
        refusals = [overloaded, call(http, key="wrong"), call(http, {"seed": "x"}), call(http, {"user": "x" * 1000})]
        answer, stream = call(http), call(http, SHORT | {"stream": True})

    assert '"completion_tokens":4' in answer["text"]
    assert stream["text"].endswith("data: [DONE]\n\n")
    assert [each["status"] for each in refusals] == [429, 401, 400, 413]
    assert "max_in_flight" in overloaded["text"]
    assert overloaded["retry-after"] == "1"
    assert all(each["x-request-id"] for each in [answer, stream, *refusals])


@pytest.mark.parametrize("origins", [None, "https://app.example.com"])
def test_a_page_from_any_other_origin_is_blocked(miniature_llm, call, origins):
    with served(miniature_llm, allowed_origins=origins) as http:
        assert call(http) is None


def test_origins_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("MISTRAL_SERVE_ALLOWED_ORIGINS", "HTTPS://A.example:443/, http://[::1]:8080 ,app://b.md,")

    assert Settings().allowed_origins == ("https://a.example", "http://[::1]:8080", "app://b.md")
    assert Settings(allowed_origins=["http://localhost:80"]).allowed_origins == ("http://localhost",)


@pytest.mark.parametrize("origins", ["localhost:3000", "https://a.example/app", "https://*.example", "null", "* *"])
def test_what_no_browser_would_match_is_refused(origins):
    with pytest.raises(SetupError, match="is no origin"):
        Settings.parse({"allowed_origins": origins})


def test_the_docs_open_without_the_key_or_another_host_and_can_make_a_call(miniature_llm, page):
    requested, statuses = [], set()
    page.on("request", lambda request: requested.append(request.url))
    page.on("response", lambda response: statuses.add(response.status))

    with serving(variant(miniature_llm, api_key="sesame")) as url:
        page.goto(f"{url}/docs")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator(".modal-ux input").fill("sesame")
        page.get_by_role("button", name="Apply credentials").click()
        page.locator(".modal-ux .btn-done").click()
        page.locator('[data-path="/v1/models"]').click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()

        expect(page.locator(".live-responses-table")).to_contain_text(miniature_llm.model_name)

    assert statuses == {200}
    assert [each for each in requested if not each.startswith((f"{url}/", "data:"))] == []
