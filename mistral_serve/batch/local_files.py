"""The files that a job's rows name: read for the model, and told apart for the journal."""

import hashlib
import os
import re
import threading
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from mistral_serve.documents.data_urls import is_data_url, read_data_url
from mistral_serve.documents.fetch import fetch_image
from mistral_serve.documents.local_files import local_image_url
from mistral_serve.documents.reading import count_pages
from mistral_serve.errors import InvalidRequest
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import Message, Part
from mistral_serve.settings import Settings

SHARED_DOCUMENTS = 4  # with --per-page, the rows that are being loaded come from the last few


class LocalFiles:
    """Paths are relative to `folder`. Safe to use from several threads."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        self._settings = settings
        self._lock = threading.Lock()
        self._document = lru_cache(SHARED_DOCUMENTS)(self._read)
        self._digest = lru_cache(1)(lambda name: hashlib.sha256(self._read(name).encode()).hexdigest())

    def for_model(self, messages: list[Message]) -> list[Message]:
        """The messages, with each local file read into a data: URL."""
        return _with_urls(messages, self._content)

    def for_key(self, messages: list[Message]) -> list[Message]:
        """The messages, with what stands for each file in a row's key."""
        return _with_urls(messages, self._identity)

    def count_pages(self, name: str) -> int:
        async def count() -> int:
            data = await fetch_image(self._read(name), "image", self._settings)
            return await count_pages(data, "image", self._settings)

        return wait_for(count())

    def _content(self, part: Part) -> str:
        if not part.page:
            return self._read(part.url)
        with self._lock:  # or each row in flight would hold a copy of the whole document
            return self._document(part.url)

    def _identity(self, part: Part) -> str:
        if part.page:
            return self._digest(part.url)
        url = self._read(part.url)
        # Version 0.1.0 answered from a TIFF's first page alone, and such an answer must not be used again.
        return f"every page of {url}" if self._may_be_a_tiff_with_pages(url) else url

    def _may_be_a_tiff_with_pages(self, url: str) -> bool:
        if not is_data_url(url):
            return bool(re.search(r"\.tiff?($|[?#])", url, re.IGNORECASE))
        try:
            return read_data_url(url, max_bytes=2).startswith((b"II", b"MM")) and self.count_pages(url) > 1
        except ValueError:  # the row will say what is wrong with it
            return True

    def _read(self, name: str) -> str:
        try:
            return local_image_url(name, self._settings, self._folder)
        except InvalidRequest:
            # The table may come from Windows, with backslashes, and the files from macOS, which splits accents off.
            path = name.replace("\\", "/")
            names = (unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
            found = [name for name in names if os.path.isfile(self._folder / name)]
            if not found:
                raise
            return local_image_url(str(self._folder / found[0]), self._settings)  # whole, as a name may begin with ~


def _with_urls(messages: list[Message], url_of: Callable[[Part], str]) -> list[Message]:
    def replaced(part: Part) -> Part:
        return part.model_copy(update={"url": url_of(part)}) if part.type == "image" else part

    return [message.model_copy(update={"content": list(map(replaced, message.content))}) for message in messages]
