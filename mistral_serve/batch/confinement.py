"""Which local files a table may name. It is often somebody else's data, and its answers go back to them."""

import os
from pathlib import Path

from mistral_serve.documents.kinds import ZIP_STARTS, is_named_as_a_document, label_of, why_unknown
from mistral_serve.documents.local_files import find_file
from mistral_serve.documents.readers import PICTURED
from mistral_serve.errors import InvalidRequest


def require_fit_for_a_table(source: str, data: bytes, folder: Path) -> None:
    """A picture or a PDF may lie anywhere. Text may hold keys, so it must be a document in the table's own folder.

    Whatever else a row names is refused here already, before an answerer could send it to another machine.
    """
    if not label_of(data) and any(reader.recognizes(data) for reader in PICTURED):
        return
    path, home = Path(os.path.realpath(find_file(source, folder))), os.path.realpath(folder)
    if not (is_named_as_a_document(path.name) or data.startswith(ZIP_STARTS)):
        cause = why_unknown(data)
    elif not path.is_relative_to(home) or any(step.startswith(".") for step in path.relative_to(home).parts):
        cause = "not an image or a PDF; a table may name other files only within its own folder, and no hidden ones"
    else:
        return
    raise InvalidRequest(f"image {source.removeprefix('./'):.200}", cause)
