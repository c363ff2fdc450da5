"""A ZIP archive's members, as a person finds them on unpacking it. Nothing is written to disk."""

import contextlib
import stat
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from mistral_serve.documents.kinds import is_litter
from mistral_serve.documents.refusal import Refused

MAX_MEMBERS = 10_000
MAX_NESTING = 5  # of archives and mails within each other

_ENCRYPTED, _NAMED_IN_UTF_8 = 0x1, 0x800  # bits of a member's flags


class Archive:
    def __init__(self, file: Path | IO[bytes]) -> None:
        with _refusing("the ZIP archive or Office file"):
            self._zip = zipfile.ZipFile(file)
        entries = self._zip.infolist()
        check_members(len(entries))
        self.members = _by_name(entries)
        self.size = sum(entry.file_size for entry in entries)  # once it is unpacked

    def read(self, name: str, max_bytes: int) -> bytes:
        member = self.members[name]
        if member.file_size > max_bytes:
            raise Refused(f"it unpacks to more than the limit of {max_bytes:,} bytes (max_image_bytes)")
        if member.flag_bits & _ENCRYPTED:
            raise Refused("it is protected by a password; unpack the archive first")
        if stat.S_ISLNK(member.external_attr >> 16):
            raise Refused("it is a link, and the archive does not hold its content")
        # Of the others, zipfile lacks Windows' Deflate64, and unpacks bzip2 and LZMA with no bound on their size.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise Refused("it is packed by another method than Deflate; unpack the archive first")
        with _refusing("the archive"), self._zip.open(member) as file:
            return file.read(member.file_size + 1)  # given no size, it would inflate all, whatever the member states


def check_members(count: int) -> None:
    if count > MAX_MEMBERS:
        raise Refused(f"the archive has {count:,} members, and the limit is {MAX_MEMBERS:,}; split it")


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise Refused(f"archives or mails are nested more than {MAX_NESTING} deep")


def _by_name(entries: list[zipfile.ZipInfo]) -> dict[str, zipfile.ZipInfo]:
    """Two members may have one name. The second gets a number, as in `bill (2).pdf`."""
    named = [(_path_of(entry), entry) for entry in entries if not entry.filename.endswith(("/", "\\"))]
    folders = {str(folder) for path, _ in named for folder in path.parents}
    members, copies = dict[str, zipfile.ZipInfo](), Counter[PurePosixPath]()
    for path, entry in named:
        name = str(path)
        while name in members or name in folders:
            copies[path] += 1
            name = str(path.with_name(f"{path.stem} ({copies[path] + 1}){path.suffix}"))
        members[name] = entry
    return {name: members[name] for name in sorted(members) if not is_litter(name)}


def _path_of(entry: zipfile.ZipInfo) -> PurePosixPath:
    name = entry.filename
    if not entry.flag_bits & _NAMED_IN_UTF_8:
        with contextlib.suppress(UnicodeError):  # macOS and Linux write UTF-8 and do not say so
            name = name.encode("cp437").decode()
    steps = [step for step in name.replace("\\", "/").split("/") if step not in ("", ".", "..")]
    if len(steps) > 100:
        raise Refused("the archive has folders that are nested more than 100 deep")
    return PurePosixPath(*steps or ["unnamed"])


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"{what} cannot be read: {error.strerror}") from None
    except Exception:  # zipfile and zlib raise half a dozen kinds on damaged bytes
        raise Refused(f"{what} is cut off or damaged") from None
