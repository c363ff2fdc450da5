"""Files as people save them give the rows of a clean one, or a message that names the cause."""

import csv
import datetime
import io
import json
import unicodedata

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mistral_serve import InvalidRequest, Settings
from mistral_serve.batch import Job
from mistral_serve.batch.readers import open_input
from mistral_serve.batch.readers.headers import HEADER_WITHIN
from testbed import pictures
from tests.batch.files import column, read_csv, read_jsonl, read_xlsx, values, write_jsonl, write_xlsx

HEADER = ["id", "prompt"]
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
    "big-endian.csv": ("\ufeff" + SEMICOLONS).encode("utf-16-be"),
    "unicode-text.txt": CSV.replace(',"', '\t"').replace("id,", "id\t").replace("\n", "\r\n").encode("utf-16"),
    "powershell.jsonl": JSONL.encode("utf-16"),
    "clean.xlsx": {"Sheet": [HEADER, *ROWS]},
    "title.XLSX": {"Sheet": [["Questions, March"], [], HEADER, ROWS[0], [], [None, " "], ROWS[1]]},
    "margins.xlsx": {"Sheet": [[], ["Prompts", None, None, None, 2025], *([None, *row] for row in [HEADER, *ROWS])]},
    "sheets.xlsx": {"Notes": [["By", "Ann"]], "Empty": [], "hidden": [HEADER], "Data": [HEADER, *ROWS]},
    "fenced.jsonl": f"```json\n{JSONL}```\n",
}


def opened(path):
    return open_input(Job(path, path.with_name("out.csv")), Settings())


def save(path, content):
    if isinstance(content, dict):
        write_xlsx(path, **content)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(batch, answer, tmp_path, name):
    save(tmp_path / name, SAVED[name])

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

    table = opened(tmp_path / "in.csv")

    assert [list(row.cells.values()) for row in table.rows()] == [row for row in rows if "".join(row).strip()]


@pytest.mark.parametrize("name", ["in.csv", "in.xlsx"])
def test_a_letterhead_that_names_a_column_is_not_the_header(batch, answer, tmp_path, name):
    rows = [["Text", "Business account"], ["Date", "31.03."], ["Date", "Text", "Sum"], ["01.03.", "Rent", "5"]]
    save(tmp_path / name, {"Sheet": rows} if name == "in.xlsx" else "\n".join(map(";".join, rows)))
    batch(name, prompt="{date} {text}")
    assert column(tmp_path / "out.jsonl") == [answer("01.03. Rent")]


@pytest.mark.parametrize(
    "text",
    [
        "id,prompt\n1,prompt,stray\n2,Hi\n",
        ",id,prompt\n0,1,prompt\n1,2,Hi\n",
        "id,prompt,1,2,3\n1,Hi,3,2,1\n2,Ho,1,2,3\n",
    ],
)
def test_a_row_that_holds_a_columns_name_is_not_the_header(tmp_path, text):
    save(tmp_path / "in.csv", text)
    assert [row.cells["id"] for row in opened(tmp_path / "in.csv").rows()] == ["1", "2"]


@pytest.mark.parametrize("name", ["in.csv", "in.xlsx"])
@pytest.mark.parametrize(
    ("lines", "prompt", "cause"),
    [
        ("id,prompt 1,Hi 2,Ho id,prompt,lang 3,Ha,en", None, "line 4, but a table begins above it, on line 1"),
        ("prompt,lang Hi,en prompt,language,id Ha,en,3", None, "begins above it, on line 1"),
        ("id,text 1,Hi id,text,note 3,Ha,new", "{note}", "begins above it, on line 1"),
        ("1,Hi id,prompt 2,Ho", None, "begins above it, on line 1"),
        ("Ann,Hi Bo,Ho name,prompt Cy,Ha", None, "begins above it, on line 1"),
        ("id,prompt 1,Hi prompt,id Ho,2", None, "line 3 is a second header"),
        ("id,prompt " + "1,Hi " * HEADER_WITHIN + "id,lang,prompt 2,en,", None, "line 52 is a second header"),
    ],
    ids=["wider", "renamed", "new column", "one row", "sorted", "reordered", "far down"],
)
def test_joined_tables_are_refused_and_no_row_passes_for_a_title(batch, tmp_path, name, lines, prompt, cause):
    rows = [line.split(",") for line in lines.split()]
    save(tmp_path / name, {"Sheet": rows} if name == "in.xlsx" else "\n".join(lines.split()))
    with pytest.raises(InvalidRequest, match=cause):
        batch(name, prompt=prompt)


@pytest.mark.parametrize("torn", ['mpt": "Hi"}', 'Hi"}', '\0\0{"prompt": "Hi"}', '"Hi"', '["Hi"]'])
def test_a_torn_first_line_is_a_failed_row(tmp_path, torn):
    save(tmp_path / "in.jsonl", f"{torn}\n{JSONL}")
    assert [row.error and row.error[:7] for row in opened(tmp_path / "in.jsonl").rows()] == ["line 1:", None, None]


def test_a_wrapped_header_and_a_computed_number_are_read_as_the_sheet_shows_them(batch, answer, tmp_path):
    write_xlsx(tmp_path / "in.xlsx", Sheet=[["Net\namount"], [0.1 + 0.7]])
    batch("in.xlsx", prompt="{net amount}")
    assert column(tmp_path / "out.jsonl") == [answer("0.8")]
    assert column(tmp_path / "out.jsonl", "Net\namount") == [0.1 + 0.7]


@pytest.mark.parametrize(
    ("text", "encoding"), [("Zażółć gęślą jaźń", "cp1250"), ("Café à 1,40€", "cp1252"), ("Привет", "windows-1251")]
)
@pytest.mark.parametrize(("name", "form"), [("in.csv", "prompt\r\n%s\r\n"), ("in.jsonl", '{"prompt": "%s"}')])
def test_an_encoding_is_never_guessed_and_may_be_named(batch, answer, tmp_path, name, form, text, encoding):
    save(tmp_path / name, (form % text).encode(encoding))
    with pytest.raises(InvalidRequest, match=r"not text in utf-8\. .* give --encoding cp1252"):
        batch(name)

    batch(name, encoding=encoding)

    assert [(row["prompt"], row["generated_text"]) for row in read_jsonl(tmp_path / "out.jsonl")] == [
        (text, answer(text))
    ]


@pytest.mark.parametrize(
    ("encoding", "cause"), [("utf8", "not text in utf-8"), ("utf-16", "not text in utf-16"), ("hex", "is not known")]
)
def test_a_wrong_encoding_is_refused(batch, tmp_path, encoding, cause):
    save(tmp_path / "in.csv", "prompt\nПривет, как дела?\n".encode("cp1251"))
    with pytest.raises(InvalidRequest, match=cause):
        batch("in.csv", encoding=encoding)


def test_a_sheets_cells_keep_their_types_and_reach_the_model_as_they_are_shown(batch, answer, tmp_path):
    row = {
        "code": "007",
        "order": 1042,
        "price": 9.5,
        "day": datetime.datetime(2025, 3, 1),
        "at": datetime.datetime(2025, 3, 1, 9, 30),
        "opens": datetime.time(9, 30),
        "took": datetime.timedelta(hours=26),
        "paid": True,
        "note": None,
    }
    write_xlsx(tmp_path / "in.xlsx", Orders=[list(row), list(row.values())])

    for suffix in ("xlsx", "parquet"):
        batch("in.xlsx", f"out.{suffix}", prompt="{code} {order} {price} {day}{note}")

    added = {"generated_text": answer("007 1042 9.5 2025-03-01"), "finish_reason": "length", "error": None}
    assert values(read_xlsx(tmp_path / "out.xlsx")["results"]) == [row | added]
    assert pq.read_table(tmp_path / "out.parquet").to_pylist() == [row | added | {"day": datetime.date(2025, 3, 1)}]


def test_of_sheets_that_could_each_be_meant_the_user_chooses(batch, tmp_path):
    write_xlsx(tmp_path / "in.xlsx", March=[["prompt"], ["Hi"]], April=[["prompt"], ["Ho"]])
    with pytest.raises(InvalidRequest, match=r"each of the sheets 'March', 'April' has .* choose one with --sheet"):
        batch("in.xlsx")
    with pytest.raises(InvalidRequest, match="no sheet 'May', only 'March', 'April'"):
        batch("in.xlsx", sheet="May")

    batch("in.xlsx", sheet="april")

    assert column(tmp_path / "out.jsonl", "prompt") == ["Ho"]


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


def test_a_prompt_that_would_show_the_model_nothing_of_a_row_is_refused_with_the_columns(batch, tmp_path):
    (tmp_path / "in.csv").write_text("Samples, March;\nid;file\n01;a, b.pdf\n02;c.pdf\n")
    with pytest.raises(InvalidRequest, match=r"--prompt: it names no column .* one of 'id', 'file' in braces"):
        batch("in.csv", prompt="Read this invoice.")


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
        ("in.csv", b"id;text\n1;Hi\n", "no column `prompt` or `messages`, only 'id', 'text'"),
        ("in.csv", b"prompt,Prompt\na,b\n", "two columns named 'Prompt'"),
        ("in.csv", b'id,prompt\n1,Hi\n2,"Ho\n3,Ha\n', "row on line 3 .* not valid CSV"),
        ("in.csv", b'prompt\n"Hello" in French?\n', "line 2 .*text follows a closing quote"),
        ("in.csv", b"prompt,Error\nHi,none\n", "column 'Error' clashes"),
        ("in.jsonl", b"", "no rows"),
        ("in.jsonl", b'[\n{"prompt": "Hi"}\n]', "JSON array"),
        ("in.jsonl", b'{\n  "prompt": "Hi"\n}', "indented JSON"),
        ("in.parquet", CSV.encode(), "cannot read .*Parquet"),
        ("in.xlsx", b"PK", "cannot read .* as a workbook"),
        ("in.xlsx", {"Sheet": []}, "the workbook is empty"),
        ("in.xlsx", {"Sheet": [["id", "text"], [1, "Hi"]]}, "no column `prompt` or `messages`, only 'id', 'text'"),
        ("in.doc", b"PK", "must be a folder, .* or a table: .jsonl, .*.csv, .*.txt, .xlsx, .*.parquet"),
    ],
)
def test_an_unfit_file_is_refused_by_cause_and_leaves_nothing(batch, tmp_path, name, content, cause):
    save(tmp_path / name, content)
    with pytest.raises(InvalidRequest, match=cause):
        batch(name)
    assert [path.name for path in tmp_path.iterdir()] == [name]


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
