"""OUTPUT as JSON Lines."""

from pathlib import Path

from mistral_serve.batch.cells import as_json
from mistral_serve.batch.writers.result import Result


def write_jsonl(path: Path, result: Result) -> None:
    with path.open("wb") as file:
        file.writelines(f"{as_json(row)}\n".encode() for row in result.rows())
