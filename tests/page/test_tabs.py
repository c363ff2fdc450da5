"""One chat in two tabs."""

import pytest
from playwright.sync_api import expect

from testbed import pictures
from tests.http.helpers import is_idle, wait_until
from tests.page.stored import FILL_STORAGE, chat_with
from tests.page.visitor import Visitor

# While a person makes up their mind, the tab is deaf, and the other tab's saves queue up for it.
HESITATE = """() => {
    window.confirm = () => {
        for (const until = Date.now() + 1200; Date.now() < until; );
        return true;
    };
}"""


def test_a_tab_that_answers_does_not_undo_what_is_typed_and_asked_in_another(visit, url):
    first = visit(url, **{"Max tokens": ""})
    first.send("Go on.")
    first.wait_for_words()
    second = Visitor(first.page.context.new_page(), f"{url}/")
    second.button("Go on.").click()

    second.preset(**{"Max tokens": "6"})
    second.prompt.fill("Meanwhile.")
    expect(first.prompt).to_have_value("Meanwhile.")
    second.button("Send").click()
    expect(first.turns.last).to_contain_text("Cut off at the token limit")
    first.button("Stop").click()

    for tab in first, second:
        expect(tab.questions).to_have_text(["Go on.", "Meanwhile."])
    expect(first.page.locator(".ending").first).to_have_text("Stopped")
    expect(second.page.locator(".speed").first).to_have_text(first.page.locator(".speed").first.inner_text())


def test_a_refused_message_is_taken_back_in_both_tabs(visit, proxy):
    first = visit(proxy.url, **{"Max tokens": "1000000"})
    second = Visitor(first.page.context.new_page(), f"{proxy.url}/")
    proxy.asking.clear()
    first.send("Hello.")
    second.button("Hello.").click()
    expect(second.turns).to_have_count(1)

    proxy.asking.set()

    expect(second.turns).to_have_count(0)
    second.preset(**{"Max tokens": "6"})
    second.ask("Hello.")
    expect(second.page.locator(".versions")).to_be_hidden()


def test_a_chat_that_is_deleted_while_another_tab_answers_in_it_is_gone_in_both(visit, url, miniature_llm):
    first = visit(url, **{"Max tokens": ""})
    first.attach("a.png", pictures.encoded(pictures.noise(40, 30)))
    first.send("Go on.")
    first.wait_for_words()
    second = Visitor(first.page.context.new_page(), f"{url}/")
    second.page.evaluate(HESITATE)

    second.button("Delete Go on.").click()

    wait_until(lambda: is_idle(miniature_llm))
    first.prompt.fill("Later.")  # which the second tab hears of after all else
    expect(second.chats).to_have_text(["Later.", "Empty chat"])
    expect(first.chats).to_have_text(["Later."])
    assert "Go on." not in second.page.evaluate("JSON.stringify(localStorage)")
    assert second.count_files() == 0


@pytest.mark.parametrize("other_tab", ["leaves", "types"])
def test_a_turn_that_full_storage_could_not_keep_outlasts_what_another_tab_does(visit_stored, other_tab):
    first = visit_stored(chat=chat_with("Old."))
    first.button("New chat").click()
    wait_until(lambda: first.page.evaluate("localStorage.length") == 2)
    second = Visitor(first.page.context.new_page(), first.page.url)
    first.page.evaluate(FILL_STORAGE)
    first.ask("Precious. " * 20)
    expect(first.page.locator("#unsaved")).to_contain_text("storage is full")

    if other_tab == "leaves":
        second.button("Well?").click()
    else:
        second.prompt.fill("Later.")
        expect(second.page.locator("#unsaved")).to_contain_text("storage is full")
    second.delete("Well?")

    expect(first.prompt).to_have_value("Later." if other_tab == "types" else "")
    wait_until(lambda: "Precious." in second.page.evaluate("JSON.stringify(localStorage)"))
    expect(first.questions).to_contain_text(["Precious."])
