"""`mistral-serve check` finds each cause of garbled chat, says how to mend it, and passes sound models."""

import json
import shutil

import pytest
from huggingface_hub import hf_hub_download

from mistral_serve import LLM, Settings
from mistral_serve.chat import Codec
from mistral_serve.chat.encoders import load_encoder
from mistral_serve.entrypoints.cli import main
from mistral_serve.errors import InvalidRequest, SetupError
from testbed import family, models
from testbed.pictures import image_part, noise
from tests.chat.support import assistant, encode, shown, system, user

TURNS = "{% for m in messages %}[INST]{{ m.role }}: {{ m.content }}</s>{% endfor %}"
CUE = "{% if add_generation_prompt %}[INST]assistant:{% endif %}"
SOUND = "<s>" + TURNS + CUE


@pytest.fixture
def check(capsys):
    def run(model):
        status = main(["check", "--model", str(model)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def variant(sentencepiece, tmp_path):
    def make(template=SOUND, **files):
        shutil.copytree(sentencepiece, tmp_path, dirs_exist_ok=True)
        (tmp_path / "chat_template.jinja").write_text(template, encoding="utf-8-sig")
        for name, content in files.items():
            (tmp_path / f"{name}.json").write_text(content if isinstance(content, str) else json.dumps(content))
        return tmp_path

    return make


def test_it_prints_the_prompt_that_a_request_gets(check, codecs, miniature):
    status, output = check(miniature)

    history = [system("Answer briefly."), user("What is the capital of France?"), assistant("It is Paris")]
    assert status == 0
    assert "<s>[SYSTEM_PROMPT]Answer briefly.[/SYSTEM_PROMPT][INST]What is" in output
    assert str(encode(codecs["miniature"], *history, user("And of Japan?")).token_ids) in output
    assert "warning" not in output


def test_sound_models_pass_without_a_warning(check, transplant, tmp_path):
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir=tmp_path)
    for model in (transplant, "demo", tmp_path):
        status, output = check(model)

        assert status == 0
        assert "is fit for chat" in output
        assert "warning" not in output


def test_a_base_model_is_refused_for_its_template_before_its_architecture(check):
    status, output = check("distilbert/distilgpt2")

    assert status == 1
    assert "no chat template" in output
    assert "Instruct" in output
    with pytest.raises(SetupError, match="no chat template"):
        LLM(Settings(model="distilbert/distilgpt2"))


@pytest.mark.parametrize(
    ("changes", "cause", "mend"),
    [
        ({"template": "<s>" + SOUND}, "start token <s> (id 1) twice", "Remove one"),
        (
            {"template": "<s>" + TURNS},
            "no generation prompt",
            "{% if add_generation_prompt %}{{ '[INST]assistant: ' }}",
        ),
        ({"template": SOUND.replace("assistant:", "bot:")}, "generation prompt ends", "add_generation_prompt branch"),
        (
            {"template": SOUND.replace("</s>", "[/INST]")},
            "[/INST] (id 4) is not a stop token",
            "eos_token_id to [2, 4]",
        ),
        ({"generation_config": {"eos_token_id": 0}}, "</s> (id 2) is not a stop token", "eos_token_id to [0, 2]"),
        ({"template": SOUND.replace("</s>", "<|im_end|>")}, "plain text '<|im_end|>'", "{{ eos_token }}"),
        ({"template": SOUND.replace("</s>", "\n")}, "with nothing", "{{ eos_token }}"),
        ({"template": SOUND.replace("messages", "messages if m.role != 'system'")}, "drops the text of system", "Make"),
        ({"template": SOUND.replace("m.content", "m.text")}, "drops the text of user", "Make it write"),
        ({"template": "{% for %}"}, "chat template fails", "Restore the template"),
        ({"config": {"model_type": "llama", "vocab_size": 100}}, "beyond the model's vocabulary", "resize"),
        ({"generation_config": "{"}, "generation_config.json cannot be read", "line 1"),
        ({"tokenizer": "{}"}, "tokenizer in", "cannot be loaded"),
        ({"tekken": "{}"}, "tekken.json", "cannot read"),
    ],
)
def test_each_cause_is_found_with_its_mend(check, variant, changes, cause, mend):
    status, output = check(variant(**changes))

    assert status == 1
    assert cause in output
    assert mend in output


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        (SOUND, "each add the start token"),
        (TURNS + CUE, "begin the template with {{ bos_token }}"),
        (SOUND.replace("assistant:", "assistant: <think>"), "generation prompt ends"),
        ("{{ raise_exception('no') if messages[0].role == 'system' else '' }}" + SOUND, "refuses system messages"),
        (SOUND.replace("m.content", "m.content[0].text"), "each add the start token"),
    ],
)
def test_what_does_not_garble_our_answers_is_only_a_warning(check, variant, template, warning):
    status, output = check(variant(template))

    assert status == 0
    assert warning in output


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("preprocessor_config.json", '{"image_processor_type": "Unheard"}', "image processor does not work"),
        ("chat_template.jinja", models.MISTRAL_TEMPLATE.replace("[IMG]", "[IMG][IMG]"), "[IMG] (id 7) once"),
    ],
    ids=["processor", "template"],
)
def test_a_model_on_which_every_picture_fails_does_not_pass_and_still_answers_text(
    check, tmp_path, name, content, cause
):
    shutil.copytree(family.TINY, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(content)

    status, output = check(tmp_path)

    assert (status, cause in output) == (1, True)
    with LLM(Settings(model=str(tmp_path), device="cpu", kv_cache_tokens=256)) as llm:
        assert llm.chat([user("Hi")], max_tokens=2).token_ids
        with pytest.raises(InvalidRequest, match="image"):
            llm.chat([user(image_part(noise(30, 30)))])


def test_a_template_that_takes_only_text_still_shows_pictures(check, tmp_path):
    shutil.copytree(family.TINY, tmp_path, dirs_exist_ok=True)
    template = "{% for m in messages %}{{ m.content + '</s>' if m.role == 'assistant' else '[INST]' + m.content }}"
    (tmp_path / "chat_template.jinja").write_text(template + "{% endfor %}")
    codec = Codec(tmp_path, Settings())

    prompt = encode(codec, user(image_part(noise(56, 28)), "[IMG]?"))

    assert check(tmp_path)[0] == 0
    assert (shown(codec, prompt.token_ids), prompt.images[0].positions) == ("[INST][IMG][IMG][IMG_END][IMG]?", [1, 2])


def test_a_last_assistant_turn_is_continued_where_the_template_cannot_open_another(codecs):
    def ending(codec):
        return shown(codec, encode(codec, user("Hi"), assistant("Well")).token_ids).partition("Well")[2]

    assert ending(codecs["sentencepiece"]) == ""
    assert ending(codecs["transplant"]) == "<|im_end|>\n<|im_start|>assistant\n"


def test_the_tokenizer_is_loaded_once_until_a_file_changes(variant):
    first = load_encoder(folder := variant())

    assert load_encoder(folder) is first
    assert load_encoder(variant(generation_config={"eos_token_id": [0, 2]})).vocabulary.stop_ids == {0, 2}
