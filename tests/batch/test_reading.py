"""Files as people save them give the rows of a clean one, or a message that names the cause."""

import csv
import io
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mistral_serve import InvalidRequest
from mistral_serve.entrypoints.batch.csv_reader import HEADER_WITHIN, CsvTable
from tests.batch.files import column, read_csv, read_jsonl, write_jsonl
from tests.support import pictures

ROWS = [["007", "Hello, world; hi"], ["NA", 'Café "crème"\nplease']]
CSV = 'id,prompt\n007,"Hello, world; hi"\nNA,"Café ""crème""\nplease"\n'
SEMICOLONS = 'id;prompt\n007;"Hello, world; hi"\nNA;"Café ""crème""\nplease"\n'
JSONL = "".join(json.dumps({"id": id, "prompt": prompt}, ensure_ascii=False) + "\n" for id, prompt in ROWS)

SAVED = {
    "clean.csv": CSV,
    "CAPITALS.CSV": CSV.replace("id,prompt", "ID,Prompt "),
    "bom.csv": "\ufeff" + CSV,
    "windows.csv": CSV.replace("\n", "\r\n"),
    "old-mac.csv": CSV.replace("\n", "\r"),
    "semicolons.csv": SEMICOLONS,
    "sep-line.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": 'id\tprompt\n007\tHello, world; hi\nNA\t"Café ""crème""\nplease"\n',
    "padded.csv": CSV.replace(',"', ', "').replace("id,prompt", 'id, "prompt"'),
    "empty-rows.csv": "\n" + CSV.replace("\nNA", "\n\n  \n,\nNA") + ",\n,\n",
    "title.csv": 'Questions, March\n"Draft" by Ann\n\n' + CSV,
    "padded-title.csv": "\ufeffQuestions, March;\n;\n" + SEMICOLONS,
    "title-like-a-column.csv": "Prompt,\n" + CSV,
    "fenced.csv": f"```csv\n{CSV}```",
    "clean.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\ufeff"),
    "letter-case.jsonl": JSONL.replace('"prompt"', '"PROMPT"', 1),
    "empty-rows.jsonl": "\n" + JSONL.replace("\n", "\n\n \n"),
    "title.jsonl": "// Questions, March\n" + JSONL.rstrip(),
    "commas.jsonl": JSONL.replace("\n", ",\n"),
    "fenced.jsonl": f"```json\n{JSONL}```\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(batch, answer, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name].encode())

    batch(name)

    rows = [list(row.values()) for row in read_jsonl(tmp_path / "out.jsonl")]
    assert [(row[0], row[2], row[4]) for row in rows] == [(id, answer(prompt), None) for id, prompt in ROWS]


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.lists(st.text(',;|\t"\r\n 0é=x', max_size=8), min_size=2, max_size=2), max_size=4),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_cell_that_the_csv_module_writes_is_read_back(tmp_path, rows, separator, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows([["id", "prompt"], *rows])
    (tmp_path / "in.csv").write_bytes(text.getvalue().encode())

    table = CsvTable(tmp_path / "in.csv", {"prompt"})

    assert [list(row.cells.values()) for row in table.rows()] == [row for row in rows if "".join(row).strip()]


def test_a_lone_column_keeps_its_unquoted_commas(batch, tmp_path):
    (tmp_path / "in.csv").write_text('prompt\nHello, world; hi\n"Quoted, too"\nprompt\n')
    batch("in.csv")
    assert column(tmp_path / "out.jsonl", "prompt") == ["Hello, world; hi", "Quoted, too", "prompt"]


def test_a_cell_may_be_longer_than_the_csv_modules_default_limit(batch, tmp_path):
    (tmp_path / "in.csv").write_text(f"prompt,notes\nHi,{'x' * 200_000}\n")
    batch("in.csv")
    assert column(tmp_path / "out.jsonl", "notes") == ["x" * 200_000]


def test_unnamed_and_doubled_columns_lose_nothing(batch, tmp_path):
    (tmp_path / "in.csv").write_text(",note,prompt,note,\n0,a,Hi,b,c\n1,d,Ho\n")

    batch("in.csv", "out.csv")
    batch("in.csv", "out.jsonl")

    assert [row[:5] for row in read_csv(tmp_path / "out.csv")] == [
        ["", "note", "prompt", "note", ""],
        ["0", "a", "Hi", "b", "c"],
        ["1", "d", "Ho", "", ""],
    ]
    assert list(read_jsonl(tmp_path / "out.jsonl")[0].values())[:5] == ["0", "a", "Hi", "b", "c"]


def test_with_no_column_to_look_for_the_header_is_found_by_its_shape(batch, tmp_path):
    (tmp_path / "in.csv").write_text("Samples, March;\nid;note\n01;a, b\n02;c\n")
    batch("in.csv", prompt="Tell a joke")
    assert column(tmp_path / "out.jsonl", "note") == ["a, b", "c"]


def test_the_header_must_be_near_the_top(batch, tmp_path):
    (tmp_path / "near.csv").write_text("Title\n" * (HEADER_WITHIN - 1) + CSV, encoding="utf-8")
    (tmp_path / "far.csv").write_text("Title\n" * HEADER_WITHIN + CSV, encoding="utf-8")

    assert batch("near.csv").rows == 2
    with pytest.raises(InvalidRequest, match="no column `prompt`"):
        batch("far.csv")


def test_a_row_that_cannot_be_read_gets_an_error_with_its_line(batch, answer, tmp_path):
    (tmp_path / "in.csv").write_text('id,prompt\n1,"two\nlines"\n2,Hello, world\n3,Hi\n')
    nested = ['{"prompt": "Hi", "x": ' + "[" * depth + "]" * depth + "}" for depth in (199, 200, 100_000)]
    (tmp_path / "in.jsonl").write_text("\n".join(['{"prompt": "cut off', "", '"Hi"', *nested]))

    batch("in.csv", "a.jsonl")
    batch("in.jsonl", "b.jsonl")

    assert column(tmp_path / "a.jsonl") == [answer("two\nlines"), None, answer("Hi")]
    assert column(tmp_path / "a.jsonl", "error")[1].startswith("line 4: the row has 3 cells and the header 2")
    assert [error and error.partition(" (")[0] for error in column(tmp_path / "b.jsonl", "error")] == [
        "line 1: not valid JSON",
        "line 3: a row must be a JSON object",
        None,
        "line 5: JSON is nested more than 200 deep",
        "line 6: JSON is nested more than 200 deep",
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.csv", b"", "is empty"),
        ("in.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("in.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("in.csv", b"id;text\n1;Hi\n", "no column `prompt` or `messages`, only 'id', 'text'"),
        ("in.csv", b"prompt,Prompt\na,b\n", "two columns named 'Prompt'"),
        ("in.csv", b'id,prompt\n1,Hi\n2,"Ho\n3,Ha\n', "row on line 3 .* not valid CSV"),
        ("in.csv", b'prompt\n"Hello" in French?\n', "line 2 .*text follows a closing quote"),
        ("in.csv", b"prompt,Error\nHi,none\n", "column 'Error' clashes"),
        ("in.jsonl", b"", "no rows"),
        ("in.jsonl", b'[\n{"prompt": "Hi"}\n]', "JSON array"),
        ("in.jsonl", b'{\n  "prompt": "Hi"\n}', "indented JSON"),
        ("in.parquet", CSV.encode(), "cannot read .*Parquet"),
        ("in.xlsx", b"PK", "must be a .jsonl, .csv or .parquet"),
    ],
)
def test_an_unfit_file_is_refused_by_cause_and_leaves_nothing(batch, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidRequest, match=cause):
        batch(name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_folder_is_a_row_for_each_image_sorted_by_name(batch, answer, tmp_path):
    folder, images = tmp_path / "scans", {f"{name}.PNG": pictures.noise(30, 40, ord(name)) for name in "cab"}
    (folder / "nested.png").mkdir(parents=True)
    for name, image in images.items():
        image.save(folder / name, "PNG")
    for name in ("notes.txt", "._a.png", "d.jpg"):
        (folder / name).write_text("no picture")

    batch("scans", "scans/out.jsonl", prompt="What is in {image}?")

    rows = read_jsonl(folder / "out.jsonl")
    assert [row["image"] for row in rows] == ["a.PNG", "b.PNG", "c.PNG", "d.jpg"]
    expected = [answer(pictures.image_part(images[name]), f"What is in {name}?") for name in sorted(images)]
    assert [row["generated_text"] for row in rows] == [*expected, None]
    assert rows[3]["error"].startswith("image d.jpg: not an image")
    with pytest.raises(InvalidRequest, match="--prompt: a folder of images needs one"):
        batch("scans")
    with pytest.raises(InvalidRequest, match="no image files"):
        batch("scans/nested.png", prompt="Hi")


def test_an_image_may_be_named_in_many_ways(batch, answer, tmp_path):
    image = pictures.noise(40, 30)
    (tmp_path / "data/img").mkdir(parents=True)
    file = tmp_path / "data/img" / unicodedata.normalize("NFD", "café 1.png")
    image.save(file)
    names = [f"img/{file.name}", " img\\café 1.png ", str(file), file.as_uri(), pictures.data_url(image), [str(file)]]
    write_jsonl(tmp_path / "data/in.jsonl", [{"prompt": "What?", "Image": name} for name in names])
    stored = {"bytes": pictures.encoded(image), "path": "gone.png"}
    pq.write_table(pa.Table.from_pylist([{"prompt": "What?", "image": stored}]), tmp_path / "in.parquet")

    batch("data/in.jsonl", "a.jsonl")
    batch("in.parquet", "b.jsonl")

    expected = answer(pictures.image_part(image), "What?")
    assert expected != answer("What?")
    assert column(tmp_path / "a.jsonl") + column(tmp_path / "b.jsonl") == [expected] * 7
