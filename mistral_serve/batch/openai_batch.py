"""OpenAI's Batch format: a whole chat request on each line of INPUT, and a result line for each in OUTPUT."""

import uuid
from pathlib import Path
from typing import Any

from mistral_serve.batch.answers import Answer
from mistral_serve.batch.arguments import Job
from mistral_serve.batch.cells import as_json, as_text, cell, fold, is_blank
from mistral_serve.batch.prompts import Question, system_turn
from mistral_serve.batch.readers.jsonl import JsonLinesTable
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.batch.writers.result import Result
from mistral_serve.errors import InvalidRequest
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.refusals import Refusal
from mistral_serve.schemas.json_text import parse_json
from mistral_serve.settings import Settings

ROUTE = "/v1/chat/completions"


def holds_requests(table: Table) -> bool:
    names = set(map(fold, table.columns))
    return isinstance(table, JsonLinesTable) and {"custom_id", "body"} <= names and not {"prompt", "messages"} & names


class RequestReader:
    """The job's `options` count where a request leaves them out."""

    def __init__(self, job: Job, settings: Settings) -> None:
        if job.output.suffix.lower() != ".jsonl":
            raise InvalidRequest("OUTPUT", "INPUT is in OpenAI's Batch format, so the results go to a .jsonl file")
        if job.options.get("confidence"):
            raise InvalidRequest("--confidence", "the result lines of OpenAI's Batch format have no place for it")
        if job.sources:
            raise InvalidRequest("--sources", "the result lines of OpenAI's Batch format have no place for them")
        self._system = system_turn(job.system)
        self._options = _given(job.options)
        self._settings = settings
        self._ids: set[str] = set()

    def question(self, row: Row) -> Question:
        self._require_new_id(cell(row.cells, "custom_id"))
        url = cell(row.cells, "url")
        if not is_blank(url) and not as_text(url).strip().rstrip("/").endswith(ROUTE.removeprefix("/v1")):
            raise InvalidRequest("url", f"a batch job serves only {ROUTE}, not {as_text(url):.60}")
        body = cell(row.cells, "body")
        if isinstance(body, str):
            body = parse_json(body, "body", self._settings.max_json_depth)
        if not isinstance(body, dict):
            raise InvalidRequest("body", "it must be a chat request, as a JSON object")

        defaults = dict(self._options)
        if body.get("response_format"):
            defaults.pop("json_schema", None)
        body = defaults | _given(body)
        messages = Chat(body, self._settings).chat.messages
        del body["messages"]
        return Question([*self._system, *messages], "messages", body)

    def _require_new_id(self, custom_id: Any) -> None:
        if is_blank(custom_id):
            raise InvalidRequest("custom_id", "the line has none")
        if as_text(custom_id) in self._ids:
            raise InvalidRequest("custom_id", f"an earlier line has {as_text(custom_id):.100} too")
        self._ids.add(as_text(custom_id))


def write_results(path: Path, result: Result) -> None:
    with path.open("wb") as file:
        file.writelines(f"{as_json(_result_line(answer, cells))}\n".encode() for answer, cells in result.answered())


def _result_line(answer: Answer, cells: dict[str, Any]) -> dict[str, Any]:
    # Programs look for a failure in `error` or in the status, so both tell of it.
    status, body, error = 200, answer.completion, None
    if answer.error:
        status = 500 if answer.code == "engine_error" else 400
        body = Chat.error(Refusal(status, answer.error, code=answer.code))
        error = {"code": answer.code or body["error"]["type"], "message": answer.error}
    custom_id = next((value for name, value in cells.items() if fold(name) == "custom_id"), None)
    line_id = uuid.uuid5(uuid.NAMESPACE_OID, as_json([custom_id, body])).hex  # so that a rerun writes the same file
    response = {"status_code": status, "request_id": f"req_{line_id}", "body": body}
    return {"id": f"batch_req_{line_id}", "custom_id": custom_id, "response": response, "error": error}


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
