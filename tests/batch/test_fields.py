"""From a JSON Schema to columns."""

import json

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from mistral_serve import InvalidRequest
from mistral_serve.batch.writers.fields import MAX_NESTED, fields_of, whole
from tests.batch.files import an_object, read_csv, read_jsonl, write_jsonl, write_prompts

ADDED = ["generated_text", "finish_reason", "error"]
RECEIPT = {
    "type": "object",
    "properties": {
        "paid": {"type": "boolean"},
        "total": {"type": "number", "enum": [3, 4]},
        "items": {"type": "array", "items": {"enum": ["tea", "jam"]}, "minItems": 1, "maxItems": 2},
    },
    "required": ["paid", "total", "items"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "schema",
    [
        RECEIPT,
        {"$ref": "#/definitions/Receipt", "definitions": {"Receipt": RECEIPT}},
        {"$ref": "#/$defs/shop~1till~0%20slip", "$defs": {"shop/till~ slip": RECEIPT}},
    ],
)
def test_a_schemas_fields_become_columns(batch, tmp_path, schema):
    write_prompts(tmp_path / "in.jsonl", ["Hi", ""])

    batch("in.jsonl", "out.parquet", json_schema=schema, max_tokens=150)

    table = pq.read_table(tmp_path / "out.parquet")
    good, bad = table.to_pylist()
    value = json.loads(good["generated_text"])
    jsonschema.validate(value, schema)
    assert table.column_names == ["prompt", *ADDED, "paid", "total", "items"]
    assert table.schema.types[-3:] == [pa.bool_(), pa.float64(), pa.list_(pa.string())]
    assert [{name: row[name] for name in value} for row in (good, bad)] == [value, dict.fromkeys(value)]


def test_json_that_was_cut_off_is_a_failed_row_with_typed_empty_fields(batch, tmp_path):
    class Tree(BaseModel):  # as it refers to itself, Pydantic puts a $ref at the root
        height: int | None
        branches: list["Tree"]

    write_prompts(tmp_path / "in.jsonl", ["Hi"])

    summary = batch("in.jsonl", "out.parquet", json_schema=Tree.model_json_schema(), max_tokens=2)

    table = pq.read_table(tmp_path / "out.parquet")
    [row] = table.to_pylist()
    assert (summary.failed, row["finish_reason"], row["height"]) == (1, "length", None)
    assert "raise --max-tokens" in row["error"]
    assert row["generated_text"].lstrip().startswith("{")
    assert table.schema.field("height").type == pa.int64()


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"prompt": {}}}, "'prompt' clashes with INPUT's column 'prompt'"),
        ({"anyOf": [{"properties": {"error": {}}}]}, "'error' clashes with a column that OUTPUT adds"),
        ({"properties": ["name"]}, "--json-schema: .*properties"),
        ({"type": "array", "uniqueItems": True}, "--json-schema: .*uniqueItems"),
    ],
)
def test_an_unfit_schema_is_refused(batch, tmp_path, schema, cause):
    write_prompts(tmp_path / "in.jsonl", ["Hi"])
    with pytest.raises(InvalidRequest, match=cause):
        batch("in.jsonl", json_schema=schema)


def test_nested_objects_become_columns_after_the_top_level_ones(batch, tmp_path):
    vendor = an_object(name={"const": "Acme"}, address={"$ref": "#/$defs/Address"})
    schema = an_object(vendor={"allOf": [vendor]}, buyer={"anyOf": [vendor], "type": "object"}, total={"const": 3})
    schema["$defs"] = {"Address": an_object(zip={"const": "007"})}
    write_prompts(tmp_path / "in.jsonl", ["Hi", ""])

    batch("in.jsonl", json_schema=schema, max_tokens=200)

    good, bad = (list(row.items())[4:] for row in read_jsonl(tmp_path / "out.jsonl"))
    address = {"zip": "007"}
    assert good == [
        ("vendor", {"name": "Acme", "address": address}),
        ("buyer", {"name": "Acme", "address": address}),
        ("total", 3),
        ("vendor.name", "Acme"),
        ("vendor.address", address),
        ("buyer.name", "Acme"),
        ("buyer.address", address),
        ("vendor.address.zip", "007"),
        ("buyer.address.zip", "007"),
    ]
    assert bad == [(name, None) for name, _ in good]


def test_a_schema_without_end_has_few_columns():
    class Person(BaseModel):
        name: str
        boss: "Person | None"

    class Firm(BaseModel):
        owner: Person | None

    def names(schema):
        return [field.name for field in fields_of(whole(schema), schema)]

    doubling = {str(n): an_object(**dict.fromkeys("ab", {"$ref": f"#/$defs/{n + 1}"})) for n in range(60)}  # noqa: RUF024
    assert names(Firm.model_json_schema()) == ["owner", "owner.name", "owner.boss"]
    assert names(an_object(next={"$ref": "#"})) == ["next"]
    assert len(names({"$ref": "#/$defs/0", "$defs": doubling})) == 2 + MAX_NESTED


def test_names_that_a_spreadsheet_would_take_for_one_are_set_apart(batch, tmp_path):
    fields = {"total": 1, "Total": 2, "PROMPT": 3, "Error": 4}
    schema = an_object(**{name: {"const": value} for name, value in fields.items()}, a=an_object(b={"const": 5}))
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "Hi", "a.b": "mine"}])

    batch("in.jsonl", "out.csv", json_schema=schema, max_tokens=200)

    header, row = read_csv(tmp_path / "out.csv")
    assert header == ["prompt", "a.b", *ADDED, "total", "Total (2)", "PROMPT (2)", "Error (2)", "a", "a.b (2)"]
    assert row[:2] + row[5:] == ["Hi", "mine", "1", "2", "3", "4", '{"b": 5}', "5"]


SCORED = an_object(kind={"const": "bill"}, vendor=an_object(name={"type": "string", "pattern": "^[a-z]{12}$"}))


def test_confidence_columns_hold_what_python_callers_get(batch, miniature_llm, tmp_path):
    write_prompts(tmp_path / "in.jsonl", ["Hi", ""])
    options = {"json_schema": SCORED, "max_tokens": 100, "confidence": True}
    scores = miniature_llm.chat([{"role": "user", "content": "Hi"}], temperature=0, **options).confidence

    batch("in.jsonl", **options)

    good, bad = read_jsonl(tmp_path / "out.jsonl")
    expected = {
        "confidence": scores["vendor", "name"],
        "kind_confidence": 1,
        "vendor_confidence": scores["vendor",],
        "vendor.name_confidence": scores["vendor", "name"],
    }
    assert list(good)[4:7] == ["confidence", "kind", "kind_confidence"]
    assert {name: good[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert good["confidence"] < 0.9
    assert {bad[name] for name in expected} == {None}


def test_scores_are_resumed_and_only_answers_without_them_are_redone(batch, tmp_path):
    write_prompts(tmp_path / "in.jsonl", ["Hi", "Ho"])
    options = {"json_schema": SCORED, "max_tokens": 100}
    batch("in.jsonl", limit=1, **options)

    assert batch("in.jsonl", confidence=True, **options).asked == 2
    scored = (tmp_path / "out.jsonl").read_bytes()
    assert batch("in.jsonl", **options).asked == 0
    assert b"confidence" not in (tmp_path / "out.jsonl").read_bytes()
    assert batch("in.jsonl", confidence=True, **options).asked == 0
    assert (tmp_path / "out.jsonl").read_bytes() == scored
