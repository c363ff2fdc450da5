"""Thinking, confidence and sampling options over chat completions, and what every route shares."""

import gzip
import json
from collections import Counter

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from testbed import scripted
from tests.chat.realistic import BOOLEAN, among, record
from tests.http.helpers import CHAT, HELLO, INFER, SHORT, inputs, refusal, schema_format, served, user

POSTS = [CHAT, "/v1/responses", "/v1/completions", "/tokenize"]


def both_ways(client, **body):
    """The choice of a whole answer, and the one that the client adds up from a stream."""
    body = {"model": "any", "messages": HELLO, "temperature": 0, **body}
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**body, stream=True):
        state.handle_chunk(chunk)
    return client.chat.completions.create(**body).choices[0], state.current_completion_snapshot.choices[0]


def test_thinking_is_kept_apart_from_the_answer(reasoner, reasoner_llm):
    deltas = list(reasoner_llm.stream(HELLO))

    assert "".join(delta.reasoning for delta in deltas) == reasoner_llm.chat(HELLO).reasoning == scripted.THOUGHT
    for choice in both_ways(reasoner):
        assert (choice.message.reasoning_content, choice.message.content) == (scripted.THOUGHT, scripted.ANSWER)


def test_it_thinks_behind_inferless_format_too_whose_defaults_would_keep_it_from_that(reasoner_llm):
    with served(reasoner_llm) as http:
        outputs = {
            item["name"]: item["data"][0] for item in http.post(INFER, json=inputs(prompt="Hi")).json()["outputs"]
        }

    assert outputs["generated_text"] == scripted.ANSWER
    assert outputs["prompt_tokens"] == len(reasoner_llm.chat(user("Hi")).prompt_token_ids)


def test_a_schema_and_a_forced_call_apply_after_it(reasoner):
    tools = [{"type": "function", "function": {"name": "look", "parameters": record(up=BOOLEAN)}}]

    for choice in both_ways(reasoner, response_format=schema_format(among("yes"))):
        assert (choice.message.reasoning_content, choice.message.content) == (scripted.THOUGHT, '"yes"')
    for choice in both_ways(reasoner, tools=tools, tool_choice="required"):
        [call] = choice.message.tool_calls
        assert (choice.message.reasoning_content, call.function.name) == (scripted.THOUGHT, "look")
        assert json.loads(call.function.arguments).keys() == {"up"}


def test_reasoning_effort_none_turns_it_off(reasoner):
    choice, _ = both_ways(reasoner, reasoning_effort="none")

    assert not hasattr(choice.message, "reasoning_content")
    endless, _ = both_ways(reasoner, reasoning_effort="none", max_tokens=5, extra_body={"ignore_eos": True})
    assert endless.finish_reason == "length"


@pytest.mark.parametrize("asking", [{"reasoning_effort": "high"}, {"reasoning": {"effort": "low"}}])
def test_an_effort_keeps_the_prompt_that_makes_it_think_and_other_models_refuse_one(reasoner_llm, http, asking):
    def prompt(*system, **body):
        messages = [{"role": "system", "content": [*system]}, *HELLO]
        return own.post("/tokenize", json={"messages": messages, **body}).json()["tokens"]

    copied = ["Draft first: ", {"type": "thinking", "thinking": "Your thoughts go here."}, "Then answer."]
    with served(reasoner_llm) as own:
        default, asked, replaced = prompt(), prompt("Be brief.", **asking), prompt("Be brief.")
        assert prompt(*copied, **asking) == default

    end = default.index(18) + 1  # [/SYSTEM_PROMPT]
    assert asked == default[:end] + replaced[1:]
    assert refusal(http.post(CHAT, json=SHORT | asking))["param"] in asking


def test_confidence_is_that_of_the_answers_values_by_json_pointer(reasoner, http):
    shape = schema_format(record(**{"a/b": among("the only possible value"), "toss": among("x", "y")}))
    body = {"model": "any", "messages": HELLO, "response_format": shape, "extra_body": {"confidence": True}}

    whole = reasoner.chat.completions.create(**body, temperature=0).choices[0]
    *_, last = reasoner.chat.completions.create(**body, temperature=0, stream=True)

    assert whole.confidence == pytest.approx({"": 0.5, "/a~1b": 1, "/toss": 0.5}, abs=0.02)
    assert last.choices[0].confidence == pytest.approx(whole.confidence, abs=1e-4)
    assert refusal(http.post(CHAT, json=SHORT | {"confidence": True}))["param"] == "confidence"


def test_every_piece_of_a_streamed_call_has_a_name_and_they_add_up_to_one(caller):
    tools = [{"type": "function", "function": {"name": "look", "parameters": record(up=BOOLEAN)}}]

    chunks = caller.chat.completions.create(model="any", messages=HELLO, tools=tools, stream=True)

    first, *rest = (piece.function.name for chunk in chunks for piece in chunk.choices[0].delta.tool_calls or [])
    assert (first, set(rest)) == ("look", {""})


def test_logit_bias_moves_the_draw_and_not_the_reported_scores(miniature_llm):
    plain = miniature_llm.chat(HELLO, max_tokens=1, temperature=0, logprobs=True, top_logprobs=2)

    banned = miniature_llm.chat(
        HELLO, max_tokens=1, temperature=0, logprobs=True, logit_bias={plain.token_ids[0]: -100}
    )

    second = plain.logprobs[0].top[1]
    assert (banned.logprobs[0].token, banned.logprobs[0].logprob) == (
        second.token,
        pytest.approx(second.logprob, abs=1e-3),
    )


@pytest.mark.parametrize("more", [{}, {"top_k": 50}])
def test_min_p_keeps_the_tokens_that_are_likely_enough(client, more):
    body = {"model": "any", "messages": HELLO, "max_tokens": 1, "temperature": 1, "logprobs": True, "seed": 0}
    top = client.chat.completions.create(**body, top_logprobs=4).choices[0].logprobs.content[0].top_logprobs
    between_third_and_fourth = 2.718281828 ** ((top[2].logprob + top[3].logprob) / 2 - top[0].logprob)

    choices = client.chat.completions.create(
        **body, n=100, extra_body={"min_p": between_third_and_fourth, **more}
    ).choices

    assert Counter(choice.logprobs.content[0].token for choice in choices).keys() == {each.token for each in top[:3]}


def test_a_model_is_found_by_an_id_with_slashes(client, reasoner):
    [card] = client.models.list()

    assert "/" in card.id
    assert client.models.retrieve(card.id) == card
    assert (card.capabilities["reasoning"], reasoner.models.retrieve("any").capabilities["reasoning"]) == (False, True)


@pytest.mark.parametrize("path", POSTS)
def test_a_compressed_body_is_refused_as_such(http, path):
    response = http.post(path, content=gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"})

    assert "compressed" in refusal(response, 415)["message"]


def test_each_route_is_behind_the_key_and_the_limits(miniature_llm):
    with served(miniature_llm, api_key="sesame", max_body_bytes=100, max_in_flight=1) as http:
        assert (
            {http.post(path, json={}).status_code for path in POSTS}
            == {http.get("/v1/models/a/b").status_code}
            == {401}
        )
        http.headers["Authorization"] = "Bearer sesame"
        assert {http.post(path, json={"prompt": "a" * 100}).status_code for path in POSTS} == {413}
        with http.llm.reserve():
            assert {http.post(path, json={}).status_code for path in POSTS} == {429}
