"""Whatever goes wrong, the page says what happened and what to do, and loses nothing."""

import json
import re

import pytest
from playwright.sync_api import expect

from mistral_serve.entrypoints.http.app import attach_model, create_loading_app
from mistral_serve.entrypoints.http.server import Server
from testbed import pictures
from testbed.server import running, serving
from tests.http.helpers import http_client, user
from tests.page.proxy import PREFIX
from tests.page.stored import chat_with
from tests.page.visitor import PHONE
from tests.support.sharing import variant

NO_STORAGE = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
    Object.defineProperty(window, name, { get() { throw new DOMException("denied", "SecurityError"); } });
}"""


def test_a_refusal_names_the_option_and_keeps_the_conversation_and_the_draft(visitor):
    answer = visitor.ask("Hello.")
    visitor.preset(**{"Max tokens": "1000000"})
    visitor.attach("a.png", pictures.encoded(pictures.noise(40, 30)))

    visitor.send("And this?")

    expect(visitor.alert).to_have_text(re.compile(r"^Max tokens: .*8192"))
    expect(visitor.questions).to_have_text(["Hello."])
    expect(visitor.prompt).to_have_value("And this?")
    expect(visitor.attached).to_have_count(1)

    visitor.button("Retry").click()
    expect(visitor.alert).to_contain_text("Max tokens")
    assert visitor.copied("Copy the answer") == answer


def test_mistakes_are_pointed_out_before_anything_is_sent(visitor):
    visitor.send(" \n")
    expect(visitor.alert).to_have_text("Type a message or attach a file, then send.")

    for label, mistyped in {"Temperature": "-1", "Seed": "1.5", "JSON Schema": "{'type': 'object'}"}.items():
        visitor.preset(**{label: mistyped})
        visitor.send("Hello.")
        expect(visitor.alert).to_contain_text(f"{label}: ")
        field = visitor.page.get_by_label(label, exact=True)
        expect(field).to_be_focused()
        field.clear()
        expect(visitor.alert).to_be_empty()
    assert visitor.requests == []


def test_on_a_phone_an_options_mistake_is_in_sight_of_its_field(visit, url):
    visitor = visit(url, PHONE, **{"JSON Schema": "{"})
    mistake = visitor.page.get_by_role("dialog").locator("#option-mistake")
    visitor.send("Hello.")
    expect(mistake).to_contain_text("JSON Schema: This is not JSON")
    expect(mistake).to_be_in_viewport(ratio=1)

    visitor.preset(**{"JSON Schema": "", "Max tokens": "1000000"})
    visitor.button("Close the options").click()
    visitor.button("Send").click()
    visitor.button("Options").click()
    expect(mistake).to_contain_text("Max tokens: ")


def test_a_notice_stays_with_its_chat_and_goes_once_it_is_untrue(visit, proxy):
    visitor = visit(proxy.url, **{"Max tokens": "1000000"})
    proxy.asking.clear()
    visitor.send("Hello.")
    visitor.button("New chat").click()

    proxy.asking.set()

    expect(visitor.page.get_by_text("Not sent").locator("visible=true")).to_have_count(1)
    expect(visitor.alert).to_be_empty()
    visitor.button("Hello.").click()
    expect(visitor.alert).to_contain_text("Max tokens")

    visitor.preset(**{"Max tokens": "6"})
    proxy.asking.clear()
    visitor.button("Send").click()
    visitor.prompt.fill("Too soon.")
    visitor.prompt.press("Enter")
    expect(visitor.alert).to_have_text("Wait for this answer, or stop it.")
    proxy.asking.set()
    expect(visitor.alert).to_be_empty()


def test_a_message_that_is_stopped_before_its_refusal_comes_back_to_the_box(visit, proxy):
    visitor = visit(proxy.url)
    visitor.attach("bad.png", b"\0no picture")
    proxy.asking.clear()
    visitor.send("Look.")

    visitor.button("Stop").click()

    expect(visitor.prompt).to_have_value("Look.")
    proxy.asking.set()
    visitor.button("Remove bad.png").click()
    assert visitor.ask("Hello.")
    expect(visitor.questions).to_have_text(["Hello."])


def test_the_page_catches_up_with_a_server_that_was_started_again(visit, proxy, miniature_llm):
    chat = json.dumps(chat_with("**Bold**"))
    visitor = visit(proxy.url, before=f"if (location.host) localStorage['mistral-serve:{PREFIX}/:chat:c'] = {chat!r}")
    expect(visitor.page.locator("#model")).to_have_text(miniature_llm.model_name)
    other = variant(miniature_llm)
    other.model_name = "another"
    proxy.down = True
    with visitor.page.expect_response("**/page/markdown"):
        visitor.button("Well?").click()
    expect(visitor.answers).to_have_text("**Bold**")

    with serving(other) as url, http_client(url) as proxy.client:
        proxy.down = False

        expect(visitor.page.locator("#model")).to_have_text("another")
        expect(visitor.answers.locator("strong")).to_have_text("Bold")


def test_a_server_that_is_down_is_said_to_be(visit, miniature_llm):
    with serving(variant(miniature_llm)) as url:
        visitor = visit(url)
        expect(visitor.page.locator("#model")).not_to_be_empty()

    visitor.send("Anyone there?")

    expect(visitor.alert).to_have_text("The server cannot be reached. Check that it is running, then try again.")
    expect(visitor.prompt).to_have_value("Anyone there?")


@pytest.mark.slow
def test_the_page_waits_for_a_model_that_is_loading(visit, miniature_llm):
    llm = variant(miniature_llm)
    app = create_loading_app(llm.settings)
    with running(Server(app, llm.settings)) as url:
        visitor = visit(url)
        status = visitor.page.locator("#connection")
        expect(status).to_contain_text("still loading")
        visitor.send("Hello.")
        expect(visitor.alert).to_contain_text("still loading")

        attach_model(app, llm)

        expect(status).to_be_empty()
        expect(visitor.alert).to_be_empty()
        visitor.button("Send").click()
        assert visitor.answer()


@pytest.mark.slow
def test_behind_a_proxy_the_page_finds_the_server_again_and_keeps_an_answer_that_broke_off(visit, proxy):
    visitor = visit(proxy.url)
    waiting = visitor.page.get_by_text("Waiting for the server")
    proxy.down = True
    visitor.send("Hello.")
    expect(visitor.alert).to_contain_text("The server cannot be reached")
    expect(waiting).to_be_visible()
    proxy.down = False
    expect(waiting).to_be_hidden()

    proxy.cut_after = 4
    answer = visitor.ask("Hello.")

    assert answer
    expect(visitor.turns).to_contain_text("The answer broke off. The connection to the server broke. Try again.")


def test_comments_and_other_fields_that_a_proxy_adds_to_the_stream_are_ignored(visit, proxy, miniature_llm):
    proxy.write_event = lambda line: (
        f": keep-alive\n\n:\r\nid: 7\r\n{line.replace('data: ', 'data:', 1)}\r\n: x\r\n\r\n"
    )
    visitor = visit(proxy.url, Temperature="0")

    answer = visitor.ask("Hello.")

    assert answer == miniature_llm.chat(user("Hello."), max_tokens=6, temperature=0).text.strip()
    expect(visitor.turns).to_contain_text("Cut off at the token limit")


@pytest.mark.slow
def test_a_browser_that_stores_nothing_can_still_chat(visit, url):
    visitor = visit(url, before=NO_STORAGE)
    expect(visitor.page.locator("#unsaved")).to_contain_text("a reload would lose")
    visitor.attach("a.png", pictures.encoded(pictures.noise(40, 30)))

    visitor.send("Hello.")

    expect(visitor.turns).to_contain_text("6 tokens")
