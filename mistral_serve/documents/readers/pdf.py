"""A PDF's pages: the size and text of each, and its pixels when they are wanted."""

import contextlib
import math
import re
import zlib
from collections.abc import Iterator
from typing import Any

from PIL import Image

from mistral_serve.documents.limits import Allowance, Refused
from mistral_serve.documents.pdf_process import TooSlow, run_job
from mistral_serve.errors import InvalidRequest, Where
from mistral_serve.runtime.workers import TEXT_WORKERS, Workers
from mistral_serve.settings import Settings

Size = tuple[int, int]

# An ordinary job takes a tenth of this. One that takes longer starts again in the slow lane, where only its like wait.
QUICK_SECONDS = 2.0

_READERS = Workers("pdf-readers", {QUICK_SECONDS: 2, math.inf: 1})
_PAINTER = Workers("pdf-painter", {math.inf: 1})  # for the page that is about to run, which waits behind no check

# An object, or the rest of one. After the last end mark, it shows that more was meant to follow.
_UNFINISHED = re.compile(rb"\A\s*\d+(\s+\d+)?(\s+ob?)?\s*\Z|\d\s+obj\b|endstream|endobj")


class Pdf:
    """One file of one request. Its pages count from 1."""

    def __init__(self, data: bytes, field: Where, settings: Settings, allowance: Allowance) -> None:
        self._data, self._field, self._settings, self._allowance = data, field, settings, allowance
        self._slow_pages: dict[int, bytes] = {}  # their pixels, compressed

    async def count(self) -> int:
        with self._refusing("open"):
            if await TEXT_WORKERS.run(len(self._data), _is_cut_off, self._data):
                raise Refused("the PDF is cut off, so pages or later changes may be missing; get the whole file")
            return await self._read("count")

    async def describe(self, numbers: list[int], longest_side: int) -> list[tuple[Size, str]]:
        """Each page's size in pixels, which is the most that the model uses, and its text."""
        with self._refusing("open"):
            pages = await self._read("describe", numbers, self._settings.max_image_pixels)
            self._allowance.spend(sum(len(text) for *_, text in pages))
        return [(_fitted(width, height, longest_side), text) for width, height, text in pages]

    async def check(self, number: int, size: Size) -> None:
        """Draw the page once. Only a slow one is kept, since drawing it again would hold up everyone's pictures."""
        with self._refusing(f"draw page {number} of"):
            try:
                await _READERS.run(0, self._run, "draw", [number, *size], QUICK_SECONDS)
            except TooSlow:
                packed = await _READERS.run(math.inf, lambda: zlib.compress(self._pixels(number, size), 1))
                self._allowance.spend(len(packed))
                self._slow_pages[number] = packed

    def decode(self, number: int, size: Size) -> Image.Image:
        with self._refusing(f"draw page {number} of"):
            packed = self._slow_pages.get(number)
            pixels = zlib.decompress(packed) if packed else _PAINTER.submit(0, self._pixels, number, size).result()
        return Image.frombytes("RGB", size, pixels, "raw", "BGRX")

    async def _read(self, task: str, *arguments: Any) -> Any:
        try:
            result, _ = await _READERS.run(0, self._run, task, [*arguments], QUICK_SECONDS)
        except TooSlow:
            result, _ = await _READERS.run(math.inf, self._run, task, [*arguments])
        return result

    def _pixels(self, number: int, size: Size) -> bytes:
        return self._run("draw", [number, *size])[1]

    def _run(self, task: str, arguments: list[Any], seconds: float = math.inf) -> tuple[Any, bytes]:
        return run_job(task, self._data, arguments, min(seconds, self._settings.document_seconds))

    @contextlib.contextmanager
    def _refusing(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            raise InvalidRequest(self._field, str(refusal)) from None
        except TooSlow:
            seconds = self._settings.document_seconds
            cause = f"it takes more than {seconds:g} s to {doing} the PDF (document_seconds)"
            raise InvalidRequest(self._field, cause) from None


def _is_cut_off(data: bytes) -> bool:
    """pdfium would show what it can find in such a file. Padding after the end, as some servers add, does no harm."""
    end = data.rfind(b"%%EOF")
    return end < 0 or bool(_UNFINISHED.search(data[end + len(b"%%EOF") :][:4096]))


def _fitted(width: float, height: float, longest_side: int) -> Size:
    scale = longest_side / max(width, height)
    return max(round(width * scale), 1), max(round(height * scale), 1)
