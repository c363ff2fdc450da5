"""The texts and pictures that a page is made of, in the order in which they are drawn."""

import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from pypdfium2 import PdfMatrix, raw

Box = tuple[float, float, float, float]  # left, bottom, right, top


@dataclass(eq=False)
class PageObject:
    handle: Any
    is_text: bool
    box: Box  # on the page
    to_page: Any  # the matrix of the groups that it is in
    sheet: int = 0  # of a text. No two on one sheet overlap


def top_level(page: Any) -> list[Any]:
    return [raw.FPDFPage_GetObject(page, index) for index in range(raw.FPDFPage_CountObjects(page))]


def texts_and_pictures(handles: Iterable[Any], to_page: Any = None) -> Iterator[PageObject]:
    to_page = to_page or PdfMatrix()
    sides, matrix = [ctypes.c_float() for _ in range(4)], raw.FS_MATRIX()
    for handle in handles:
        kind = raw.FPDFPageObj_GetType(handle)
        if kind == raw.FPDF_PAGEOBJ_FORM:
            raw.FPDFPageObj_GetMatrix(handle, matrix)
            inner = (raw.FPDFFormObj_GetObject(handle, index) for index in range(raw.FPDFFormObj_CountObjects(handle)))
            yield from texts_and_pictures(inner, PdfMatrix.from_raw(matrix).multiply(to_page))
        elif kind in (raw.FPDF_PAGEOBJ_TEXT, raw.FPDF_PAGEOBJ_IMAGE):
            raw.FPDFPageObj_GetBounds(handle, *sides)
            box = to_page.on_rect(*(side.value for side in sides))
            yield PageObject(handle, kind == raw.FPDF_PAGEOBJ_TEXT, box, to_page)
