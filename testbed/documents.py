"""PDFs for tests, written object by object, so that each can be wrong in just one way."""

import hashlib
import zlib

A4 = "0 0 595 842"
FONT = "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>"


def stream(content, entries=""):
    packed = zlib.compress(content if isinstance(content, bytes) else content.encode("cp1252"))
    return f"<< /Filter /FlateDecode /Length {len(packed)} {entries} >>\nstream\n".encode() + packed + b"\nendstream"


def assembled(objects, trailer=""):
    """The objects are numbered from 1, and the first is the catalog."""
    data, offsets = b"%PDF-1.7\n", []
    for number, body in enumerate(objects, start=1):
        offsets.append(len(data))
        data += b"%d 0 obj\n%b\nendobj\n" % (number, body if isinstance(body, bytes) else body.encode("cp1252"))
    table = "".join(f"{offset:010} 00000 n \n" for offset in offsets)
    size = len(objects) + 1
    end = f"xref\n0 {size}\n0000000000 65535 f \n{table}trailer\n<< /Size {size} /Root 1 0 R {trailer} >>\n"
    return data + f"{end}startxref\n{len(data)}\n%%EOF\n".encode()


def pdf(*contents, box=A4, page="", catalog="", resources="", extra=(), trailer=""):
    """A page for each content. Object 3 is the font /F, and the `extra` objects are numbered from 4."""
    first = 4 + len(extra)
    numbers = range(first, first + 2 * len(contents), 2)
    kids = " ".join(f"{number} 0 R" for number in numbers)
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(contents)} >>",
        FONT,
        *extra,
    ]
    for number, content in zip(numbers, contents, strict=True):
        uses = f"/Resources << /Font << /F 3 0 R >> {resources} >> /Contents {number + 1} 0 R"
        objects += [f"<< /Type /Page /Parent 2 0 R /MediaBox [{box}] {uses} {page} >>", stream(content)]
    return assembled(objects, trailer)


def words(text, size=24, at="50 700"):
    return f"BT /F {size} Tf {at} Td ({text}) Tj ET "


def filled(colour, area=A4):
    return f"{colour} rg {area} re f "


def text_pdf(*texts, **options):
    return pdf(*map(words, texts), **options)


def strip_pdf(*texts):
    """Its pages are strips of 1,540 x 56 pixels, which a model sees quickly: 112 tokens each."""
    return pdf(*(words(text, at="9 7") for text in texts), box="0 0 825 30")


def _rc4(key, data):
    state, j = list(range(256)), 0
    for i in range(256):
        j = (j + state[i] + key[i % len(key)]) % 256
        state[i], state[j] = state[j], state[i]
    result, j = bytearray(), 0
    for count, byte in enumerate(data, start=1):
        i = count % 256
        j = (j + state[i]) % 256
        state[i], state[j] = state[j], state[i]
        result.append(byte ^ state[(state[i] + state[j]) % 256])
    return bytes(result)


def encrypted(text, password):
    """By revision 2 of the standard security handler. With an empty password, anyone can open it."""
    padding = bytes.fromhex("28BF4E5E4E758A4164004E56FFFA01082E2E00B6D0683E802F0CA9FE6453697A")
    owner, identity, rights = bytes(32), bytes(16), (-64).to_bytes(4, "little", signed=True)
    key = hashlib.md5((password + padding)[:32] + owner + rights + identity).digest()[:5]
    handler = f"<< /Filter /Standard /V 1 /R 2 /P -64 /O <{owner.hex()}> /U <{_rc4(key, padding).hex()}> >>"
    trailer = f"/Encrypt 4 0 R /ID [<{identity.hex()}> <{identity.hex()}>]"
    packed = zlib.compress(words(text).encode())
    content_key = hashlib.md5(key + (6).to_bytes(5, "little")).digest()[:10]  # of object 6, generation 0
    return text_pdf(text, extra=[handler], trailer=trailer).replace(packed, _rc4(content_key, packed))


def slow_pdf(fills):
    """It opens at once, and each fill is a blend over the whole page."""
    return pdf("/G gs " + filled("1 0 0") * fills, resources="/ExtGState << /G << /ca 0.5 /BM /Hue >> >>")


def greedy_pdf():
    """A few kilobytes of forms that each hold the next many times over: a billion objects once they are opened."""
    form = "/Type /XObject /Subtype /Form /BBox [0 0 9 9] /Resources << /XObject << /X {} 0 R >> >>"
    forms = [stream("/X Do " * 40, form.format(number + 1)) for number in range(4, 9)]
    last = stream(filled("0 0 0") * 5000, "/Type /XObject /Subtype /Form /BBox [0 0 9 9]")
    return pdf("/X Do", resources="/XObject << /X 4 0 R >>", extra=[*forms, last])
