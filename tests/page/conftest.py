import contextlib
import json
from pathlib import Path

import pytest

from testbed.server import serving
from tests.http.helpers import PATIENCE
from tests.page.proxy import proxy_before
from tests.page.visitor import DESKTOP, Visitor
from tests.support.browser import FIREFOX, launched
from tests.support.sharing import variant


@pytest.fixture(scope="package")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture(scope="package")
def url(miniature_llm):
    with serving(variant(miniature_llm)) as url:
        yield url


@pytest.fixture
def proxy(url):
    with proxy_before(url) as proxy:
        yield proxy


@pytest.fixture
def visit(browser):
    """Opens the page in a fresh profile. Afterwards it must have thrown nothing, and asked for nothing outside it."""
    strays, thrown = [], []

    def open_page(url, device=DESKTOP, before="", **options):
        context = contexts.enter_context(browser.new_context(**device, reduced_motion="reduce"))  # to spare the CPU
        if not FIREFOX:
            context.grant_permissions(["clipboard-read", "clipboard-write"])
        context.set_default_timeout(PATIENCE * 1000)
        context.add_init_script(before)
        context.on("request", lambda request: note(request.url, f"{url}/"))
        context.on("weberror", lambda error: thrown.append(error.error))
        visitor = Visitor(context.new_page(), f"{url}/")
        visitor.preset(**{"Max tokens": "6"} | options)
        return visitor

    def note(requested, home):
        if not requested.startswith((home, "blob:")):
            strays.append(requested)

    with contextlib.ExitStack() as contexts:
        yield open_page
    assert (strays, thrown) == ([], [])


@pytest.fixture
def visitor(visit, url):
    return visit(url)


@pytest.fixture
def visit_stored(visit, url):
    """Opens a chat as a browser stores it. Every later version of the page must open the default one."""

    def open_chat(device=DESKTOP, replace=("", ""), chat=None):
        default = Path(__file__).with_name("chat_version_1.json").read_text(encoding="utf-8")
        chat = json.dumps(chat) if chat else default.replace(*replace)
        store = f"localStorage['mistral-serve:/:chat:c'] = {json.dumps(chat)}; location.hash = 'c'"
        return visit(url, device, before=f"if (location.host && !location.hash) {{ {store} }}")  # not on a reload

    return open_chat
