"""/v1/completions and /tokenize, with transformers and mistral-common as the oracles."""

import pytest
import torch
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from mistral_serve import LLM, Settings
from mistral_serve.model.runner import Runner
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import TextRequest
from tests.http.helpers import HELLO, refusal

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the openai client calls this route

TEXT = "Żółw 🦒 and [INST] " + "walk down the long road, " * 40  # over one step's tokens
GREEDY = {"model": "any", "temperature": 0}


@pytest.fixture(scope="module")
def token_ids(miniature):
    return Tekkenizer.from_file(miniature / "tekken.json").encode(TEXT, bos=True, eos=False)


@pytest.fixture(scope="module")
def expected(miniature, token_ids):
    """[positions, vocabulary]"""
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(miniature, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].log_softmax(dim=1)


def of_next_tokens(expected, token_ids):
    return pytest.approx(expected[range(len(token_ids) - 1), token_ids[1:]].tolist(), abs=2e-3)


def test_a_prompts_scores_are_transformers_also_when_its_prefix_is_cached(client, token_ids, expected):
    client.completions.create(**GREEDY, prompt=TEXT, max_tokens=1)
    assert (
        client.completions.create(**GREEDY, prompt=TEXT, max_tokens=1).usage.prompt_tokens_details.cached_tokens > 200
    )

    answer = client.completions.create(**GREEDY, prompt=[token_ids, token_ids[:9]], max_tokens=1, echo=True, logprobs=2)

    whole, start = (choice.logprobs for choice in answer.choices)
    assert whole.token_logprobs[0] is whole.top_logprobs[0] is None
    assert whole.token_logprobs[1:-1] == of_next_tokens(expected, token_ids)
    assert start.token_logprobs[1:-1] == of_next_tokens(expected, token_ids[:9])
    best = [sorted(top.values(), reverse=True)[:2] for top in whole.top_logprobs[1:]]
    torch.testing.assert_close(torch.tensor(best), expected.topk(2).values, atol=2e-3, rtol=0)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(token_ids) + 9, 2)


def test_scoring_holds_logits_for_one_step_at_most_and_survives_preemption(miniature, token_ids, expected, monkeypatch):
    engine = {"dtype": "float32", "quantization": "none", "tokens_per_step": 32, "kv_cache_tokens": 320}
    with LLM(Settings(model=str(miniature), device="cpu", **engine)) as llm:
        forward, rows = Runner.forward, []

        def counting(runner, spans):
            rows.append(sum(span.outputs for span in spans))
            return forward(runner, spans)

        monkeypatch.setattr(Runner, "forward", counting)
        request = TextRequest(prompt=token_ids[:100], echo=True, logprobs=True, max_tokens=90, temperature=0)

        replies = [generation.result() for generation in wait_for(llm.submit_choices(request, 3))]

        assert llm.stats().preemptions > 0
    assert max(rows) <= 32 + 3
    for reply in replies:
        assert [each.logprob for each in reply.echo[1:]] == of_next_tokens(expected, token_ids[:100])


def test_choices_share_the_scoring_of_their_prompt(client, token_ids, expected, monkeypatch):
    forward, rows = Runner.forward, []
    monkeypatch.setattr(
        Runner, "forward", lambda it, spans: rows.extend(s.outputs for s in spans) or forward(it, spans)
    )
    options = {"prompt": TEXT, "max_tokens": 2, "echo": True, "logprobs": 1, "n": 4, "seed": 0}

    choices = client.completions.create(model="any", temperature=1, **options).choices

    assert sum(rows) == len(token_ids) - 1 + 4 * 2
    assert len({choice.text for choice in choices}) == 4
    for choice in choices:
        assert choice.logprobs.token_logprobs[1:-2] == of_next_tokens(expected, token_ids)
        assert choice.logprobs.text_offset[-2] == len(TEXT)


def test_echo_gives_the_prompt_back_with_each_tokens_place(client, token_ids):
    answer = client.completions.create(**GREEDY, prompt=TEXT, max_tokens=0, echo=True, logprobs=0)

    [choice] = answer.choices
    assert (choice.text, choice.finish_reason) == (TEXT, "length")
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (len(token_ids), len(token_ids))
    places = list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))
    assert places[0] == ("<s>", 0)
    assert all(TEXT.startswith(token, offset) for token, offset in places[1:] if not token.startswith("bytes:"))


@pytest.mark.parametrize("options", [{}, {"echo": True}, {"echo": True, "logprobs": 1, "n": 2}])
def test_a_stream_adds_up_to_the_whole_answer(client, options):
    body = {**GREEDY, "prompt": "Once upon", **options}

    whole = client.completions.create(**body)
    *chunks, last = client.completions.create(**body, stream=True, stream_options={"include_usage": True})

    assert last.usage.completion_tokens == whole.usage.completion_tokens == 16 * len(whole.choices)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in pieces) == choice.text
        assert choice.text.startswith("Once upon") == ("echo" in options)
        assert [piece.finish_reason for piece in pieces if piece.finish_reason] == ["length"]
        if choice.logprobs:
            assert [offset for piece in pieces for offset in piece.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_control_token_takes_no_room_in_the_text(reasoner):
    [choice] = reasoner.completions.create(**GREEDY, prompt=[1, 4], logprobs=0).choices

    assert choice.logprobs.tokens[0] == "[THINK]"
    assert choice.logprobs.text_offset[-1] == len(choice.text)


def test_choices_are_numbered_by_prompt_and_a_stop_string_ends_them(client):
    alone = [client.completions.create(**GREEDY, prompt=prompt).choices[0].text for prompt in ("a", "b")]

    answer = client.completions.create(**GREEDY, prompt=["a", "b"], n=2, stop=alone[1][8:14])

    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert [choice.text for choice in answer.choices] == [alone[0], alone[0], alone[1][:8], alone[1][:8]]


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": [[1], [131072]]}, "prompt[1]"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": "word " * 9000}, "prompt"),
        ({"prompt": ["a", "b"], "stream": True}, "prompt"),
        ({"prompt": ["a" * 4000] * 100, "echo": True, "logprobs": 20}, "prompt"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {"131072": 1}}, "logit_bias"),
    ],
)
def test_a_refusal_names_the_field(http, body, param):
    assert refusal(http.post("/v1/completions", json={"prompt": "a"} | body))["param"] == param


def test_tokenize_gives_a_texts_ids_or_a_conversations_even_past_the_context(http, client, token_ids):
    def tokenize(**body):
        return http.post("/tokenize", json=body).raise_for_status().json()

    tools = [{"type": "function", "function": {"name": "f"}}]
    usage = client.chat.completions.create(**GREEDY, messages=HELLO, tools=tools, max_tokens=1).usage

    assert tokenize(prompt=TEXT) == {"count": len(token_ids), "max_model_len": 8192, "tokens": token_ids}
    assert tokenize(prompt=TEXT, add_special_tokens=False)["tokens"] == token_ids[1:]
    assert tokenize(messages=HELLO, tools=tools)["count"] == usage.prompt_tokens
    assert tokenize(prompt="word " * 9000)["count"] > 9000
    assert refusal(http.post("/tokenize", json={}))["param"] == "body"
