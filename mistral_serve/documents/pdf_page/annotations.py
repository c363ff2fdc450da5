"""What was typed into a form or stamped on a page."""

import bisect
import contextlib
import math
from collections import defaultdict
from itertools import product
from typing import Any

from pypdfium2 import raw

from mistral_serve.documents.pdf_page.glyphs import Glyph
from mistral_serve.documents.pdf_page.objects import Box, texts_and_pictures, top_level
from mistral_serve.documents.pdf_page.visibility import seen_glyphs


def annotations_glyphs(page: Any, index: int, first: int) -> list[Glyph]:
    """Flattening adds them to the page, as one last object. Their objects are counted from `first`."""
    boxes = _keep_shown(page)
    if not boxes:
        return []
    page.set_mediabox(*page.get_bbox())  # flattening loses one that is inherited
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) != raw.FLATTEN_SUCCESS:
        return []
    with contextlib.closing(page.pdf[index]) as flat:  # the change shows only once the page is loaded again
        objects = top_level(flat)
        for each in texts_and_pictures(objects[:-1]):
            raw.FPDFPageObj_SetIsActive(each.handle, not each.is_text)
        added = [each for each in objects[-1:] if raw.FPDFPageObj_GetType(each) == raw.FPDF_PAGEOBJ_FORM]
        glyphs = seen_glyphs(flat, None, list(texts_and_pictures(added)))
    for glyph in glyphs:
        x, y = (glyph.ink[0] + glyph.ink[2]) / 2, (glyph.ink[1] + glyph.ink[3]) / 2
        glyph.field = next((box for box in boxes if box[0] <= x <= box[2] and box[1] <= y <= box[3]), glyph.ink)
        glyph.drawn, glyph.word = first + glyph.drawn, -1 - glyph.word
    return glyphs


def level_with_labels(glyphs: list[Glyph]) -> None:
    """A value may stand at the top of a tall field, and its label at the bottom. The glyphs are upright."""
    fields = defaultdict(list)
    for glyph in glyphs:
        if glyph.field:
            fields[glyph.field].append(glyph)
    printed = sorted((glyph for glyph in glyphs if not glyph.field), key=lambda glyph: glyph.base)
    bases = [glyph.base for glyph in printed]
    for box, value in fields.items():
        left, bottom, right, top = _upright(box, value[0])
        beside = printed[bisect.bisect(bases, bottom - 1) : bisect.bisect(bases, top - value[0].size / 2)]
        if not beside or any(left < glyph.left < right for glyph in beside):  # a label within the field is above it
            continue
        label = min(beside, key=lambda glyph: (glyph.left > left, abs(glyph.left - left)))
        lines = (glyph.base for glyph in beside if abs(glyph.left - label.left) < 3 * label.size)
        rise = min((base - value[0].base for base in lines), key=abs)
        if all(abs(glyph.base - value[0].base) < glyph.size / 2 for glyph in value):
            for glyph in value:
                glyph.base += rise


def _keep_shown(page: Any) -> list[Box]:
    """Their boxes. The others are removed, since flattening heeds neither layers nor what is only for printing."""
    boxes, box = [], raw.FS_RECTF()
    for number in reversed(range(raw.FPDFPage_GetAnnotCount(page))):
        annotation = raw.FPDFPage_GetAnnot(page, number)
        only_printed = raw.FPDFAnnot_GetFlags(annotation) & raw.FPDF_ANNOT_FLAG_NOVIEW
        has_look, has_layer = (raw.FPDFAnnot_HasKey(annotation, key) for key in (b"AP", b"OC"))
        raw.FPDFAnnot_GetRect(annotation, box)
        raw.FPDFPage_CloseAnnot(annotation)
        if has_look and not has_layer and not only_printed:
            (left, right), (bottom, top) = sorted([box.left, box.right]), sorted([box.bottom, box.top])
            boxes.append((left, bottom, right, top))
        else:
            raw.FPDFPage_RemoveAnnot(page, number)
    return boxes


def _upright(box: Box, glyph: Glyph) -> Box:
    """Turned as the glyph was."""
    cos, sin = math.cos(math.radians(glyph.angle)), math.sin(math.radians(glyph.angle))
    corners = [(x - glyph.x, y - glyph.y) for x, y in product(box[::2], box[1::2])]
    across = [glyph.left + x * cos + y * sin for x, y in corners]
    up = [glyph.base + y * cos - x * sin for x, y in corners]
    return min(across), min(up), max(across), max(up)
