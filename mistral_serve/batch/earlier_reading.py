"""Which answers of `reading` 1 were made from something else than what the same bytes give the model today.

That reading gave pdfium's own text of a page, drew no form field that the document does not list, put white behind
whatever is clear, stretched only a standard fax, and took a deep TIFF for 16 bits with zero as black.
"""

import io
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, ImageSequence, ImageStat
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, X_RESOLUTION, Y_RESOLUTION

from mistral_serve.batch.prompts import Question
from mistral_serve.documents.data_urls import is_data_url, read_data_url
from mistral_serve.documents.limits import Limits, Refused
from mistral_serve.documents.local_files import read_if_local
from mistral_serve.documents.readers import reader_for
from mistral_serve.documents.readers.pdf import Pdf
from mistral_serve.documents.readers.tiff import Tiff
from mistral_serve.errors import InvalidRequest
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.settings import Settings

_SIDE = 1540  # any size will do


def read_differently(asked: Iterable[tuple[str, Question]], folder: Path, settings: Settings) -> set[str]:
    """The keys of those questions. A file behind a URL is not fetched to find out."""

    def content(source: str | bytes) -> bytes:
        source = read_if_local(source, settings, folder, pipes=False)
        if isinstance(source, bytes):
            return source
        return read_data_url(source, settings.max_image_bytes) if is_data_url(source) else b""

    @lru_cache(1)  # a file's pages come one after another
    def changed_pages(source: str | bytes) -> set[int]:
        """With 0, for the whole file, if there are any."""
        pages = _changed_pages(content(source), settings)
        return pages | {0} if pages else pages

    def differs(question: Question) -> bool:
        files = [part for message in question.messages for part in message.content if part.type == "file"]
        try:
            return any(part.page in changed_pages(part.source) for part in files)
        except (Refused, InvalidRequest):  # the row will say why
            return True

    return {key for key, question in asked if differs(question)}


def _changed_pages(data: bytes, settings: Settings) -> set[int]:
    if Pdf.recognizes(data):
        return wait_for(_with_other_text(Pdf(data, Limits(settings, _SIDE))))
    try:
        image = Image.open(io.BytesIO(data), formats=["TIFF", "PNG", "WEBP", "GIF", "AVIF"])
    except (OSError, Image.DecompressionBombError):  # no other kind is read differently
        return set()
    reader = reader_for(data, Limits(settings, _SIDE))
    numbers = list(range(1, wait_for(reader.count()) + 1))
    if isinstance(reader, Tiff) and any(map(_has_other_shape_or_shades, ImageSequence.Iterator(image))):
        return set(numbers)
    image.seek(0)
    if image.has_transparency_data and (pixels := wait_for(reader.pages([1]))[0].pixels):
        today = pixels.decode()
        on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        before, now = (ImageStat.Stat(each.convert("L")).mean[0] for each in (on_white, today))
        if abs(before - now) > 1:
            return set(numbers)
    return set()


async def _with_other_text(pdf: Pdf) -> set[int]:
    numbers = list(range(1, await pdf.count() + 1))
    pages = zip(numbers, await pdf.pages(numbers), strict=True)
    return {number for number, page in pages if _lines(page.text) != _lines(await pdf.stored_text(number))}


def _lines(text: str | None) -> list[str] | None:
    return None if text is None else [line.strip() for line in text.strip().splitlines()]


def _has_other_shape_or_shades(frame: Any) -> bool:
    tags = frame.tag_v2
    if frame.mode.startswith(("I", "F")) and (
        tags.get(PHOTOMETRIC_INTERPRETATION) == 0 or tags.get(BITSPERSAMPLE) == (12,)
    ):
        return True
    across, down = (float(tags.get(tag, 0)) for tag in (X_RESOLUTION, Y_RESOLUTION))
    standard_fax = down * 1.5 < across < down * 2.5 and tags.get(ExifTags.Base.Orientation, 1) < 5
    return 0 < 1.2 * min(across, down) < max(across, down) and not standard_fax
