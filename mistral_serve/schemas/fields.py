"""The kinds of field that requests are made of, and how a mistake in one is reported."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from mistral_serve.errors import first_mistake
from mistral_serve.schemas.json_text import mend_surrogates

Model = TypeVar("Model", bound=BaseModel)
_NULL = {"type": "null"}


def validate(model: type[Model], data: Any) -> Model:
    """Like `model_validate`, but a mistake raises `InvalidRequest`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise first_mistake(error) from None


def sent_as(shape: Any) -> BeforeValidator:
    """For a field whose usual spelling is not the form that it is kept in. JSON Schemas then show that spelling."""
    return BeforeValidator(lambda value: value, json_schema_input_type=shape)


def explained(cause: str) -> WrapValidator:
    """For a field with several forms, where Pydantic's complaint about the first of them would mislead."""

    def validate_or_explain(value: Any, validate_field: Callable[[Any], Any]) -> Any:
        try:
            return validate_field(value)
        except ValidationError:
            raise ValueError(cause) from None

    return WrapValidator(validate_or_explain)


def _mend_text(value: Any) -> Any:
    return mend_surrogates(value) if isinstance(value, str) else value


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("input should be a number, not true or false")
    return value


Text = Annotated[str, BeforeValidator(_mend_text)]
_NOT_BOOL = BeforeValidator(_refuse_bool)
Number = Annotated[float, Field(allow_inf_nan=False), _NOT_BOOL]
Integer = Annotated[int, _NOT_BOOL]
Count = Annotated[int, Field(ge=1), _NOT_BOOL]


def _stop_at_first_mistakes(schema: Any) -> None:
    """Only one is reported. Pydantic would describe each wrong item of a list, in a hundred times the item's size."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict", "tuple", "set", "frozenset"):
            schema["fail_fast"] = True
        for key, inner in schema.items():
            if key == "fields" and isinstance(inner, dict):  # by their names, which may be any
                _stop_at_first_mistakes(list(inner.values()))
            elif key not in ("default", "metadata"):
                _stop_at_first_mistakes(inner)
    elif isinstance(schema, list | tuple):
        for inner in schema:
            _stop_at_first_mistakes(inner)


class Lenient(BaseModel):
    """Takes what clients really send: null for a field that is left out, and other spellings."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        given = cls._normalize({key: value for key, value in data.items() if value is not None})
        if cls.model_config.get("extra") == "forbid":  # the first unknown key is refused, and the rest need no error
            known = cls.model_fields
            for key in [key for key in given if key not in known][1:]:
                del given[key]
        return given

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        schema = handler(source)
        _stop_at_first_mistakes(handler.resolve_ref_schema(schema))
        return schema

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> dict[str, Any]:
        """Each field that may be left out may be null."""
        schema = handler.resolve_ref_schema(handler(core_schema))
        for name, field in schema["properties"].items():
            if name not in schema.get("required", ()) and _NULL not in field.get("anyOf", ()):
                kind = {key: field.pop(key) for key in list(field) if key not in ("title", "description", "default")}
                field["anyOf"] = [*(kind["anyOf"] if kind.keys() == {"anyOf"} else [kind]), _NULL]
        return schema

    @classmethod
    def _normalize(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Rewrite the other spellings that clients use."""
        return data
