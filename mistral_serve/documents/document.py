"""What a file shows the model, and what a reader for a kind of file must do."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from mistral_serve.documents.kinds import shown_name
from mistral_serve.documents.limits import Limits

Size = tuple[int, int]  # width, height
PICTURE_MARK = re.compile(r"\[(Picture \d+|A picture [^\]]+)\]")  # in a page's text, for one that is shown or missing


@dataclass(frozen=True)
class Pixels:
    """A picture that is made only when it is wanted, since a request may wait long for its turn."""

    size: Size  # upright
    decode: Callable[[], Image.Image]  # blocks
    check: Callable[[], Awaitable[None]]  # raises what `decode` would


@dataclass(frozen=True)
class Page:
    text: str = ""
    pixels: Pixels | None = None  # without them, a model that reads text only can take the page
    heading: str = ""  # what the model is told of it, where its number would not do
    figures: Mapping[int, Pixels] = field(default_factory=dict)  # by their marks in the text, such as [Picture 1]

    @property
    def pictures(self) -> dict[int, Pixels]:
        """The figures, and as 0 the page's own."""
        return ({0: self.pixels} if self.pixels else {}) | dict(self.figures)


@dataclass(frozen=True, eq=False)
class Document:
    name: str  # as the caller gave it, if at all
    digest: bytes  # of the bytes that were read
    pages: dict[int, Page]  # by their numbers, from 1. A plain picture is one page

    def shown(self) -> Iterator[str | tuple[int, int]]:
        """What the model is given, in order: texts, and pictures by their page and their key in its `pictures`."""
        if name := shown_name(self.name):
            yield f'File "{name}":'
        for number, page in self.pages.items():
            heading = page.heading or (page.text and f"Text of page {number}:")
            if text := "\n".join(filter(None, [heading, page.text])):
                yield text
            for figure in page.pictures:
                if figure:
                    yield f"Picture {figure}:"
                yield number, figure

    async def check(self) -> None:
        # One at a time, so that requests take turns, and a picture whose caller has left is never begun.
        for page in self.pages.values():
            for pixels in page.pictures.values():
                await pixels.check()


class Notes(dict[str, Any]):
    """What holds for a whole file, shared by all its readers. A plain dict cannot be referred to weakly."""


@dataclass(eq=False)
class Reader(ABC):
    """Reads one file of one request, or raises `Refused`. It runs in the event loop, so slow work goes to workers."""

    data: bytes
    limits: Limits
    notes: Notes = field(default_factory=Notes)

    @staticmethod
    @abstractmethod
    def recognizes(data: bytes) -> bool: ...

    async def count(self) -> int:
        """Of its pages. It is called before `pages`."""
        return 1

    @abstractmethod
    async def pages(self, numbers: list[int]) -> list[Page]: ...
