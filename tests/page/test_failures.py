"""Whatever goes wrong, the page says what happened and what to do, and loses nothing."""

import re

import pytest
from playwright.sync_api import expect

from mistral_serve.entrypoints.http.app import attach_model, create_loading_app
from mistral_serve.entrypoints.http.server import Server
from testbed import pictures
from testbed.server import running, serving
from tests.http.helpers import user
from tests.support.sharing import variant

NO_STORAGE = """for (const name of ["localStorage", "sessionStorage", "indexedDB"]) {
    Object.defineProperty(window, name, { get() { throw new DOMException("denied", "SecurityError"); } });
}"""


def test_a_refusal_names_the_option_and_keeps_the_conversation_and_the_draft(visitor):
    answer = visitor.ask("Hello.")
    visitor.set_options(**{"Max tokens": "1000000"})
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
        visitor.set_options(**{label: mistyped})
        visitor.send("Hello.")
        expect(visitor.alert).to_contain_text(f"{label}: ")
        field = visitor.page.get_by_label(label, exact=True)
        expect(field).to_be_focused()
        field.clear()
        visitor.button("Close the options").click()
    assert visitor.requests == []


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
    expect(visitor.alert).to_contain_text("a reload would lose this chat")
    visitor.attach("a.png", pictures.encoded(pictures.noise(40, 30)))

    visitor.send("Hello.")

    expect(visitor.turns).to_contain_text("6 tokens")
