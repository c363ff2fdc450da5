"""Files on this machine, for the commands that run on it. Never give this a remote caller's text."""

import os
import re
import unicodedata
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import Settings


def read_if_local(source: str | bytes, settings: Settings, folder: Path = Path(), pipes: bool = True) -> str | bytes:
    """A path, relative to `folder`, gives way to its file's bytes. A URL stays as it is."""
    if isinstance(source, bytes) or re.match(r"\s*(https?://|data:)", source, re.IGNORECASE):
        return source
    name = url2pathname(urlsplit(source).path) if source.startswith("file://") else source
    if scheme := re.match(r"\w+://", name):
        raise InvalidRequest("image", f"{scheme[0]} URLs are not supported; give a file, or an http(s) or data: URL")
    # A table may come from Windows, with backslashes, and its files from macOS, which splits accents off.
    slashed = name.replace("\\", "/")
    spellings = [os.path.expanduser(name), unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)]
    paths = [folder / spelling for spelling in spellings]
    limit = settings.max_image_bytes
    path = next(filter(os.path.isfile, paths), paths[0])
    if not pipes and os.path.exists(path) and not (path.is_file() or path.is_dir()):
        raise InvalidRequest("image", f"cannot read {name[:300]}: it is a pipe or a device, and not a file")
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except (OSError, ValueError) as error:  # the second: a NUL in the name
        raise InvalidRequest("image", f"cannot read {name[:300]}: {getattr(error, 'strerror', error)}") from None
    if len(data) > limit:
        raise InvalidRequest("image", f"{name} is larger than the limit of {limit:,} bytes (max_image_bytes)")
    return data
