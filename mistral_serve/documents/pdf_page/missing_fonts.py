"""A PDF may count on a font that its reader has and this machine lacks, as many in Chinese do. Such text is seen."""

import ctypes
import math
from typing import Any

from pypdfium2 import raw

from mistral_serve.documents.pdf_page.glyphs import Glyph
from mistral_serve.documents.pdf_page.objects import PageObject


def stand_in_for_a_missing_font(text: PageObject, glyphs: list[Glyph]) -> None:
    """Fill the text's place with letters that can be drawn, which show or not as it would."""
    font = raw.FPDFTextObj_GetFont(text.handle)
    rare = {glyph.text[0] for glyph in glyphs if not glyph.text.isascii()}
    if raw.FPDFFont_GetIsEmbedded(font) or all(raw.FPDFFont_GetGlyphPath(font, ord(each), 1) for each in rare):
        return
    length = _length(text.handle)
    _fill(text.handle, 10)
    if ten := _length(text.handle):
        _fill(text.handle, math.ceil(min(1000, 10 * length / ten)))
    for glyph in glyphs:
        cos, sin = math.cos(math.radians(glyph.angle)), math.sin(math.radians(glyph.angle))
        x, y = glyph.x + glyph.width * cos - glyph.size / 2 * sin, glyph.y + glyph.width * sin + glyph.size / 2 * cos
        glyph.ink = min(glyph.x, x), min(glyph.y, y), max(glyph.x, x), max(glyph.y, y)


def _fill(handle: Any, count: int) -> None:
    letters = ("M" * max(count, 1) + "\0").encode("utf-16-le")
    raw.FPDFText_SetText(handle, ctypes.cast(ctypes.create_string_buffer(letters), raw.FPDF_WIDESTRING))


def _length(handle: Any) -> float:
    left, bottom, right, top = sides = [ctypes.c_float() for _ in range(4)]
    raw.FPDFPageObj_GetBounds(handle, *sides)
    return max(right.value - left.value, top.value - bottom.value)
