"""A folder that appears whole or not at all, on a volume that other machines may be writing to.

Only `rename` is trusted, as it is atomic on NFS too. The lock just saves work, since some mounts have none and others
keep it to one machine.
"""

import contextlib
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

log = logging.getLogger(__name__)

_LOCK = ".mistral-serve.lock"
_PARTIAL = ".mistral-serve-partial-"


@contextlib.contextmanager
def one_writer(parent: Path, wait: bool) -> Iterator[None]:
    """Be the one process that writes under `parent`, and clear away what killed ones left there.

    Without `wait`, this raises BlockingIOError while another is at work.
    """
    parent.mkdir(parents=True, exist_ok=True)
    # Only the kernel's lock, which ends with its process. A marker file would outlive a replica that was killed.
    lock = FileLock(parent / _LOCK, fallback_to_soft=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if not wait:
            raise BlockingIOError(f"another process holds {parent / _LOCK}") from None
        log.info("Waiting for another process that is preparing a model in %s", parent)
        lock.acquire()
    except OSError as error:
        log.debug("%s cannot be locked: %s", parent / _LOCK, error)
    try:
        for leftover in list(parent.glob(f"{_PARTIAL}*")):
            discard(leftover)
        yield
    finally:
        with contextlib.suppress(OSError):
            (parent / _LOCK).unlink()
        lock.release()


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Give an empty folder that becomes `folder` at the end. That fails if `folder` then holds anything."""
    partial = _new_name(folder.parent)
    partial.mkdir()
    try:
        yield partial
        # Or a power cut could keep the rename and lose the data. NFS may also report a full disk no sooner than this.
        for path in partial.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        partial.rename(folder)
    finally:
        discard(partial)


def discard(folder: Path) -> None:
    # Moved first: if its writer lives after all, it then fails, where it could have published half of the files.
    with contextlib.suppress(OSError):
        shutil.rmtree(folder.rename(_new_name(folder.parent)), ignore_errors=True)


def _new_name(parent: Path) -> Path:
    return parent / f"{_PARTIAL}{uuid.uuid4().hex}"
