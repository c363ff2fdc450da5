"""From a request's files to documents, which together stay within its limits."""

import hashlib
import weakref
from collections import deque
from collections.abc import Mapping

from mistral_serve.documents.document import Document, Notes
from mistral_serve.documents.fetch import fetch_file, fetch_files, file_parts
from mistral_serve.documents.kinds import HTML, label_of, labelled
from mistral_serve.documents.limits import Limits, Refused, blaming
from mistral_serve.documents.readers import reader_for
from mistral_serve.errors import FieldPath
from mistral_serve.runtime.workers import TEXT_WORKERS
from mistral_serve.schemas import ChatRequest, Part
from mistral_serve.settings import Settings

Documents = Mapping[FieldPath, Document]  # by the place of each file in its request

# Requests share the bytes of one file, and what is known of them. A batch job has a request in flight for each of a
# document's next hundred pages, and none of them should go through the whole file. As in every cache, the salt must be
# equal too, or a quick answer would tell that another tenant has the file open.
_IN_FLIGHT: weakref.WeakValueDictionary[tuple[str, bytes, str], Notes] = weakref.WeakValueDictionary()
_BEING_PAGED: deque[Notes] = deque(maxlen=1)  # stays alive even when all its pages in flight end together


async def read_documents(request: ChatRequest, settings: Settings, longest_side: int) -> Documents:
    files = await fetch_files(request, settings)
    limits = Limits(settings, longest_side)  # anew, for what the files unpack to
    documents, known = {}, dict[Part, Document]()
    for field, part in file_parts(request).items():
        with blaming(field):
            if part in known:
                limits.add_pages(len(known[part].pages))
            else:
                data = as_sent(files[part.source], part)
                known[part] = await read_document(data, limits, part.name, part.page, request.cache_salt)
        documents[field] = known[part]
    return documents


def as_sent(data: bytes, part: Part) -> bytes:
    """A client that fetched a login page in place of a picture may pass it on with its true label."""
    return bytes(data) if part.for_picture and label_of(data).startswith(HTML) else data


async def read_document(data: bytes, limits: Limits, name: str = "", only_page: int = 0, salt: str = "") -> Document:
    data = labelled(data, name) if name else data
    reader = reader_for(data, limits)
    reader.notes = _IN_FLIGHT.setdefault((salt, data, label_of(data)), reader.notes)
    reader.data = reader.notes.setdefault("data", data)
    if only_page:
        _BEING_PAGED.append(reader.notes)
    if "digest" not in reader.notes:
        reader.notes["digest"] = await TEXT_WORKERS.run(len(data), _digest, data)
    count = await reader.count()
    if only_page > count:
        raise Refused(f"there is no page {only_page:,}; the file ends with page {count:,}")
    limits.add_pages(1 if only_page else count)
    numbers = [only_page] if only_page else list(range(1, count + 1))
    return Document(name, reader.notes["digest"], dict(zip(numbers, await reader.pages(numbers), strict=True)))


def _digest(data: bytes) -> bytes:
    digest = hashlib.sha256(data)
    digest.update(label_of(data).encode())  # under another label, the same bytes may hold other pictures
    return digest.digest()


async def count_pages(source: str | bytes, settings: Settings) -> int:
    limits = Limits(settings)
    with blaming("image"):
        return await reader_for(await fetch_file(source, limits), limits).count()
