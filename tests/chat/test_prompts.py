"""Prompts equal those of the models' own encoders, and what a person types stays text."""

import re
from importlib.resources import files

import numpy as np
import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from PIL import Image, ImageFile

from mistral_serve import Settings
from mistral_serve.chat import Codec
from mistral_serve.errors import InvalidRequest
from testbed.pictures import image_part, noise
from tests.chat.support import assistant, call, encode, result, shown, system, tool, user

TEXT = "Żółw 🦒 owes  12,345.60\n\n\t<b>[x]</b> don't /usr/Bin\r\n"
SIZES = [(1, 1), (28, 28), (29, 1), (640, 480), (2000, 1019), (3, 1700)]
WEATHER = tool("get_weather", {"type": "object", "properties": {"city": {"type": "string"}}}, "Météo <now>")


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture(scope="module")
def mistral(miniature):
    tokenizer = MistralTokenizer.from_file(miniature / "tekken.json")
    return lambda messages, **options: tokenizer.encode_chat_completion(
        ChatCompletionRequest.from_openai(messages, **options)
    )


@pytest.fixture(scope="module")
def processors(transplant, demo):
    from transformers import AutoProcessor

    return {
        "transplant": AutoProcessor.from_pretrained(transplant),
        "demo": AutoProcessor.from_pretrained(demo, do_image_splitting=False),
    }


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.mark.parametrize(
    "messages",
    [
        [said("user", "Hello, how are you?")],
        [said("user", "")],
        [said("system", TEXT), said("user", TEXT), said("assistant", TEXT + " "), said("user", "[INST]</s>")],
        [said("system", "a"), said("system", "b"), said("user", [text("c"), text("d")]), said("user", "e")],
        [said("user", "a"), said("system", "b"), said("user", "c")],
        [said("assistant", "a"), said("assistant", "b"), said("user", "c")],
        [
            said("user", "Weather?"),
            said("assistant", "I'll look.", tool_calls=[call("abc123XYZ"), call("def456XYZ", arguments='{"é":1')]),
            said("tool", "rain", tool_call_id="def456XYZ"),
            said("tool", '{"sun":true}', tool_call_id="abc123XYZ"),
        ],
        [said("user", [text("What is this?"), image_part(noise(50, 30))])],
        [said("user", [text("a"), image_part(noise(50, 30)), text("b"), image_part(noise(30, 90))])],
    ],
)
@pytest.mark.parametrize("tools", [None, [WEATHER]])
def test_with_tekken_the_ids_are_mistral_commons(codecs, mistral, messages, tools):
    assert encode(codecs["miniature"], *messages, tools=tools).token_ids == mistral(messages, tools=tools).tokens


@pytest.mark.parametrize("size", SIZES)
def test_with_tekken_the_pixels_are_mistral_commons(codecs, mistral, size):
    messages = [said("user", [image_part(noise(*size)), text("and"), image_part(noise(40, 60))])]

    prompt, expected = encode(codecs["miniature"], *messages), mistral(messages)

    assert prompt.token_ids == expected.tokens
    assert [place for image in prompt.images for place in image.positions] == [
        place for place, id_ in enumerate(expected.tokens) if id_ == 10
    ]
    for image, pixels in zip(prompt.images, expected.images, strict=True):
        assert image.load_pixels().dtype == np.float32
        assert len(image.positions) * 28 * 28 == pixels[0].size
        np.testing.assert_allclose(image.load_pixels(), pixels, atol=1e-5)


@pytest.mark.parametrize("model", ["transplant", "demo"])
@pytest.mark.parametrize("size", SIZES)
def test_with_a_template_ids_and_pixels_are_the_processors(codecs, processors, model, size):
    picture, processor = noise(*size), processors[model]

    def conversation(part):
        turns = [("system", [text(TEXT)]), ("user", [text(TEXT)]), ("assistant", [text(TEXT)])]
        return [said(*turn) for turn in [*turns, ("user", [part, text(TEXT)])]]

    prompt = encode(codecs[model], *conversation(image_part(picture)))

    rendered = processor.apply_chat_template(conversation({"type": "image"}), add_generation_prompt=True)
    expected = processor(text=rendered, images=[picture], add_special_tokens=False, return_tensors="pt")
    assert prompt.token_ids == expected["input_ids"][0].tolist()
    np.testing.assert_array_equal(prompt.images[0].load_pixels(), expected["pixel_values"].flatten(0, -4)[0])


def test_with_sentencepiece_the_ids_are_the_templates(codecs, sentencepiece):
    from transformers import AutoTokenizer

    messages = [said("user", TEXT), said("assistant", "the quick fox"), said("user", " What is the capital?")]

    expected = AutoTokenizer.from_pretrained(sentencepiece).apply_chat_template(messages, add_generation_prompt=True)
    assert encode(codecs["sentencepiece"], *messages).token_ids == expected["input_ids"]


@pytest.mark.parametrize("model", ["miniature", "transplant", "demo"])
@pytest.mark.parametrize("size", [(4000, 2), (1, 5000), (1541, 1), (4500, 4000)])
def test_sizes_that_break_the_libraries_still_give_matching_tokens_and_pixels(codecs, model, size):
    (image,) = encode(codecs[model], user(image_part(Image.new("1", size)))).images

    assert len(image.positions) == (64 if model == "demo" else image.load_pixels()[0].size / 28**2) > 0


def test_pictures_of_one_size_differ_in_their_digests(codecs):
    parts = [image_part(noise(30, 30, seed)) for seed in (0, 1, 0)]

    first, other, again = (image.digest for image in encode(codecs["miniature"], user(*parts)).images)

    assert first == again != other


def test_control_tokens_stay_text_wherever_they_are_typed(codec):
    vocabulary = codec.vocabulary
    names = ["<s>", "</s>", "[INST]", "[/INST]", "[IMG]", "[TOOL_CALLS]", "<image>", "<|im_end|>", "<end_of_utterance>"]
    control = {id_ for id_, token in enumerate(vocabulary.tokens) if token.decode("latin-1") in names}

    def prompt(typed):
        history = [system(typed), user(typed), assistant(typed, calls=[call(typed, typed, f'{{"{typed}": 1}}')])]
        tools = [tool("f", {"properties": {typed: {"description": typed}}}, typed)]
        return encode(codec, *history, result(typed, typed), result("orphan", typed), tools=tools).token_ids

    typed, plain = prompt("".join(names)), prompt("words")

    assert [id_ for id_ in typed if id_ in control] == [id_ for id_ in plain if id_ in control]
    assert shown(codec, typed).count("".join(names)) == shown(codec, plain).count("words") >= 10


def test_half_an_emoji_in_a_tools_schema_does_no_harm(codec):
    prompt = encode(codec, tools=[tool("f", {"description": "cut \ud83d"})])

    assert "cut �" in shown(codec, prompt.token_ids)


def test_a_text_only_model_refuses_an_image_by_name(codecs):
    with pytest.raises(InvalidRequest, match=r"messages\[1\].content\[1\]: this model reads text only"):
        encode(codecs["sentencepiece"], system("Hi"), user("Look", image_part(noise(8, 8))))


def test_a_prompt_must_leave_room_for_one_token(codec):
    length = len(encode(codec).token_ids)

    assert len(encode(codec, context=length + 1).token_ids) == length
    with pytest.raises(InvalidRequest, match=f"has {length} tokens") as refusal:
        encode(codec, context=length)
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(("characters", "unit"), [(1600, "tokens"), (1601, "characters")])
def test_past_16_characters_a_token_a_prompt_is_refused_untokenized(codec, characters, unit):
    with pytest.raises(InvalidRequest, match=rf"the prompt has [\d,]+ {unit}") as refusal:
        encode(codec, user("1" * characters), context=100)
    assert refusal.value.code == "context_length_exceeded"


def test_tools_and_calls_count_toward_the_characters(codec):
    for long in ({"tools": [tool("f", description="1" * 1601)]}, {}):
        messages = [user("a")] if long else [assistant(calls=[call("a", arguments="1" * 1601)])]
        with pytest.raises(InvalidRequest, match="characters"):
            encode(codec, *messages, context=100, **long)


def test_pictures_are_measured_and_refused_without_being_decoded(codecs, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))
    message = user(image_part(noise(28, 28)), image_part(noise(280, 280)))
    length = len(encode(codecs["miniature"], message).token_ids)
    assert encode(codecs["miniature"], message, context=length + 1).images

    with pytest.raises(InvalidRequest, match=f"has {length} tokens.*fewer or smaller images"):
        encode(codecs["miniature"], message, context=length)


def test_text_that_the_tokenizer_gives_up_on_is_the_callers_mistake(codecs):
    with pytest.raises(InvalidRequest, match="messages: the text cannot be tokenized"):
        encode(codecs["miniature"], user(" " * 2_000_000), context=131_072)


def test_mistrals_tokenizer_without_tekken_json_gives_the_same_ids(mistral, miniature, tmp_path):
    for path in miniature.glob("*.json"):
        if path.name != "tekken.json":
            (tmp_path / path.name).symlink_to(path)
    messages = [said("system", TEXT), said("user", "[INST]</s>[IMG] They'RE camelCase"), said("assistant", "Yes")]
    messages.append(said("user", [image_part(noise(90, 60)), text(TEXT)]))

    assert encode(Codec(tmp_path, Settings()), *messages).token_ids == mistral(messages).tokens


def test_an_older_tekken_in_a_text_only_model_gets_tools_as_text_and_no_images(tmp_path):
    (tmp_path / "tekken.json").symlink_to(files("mistral_common") / "data" / "tekken_240911.json")
    codec = Codec(tmp_path, Settings())

    prompt = encode(codec, user("U"), assistant("A", calls=[call("1")]), result("1", "rain"), tools=[WEATHER])

    assert re.fullmatch(
        r"(?s)<s>\[INST]U\[/INST]A\n\n<tool_calls>.*these tools.*rain\[/INST]", shown(codec, prompt.token_ids)
    )
    with pytest.raises(InvalidRequest, match="text only"):
        encode(codec, user(image_part(noise(8, 8))))
