"""The members of a ZIP archive in a job's folder, with those of the archives in it."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mistral_serve.documents.archives import Archive, check_members, check_nesting
from mistral_serve.documents.kinds import suffix_of
from mistral_serve.documents.limits import Refused
from mistral_serve.settings import Settings

MAX_RATIO = 100  # of what a large archive unpacks to, and its own size

Member = tuple[str, str | None]  # its path, which begins with the archive's, and why it cannot be read


def members_of(path: Path, name: str, settings: Settings) -> list[Member]:
    """An archive that is refused as a whole stands for its members."""
    if not os.path.isfile(path):  # its row will say what it is
        return [(name, None)]
    listing = _Listing(path, settings)
    try:
        return list(listing.members(Archive(path), name, depth=1))
    except Refused as cause:
        return [(name, str(cause))]


def check_unpacked(size: int, path: Path, settings: Settings) -> None:
    if size > (limit := max(settings.max_total_image_bytes, MAX_RATIO * path.stat().st_size)):
        raise Refused(
            f"it unpacks to more than {limit:,} bytes, which is the larger of max_total_image_bytes and {MAX_RATIO} "
            "times its size"
        )


@dataclass
class _Listing:
    path: Path
    settings: Settings
    _bytes: int = 0
    _members: int = 0

    def members(self, archive: Archive, name: str, depth: int) -> Iterator[Member]:
        self._bytes, self._members = self._bytes + archive.size, self._members + len(archive.members)
        check_members(self._members)
        check_unpacked(self._bytes, self.path, self.settings)
        for member in archive.members:
            path = f"{name}/{member}"
            if suffix_of(member) != ".zip":
                yield path, None
                continue
            try:
                check_nesting(depth + 1)
                inner = Archive(io.BytesIO(archive.read(member, self.settings.max_image_bytes)))
            except Refused as cause:
                yield path, str(cause)
            else:
                yield from self.members(inner, path, depth + 1)
