"""Which local files a table may name. It is often somebody else's data, and its answers go back to them."""

import os
from pathlib import Path

from mistral_serve.documents.kinds import why_unknown
from mistral_serve.documents.local_files import find_file
from mistral_serve.documents.readers import PICTURED
from mistral_serve.documents.readers.compound import Compound
from mistral_serve.errors import InvalidRequest


def require_fit_for_a_table(source: str, data: bytes, folder: Path) -> None:
    """A picture or a PDF may lie anywhere. Text may hold keys, so it must lie beside the table or below it.

    What no reader knows is refused here already, before an answerer could send it to another machine.
    """
    if Compound.recognizes(data):
        path, home = Path(os.path.realpath(find_file(source, folder))), os.path.realpath(folder)
        if path.is_relative_to(home) and not any(step.startswith(".") for step in path.relative_to(home).parts):
            return
        cause = "a table may name such a file only if it is in the table's own folder or below it, and is not hidden"
    elif any(reader.recognizes(data) for reader in PICTURED):
        return
    else:
        cause = why_unknown(data)
    raise InvalidRequest(f"image {source.removeprefix('./'):.200}", cause)
