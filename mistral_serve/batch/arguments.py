"""What the user asked for."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mistral_serve.batch.cells import fold
from mistral_serve.chat.grammar.json_schema import check_schema
from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.protocols.flags import FLAGS
from mistral_serve.schemas import ChatRequest
from mistral_serve.settings import Settings

# Not str.format, for which the braces of a JSON example would be errors.
PLACEHOLDER = re.compile(r"\{(?!\s*\})([^{}\n]+)\}")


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
    sources: bool = False
    sheet: str | None = None
    encoding: str | None = None

    @property
    def wanted_columns(self) -> set[str]:
        """The folded names of those that the job may read. They also mark a table's header."""
        names = ["prompt", "messages"] if self.prompt is None else PLACEHOLDER.findall(self.prompt)
        return {"image", *map(fold, names)}


def shared_request(job: Job, settings: Settings) -> ChatRequest:
    """The options alone, so that a wrong one stops the job here and not in each row."""
    if job.limit is not None and job.limit < 1:
        raise InvalidRequest("--limit", "it must be 1 or more")
    if job.options.get("confidence") and job.options.get("json_schema") is None:
        raise InvalidRequest("--confidence", "it scores the fields of a schema, so it needs --json-schema")
    if job.sources and job.options.get("json_schema") is None:
        raise InvalidRequest("--sources", "it looks for the fields of a schema, so it needs --json-schema")
    with errors_renamed(lambda error: error.at(FLAGS.get(error.path[0], error.field))):
        request = ChatRequest.parse({"messages": [{"role": "user"}], **job.options})
        if request.json_schema is not None:
            check_schema(request.json_schema, "json_schema", settings.max_json_depth)
    return request
