"""Pictures and documents."""

import base64
import re

import pytest
from playwright.sync_api import expect

from mistral_serve.documents.readers import SUFFIXES
from testbed import pictures
from testbed.server import serving
from tests.http.helpers import user
from tests.support.sharing import variant

IMAGES = [pictures.noise(40, 30, seed) for seed in range(4)]
PICTURE = pictures.encoded(IMAGES[0])
SLOW_DISK = """const read = File.prototype.arrayBuffer;
const spunUp = new Promise((resolve) => (window.spinUp = resolve));
File.prototype.arrayBuffer = async function () {
    await spunUp;
    if (this.name === "gone.png") throw new DOMException("gone", "NotFoundError");
    return read.call(this);
};"""


def test_files_that_are_picked_dropped_or_pasted_reach_the_model_in_order(visit, url, miniature_llm):
    visitor = visit(url, Temperature="0")
    pdf = pictures.encoded(IMAGES[3], "PDF")
    visitor.attach("removed.png", pictures.encoded(IMAGES[0]))
    visitor.attach("dropped.png", pictures.encoded(IMAGES[1]))
    visitor.attach("pasted.tiff", pictures.encoded(IMAGES[2], "TIFF"), "image/tiff", way="paste")
    visitor.attach("<i>picked.pdf", pdf, "application/pdf", way="pick")
    visitor.button("Remove removed.png").click()

    answer = visitor.ask("Compare them.")

    data = f"data:application/pdf;base64,{base64.b64encode(pdf).decode()}"
    document = {"type": "file", "file": {"filename": "<i>picked.pdf", "file_data": data}}
    messages = user(*map(pictures.image_part, IMAGES[1:3]), document, {"type": "text", "text": "Compare them."})
    assert answer == miniature_llm.chat(messages, max_tokens=6, temperature=0).text.strip()
    expect(visitor.turns.get_by_text("<i>picked.pdf")).to_be_visible()
    expect(visitor.turns.get_by_text("pasted.tiff")).to_be_visible()  # which Chromium cannot show
    visitor.button("dropped.png").click()
    expect(visitor.page.get_by_role("dialog", name="Picture").get_by_role("img", name="dropped.png")).to_be_visible()


def test_the_server_says_which_files_it_takes_and_a_refused_one_is_named(visit, url):
    visitor = visit(url, **{"System prompt": "It shifts the messages' numbers."})
    expect(visitor.page.locator("#picker")).to_have_attribute("accept", ",".join(["image/*", *SUFFIXES]))
    visitor.give("nothing.png", b"")
    expect(visitor.alert).to_have_text("nothing.png is empty.")
    visitor.ask("Hello.")

    visitor.attach("good, with no suffix", pictures.encoded(IMAGES[0]), "")
    visitor.attach("good, with a wrong one.json", pictures.encoded(IMAGES[0]), "application/json")
    visitor.attach("fake.png", b"\0not a picture")
    visitor.attach("fake.pdf", b"%PDF-1.7 and no more", "application/pdf")
    for _ in range(2):
        visitor.send("")
        expect(visitor.alert).to_have_text(re.compile(r"^fake\.(png|pdf): .* Remove it, then try again\.$"))
        visitor.button(f"Remove {visitor.alert.text_content().partition(':')[0]}").click()

    assert visitor.ask("")


def test_send_waits_for_files_that_are_loading_and_never_goes_without_one(visit, url):
    visitor = visit(url, before=SLOW_DISK)
    for name in ("a.png", "gone.png", "b.png"):
        visitor.give(name, PICTURE)
    visitor.send("Look.")
    expect(visitor.turns.get_by_text("Loading…")).to_have_count(3)

    visitor.page.evaluate("spinUp()")

    expect(visitor.alert).to_have_text("gone.png: this browser could not read or keep it. Remove it, then try again.")
    visitor.button("Remove gone.png").click()
    visitor.ask("Look.")
    [request] = visitor.requests
    assert [part["type"] for part in request["messages"][0]["content"]] == ["image_url", "image_url", "text"]


def test_three_quick_clicks_remove_three_files(visitor):
    for name in "abcd":
        visitor.give(f"{name}.png", PICTURE)
    expect(visitor.attached.get_by_role("img", name=".png")).to_have_count(4)

    visitor.button("Remove a.png").click(click_count=3)

    expect(visitor.attached).to_have_count(1)


@pytest.mark.slow
def test_a_request_that_is_too_large_says_so(visit, miniature_llm):
    with serving(variant(miniature_llm, max_body_bytes=100_000)) as url:
        visitor = visit(url)
        visitor.attach("large.png", pictures.encoded(pictures.noise(500, 500)))

        visitor.send("Look.")

        expect(visitor.alert).to_contain_text("fewer or smaller files")
        expect(visitor.attached).to_have_count(1)
