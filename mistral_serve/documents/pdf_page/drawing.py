"""A page's pixels, with its stamps and form fields."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw


@contextlib.contextmanager
def form_fields(page: Any) -> Iterator[Any]:
    """What draws them. pypdfium2 sets it up only if the document lists its fields, and merging loses that list."""
    callbacks = raw.FPDF_FORMFILLINFO(version=2)
    fields = raw.FPDFDOC_InitFormFillEnvironment(page.pdf, callbacks)
    raw.FORM_OnAfterLoadPage(page, fields)
    try:
        yield fields
    finally:
        raw.FORM_OnBeforeClosePage(page, fields)
        raw.FPDFDOC_ExitFormFillEnvironment(fields)


def draw(page: Any, fields: Any, width: int, height: int, layout: int = raw.FPDFBitmap_BGRx) -> bytes:
    """On white. Not by `page.render`, which takes a scale and may round to one pixel more."""
    with contextlib.closing(pdfium.PdfBitmap.new_native(width, height, layout)) as bitmap:
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
        placing = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT
        raw.FPDF_RenderPageBitmap(*placing)
        if fields:
            raw.FPDF_FFLDraw(fields, *placing)
        return bytes(bitmap.buffer)
