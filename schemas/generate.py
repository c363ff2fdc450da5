"""Write the JSON Schemas and the example payloads from app.py's classes. A test fails while they are out of date."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from schemas import RequestObjects, ResponseObjects

FOLDER = Path(__file__).parent
DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
DATATYPES = {"string": "BYTES", "integer": "INT32", "number": "FP64", "boolean": "BOOL"}

RED_SQUARE = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQMAAABJtOi3AAAAA1BMVEX/AA"
    "AZ4gk3AAAADElEQVR4nGNgGNwAAACgAAGwBmIYAAAAAElFTkSuQmCC"
)
CONVERSATION = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "The capital of France is Paris."},
    {"role": "user", "content": "And what is the capital of Italy?"},
]
EXAMPLES: dict[str, dict[str, Any]] = {
    "text": {"prompt": "Describe a lighthouse.", "temperature": 0.7, "max_tokens": 100},
    "image": {"prompt": "What colour is this picture?", "image_urls": RED_SQUARE, "max_tokens": 20},
    "conversation": {"messages": json.dumps(CONVERSATION), "max_tokens": 20},
}


def payload(*, batched: bool = False, **fields: Any) -> dict[str, Any]:
    """The body of an HTTPS call with these fields of RequestObjects."""
    types, shape = _json_types(RequestObjects), [1, 1] if batched else [1]
    return {
        "inputs": [
            {"name": name, "shape": shape, "datatype": DATATYPES[types[name]], "data": [value]}
            for name, value in fields.items()
        ]
    }


def files() -> dict[str, Any]:
    return {
        "request.schema.json": DIALECT | RequestObjects.model_json_schema(),
        "response.schema.json": DIALECT | ResponseObjects.model_json_schema(),
        "request-body.schema.json": _body_schema(RequestObjects, "inputs"),
        "response-body.schema.json": _body_schema(ResponseObjects, "outputs"),
        **{f"examples/{name}.json": payload(**fields) for name, fields in EXAMPLES.items()},
    }


def _body_schema(model: type[BaseModel], key: str) -> dict[str, Any]:
    """On the wire, each field is a named tensor of one value."""
    tensors = [
        {
            "properties": {
                "name": {"const": name},
                "datatype": {"const": DATATYPES[json_type]},
                "data": {"items": {"type": json_type}},
            }
        }
        for name, json_type in _json_types(model).items()
    ]
    tensor = {
        "type": "object",
        "required": ["name", "shape", "datatype", "data"],
        "properties": {
            "shape": {"enum": [[1], [1, 1]], "description": "[1, 1] in a batched deployment."},
            "data": {"type": "array", "minItems": 1, "maxItems": 1},
        },
        "oneOf": tensors,
    }
    return DIALECT | {
        "title": f"{model.__name__} as the body of an HTTPS call",
        "type": "object",
        "required": [key],
        "properties": {key: {"type": "array", "items": tensor}},
    }


def _json_types(model: type[BaseModel]) -> dict[str, str]:
    properties = model.model_json_schema()["properties"]
    return {name: field.get("anyOf", [field])[0]["type"] for name, field in properties.items()}


if __name__ == "__main__":
    for name, content in files().items():
        (FOLDER / name).write_text(json.dumps(content, indent=2) + "\n")
