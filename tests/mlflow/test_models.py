"""The logged models, as real MLflow loads them, beside the Python API."""

import json

import pandas as pd
import pytest
from mlflow.exceptions import MlflowException
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from mistral_serve import LLM, Settings, log_mlflow_model
from mistral_serve.generation import Generation
from testbed import pictures, scripted
from tests.mlflow.support import GREEDY, ask, invoke, loaded, plain_conversation, recipe_conversation

PICTURES = [pictures.noise(56, 56, seed) for seed in range(3)]
RECIPE = [recipe_conversation(picture) for picture in PICTURES]
FRAME = pd.DataFrame({"messages": RECIPE}, index=[7, 3, 3])
RECORDS = FRAME.to_dict("records")


@pytest.fixture(scope="module")
def answers(miniature_llm):
    texts = [miniature_llm.chat(plain_conversation(picture), **GREEDY).text for picture in PICTURES]
    assert len(set(texts)) == len(texts)  # or the order of the rows would go untested
    return texts


def refusal(call, *args):
    with pytest.raises(MlflowException) as caught:
        call(*args)
    assert caught.value.get_http_status_code() == 400
    return str(caught.value)


@pytest.mark.parametrize("table", [FRAME, RECORDS, {"messages": RECIPE}], ids=["frame", "records", "dict"])
def test_each_row_gets_the_python_apis_answer_in_order(table_model, answers, table):
    assert table_model.predict(table, params=GREEDY) == answers


@pytest.mark.parametrize(
    "body",
    [
        {"dataframe_records": RECORDS},
        {"dataframe_split": FRAME.to_dict("split")},
        {"inputs": {"messages": RECIPE}},
        {"inputs": RECORDS},
        {"instances": RECORDS},
    ],
    ids=lambda body: next(iter(body)),
)
def test_each_of_the_scoring_servers_formats_works(table_model, answers, body):
    assert invoke(table_model, body | {"params": GREEDY}) == {"predictions": answers}


def test_parquet_with_its_nested_arrays_works(table_model, answers):
    body = FRAME.assign(**GREEDY).to_parquet()

    assert invoke(table_model, body, "application/vnd.apache.parquet") == {"predictions": answers}


@pytest.mark.parametrize("dtype", ["float64", "Int64"])
def test_a_rows_column_wins_over_params_and_a_gap_does_not(table_model, miniature_llm, dtype):
    frame = pd.DataFrame({"messages": [ask("Hi")] * 2, "max_tokens": pd.array([2, None], dtype), "id": ["a", "b"]})
    sampling = {"temperature": 1.0, "seed": 3, "top_k": 5}

    texts = table_model.predict(frame, params=sampling | {"max_tokens": 5})

    assert texts == [miniature_llm.chat(ask("Hi"), max_tokens=count, **sampling).text for count in (2, 5)]


@pytest.fixture
def generations(monkeypatch):
    """Each one that is started during the test."""
    started = []
    monkeypatch.setattr(
        "mistral_serve.llm.Generation", lambda *arguments: started.append(Generation(*arguments)) or started[-1]
    )
    return started


def test_the_rows_of_a_call_share_batches(table_model, generations):
    table_model.predict({"messages": [ask("One"), ask("Two")]}, params={"max_tokens": 60})

    first, second = (generation.timings.tokens for generation in generations)
    assert max(first[0], second[0]) < min(first[-1], second[-1])


def test_the_default_length_shrinks_to_fit_and_a_given_one_is_refused(table_model):
    table = {"messages": ask("word " * 1000)}  # the context holds 1,024 tokens

    assert table_model.predict(table)[0]
    assert "rows[0].max_tokens" in refusal(table_model.predict, table, {"max_tokens": 100})


def test_a_row_gets_3072_tokens_by_default_and_json_that_is_cut_off_is_refused(table_model, monkeypatch):
    bounds, real = [], LLM.map
    monkeypatch.setattr(LLM, "map", lambda llm, rows: bounds.append(rows[0].max_tokens) or real(llm, rows))
    table = [{"messages": ask("Hi"), "json_schema": '{"const": [1, 2, 3]}'}]

    assert [json.loads(text) for text in table_model.predict(table)] == [[1, 2, 3]]
    assert "rows[0].max_tokens: the JSON was cut off" in refusal(table_model.predict, table, {"max_tokens": 2})
    assert bounds == [3072, 2]


def test_an_empty_table_has_no_answers(table_model):
    assert table_model.predict(pd.DataFrame({"messages": []})) == []


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_url_never_opens_a_local_file(table_model, chat_model, tmp_path, prefix):
    PICTURES[0].save(tmp_path / "picture.png")
    messages = ask([{"type": "image", "url": f"{prefix}{tmp_path}/picture.png"}])

    assert "rows[1].messages[0].content[0]" in refusal(table_model.predict, {"messages": [ask("Hi"), messages]}, GREEDY)
    assert "messages[0].content[0]" in refusal(chat_model.predict, {"messages": messages, **GREEDY})


def test_a_value_that_is_not_json_is_refused_by_its_type(table_model):
    messages = ask([{"type": "image", "image": PICTURES[0]}])

    assert "type Image" in refusal(table_model.predict, {"messages": messages})


def test_the_chat_model_answers_in_openais_shape(chat_model, miniature_llm):
    expected = miniature_llm.chat(plain_conversation(PICTURES[0]), **GREEDY)

    for body in (
        invoke(chat_model, {"messages": plain_conversation(PICTURES[0]), **GREEDY, "model": "any", "stop": None}),
        chat_model.predict({"messages": RECIPE[0], "max_completion_tokens": 6, "temperature": 0, "stream": False}),
        chat_model.predict(FRAME[:1], params=GREEDY),
    ):
        reply = ChatCompletion.model_validate(body)
        assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected.text, "length")
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(expected.prompt_token_ids), 6)
        assert reply.model == "miniature"


def test_the_chat_model_keeps_to_a_response_format(chat_model):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}

    reply = invoke(chat_model, {"messages": ask("Well?"), "response_format": response_format, "max_tokens": 20})

    assert json.loads(reply["choices"][0]["message"]["content"]) in ("yes", "no")


def test_a_streams_pieces_add_up_to_each_choice(chat_model):
    request = {"messages": RECIPE[0], "max_tokens": 6, "temperature": 1.0, "seed": 1, "n": 2}
    whole = chat_model.predict(request)

    stream = chat_model.predict_stream(request | {"stream_options": {"include_usage": True}})
    chunks = [ChatCompletionChunk.model_validate(chunk) for chunk in stream]

    pieces = [choice for chunk in chunks for choice in chunk.choices]
    texts = ["".join(piece.delta.content or "" for piece in pieces if piece.index == index) for index in range(2)]
    assert texts == [choice["message"]["content"] for choice in whole["choices"]]
    assert texts[0] != texts[1]
    assert [piece.finish_reason for piece in pieces if piece.finish_reason] == ["length", "length"]
    assert chunks[-1].usage.total_tokens == whole["usage"]["total_tokens"]


def test_leaving_a_stream_cancels_it(chat_model, generations):
    stream = chat_model.predict_stream({"messages": ask("Go on"), "n": 2, "max_tokens": 500, "ignore_eos": True})

    next(stream)
    stream.close()

    assert [len(list(generation)) < 500 for generation in generations] == [True, True]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": RECIPE}, "one conversation, not 3"),
        ({"dataframe_records": RECORDS}, "one conversation, not 3"),
        ({"messages": ask("Hi"), "temperature": -1}, "temperature"),
        ({"messages": ask("Hi"), "best_of": 3}, "best_of: is not supported"),
        ({"messages": ask("Hi"), "max_completion_tokens": 5000}, "max_completion_tokens: this model's maximum"),
        ({"messages": ask("Hi"), "stream": True}, "predict_stream"),
    ],
)
def test_the_chat_model_refuses_by_name(chat_model, body, words):
    assert words in refusal(invoke, chat_model, body)


def test_a_tables_own_columns_are_not_taken_for_options(table_model):
    frame = pd.DataFrame({"messages": [ask("Hi")], "confidence": [0.9], "think": ["a note"], "verbosity": [3]})

    assert table_model.predict(frame, params=GREEDY) == table_model.predict(frame[["messages"]], params=GREEDY)
    assert "rows[0].confidence: a row's answer is only" in refusal(table_model.predict, frame.assign(confidence=True))


def test_min_p_is_a_param_and_logit_bias_a_column(table_model, miniature_llm):
    options, bias = {"max_tokens": 6, "temperature": 1.0, "seed": 1, "min_p": 0.3}, {"5000": 9}

    texts = table_model.predict([{"messages": ask("Hi"), "logit_bias": bias}], params=options)

    assert texts == [miniature_llm.chat(ask("Hi"), **options, logit_bias=bias).text]


def test_a_chat_answer_has_its_confidence(chat_model):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    body = {"messages": ask("Hi"), "json_schema": schema | {"additionalProperties": False}, "confidence": True}

    assert 0 < invoke(chat_model, body)["choices"][0]["confidence"]["/ok"] < 1


def test_a_reasoning_models_table_has_room_to_think_and_gives_the_answer_alone(store, monkeypatch):
    uri = log_mlflow_model(Settings(model=str(scripted.reasoner()), quantization="none"))
    bounds, real = [], LLM.map
    monkeypatch.setattr(LLM, "map", lambda llm, rows: bounds.append(rows[0].max_tokens) or real(llm, rows))

    with loaded(uri) as model:
        texts = [model.predict([{"messages": ask("Hi")}], params) for params in ({}, {"max_tokens": 500})]
        assert "rows[0].max_tokens: " in refusal(model.predict, [{"messages": ask("Hi")}], {"max_tokens": 3})

    assert (texts, bounds) == ([[scripted.ANSWER]] * 2, [4096, 500, 3])


def test_a_reasoning_models_thoughts_come_apart_from_its_chat_answer(chat_model, reasoner_llm, monkeypatch):
    monkeypatch.setattr(chat_model.unwrap_python_model(), "llm", reasoner_llm)

    message = invoke(chat_model, {"messages": ask("Hi")})["choices"][0]["message"]
    unthinking = invoke(chat_model, {"messages": ask("Hi"), "reasoning_effort": "none"})["choices"][0]["message"]

    assert (message["reasoning_content"], message["content"]) == (scripted.THOUGHT, scripted.ANSWER)
    assert "reasoning_content" not in unthinking
