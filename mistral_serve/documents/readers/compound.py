"""Files with no fixed pages: Word, workbooks, text, web pages, mail and archives. `contents` reads them, in a worker.

A text with its pictures counts as a page. So does each sheet, and each page of a PDF or a picture that is enclosed.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from mistral_serve.documents import kinds
from mistral_serve.documents.document import PICTURE_MARK, Notes, Page, Pixels, Reader
from mistral_serve.documents.limits import Refused
from mistral_serve.documents.readers.lanes import InLanes
from mistral_serve.documents.readers.pdf import Pdf
from mistral_serve.documents.readers.picture import Picture
from mistral_serve.documents.readers.tiff import Tiff
from mistral_serve.schemas.json_text import mend_surrogates

PICTURED: list[type[Reader]] = [Pdf, Tiff, Picture]  # whose every page is a picture
_LOST = "[A picture in a format that cannot be shown]"


@dataclass
class _Piece:
    within: list[str]  # such as ['attachment "prices.xlsx"', 'sheet "May"']
    files: list[bytes]  # the pictures of a text, or else the one file that is enclosed
    text: str | None = None
    name: str = ""
    count: int = 1
    notes: Notes = field(default_factory=Notes)


class Compound(InLanes):
    @staticmethod
    def recognizes(data: bytes) -> bool:
        return isinstance(data, kinds.TextFile) or data.startswith(kinds.ZIP_STARTS)

    async def count(self) -> int:
        if "pieces" not in self.notes:
            pieces = await self._unpack()
            for piece in pieces:
                if reader := self._enclosed(piece):
                    with _naming(piece):
                        piece.count = await reader.count()
                elif piece.text is None:
                    piece.text, piece.files = _note_on_unread(piece), []
            if not any(piece.files or (piece.text or "").strip() for piece in pieces):
                raise Refused("the file shows no text and no picture")
            self.notes["pieces"] = pieces
        return sum(piece.count for piece in self.notes["pieces"])

    async def pages(self, numbers: list[int]) -> list[Page]:
        pages, before = [], 0
        for piece in self.notes["pieces"]:
            if own := [number - before for number in numbers if 0 < number - before <= piece.count]:
                with _naming(piece):
                    self.limits.add_bytes(len(piece.text or "") + sum(map(len, piece.files)))
                    pages += await self._pages_of(piece, own)
            before += piece.count
        return pages

    async def _unpack(self) -> list[_Piece]:
        settings = self.limits.settings
        limits = settings.max_image_bytes, settings.max_total_image_bytes, settings.max_images
        pieces, payload = await self._answer(
            "read the file", "contents.unpack:unpack", kinds.label_of(self.data), *limits
        )
        files = io.BytesIO(payload)
        return [_Piece(**piece | {"files": [*map(files.read, piece["files"])]}) for piece in pieces]

    def _enclosed(self, piece: _Piece) -> Reader | None:
        if piece.text is not None:
            return None
        [data] = piece.files
        return next((kind(data, self.limits, piece.notes) for kind in PICTURED if kind.recognizes(data)), None)

    async def _pages_of(self, piece: _Piece, numbers: list[int]) -> list[Page]:
        if reader := self._enclosed(piece):
            pages = zip(numbers, await reader.pages(numbers), strict=True)
            return [
                Page(
                    page.text, _named(page.pixels, piece), _heading(*piece.within, f"page {number}" * (piece.count > 1))
                )
                for number, page in pages
            ]
        figures = {}
        for number, data in enumerate(piece.files, start=1):
            if kind := next((kind for kind in (Tiff, Picture) if kind.recognizes(data)), None):
                self.limits.add_pages(1)
                [page] = await kind(data, self.limits).pages([1])
                figures[number] = _named(page.pixels, piece)
        lost = {
            f"[Picture {number}]" for number in range(1, len(piece.files) + 1) if number not in figures
        }  # such as EMF
        text = PICTURE_MARK.sub(lambda mark: _LOST if mark[0] in lost else mark[0], piece.text or "")
        return [Page(mend_surrogates(text), heading=_heading(*piece.within), figures=figures)]


def _note_on_unread(piece: _Piece) -> str:
    if not kinds.is_named_as_a_document(piece.name):
        return "(not a document, and not read)"
    with _naming(piece):
        raise Refused(kinds.why_unread(piece.name) or kinds.why_unknown(piece.files[0]))


def _heading(*steps: str) -> str:
    heading = ", ".join(filter(None, steps)) or "text of the file"
    return f"{heading[0].upper()}{heading[1:]}:"


def _named(pixels: Pixels | None, piece: _Piece) -> Pixels:
    """A fault that shows only in decoding names its attachment too."""
    assert pixels
    return replace(pixels, check=partial(_check, pixels, piece))


async def _check(pixels: Pixels, piece: _Piece) -> None:
    with _naming(piece):
        await pixels.check()


@contextmanager
def _naming(piece: _Piece) -> Iterator[None]:
    try:
        yield
    except Refused as cause:
        place = ", ".join(filter(None, piece.within))
        raise Refused(f"{place}: {cause}" if place else str(cause)) from None
