"""Which characters a reader sees. The page is drawn with and without them, so it does not matter what hides one.

Texts that overlap, such as a covered total and the one typed over it, go on different sheets, and each is drawn alone.
"""

import math
from itertools import groupby
from typing import Any

from PIL import Image, ImageChops
from pypdfium2 import raw

from mistral_serve.documents.pdf_page.drawing import draw
from mistral_serve.documents.pdf_page.glyphs import Glyph, read_glyphs
from mistral_serve.documents.pdf_page.missing_fonts import stand_in_for_a_missing_font
from mistral_serve.documents.pdf_page.objects import Box, PageObject

SIDE = 1540  # pixels of the page's longer side
SHEETS = 8  # text that lies under as many others counts as hidden
FAINTEST = 16  # of 255 shades, between a word and its ground
SMALLEST = 1.5  # points


def seen_glyphs(page: Any, fields: Any, objects: list[PageObject]) -> list[Glyph]:
    """Of a page that is not rotated. It is not fit to be drawn afterwards."""
    texts = [each for each in objects if each.is_text]
    if not texts:
        return []
    view = _View(page, fields)
    _deal_to_sheets(texts, view)
    glyphs = read_glyphs(page, objects)
    for drawn, run in groupby(glyphs, lambda glyph: glyph.drawn):
        stand_in_for_a_missing_font(objects[drawn], list(run))
    ground = view.showing(texts, sheet=None)
    painted = {each.sheet for each in texts if each.sheet < SHEETS and not _is_unpainted(each)}
    changes = {sheet: ImageChops.difference(ground, view.showing(texts, sheet)) for sheet in painted}

    pictures = [(drawn, each.box) for drawn, each in enumerate(objects) if not each.is_text]
    seen: list[Glyph] = []
    for (drawn, _), group in groupby(glyphs, lambda glyph: (glyph.drawn, glyph.word)):
        word, change = list(group), changes.get(objects[drawn].sheet)
        if word[0].size < min(SMALLEST, 3 / view.scale):
            continue
        strengths = [view.shades(change, glyph.ink)[1] for glyph in word] if change else [0]
        if max(strengths) >= FAINTEST:  # not asked of each glyph, since a small decimal point is faint
            # One that is hidden between two others stays, or a field that clips a point would make a number larger.
            around = zip(word, [0, *strengths], strengths, [*strengths[1:], 0], strict=False)
            seen += (glyph for glyph, before, own, after in around if own or (before and after))
        elif _tells_of_a_scan(word, objects[drawn], pictures, view, ground):
            seen += word
    return seen


class _View:
    """The page in shades of gray."""

    def __init__(self, page: Any, fields: Any) -> None:
        self._page, self._fields = page, fields
        self._left, bottom, right, self._top = page.get_bbox()
        width, height = right - self._left, self._top - bottom
        self.area = width * height
        self.scale = SIDE / max(width, height)
        self.size = max(round(width * self.scale), 1), max(round(height * self.scale), 1)
        self._across, self._down = self.size[0] / width, self.size[1] / height

    def showing(self, texts: list[PageObject], sheet: int | None) -> Image.Image:
        for each in texts:
            raw.FPDFPageObj_SetIsActive(each.handle, each.sheet == sheet)
        return Image.frombytes("L", self.size, draw(self._page, self._fields, *self.size, raw.FPDFBitmap_Gray))

    def pixels(self, box: Box) -> tuple[int, int, int, int]:
        left, right = _span((box[0] - self._left) * self._across, (box[2] - self._left) * self._across, self.size[0])
        top, bottom = _span((self._top - box[3]) * self._down, (self._top - box[1]) * self._down, self.size[1])
        return left, top, right, bottom

    def shades(self, picture: Image.Image, box: Box) -> Any:
        """The darkest and the lightest."""
        return picture.crop(self.pixels(box)).getextrema() or (0, 0)


def _span(start: float, end: float, limit: int) -> tuple[int, int]:
    if end - start < 3:  # glyphs snap to pixels, and so a thin one may leave its box
        start, end = start - 1, end + 1
    return math.floor(max(0, min(start, limit))), math.ceil(max(0, min(end, limit)))


def _deal_to_sheets(texts: list[PageObject], view: _View) -> None:
    taken: list[Image.Image] = []
    for each in reversed(texts):
        left, top, right, bottom = box = view.pixels(each.box)
        inner = (left + 1, top + 1, right - 1, bottom - 1) if min(right - left, bottom - top) > 2 else box
        free = (sheet for sheet, mask in enumerate(taken) if not mask.crop(inner).getbbox())
        each.sheet = next(free, len(taken))
        if each.sheet < SHEETS:
            if each.sheet == len(taken):
                taken.append(Image.new("1", view.size))
            taken[each.sheet].paste(1, inner)


def _is_unpainted(text: PageObject) -> bool:
    return bool(raw.FPDFTextObj_GetTextRenderMode(text.handle) == raw.FPDF_TEXTRENDERMODE_INVISIBLE)


def _tells_of_a_scan(
    word: list[Glyph], text: PageObject, pictures: list[tuple[int, Box]], view: _View, ground: Image.Image
) -> bool:
    """OCR puts each word where a picture shows it: unpainted, or behind a picture that fills the page."""
    first, last = word[0], word[-1]
    x, y = (first.ink[0] + last.ink[2]) / 2, (first.ink[1] + last.ink[3]) / 2
    if not any(
        _is_unpainted(text) or (drawn > first.drawn and (right - left) * (top - bottom) > view.area / 2)
        for drawn, (left, bottom, right, top) in pictures
        if left <= x <= right and bottom <= y <= top
    ):
        return False
    reach = first.size / 2 + max(abs(last.x - first.x), abs(last.y - first.y)) / 2
    darkest, lightest = view.shades(ground, (x - reach, y - first.size / 2, x + reach, y + first.size / 2))
    return bool(lightest - darkest >= 2 * FAINTEST)
