"""What the user asked for, and every check of it that needs no model."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mistral_serve.batch.journal import journal_of
from mistral_serve.batch.prompts import wanted_columns
from mistral_serve.batch.readers.csv import CsvTable
from mistral_serve.batch.readers.folder import Folder, FolderOfPages
from mistral_serve.batch.readers.jsonl import JsonLinesTable
from mistral_serve.batch.readers.table import ParquetTable, Table
from mistral_serve.batch.readers.text import TextTable
from mistral_serve.batch.readers.xlsx import XlsxTable
from mistral_serve.batch.writers.parquet import write_csv, write_jsonl, write_parquet
from mistral_serve.batch.writers.xlsx import write_xlsx
from mistral_serve.chat.grammar.json_schema import check_schema
from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.protocols.flags import FLAGS
from mistral_serve.schemas import ChatRequest
from mistral_serve.settings import Settings

WRITERS = {".jsonl": write_jsonl, ".csv": write_csv, ".parquet": write_parquet, ".xlsx": write_xlsx}


@dataclass(frozen=True)
class Job:
    input: Path
    output: Path
    prompt: str | None = None
    system: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # fields of ChatRequest
    limit: int | None = None
    recursive: bool = False
    per_page: bool = False
    sheet: str | None = None
    encoding: str | None = None


def shared_request(job: Job, settings: Settings) -> ChatRequest:
    """The options alone, so that a wrong one stops the job here and not in each row."""
    if job.limit is not None and job.limit < 1:
        raise InvalidRequest("--limit", "it must be 1 or more")
    if job.options.get("confidence") and job.options.get("json_schema") is None:
        raise InvalidRequest("--confidence", "it scores the fields of a schema, so it needs --json-schema")
    with errors_renamed(lambda error: error.at(FLAGS.get(error.path[0], error.field))):
        request = ChatRequest.parse({"messages": [{"role": "user"}], **job.options})
        if request.json_schema is not None:
            check_schema(request.json_schema, "json_schema", settings.max_json_depth)
    return request


def check_output(job: Job) -> None:
    if job.output.suffix.lower() not in WRITERS:
        raise InvalidRequest("OUTPUT", f"the name must end in .jsonl, .csv, .parquet or .xlsx, and it is {job.output}")
    if not job.output.parent.is_dir():
        raise InvalidRequest("OUTPUT", f"there is no folder {job.output.parent}")
    if job.output.exists() and not job.output.is_file():
        raise InvalidRequest("OUTPUT", f"{job.output} is not a file")
    if job.output.exists() and job.input.exists() and job.output.samefile(job.input):
        raise InvalidRequest("OUTPUT", "it is the same file as INPUT; choose another name")


def open_input(job: Job, settings: Settings) -> Table:
    table = _open_folder(job, settings) if job.input.is_dir() else _open_file(job, settings)
    for flag, value, kind, described in (
        ("--recursive", job.recursive, Folder, "a folder"),
        ("--per-page", job.per_page, Folder, "a folder"),
        ("--sheet", job.sheet, XlsxTable, "a workbook"),
        ("--encoding", job.encoding, TextTable, "a text file"),
    ):
        if value and not isinstance(table, kind):
            raise InvalidRequest(flag, f"it is for {described}, and {job.input} is not one")
    return table


def _open_folder(job: Job, settings: Settings) -> Table:
    if job.prompt is None:
        raise InvalidRequest("--prompt", 'a folder of images needs one, such as --prompt "Describe the image"')
    output = job.output.parent.resolve() / job.output.name
    own_files = {output, journal_of(output)}
    if job.per_page:
        return FolderOfPages(job.input, job.recursive, own_files, settings)
    return Folder(job.input, job.recursive, own_files)


def _open_file(job: Job, settings: Settings) -> Table:
    path, suffix = job.input, job.input.suffix.lower()
    if not path.is_file():
        raise InvalidRequest("INPUT", f"there is no file or folder {path}")
    if suffix in (".csv", ".tsv", ".txt"):
        return CsvTable(path, wanted_columns(job.prompt), job.encoding)
    if suffix in (".xlsx", ".xlsm"):
        return XlsxTable(path, wanted_columns(job.prompt), job.sheet)
    if suffix in (".jsonl", ".ndjson"):
        return JsonLinesTable(path, settings.max_json_depth, job.encoding)
    if suffix == ".parquet":
        return ParquetTable(path)
    raise InvalidRequest(
        "INPUT", f"{path} must be a .jsonl, .csv, .txt, .xlsx or .parquet file, or a folder of PDFs and images"
    )
