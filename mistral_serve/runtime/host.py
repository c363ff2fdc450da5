"""The machine's own memory: how much this process may still take, taking it, and giving it back."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator
from pathlib import Path

import psutil

HUGE_PAGE = 2 << 20
OWN_GROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By the controller's name in OWN_GROUPS, which is empty in version 2: the files of a group's limit and of its use,
# and the lines of memory.stat that count cached files.
_FILES = {
    "": ("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def huge_pages(size: int) -> mmap.mmap:
    """Memory outside the heap. Where the system has no huge pages, it has ordinary ones."""
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"{size:,} bytes: {error.strerror}") from None
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def return_freed_memory() -> None:
    """glibc keeps what was freed in the middle of its heap until it is asked. Other C libraries lack the call."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def available_memory() -> int:
    """A container may take less than the machine has."""
    return min([psutil.virtual_memory().available, *_room_in_cgroups()])


def _room_in_cgroups() -> Iterator[int]:
    """What each limit on this process leaves: that of its own group, and of every group above it."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        limit_file, use_file, cached_files = _FILES[controller]
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = CGROUPS / controller / group
            try:
                limit, used = int((folder / limit_file).read_text()), int((folder / use_file).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # a container sees only part of the tree, and `max` is no limit
                continue
            # The kernel drops cached files, such as the weights that were just read, before it kills anything.
            yield limit - used + sum(int(counts.get(name, 0)) for name in cached_files)
