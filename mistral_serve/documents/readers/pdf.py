"""A PDF's pages: the text of each, and its pixels as a viewer shows them."""

import math
import re
import zlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from PIL import Image

from mistral_serve.documents.document import Page, Pixels, Size
from mistral_serve.documents.limits import Refused
from mistral_serve.documents.readers.lanes import BRIEF, SLOW, InLanes
from mistral_serve.documents.readers.picture import Picture
from mistral_serve.documents.readers.tiff import Tiff
from mistral_serve.runtime.workers import TEXT_WORKERS, Workers

_PAINTER = Workers("pdf-painter", {math.inf: 1})  # for the page that is about to run, which waits behind no check

# Viewers take a PDF with up to 1,024 bytes before it, such as a server's noise or a Mac's header.
_START = re.compile(rb"(?s).{0,1024}%PDF-")
# These may hold a PDF, and more: ZIP, RAR, 7z, gzip, old Office files, and tar.
_ARCHIVE = re.compile(rb"(?s)PK\x03\x04|Rar!|7z\xbc\xaf|\x1f\x8b|\xd0\xcf\x11\xe0|.{257}ustar")
# An object, or the rest of one. After the last end mark, it shows that more was meant to follow.
_UNFINISHED = re.compile(rb"\A\s*\d+(\s+\d+)?(\s+ob?)?\s*\Z|\d\s+obj\b|endstream|endobj")


@dataclass(eq=False)
class Pdf(InLanes):
    _slow_pages: dict[int, bytes] = field(default_factory=dict)  # their pixels, compressed

    @staticmethod
    def recognizes(data: bytes) -> bool:
        is_other = _ARCHIVE.match(data) or Picture.recognizes(data) or Tiff.recognizes(data)
        return data.startswith(b"%PDF-") or bool(_START.match(data) and not is_other)

    async def count(self) -> int:
        if "count" not in self.notes:
            if await TEXT_WORKERS.run(len(self.data), _is_cut_off, self.data):
                raise Refused("the PDF is cut off, so pages or later changes may be missing; get the whole file")
            self.notes["count"], _ = await self._answer("open the PDF", "pdf_tasks:count")
        return self.notes["count"]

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

    async def stored_text(self, number: int) -> str | None:
        """As pdfium gives it, seen or not. A batch job tells by it whether an old answer had the same text."""
        return await self._read("stored_text", number)

    async def _check(self, number: int, size: Size) -> None:
        """Draw the page once. Only a slow one is kept, since drawing it again would hold up everyone's pictures."""

        def draw(lane: int) -> tuple[int, bytes]:
            pixels = self._draw(lane, number, size)
            return lane, b"" if lane == BRIEF else zlib.compress(pixels, 1)

        lane, packed = await self._in_a_lane(draw)
        if lane == SLOW or (packed and self.limits.has_room(len(packed))):
            self.limits.add_bytes(len(packed))
            self._slow_pages[number] = packed

    def _decode(self, number: int, size: Size) -> Image.Image:
        if packed := self._slow_pages.get(number):
            pixels = zlib.decompress(packed)
        else:
            pixels = _PAINTER.submit(0, self._draw, SLOW, number, size).result()
        return Image.frombytes("RGB", size, pixels, "raw", "BGRX")

    def _draw(self, lane: int, number: int, size: Size) -> bytes:
        return self._run(lane, f"draw page {number} of the PDF", "pdf_tasks:draw", number, *size)[1]

    async def _read(self, task: str, number: int, *arguments: Any) -> Any:
        return (await self._answer(f"draw page {number} of the PDF", f"pdf_tasks:{task}", number, *arguments))[0]


def _is_cut_off(data: bytes) -> bool:
    """pdfium would show what it can find in such a file. Padding after the end, as some servers add, does no harm."""
    end = data.rfind(b"%%EOF")
    return end < 0 or bool(_UNFINISHED.search(data[end + len(b"%%EOF") :][:4096]))
