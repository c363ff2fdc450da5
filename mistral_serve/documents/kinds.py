"""Which files show the model something. A suffix only picks files out of a folder: their bytes decide the format."""

import re

SUFFIXES = (
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jpeg", ".jpg", ".pdf", ".png", ".tif", ".tiff", ".webp",
)  # fmt: skip

# Viewers take a PDF with a line or two of a server's noise before it. A picture's first bytes are not all text.
_PDF = re.compile(rb"(\xef\xbb\xbf)?[\t\r\n -~]{0,1000}%PDF-")
_HEIC = re.compile(rb"....ftyp(hei|hev|mif1|msf1)", re.DOTALL)
_NOT_PICTURES = {
    rb"\Z": "empty",
    rb"(?is)\W*(!doctype html|html|head|body)": "a web page",
    rb"(?is).*<svg": "an SVG drawing",
    rb"PK\x03\x04": "a ZIP archive or an Office file",
}


def is_pdf(data: bytes) -> bool:
    return bool(_PDF.match(data))


def is_heic(data: bytes) -> bool:
    return bool(_HEIC.match(data))


def other_kind(data: bytes) -> str:
    """What a file that cannot be read seems to be, for an error."""
    kinds = (kind for start, kind in _NOT_PICTURES.items() if re.match(start, data[:1024]))
    return next(kinds, "something else, or cut off")
