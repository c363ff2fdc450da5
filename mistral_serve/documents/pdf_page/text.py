"""A page's text: what a reader sees on it, in reading order, with a line for each row and a tab between cells."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from mistral_serve.documents.pdf_page import scripts
from mistral_serve.documents.pdf_page.annotations import annotations_glyphs, level_with_labels
from mistral_serve.documents.pdf_page.cells import Row, cells_of, rows_of
from mistral_serve.documents.pdf_page.columns import blocks_of
from mistral_serve.documents.pdf_page.drawing import form_fields
from mistral_serve.documents.pdf_page.glyphs import UNKNOWN, Glyph
from mistral_serve.documents.pdf_page.objects import texts_and_pictures, top_level
from mistral_serve.documents.pdf_page.visibility import seen_glyphs


def page_text(page: Any, index: int) -> str:
    """It changes the page's rotation and its annotations, in the document too."""
    page.set_rotation(0)  # each direction of writing is turned upright later
    with form_fields(page) as fields:
        glyphs = seen_glyphs(page, fields, list(texts_and_pictures(top_level(page))))
    glyphs += annotations_glyphs(page, index, first=glyphs[-1].drawn + 1 if glyphs else 0)
    if 2 * sum(UNKNOWN in glyph.text for glyph in glyphs) > len(glyphs):
        return ""
    scripts.mend_leftward_ligatures(glyphs)
    scripts.turn_vertical_writing(glyphs)
    leftward = scripts.runs_leftward("".join(glyph.text for glyph in glyphs))
    lines: list[str] = []
    for upright in _by_direction(glyphs):
        level_with_labels(upright)
        for block in blocks_of(rows_of(cells_of(scripts.with_accents_joined(upright))), leftward):
            lines += _lines(block, leftward)
    return re.sub(f"{UNKNOWN}( ?{UNKNOWN})+", UNKNOWN, "\n".join(lines))


def _by_direction(glyphs: list[Glyph]) -> Iterator[list[Glyph]]:
    """The main text first, then such as a watermark or a note up the margin. A skewed scan's lines differ a little."""
    directions = defaultdict(list)
    for glyph in glyphs:
        directions[round(glyph.angle / 15) * 15 % 360].append(glyph)
    for rough, same in sorted(directions.items(), key=lambda item: -len(item[1])):
        angle = math.radians(rough + statistics.median(math.remainder(glyph.angle - rough, 360) for glyph in same))
        cos, sin = math.cos(angle), math.sin(angle)
        for glyph in same:
            glyph.left, glyph.base = glyph.x * cos + glyph.y * sin, glyph.y * cos - glyph.x * sin
            glyph.right = glyph.left + glyph.width
        yield same


def _lines(rows: list[Row], leftward: bool) -> Iterator[str]:
    """A row that fits under a fuller one keeps its empty cells, so that a credit is not taken for a debit."""
    heads: Row = []
    for row in rows:
        row = row[::-1] if leftward else row
        under = [
            [i for i, head in enumerate(heads) if head.left < cell.right and cell.left < head.right] for cell in row
        ]
        texts = {places[0]: cell.text for cell, places in zip(row, under, strict=True) if len(places) == 1}
        if len(texts) < len(row):
            texts = {place: cell.text for place, cell in enumerate(row)}
            heads = row if len(row) > 1 else heads
        yield "\t".join(texts.get(place, "") for place in range(max(texts) + 1))
