"""Inferless's and MLflow's formats. The Python API is the oracle."""

import json
from unittest.mock import ANY

import pytest

from mistral_serve import LLM
from mistral_serve.entrypoints import inferless
from mistral_serve.protocols.served import Served
from testbed import pictures, scripted
from tests.http.helpers import HELLO, INFER, INVOCATIONS, SHORT, events, inputs, refusal, served, user


@pytest.mark.parametrize("path", [INFER, "/v2/models/other/infer", "/v2/models/owner/name/versions/1/infer"])
def test_a_deployments_call_works_under_any_name(http, miniature_llm, path):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = miniature_llm.chat(messages, max_tokens=6, temperature=0, repetition_penalty=1.18)
    body = inputs(prompt="Hello there.", system_prompt="Be brief.", max_tokens=6, temperature=0.7, do_sample=False)
    body["inputs"][2].update(datatype="INT64", optional=True)

    assert http.post(path, json=body | {"id": "7"}).json() == {
        "id": "7",
        "model_name": miniature_llm.model_name,
        "model_version": "1",
        "outputs": inputs(
            generated_text=expected.text,
            finish_reason="length",
            prompt_tokens=len(expected.prompt_token_ids),
            completion_tokens=6,
            confidence="",
            reasoning="",
            model=Served.of(miniature_llm).model_dump_json(),
        )["inputs"],
    }


def test_images_and_schemas_work_as_in_the_app(http, miniature_llm):
    fields = {"image_urls": pictures.data_url(pictures.noise(30, 30)), "json_schema": '{"enum": ["a", "b"]}'}
    outputs = http.post(INFER, json=inputs(**fields)).json()["outputs"]

    in_the_app = inferless.answer(miniature_llm, fields) | {"model": ANY}  # which takes fewer requests at once
    assert {output["name"]: output["data"][0] for output in outputs} == in_the_app
    assert json.loads(outputs[0]["data"][0]) in ("a", "b")


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({"prompt": "Hi"}, "inputs"),
        ({"inputs": [{"name": "prompt"}]}, "inputs[0]"),
        ({"inputs": [{"name": "prompt", "data": ["one", "two"]}]}, "prompt"),
        ({"inputs": inputs(prompt="Hi")["inputs"] * 2}, "prompt"),
        (inputs(max_new_tokens=5), "max_new_tokens"),
        (inputs(temperature=-1.0), "temperature"),
        (inputs(prompt="word " * 9000), "prompt"),
        (inputs(image_urls="data:image/png;base64,AAAA"), "image_urls[0]"),
    ],
)
def test_a_bad_input_is_named(http, body, field):
    assert refusal(http.post(INFER, json=body))["param"] == field


def test_invocations_answers_chat_streamed_or_not(http, miniature_llm):
    expected = miniature_llm.chat(**SHORT).text
    *chunks, done = events(http.post(INVOCATIONS, json=SHORT | {"stream": True}))

    assert http.post(INVOCATIONS, json=SHORT).json()["choices"][0]["message"]["content"] == expected
    assert ("".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks), done) == (expected, "[DONE]")


@pytest.mark.parametrize("form", ["dataframe_records", "dataframe_split", "inputs", "instances"])
def test_a_table_gives_one_text_for_each_row_in_order(http, miniature_llm, form):
    rows = [{"messages": user(f"Row {length}"), "max_tokens": length} for length in (9, 1, 5)]
    split = {"columns": list(rows[0]), "data": [list(row.values()) for row in rows]}

    body = {form: split if form == "dataframe_split" else rows, "params": {"temperature": 0}}

    expected = [miniature_llm.chat(**row, temperature=0).text for row in rows]
    assert http.post(INVOCATIONS, json=body).json() == {"predictions": expected}


@pytest.mark.parametrize("rows", [0, 11])
def test_a_table_may_be_empty_or_longer_than_the_limit_in_flight(miniature_llm, rows):
    with served(miniature_llm, max_in_flight=3) as http:
        answer = http.post(INVOCATIONS, json={"dataframe_records": [SHORT] * rows}).json()

    assert answer == {"predictions": [miniature_llm.chat(**SHORT).text] * rows}


def test_a_bad_row_is_named_for_mlflows_clients_too(http):
    response = http.post(INVOCATIONS, json={"dataframe_records": [SHORT, SHORT | {"max_tokens": 10**6}]})

    error = refusal(response)
    assert error["param"] == "rows[1].max_tokens"
    assert response.json() == {"error": error, "error_code": "INVALID_PARAMETER_VALUE", "message": error["message"]}


def test_a_row_and_a_deployments_call_get_3072_tokens_by_default(http, monkeypatch):
    bounds, submit = [], LLM.submit_choices

    def noting(llm, request, *others):
        bounds.append(request.max_tokens)
        return submit(llm, request, *others)

    monkeypatch.setattr(LLM, "submit_choices", noting)
    short = {"json_schema": '{"const": 1}'}

    assert http.post(INVOCATIONS, json={"inputs": [{"messages": HELLO} | short]}).json() == {"predictions": ["1"]}
    assert http.post(INFER, json=inputs(**short)).status_code == 200
    assert bounds == [3072, 3072]


def test_json_that_is_cut_off_is_an_error_that_names_max_tokens(http):
    cut_off = {"json_schema": json.dumps({"const": list(range(30))}), "max_tokens": 4}

    row = refusal(http.post(INVOCATIONS, json={"inputs": [SHORT, SHORT | cut_off]}))
    call = refusal(http.post(INFER, json=inputs(**cut_off)))

    assert row["message"] == "rows[1].max_tokens: the JSON was cut off after 4 tokens; raise it"
    assert call["message"] == "max_tokens: the JSON was cut off after 4 tokens; raise it"


def test_thinking_that_uses_up_max_tokens_fails_a_row_and_shows_in_a_calls_finish_reason(reasoner_llm):
    with served(reasoner_llm) as http:
        rows = [{"messages": HELLO}, {"messages": HELLO, "max_tokens": 3}]
        error = refusal(http.post(INVOCATIONS, json={"inputs": rows}))
        outputs = http.post(INFER, json=inputs(max_tokens=3)).json()["outputs"]

        assert http.post(INVOCATIONS, json={"inputs": rows[:1]}).json() == {"predictions": [scripted.ANSWER]}
    assert (error["param"], "only thought" in error["message"]) == ("rows[1].max_tokens", True)
    assert [output["data"][0] for output in outputs[:2]] == ["", "length"]
