"""What a worker process does with a PDF. Only this and `pdf_page` import pdfium."""

import contextlib
import io
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from mistral_serve.documents.pdf_page import drawing
from mistral_serve.documents.pdf_page.text import page_text
from mistral_serve.documents.refusal import Refused
from mistral_serve.documents.worker import Answer


def count(data: bytes) -> Answer:
    document = _opened(data)
    _check_count(document, data)
    _check_for_portfolio(document)
    return len(document), b""


def describe(data: bytes, number: int, max_pixels: int) -> Answer:
    """The page's width and height as it is shown, and its text."""
    with _page(data, number) as page:
        size = page.get_size()
        if not all(0 < side < math.inf for side in size) or _lost_its_content(page.pdf, page):
            raise _damaged(number)
        _check_pictures(page, number, max_pixels)
        return (*size, page_text(page, number - 1)), b""


def draw(data: bytes, number: int, width: int, height: int) -> Answer:
    with _page(data, number) as page, drawing.form_fields(page) as fields:
        return None, drawing.draw(page, fields, width, height)


def stored_text(data: bytes, number: int) -> Answer:
    """None if the page has form fields that the document does not list."""
    with _page(data, number) as page:
        has_fields = any(kind == raw.FPDF_ANNOT_WIDGET for kind, _ in _annotations(page))
        unlisted = has_fields and page.pdf.get_formtype() == raw.FORMTYPE_NONE
        return None if unlisted else page.get_textpage().get_text_bounded(), b""


@lru_cache(1)  # opening it and finding a page take as long as the file is, so a job for each page must not repeat them
def _opened(data: bytes) -> Any:
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        causes = {
            raw.FPDF_ERR_PASSWORD: "the PDF is protected by a password; save a copy without one",
            raw.FPDF_ERR_SECURITY: "the PDF is locked by a certificate or by rights management; save an open copy",
        }
        raise Refused(causes.get(error.err_code, "the PDF is damaged, or has no pages")) from None
    if document.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its one page says "Please wait..."
        raise Refused("the PDF is a dynamic XFA form, which only Adobe's programs show; print it to a new PDF")
    return document


@contextlib.contextmanager
def _page(data: bytes, number: int) -> Iterator[Any]:
    """The next job finds the document as the file has it."""
    try:
        with contextlib.closing(_opened(data)[number - 1]) as page:
            if any(each != (raw.FPDF_ANNOT_LINK, False) for each in _annotations(page)):
                _opened.cache_clear()  # reading such annotations changes them
            rotation = page.get_rotation()
            yield page
            page.set_rotation(rotation)
    except pdfium.PdfiumError:
        raise _damaged(number) from None


def _annotations(page: Any) -> Iterator[tuple[int, bool]]:
    """The kind of each, and whether it has a look of its own."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        found = raw.FPDFAnnot_GetSubtype(annotation), bool(raw.FPDFAnnot_HasKey(annotation, b"AP"))
        raw.FPDFPage_CloseAnnot(annotation)
        yield found


def _damaged(number: int) -> Refused:
    return Refused(f"page {number} of the PDF is damaged or missing")


def _check_count(document: Any, data: bytes) -> None:
    """pdfium believes the count of pages that a file states, and drops the rest. It counts them only if that is 0."""
    uncounted = re.sub(rb"/Count\s+\d+", lambda count: b"/Count 0".ljust(len(count[0])), data)
    with contextlib.suppress(pdfium.PdfiumError), contextlib.closing(pdfium.PdfDocument(uncounted)) as whole:
        if len(whole) > len(document):
            raise Refused(f"the PDF is damaged: it has {len(whole):,} pages, and counts {len(document):,} of them")


def _check_for_portfolio(document: Any) -> None:
    """Its pages are only a cover. pdfium does not tell, but a copy that it saves has the catalog in plain text."""
    if not document.count_attachments():
        return
    document.save(file := io.BytesIO())
    copy = file.getvalue()
    root = re.findall(rb"/Root (\d+) ", copy[copy.rfind(b"trailer") :])
    catalogs = re.findall(rb"(?s)\n%b 0 obj(.*?)endobj" % root[0], copy) if root else []
    if any(re.search(rb"/Collection\b", catalog) for catalog in catalogs):
        raise Refused("the PDF is a portfolio, which shows only a cover; save the files in it, and send those")


def _lost_its_content(document: Any, page: Any) -> bool:
    """Many sound files have a wrong table of objects, which pdfium rebuilds. But a blank page in one is suspect."""
    blank = not raw.FPDFPage_CountObjects(page) and not raw.FPDFPage_GetAnnotCount(page)
    return blank and not raw.FPDF_DocumentHasValidCrossReferenceTable(document)


def _check_pictures(page: Any, number: int, max_pixels: int) -> None:
    """pdfium leaves out a picture that it has no memory for, and does not say so."""
    for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE], max_depth=64):
        width, height = picture.get_px_size()
        if width * height > max_pixels:
            raise Refused(
                f"page {number} of the PDF has a picture of {width:,} x {height:,} pixels, and the limit is "
                f"{max_pixels:,} (max_image_pixels)"
            )
