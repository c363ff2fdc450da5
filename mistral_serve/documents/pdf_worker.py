"""The program that reads PDFs, in a process of its own. Only it and `pdf_page` import pdfium.

It answers one job at a time, from stdin to stdout. A job and an answer are each a line of JSON, and then `bytes` bytes.
It imports nothing else of this package, so that it starts quickly.
"""

import contextlib
import io
import json
import math
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from mistral_serve.documents.pdf_page.drawing import draw, form_fields
from mistral_serve.documents.pdf_page.text import page_text

Answer = tuple[Any, bytes]


class Unreadable(Exception):
    """Why the PDF is refused."""


def serve(memory: int) -> None:
    for kind, limit in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, memory):
        with contextlib.suppress(ValueError):  # not every system has each limit
            resource.setrlimit(kind, (limit, limit))
    # Left to its default, an alarm ends the process even in the middle of pdfium, and even if the parent has died.
    for alarm in signal.SIGALRM, signal.SIGPROF:
        signal.signal(alarm, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [alarm])
    jobs, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that a library prints is taken for an answer

    while line := jobs.readline():
        job = json.loads(line)
        if job["bytes"] is not None:  # or it is for the last job's file
            data = jobs.read(job["bytes"])
        _set_alarms(job["seconds"], job["cpu_seconds"])
        answer, pixels = _answer(job["task"], data, job["arguments"])
        _set_alarms(0, 0)
        answers.write(json.dumps({**answer, "bytes": len(pixels)}).encode() + b"\n")
        answers.write(pixels)
        answers.flush()
        del pixels


def _set_alarms(seconds: float, cpu_seconds: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, min(seconds, 1e6))  # it takes no infinity
    signal.setitimer(signal.ITIMER_PROF, min(cpu_seconds, 1e6))


def _answer(task: str, data: bytes, arguments: list[Any]) -> tuple[dict[str, Any], bytes]:
    try:
        with _opened(data) as document:
            if task == "count":
                _check_count(document, data)
                _check_for_portfolio(document)
            result, pixels = _TASKS[task](document, *arguments)
    except Unreadable as cause:
        return {"refusal": str(cause)}, b""
    except MemoryError:
        os.abort()  # as pdfium does
    return {"result": result}, pixels


def _stored_text(document: Any, number: int) -> Answer:
    with _page(document, number) as page:
        return page.get_textpage().get_text_bounded(), b""


def _count(document: Any) -> Answer:
    return len(document), b""


def _describe(document: Any, number: int, max_pixels: int) -> Answer:
    """The page's width and height as it is shown, and its text."""
    with _page(document, number) as page:
        size = page.get_size()
        if not all(0 < side < math.inf for side in size) or _lost_its_content(document, page):
            raise _damaged(number)
        _check_pictures(page, number, max_pixels)
        return (*size, page_text(page, number - 1)), b""


def _draw(document: Any, number: int, width: int, height: int) -> Answer:
    with _page(document, number) as page, form_fields(page) as fields:
        return None, draw(page, fields, width, height)


_TASKS: dict[str, Any] = {"count": _count, "describe": _describe, "draw": _draw, "stored_text": _stored_text}


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        causes = {
            raw.FPDF_ERR_PASSWORD: "the PDF is protected by a password; save a copy without one",
            raw.FPDF_ERR_SECURITY: "the PDF is locked by a certificate or by rights management; save an open copy",
        }
        raise Unreadable(causes.get(error.err_code, "the PDF is damaged, or has no pages")) from None
    with contextlib.closing(document):
        if document.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its one page says "Please wait..."
            raise Unreadable("the PDF is a dynamic XFA form, which only Adobe's programs show; print it to a new PDF")
        yield document


@contextlib.contextmanager
def _page(document: Any, number: int) -> Iterator[Any]:
    try:
        with contextlib.closing(document[number - 1]) as page:
            yield page
    except pdfium.PdfiumError:
        raise _damaged(number) from None


def _damaged(number: int) -> Unreadable:
    return Unreadable(f"page {number} of the PDF is damaged or missing")


def _check_count(document: Any, data: bytes) -> None:
    """pdfium believes the count of pages that a file states, and drops the rest. It counts them only if that is 0."""
    uncounted = re.sub(rb"/Count\s+\d+", lambda count: b"/Count 0".ljust(len(count[0])), data)
    with contextlib.suppress(pdfium.PdfiumError), contextlib.closing(pdfium.PdfDocument(uncounted)) as whole:
        if len(whole) > len(document):
            raise Unreadable(f"the PDF is damaged: it has {len(whole):,} pages, and counts {len(document):,} of them")


def _check_for_portfolio(document: Any) -> None:
    """Its pages are only a cover. pdfium does not tell, but a copy that it saves has the catalog in plain text."""
    if not document.count_attachments():
        return
    document.save(file := io.BytesIO())
    copy = file.getvalue()
    root = re.findall(rb"/Root (\d+) ", copy[copy.rfind(b"trailer") :])
    catalogs = re.findall(rb"(?s)\n%b 0 obj(.*?)endobj" % root[0], copy) if root else []
    if any(re.search(rb"/Collection\b", catalog) for catalog in catalogs):
        raise Unreadable("the PDF is a portfolio, which shows only a cover; save the files in it, and send those")


def _lost_its_content(document: Any, page: Any) -> bool:
    """Many sound files have a wrong table of objects, which pdfium rebuilds. But a blank page in one is suspect."""
    blank = not raw.FPDFPage_CountObjects(page) and not raw.FPDFPage_GetAnnotCount(page)
    return blank and not raw.FPDF_DocumentHasValidCrossReferenceTable(document)


def _check_pictures(page: Any, number: int, max_pixels: int) -> None:
    """pdfium leaves out a picture that it has no memory for, and does not say so."""
    for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE], max_depth=64):
        width, height = picture.get_px_size()
        if width * height > max_pixels:
            raise Unreadable(
                f"page {number} of the PDF has a picture of {width:,} x {height:,} pixels, and the limit is "
                f"{max_pixels:,} (max_image_pixels)"
            )
