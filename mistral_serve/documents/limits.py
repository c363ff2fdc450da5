"""What the files of one request may take, each and together, and how a file is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mistral_serve.documents.refusal import Refused
from mistral_serve.errors import InvalidRequest, Where
from mistral_serve.settings import Settings


@contextmanager
def blaming(field: Where) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise InvalidRequest(field, str(refusal)) from None


@dataclass
class Limits:
    """Shared by one request's files, which are all fetched and read in one event loop."""

    settings: Settings
    longest_side: int = 0  # the most pixels that the model uses, and 0 if it reads text only
    _bytes: int = 0
    _pages: int = 0

    def check_file(self, size: int) -> None:
        if size > (limit := self.settings.max_image_bytes):
            raise Refused(f"the image is larger than the limit of {limit:,} bytes (max_image_bytes)")

    def has_room(self, size: int) -> bool:
        return self._bytes + size <= self.settings.max_total_image_bytes

    def add_bytes(self, size: int) -> None:
        self._bytes += size
        if self._bytes > (limit := self.settings.max_total_image_bytes):
            raise Refused(
                f"the request's images are together larger than the limit of {limit:,} bytes "
                "(max_total_image_bytes); send fewer or smaller ones"
            )

    def add_pages(self, count: int) -> None:
        holder = "with this file the request" if self._pages else "the file"
        self._pages += count
        if self._pages > (limit := self.settings.max_pages):
            raise Refused(f"{holder} has {self._pages:,} pages, and the limit is {limit:,} (max_pages)")
