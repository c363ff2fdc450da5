"""Tekken v11 and v13: their tool formats and thinking, with mistral-common as the oracle in both directions."""

import json

import jsonschema
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from mistral_serve import Settings
from mistral_serve.chat import Codec
from mistral_serve.engine.constraints import Grammars
from testbed import scripted
from testbed.pictures import image_part, noise
from tests.chat.realistic import BOOLEAN
from tests.chat.support import (
    accepts,
    assistant,
    call,
    calls_in,
    encode,
    read,
    request,
    result,
    shown,
    system,
    user,
    wander,
)
from tests.chat.test_prompts import TEXT, WEATHER, said, text
from tests.chat.test_tools import NAMED, PARAMETERS, TOOLS

CALLS, ARGS, CALL_ID, THINK, END_THINK = 9, 32, 33, 34, 35
TAGGED_PROMPT = "Draft between <think> and </think>, then answer."


class Model:
    def __init__(self, folder, version, prompt):
        (folder / "tekken.json").write_text(json.dumps(scripted.tekken(version)))
        (folder / "config.json").write_text('{"vision_config": {}}')
        (folder / "SYSTEM_PROMPT.txt").write_text(prompt)
        self.folder, self.codec = folder, Codec(folder, Settings())
        self.grammars = {self.codec: Grammars(self.codec.vocabulary, len(self.codec.vocabulary.tokens) + 40)}
        self.tokenizer = MistralTokenizer.from_file(folder / "tekken.json")

    def mistrals(self, messages, **options):
        return self.tokenizer.encode_chat_completion(ChatCompletionRequest.from_openai(messages, **options)).tokens

    def accepts(self, chat, *pieces):
        return accepts(self.codec, self.grammars, chat, *pieces)

    def read(self, chat, *pieces):
        encode = self.codec.vocabulary.encode
        ids = [id_ for piece in pieces for id_ in (encode(piece) if isinstance(piece, str) else [piece])]
        pieces = read(self.codec.reader(chat), [*ids, 2])
        return "".join(p.reasoning for p in pieces), "".join(p.text for p in pieces), calls_in(pieces)


@pytest.fixture(scope="module")
def v11(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("v11"), 11, TAGGED_PROMPT)


@pytest.fixture(scope="module")
def v13(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("v13"), 13, scripted.REASONING_PROMPT)


@pytest.fixture(params=["v11", "v13"])
def model(request):
    return request.getfixturevalue(request.param)


def thinking(words):
    return {"type": "thinking", "thinking": words}


@pytest.mark.parametrize(
    "messages",
    [
        [said("user", TEXT), said("assistant", TEXT), said("user", "[THINK][ARGS]")],
        [said("user", [text("What is this?"), image_part(noise(50, 30))])],
        [
            said("user", "Hello"),
            said("assistant", "Hi"),
            said("user", "Weather?"),
            said("assistant", "I'll look.", tool_calls=[call("abc123XYZ"), call("def456XYZ", arguments='{"é":1}')]),
            said("tool", "rain", tool_call_id="def456XYZ"),
            said("tool", '{"sun":true}', tool_call_id="abc123XYZ"),
        ],
    ],
)
@pytest.mark.parametrize("tools", [None, [WEATHER]])
def test_the_prompt_is_mistral_commons(model, messages, tools):
    messages = [said("system", "Be brief."), *messages]

    assert encode(model.codec, *messages, tools=tools).token_ids == model.mistrals(messages, tools=tools)


def test_calls_as_mistral_common_writes_them_are_allowed_and_read_back(model):
    chat, arguments = request(tools=TOOLS), '{"title": "Żółw", "priority": "low"}'
    calls = [call("abc123XYZ", "pay_later", arguments), call("def456XYZ", "ping", "{}")]
    results = [said("tool", "ok", tool_call_id=each["id"]) for each in calls]
    history = model.mistrals([said("user", ""), said("assistant", "One moment.", tool_calls=calls), *results])
    reply = history[3 : history.index(2)]

    _, words, found = model.read(chat, *reply)

    assert model.accepts(chat, *reply)
    assert not model.accepts(request(tools=TOOLS, parallel_tool_calls=False), *reply)
    assert words == "One moment."
    assert [(each["name"], each["arguments"]) for each in found] == [("pay_later", arguments), ("ping", "{}")]


def test_only_v11_may_write_a_calls_id_and_it_need_not(v11, v13):
    chat = request(tools=TOOLS)

    assert v11.accepts(chat, CALLS, "ping", ARGS, "{}")
    assert not v13.accepts(chat, CALLS, "ping", CALL_ID, "abc123XYZ", ARGS, "{}")


@pytest.mark.parametrize(("choice", "names"), [("required", set(PARAMETERS)), (NAMED, {"fly"})])
def test_every_way_through_a_forced_call_fits_its_tool(model, choice, names):
    chat = request(tools=TOOLS, tool_choice=choice, think=False)

    replies = [model.read(chat, *wander(model.codec, model.grammars, chat, seed)[:-1]) for seed in range(30)]

    calls = [each for _, _, made in replies for each in made]
    assert {each["name"] for each in calls} == names
    for each in calls:
        jsonschema.validate(json.loads(each["arguments"]), PARAMETERS[each["name"]] or {"const": {}})


def test_a_reasoning_models_own_system_prompt_is_the_default(v11, v13):
    own = said("system", [text("Draft first: "), thinking("Your thoughts go here."), text("Then answer.")])

    assert encode(v13.codec, user("Hi")).token_ids == v13.mistrals([own, said("user", "Hi")])
    assert encode(v11.codec, user("Hi")).token_ids == v11.mistrals([said("system", TAGGED_PROMPT), said("user", "Hi")])
    assert encode(v13.codec, own, user("Hi")).token_ids == encode(v13.codec, user("Hi")).token_ids
    assert "Draft" not in shown(v13.codec, encode(v13.codec, system("Be brief."), user("Hi")).token_ids)
    assert encode(v13.codec, user("Hi"), think=False).token_ids == v13.mistrals([said("user", "Hi")])


def test_another_models_system_prompt_is_no_default(v13, tmp_path):
    (tmp_path / "tekken.json").symlink_to(v13.folder / "tekken.json")
    (tmp_path / "SYSTEM_PROMPT.txt").write_text("You are {name}. Today is {today}.")
    codec = Codec(tmp_path, Settings())

    assert not codec.reasons
    assert encode(codec, user("Hi")).token_ids == v13.mistrals([said("user", "Hi")])


@pytest.mark.parametrize(
    "replayed",
    [
        said("assistant", [thinking("Hmm."), text("Yes.")]),
        said("assistant", [thinking([text("Hm"), text("m.")]), text("Yes.")]),
        said("assistant", "Yes.", reasoning_content="Hmm."),
        said("assistant", "Yes.", reasoning="Hmm."),
    ],
)
def test_replayed_thinking_reaches_each_model_in_its_own_form(v11, v13, codecs, replayed):
    def history(turn):
        return [said("system", "S"), said("user", "a"), turn, said("user", "b")]

    def prompt(codec):
        return encode(codec, *history(replayed)).token_ids

    assert prompt(v13.codec) == v13.mistrals(history(said("assistant", [thinking("Hmm."), text("Yes.")])))
    assert "<think>Hmm.</think>\n\nYes." in shown(v11.codec, prompt(v11.codec))
    assert "(Thinking: Hmm.)\n\nYes." in shown(codecs["miniature"], prompt(codecs["miniature"]))


def test_thinking_before_a_call_is_replayed_with_it(v13):
    history = [user("a"), assistant(thinking("Hmm.")), assistant(calls=[call("1", "ping", "{}")]), result("1", "ok")]

    assert "[THINK]Hmm.[/THINK][TOOL_CALLS]ping[ARGS]{}</s>" in shown(v13.codec, encode(v13.codec, *history).token_ids)


def test_a_schema_or_a_forced_call_applies_after_the_thinking(v11, v13):
    words = 'Say {"a": END. <'
    for model, thought in ((v13, [THINK, words, END_THINK]), (v11, [f"<think>{words}</think>\n\n"])):
        held, must_call = request(json_schema=BOOLEAN), request(tools=TOOLS, tool_choice="required")
        ping = [CALLS, "ping", ARGS, "{}"]

        assert model.accepts(held, *thought, "true")
        assert model.accepts(held, "true")
        assert not model.accepts(held, *thought)
        assert not model.accepts(held, *thought, "Words")
        assert not model.accepts(request(json_schema=BOOLEAN, think=False), *thought, "true")
        assert model.accepts(must_call, *thought, *ping)
        assert not model.accepts(must_call, *thought, "Words")
        assert model.accepts(request(tools=TOOLS), *thought, "Words", *ping)
        assert model.read(held, *thought, "true") == (words, "true", [])
        assert model.read(request(stop="END."), *thought, "Yes END. No") == (words, "Yes ", [])
        assert model.read(must_call, *thought, *ping)[:2] == (words, "")


def test_what_only_resembles_thinking_is_text(v11, v13):
    for words in ("[THINK]a[/THINK]", "Write <think>a</think>", "<thin", " indented"):
        assert v11.read(request(), words) == v13.read(request(), words) == ("", words, [])


@pytest.mark.slow
def test_with_a_template_in_place_of_tekken_json_thinking_is_the_same(v13, miniature, tmp_path):
    from transformers.integrations.mistral import convert_tekken_tokenizer

    convert_tekken_tokenizer(str(v13.folder / "tekken.json")).backend_tokenizer.save(str(tmp_path / "tokenizer.json"))
    for name in ("config.json", "tokenizer_config.json", "chat_template.json"):
        (tmp_path / name).symlink_to(miniature / name)
    (tmp_path / "SYSTEM_PROMPT.txt").symlink_to(v13.folder / "SYSTEM_PROMPT.txt")
    history = [user("[THINK]"), assistant(thinking("[/THINK]"), "Yes."), user("b")]

    assert encode(Codec(tmp_path, Settings()), *history).token_ids == encode(v13.codec, *history).token_ids
