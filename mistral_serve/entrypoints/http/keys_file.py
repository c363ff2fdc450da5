"""The file of named keys. It holds each key's hash, and never the key."""

import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import BaseModel, Field, ValidationError

from mistral_serve.errors import SetupError, first_mistake

FORMAT_VERSION = 1
API_KEY_OWNER = "api_key"  # the name of whoever sends that setting's key
MAX_NAME_LENGTH = 64


class StoredKey(BaseModel):
    name: str = Field(min_length=1)
    sha256: str = Field(pattern=r"^[0-9a-f]{64}$")
    added: datetime


class _Versioned(BaseModel):
    format: Literal["mistral-serve keys"]
    version: int = Field(ge=1)


class _Content(_Versioned):
    keys: list[StoredKey]


def hash_of(key: bytes) -> str:
    """A key is 256 random bits. Nobody can search those, so it needs neither a salt nor a slow hash."""
    return hashlib.sha256(key).hexdigest()


def read_keys(path: Path) -> list[StoredKey]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        raise SetupError(f"the keys file {path} does not exist; `mistral-serve keys add` makes it") from None
    except (OSError, UnicodeDecodeError) as error:
        raise SetupError(f"the keys file {path} cannot be read: {error}") from None
    if not text.strip():
        raise SetupError(f"the keys file {path} is empty; add a key with `mistral-serve keys add`")
    try:
        version = _Versioned.model_validate_json(text).version
        if version > FORMAT_VERSION:
            raise SetupError(f"the keys file {path} has format version {version}; upgrade mistral-serve to read it")
        return _Content.model_validate_json(text).keys
    except ValidationError as error:
        mistake = first_mistake(error)
        cause = mistake.cause if mistake.field == "request" else mistake
        raise SetupError(f"the keys file {path} is damaged ({cause}); restore it, or start a new one") from None


def add_key(path: Path, name: str) -> str:
    """The new key, which cannot be had again."""
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable() and name == name.strip()):
        raise SetupError(f"a name has 1 to {MAX_NAME_LENGTH} printable characters and no space at its ends: {name!r}")
    if name == API_KEY_OWNER:
        raise SetupError(f"the name {name} stands for the setting of that name; choose another")
    key = f"ms-{secrets.token_hex(32)}"
    with _editing(path) as keys:
        if any(stored.name == name for stored in keys):
            raise SetupError(f"{path} has a key named {name!r} already; remove it first, or choose another name")
        added = datetime.now(timezone.utc).replace(microsecond=0)
        keys.append(StoredKey(name=name, sha256=hash_of(key.encode()), added=added))
    return key


def remove_key(path: Path, name: str) -> None:
    read_keys(path)  # for its error, if the path is mistyped
    with _editing(path) as keys:
        if not any(stored.name == name for stored in keys):
            raise SetupError(f"{path} has no key named {name!r}; `mistral-serve keys list` shows the names")
        keys[:] = [stored for stored in keys if stored.name != name]


@contextmanager
def _editing(path: Path) -> Iterator[list[StoredKey]]:
    """The list is saved at the end. Without the lock, an `add` could bring back a key that was removed meanwhile."""
    path = Path(os.path.realpath(path))  # or a link would be replaced, and the server's file left as it was
    try:
        with FileLock(f"{path}.lock", mode=0o600):
            keys = read_keys(path) if path.exists() and path.stat().st_size else []  # `mktemp` leaves an empty one
            yield keys
            content = _Content(format="mistral-serve keys", version=FORMAT_VERSION, keys=keys)
            _replace(path, content.model_dump_json(indent=2) + "\n")
    except OSError as error:
        raise SetupError(f"the keys file {path} cannot be written: {error}") from None


def _replace(path: Path, text: str) -> None:
    """A server that reads meanwhile gets the old file or the new one, whole."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")  # only its owner can read it
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            if path.exists() and path.stat().st_uid != os.fstat(descriptor).st_uid:
                os.fchown(descriptor, path.stat().st_uid, -1)  # or `sudo` would take the file from the server's user
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)
