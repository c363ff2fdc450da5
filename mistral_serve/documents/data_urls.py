"""The bytes of a data: URL, as people really write them.

Not by `urllib`, which turns URL-safe base64 into other bytes without a word. It also decodes a URL whole, which stalls
every stream, and on Python 3.11 takes over 70 times the size of an escaped one in memory.
"""

import base64
import re
from urllib.parse import unquote_to_bytes

from mistral_serve.documents.kinds import label_of, labelled
from mistral_serve.documents.refusal import Refused

# A call into C holds the interpreter's lock, so one call over 43 MiB would stall the event loop even from a thread.
_PIECE = 1 << 18
# Twice where a client adds the prefix to a browser's data: URL. b'...' is what an f-string makes of Python's bytes.
_HEADER = re.compile(r"""(?:\s{0,99}data:[^,]{0,999},){1,2}\s{0,99}(?P<quote>b')?""", re.IGNORECASE)
_LOOKS_LIKE_BASE64 = re.compile(r"[A-Za-z0-9+/_-]{32}")
_USUAL_ALPHABET = bytes.maketrans(b"-_ ", b"+/+")


def data_url(data: bytes) -> str:
    return f"data:{label_of(data) or 'application/octet-stream'};base64," + base64.b64encode(data).decode()


def is_data_url(url: str) -> bool:
    return url[:104].lstrip().lower().startswith("data:")


def read_data_url(url: str, max_bytes: int) -> bytes:
    """Decode the URL, and stop soon after `max_bytes`. Its label counts only for text."""
    header = _HEADER.match(url)
    if not header:
        raise Refused("the data: URL has no comma before its content; write data:image/png;base64,...")
    start, tail = header.end(), url[-99:]
    stop = len(url) - len(tail) + len(tail.rstrip()) - bool(header["quote"])
    label = header[0].lower().rpartition("data:")[2].partition(",")[0]
    is_base64 = "base64" in header[0].lower() or (
        _LOOKS_LIKE_BASE64.match(url, start) and not label.startswith("text/")
    )
    # Passing through a web form turns every + into a space. Other white space only wraps lines.
    spaces_were_pluses = (stop - start) % 4 == 0 and not any(mark in url for mark in ("+", "\n", "%2B"))
    blanks = b"\t\r\n" if spaces_were_pluses else b"\t\r\n "

    data, rest = bytearray(), b""
    while start < stop and len(data) <= max_bytes:
        end = min(start + _PIECE, stop)
        if end < stop and (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        piece, start = unquote_to_bytes(url[start:end]), end
        if is_base64:
            piece, rest = _from_base64(rest + piece.translate(_USUAL_ALPHABET, blanks), last=end == stop)
        data += piece
    return labelled(bytes(data), "", label)


def _from_base64(text: bytes, last: bool) -> tuple[bytes, bytes]:
    """Its bytes, and its end, which may be padding and so waits for the next piece. Padding may be missing."""
    if last:
        text = text.rstrip(b"=")
        text += b"=" * (-len(text) % 4)
    whole = len(text) if last else max(len(text) - 8, 0) // 4 * 4
    try:
        return base64.b64decode(text[:whole], validate=True), text[whole:]
    except ValueError:
        raise Refused("the data: URL's content is not valid base64, or is cut off") from None
