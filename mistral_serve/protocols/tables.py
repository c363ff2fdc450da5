"""MLflow's table formats, from plain JSON values to requests. The logged model and `/invocations` share it."""

import math
from collections import ChainMap
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model
from typing_extensions import TypedDict

from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.llm import LLM
from mistral_serve.protocols.answer_bounds import bounded, row_text
from mistral_serve.protocols.base import Body, Replies, WireFormat
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.misspellings import refuse_misspellings
from mistral_serve.protocols.refusals import ErrorBody, Refusal
from mistral_serve.schemas import ChatRequest, Lenient, explained, sent_as, validate
from mistral_serve.schemas.json_text import parse_json

FORMATS = ("dataframe_records", "dataframe_split", "inputs", "instances")
# With their types in MLflow. Its params are scalars and flat lists, so the other fields come only as columns.
PARAMS = {
    "max_tokens": "long", "temperature": "double", "top_p": "double", "top_k": "long", "repetition_penalty": "double",
    "presence_penalty": "double", "frequency_penalty": "double", "seed": "long", "stop": "string",
    "ignore_eos": "boolean", "min_p": "double", "think": "boolean", "cache_salt": "string",
}  # fmt: skip
# Tables have data of their own under these names, so such a cell is an option only if it holds an option's value.
COMMON_NAMES = ("confidence", "think", "verbosity")
SHAREABLE = ("cache_salt", "json_schema", "logit_bias", "stop", "tool_choice")
ERROR_CODES = {
    401: "UNAUTHENTICATED", 403: "PERMISSION_DENIED", 429: "REQUEST_LIMIT_EXCEEDED", 500: "INTERNAL_ERROR",
    503: "TEMPORARILY_UNAVAILABLE",
}  # fmt: skip


class RowRequest(ChatRequest):
    """A table's other columns, such as an id, are ignored, as MLflow ignores them."""

    model_config = ConfigDict(extra="ignore")


class SplitTable(BaseModel):
    columns: list[str] = Field(fail_fast=True)
    data: list[list[Any]] = Field(fail_fast=True)


# Rows and params are validated only once they are joined, so the spec is told what they will have to be.
_PARAM_FIELDS: dict[str, Any] = {
    name: (field.annotation, field) for name, field in RowRequest.model_fields.items() if name in PARAMS
}
TableParams = create_model("TableParams", __base__=Lenient, **_PARAM_FIELDS)
_Params = Annotated[dict[str, Any], sent_as(TableParams)]
_Rows = Annotated[list[dict[str, Any]], sent_as(list[RowRequest])]
_NOT_ROWS = explained('must be a list of rows, such as [{"messages": [...]}]')
_NOT_SPLIT = explained("needs `columns`, a list of names, and `data`, a list of rows that are lists")
_EXAMPLE: dict[str, Any] = {
    "dataframe_records": [{"messages": [{"role": "user", "content": "Hello"}]}],
    "params": {"max_tokens": 20},
}


class TableRequest(Lenient):
    """Rows in just one of the four forms. A row's own column, such as `max_tokens`, wins over `params`."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    dataframe_records: Annotated[_Rows, _NOT_ROWS] = Field(default=[])
    dataframe_split: Annotated[SplitTable | None, _NOT_SPLIT] = None
    inputs: Annotated[_Rows | dict[str, Any], _NOT_ROWS] = Field(default=[], description="Rows, or columns by name.")
    instances: Annotated[_Rows | dict[str, Any], _NOT_ROWS] = Field(default=[])
    params: Annotated[_Params, explained("must be an object")] = Field(default={})

    def records(self) -> list[dict[str, Any]]:
        if split := self.dataframe_split:
            for index, cells in enumerate(split.data):
                if len(cells) != len(split.columns):
                    raise InvalidRequest(("rows", index), f"has {len(cells)} cells for {len(split.columns)} columns")
            return [dict(zip(split.columns, cells, strict=True)) for cells in split.data]
        [form] = self.model_fields_set.intersection(FORMATS)
        table = getattr(self, form)
        return table if isinstance(table, list) else [table]


class Predictions(TypedDict):
    """One text for each row, in order."""

    predictions: list[str]


class InvocationError(ErrorBody):
    """MLflow's and Databricks' clients make their exceptions from the two keys beside OpenAI's."""

    error_code: str
    message: str


class Table(WireFormat):
    """MLflow's format. A body with `messages` is a chat request, and can stream. Any other is a table."""

    routes = {"/invocations": "invocations"}
    takes, gives, refuses, may_stream = TableRequest | Chat.takes, Predictions | Chat.gives, InvocationError, True

    @classmethod
    def read(cls, body: Body, llm: LLM) -> WireFormat:
        return Chat.read(body, llm) if "messages" in body else super().read(body, llm)  # as MLflow's server has it

    def parse(self, body: Body) -> list[ChatRequest]:
        if sum(body.get(form) is not None for form in FORMATS) != 1:
            cause = f"send a JSON object with `messages`, or with just one of {', '.join(FORMATS)}"
            raise InvalidRequest("request", cause)
        table = validate(TableRequest, body)
        refuse_misspellings(body, TableRequest)
        refuse_misspellings(table.params, TableParams, "params")
        given = {"cache_salt": body.get("cache_salt")} | table.params  # a gateway may add one to any body
        params = {name: given[name] for name in PARAMS if not is_gap(given.get(name))}

        requests = []
        self._validated: dict[tuple[str, int], Any] = {}  # by an option's name, and the id of its value in the body
        for index, row in enumerate(row for record in table.records() for row in spread(record)):
            columns = {name: row[name] for name in ChatRequest.model_fields if _is_option(name, row.get(name))}
            try:
                requests.append(self._request(params | columns))
            except InvalidRequest as error:
                in_params = error.path[0] in params.keys() - columns.keys()
                raise error.at("params", *error.path) if in_params else self.rename_error(error, index) from None
        return requests

    def rename_error(self, error: InvalidRequest, index: int = 0) -> InvalidRequest:
        return error.at("rows", index, *error.path)

    def whole(self, replies: Replies) -> Predictions:
        texts = []
        for index, [reply] in enumerate(replies):
            with errors_renamed(partial(self.rename_error, index=index)):
                texts.append(row_text(self.requests[index], reply))
        return {"predictions": texts}

    @staticmethod
    def error(refusal: Refusal) -> InvocationError:
        code = ERROR_CODES.get(refusal.status, "INVALID_PARAMETER_VALUE")
        return {**refusal.body(), "error_code": code, "message": refusal.message}

    def _request(self, fields: dict[str, Any]) -> ChatRequest:
        if isinstance(fields.get("messages"), str):
            cause = "must be a list of messages, not a string; if it is JSON, json.loads it first"
            raise InvalidRequest("messages", cause)
        # A long value that all the rows share is validated and held once, and not once for each.
        keys = {name: (name, id(fields[name])) for name in SHAREABLE if name in fields}
        known = {name: self._validated[key] for name, key in keys.items() if key in self._validated}
        fields = {name: value for name, value in fields.items() if name not in known}
        if isinstance(fields.get("json_schema"), str):  # SQL has no type for a schema but a string
            fields["json_schema"] = parse_json(fields["json_schema"], "json_schema", self.settings.max_json_depth)
        request = RowRequest.parse(fields, max_parts=self.settings.max_parts).model_copy(update=known)
        self._validated |= {key: getattr(request, name) for name, key in keys.items()}
        may_call_tools = request.tools and request.tool_choice != "none"
        beyond_text = {"tools": may_call_tools, "logprobs": request.logprobs, "confidence": request.confidence}
        for name, asked in beyond_text.items():
            if asked:
                raise InvalidRequest(name, "a row's answer is only its text; send a chat request instead")
        return bounded(request, reasons=self.reasons)  # the whole table waits for its longest answer


def is_gap(value: Any) -> bool:
    """pandas fills the cells that a row leaves out with None or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def spread(record: Body) -> Iterator[Body]:
    """MLflow makes one record of a dict of columns. Read it as pandas would: a list is a column, a scalar is shared."""
    conversations = record.get("messages")
    if not (conversations and isinstance(conversations, list) and all(isinstance(one, list) for one in conversations)):
        yield record
        return
    columns = {name: record[name] for name in ChatRequest.model_fields if isinstance(record.get(name), list)}
    for name, column in columns.items():
        if len(column) != len(conversations):
            raise InvalidRequest(
                name, f"has {len(column)} values for {len(conversations)} conversations; give one for each"
            )
    shared = dict(record)
    for index in range(len(conversations)):
        yield ChainMap({name: column[index] for name, column in columns.items()}, shared)


def _is_option(name: str, cell: Any) -> bool:
    if name not in COMMON_NAMES:
        return not is_gap(cell)
    return cell in ("low", "high") if name == "verbosity" else isinstance(cell, bool)
