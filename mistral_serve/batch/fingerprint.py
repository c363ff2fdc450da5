"""A digest of all that decides a row's answer. A saved answer is used again only where it matches.

Journals store these keys, so what goes into them is part of their format, down to the order of the fields.
"""

import hashlib
import json
import re
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from mistral_serve.batch.confinement import require_fit_for_a_table
from mistral_serve.batch.prompts import Question
from mistral_serve.checkpoint.fingerprint import fingerprint_of
from mistral_serve.checkpoint.hub import PINNED_REVISIONS
from mistral_serve.checkpoint.locate import find_checkpoint
from mistral_serve.documents.data_urls import data_url, is_data_url, read_data_url
from mistral_serve.documents.limits import Refused
from mistral_serve.documents.local_files import read_if_local
from mistral_serve.documents.reading import count_pages
from mistral_serve.errors import InvalidRequest
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import ChatRequest, Part
from mistral_serve.settings import Settings

_LABELS = ("model", "user", "metadata", "store", "stream", "stream_options")  # of OpenAI's; they change no answer


def model_fingerprint(settings: Settings) -> list[Any]:
    if not settings.revision and settings.model in PINNED_REVISIONS:
        # Without asking the hub: where there is no GPU, the default model is refused before any download.
        return [[settings.model, PINNED_REVISIONS[settings.model]], settings.quantization, settings.dtype]
    return fingerprint_of(find_checkpoint(settings, weights=False), settings)


class RowKeys:
    def __init__(self, model: list[Any], shared: ChatRequest, folder: Path, settings: Settings) -> None:
        # Options at their defaults are left out, so a new one voids nothing. Scoring changes no answer.
        options = shared.model_dump(exclude={"messages", "max_tokens", "confidence"}, exclude_defaults=True)
        self._job = _digest([*model, options])
        self._folder = folder
        self._settings = settings
        self._file = lru_cache(1)(self._stand_in)  # a file's pages come one after another

    def of(self, question: Question) -> tuple[str, Question]:
        """The key, and the question tied to the bytes that went into it."""
        job, messages, digests = self._job, [], dict[str, bytes]()
        if question.body is not None:
            job += json.dumps(sorted(item for item in question.body.items() if item[0] not in _LABELS))
        for message in question.messages:
            parts = [self._part(part, digests, question.from_cells) for part in message.content]
            content = {"content": parts} if parts else {}
            messages.append(message.model_dump(exclude_defaults=True) | content)
        return _digest([job, messages]), replace(question, digests=digests)

    def _part(self, part: Part, digests: dict[str, bytes], from_cells: bool) -> dict[str, Any]:
        if part.type != "file":
            return part.model_dump(exclude_defaults=True)
        page = {"page": part.page} if part.page else {}
        url, digest = self._file(part.source, bool(page), from_cells)
        if digest:
            digests[part.url] = digest
        return {"type": "image", "url": url, **page, **({"name": part.name} if part.name else {})}

    def _stand_in(self, source: str | bytes, for_one_page: bool, from_cells: bool) -> tuple[str, bytes | None]:
        """A local file stands in a key with its bytes, so a picture that was replaced is noticed."""
        given, source = source, read_if_local(source, self._settings, self._folder, pipes=False)
        digest = None
        if isinstance(given, str) and isinstance(source, bytes):
            digest = hashlib.sha256(source).digest()
            if from_cells:
                require_fit_for_a_table(given, source, self._folder)
        url = source if isinstance(source, str) else data_url(source)
        if for_one_page:
            return hashlib.sha256(url.encode()).hexdigest(), digest
        # Under a TIFF's plain URL, a journal may hold an answer to its first page alone.
        return f"every page of {url}" if self._may_be_a_tiff_with_pages(source) else url, digest

    def _may_be_a_tiff_with_pages(self, source: str | bytes) -> bool:
        if isinstance(source, str) and not is_data_url(source):
            return bool(re.search(r"\.tiff?($|[?#])", source, re.IGNORECASE))
        try:
            start = source if isinstance(source, bytes) else read_data_url(source, max_bytes=2)
            return start.startswith((b"II", b"MM")) and wait_for(count_pages(source, self._settings)) > 1
        except (Refused, InvalidRequest):  # the row will say what is wrong with it
            return True


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
