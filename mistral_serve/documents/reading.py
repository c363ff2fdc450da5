"""What a request's files show the model: a list of pages for each. A plain picture is a file of one page."""

import hashlib
import weakref
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image

from mistral_serve.documents.fetch import fetch_images, file_parts
from mistral_serve.documents.kinds import is_pdf
from mistral_serve.documents.limits import Allowance
from mistral_serve.documents.readers.pdf import Pdf
from mistral_serve.documents.readers.picture import check_image, decode_image, image_size, page_frames
from mistral_serve.errors import FieldPath, InvalidRequest, Where
from mistral_serve.runtime.workers import TEXT_WORKERS
from mistral_serve.schemas import ChatRequest
from mistral_serve.settings import Settings


@dataclass(frozen=True, eq=False)
class File:
    data: bytes
    digest: bytes


# Requests share the bytes of one file. A batch job has a request in flight for each of a document's next hundred pages.
_FILES: weakref.WeakValueDictionary[bytes, File] = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Page:
    """It holds its file's bytes and no pixels, since a request may wait long for its turn."""

    file: File
    number: int  # from 1
    size: tuple[int, int]  # upright width and height
    decode: Callable[[], Image.Image]  # blocks
    check: Callable[[], Coroutine[Any, Any, None]]  # raises what `decode` would
    text: str = ""  # what the model reads before the picture

    @property
    def digest(self) -> bytes:
        """Of all that decides its pixels."""
        return hashlib.sha256(b"%b %d" % (self.file.digest, self.number)).digest()


Pages = Mapping[FieldPath, list[Page]]  # by the place of each file in its request


async def fetch_pages(request: ChatRequest, settings: Settings, longest_side: int) -> Pages:
    """`longest_side` is the most pixels that the model uses, and 0 if it reads text only."""
    files = await fetch_images(request, settings)
    reader = PageReader(settings, longest_side)
    parts = file_parts(request)
    return {field: await reader.read(files[part.url], field, part.page) for field, part in parts.items()}


async def count_pages(data: bytes, field: Where, settings: Settings) -> int:
    if is_pdf(data):
        return await Pdf(data, field, settings, Allowance(settings)).count()
    return len(await TEXT_WORKERS.run(len(data), page_frames, data, field, settings))


class PageReader:
    """Reads the files of one request, and holds them together to its limits."""

    def __init__(self, settings: Settings, longest_side: int) -> None:
        self._settings = settings
        self._longest_side = longest_side
        self._allowance = Allowance(settings)  # for what PDFs unpack to
        self._known: dict[tuple[File, int], list[Page]] = {}
        self._count = 0

    async def read(self, data: bytes, field: Where, only_page: int = 0) -> list[Page]:
        digest = await TEXT_WORKERS.run(len(data), lambda: hashlib.sha256(data).digest())
        file = _FILES.setdefault(digest, File(data, digest))
        pages = self._known.get((file, only_page))
        if pages:
            self._check_room(len(pages), field)
        else:
            read = self._pdf if is_pdf(data) else self._picture
            pages = self._known[file, only_page] = await read(file, field, only_page)
        self._count += len(pages)
        return pages

    async def _pdf(self, file: File, field: Where, only_page: int) -> list[Page]:
        pdf = Pdf(file.data, field, self._settings, self._allowance)
        numbers = self._select(await pdf.count(), only_page, field)
        described = await pdf.describe(numbers, self._longest_side)
        return [
            Page(
                file=file,
                number=number,
                size=size,
                decode=partial(pdf.decode, number, size),
                check=partial(pdf.check, number, size),
                text=text and f"Text of page {number}:\n{text}",
            )
            for number, (size, text) in zip(numbers, described, strict=True)
        ]

    async def _picture(self, file: File, field: Where, only_page: int) -> list[Page]:
        data, settings = file.data, self._settings
        frames = await TEXT_WORKERS.run(len(data), page_frames, data, field, settings)
        pages = []
        for number in self._select(len(frames), only_page, field):
            frame = frames[number - 1]
            page = Page(
                file=file,
                number=number,
                size=await TEXT_WORKERS.run(len(data), image_size, data, field, settings, frame),
                decode=partial(decode_image, data, field, settings, self._longest_side, frame),
                check=partial(check_image, data, field, settings, frame),
            )
            pages.append(page)
        return pages

    def _select(self, count: int, only_page: int, field: Where) -> list[int]:
        if not 0 <= only_page <= count:
            raise InvalidRequest(field, f"there is no page {only_page:,}; the file ends with page {count:,}")
        self._check_room(1 if only_page else count, field)
        return [only_page] if only_page else list(range(1, count + 1))

    def _check_room(self, count: int, field: Where) -> None:
        total, limit = self._count + count, self._settings.max_pages
        if total > limit:
            holder = "with this file the request" if self._count else "the file"
            raise InvalidRequest(field, f"{holder} has {total:,} pages, and the limit is {limit:,} (max_pages)")
