"""Someone else's server gives right rows for what it has, and what it lacks is refused by name."""

import base64
import io
import json
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from testbed import documents, pictures
from tests.batch.files import an_object, column, write_jsonl, write_prompts
from tests.batch.test_openai_batch import line
from tests.endpoint.standins import answering, completion, parts_of, question

PRICE = {"type": "number", "multipleOf": 0.01, "nullable": True}
SCHEMA = an_object(total=PRICE, day={"type": "string", "format": "date"})


@pytest.fixture
def job(cli):
    return lambda server, *flags: cli("batch", "in.jsonl", "out.jsonl", "--endpoint", server.url, *flags)


def errors():
    return column(Path("out.jsonl"), "error")


def test_a_document_goes_as_its_text_and_upright_pictures(job, tmp_path):
    (tmp_path / "bill.pdf").write_bytes(documents.strip_pdf("One", "Two"))
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (3080, 200)).save(tmp_path / "photo.jpg", exif=turned)
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "What?", "image": ["bill.pdf", "photo.jpg"]}])

    with answering(completion) as server:
        assert job(server)[0] == 0

    def shown(part):
        head, _, content = part.get("image_url", {"url": ""})["url"].partition(",")
        return part.get("text") or (head, Image.open(io.BytesIO(base64.b64decode(content))).size)

    request = next(each for each in server.requests if question(each).endswith("What?"))
    page, photo = (("data:image/png;base64", size) for size in [(1540, 56), (100, 1540)])
    expected = ["Text of page 1:\nOne", page, "Text of page 2:\nTwo", page, photo, "What?"]
    assert (list(map(shown, parts_of(request))), request.body["temperature"]) == (expected, 0.15)


@pytest.mark.parametrize(
    ("answer", "sees"),
    [
        (partial(completion, picture_tokens=0), False),
        (partial(completion, picture_tokens=3), False),
        (lambda request: (500, {}) if "image_url" in str(request.body) else completion(request), False),
        (partial(completion, picture_tokens=0, text="It is 472."), True),
    ],
    ids=["dropped", "a placeholder", "refused", "seen but not counted"],
)
def test_a_picture_that_the_model_would_not_see_fails_its_row(job, tmp_path, answer, sees):
    pictures.noise(30, 30).save(tmp_path / "a.png")
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "What?", "image": "a.png"}, {"prompt": "Hello"}])
    with answering(answer) as server:
        job(server)
    blind = "image a.png: the endpoint takes no pictures, or does not show them to its model"
    assert errors() == [None if sees else blind, None]


@pytest.mark.parametrize("refuses", [False, True])
def test_a_prompt_that_was_cut_to_fit_fails_its_row(job, tmp_path, refuses):
    def answer(request):
        too_long = refuses and len(question(request).split()) > 2000
        return (400, {"error": "too long"}) if too_long else completion(request, "Done", context=2000)

    write_prompts(tmp_path / "in.jsonl", ["word " * count for count in (1500, 3000, 1990 if refuses else 1900)])
    with answering(answer) as server:
        job(server)
    cause = "HTTP 400 (too long)" if refuses else "prompt: the endpoint cut the prompt to 2,000 tokens"
    assert [error and cause in error for error in errors()] == [None, True, None]


def test_an_answer_must_fit_the_schema_which_the_model_is_also_told(job, tmp_path):
    answers = {
        '{"total": 19.99, "day": "2027-03-04"}': None,
        '{"total": null, "day": "2027-03-04"}': None,
        '{"total": "19,99", "day": "2027-03-04"}': "at $.total, '19,99' is not of type",
        '{"total": 1, "day": "4 March"}': "at $.day, '4 March' is not a 'date'",
        '{"total": 1}': "at $, 'day' is a required property",
        '{"total": NaN, "day": "2027-03-04"}': "the answer is not JSON",
        "```json\n{}\n```": "the answer is not JSON",
    }
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    write_prompts(tmp_path / "in.jsonl", answers)

    def repeat(request):
        return completion(request, parts_of(request) and parts_of(request)[-1]["text"])

    with answering(repeat) as server:
        job(server, "--json-schema", "schema.json", "--system", "Be exact")

    for error, cause in zip(errors(), answers.values(), strict=True):
        assert error == cause or error.startswith(f"--json-schema: the endpoint does not enforce it: {cause}")
    system, _ = server.requests[-1].body["messages"]
    assert ("total" in system["content"], system["content"].endswith("\n\nBe exact")) == (True, True)
    assert server.requests[-1].body["response_format"]["json_schema"]["schema"]["required"] == ["total", "day"]


def test_confidence_is_refused_before_any_row(job, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    write_prompts(tmp_path / "in.jsonl", ["one"])
    with answering(completion) as server:
        status, _, err = job(server, "--json-schema", "schema.json", "--confidence")
    assert (status, err.startswith("error: --confidence: only a server of mistral-serve has it")) == (1, True)
    assert not any("one" in question(request) for request in server.requests)


def test_an_option_that_it_lacks_or_ignores_fails_its_line_by_name(job, tmp_path):
    options = {"top_k": 5, "think": False, "n": 2, "logprobs": True, "stop": "I", "tool_choice": "required"}
    tools = [{"type": "function", "function": {"name": "wave"}}]
    lines = [line(name, tools=tools, **{name: value}) for name, value in options.items()]
    write_jsonl(tmp_path / "in.jsonl", [*lines, line("fine", seed=1, top_p=0.5)])
    with answering(completion) as server:
        job(server)
    assert [error and error["message"].partition(":")[0] for error in errors()] == [*options, None]


def test_an_answer_that_a_filter_ended_fails_its_row(job, tmp_path):
    write_prompts(tmp_path / "in.jsonl", ["one"])
    with answering(partial(completion, finish_reason="content_filter")) as server:
        job(server)
    assert "finish_reason is 'content_filter'" in errors()[0]


def test_among_several_models_one_must_be_named(job, tmp_path):
    def answer(request):
        if request.path.endswith("/models"):
            return 200, {"data": [{"id": "small"}, {"id": "large"}]}
        return completion(request, request.body["model"], model=request.body["model"])

    write_prompts(tmp_path / "in.jsonl", ["one"])
    with answering(answer) as server:
        for flags in ([], ["--model", "medium"]):
            assert job(server, *flags)[2] == "error: --model: name one of the endpoint's, which are small, large\n"
        for name in ("small", "large"):
            job(server, "--model", name)
            assert column(tmp_path / "out.jsonl") == [name]


def test_answers_are_not_reused_once_the_name_stands_for_another_model(job, tmp_path):
    def serving(card, snapshot):
        listed = 200, {"data": [{"id": "default", **card}]}
        return lambda request: listed if request.path.endswith("/models") else completion(request, model=snapshot)

    write_prompts(tmp_path / "in.jsonl", ["one"])
    with answering(serving({"root": "a", "created": 1}, "May")) as server:
        job(server)
        for card, snapshot, kept in [({"root": "a"}, "May", 1), ({"root": "b"}, "May", 0), ({"root": "a"}, "June", 0)]:
            server.answer = serving(card, snapshot)
            assert f" {kept} kept" in job(server)[2]


def test_an_app_that_does_not_tell_its_model_answers_but_gives_no_confidence(job, tmp_path):
    outputs = {"generated_text": "1", "finish_reason": "stop", "prompt_tokens": 9, "completion_tokens": 2}
    reply = 200, {"outputs": [{"name": name, "data": [value]} for name, value in outputs.items()]}
    (tmp_path / "schema.json").write_text('{"type": "integer"}')
    write_prompts(tmp_path / "in.jsonl", ["one"])
    with answering(lambda _: reply, "/v2/models/a/versions/1/infer") as server:
        assert (job(server)[0], column(tmp_path / "out.jsonl")) == (0, ["1"])
        assert (
            "--confidence: the app there is of an earlier"
            in job(server, "--json-schema=schema.json", "--confidence")[2]
        )
