"""How an answer is shown: as Markdown, or as a table."""

import json
import re

import pytest
from playwright.sync_api import expect

from testbed import scripted
from testbed.server import serving
from tests.http.helpers import CHAT, schema_format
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
    expect(answer.get_by_role("listitem")).to_have_text(["One", "Two"])
    expect(answer.get_by_role("cell", name="1,200.50")).to_have_css("text-align", "right")
    expect(answer.get_by_role("link")).to_have_text(["A chart"])
    expect(answer).to_contain_text("<script>alert(1)</script>")
    expect(visitor.questions.first).to_have_text("<img src=x onerror=alert(1)> **Sum** it up.")
    expect(visitor.turns.locator("img, script, b")).to_have_count(0)
    expect(visitor.turns.first).to_contain_text("50.0 tokens/s · 101 tokens · first after 0.25 s")
    assert visitor.copied("Copy the code").startswith("total = sum(")
    expect(visitor.prompt).to_have_value("Half a thought")


def test_code_runs_from_left_to_right_in_an_arabic_answer(visit_stored):
    answer = visit_stored(replace=("## Sales", "## المبيعات `sum()`")).answers.first

    expect(answer.get_by_role("heading")).to_have_css("direction", "rtl")
    expect(answer.locator("code")).to_have_css("direction", "ltr")
    expect(answer.locator("pre")).to_have_css("direction", "ltr")


def test_on_a_phone_a_long_name_leaves_room_for_its_value(visit_stored):
    visitor = visit_stored(PHONE, replace=("vendor", "registered_address_of_the_invoicing_party"))

    value = visitor.page.get_by_text("12.50", exact=True).bounding_box()

    assert value["x"] + value["width"] < PHONE["viewport"]["width"]


def test_markup_that_the_model_streams_stays_text(visit, url):
    markup = "<img src=x onerror=alert(1)> **bold** ![x](https://elsewhere.test/x.png)"
    visitor = visit(url, **{"Max tokens": ""})
    forced = {"response_format": schema_format({"const": markup})}  # a schema is how to make the real model write it
    visitor.page.route(f"**{CHAT}", lambda route: route.continue_(post_data=route.request.post_data_json | forced))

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


@pytest.mark.slow
def test_a_schema_can_be_refused_cut_off_or_hold_one_value(visit, url):
    visitor = visit(url, **{"JSON Schema": '{"type": "array", "uniqueItems": true}'})
    visitor.send("Hello.")
    expect(visitor.alert).to_have_text(re.compile(r"^JSON Schema: .*uniqueItems"))

    visitor.set_options(**{"JSON Schema": json.dumps({"const": list(range(20))})})
    begun = visitor.ask("Hello.")
    expect(visitor.answers).to_have_text(begun)
    expect(visitor.turns).to_contain_text("Cut off")

    visitor.set_options(**{"JSON Schema": '{"const": 7}'})
    visitor.ask("Hello.")
    expect(visitor.answers.locator(".value")).to_have_text("7")
