import csv
import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mistral_serve.batch.readers.parquet import BATCH_ROWS
from tests.batch.files import column, read_csv, read_jsonl, write_jsonl, write_prompts

ADDED = ["generated_text", "finish_reason", "error"]
FORMULAS = ["=1+1", "+1+1", "-A1", "@SUM(A1)", "- a list", "-", "-1-1", "+44 20 7946", "-inf", "-1\n=2", "=1"]
FORMULAS += [" =1+1", "\t=1+1", "\r@A1", "\xa0-A1"]
HARMLESS = [
    "-3",
    " -3",
    "+1.5e3",
    "-.5",
    "-1,234.5",
    "-1.234,5",
    "-12,5",
    "-5%",
    "007",
    "1-1",
    "'=1",
    " padded ",
    'a "b",\r\nc\\',
]


def test_no_csv_cell_runs_as_a_formula_and_the_rest_are_unchanged(batch, tmp_path):
    with (tmp_path / "in.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["=note", "prompt"], *([text, "Hi"] for text in FORMULAS + HARMLESS)])

    batch("in.csv", "out.csv")
    batch("in.csv", "out.jsonl")

    header, *rows = read_csv(tmp_path / "out.csv")
    assert header == ["'=note", "prompt", *ADDED]
    assert [row[0] for row in rows] == ["'" + text for text in FORMULAS] + HARMLESS
    assert column(tmp_path / "out.jsonl", "=note") == FORMULAS + HARMLESS


def test_the_models_own_text_does_not_run_either(batch, tmp_path):
    write_prompts(tmp_path / "in.jsonl", ["Hi"])
    schema = {"type": "object", "properties": {"total": {"const": "=1+1"}}, "required": ["total"]}

    batch("in.jsonl", "out.csv", json_schema=schema | {"additionalProperties": False}, max_tokens=60)

    assert read_csv(tmp_path / "out.csv")[1][-1] == "'=1+1"


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_csv_has_a_bom_if_the_input_had_one(batch, tmp_path, mark):
    (tmp_path / "in.csv").write_bytes(mark + b"id;prompt\n1;Hi\n")
    batch("in.csv", "out.csv")
    assert (tmp_path / "out.csv").read_bytes().startswith(mark + b"id,prompt,generated_text,")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_csv_from_excels_own_export_has_a_bom(batch, tmp_path, encoding):
    (tmp_path / "in.csv").write_text("id;prompt\n1;Café\n", encoding=encoding)
    batch("in.csv", "out.csv", encoding=None if encoding == "utf-16" else encoding)
    assert (tmp_path / "out.csv").read_bytes().startswith("\ufeffid,prompt,".encode())


def test_jsonl_holds_no_number_that_json_lacks(batch, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "NaN", "a": NaN, "b": [{"c": NaN}, -Infinity, 1e999, 0.1]}')

    batch("in.jsonl")

    row = json.loads((tmp_path / "out.jsonl").read_text(), parse_constant=pytest.fail)
    assert (row["prompt"], row["a"], row["b"]) == ("NaN", None, [{"c": None}, "-Infinity", "Infinity", 0.1])


def test_json_values_come_through_each_format(batch, answer, tmp_path):
    first = {"id": 2**62, "prompt": "Hi", "score": 1, "tags": [], "mixed": True, "wide": 2**62 + 1, "odd": "\ud83d\0"}
    second = {"prompt": "Ho", "score": 1.5, "tags": [{"a": 1}], "mixed": 1.5, "wide": 0.5, "none": None, "bare": {}}
    write_jsonl(tmp_path / "in.jsonl", [first, second])

    for suffix in ("jsonl", "csv", "parquet"):
        batch("in.jsonl", f"out.{suffix}")

    added = [dict(zip(ADDED, [answer(prompt), "length", None], strict=True)) for prompt in ("Hi", "Ho")]
    assert read_jsonl(tmp_path / "out.jsonl") == [first | added[0], second | added[1]]
    assert (
        (tmp_path / "out.csv")
        .read_text(encoding="utf-8")
        .startswith(
            "id,prompt,score,tags,mixed,wide,odd,none,bare,generated_text,finish_reason,error\n"
            f"{2**62},Hi,1,[],true,{2**62 + 1},\\ud83d\0,,,"
        )
    )
    table = pq.read_table(tmp_path / "out.parquet")
    assert table.to_pydict() == {
        "id": [2**62, None],
        "prompt": ["Hi", "Ho"],
        "score": [1.0, 1.5],
        "tags": [[], [{"a": 1}]],
        "mixed": ["true", "1.5"],
        "wide": [str(2**62 + 1), "0.5"],
        "odd": ["\\ud83d\0", None],
        "none": [None, None],
        "bare": [None, "{}"],
        **{name: [row[name] for row in added] for name in ADDED},
    }
    assert table.schema.field("error").type == pa.string()


def test_parquet_keeps_its_types(batch, tmp_path):
    table = pa.table(
        {
            "n": pa.array([1, None], pa.int16()),
            "prompt": pa.array(["Hi", "Ho"]).dictionary_encode(),
            "at": pa.array([1, None], pa.timestamp("ns")),
            "day": [datetime.date(2024, 1, 2), None],
            "price": [decimal.Decimal("1.10"), None],
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")

    batch("in.parquet", "out.parquet")
    batch("in.parquet", "out.jsonl")

    assert pq.read_table(tmp_path / "out.parquet").drop_columns(ADDED).equals(table)
    first = list(read_jsonl(tmp_path / "out.jsonl")[0].values())
    assert first[:5] == [1, "Hi", "1970-01-01 00:00:00.000000001", "2024-01-02", "1.10"]


@pytest.mark.parametrize("name", ["in.parquet", "in.jsonl"])
def test_answers_stay_beside_their_rows_across_parquet_batches(batch, answer, tmp_path, name):
    asked, limit = (0, BATCH_ROWS - 1, BATCH_ROWS), BATCH_ROWS + 2
    rows = [{"n": n, "prompt": f"Row {n}" if n in asked else None} for n in range(3 * BATCH_ROWS)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "in.parquet", row_group_size=100)
    write_jsonl(tmp_path / "in.jsonl", rows)

    batch(name, "out.parquet", limit=limit)

    written = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert written["n"] == list(range(limit))
    assert written["generated_text"] == [answer(f"Row {n}") if n in asked else None for n in range(limit)]


def test_a_table_with_no_rows_gives_one_with_no_rows(batch, tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\n")
    batch("in.csv", "out.csv")
    batch("in.csv", "out.parquet")
    assert read_csv(tmp_path / "out.csv") == [["id", "prompt", *ADDED]]
    assert pq.read_table(tmp_path / "out.parquet").column_names == ["id", "prompt", *ADDED]
