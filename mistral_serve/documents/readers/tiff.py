"""A TIFF, as scanners and faxes write it: a picture for each page."""

import io
import time
from typing import Any

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import PREFIXES, X_RESOLUTION, Y_RESOLUTION

from mistral_serve.documents.document import Size
from mistral_serve.documents.limits import Refused
from mistral_serve.documents.readers.picture import Picture
from mistral_serve.runtime.workers import TEXT_WORKERS

# Of CPU time, to list the frames: enough for thousands. Each is found only by way of all those before it, and a small
# file can give each 65,535 tags.
LISTING_SECONDS = 2.0
_PREVIEW_OR_MASK = 0b101  # bits of a frame's NewSubfileType


class Tiff(Picture):
    _frames: tuple[int, ...] = (0,)  # those that are pages, once they are counted

    @staticmethod
    def recognizes(data: bytes) -> bool:
        return data.startswith(tuple(PREFIXES))

    async def count(self) -> int:
        self._frames = await TEXT_WORKERS.run(len(self.data), self._list_frames) or (0,)
        return len(self._frames)

    def _list_frames(self) -> tuple[int, ...]:
        frames, deadline = [], time.thread_time() + LISTING_SECONDS
        with self._opened(1) as image:
            while time.thread_time() < deadline:
                if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
                    frames.append(image.tell())
                if not image.tag_v2.next:
                    return tuple(frames)
                image.seek(image.tell() + 1)  # which raises at a frame that is cut off, where `n_frames` would stop
        raise Refused(f"it takes more than {LISTING_SECONDS:g} s to list the TIFF's pages; split it")

    def _open(self, number: int) -> Image.Image:
        image = Image.open(io.BytesIO(self.data), formats=["TIFF"])
        image.seek(self._frames[number - 1])
        return image

    def _layout(self, image: Any) -> tuple[Size, int]:
        """Pillow turns a TIFF itself. Viewers stretch a fax, which may have half or twice as many lines to the inch."""
        across, down = (float(image.tag_v2.get(tag, 0)) for tag in (X_RESOLUTION, Y_RESOLUTION))
        if image.tag_v2.get(ExifTags.Base.Orientation, 1) in range(5, 9):
            across, down = down, across
        if 0 < down * 1.2 < across < down * 4.5:
            return (image.width, round(image.height * across / down)), 1
        if 0 < across * 1.2 < down < across * 4.5:
            return (round(image.width * down / across), image.height), 1
        return image.size, 1
