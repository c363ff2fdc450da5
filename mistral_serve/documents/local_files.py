"""Images on this machine, for the commands that run on it. Never give this a remote caller's text."""

import re
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mistral_serve.documents.data_urls import data_url
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import Settings


def local_image_url(path_or_url: str, settings: Settings, base: Path | None = None) -> str:
    """A URL as it is, and a file (relative to `base`) as a data: URL."""
    if re.match(r"\s*(https?://|data:)", path_or_url, re.IGNORECASE):
        return path_or_url
    name = url2pathname(urlsplit(path_or_url).path) if path_or_url.startswith("file://") else path_or_url
    if scheme := re.match(r"\w+://", name):
        raise InvalidRequest("image", f"{scheme[0]} URLs are not supported; give a file, or an http(s) or data: URL")
    try:
        path = (base or Path()) / Path(name).expanduser()
        with path.open("rb") as file:
            data = file.read(settings.max_image_bytes + 1)
    except (OSError, ValueError, RuntimeError) as error:  # the last two: a NUL in the name, an unknown ~user
        raise InvalidRequest("image", f"cannot read {name[:300]}: {getattr(error, 'strerror', error)}") from None
    if len(data) > settings.max_image_bytes:
        raise InvalidRequest(
            "image", f"{name} is larger than the limit of {settings.max_image_bytes:,} bytes (max_image_bytes)"
        )
    return data_url(data)
