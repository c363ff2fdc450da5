"""INPUT, as rows. A new format is a file here, and a line in READERS."""

from pkgutil import resolve_name

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.readers.table import Table
from mistral_serve.documents.kinds import SUFFIXES
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import Settings

# By name, so that a job imports only the library of its own format.
READERS = {
    **dict.fromkeys([".jsonl", ".ndjson"], "jsonl:JsonLinesTable"),
    **dict.fromkeys([".csv", ".tsv", ".txt"], "csv:CsvTable"),
    **dict.fromkeys([".xlsx", ".xlsm"], "xlsx:XlsxTable"),
    ".parquet": "parquet:ParquetTable",
}
_ONLY_FOR = {
    "recursive": "a folder",
    "per_page": "a folder or a document",
    "sheet": "a workbook",
    "encoding": "a text file or a folder",
}


def open_input(job: Job, settings: Settings) -> Table:
    path = job.input
    if not path.is_file() and not path.is_dir():
        raise InvalidRequest("INPUT", f"there is no file or folder {path}")
    suffix = path.suffix.lower()
    name = "folder:Folder" if path.is_dir() or (suffix in SUFFIXES and suffix not in READERS) else READERS.get(suffix)
    if name is None:
        raise InvalidRequest(
            "INPUT", f"{path} must be a folder, a document, a picture or a table: {', '.join(READERS)}"
        )
    reader: type[Table] = resolve_name(f"{__name__}.{name}")
    for option, kind in _ONLY_FOR.items():
        if getattr(job, option) and option not in reader.options:
            raise InvalidRequest(f"--{option.replace('_', '-')}", f"it is for {kind}, and {path} is not one")
    return reader(job, settings)
