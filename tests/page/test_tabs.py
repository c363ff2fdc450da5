"""One chat in two tabs."""

from playwright.sync_api import expect

from tests.http.helpers import CHAT
from tests.page.visitor import Visitor


def test_a_tab_that_answers_does_not_undo_what_is_typed_and_asked_in_another(visit, url):
    first = visit(url, **{"Max tokens": ""})
    first.send("Go on.")
    first.wait_for_words()
    second = Visitor(first.page.context.new_page(), f"{url}/")
    second.button("Go on.").click()

    second.set_options(**{"Max tokens": "6"})
    second.prompt.fill("Meanwhile.")
    expect(first.prompt).to_have_value("Meanwhile.")
    second.button("Send").click()
    expect(first.turns.last).to_contain_text("Cut off at the token limit")
    first.button("Stop").click()

    for tab in first, second:
        expect(tab.questions).to_have_text(["Go on.", "Meanwhile."])
    expect(first.page.locator(".ending").first).to_have_text("Stopped")
    expect(second.page.locator(".speed").first).to_have_text(first.page.locator(".speed").first.inner_text())


def test_a_refused_message_is_taken_back_in_both_tabs(visit, url):
    first = visit(url, **{"Max tokens": "1000000"})
    second = Visitor(first.page.context.new_page(), f"{url}/")
    held = []
    first.page.route(f"**{CHAT}", lambda route: held.append(route))
    first.send("Hello.")
    second.button("Hello.").click()
    expect(second.turns).to_have_count(1)

    held.pop().continue_()

    expect(second.turns).to_have_count(0)
    second.set_options(**{"Max tokens": "6"})
    second.ask("Hello.")
    expect(second.page.locator(".versions")).to_be_hidden()
