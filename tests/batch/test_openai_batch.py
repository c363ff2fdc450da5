"""OpenAI's Batch format. The bodies are held to the `openai` package's own types."""

import pytest
from openai.types.chat import ChatCompletion

from mistral_serve import InvalidRequest
from testbed import pictures
from tests.batch.files import column, read_jsonl, write_jsonl


def line(custom_id, content="Hi", **body):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": content}], **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def completions(path):
    return [ChatCompletion.model_validate(response["body"]) for response in column(path, "response")]


def test_each_request_is_answered_with_its_own_options(batch, answer, tmp_path):
    image = pictures.image_part(pictures.noise(30, 30))
    tool = {"type": "function", "function": {"name": "wave", "parameters": {"type": "object", "maxProperties": 0}}}
    schema = {"type": "json_schema", "json_schema": {"name": "yes", "schema": {"const": "yes"}}}
    lines = [
        {"custom_id": "mistral's", "body": line("")["body"]},
        line("longer", [image, {"type": "text", "text": "What?"}], max_completion_tokens=5),
        line("choices", n=2, temperature=5, seed=1, logprobs=True, stream=True),
        line("tool", tools=[tool], tool_choice="required", parallel_tool_calls=False, max_tokens=60),
        line(7, response_format=schema, max_tokens=60),
    ]
    write_jsonl(tmp_path / "in.jsonl", lines)

    batch("in.jsonl")

    results = read_jsonl(tmp_path / "out.jsonl")
    assert [list(result) for result in results] == [["id", "custom_id", "response", "error"]] * 5
    assert [result["custom_id"] for result in results] == [each["custom_id"] for each in lines]
    assert {(result["response"]["status_code"], result["error"]) for result in results} == {(200, None)}
    assert len({result["id"] for result in results}) == 5
    plain, longer, choices, called, fitted = completions(tmp_path / "out.jsonl")
    assert plain.choices[0].message.content == answer("Hi")
    assert longer.choices[0].message.content == answer(image, "What?", max_tokens=5)
    assert [len(choice.logprobs.content) for choice in choices.choices] == [3, 3]
    assert called.choices[0].message.tool_calls[0].function.name == "wave"
    assert fitted.choices[0].message.content == '"yes"'


def test_a_bad_request_gets_an_error_line_and_the_rest_go_on(batch, tmp_path):
    bad = {
        "custom_id: an earlier line has good too": line("good"),
        "custom_id: the line has none": line(None),
        "url: a batch job serves only /v1/chat/completions": line("a") | {"url": "/v1/embeddings"},
        "body: it must be a chat request": {"custom_id": "b"},
        "temperature: ": line("c", temperature=-1),
        "best_of: is not supported": line("d", best_of=2),
        "max_completion_tokens: ": line("e", max_completion_tokens=10**6),
    }
    write_jsonl(tmp_path / "in.jsonl", [line("good"), *bad.values()])

    assert batch("in.jsonl").failed == len(bad)

    _, *results = read_jsonl(tmp_path / "out.jsonl")
    for result, (start, sent) in zip(results, bad.items(), strict=True):
        assert (result["custom_id"], result["response"]["status_code"]) == (sent["custom_id"], 400)
        assert result["error"]["message"].startswith(start)
        assert result["response"]["body"]["error"]["message"] == result["error"]["message"]
    assert results[-1]["error"]["code"] == "context_length_exceeded"


def test_a_rerun_redoes_only_the_requests_that_changed(batch, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [line("a", max_tokens=2), line("b", n=2), line("c", "Ho")])
    batch("in.jsonl")
    first = (tmp_path / "out.jsonl").read_bytes()
    assert batch("in.jsonl").asked == 0
    assert (tmp_path / "out.jsonl").read_bytes() == first

    write_jsonl(tmp_path / "in.jsonl", [line("a", max_tokens=2, model="other"), line("b", n=3), line("c", "Ho")])
    assert batch("in.jsonl").asked == 1
    assert batch("in.jsonl", max_tokens=4).asked == 2
    assert [each.usage.completion_tokens for each in completions(tmp_path / "out.jsonl")] == [2, 12, 4]


def test_with_a_prompt_the_file_is_a_table_like_any_other(batch, answer, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [{"custom_id": "a", "body": "Dear Ann"}])
    batch("in.jsonl", prompt="Shorten: {body}")
    assert column(tmp_path / "out.jsonl") == [answer("Shorten: Dear Ann")]


def test_what_result_lines_cannot_hold_is_refused(batch, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [line("a")])
    with pytest.raises(InvalidRequest, match=r"the results go to a \.jsonl file"):
        batch("in.jsonl", "out.csv")
    with pytest.raises(InvalidRequest, match="--confidence: the result lines"):
        batch("in.jsonl", json_schema={}, confidence=True)
