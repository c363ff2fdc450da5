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


class _AtFrame(io.BytesIO):
    """The file under a header that leads straight to one frame, where `seek` would go through all before it."""

    def __init__(self, data: bytes, offset: int) -> None:
        super().__init__(data)
        width = 8 if data[2] == 43 else 4  # BigTIFF's is twice as long
        self._header = data[:width] + offset.to_bytes(width, "little" if data.startswith(b"II") else "big")

    def read(self, size: int | None = -1) -> bytes:
        start, data = self.tell(), super().read(size)
        header = self._header[start : start + len(data)]
        return header + data[len(header) :]


class Tiff(Picture):
    @staticmethod
    def recognizes(data: bytes) -> bool:
        return data.startswith(tuple(PREFIXES))

    async def count(self) -> int:
        if "frames" not in self.notes:
            self.notes["frames"] = await TEXT_WORKERS.run(len(self.data), self._list_frames)
        return len(self.notes["frames"]) or 1

    def _list_frames(self) -> tuple[int, ...]:
        """Where in the file those are that are pages."""
        frames, deadline = [], time.thread_time() + LISTING_SECONDS
        with self._opened(0) as image:
            while time.thread_time() < deadline:
                if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
                    frames.append(image.tag_v2.offset)
                if not image.tag_v2.next:
                    return tuple(frames)
                image.seek(image.tell() + 1)  # which raises at a frame that is cut off, where `n_frames` would stop
        raise Refused(f"it takes more than {LISTING_SECONDS:g} s to list the TIFF's pages; split it")

    def _open(self, number: int) -> Image.Image:
        """0 is the file as it begins."""
        frames = self.notes.get("frames") if number else None
        return Image.open(
            _AtFrame(self.data, frames[number - 1]) if frames else io.BytesIO(self.data), formats=["TIFF"]
        )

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
