"""In headless Chromium: pages from other origins, our own behind proxies, and Swagger UI."""

import contextlib
import json
import ssl

import pytest
import trustme
from playwright.sync_api import expect

from mistral_serve import Settings, SetupError
from testbed.server import serving
from tests.http.helpers import CHAT, PATIENCE, SHORT, metric, refusal, served, wait_until
from tests.page.proxy import proxy_before
from tests.page.visitor import Visitor
from tests.support.browser import browser  # noqa: F401
from tests.support.sharing import variant

# With a header of the kind that OpenAI's client adds. A browser tells a page nothing about a call that it has blocked.
CALL = """async ([url, key, body]) => {
    const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json", "X-Stainless-Lang": "js" };
    const response = await fetch(url, { method: "POST", headers, body: JSON.stringify(body) }).catch(() => null);
    if (!response) return null;
    return { status: response.status, text: await response.text(), ...Object.fromEntries(response.headers) };
}"""
# Each way to post that needs no preflight, and a try at our own page's header, which does.
POST_BLINDLY = """async ([url, body]) => {
    const post = (options) => fetch(url, { method: "POST", body, mode: "no-cors", ...options }).catch(() => null);
    await post({ mode: "cors", headers: { "X-Mistral-Serve-Page": "1" } });
    await post({ headers: { "X-Mistral-Serve-Page": "1" } });
    await post({ mode: "cors" });
    await post({ referrerPolicy: "no-referrer" });
    navigator.sendBeacon(url, body);
}"""
# As a page that does all it can to pass for a proxy's, or for no browser.
CALL_HOME = """async ([path, body]) => {
    const headers = {
        "Accept-Language": "", "Sec-Fetch-Mode": "cors", "Sec-Fetch-Site": "same-origin", Origin: "https://a.test",
        "X-Forwarded-Host": location.host, "X-Forwarded-Proto": "https", "X-Mistral-Serve-Page": "1",
    };
    const options = { method: body ? "POST" : "GET", body, headers, referrerPolicy: "no-referrer" };
    return Promise.all(["cors", "same-origin"].map(async (mode) => (await fetch(path, { ...options, mode })).status));
}"""


def named(url, name):
    return str(url).replace("127.0.0.1", name)


@pytest.fixture
def page(browser):  # noqa: F811
    with browser.new_context(ignore_https_errors=True) as context:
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


@pytest.mark.parametrize(("site", "by_proxy"), [("127.0.0.1", False), ("other.test", False), ("other.test", True)])
def test_another_sites_page_cannot_make_a_server_with_no_key_work(miniature_llm, url, page, site, by_proxy):
    page.goto(named(f"{url}/docs/favicon.png", site))
    with served(miniature_llm) as http, proxy_before(str(http.base_url)) as proxy:
        target = named(proxy.url + CHAT, "proxy.test") if by_proxy else str(http.base_url.join(CHAT))
        page.evaluate(POST_BLINDLY, [target, json.dumps(SHORT)])

        wait_until(lambda: metric(http, "http_requests_total", status="403") == 4)
        assert metric(http, "generation_tokens_total") == 0


@pytest.mark.parametrize(("origins", "status"), [(None, 403), ("http://a.test", 403), ("http://rebound.test", 200)])
def test_after_dns_rebinding_a_page_can_neither_post_nor_read(miniature_llm, page, origins, status):
    with served(miniature_llm, allowed_origins=origins) as http:
        page.goto(named(http.base_url.join("/docs/favicon.png"), "rebound.test"))

        for call in ([CHAT, json.dumps(SHORT)], ["/v1/models", None], ["/metrics", None]):
            assert page.evaluate(CALL_HOME, call) == [status, status]


@contextlib.contextmanager
def proxied(url, address, keeps_host):
    """The URL of a proxy that a browser knows by `address`, such as https://llm.test."""
    scheme, name = address.split("://")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert(name).configure_cert(tls)
    with proxy_before(url, tls if scheme == "https" else None) as proxy:
        proxy.keeps_host = keeps_host
        yield named(f"{proxy.url}/", name)


@pytest.mark.parametrize(
    ("address", "keeps_host"),
    [("https://llm.test", True), ("https://llm.test", False), ("http://llm.test", False), ("http://127.0.0.1", True)],
)
def test_our_page_works_behind_a_proxy_with_no_setting(url, page, address, keeps_host):
    with proxied(url, address, keeps_host) as home:
        visitor = Visitor(page, home)
        visitor.preset(**{"Max tokens": "2"})
        visitor.send("Hello")

        expect(visitor.turns).to_contain_text("Cut off")


def test_behind_a_proxy_that_looks_like_rebinding_our_page_names_the_way_out(url, page):
    with proxied(url, "http://llm.test", keeps_host=True) as home:
        page.goto(home)

        expect(page.locator("#connection")).to_contain_text(f"'{home.partition('/team')[0]}'; if that page is yours")


REBOUND = {"Host": "rebound.test:8000", "Origin": "http://rebound.test:8000", "Content-Type": "text/plain"}


@pytest.mark.parametrize(
    "headers",
    [
        REBOUND,
        REBOUND | {"Sec-Fetch-Site": "same-origin"},
        {"Host": "localhost.rebound.test", "Origin": "http://localhost.rebound.test"},
        {"Host": "127.0.0.1.rebound.test", "Origin": "http://127.0.0.1.rebound.test"},
        {"Origin": "null"},
        {"Origin": "https://stranger.test", "Content-Type": "application/json"},
    ],
)
def test_the_refusal_names_the_setting(http, headers):
    assert "allowed_origins" in refusal(http.post(CHAT, json=SHORT, headers=headers), 403)["message"]


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Content-Type": "application/x-www-form-urlencoded"},  # curl -d
        {"Host": "gpu-box.test:8000"},  # a probe or a client, by name or through a proxy
        {"Host": "gpu-box.test", "Accept-Language": "*", "Sec-Fetch-Mode": "cors"},  # Node's fetch
        {"Host": "localhost:8000", "Origin": "http://localhost:8000", "Accept-Language": "en"},
        {"Host": "[::1]:8000", "Origin": "http://[::1]:8000", "Accept-Language": "en"},
    ],
)
def test_programs_and_pages_of_this_machine_are_answered(http, headers):
    replies = [http.get(path, headers=headers) for path in ("/health", "/metrics", "/v1/models")]
    replies.append(http.post(CHAT, content=json.dumps(SHORT), headers=headers))

    assert [reply.status_code for reply in replies] == [200] * 4


def test_a_post_with_no_origin_is_no_browsers_whatever_else_it_sends(http):
    assert http.post(CHAT, json=SHORT, headers={"Host": "gpu-box.test", "Accept-Language": "en"}).status_code == 200


@pytest.mark.parametrize("settings", [{"api_key": "sesame"}, {"behind_gateway": True}, {"allowed_origins": "*"}])
def test_with_a_key_a_gateway_or_every_origin_allowed_any_name_reaches_the_server(miniature_llm, settings):
    with served(miniature_llm, **settings) as http:
        assert http.post(CHAT, json=SHORT, headers=REBOUND | {"Authorization": "Bearer sesame"}).status_code == 200


def test_origins_are_read_as_people_type_them(monkeypatch):
    monkeypatch.setenv("MISTRAL_SERVE_ALLOWED_ORIGINS", "HTTPS://A.example:443/, http://[::1]:8080 ,app://b.md,")

    assert Settings().allowed_origins == ("https://a.example", "http://[::1]:8080", "app://b.md")
    assert Settings(allowed_origins=["http://localhost:80"]).allowed_origins == ("http://localhost",)


@pytest.mark.parametrize("origins", ["localhost:3000", "https://a.example/app", "https://*.example", "null", "* *"])
def test_what_no_browser_would_match_is_refused(origins):
    with pytest.raises(SetupError, match="is no origin"):
        Settings.parse({"allowed_origins": origins})


def test_the_docs_open_under_a_prefix_without_the_key_or_another_host_and_can_make_a_call(miniature_llm, page):
    requested, statuses = [], set()
    page.on("request", lambda request: requested.append(request.url))
    page.on("response", lambda response: statuses.add(response.status))

    with serving(variant(miniature_llm, api_key="sesame")) as url, proxy_before(url) as proxy:
        page.goto(f"{proxy.url}/docs")
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.locator("#auth-bearer-value").fill("sesame")
        page.get_by_role("button", name="Apply credentials").first.click()
        page.locator(".modal-ux .btn-done").first.click()
        page.locator('[data-path="/v1/models"]').click()
        page.get_by_role("button", name="Try it out").click()
        page.get_by_role("button", name="Execute").click()

        expect(page.locator(".live-responses-table")).to_contain_text(miniature_llm.model_name)

    assert statuses == {200}
    assert [each for each in requested if not each.startswith((f"{proxy.url}/", "data:"))] == []
