"""A reader for each kind of file. A new kind is a file here, a line in READERS, and its suffix in `kinds`."""

from mistral_serve.documents.document import Reader
from mistral_serve.documents.kinds import SUFFIXES, why_unknown
from mistral_serve.documents.limits import Limits, Refused
from mistral_serve.documents.readers.compound import PICTURED, Compound

__all__ = ["PICTURED", "READERS", "SUFFIXES", "reader_for"]

# The first that recognizes a file reads it. A mail may have a PDF's signature near its start.
READERS: list[type[Reader]] = [Compound, *PICTURED]


def reader_for(data: bytes, limits: Limits) -> Reader:
    for reader in READERS:
        if reader.recognizes(data):
            return reader(data, limits)
    raise Refused(why_unknown(data))
