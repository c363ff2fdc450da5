"""Which keys open the server just now, and whose each one is."""

import logging
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from mistral_serve.entrypoints.http.keys_file import API_KEY_OWNER, hash_of, read_keys
from mistral_serve.errors import SetupError
from mistral_serve.schemas import ChatRequest
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

REREAD_SECONDS = 1


@dataclass(frozen=True)
class Owner:
    name: str
    key_hash: str  # a name may be given again, and its new key must not inherit a cache

    def apart(self, request: ChatRequest) -> ChatRequest:
        """It shares no cached work with another key's. The hash has a fixed length, so no salt can pass for one."""
        return request.model_copy(update={"cache_salt": self.key_hash + request.cache_salt})


class Keys:
    """Keys are looked up by their hashes, so the time that it takes tells nothing of any key."""

    def __init__(self, settings: Settings) -> None:
        self.required = settings.api_key is not None or settings.keys_file is not None
        self._path = None if settings.keys_file is None else Path(settings.keys_file)
        self._fixed: dict[str, str] = {}  # these two have names, by their keys' hashes
        self._named: dict[str, str] | None = None
        if settings.api_key is not None:
            # A key that was read from a file often ends in a newline, which no header can carry.
            self._fixed[hash_of(settings.api_key.get_secret_value().strip().encode())] = API_KEY_OWNER
        self._read_at, self._trouble = -math.inf, ""

    def owner_of(self, keys: Iterable[bytes]) -> Owner | None:
        """Of the first that is right. A client may send a placeholder in one header, and its key in another."""
        if self._path and time.monotonic() - self._read_at > REREAD_SECONDS:
            self._read(self._path)
        for key_hash in map(hash_of, keys):
            if name := self._fixed.get(key_hash) or (self._named or {}).get(key_hash):
                return Owner(name, key_hash)
        return None

    def _read(self, path: Path) -> None:
        """A file that cannot be read has no keys. To keep the last ones would keep one that an edit was to remove."""
        self._read_at = time.monotonic()
        try:
            named, trouble = {key.sha256: key.name for key in read_keys(path)}, ""
        except SetupError as error:
            named, trouble = {}, str(error)
        if trouble and trouble != self._trouble:
            log.error("No named key works, since %s", trouble)
        elif not trouble and named != self._named:
            log.info("Read %d key(s) from %s", len(named), path)
        self._named, self._trouble = named, trouble
