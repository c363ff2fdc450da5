import json

import jsonschema
import pytest

sdk = pytest.importorskip("inferless.utils", reason="the SDK does not install on Python 3.13")

from schemas import RequestObjects, generate  # noqa: E402


def published(name):
    return json.loads((generate.FOLDER / name).read_text())


def test_the_published_files_are_what_the_classes_give():
    names = [path.relative_to(generate.FOLDER).as_posix() for path in generate.FOLDER.rglob("*.json")]

    assert {name: published(name) for name in names} == generate.files(), "run: python -m schemas.generate"


@pytest.mark.parametrize("name", ["text", "image", "conversation"])
def test_an_example_fits_both_schemas(name):
    body = published(f"examples/{name}.json")

    jsonschema.validate(body, published("request-body.schema.json"))
    jsonschema.validate({item["name"]: item["data"][0] for item in body["inputs"]}, published("request.schema.json"))


@pytest.mark.parametrize("change", [{"name": "promt"}, {"datatype": "FP64"}, {"data": [5]}, {"shape": [2]}])
def test_the_body_schema_refuses_a_wrong_tensor(change):
    body = {"inputs": [generate.payload(prompt="Hi")["inputs"][0] | change]}

    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(body, published("request-body.schema.json"))


@pytest.mark.parametrize("batched", [False, True])
def test_payloads_are_those_that_the_sdk_builds(batched):
    fields = {"prompt": "Hi", "do_sample": True, "top_p": 0.5}  # no integer, which the SDK's client sends as INT64

    assert generate.payload(batched=batched, **fields) == sdk.create_data(fields, batched)


def test_the_sdk_reads_every_field_as_an_optional_scalar():
    for field in RequestObjects._json_schema.values():
        assert field["datatype"] in ("string", "integer", "float", "boolean")
        assert (field["shape"], field["required"]) == ([1], False)
