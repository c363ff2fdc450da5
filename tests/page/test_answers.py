"""How an answer is shown: as Markdown, or as a table."""

import json
import re

import pytest
from playwright.sync_api import expect

from testbed import scripted
from testbed.server import serving
from tests.http.helpers import schema_format
from tests.page.stored import chat_with
from tests.page.visitor import PHONE
from tests.support.sharing import variant


@pytest.fixture(scope="module")
def reasoner_url(reasoner_llm):
    with serving(variant(reasoner_llm)) as url:
        yield url


def test_markdown_is_formatted_and_markup_stays_text(visit_stored):
    visitor = visit_stored()
    answer = visitor.answers.first

    expect(answer.get_by_role("heading")).to_have_text("Sales")
    expect(answer.locator("strong")).to_have_text("grew")
    expect(answer.get_by_role("listitem")).to_have_text(["1.One", "2.Two"])
    expect(answer.get_by_role("cell", name="1,200.50")).to_have_css("text-align", "right")
    expect(answer.get_by_role("link")).to_have_text(["A chart"])
    expect(answer).to_contain_text("<script>alert(1)</script>")
    expect(visitor.questions.first).to_have_text("<img src=x onerror=alert(1)> **Sum** it up.")
    expect(visitor.turns.locator("img, script, b")).to_have_count(0)
    expect(visitor.turns.first).to_contain_text("50.0 tokens/s · 101 tokens · first after 0.25 s")
    assert visitor.copied("Copy the code").startswith("total = sum(")
    expect(visitor.prompt).to_have_value("Half a thought")


def test_no_character_of_an_answer_is_lost_and_its_raw_text_is_one_click_away(visit_stored):
    plain = ["4815162.", "2*3*4 = 24", r"C:\Users\_me\*.py &amp;", "a:\n  b:   1"]
    lists, table = "4815162. **That** is it.\n7. Or this.", "| a |\n|---|\n| 1 | 2 |"
    visitor = visit_stored({"viewport": {"width": 760, "height": 800}}, chat=chat_with(*plain, table, lists))
    marks = visitor.answers.locator(".mark")

    expect(visitor.answers.locator(".unformatted")).to_have_text([""] * 6)
    assert visitor.answers.all_inner_texts()[:4] == plain
    expect(visitor.answers.nth(4)).to_contain_text("| 1 | 2 |")
    expect(marks).to_have_text(["4815162.", "7."])
    expect(marks.first).to_be_in_viewport(ratio=1)

    visitor.button("Show as written").click()
    assert visitor.answers.last.inner_text() == lists
    visitor.button("Show as written").click()
    expect(visitor.answers.locator("strong")).to_have_text("That")


def test_code_runs_from_left_to_right_in_an_arabic_answer(visit_stored):
    answer = visit_stored(replace=("## Sales", "## المبيعات `sum()`")).answers.first

    expect(answer.get_by_role("heading")).to_have_css("direction", "rtl")
    expect(answer.locator("code")).to_have_css("direction", "ltr")
    expect(answer.locator("pre")).to_have_css("direction", "ltr")


def test_on_a_phone_each_value_is_on_the_screen_beside_its_confidence(visit_stored):
    line = {"description": "Apple pie with cream", "quantity": 2, "unit_price": 1234.5, "total": 2469}
    record = {"registered_address_of_the_invoicing_party": "Featherstonehaugh", "lines": [line]}
    scores = dict.fromkeys([f"/{next(iter(record))}", *(f"/lines/0/{name}" for name in line)], 0.5)
    sideways = PHONE | {"viewport": {"width": 800, "height": 360}}
    visitor = visit_stored(sideways, chat=chat_with({"text": json.dumps(record), "confidence": scores}, schema={}))
    expect(visitor.answers.locator("small")).to_have_count(5)

    visitor.page.set_viewport_size(PHONE["viewport"])

    expect(visitor.answers.get_by_role("columnheader")).to_have_count(0)
    boxes = visitor.answers.locator(".value, small").evaluate_all("(all) => all.map((e) => e.getBoundingClientRect())")

    for value, score in zip(boxes[::2], boxes[1::2], strict=True):
        assert 0 < value["left"] < value["right"] < score["right"] < PHONE["viewport"]["width"]
        assert value["top"] <= score["top"] < value["bottom"]


def test_markup_that_the_model_streams_stays_text(visit, proxy):
    markup = "<img src=x onerror=alert(1)> **bold** ![x](https://elsewhere.test/x.png)"
    visitor = visit(proxy.url, **{"Max tokens": ""})
    proxy.forced = {"response_format": schema_format({"const": markup})}  # which makes the real model write it

    visitor.ask("Hello.")

    expect(visitor.answers.get_by_role("link")).to_have_text("x")
    expect(visitor.answers).to_have_text('"<img src=x onerror=alert(1)> bold x"')


def test_thoughts_are_folded_away_and_can_be_turned_off(visit, reasoner_url):
    visitor = visit(reasoner_url, **{"Max tokens": "20"})
    thoughts = visitor.page.get_by_text(scripted.THOUGHT)

    assert visitor.ask("The weather?") == scripted.ANSWER
    expect(thoughts).to_be_hidden()
    visitor.page.get_by_text("Thoughts").click()
    expect(thoughts).to_be_visible()

    visitor.button("Options").click()
    visitor.page.get_by_label("Thinking").select_option("Answer at once")
    visitor.ask("And tomorrow?")
    expect(visitor.turns.last.locator(".thoughts")).to_be_hidden()
    assert visitor.requests[1]["messages"][1]["reasoning_content"] == scripted.THOUGHT


def test_a_record_shows_its_values_as_written_and_marks_the_doubtful_ones(visit_stored):
    table = visit_stored().answers.last

    expect(table.get_by_role("rowheader")).to_have_text(["total", "a/b", "vendor", "id", "city", "items"])
    expect(table.get_by_role("columnheader")).to_have_text(["name", "hot"])
    values = ["12.50", "<b>x</b>", "12345678901234567890", "null", "Tea", "Pie", "true"]
    expect(table.locator(".value")).to_have_text(values)
    expect(table.locator(".doubtful .value")).to_have_text(["<b>x</b>", "Pie"])


def test_a_record_keeps_repeated_keys_in_their_order_and_tells_of_a_list_that_may_be_short(visit_stored):
    repeated = {"text": '{"a": 1, "2025": 2, "2024": [{"b": 3, "b": 4}], "a": 5}', "confidence": {"/a": 0.5}}
    scores = {"": 0.3, "/short": 0.3, "/short/0": 0.99, "/whole": 0.95, "/whole/0": 0.99}
    lists = {"text": '{"short": ["a"], "whole": ["b"]}', "confidence": scores, "waitedMs": 250, "writingMs": 0.4}
    visitor = visit_stored(chat=chat_with(repeated, "No JSON", lists, schema={}))
    first = visitor.answers.first

    expect(first.get_by_role("rowheader")).to_have_text(["a", "2025", "2024", "b", "b", "a"])
    expect(first.locator(".value")).to_have_text(list("12345"))
    expect(first.locator(".doubtful .value")).to_have_text("5")
    expect(visitor.answers.nth(1)).to_have_text("No JSON")
    notes = ["An item may be missing, or one too many30% ?", "The whole list95%"]
    expect(visitor.answers.locator(".whole")).to_have_text(notes)
    expect(visitor.page.locator(".speed").last).to_have_text("9 tokens · first after 0.25 s")  # too quick for a rate


@pytest.mark.slow
def test_the_example_becomes_a_table_with_the_servers_confidence(visit, reasoner_url):
    visitor = visit(reasoner_url, **{"Max tokens": "200"})
    visitor.page.get_by_role("button", name="Try an extraction").click()
    expect(visitor.attached.get_by_role("img", name="receipt.png")).to_be_visible()

    visitor.button("Send").click()

    record = json.loads(visitor.answer())
    expect(visitor.answers.get_by_role("rowheader")).to_have_text(list(record))
    expect(visitor.answers.locator(".value").last).to_have_text(record["paid_by"])
    expect(visitor.answers.locator("td small")).to_have_text([re.compile(r"^\d+%")] * 3)


def test_a_refused_schema_names_its_field_and_another_reaches_the_server_as_it_was_typed(visit, url):
    visitor = visit(url, **{"JSON Schema": '{"properties": {"tags": {"uniqueItems": true}}}'})
    visitor.send("Hello.")
    expect(visitor.alert).to_have_text(re.compile(r"^JSON Schema: .*`tags`.*uniqueItems"))

    schema = {"properties": {name: {"type": "string"} for name in ("shop", "2025", "2024")}}
    visitor.preset(**{"JSON Schema": json.dumps(schema, indent=2)})
    visitor.ask("Hello.")

    assert json.dumps(visitor.requests[-1]["response_format"]["json_schema"]["schema"]) == json.dumps(schema)


@pytest.mark.slow
def test_an_answer_to_a_schema_can_be_cut_off_or_hold_one_value(visit, url):
    visitor = visit(url, **{"JSON Schema": json.dumps({"const": list(range(20))})})
    begun = visitor.ask("Hello.")
    expect(visitor.answers).to_have_text(begun)
    expect(visitor.turns).to_contain_text("Cut off")

    visitor.set_options(**{"JSON Schema": '{"const": 7}'})
    visitor.ask("Hello.")
    expect(visitor.answers.locator(".value")).to_have_text("7")
