"""Why does a chat model talk nonsense? The causes that its tokenizer and config can show, with no weights."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, cast

from PIL import Image

from mistral_serve.chat.encoders import load_encoder
from mistral_serve.chat.encoders.base import Encoder
from mistral_serve.chat.encoders.files import NO_TEMPLATE, TEKKEN_FILE, follows_tekken
from mistral_serve.chat.turns import Picture, Turn
from mistral_serve.errors import InvalidRequest, SetupError
from mistral_serve.schemas.model_files import find_template, read_optional_json

if TYPE_CHECKING:
    from mistral_serve.chat.encoders.template import TemplateEncoder

SYSTEM, QUESTION = Turn("system", ["Answer briefly."]), Turn("user", ["What is the capital of France?"])
ANSWER, FOLLOW_UP = Turn("assistant", ["It is Paris"]), Turn("user", ["And of Japan?"])
CONVERSATION = [SYSTEM, QUESTION, ANSWER, FOLLOW_UP]


@dataclass(frozen=True)
class Finding:
    text: str  # the cause, then how to mend it
    unfit: bool = True  # otherwise a warning: our own answers are sound


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    prompt: str = ""  # of CONVERSATION
    token_ids: tuple[int, ...] = ()
    stop_tokens: tuple[str, ...] = ()

    def require_fit(self, name: str) -> None:
        if causes := [finding.text for finding in self.findings if finding.unfit]:
            raise SetupError("\n- ".join([f"model: {name} is unfit for chat.", *causes]))


def require_fit_for_chat(folder: Path, name: str) -> None:
    examine(folder).require_fit(name)


def examine(folder: Path, *, pictures: bool = False) -> Report:
    """Trying a picture takes seconds of imports, and a model that fails it still answers text. So a start does not."""
    template = find_template(folder)
    if not template and not (folder / TEKKEN_FILE).is_file():
        return Report([Finding(NO_TEMPLATE)])
    encoder = load_encoder(folder)
    try:
        token_ids = encoder.encode(CONVERSATION, []).token_ids
        findings = [*_check_tokens(encoder, token_ids, folder)]
        if follows_tekken(folder):
            findings += _check_tekken(encoder, template)
        else:
            findings += _check_template(cast("TemplateEncoder", encoder), token_ids)
    except InvalidRequest as error:
        return Report([Finding(f"On a plain conversation {error.cause}. Restore the template that it was tuned with.")])
    if pictures and "vision_config" in read_optional_json(folder / "config.json"):
        findings += _check_pictures(encoder, folder)
    prompt = b"".join(encoder.vocabulary.tokens[id_] for id_ in token_ids).decode(errors="replace")
    stop_tokens = tuple(_name(encoder, id_) for id_ in sorted(encoder.vocabulary.stop_ids))
    return Report(findings, prompt, tuple(token_ids), stop_tokens)


def _check_tokens(encoder: Encoder, token_ids: list[int], folder: Path) -> Iterator[Finding]:
    config = read_optional_json(folder / "config.json")
    size = (config.get("text_config") or config).get("vocab_size")
    beyond = [id_ for id_ in [*token_ids, *encoder.vocabulary.stop_ids] if size and id_ >= size]
    if beyond:
        yield Finding(
            f"The token {_name(encoder, beyond[0])} lies beyond the model's vocabulary of {size:,}. Use the tokenizer "
            "that belongs to these weights, or resize the embeddings and train the added tokens."
        )


def _check_pictures(encoder: Encoder, folder: Path) -> Iterator[Finding]:
    image_format, effect = encoder.image_format, "so every picture fails"
    if image_format is None:
        if follows_tekken(folder):  # any other is of an architecture whose pictures we do not know
            yield Finding(f"Its {TEKKEN_FILE} has no settings for images, {effect}. Restore the base model's.")
        return
    pictured = encoder.encode([Turn("user", [Picture(), QUESTION.text])], [])
    if pictured.token_ids.count(image_format.image_id) != 1:
        token = _name(encoder, image_format.image_id)
        yield Finding(f"The chat template does not write {token} once for each image, {effect}. Make it do so.")
    try:
        image_format.pixels(Image.new("RGB", (64, 48)), (64, 48))
    except Exception as error:  # a processor does what its config says, and can raise anything
        yield Finding(
            f"Its image processor does not work ({error.__cause__ or error!r:.200}), {effect}. Restore the base "
            "model's preprocessor_config.json and processor_config.json."
        )


def _check_tekken(encoder: Encoder, template: str) -> Iterator[Finding]:
    """mistral-common fixes the format, which leaves little to go wrong."""
    yield from _check_end_of_turn(encoder, [encoder.vocabulary.tokens.index(b"</s>")])
    if not template:
        yield Finding(
            "It has tekken.json, which gives the prompt's format, and no chat template. Mistral's base models are "
            "published so too: make sure that this is the Instruct variant.",
            unfit=False,
        )


def _check_template(encoder: "TemplateEncoder", token_ids: list[int]) -> Iterator[Finding]:
    text = encoder.render(CONVERSATION if encoder.system_role else CONVERSATION[1:])
    dropped_roles = dict.fromkeys(turn.role for turn in CONVERSATION if turn.text not in text)
    for role in dropped_roles:
        if role != "system" or encoder.system_role:
            yield Finding(f"The chat template drops the text of {role} messages. Make it write each one's content.")
    if not encoder.system_role:
        yield Finding(
            "The chat template refuses system messages, so their text goes before the first user message. Other "
            "servers may fail on them; add a system branch to the template if the model was tuned with one.",
            unfit=False,
        )

    before, found, after = encoder.render([QUESTION, ANSWER], generation_prompt=False).partition(ANSWER.text)
    if found:
        yield from _check_cue(encoder, before)
        yield from _check_end_of_turn(encoder, encoder.tokenizer.encode(after))
    yield from _check_start(encoder, token_ids)


def _check_cue(encoder: "TemplateEncoder", before_answer: str) -> Iterator[Finding]:
    """The prompt must end where the model learned that its answer begins."""
    prompt = encoder.render([QUESTION])
    given, learned = "".join(prompt.split()), "".join(before_answer.split())
    if given == learned:
        return
    if not encoder.has_cue and learned.startswith(given):
        cue = before_answer.removeprefix(prompt)[-80:]
        yield Finding(
            "The chat template has no generation prompt, so nothing tells the model that its turn has come. End the "
            f"template with {{% if add_generation_prompt %}}{{{{ {cue!r} }}}}{{% endif %}}"
        )
    else:
        yield Finding(
            f"The chat template's generation prompt ends {prompt[-60:]!r}, but an assistant's text comes after "
            f"{before_answer[-60:]!r}. Make the add_generation_prompt branch write what opens an assistant turn.",
            # A reasoning model's template opens a block of thought in one of the two, on purpose.
            unfit=not (encoder.has_cue and "<think>" in given + learned),
        )


def _check_end_of_turn(encoder: Encoder, after_answer: list[int]) -> Iterator[Finding]:
    tokens, stop_ids = encoder.vocabulary.tokens, encoder.vocabulary.stop_ids
    ending = list(dropwhile(lambda id_: id_ not in stop_ids and not tokens[id_].strip(), after_answer))
    if ending and ending[0] in stop_ids:
        return
    effect = "so the model runs on and plays both sides"
    # A control token is one that typing its name does not give.
    if ending and ending[0] not in encoder.vocabulary.encode(tokens[ending[0]].decode(errors="replace")):
        yield Finding(
            f"The end-of-turn token {_name(encoder, ending[0])} is not a stop token, {effect}. Set eos_token_id to "
            f"{sorted({*stop_ids, ending[0]})} in generation_config.json."
        )
    else:
        text = b"".join(tokens[id_] for id_ in ending).decode(errors="replace")
        yield Finding(
            f"The chat template ends an assistant turn with {f'the plain text {text!r}' if text else 'nothing'}, not "
            f"with a stop token, {effect}. If the template is another model's, restore this model's own; if not, make "
            "it write {{ eos_token }} after the assistant's text."
        )


def _check_start(encoder: "TemplateEncoder", token_ids: list[int]) -> Iterator[Finding]:
    bos = encoder.pretrained.bos_token_id
    if bos is None:
        return
    name = _name(encoder, bos)
    added_by_tokenizer = encoder.pretrained("a")["input_ids"][0] == bos
    if token_ids[:2] == [bos, bos]:
        yield Finding(f"The chat template writes the start token {name} twice. Remove one from the template.")
    elif added_by_tokenizer and token_ids[:1] == [bos]:
        yield Finding(
            f"The chat template and the tokenizer each add the start token {name}. Here it comes once, but code that "
            "tokenizes the rendered text, as MLflow's transformers flavor does, gets it twice. Pass "
            "add_special_tokens=False there, or log the model with `mistral-serve mlflow log --chat`.",
            unfit=False,
        )
    elif added_by_tokenizer:
        yield Finding(
            f"The tokenizer starts a text with {name}, and the chat template does not. If the model was tuned with it, "
            "begin the template with {{ bos_token }}.",
            unfit=False,
        )


def _name(encoder: Encoder, token_id: int) -> str:
    name = encoder.vocabulary.bytes_of(token_id).decode(errors="replace") or "unknown"
    return f"{name} (id {token_id})"
