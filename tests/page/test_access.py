"""On a phone, by keyboard, and for a screen reader."""

import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from tests.http.helpers import wait_until
from tests.page.visitor import DESKTOP, PHONE

# The ring of the message's field goes around the whole box.
FOCUS = """() => {
    const focused = document.activeElement;
    const ringed = focused.id === "prompt" ? focused.form : focused;
    const { outlineStyle, outlineWidth, opacity } = getComputedStyle(ringed);
    const { x, y, width, height } = focused.getBoundingClientRect();
    const inView = focused.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    const name = focused.ariaLabel ?? focused.name ?? "";
    const hasRing = outlineStyle === "solid" && parseFloat(outlineWidth) >= 2 && opacity > 0;
    return [name || focused.textContent.trim(), hasRing && inView];
}"""


def wait_for_growth(scroller, pixels):
    goal = scroller.evaluate("(box) => box.scrollHeight") + pixels
    wait_until(lambda: scroller.evaluate("(box) => box.scrollHeight") > goal)


def test_on_a_phone_the_answer_is_in_view_and_is_followed_until_the_reader_scrolls_up(visit, url):
    visitor = visit(url, PHONE, **{"Max tokens": ""})
    scroller = visitor.page.get_by_role("region", name="Conversation")
    end = visitor.page.locator(".speed")
    visitor.send("A long question.\n" * 20)
    visitor.wait_for_words()

    wait_for_growth(scroller, 80)
    expect(end).to_be_in_viewport()
    expect(visitor.button("Stop")).to_be_in_viewport(ratio=1)

    scroller.evaluate("(box) => (box.scrollTop = 0)")
    wait_for_growth(scroller, 20)
    assert scroller.evaluate("(box) => box.scrollTop") == 0

    visitor.button("Go to the end").click()
    expect(end).to_be_in_viewport()
    assert scroller.evaluate("(box) => box.scrollWidth <= box.clientWidth")


def test_the_keyboard_alone_reaches_everything_and_the_focus_shows(visit, url):
    visitor = visit(url)
    page, keyboard = visitor.page, visitor.page.keyboard
    page.reload()
    expect(visitor.prompt).to_be_focused()
    keyboard.type("One")
    keyboard.press("Shift+Enter")
    keyboard.type("two")
    keyboard.press("Enter")
    expect(visitor.turns).to_contain_text("Cut off")
    assert visitor.requests[0]["messages"][0]["content"] == "One\ntwo"

    visitor.button("Options").press("Enter")
    visitor.button("Close the chats").focus()
    shows = {}
    while "Use an example" not in shows:
        keyboard.press("Tab")
        name, shown = page.evaluate(FOCUS)
        assert name not in shows
        shows[name] = shown
    assert shows.keys() > {
        "Delete One\ntwo",
        "Rename One\ntwo",
        "New chat",
        "Show as written",
        "Retry",
        "Copy as curl",
        "Message",
        "Attach",
        "Send",
        "schema",
    }
    assert [name for name, shown in shows.items() if not shown] == []

    visitor.button("Retry").press("Enter")
    expect(visitor.turns).to_contain_text("2 / 2")
    expect(visitor.button("Retry")).to_be_focused()


@pytest.mark.parametrize(("device", "scheme"), [(DESKTOP, "light"), (PHONE, "dark")], ids=["desktop", "phone"])
@pytest.mark.slow
def test_axe_finds_nothing_and_nothing_is_wider_than_the_screen(visit_stored, device, scheme):
    visitor = visit_stored(device)
    page = visitor.page
    page.emulate_media(color_scheme=scheme)
    visitor.attach("a very long name " * 5 + ".pdf", b"%PDF", "application/pdf")
    visitor.give("nothing.png", b"")
    expect(visitor.answers.get_by_role("heading")).to_be_visible()
    if device is DESKTOP:
        visitor.button("Options").click()

    results = Axe().run(page)

    assert results.violations_count == 0, results.generate_report()
    assert page.evaluate(
        "[...document.querySelectorAll('html, #scroller')].every((b) => b.scrollWidth <= b.clientWidth)"
    )
