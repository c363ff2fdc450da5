"""What a file's name or label says of it. Its bytes decide wherever they can, but text has no signature."""

import codecs
import re
from pathlib import PurePosixPath
from urllib.parse import unquote

HTML, MAIL, CSV, PLAIN = "text/html", "message/rfc822", "text/csv", "text/plain"
TEXT_KINDS = {
    **dict.fromkeys([".csv", ".tsv"], CSV),
    ".eml": MAIL,
    **dict.fromkeys([".htm", ".html"], HTML),
    **dict.fromkeys([".md", ".txt", ".xml"], PLAIN),
}
_PICTURES = ".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .png .tif .tiff .webp"
SUFFIXES = [".pdf", *_PICTURES.split(), ".docm", ".docx", ".xlsm", ".xlsx", ".zip", *TEXT_KINDS]

# Documents all the same, so whatever holds one fails, and does not pass for complete.
_UNREAD_KINDS = {
    "a text document": ".doc .dot .dotx .odt .pages .rtf .wpd .wps .epub .xps .oxps .ps .djvu",
    "a spreadsheet": ".numbers .ods .xls .xlsb",
    "a presentation": ".odp .pps .ppsx .ppt .pptx",
    "a web archive": ".mht .mhtml",
    "mail": ".emlx .mbox .msg .p7m .pst",
    "an archive": ".7z .bz2 .gz .rar .tar .tgz .xz",
    "a picture": ".cr2 .dng .emf .eps .jp2 .jxl .nef .psd .svg .wmf",
}
_UNREAD = {suffix: kind for kind, suffixes in _UNREAD_KINDS.items() for suffix in suffixes.split()}
_LITTER = ("._", ".DS_Store", "__MACOSX", "~$", ".~lock.")  # what macOS and office programs leave beside a file

_WEB_PAGE = re.compile(rb"(?is)(\xef\xbb\xbf|\s|<\?xml[^>]*>|<!--[^>]*>)*<(!doctype html|html|head|body|meta|script)\b")
_STATED_CHARSET = re.compile(
    rb"""(?i)(?:\A<\?xml[^>]{1,99}encoding|<meta[^>]{1,200}charset)\s*=\s*["']?([\w.:-]{1,40})"""
)
ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")  # the second has no members
UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_UNKNOWN_KINDS = {
    rb"\Z": "empty",
    _WEB_PAGE.pattern: "a web page, which is read only from a file part or a path whose name ends in .html",
    rb"(?is).*<svg": "an SVG drawing",
    rb"\xd0\xcf\x11\xe0": "an old Office file or one with a password; save it as .docx, .xlsx or .eml, with none",
    rb"[^\0-\x08\x0e-\x1f]*\Z": "text, which is read only under a name or label such as a.txt or data:text/plain",
    rb"": "something else, or cut off",
}


class TextFile(bytes):
    """The bytes of a file that is named or labelled as text. Other text is never read: it may be a login page that came
    in place of a picture, or a key file that a stranger's table names."""

    media_type: str  # with its charset, if one was given


def label_of(data: bytes) -> str:
    return data.media_type if isinstance(data, TextFile) else ""


def labelled(data: bytes, name: str, media_type: str = "") -> bytes:
    """A `TextFile`, or plain bytes. The name counts before the media type, which programs often make up."""
    kind, charset = split_label(media_type or label_of(data))
    if is_named_as_a_document(name):
        kind = TEXT_KINDS.get(suffix_of(name), "")
    elif kind not in (HTML, MAIL, CSV):
        kind = PLAIN if re.fullmatch(r"text/(?!rtf).+|application/(json|xml)", kind) else ""
    if not kind or not _can_be(kind, charset, data):
        return bytes(data)
    file = TextFile(data)
    file.media_type = f"{kind};charset={charset}" if charset else kind
    return file


def downloaded(data: bytes, url: str, content_type: str) -> bytes:
    """Hosts label their error pages as HTML or plain text, so for those only the URL's path counts."""
    name = unquote(re.sub(r"(?s)^[^/]*//[^/?#]*|[?#].*", "", url))
    believed = is_named_as_a_document(name) or split_label(content_type)[0] in (CSV, MAIL, "text/markdown")
    return labelled(data, name, content_type) if believed else data


def split_label(media_type: str) -> tuple[str, str]:
    """The type and the charset. Either may be empty."""
    charset = re.search(r"""(?i);\s*charset=["']?([\w.:-]{1,40})""", media_type)
    return media_type.partition(";")[0].strip().lower(), charset[1] if charset else ""


def stated_charset(data: bytes) -> str:
    """That of an XML file or a web page. One that can be read as ASCII is not in UTF-16, whatever it states."""
    stated = _STATED_CHARSET.search(data[:4096])
    return stated[1].decode() if stated and not stated[1].lower().startswith((b"utf-16", b"unicode")) else ""


def where_needed(data: bytes, charset: str) -> str:
    """A charset that was given for many senders' files is not for those in UTF-8, or that name another themselves."""
    if data.startswith(UTF_16_MARKS) or stated_charset(data).lower() not in ("", "utf-8"):
        return ""
    try:
        data.decode()
    except UnicodeError:
        return charset
    return ""


def suffix_of(name: str) -> str:
    return PurePosixPath(name[-255:].strip()).suffix.lower()


def is_named_as_a_document(name: str) -> bool:
    return suffix_of(name) in (*SUFFIXES, *_UNREAD)


def is_litter(name: str) -> bool:
    return any(step.startswith(_LITTER) for step in name.split("/"))


def why_unread(name: str) -> str | None:
    if not (kind := _UNREAD.get(suffix := suffix_of(name))):
        return None
    way_out = {"an archive": "unpack it", "mail": "save it as .eml"}.get(kind, "save it as a PDF")
    return f"it is {kind} ({suffix}), which cannot be read; {way_out}"


def why_unknown(data: bytes) -> str:
    kind = next(kind for start, kind in _UNKNOWN_KINDS.items() if re.match(start, data[:1024]))
    return f"not an image or a document in a known format: it is {kind}"


def shown_name(name: str) -> str:
    """On one line, and no longer than a file system allows."""
    return " ".join("".join(each if each.isprintable() else " " for each in name[:255]).split())


def _can_be(kind: str, charset: str, data: bytes) -> bool:
    start = data[:1029]
    if b"\0" in start:  # as in every picture and archive
        return start.startswith(UTF_16_MARKS) or charset.lower().startswith("utf-16")
    is_pdf = start.startswith(b"%PDF-") or (kind != MAIL and b"%PDF-" in start and b"%%EOF" in data[-1024:])
    return bool(data) and not is_pdf and (kind == HTML or not _WEB_PAGE.match(start))
