"""What a request says outside its messages' text reaches the model: names, descriptions, and a reply that has begun."""

import json

import pytest

from mistral_serve.errors import InvalidRequest
from testbed.pictures import image_part, noise
from tests.chat.realistic import BOOLEAN, among, record
from tests.chat.support import assistant, call, encode, read, request, result, shown, system, tool, user


def prompt(codec, *messages, **options):
    return shown(codec, encode(codec, *messages, **options).token_ids)


def test_speakers_names_stand_before_their_words(codec):
    said = prompt(codec, user("In Lyon.") | {"name": "Ada"}, user("In Graz.") | {"name": "Bo"})

    assert "Ada: In Lyon.\n\nBo: In Graz." in said


def test_a_name_leaves_a_pictures_place_in_errors_as_it_is(codecs):
    with pytest.raises(InvalidRequest, match=r"messages\[0\].content\[0\]"):
        encode(codecs["sentencepiece"], user(image_part(noise(8, 8))) | {"name": "Ada"})


def test_a_lone_assistant_is_told_its_name_and_several_are_named_in_their_turns(codecs):
    def said(*names):
        turns = [turn for name in names for turn in (user("Q"), assistant("A") | {"name": name})]
        return prompt(codecs["miniature"], *turns, user("Q"))

    assert "Your name is Bo.[/SYSTEM_PROMPT][INST]Q[/INST]A</s>" in said("Bo", "Bo")
    assert "[/INST]Bo: A</s>[INST]Q[/INST]Cy: A</s>" in said("Bo", "Cy")


def test_the_name_on_a_tools_result_is_no_speakers(codec):
    history = [user("Q"), assistant(calls=[call("1")])]

    assert prompt(codec, *history, result("1", "ok") | {"name": "f"}) == prompt(codec, *history, result("1", "ok"))


def test_verbosity_is_put_in_words(codec):
    low, medium, high = (prompt(codec, user("Q"), verbosity=level) for level in ("low", "medium", "high"))

    assert ("brief" in low, medium, "detailed" in high) == (True, prompt(codec, user("Q")), True)


def test_a_schema_is_always_shown_with_its_descriptions(codec):
    described = record(paid={"$ref": "#/$defs/A"}) | {"$defs": {"A": BOOLEAN | {"description": "If it is paid."}}}
    history = [system("Be brief."), user("Q")]

    assert "If it is paid." in prompt(codec, *history, json_schema=described)
    assert "{paid: boolean, due: boolean}" in prompt(codec, *history, json_schema=record(paid=BOOLEAN, due=BOOLEAN))


@pytest.mark.parametrize(("marks", "options"), [({"prefix": True}, {}), ({}, {"continue_final_message": True})])
def test_a_continued_turn_is_left_open_and_the_next_space_is_kept(codec, marks, options):
    messages = [user("Q"), assistant("The red boat") | marks]

    pieces = read(codec.reader(request(*messages, **options)), codec.vocabulary.encode(" sails"))

    assert prompt(codec, *messages, **options).endswith("The red boat")
    assert prompt(codec, *messages, **options).startswith(prompt(codec, user("Q")))
    assert "".join(piece.text for piece in pieces) == " sails"


def test_a_continued_reply_goes_on_as_the_whole_one_did(miniature_llm):
    options = {"temperature": 0, "max_tokens": 3, "logit_bias": {3226: 100}}  # a word, which tokenizes back the same
    first = miniature_llm.chat([user("Q")], **options)

    rest = miniature_llm.chat([user("Q"), assistant(first.text)], continue_final_message=True, **options)

    assert rest.prompt_token_ids == first.prompt_token_ids + first.token_ids


def test_a_schema_holds_for_the_callers_start_and_the_models_rest_together(miniature_llm):
    def go_on(start):
        messages = [user("Q"), assistant(start) | {"prefix": True}]
        return start + miniature_llm.chat(messages, json_schema=record(city=among("Oslo", "Lima")), max_tokens=20).text

    assert json.loads(go_on('{"city": "L')) == {"city": "Lima"}
    with pytest.raises(InvalidRequest, match=r"messages\[1\].content: it cannot be continued"):
        go_on("The city is")


def test_a_call_cannot_be_continued(codecs):
    chat = request(user("Q"), assistant("<tool_calls>[") | {"prefix": True}, tools=[tool("f")])

    with pytest.raises(InvalidRequest, match="a call cannot be continued"):
        codecs["demo"].reply_rules(chat)


@pytest.mark.parametrize(
    "last", [user("Q"), assistant("A", calls=[call("1")]), assistant({"type": "thinking", "thinking": "Hm"})]
)
def test_only_an_assistants_text_can_be_continued(codecs, last):
    with pytest.raises(InvalidRequest, match=r"^continue_final_message: the last message"):
        encode(codecs["miniature"], user("Q"), last, continue_final_message=True)
    with pytest.raises(InvalidRequest, match=r"^messages\[1\].prefix: the last message"):
        encode(codecs["miniature"], user("Q"), last | {"prefix": True})
