"""Asking, stopping, editing, and finding it all again."""

import json
import os
import re
import subprocess

import pytest
from playwright.sync_api import expect

from testbed import pictures
from testbed.server import serving
from tests.http.helpers import PATIENCE, is_idle, user, wait_until
from tests.page.stored import chat_with
from tests.page.visitor import Visitor
from tests.support.browser import FIREFOX
from tests.support.sharing import variant

KEY = "sésame"
AWKWARD = 'It\'s $(exit 1) `here`, "quoted" \\\nJSON\n<b>żółw</b>'
PICTURE = pictures.encoded(pictures.noise(40, 30))
ENDLESS = {"Max tokens": ""}
COUNT_DRAWS = """() => {
    window.draws = 0;
    const count = (changes) => (draws += changes.length);
    new MutationObserver(count).observe(document.getElementById("send"), { attributeFilter: ["aria-disabled"] });
}"""


def texts(request):
    return [message["content"] for message in request["messages"]]


def test_a_follow_up_is_answered_from_the_whole_conversation(visit, url, miniature_llm):
    visitor = visit(url, **{"System prompt": "Be brief.", "Temperature": "0"})

    answers = [visitor.ask("Hello."), visitor.ask("And then?")]

    messages = [{"role": "system", "content": "Be brief."}, *user("Hello.")]
    first = miniature_llm.chat(messages, max_tokens=6, temperature=0).text
    messages += [{"role": "assistant", "content": first}, *user("And then?")]
    second = miniature_llm.chat(messages, max_tokens=6, temperature=0).text
    assert visitor.requests[1]["messages"] == messages
    assert answers == [first.strip(), second.strip()]
    expect(visitor.questions).to_have_text(["Hello.", "And then?"])
    speed = re.compile(r"6 tokens · first after [\d.]+ s")
    expect(visitor.page.locator(".speed")).to_have_text([speed, speed])
    expect(visitor.turns.first).to_contain_text("Cut off at the token limit")


@pytest.mark.skipif(bool(FIREFOX), reason="driven by Playwright, it counts every click as a first one")
def test_a_double_click_is_one_action_and_a_stopped_answer_stays(visit, url, miniature_llm):
    visitor = visit(url, **ENDLESS)
    visitor.prompt.fill("Go on.")

    visitor.button("Send").dblclick()
    visitor.wait_for_words()
    expect(visitor.alert).to_be_empty()
    assert miniature_llm.stats().running == 1
    visitor.prompt.fill("Not yet sent.")
    begun = visitor.copied("Copy the answer")
    visitor.button("Stop").dblclick()

    expect(visitor.page.locator(".ending")).to_have_text("Stopped")
    wait_until(lambda: is_idle(miniature_llm))
    assert begun
    assert visitor.answer().startswith(begun)
    assert len(visitor.requests) == 1
    expect(visitor.prompt).to_have_value("Not yet sent.")


def test_tokens_that_come_in_a_heap_are_not_drawn_one_by_one(visit, proxy):
    """Else a slow device falls ever further behind the stream, and never gets to a click on Stop."""
    visitor = visit(proxy.url, **{"Max tokens": "60", "Temperature": "0"})
    proxy.buffers = True
    visitor.page.evaluate(COUNT_DRAWS)

    visitor.send("Hello.")

    expect(visitor.turns).to_contain_text("60 tokens")
    assert 0 < visitor.page.evaluate("draws") < 20


def test_a_reload_keeps_the_conversation_the_draft_and_the_options(visit, url):
    visitor = visit(url, Temperature="0.5")
    visitor.attach("sent.png", PICTURE)
    answer = visitor.ask("Hello.")
    visitor.attach("unsent.png", PICTURE)
    visitor.prompt.fill("Half a thou")

    visitor.page.reload()

    assert visitor.answer() == answer
    expect(visitor.turns.get_by_role("img", name="sent.png")).to_be_visible()
    expect(visitor.attached.get_by_role("img", name="unsent.png")).to_be_visible()
    expect(visitor.prompt).to_have_value("Half a thou")
    visitor.ask("Half a thought.")
    before, after = visitor.requests
    assert after["messages"][0] == before["messages"][0]
    assert (after["temperature"], len(after["messages"][2]["content"])) == (0.5, 2)


@pytest.mark.slow
def test_a_reload_during_an_answer_keeps_what_had_come(visit, url):
    visitor = visit(url, **ENDLESS)
    visitor.send("Go on.")
    visitor.wait_for_words()
    begun = visitor.copied("Copy the answer")

    visitor.page.reload()

    expect(visitor.page.locator(".ending")).to_have_text("Stopped")
    assert visitor.answer().startswith(begun)


def test_an_edit_and_a_retry_add_versions_and_lose_nothing(visit, url):
    visitor = visit(url, Temperature="1")
    original = [visitor.ask("One."), visitor.ask("Two.")]

    visitor.button("Retry").click(click_count=1 if FIREFOX else 2)
    retried = visitor.answer()
    assert retried != original[1]
    assert [texts(request) for request in visitor.requests[2:]] == [texts(visitor.requests[1])]

    visitor.prompt.fill("A draft.")
    visitor.turns.first.get_by_role("button", name="Edit").click()
    expect(visitor.prompt).to_have_value("One.")
    visitor.ask("Uno.")
    assert texts(visitor.requests[-1]) == ["Uno."]
    expect(visitor.questions).to_have_text(["Uno."])
    expect(visitor.prompt).to_have_value("A draft.")

    visitor.button("Earlier version").click()
    expect(visitor.questions).to_have_text(["One.", "Two."])
    assert visitor.answer() == retried
    visitor.button("Earlier version").click()
    assert visitor.answer() == original[1]

    visitor.button("Edit the message").click()
    visitor.button("Cancel").click()
    expect(visitor.prompt).to_have_value("A draft.")


def test_the_arrows_stay_where_they_are_in_a_long_chat(visit_stored):
    long = "A line.\n" * 50
    chat = chat_with("Short.", long, long, long)
    chat["turns"][2]["parent"] = "0"  # a second version of the first turn
    visitor = visit_stored(chat=chat)
    earlier, later = visitor.button("Earlier version"), visitor.button("Later version")
    expect(visitor.answers.locator("p")).to_have_count(2)

    earlier.click()
    expect(visitor.answers.locator("p").first).to_have_text("Short.")
    expect(later).to_be_in_viewport()
    height = later.bounding_box()["y"]

    later.click()
    expect(visitor.turns.first).to_contain_text("2 / 2")
    assert later.bounding_box()["y"] == pytest.approx(height, abs=2)


def test_an_edit_that_is_under_way_is_not_overwritten(visit_stored):
    visitor = visit_stored()
    visitor.button("Edit the message").click()
    visitor.prompt.fill("Reworded with care.")

    visitor.button("Edit the message").click()
    visitor.turns.first.get_by_role("button", name="Edit").click()

    expect(visitor.alert).to_have_text("Send or cancel the edit that is in the box first.")
    expect(visitor.prompt).to_have_value("Reworded with care.")


def test_a_chats_address_opens_it_in_a_tab_that_shows_another(visit_stored):
    visitor = visit_stored()
    address = visitor.page.url
    visitor.button("New chat").click()
    expect(visitor.turns).to_have_count(0)

    visitor.page.goto(address)

    expect(visitor.turns).to_have_count(2)


@pytest.mark.slow
def test_chats_stay_apart_and_a_deleted_one_takes_its_files(visit, proxy):
    visitor = visit(proxy.url)
    page = visitor.page
    visitor.attach("a.png", PICTURE)
    proxy.flowing.clear()
    visitor.send("First chat.")

    visitor.button("New chat").click()
    expect(visitor.turns).to_have_count(0)
    proxy.flowing.set()
    visitor.ask("Second chat.")
    assert ["Second chat."] in map(texts, visitor.requests)
    visitor.button("First chat.").click()
    expect(visitor.turns).to_contain_text("6 tokens")

    other_tab = Visitor(page.context.new_page(), f"{proxy.url}/")
    expect(other_tab.button("First chat.")).to_be_visible()
    expect(other_tab.turns).to_have_count(0)
    visitor.delete("First chat.")
    expect(other_tab.button("First chat.")).to_be_hidden()
    page.reload()
    expect(visitor.chats).to_have_text(["Empty chat", "Second chat."])
    assert visitor.count_files() == 0


def test_the_key_is_asked_for_once_and_curl_gives_the_same_answer(visit, miniature_llm):
    with serving(variant(miniature_llm, api_key=KEY)) as url:
        visitor = visit(url, Temperature="1")
        page, key = visitor.page, visitor.page.get_by_label("API key")
        expect(page.get_by_text("This server needs its API key.")).to_be_visible()
        key.fill("wrong")
        key.press("Enter")
        expect(page.get_by_text("That API key is wrong.")).to_be_visible()
        visitor.send("Hello.")
        expect(visitor.alert).to_have_text("Enter the API key, then try again.")
        key.fill(KEY)
        key.press("Enter")
        expect(key).to_be_hidden()
        page.reload()
        expect(page.locator("#model")).to_have_text(miniature_llm.model_name)

        visitor.ask("Hello.")
        visitor.attach("a.png", PICTURE)
        answer = visitor.ask(AWKWARD)
        visitor.preset(Temperature="0")  # the command is that of the answer, not of today's options
        command = visitor.copied("Copy as curl")
        environment = {"PATH": os.environ["PATH"], "MISTRAL_SERVE_API_KEY": KEY}
        curl = subprocess.run(["sh"], input=command.encode(), env=environment, capture_output=True, timeout=PATIENCE)

    assert KEY not in command
    assert json.loads(curl.stdout)["choices"][0]["message"]["content"].strip() == answer
