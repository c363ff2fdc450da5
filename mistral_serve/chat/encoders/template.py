"""The prompt of a checkpoint that has no tekken.json, or another format, by its chat template."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from mistral_serve.chat.encoders.base import Encoded
from mistral_serve.chat.encoders.files import NO_TEMPLATE
from mistral_serve.chat.encoders.image_formats import Idefics3, ImageFormat, Pixtral, TransformersPixtral
from mistral_serve.chat.encoders.tokenizer import Tokenizer, load_tokenizer
from mistral_serve.chat.encoders.tool_markup import ToolMarkup, find_tekken_version
from mistral_serve.chat.turns import Picture, Thought, Turn, TurnPart, alternate, pictures_in
from mistral_serve.errors import InvalidRequest, SetupError
from mistral_serve.schemas.model_files import find_template, read_optional_json


class TemplateEncoder:
    def __init__(self, folder: Path) -> None:
        self._template = find_template(folder)
        if not self._template:
            raise SetupError(f"model: {NO_TEMPLATE}")
        self.pretrained = load_tokenizer(folder)
        self._variables = self.pretrained.special_tokens_map
        self.tokenizer = Tokenizer(self.pretrained, self._template, folder)
        self.vocabulary = self.tokenizer.vocabulary
        config = read_optional_json(folder / "config.json")
        self.image_format = self._find_image_format(folder, config)

        # Templates differ in what they take, and say so only by failing.
        system, user, assistant = Turn("system", ["Aa"]), Turn("user", ["Zq"]), Turn("assistant", ["Xj"])
        self._content_as_text, self._image_text = True, ""
        self._markup: ToolMarkup | None = None
        if "Zq" not in self._try([user]):  # some for vision models take only lists of parts
            self._content_as_text = False
        if self.image_format:  # and those of many fine-tunes take only text, so the image token goes into that
            token = self.vocabulary.tokens[self.image_format.image_id].decode()
            self._image_text = "" if token in self._try([Turn("user", [Picture(), "Zq"])]) else token
        self.system_role = bool(self._try([system, user]))
        spaced = self._try([user, assistant]).startswith(self._try([user]) + " Xj")
        self.leading_space = spaced or self.tokenizer.sentencepiece
        self.has_cue = self._try([user]) != self._try([user], generation_prompt=False)
        own_prompt = re.search(r"(?s)\[SYSTEM_PROMPT](.*)\[/SYSTEM_PROMPT]", self._try([user]))
        self.default_system_prompt = own_prompt[1] if own_prompt else ""

        dialogue = self._try([system, user, assistant], generation_prompt=False)
        decoder_type = (config.get("text_config") or config).get("model_type")
        self.tekken_version = find_tekken_version(self.tokenizer, self._template, dialogue, decoder_type)
        if self.tekken_version:
            self._markup = ToolMarkup(self.tekken_version, self.tokenizer.escape)

    def encode(self, turns: list[Turn], tools: list[dict[str, Any]], continuing: bool = False) -> Encoded:
        turns = alternate(turns, self.system_role)
        # With no cue for a second assistant turn in a row, the model would write the user's next one.
        continuing |= turns[-1].role == "assistant" and not self.has_cue
        text = self.render(turns, generation_prompt=not continuing, continuing=continuing)
        if self._markup:
            text = self._markup.in_prompt(text, tools)
        return Encoded(self.tokenizer.encode(text), pictures_in(turns))

    def encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.tokenizer.encode(self.tokenizer.escape(text), add_special_tokens)

    def render(self, turns: list[Turn], generation_prompt: bool = True, continuing: bool = False) -> str:
        turns = [replace(turn, parts=[self._written(part) for part in turn.parts]) for turn in turns]
        if self._markup:
            turns = self._markup.in_turns(turns)
        messages = [{"role": turn.role, "content": self._content(turn)} for turn in turns]
        try:
            texts, _ = render_jinja_template(
                [messages],
                chat_template=self._template,
                add_generation_prompt=generation_prompt,
                continue_final_message=continuing,
                **self._variables,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InvalidRequest("messages", f"the model's chat template fails: {error!s:.300}") from error
        return texts[0]

    def _try(self, turns: list[Turn], generation_prompt: bool = True) -> str:
        try:
            return self.render(turns, generation_prompt)
        except InvalidRequest:
            return ""

    def _content(self, turn: Turn) -> str | list[dict[str, str]]:
        if self._content_as_text and not pictures_in([turn]):
            return turn.text
        parts = turn.parts or [""]
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]

    def _written(self, part: TurnPart) -> TurnPart:
        if isinstance(part, Picture):
            return self._image_text or part
        if isinstance(part, Thought):
            return f"[THINK]{self.tokenizer.escape(part.text)}[/THINK]"
        return self.tokenizer.escape(part)

    def _find_image_format(self, folder: Path, config: dict[str, Any]) -> ImageFormat | None:
        processor = read_optional_json(folder / "processor_config.json")
        images = processor.get("image_processor") or read_optional_json(folder / "preprocessor_config.json")
        size = images.get("size")
        longest_side = size.get("longest_edge") if isinstance(size, dict) else None
        if config.get("model_type") == "mistral3":
            ids = self._token_id("[IMG]"), self._token_id("[IMG_BREAK]"), self._token_id("[IMG_END]")
            tower = config.get("vision_config", {})
            cell = tower.get("patch_size", 14) * config.get("spatial_merge_size", 2)
            if not images:  # Mistral publishes some models for mistral-common alone
                return Pixtral(ids, cell, tower.get("image_size", 1540))
            return TransformersPixtral(ids, cell, longest_side or 1024, folder)
        if config.get("model_type") == "idefics3":
            edge = "<fake_token_around_image>"
            features = "<image>" * processor.get("image_seq_len", 169)
            token_ids = self.tokenizer.encode(f"{edge}<global-img>{features}{edge}")
            return Idefics3(self._token_id("<image>"), token_ids, longest_side or 1456, folder)
        return None

    def _token_id(self, name: str) -> int:
        token_id = self.tokenizer.token_id(name)
        if token_id is None:
            raise SetupError(f"model: its tokenizer has no {name} token for images; restore the model's own tokenizer")
        return token_id
