"""The two pyfunc models. They are two because inside `predict` a chat request looks just like a table of one row."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.pyfunc import PythonModel, PythonModelContext
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.llm import CHAT_MODEL_OUTPUT_SCHEMA
from mlflow.types.schema import AnyType, Array

from mistral_serve.entrypoints.mlflow import stored
from mistral_serve.entrypoints.mlflow.telemetry import turn_off_telemetry
from mistral_serve.entrypoints.mlflow.workers import become_the_serving_worker
from mistral_serve.errors import InvalidRequest, MistralServeError, errors_renamed
from mistral_serve.generation import Generation
from mistral_serve.llm import LLM
from mistral_serve.protocols import tables
from mistral_serve.protocols.base import Event, WireFormat
from mistral_serve.protocols.chat import Chat
from mistral_serve.protocols.unsupported import UNSUPPORTED
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import ChatRequest
from mistral_serve.schemas.json_text import parse_json

Params = Mapping[str, Any] | None


class _Model(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        turn_off_telemetry()
        become_the_serving_worker()
        self.llm = LLM(stored.read_settings(context.model_config, context.artifacts))
        self.llm.model_name = context.model_config["model"]  # not the folder that MLflow unpacked it to

    def _records(self, table: Any) -> list[dict[str, Any]]:
        """The rows as JSON would bring them, under the same limits."""
        records = table.to_dict("records") if isinstance(table, pd.DataFrame) else [table]
        text = json.dumps(records, default=_plain, ensure_ascii=False)
        return parse_json(text, "request", self.llm.settings.max_json_depth)


class TableModel(_Model):
    """One conversation a row, and one string for each."""

    @staticmethod
    def signature() -> ModelSignature:
        params = [_param(name, ChatRequest.model_fields[name].default) for name in tables.PARAMS]
        return ModelSignature(_columns(*ChatRequest.model_fields), Schema([ColSpec("string")]), ParamSchema(params))

    def predict(self, model_input: pd.DataFrame, params: Params = None) -> list[str]:
        with _mlflow_errors():
            call = tables.Table.read({"dataframe_records": self._records(model_input), "params": params}, self.llm)
            return call.answer_from(self.llm.map(call.requests))["predictions"]


class ChatModel(_Model):
    """OpenAI's chat format, which MLflow calls llm/v1/chat."""

    @staticmethod
    def signature() -> ModelSignature:
        # The options that we refuse are declared too, or MLflow would drop them and the answer would ignore them.
        columns = _columns(*{**Chat.takes.model_fields, **UNSUPPORTED})
        params = ParamSchema([_param(name, None) for name in ("max_tokens", "temperature", "top_p")])
        return ModelSignature(columns, CHAT_MODEL_OUTPUT_SCHEMA, params)

    def predict(self, model_input: pd.DataFrame, params: Params = None) -> dict[str, Any]:
        with _mlflow_errors():
            call = self._read(model_input, params)
            if call.stream:
                cause = "`predict` and MLflow's server cannot stream; use `predict_stream` or `mistral-serve serve`"
                raise InvalidRequest("stream", cause)
            with self._choices(call) as generations:
                return call.whole([[generation.result() for generation in generations]])

    def predict_stream(self, model_input: Mapping[str, Any], params: Params = None) -> Iterator[Event]:
        with _mlflow_errors(), self._choices(call := self._read(model_input, params)) as generations:
            yield from call.opening()
            for choice, generation in enumerate(generations):
                for delta in generation:
                    yield from call.of_delta(delta, choice)
            yield from call.closing([generation.result() for generation in generations])

    def _read(self, model_input: Any, params: Params) -> WireFormat:
        rows = [row for record in self._records(model_input) for row in tables.spread(record)]
        if len(rows) != 1:
            raise InvalidRequest(
                "messages", f"a chat model takes one conversation, not {len(rows)}; for tables, log it without --chat"
            )
        given = {name: value for name, value in rows[0].items() if not tables.is_gap(value)}
        return Chat.read({**(params or {}), **given}, self.llm)

    @contextmanager
    def _choices(self, call: WireFormat) -> Iterator[list[Generation]]:
        """Start every choice, so that they share batches, and cancel those that the reader walks away from."""
        with errors_renamed(call.rename_error):
            generations = wait_for(self.llm.submit_choices(call.chat, call.choices))
            try:
                yield generations
            finally:
                for generation in generations:
                    generation.cancel()


def _columns(*names: str) -> Schema:
    # A typed column fails on a null, and a bare AnyType would split one conversation into rows. So MLflow only
    # passes these through, and the request's own validation judges them.
    options = [ColSpec(AnyType(), name, required=False) for name in names if name != "messages"]
    return Schema([ColSpec(Array(AnyType()), "messages"), *options])


def _param(name: str, default: Any) -> ParamSpec:
    return ParamSpec(name, tables.PARAMS[name], default, shape=(-1,) if isinstance(default, list) else None)


def _plain(value: Any) -> Any:
    if value is pd.NA:
        return None
    if hasattr(value, "tolist"):  # Parquet and MLflow's `inputs` bring NumPy's arrays and numbers, at any depth
        return value.tolist()
    raise InvalidRequest("request", f"holds a value of type {type(value).__name__}, which has no form in JSON")


@contextmanager
def _mlflow_errors() -> Iterator[None]:
    """MLflow's server gives 400 and 500 for these two, and for any other exception a vague 400 with a traceback."""
    try:
        yield
    except InvalidRequest as error:
        raise MlflowException.invalid_parameter_value(str(error)) from None
    except MistralServeError as error:
        raise MlflowException(str(error)) from error
