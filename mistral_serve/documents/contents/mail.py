"""A mail as a mail program shows it: its headers, one version of its body, and then its attachments."""

import base64
import codecs
import mimetypes
import re
from collections.abc import Iterator
from email import errors, headerregistry, message_from_bytes, policy
from typing import Any
from urllib.parse import unquote_to_bytes

from mistral_serve.documents.contents.sections import Enclosure, Section, seen
from mistral_serve.documents.contents.text import decoded
from mistral_serve.documents.contents.web_page import page_text
from mistral_serve.documents.kinds import HTML, MAIL, PLAIN, is_named_as_a_document, labelled, where_needed
from mistral_serve.documents.refusal import Refused

_HEADERS = ("From", "To", "Cc", "Date", "Subject")
_SEALED = {
    "multipart/encrypted": "it is encrypted",
    "application/pkcs7-mime": "it is encrypted or sealed by S/MIME",
    "application/ms-tnef": "its content is in Outlook's own format (winmail.dat)",
}
_SIGNATURES = ("application/pkcs7-signature", "application/pgp-signature")
_PLACED = re.compile(rb"""(?i)(?:src|background|url)\s*[=(]["'\s]*cid:([^\s"'<>)]+)""")
_SUFFIX = re.compile(r"(?i)\.\d?[a-z][a-z\d]{0,7}\Z")  # which "Invoice no. 17" lacks
_CUT_OFF = (errors.CloseBoundaryNotFoundDefect, errors.StartBoundaryNotFoundDefect, errors.NoBoundaryInMultipartDefect)

# As they were written. Parsed, an address that breaks a rule is dropped, and so is such a date.
_AS_WRITTEN = headerregistry.HeaderRegistry()
for _name in _HEADERS:
    _AS_WRITTEN.map_to_type(_name, headerregistry.UnstructuredHeader)  # type: ignore[arg-type]
_POLICY = policy.default.clone(header_factory=_AS_WRITTEN, refold_source="none", utf8=True)


def read_mail(data: bytes, charset: str) -> Iterator[Section | Enclosure]:
    """`charset` is for the parts that name none."""
    message = message_from_bytes(data.removeprefix(codecs.BOM_UTF8).lstrip(), policy=_POLICY)
    headers = [f"{name}: {' '.join(seen(value).split())}" for name in _HEADERS for value in message.get_all(name, [])]
    if not headers:
        raise Refused("it is no mail: it does not begin with a sender, a date or a subject")
    mail = _Mail(message, charset)
    texts = mail.body(message)
    mail.section.text = "\n\n".join(filter(None, ["\n".join(headers), *texts]))
    yield mail.section
    yield from (_enclosure(part, charset) for part in mail.attachments if not mail.is_in_the_body(part))


class _Mail:
    def __init__(self, message: Any, charset: str) -> None:
        self._charset = charset
        self.section = Section("mail")
        self.attachments: list[Any] = []
        self._placed: set[bytes] = set()  # the Content-IDs that the body's HTML has as pictures
        self._pictures = {
            _id_of(part): part.get_payload(decode=True)
            for part in _leaves(message)
            if _id_of(part) and part.get_content_maintype() in ("image", "application")
        }

    def body(self, part: Any) -> list[str]:
        """The texts that are shown of a part. What is no text goes to `attachments`."""
        kind = part.get_content_type().replace("/x-", "/")
        if part.get_filename("").lower() == "winmail.dat":  # whatever a mail server has labelled it
            kind = "application/ms-tnef"
        if kind in _SEALED:
            raise Refused(f"{_SEALED[kind]}; open it in a mail program, and save its text and attachments")
        if any(isinstance(defect, _CUT_OFF) for defect in part.defects):
            raise Refused("the mail is cut off or damaged, so attachments may be missing; save it again")
        if kind == "multipart/alternative":
            return self._one_version(part.get_payload())
        if kind.startswith("multipart/"):
            return [text for each in part.get_payload() for text in self.body(each)]
        if kind not in (HTML, PLAIN) or part.is_attachment() or part.get_filename():
            self.attachments += [part] * (kind not in _SIGNATURES)
            return []
        data = part.get_payload(decode=True)
        charset = _charset_of(part, data, self._charset)
        if kind == PLAIN:
            return [decoded(data, charset).rstrip()]
        self._placed.update(map(unquote_to_bytes, _PLACED.findall(data)))
        return [page_text(data, charset, self.section, self._pictures)]

    def _one_version(self, versions: list[Any]) -> list[str]:
        """HTML, where there is any. The plain version may say anything, since hardly anybody is shown it."""
        texts: list[str] = []
        for version in sorted(versions, key=_has_html)[::-1]:
            if not any(texts):
                texts = self.body(version)
            else:  # some senders put their attachments among the versions
                self.attachments += [part for part in _leaves(version) if part.get_filename()]
        return texts

    def is_in_the_body(self, part: Any) -> bool:
        """As a picture of its page, whether that shows it or not."""
        is_picture = part.get_content_maintype() == "image" or self._pictures.get(_id_of(part)) in self.section.pictures
        return is_picture and _id_of(part).encode() in self._placed


def _enclosure(part: Any, charset: str) -> Enclosure:
    kind, name = part.get_content_type(), part.get_filename("")
    if part.is_multipart():  # a mail, or a report on one
        is_base64 = part.get("Content-Transfer-Encoding", "").lower() == "base64"  # against the rules, and done anyway
        data = b"".join(each.as_bytes() for each in part.get_payload())
        data = base64.b64decode(data) if is_base64 else data
        kind = MAIL if kind in (MAIL, "message/global") else PLAIN
        name = name or ("forwarded.eml" if kind == MAIL else "report.txt")
    else:
        data = part.get_payload(decode=True)
        suffix = mimetypes.guess_extension(kind) or ""
        if not name or (not _SUFFIX.search(name) and is_named_as_a_document(f"a{suffix}")):
            name = (name or "unnamed") + suffix
        # Outlook's business cards are in the sender's code page and do not say so. One should not fail an invoice.
        if kind.endswith("vcard") and not part.get_content_charset() and not data.isascii():
            return Enclosure("attachment", name, data)
    return Enclosure("attachment", name, labelled(data, name, f"{kind};charset={_charset_of(part, data, charset)}"))


def _charset_of(part: Any, data: bytes, otherwise: str) -> str:
    return part.get_content_charset() or (otherwise and where_needed(data, otherwise))


def _leaves(part: Any) -> Iterator[Any]:
    """Not those of a forwarded mail."""
    if part.get_content_maintype() == "multipart" and part.is_multipart():
        for each in part.get_payload():
            yield from _leaves(each)
    else:
        yield part


def _has_html(part: Any) -> bool:
    return any(leaf.get_content_type() == HTML for leaf in _leaves(part))


def _id_of(part: Any) -> str:
    return str(part.get("Content-ID", "")).strip(" <>")
