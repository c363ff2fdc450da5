"""A PDF's pages: the text of each, and its pixels as a viewer shows them."""

import math
import re
import zlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from PIL import Image

from mistral_serve.documents.document import Page, Pixels, Reader, Size
from mistral_serve.documents.limits import Refused
from mistral_serve.documents.pdf_process import TooSlow, run_job
from mistral_serve.documents.readers.picture import Picture
from mistral_serve.documents.readers.tiff import Tiff
from mistral_serve.runtime.workers import TEXT_WORKERS, Workers

# An ordinary job takes a tenth of this. One that takes longer starts again in the slow lane, where only its like wait.
QUICK_SECONDS = 2.0

_READERS = Workers("pdf-readers", {QUICK_SECONDS: 2, math.inf: 1})
_PAINTER = Workers("pdf-painter", {math.inf: 1})  # for the page that is about to run, which waits behind no check

# Viewers take a PDF with up to 1,024 bytes before it, such as a server's noise or a Mac's header.
_START = re.compile(rb"(?s).{0,1024}%PDF-")
# These may hold a PDF, and more: ZIP, RAR, 7z, gzip, old Office files, and tar.
_ARCHIVE = re.compile(rb"(?s)PK\x03\x04|Rar!|7z\xbc\xaf|\x1f\x8b|\xd0\xcf\x11\xe0|.{257}ustar")
# An object, or the rest of one. After the last end mark, it shows that more was meant to follow.
_UNFINISHED = re.compile(rb"\A\s*\d+(\s+\d+)?(\s+ob?)?\s*\Z|\d\s+obj\b|endstream|endobj")


@dataclass(eq=False)
class Pdf(Reader):
    _slow_pages: dict[int, bytes] = field(default_factory=dict)  # their pixels, compressed

    @staticmethod
    def recognizes(data: bytes) -> bool:
        is_other = _ARCHIVE.match(data) or Picture.recognizes(data) or Tiff.recognizes(data)
        return data.startswith(b"%PDF-") or bool(_START.match(data) and not is_other)

    async def count(self) -> int:
        if await TEXT_WORKERS.run(len(self.data), _is_cut_off, self.data):
            raise Refused("the PDF is cut off, so pages or later changes may be missing; get the whole file")
        return await self._read("count")

    async def pages(self, numbers: list[int]) -> list[Page]:
        pages = []
        for number in numbers:  # a job each, since a page is drawn to find its text
            width, height, text = await self._read("describe", number, self.limits.settings.max_image_pixels)
            self.limits.add_bytes(len(text))
            scale = self.limits.longest_side / max(width, height)
            size = max(round(width * scale), 1), max(round(height * scale), 1)
            pixels = Pixels(size, partial(self._decode, number, size), partial(self._check, number, size))
            pages.append(Page(text, pixels))
        return pages

    async def _check(self, number: int, size: Size) -> None:
        """Draw the page once. Only a slow one is kept, since drawing it again would hold up everyone's pictures."""
        try:
            await self._run_quickly("draw", number, *size)
        except TooSlow:
            packed = await _READERS.run(math.inf, lambda: zlib.compress(self._run("draw", number, *size)[1], 1))
            self.limits.add_bytes(len(packed))
            self._slow_pages[number] = packed

    def _decode(self, number: int, size: Size) -> Image.Image:
        packed = self._slow_pages.get(number)
        pixels = zlib.decompress(packed) if packed else _PAINTER.submit(0, self._run, "draw", number, *size).result()[1]
        return Image.frombytes("RGB", size, pixels, "raw", "BGRX")

    async def _read(self, task: str, *arguments: Any) -> Any:
        try:
            result, _ = await self._run_quickly(task, *arguments)
        except TooSlow:
            result, _ = await _READERS.run(math.inf, self._run, task, *arguments)
        return result

    async def _run_quickly(self, task: str, *arguments: Any) -> tuple[Any, bytes]:
        seconds = min(QUICK_SECONDS, self.limits.settings.document_seconds)
        return await _READERS.run(0, run_job, task, self.data, arguments, seconds)

    def _run(self, task: str, *arguments: Any) -> tuple[Any, bytes]:
        seconds = self.limits.settings.document_seconds
        try:
            return run_job(task, self.data, arguments, seconds)
        except TooSlow:
            doing = "open" if task == "count" else f"draw page {arguments[0]} of"
            raise Refused(f"it takes more than {seconds:g} s to {doing} the PDF (document_seconds)") from None


def _is_cut_off(data: bytes) -> bool:
    """pdfium would show what it can find in such a file. Padding after the end, as some servers add, does no harm."""
    end = data.rfind(b"%%EOF")
    return end < 0 or bool(_UNFINISHED.search(data[end + len(b"%%EOF") :][:4096]))
