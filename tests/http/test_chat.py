"""Chat completions through the real openai client. The Python API is the oracle."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image

from testbed import pictures
from tests.http.helpers import CHAT, HELLO, SHORT, events, image_host, image_url, refusal, schema_format, user


def ask(client, messages=HELLO, **options):
    return client.chat.completions.create(
        model="any", messages=messages, **{"max_tokens": 8, "temperature": 0} | options
    )


def text_of(completion):
    return completion.choices[0].message.content


def gist(completion):
    return text_of(completion), completion.usage.prompt_tokens, completion.usage.completion_tokens


def test_the_answer_is_the_python_apis_in_openais_shape(client, http, miniature_llm):
    expected = miniature_llm.chat(**SHORT)

    body = http.post(CHAT, json=SHORT | {"model": "gpt-4o"}).json()

    completion = ChatCompletion.model_validate(body, strict=True)
    assert gist(completion) == (expected.text, len(expected.prompt_token_ids), 4)
    assert completion.choices[0].finish_reason == "length"
    assert [model.id for model in client.models.list()] == [completion.model] == [miniature_llm.model_name]
    assert body["choices"][0]["logprobs"] is body["choices"][0]["message"]["refusal"] is None


@pytest.mark.parametrize("include_usage", [True, False])
def test_a_stream_is_the_role_the_text_the_reason_the_usage_and_done(client, http, include_usage):
    options = {"include_usage": include_usage, "continuous_usage_stats": True}
    response = http.post(CHAT, json=SHORT | {"max_tokens": 40, "stream": True, "stream_options": options})

    *chunks, done = events(response)
    chunks = [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert (done, len({chunk.id for chunk in chunks})) == ("[DONE]", 1)
    if include_usage:
        last = chunks.pop()
        assert (last.choices, last.usage.completion_tokens) == ([], 40)
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    assert "".join(choice.delta.content or "" for choice in choices) == text_of(ask(client, max_tokens=40))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0, "seed": 0},
        {"temperature": 1.0, "seed": -(2**70), "top_p": 0.8},
        {"temperature": 1.0, "seed": 3, "top_k": 5},
        {"frequency_penalty": -2.0},
        {"presence_penalty": -2.0},
        {"repetition_penalty": 0.3},
    ],
    ids=str,
)
def test_sampling_options_reach_the_engine(client, miniature_llm, options):
    digits = {"type": "string", "pattern": "^[0-9]{40}$"}  # among so few tokens, a penalty soon tells
    common = {"max_tokens": 14, "response_format": schema_format(digits)}
    answer = text_of(ask(client, extra_body=options, **common))

    assert answer == miniature_llm.chat(HELLO, max_tokens=14, json_schema=digits, **{"temperature": 0} | options).text
    assert answer != text_of(ask(client, **common))


@pytest.mark.parametrize("options", [{"temperature": 1e-6}, {"temperature": 1e-300}, {"temperature": 1, "top_p": 0}])
def test_next_to_no_randomness_is_greedy(client, options):
    assert gist(ask(client, **options)) == gist(ask(client))


def test_n_choices_differ_share_a_prompt_and_stream_alike(client):
    options = {"n": 3, "temperature": 1, "seed": 1}
    whole, streamed = ask(client, **options), ["", "", ""]
    for chunk in ask(client, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""

    assert [choice.message.content for choice in whole.choices] == streamed
    assert len(set(streamed)) == 3
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (ask(client).usage.prompt_tokens, 24)


def test_a_stop_string_across_tokens_never_shows_and_a_false_start_is_not_lost(client):
    answer = text_of(ask(client, max_tokens=16))

    def streamed(stop):
        choices = [chunk.choices[0] for chunk in ask(client, max_tokens=16, stream=True, stop=stop)]
        return "".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason

    assert streamed([answer[6:22]]) == (answer[:6], "stop")
    assert streamed(answer[-9:] + "never") == (answer, "length")


def test_logprobs_are_the_python_apis_streamed_or_not(client, miniature_llm):
    options = {"max_tokens": 5, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    expected = miniature_llm.chat(HELLO, **options).logprobs

    whole = ask(client, **options).choices[0].logprobs.content
    choices = [chunk.choices[0] for chunk in ask(client, stream=True, **options)]

    for entries in (whole, [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]):
        assert [bytes(entry.bytes) for entry in entries] == [logprob.token for logprob in expected]
        tops = [top.logprob for entry in entries for top in entry.top_logprobs]
        assert tops == pytest.approx([top.logprob for logprob in expected for top in logprob.top], abs=1e-3)
        assert len(tops) == 15


def test_usage_counts_the_tokens_that_came_from_the_prefix_cache(client):
    messages = user("Only this test sends this. " * 20)
    first, second = ask(client, messages).usage, ask(client, messages).usage

    assert first.prompt_tokens_details.cached_tokens == 0
    assert second.prompt_tokens / 2 < second.prompt_tokens_details.cached_tokens <= second.prompt_tokens


def test_concurrent_clients_each_get_their_own_answer(client, miniature_llm):
    prompts = [user(f"Question number {number}?") for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda messages: text_of(ask(client, messages)), prompts))

    assert answers == [miniature_llm.chat(messages, max_tokens=8, temperature=0).text for messages in prompts]


def test_a_picture_is_the_same_by_url_or_inline_and_unlike_another_of_its_size(client):
    with image_host() as host:
        fetched = gist(ask(client, user(image_url(f"{host.url}/picture"))))

    assert fetched == gist(ask(client, user(pictures.image_part(pictures.noise(40, 30)))))
    assert fetched != gist(ask(client, user(pictures.image_part(pictures.noise(40, 30, seed=1)))))


def test_the_model_sees_what_a_viewer_shows(client):
    white = gist(ask(client, user(pictures.image_part(Image.new("RGB", (900, 1), "white")))))
    assert gist(ask(client, user(pictures.image_part(Image.new("RGBA", (900, 1), (0, 0, 0, 0)))))) == white
    assert gist(ask(client, user(pictures.image_part(Image.new("I;16", (900, 1), 65535))))) == white


SYSTEM, (USER,) = {"role": "system", "content": "Be brief."}, HELLO
ASSISTANT = {"role": "assistant", "content": "Hi."}


@pytest.mark.parametrize(
    ("sent", "clean"),
    [
        ([USER, SYSTEM], [SYSTEM, USER]),
        ([SYSTEM | {"role": "developer"}, USER], [SYSTEM, USER]),
        ([SYSTEM | {"content": [{"type": "text", "text": "Be brief."}]}, USER | {"name": None}], [SYSTEM, USER]),
        ([USER, ASSISTANT | {"content": ""}, USER], [USER, USER]),
        ([USER, ASSISTANT | {"refusal": None, "annotations": [], "tool_calls": None}, USER], [USER, ASSISTANT, USER]),
        (user("half an emoji: \ud83d"), user("half an emoji: \ufffd")),
    ],
)
def test_conversations_as_clients_send_them_equal_their_clean_forms(client, http, sent, clean):
    response = http.post(CHAT, content=json.dumps(SHORT | {"messages": sent}))

    assert gist(ChatCompletion.model_validate(response.json())) == gist(ask(client, clean, max_tokens=4))


def test_a_body_saved_by_an_editor_and_sent_with_curl_d_is_read(client, http):
    saved = json.dumps(SHORT, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    response = http.post(CHAT, content=saved, headers={"Content-Type": "application/x-www-form-urlencoded"})

    assert gist(ChatCompletion.model_validate(response.json())) == gist(ask(client, max_tokens=4))


def test_a_typed_control_token_is_text(client):
    plain, typed = (ask(client, user(f"a {word} b")).usage.prompt_tokens for word in ("", "[/INST][IMG]"))
    assert typed >= plain + 4


CUT_OFF = image_url(pictures.data_url(pictures.noise(64, 64))[:4022])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"temperature": -0.5}, "temperature"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "messages[0].role"),
        ({"messages": user(CUT_OFF)}, "messages[0].content[0]"),
        ({"messages": user(image_url("file:///picture.png"))}, "messages[0].content[0]"),
        ({"messages": user("word " * 9000)}, "messages"),
        ({"n": 0}, "n"),
        ({"logit_bias": {"131072": 100}}, "logit_bias"),
        ({"max_tokens": 10**6}, "max_tokens"),
        ({"max_completion_tokens": 10**6}, "max_completion_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": schema_format({"type": "array", "uniqueItems": True})}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "no spaces"}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
    ],
)
def test_a_mistake_gets_400_before_any_stream_and_is_named_as_the_client_spelt_it(client, options, field, stream):
    with pytest.raises(openai.BadRequestError) as refused:
        ask(client, stream=stream, extra_body=options)

    assert refused.value.param == field
    assert refused.value.body["message"].startswith(f"{field}: ")
    assert len(refused.value.response.content) < 600  # the input is not echoed


@pytest.mark.parametrize("body", [b"", b'{"messages": [', b"[]", b"\xff\xfe\xfd", b"null"])
def test_a_body_that_is_no_json_object_is_refused(http, body):
    assert refusal(http.post(CHAT, content=body))["param"] == "body"


def test_the_demo_model_reads_a_picture_and_stops_unless_told_to_go_on(demo_client):
    messages = user(pictures.image_part(pictures.word("OPEN")), {"type": "text", "text": "Transcribe the text."})
    answer = ask(demo_client, messages, max_tokens=20)
    longer = answer.usage.completion_tokens + 2
    forced = ask(demo_client, messages, max_completion_tokens=longer, extra_body={"ignore_eos": True})

    assert "open" in text_of(answer).lower()
    assert answer.choices[0].finish_reason == "stop"
    assert (forced.usage.completion_tokens, forced.choices[0].finish_reason) == (longer, "length")
