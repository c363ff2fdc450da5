"""OUTPUT, in each format. A new one is a file here, and a line in WRITERS."""

from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.writers.result import Result
from mistral_serve.errors import InvalidRequest

# By name, so that a job imports only the library of its own format.
WRITERS = {
    ".jsonl": "jsonl:write_jsonl",
    ".csv": "csv:write_csv",
    ".parquet": "parquet:write_parquet",
    ".xlsx": "xlsx:write_xlsx",
}


def writer_for(job: Job) -> Callable[[Path, Result], None]:
    path = job.output
    if path.suffix.lower() not in WRITERS:
        *others, last = WRITERS
        raise InvalidRequest("OUTPUT", f"the name must end in {', '.join(others)} or {last}, and it is {path}")
    if not path.parent.is_dir():
        raise InvalidRequest("OUTPUT", f"there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise InvalidRequest("OUTPUT", f"{path} is not a file")
    if path.exists() and job.input.exists() and path.samefile(job.input):
        raise InvalidRequest("OUTPUT", "it is the same file as INPUT; choose another name")
    return resolve_name(f"{__name__}.{WRITERS[path.suffix.lower()]}")
