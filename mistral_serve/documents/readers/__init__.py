"""A reader for each kind of file. A new kind is a file here, and a line in READERS."""

import re

from mistral_serve.documents.document import Reader
from mistral_serve.documents.limits import Limits, Refused
from mistral_serve.documents.readers import pdf, picture, tiff

# The first that recognizes a file's bytes reads it. The suffixes only pick files out of a folder.
READERS: dict[type[Reader], str] = {
    pdf.Pdf: ".pdf",
    tiff.Tiff: ".tif .tiff",
    picture.Picture: ".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .png .webp",
}
SUFFIXES = " ".join(READERS.values()).split()

_OTHER_KINDS = {
    rb"\Z": "empty",
    rb"(?is)\W*(!doctype html|html|head|body)": "a web page",
    rb"(?is).*<svg": "an SVG drawing",
    rb"PK\x03\x04": "a ZIP archive or an Office file",
    rb"": "something else, or cut off",
}


def reader_for(data: bytes, limits: Limits) -> Reader:
    for reader in READERS:
        if reader.recognizes(data):
            return reader(data, limits)
    kind = next(kind for start, kind in _OTHER_KINDS.items() if re.match(start, data[:1024]))
    raise Refused(f"not an image or a document in a known format ({', '.join(SUFFIXES)}): it is {kind}")
