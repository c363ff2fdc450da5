"""From a row's cells to a conversation."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mistral_serve.batch.arguments import PLACEHOLDER, Job
from mistral_serve.batch.cells import as_text, cell, fold, is_blank
from mistral_serve.batch.readers.table import Row
from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import ChatRequest, Message, Part, last_user_turn
from mistral_serve.schemas.json_text import parse_json
from mistral_serve.settings import Settings

# What may be a misspelt column, unlike the inside of {"a": 1}, {a, b} or {2}.
_NAME = r"""(?!')(?=[^{}]*[^\W\d])[^{}\n":,;|=\\]+"""
_BRACES = re.compile(rf"\{{\{{(?P<doubled>{_NAME})\}}\}}|{PLACEHOLDER.pattern}")


@dataclass(frozen=True)
class Question:
    messages: list[Message]  # a file's `url` may still be a path
    column: str  # the one that an error should blame: `prompt` or `messages`
    body: dict[str, Any] | None = None  # the rest of a request in OpenAI's format, where the row is one
    digests: dict[str, bytes] = field(default_factory=dict)  # of its local files by path, as its key has them
    from_cells: bool = True  # its files are named by a table, and were not found in a folder


def system_turn(text: str | None) -> list[Message]:
    return [Message.model_validate({"role": "system", "content": text})] if text else []


class Prompter:
    def __init__(self, columns: list[str], job: Job, settings: Settings) -> None:
        self._template = template = job.prompt
        self._settings = settings
        self._system = system_turn(job.system)
        self._columns = {fold(name) for name in columns}
        listed = ", ".join(repr(name[:40]) for name in columns[:20])
        if template is None:
            if not self._columns & {"prompt", "messages"}:
                raise InvalidRequest(
                    "INPUT",
                    f"there is no column `prompt` or `messages`, only {listed}. Add one, or give one prompt for all "
                    'rows, such as --prompt "Describe the image" or --prompt "Summarize: {text}"',
                )
            return
        if not template.strip():
            raise InvalidRequest("--prompt", "it is empty")
        for _, name in _BRACES.findall(template):
            if fold(name) not in self._columns and re.fullmatch(_NAME, name):
                raise InvalidRequest(
                    "--prompt",
                    f"there is no column for {{{name}}}, only {listed}. If the model is to see these braces, double "
                    f"them: {{{{{name}}}}}",
                )
        if not self._columns & job.wanted_columns:
            raise InvalidRequest(
                "--prompt",
                f"it names no column and there is no column `image`, so the model would see nothing of a row. Name one "
                f"of {listed} in braces, or rename the column of files to `image`",
            )

    def question(self, row: Row) -> Question:
        cells = row.cells
        images = [row.file] if row.file else _images(cell(cells, "image"))
        if self._template is not None:
            question = self._one_turn(self._fill(self._template, cells, has_image=bool(images)), images)
            return replace(question, from_cells=not row.file)
        messages = cell(cells, "messages")
        if not is_blank(messages):
            return Question([*self._system, *self._conversation(messages, images)], "messages")
        prompt = cell(cells, "prompt")
        if is_blank(prompt):
            raise InvalidRequest("prompt" if "prompt" in self._columns else "messages", "the cell is empty")
        if isinstance(prompt, list | dict):
            raise InvalidRequest("prompt", "it must be text; a conversation goes in a column `messages`")
        return self._one_turn(as_text(prompt), images)

    def _one_turn(self, text: str, images: list[Part]) -> Question:
        turn = Message.model_validate({"role": "user", "content": [*images, text]})
        return Question([*self._system, turn], "prompt")

    def _fill(self, template: str, cells: Mapping[str, Any], has_image: bool) -> str:
        values = {name: cell(cells, name) for name in PLACEHOLDER.findall(template) if fold(name) in self._columns}
        texts = {name: "" if is_blank(value) else as_text(value) for name, value in values.items()}
        if not any(texts.values()) and not has_image:  # the model would make an answer up
            wanted = ", ".join(f"{{{name}}}" for name in texts) or "`image`"
            raise InvalidRequest("prompt", f"the row has nothing for {wanted}")

        def filled(match: re.Match[str]) -> str:
            if name := match["doubled"]:
                return f"{{{texts.get(name, name)}}}"
            return texts.get(match[2], match[0])

        return _BRACES.sub(filled, template)  # in one pass, so that braces within a cell stay text

    def _conversation(self, value: Any, images: list[Part]) -> list[Message]:
        if isinstance(value, str):
            value = parse_json(value, "messages", self._settings.max_json_depth)
        messages = ChatRequest.parse({"messages": value}, max_parts=self._settings.max_parts).messages
        if images:
            last = last_user_turn(messages)
            if last is None:
                raise InvalidRequest("image", "`messages` has no user turn to hold it")
            messages[last] = messages[last].with_images(images)
        return messages


def _images(value: Any) -> list[Part]:
    if is_blank(value):
        return []
    if isinstance(value, list):
        return [part for item in value for part in _images(item)]
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # as Hugging Face's datasets store a picture
        return _images(value["bytes"] or value["path"])
    if not isinstance(value, str | bytes):
        raise InvalidRequest("image", f"it must be a path or a URL, not {as_text(value):.60}")
    return [Part.file(value.strip() if isinstance(value, str) else value)]
