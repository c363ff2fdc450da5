"""What was typed or stored is kept."""

import base64
import json
import re

import jsonschema
import pytest
from playwright.sync_api import expect

from testbed import pictures
from tests.http.helpers import wait_until
from tests.page.stored import FILL_STORAGE, VERSION_1, chat_with, restore

FULL_DISK = """() => {
    const { put } = IDBObjectStore.prototype;
    IDBObjectStore.prototype.put = () => { throw new DOMException("full", "QuotaExceededError"); };
    addEventListener("click", ({ target }) => target.closest(".delete") && (IDBObjectStore.prototype.put = put), true);
}"""


def test_all_that_version_1_stored_opens_whole(visitor):
    chats = sorted(map(json.loads, VERSION_1["localStorage"].values()), key=lambda chat: chat["used"])
    first, retried, record = chats[0]["turns"]
    restore(visitor, VERSION_1)
    expect(visitor.chats).to_contain_text(["Answer in French.", "Stopped too soon.", "What is in these?"])

    visitor.button("What is in these?").click()
    expect(visitor.answers.first).to_have_text(retried["answer"]["text"])
    expect(visitor.answers.locator("td")).to_have_text("false96%")
    expect(visitor.prompt).to_have_value("Half a thought")
    expect(visitor.page.get_by_role("img", name="sent.png")).to_have_count(2)
    repeated = json.loads(visitor.copied("Copy as curl").splitlines()[-2])
    assert repeated["response_format"]["json_schema"]["schema"] == record["options"]["schema"]
    visitor.button("Earlier version").click()
    expect(visitor.answers).to_have_text([first["answer"]["text"]])
    visitor.ask("Half a thought")
    system, question, _, draft = visitor.requests[0]["messages"]
    sent = re.findall(r"base64,([^']+)", str([question, draft]))
    assert sent == [VERSION_1["indexedDB"]["files"][each["id"]] for each in first["files"] + chats[0]["draft"]["files"]]
    assert system["content"] == "Be brief."
    assert visitor.requests[0]["response_format"]["json_schema"]["schema"] == record["options"]["schema"]

    # Its message has a bad file, which the server never got to refuse.
    visitor.button("Stopped too soon.").click()
    visitor.send("And now?")
    visitor.button("Go on without this file").click()
    assert visitor.answer()
    expect(visitor.turns.first).to_contain_text("Left out")
    assert base64.b64encode(b"no picture").decode() not in str(visitor.requests[-1])


def test_a_chat_has_a_date_and_can_be_renamed(visit_stored):
    visitor = visit_stored()
    expect(visitor.page.locator("time")).to_contain_text(re.compile(r"Dec 2\d, 2026"))
    visitor.page.once("dialog", lambda dialog: dialog.accept("<b>Sales</b>"))

    visitor.page.get_by_role("button", name="Rename").click()

    expect(visitor.chats).to_have_text(["<b>Sales</b>"])
    visitor.page.reload()
    expect(visitor.chats).to_have_text(["<b>Sales</b>"])


def test_a_system_prompt_or_a_schema_outlasts_other_chats_the_example_and_clear(visit_stored):
    visitor = visit_stored()
    schema, own = visitor.page.get_by_label("JSON Schema"), '{"const": 7}'
    visitor.button("New chat").click()
    visitor.button("Options").click()
    visitor.page.get_by_label("System prompt").fill("Be brief.")
    schema.fill(own)

    visitor.button("New chat").click()  # which only inherits them, and so is not kept
    visitor.button("Be brief.").click()
    visitor.page.get_by_role("button", name="Try an extraction").click()
    expect(visitor.chats).to_contain_text(["Read this receipt", "Be brief.", "it up."])
    expect(visitor.chats).to_have_count(3)
    expect(visitor.page.get_by_label("System prompt")).to_have_value("")
    visitor.button("Be brief.").click()
    expect(schema).to_have_value(own)

    for name in ("Clear the schema", "Use an example", "Clear the schema", *["Bring back the last one"] * 2):
        visitor.button(name).click()
    expect(schema).to_have_value(own)


def test_a_sample_record_is_offered_the_schema_that_it_implies(visit, url):
    sample = {"type": "bill", "due": None, "lines": [{"name": "Tea", "price": 2}, {"name": "Pie"}], "tags": []}
    visitor = visit(url, **{"JSON Schema": json.dumps(sample), "Max tokens": "2"})
    field = visitor.page.get_by_label("JSON Schema")
    visitor.send("Hello.")
    expect(visitor.alert).to_contain_text("JSON Schema: ")

    visitor.button("Use the schema that it implies").click()

    implied = jsonschema.Draft202012Validator(json.loads(field.input_value()))
    assert implied.is_valid(sample | {"due": "May"})
    assert not any(map(implied.is_valid, [{}, sample | {"lines": [{}]}, sample | {"type": 1}]))
    assert visitor.ask("Hello.").startswith("{")
    visitor.button("Bring back the last one").click()
    expect(field).to_have_value(json.dumps(sample))
    expect(visitor.page.get_by_role("dialog").get_by_text("Use the schema that it implies")).to_be_visible()
    field.fill('{"type": "Array", "items": {"type": "string"}}')  # a mistake, which the server names
    expect(visitor.page.get_by_role("dialog").get_by_text("Use the schema that it implies")).to_be_hidden()


@pytest.mark.parametrize("full", [FILL_STORAGE, FULL_DISK], ids=["chats", "files"])
def test_with_storage_full_the_warning_stays_and_making_room_saves_the_chat(visit_stored, full):
    visitor = visit_stored(chat=chat_with("Old."))
    warning = visitor.page.locator("#unsaved")
    visitor.button("New chat").click()
    wait_until(lambda: visitor.page.evaluate("localStorage.length") == 2)
    visitor.page.evaluate(full)
    visitor.attach("a.png", pictures.encoded(pictures.noise(40, 30)))
    expect(warning).to_contain_text("storage is full")
    answer = visitor.ask("Hello.")
    expect(warning).to_contain_text("storage is full")

    visitor.delete("Well?")

    expect(warning).to_be_empty()
    visitor.page.reload()
    assert visitor.answer() == answer
    expect(visitor.turns.get_by_role("img", name="a.png")).to_be_visible()
