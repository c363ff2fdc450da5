"""Files on this machine, for the commands that run on it. Never give this a remote caller's text."""

import io
import os
import re
import unicodedata
from functools import lru_cache
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mistral_serve.documents.archives import MAX_NESTING, Archive, check_nesting
from mistral_serve.documents.kinds import labelled
from mistral_serve.documents.refusal import Refused
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import Settings


def read_if_local(source: str | bytes, settings: Settings, folder: Path = Path(), pipes: bool = True) -> str | bytes:
    """A path, relative to `folder`, gives way to its file's bytes. It may lead into a ZIP archive. A URL stays."""
    if isinstance(source, bytes) or re.match(r"\s*(https?://|data:)", source, re.IGNORECASE):
        return source
    name, path, limit = _name_in(source), find_file(source, folder), settings.max_image_bytes
    if not pipes and os.path.exists(path) and not (path.is_file() or path.is_dir()):
        raise InvalidRequest("image", f"cannot read {name[:300]}: it is a pipe or a device, and not a file")
    try:
        if archive := _archive_above(path):
            return labelled(_read_member(archive, path.relative_to(archive).as_posix(), limit), path.name)
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError, Refused) as error:  # the second: a NUL in the name
        raise InvalidRequest("image", f"cannot read {name[:300]}: {getattr(error, 'strerror', error)}") from None
    if len(data) > limit:
        raise InvalidRequest("image", f"{name} is larger than the limit of {limit:,} bytes (max_image_bytes)")
    return labelled(data, os.path.realpath(path))  # or a link named notes.txt would make text of a key file


def find_file(source: str, folder: Path) -> Path:
    name = _name_in(source)
    if scheme := re.match(r"\w+://", name):
        raise InvalidRequest("image", f"{scheme[0]} URLs are not supported; give a file, or an http(s) or data: URL")
    # A table may come from Windows, with backslashes, and its files from macOS, which splits accents off.
    slashed = name.replace("\\", "/")
    spellings = [os.path.expanduser(name), unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
    paths = [folder / spelling for spelling in spellings]
    return next(filter(os.path.isfile, paths), paths[0])


def _name_in(source: str) -> str:
    return url2pathname(urlsplit(source).path) if source.startswith("file://") else source


def _archive_above(path: Path) -> Path | None:
    return next((above for above in path.parents if above.suffix.lower() == ".zip" and os.path.isfile(above)), None)


def _read_member(path: Path, name: str, limit: int) -> bytes:
    status, nested = path.stat(), tuple[str, ...]()
    while True:
        archive = _opened(path, (status.st_ino, status.st_size, status.st_ctime_ns), nested, limit)
        if name in archive.members:
            return archive.read(name, limit)
        inner = next((above for above in map(str, PurePosixPath(name).parents) if above in archive.members), None)
        if inner is None:
            raise Refused("the archive has no such member")
        nested, name = (*nested, inner), name.removeprefix(f"{inner}/")
        check_nesting(len(nested) + 1)


@lru_cache(MAX_NESTING)  # its members are read one after another, and listing them takes as long as they are many
def _opened(path: Path, version: object, nested: tuple[str, ...], limit: int) -> Archive:
    if not nested:
        return Archive(path)
    return Archive(io.BytesIO(_opened(path, version, nested[:-1], limit).read(nested[-1], limit)))
