"""MLflow's table formats, from plain JSON values to requests. The logged model and `/invocations` share it."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, create_model
from typing_extensions import TypedDict

from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.protocols.answer_bounds import bounded, whole_text
from mistral_serve.schemas import ChatRequest, Lenient, Reply, explained, sent_as, validate
from mistral_serve.schemas.json_text import parse_json
from mistral_serve.settings import Settings

FORMATS = ("dataframe_records", "dataframe_split", "inputs", "instances")
# With their types in MLflow. Its params are scalars and flat lists, so the other fields come only as columns.
PARAMS = {
    "max_tokens": "long", "temperature": "double", "top_p": "double", "top_k": "long", "repetition_penalty": "double",
    "presence_penalty": "double", "frequency_penalty": "double", "seed": "long", "stop": "string",
    "ignore_eos": "boolean", "min_p": "double", "think": "boolean",
}  # fmt: skip
# Tables have data of their own under these names, so such a cell is an option only if it holds an option's value.
COMMON_NAMES = ("confidence", "think", "verbosity")

Row = Mapping[str, Any]


class RowRequest(ChatRequest):
    """A table's other columns, such as an id, are ignored, as MLflow ignores them."""

    model_config = ConfigDict(extra="ignore")


class SplitTable(BaseModel):
    columns: list[str]
    data: list[list[Any]]


# Rows and params are validated only once they are joined, so the spec is told what they will have to be.
_PARAM_FIELDS: dict[str, Any] = {
    name: (field.annotation, field) for name, field in RowRequest.model_fields.items() if name in PARAMS
}
_Params = Annotated[dict[str, Any], sent_as(create_model("TableParams", **_PARAM_FIELDS))]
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
        if self.dataframe_split:
            return _join_cells(self.dataframe_split)
        [form] = self.model_fields_set.intersection(FORMATS)
        table = getattr(self, form)
        return table if isinstance(table, list) else [table]


class Predictions(TypedDict):
    """One text for each row, in order."""

    predictions: list[str]


def is_chat(body: Any) -> bool:
    """Bare `messages` is a chat request, as it is to MLflow's scoring server. All else is a table."""
    return isinstance(body, Mapping) and "messages" in body


def read_rows(body: Any, settings: Settings, *, reasons: bool = False) -> list[ChatRequest]:
    """One request for each conversation, in order. A model that `reasons` gets a larger bound by default."""
    if not isinstance(body, Mapping) or sum(body.get(form) is not None for form in FORMATS) != 1:
        raise InvalidRequest("request", f"send a JSON object with `messages`, or with just one of {', '.join(FORMATS)}")
    table = validate(TableRequest, body)
    params = {name: table.params[name] for name in PARAMS if not is_gap(table.params.get(name))}

    requests = []
    rows = (row for record in table.records() for row in spread(record))
    for index, row in enumerate(rows):
        columns = {name: row[name] for name in ChatRequest.model_fields if _is_option(name, row.get(name))}
        try:
            requests.append(_request(params | columns, settings, reasons))
        except InvalidRequest as error:
            name = error.path[0]
            if name in params and name not in columns:
                raise error.at("params", *error.path) from None
            raise in_row(index, error) from None
    return requests


def write_row(index: int, request: ChatRequest, reply: Reply) -> str:
    with errors_renamed(partial(in_row, index)):
        return whole_text(request, reply)


def in_row(index: int, error: InvalidRequest) -> InvalidRequest:
    return error.at("rows", index, *error.path)


def is_gap(value: Any) -> bool:
    """pandas fills the cells that a row leaves out with None or NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def spread(record: Row) -> Iterator[Row]:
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
    for index in range(len(conversations)):
        yield {**record, **{name: column[index] for name, column in columns.items()}}


def _is_option(name: str, cell: Any) -> bool:
    if name not in COMMON_NAMES:
        return not is_gap(cell)
    return cell in ("low", "high") if name == "verbosity" else isinstance(cell, bool)


def _join_cells(table: SplitTable) -> list[dict[str, Any]]:
    for index, cells in enumerate(table.data):
        if len(cells) != len(table.columns):
            raise InvalidRequest(("rows", index), f"has {len(cells)} cells for {len(table.columns)} columns")
    return [dict(zip(table.columns, cells, strict=True)) for cells in table.data]


def _request(fields: dict[str, Any], settings: Settings, reasons: bool) -> ChatRequest:
    if isinstance(fields.get("messages"), str):
        raise InvalidRequest("messages", "must be a list of messages, not a string; if it is JSON, json.loads it first")
    if isinstance(fields.get("json_schema"), str):  # SQL has no type for a schema but a string
        fields["json_schema"] = parse_json(fields["json_schema"], "json_schema", settings.max_json_depth)
    request = RowRequest.parse(fields, max_parts=settings.max_parts)
    may_call_tools = request.tools and request.tool_choice != "none"
    beyond_text = {"tools": may_call_tools, "logprobs": request.logprobs, "confidence": request.confidence}
    for name, asked in beyond_text.items():
        if asked:
            raise InvalidRequest(name, "a row's answer is only its text; send a chat request instead")
    return bounded(request, reasons=reasons)  # the whole table waits for its longest answer
