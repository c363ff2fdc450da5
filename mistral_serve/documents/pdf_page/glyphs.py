"""Each character of a page, with its place. pdfium's own order, lines and most of its spaces are left behind."""

import contextlib
import ctypes
import math
import statistics
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pypdfium2 import raw

from mistral_serve.documents.pdf_page.objects import Box, PageObject

UNKNOWN = "\N{REPLACEMENT CHARACTER}"
_HYPHEN_AT_LINE_END = 0x02
_SHEET_DISTANCE = 5000.0


@dataclass(slots=True, eq=False)
class Glyph:
    text: str  # a ligature has several letters
    drawn: int  # the index of its object
    word: int  # it differs where pdfium finds a space
    after_space: bool  # one that is in the file, and not only a gap
    ink: Box
    x: float  # where it starts on its baseline
    y: float
    angle: float  # of its baseline, in degrees
    width: float
    size: float  # its em, in which all distances are judged
    is_ligature: bool = False
    field: Box | None = None  # of the annotation that it is in
    left: float = 0  # these three once the page is turned so that it is upright
    right: float = 0
    base: float = 0


def read_glyphs(page: Any, objects: list[PageObject]) -> list[Glyph]:
    """In the order of their objects."""
    # pdfium drops a character that lies on its like, even on a hidden one. So each sheet is moved away from the others.
    _move_sheets(objects, _SHEET_DISTANCE)
    with contextlib.closing(page.get_textpage()) as text_page:
        glyphs = sorted(_glyphs(text_page.raw, objects), key=lambda glyph: glyph.drawn)
    _move_sheets(objects, -_SHEET_DISTANCE)
    _mend_sizes(glyphs, objects)
    for glyph in glyphs:
        if len(glyph.text) > 4 + 6 * glyph.width / glyph.size:  # a file may claim that a dot stands for a sentence
            glyph.text = UNKNOWN
        if not glyph.text.isascii():  # pdfium gives an emoji in two halves
            glyph.text = glyph.text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return glyphs


def _move_sheets(objects: list[PageObject], distance: float) -> None:
    for each in objects:
        if each.sheet:
            raw.FPDFPageObj_Transform(each.handle, 1, 0, 0, 1, 0, each.sheet * distance)


def _glyphs(text_page: Any, objects: list[PageObject]) -> Iterator[Glyph]:
    indexes = {_address(each.handle): index for index, each in enumerate(objects)}
    x, y, left, right, bottom, top = (ctypes.c_double() for _ in range(6))
    cell, matrix = raw.FS_RECTF(), raw.FS_MATRIX()
    word, after_space, last = 0, False, None
    for index in range(raw.FPDFText_CountChars(text_page)):
        text = _character(text_page, index)
        if text.isspace():
            word += text not in "\r\n"
            after_space |= not raw.FPDFText_IsGenerated(text_page, index)
            continue
        drawn = indexes.get(_address(raw.FPDFText_GetTextObject(text_page, index)))
        if not text or drawn is None:
            continue
        if not last or last.drawn != drawn:
            raw.FPDFText_GetMatrix(text_page, index, matrix)
            font_size = raw.FPDFText_GetFontSize(text_page, index)  # a negative one turns the text over
            a, b, c, d = (font_size * value for value in (matrix.a, matrix.b, matrix.c, matrix.d))
            if not 0 < abs(area := a * d - b * c) < math.inf:
                continue
            angle, size = math.degrees(math.atan2(b, a)), abs(area) / math.hypot(a, b)
            moved = objects[drawn].sheet * _SHEET_DISTANCE
            dx, dy = objects[drawn].to_page.c * moved, objects[drawn].to_page.d * moved
        raw.FPDFText_GetCharOrigin(text_page, index, x, y)
        raw.FPDFText_GetCharBox(text_page, index, left, right, bottom, top)
        raw.FPDFText_GetLooseCharBox(text_page, index, cell)
        # The boxes of slanted or turned text are too large, but their middles are right.
        across, up = cell.left + cell.right - 2 * x.value, cell.bottom + cell.top - 2 * y.value
        width = max((across * d - up * c) / math.copysign(size, area), 0)
        ink = left.value - dx, bottom.value - dy, right.value - dx, top.value - dy
        glyph = Glyph(text, drawn, word, after_space, ink, x.value - dx, y.value - dy, angle, width, size)
        if last and (last.drawn, last.x, last.y) == (drawn, glyph.x, glyph.y):
            _extend(last, glyph)
        elif math.isfinite(width + sum(ink)):
            yield (last := glyph)
        after_space = False


def _character(text_page: Any, index: int) -> str:
    """Where a font has no map to Unicode, pdfium gives the glyph's number as if it were a letter."""
    code = raw.FPDFText_GetUnicode(text_page, index)
    if code > 0x10FFFF or raw.FPDFText_HasUnicodeMapError(text_page, index):
        return UNKNOWN
    if code in (_HYPHEN_AT_LINE_END, 0xAD):
        return "-"
    if 0xE0000 <= code < 0xE0080:  # tags, which are letters that nothing shows
        return ""
    text = chr(code)
    return UNKNOWN if unicodedata.category(text) in ("Cc", "Co") and not text.isspace() else text


def _extend(glyph: Glyph, more: Glyph) -> None:
    """A ligature's letters each have its box. Those of a text that is stated in a glyph's place share the box out."""
    glyph.is_ligature = glyph.ink == more.ink
    glyph.text += " " * (more.word != glyph.word) + more.text
    glyph.word = more.word
    if not glyph.is_ligature:
        lefts, bottoms, rights, tops = zip(glyph.ink, more.ink, strict=True)
        glyph.ink = left, bottom, right, top = min(lefts), min(bottoms), max(rights), max(tops)
        cos, sin = math.cos(math.radians(glyph.angle)), math.sin(math.radians(glyph.angle))
        glyph.width = max((left + right - 2 * glyph.x) * cos + (bottom + top - 2 * glyph.y) * sin, glyph.width)


def _mend_sizes(glyphs: list[Glyph], objects: list[PageObject]) -> None:
    """A font that the PDF itself draws, as old TeX's, has units of its own, so its stated size says nothing."""
    fonts = [each.is_text and _address(raw.FPDFTextObj_GetFont(each.handle)) for each in objects]
    by_font = defaultdict(list)
    for glyph in glyphs:
        by_font[fonts[glyph.drawn]].append(glyph)
    for same in by_font.values():
        height = statistics.median(min(g.ink[3] - g.ink[1], 3 * (g.ink[2] - g.ink[0])) / g.size for g in same)
        if height > 3:
            for glyph in same:
                glyph.size *= height / 0.55


def _address(handle: Any) -> int:
    return ctypes.addressof(handle.contents) if handle else 0
