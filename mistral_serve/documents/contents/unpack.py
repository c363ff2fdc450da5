"""From a file to all that it holds, in reading order and within the limits."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mistral_serve.documents import kinds
from mistral_serve.documents.archives import Archive, check_nesting
from mistral_serve.documents.contents.mail import read_mail
from mistral_serve.documents.contents.sections import Enclosure, Section
from mistral_serve.documents.contents.sheets import read_sheets
from mistral_serve.documents.contents.text import read_csv, read_text
from mistral_serve.documents.contents.web_page import read_web_page
from mistral_serve.documents.contents.word import read_word
from mistral_serve.documents.refusal import Refused
from mistral_serve.documents.worker import Answer

Contents = Iterator[Section | Enclosure]

_BY_LABEL: dict[str, Callable[[bytes, str], Contents]] = {
    kinds.PLAIN: read_text,
    kinds.CSV: read_csv,
    kinds.HTML: read_web_page,
    kinds.MAIL: read_mail,
}
_BY_FOLDER: dict[str, Callable[[bytes], Contents]] = {"word": read_word, "xl": read_sheets}
# Of other programs' documents, whose members mean nothing alone.
_PACKAGE_MARKS = {"[Content_Types].xml", "mimetype", "Index/Document.iwa"}


def unpack(data: bytes, label: str, max_file_bytes: int, max_bytes: int, max_files: int) -> Answer:
    """The pieces, and the bytes of their files one after another. Each piece has the lengths of its own."""
    pieces = list(_Unpacking(max_file_bytes, max_bytes, max_files).pieces(kinds.labelled(data, "", label), ()))
    if sum(len(piece.get("text", "")) for piece in pieces) > max_file_bytes:
        raise Refused(f"its text is longer than the limit of {max_file_bytes:,} bytes (max_image_bytes)")
    payload = b"".join(file for piece in pieces for file in piece["files"])
    return [piece | {"files": [*map(len, piece["files"])]} for piece in pieces], payload


@dataclass
class _Unpacking:
    max_file_bytes: int
    max_bytes: int
    max_files: int
    _bytes: int = 0
    _files: int = 0

    def pieces(self, data: bytes, within: tuple[str, ...]) -> Iterator[dict[str, Any]]:
        """A piece is a section with its pictures, or else a file for another reader, such as a PDF."""
        for each in self._contents(data, within):
            if isinstance(each, Section):
                yield {"within": [*within, each.heading], "text": each.text, "files": list(each.pictures)}
                continue
            inner = (*within, f'{each.role} "{kinds.shown_name(each.name)}"')
            if kinds.label_of(each.data) or each.data.startswith(kinds.ZIP_STARTS):
                yield from self.pieces(each.data, inner)
            elif each.data:
                yield {"within": inner, "name": each.name, "files": [each.data]}
            else:
                yield {"within": inner, "text": "(empty)", "files": []}

    def _contents(self, data: bytes, within: tuple[str, ...]) -> list[Section | Enclosure]:
        kind, charset = kinds.split_label(kinds.label_of(data))
        try:
            contents = list(_BY_LABEL[kind](data, charset) if kind else self._zipped(data))
            if files := sum(isinstance(each, Enclosure) for each in contents):
                check_nesting(len(within) + 1)
                self._add_files(files)
            return contents
        except MemoryError:
            raise
        except Exception as error:  # the parsers raise a dozen kinds on damaged bytes
            cause = str(error) if isinstance(error, Refused) else f"the file is damaged: {error!r:.100}"
            raise Refused(f"{', '.join(within)}: {cause}" if within else cause) from None

    def _zipped(self, data: bytes) -> Contents:
        archive = Archive(io.BytesIO(data))
        self._bytes += archive.size
        if self._bytes > self.max_bytes:
            raise Refused(f"it unpacks to more than the limit of {self.max_bytes:,} bytes (max_total_image_bytes)")
        if not _PACKAGE_MARKS & archive.members.keys():
            names = [name for name in archive.members if "/." not in f"/{name}"]
            return (Enclosure("file", name, kinds.labelled(self._member(archive, name), name)) for name in names)
        folder = next((top for name in archive.members if (top := name.partition("/")[0]) in _BY_FOLDER), None)
        if folder is None:
            raise Refused("it is a presentation, or a document of another program than Word or Excel; save it as a PDF")
        for name in archive.members:  # here, since the libraries would unpack any member with no bound
            self._member(archive, name)
        return _BY_FOLDER[folder](data)

    def _member(self, archive: Archive, name: str) -> bytes:
        try:
            return archive.read(name, self.max_file_bytes)
        except Refused as cause:
            raise Refused(f'file "{kinds.shown_name(name)}": {cause}') from None

    def _add_files(self, count: int) -> None:
        self._files += count
        if self._files > self.max_files:
            raise Refused(
                f"the file holds {self._files:,} others or more, and the limit is {self.max_files} (max_images)"
            )
