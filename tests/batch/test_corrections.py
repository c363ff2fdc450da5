"""What a person typed into OUTPUT is there after a rerun, and nothing else passes for a correction."""

import datetime
import json
import os
import random
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from unittest import mock

import openpyxl
import pyarrow.parquet as pq
import pytest
from openpyxl.comments import Comment

from mistral_serve import InvalidRequest, Settings
from mistral_serve.batch import Engine, Job, run
from mistral_serve.batch.journal import Journal
from tests.batch.clerk import GREEN, ORANGE, YELLOW, Dictated, Office, bill, editing, fill_of, rows_of
from tests.batch.files import an_object, read_xlsx, values, write_jsonl
from tests.support.namespace import isolated
from tests.test_stored_formats import WRITTEN_AT_NS


@pytest.fixture(params=["xlsx", "csv"])
def office(request, tmp_path):
    (office := Office(tmp_path, request.param)).run()
    return office


@pytest.fixture
def book(tmp_path):
    (office := Office(tmp_path, "xlsx")).run()
    return office


@pytest.fixture
def ledger(tmp_path):
    """For what is the same in both formats, since a workbook takes five times as long."""
    (office := Office(tmp_path, "csv")).run()
    return office


def corrected(rows):
    return {
        row[next(iter(row))]: list(json.loads(row["corrected_cells"])) for row in rows if row.get("corrected_cells")
    }


def refused(office, cause):
    saved = office.output.read_bytes()
    with pytest.raises(InvalidRequest, match=cause):
        office.run(meanwhile=lambda: pytest.fail("the model was loaded first"), prompt="Read again")
    assert office.output.read_bytes() == saved


def test_corrections_and_added_columns_stay_with_their_rows(office):
    with editing(office.output) as table:
        table.set("0.png", "total", 99.5)
        table.set("2.png", "number", None)
        table.set("2.png", "Booked by", "Zoë")
        table.turn_over()
    saved = office.output.read_bytes()
    office.put("00.png", bill(7))

    summaries = [office.run(), office.run(), office.run("Read it better", misread={"total": 5})]

    rows = office.rows()
    assert [float(row["total"]) for row in rows.values()] == [99.5, 5, 5, 5]
    assert [row["Booked by"] for row in rows.values()] == [None, None, None, "Zoë"]
    assert (rows["2.png"]["number"], rows["0.png"]["total_confidence"]) == (None, None)
    assert json.loads(rows["0.png"]["corrected_cells"]) == {
        "total": {"was": 5, "confidence": pytest.approx(0.512345678)}
    }
    assert corrected(rows.values()) == {"0.png": ["total"], "2.png": ["number"]}
    assert [(each.asked, each.typed, each.outdated) for each in summaries] == [(1, 3, 0), (0, 3, 0), (4, 3, 0)]
    assert [path.read_bytes() for path in office.output.parent.glob("*.earlier*")] == [saved]


def test_a_corrected_cell_is_green_and_a_row_is_as_sure_as_its_other_cells(book):
    book.type("0.png", total=1)
    book.type("1.png", number="1", date=datetime.date(2020, 1, 2), total=1, paid=False, lines="[]")
    book.run()
    assert [book.fill("0.png", name) for name in ("total", "total_confidence", "date")] == [GREEN, None, YELLOW]
    assert [book.fill(name, "confidence") for name in ("0.png", "1.png")] == [YELLOW, None]
    assert book.rows()["1.png"]["date"] == datetime.datetime(2020, 1, 2)
    assert "1.png" not in [row["image"] for row in values(read_xlsx(book.output)["lines"])]


def test_a_changed_document_keeps_its_correction_and_says_so_until_the_note_is_cleared(office):
    office.type("1.png", total=99.5)
    office.put("1.png", bill(8))

    assert "the document has changed since" in str(office.run())
    office.run()

    row = office.rows()["1.png"]
    assert (float(row["total"]), row["number"]) == (99.5, "008")
    assert json.loads(row["corrected_cells"])["total"]["note"] == "the document has changed since"
    assert office.output.suffix == ".csv" or office.fill("1.png", "total") == ORANGE
    office.type("1.png", corrected_cells=None)
    assert (office.run().outdated, float(office.rows()["1.png"]["total"])) == (0, 99.5)


def test_naming_an_encoding_changes_no_document(tmp_path):
    office = Office(tmp_path, "csv", count=0)
    office.put("a.eml", bill(1))
    office.run()
    office.type("a.eml", total=7)

    summary = office.run(encoding="cp1252")

    assert (summary.typed, summary.outdated) == (1, 0)


def test_typing_the_models_value_again_undoes_a_correction(ledger):
    ledger.type("1.png", total=99.5, note="x")
    ledger.run()
    ledger.type("1.png", total=1.375, note=None)
    ledger.run()
    ledger.output.unlink()
    assert ledger.run().typed == 0
    assert list(ledger.rows()["1.png"])[-1] == "note"


def test_a_correction_outlasts_an_answer_that_agrees_with_it(ledger):
    ledger.type("1.png", total=7)
    for total in (7, 8):
        ledger.run(f"Say {total}", misread={"total": total})
        ledger.type("0.png", note=total)
    assert float(ledger.rows()["1.png"]["total"]) == 7


def test_corrections_follow_a_documents_bytes_when_the_files_are_numbered_anew(ledger):
    ledger.type("1.png", total=99.5)
    for n in (2, 1, 0):
        (ledger.inbox / f"{n}.png").rename(ledger.inbox / f"{n + 1}.png")
    assert ledger.run().outdated == 0
    assert corrected(ledger.rows().values()) == {"2.png": ["total"]}


def test_a_removed_document_is_refused_until_its_row_is_deleted_and_comes_back_corrected(office):
    office.type("1.png", total=99.5)
    office.run()
    (office.inbox / "1.png").unlink()
    with pytest.raises(InvalidRequest, match=r"Row 3 \(1.png\) has what you typed under total"):
        office.run()
    with editing(office.output) as table:
        table.remove(table.row("1.png"))
    office.run()
    office.put("1.png", bill(9))
    assert office.run().typed == 0

    office.put("found.png", bill(1))
    office.run()

    assert corrected(office.rows().values()) == {"found.png": ["total"]}


@pytest.mark.parametrize("loss", ["file", "row", "column", "limit", "field"])
def test_what_is_out_of_sight_comes_back(ledger, loss):
    ledger.type("2.png", total=99.5)
    ledger.run()
    if loss == "file":
        ledger.output.unlink()
    elif loss == "limit":
        ledger.run(limit=1)
    elif loss == "field":
        ledger.run(schema=an_object(number={"type": "string"}))
        assert [row["total"] and float(row["total"]) for row in ledger.rows().values()] == [None, None, 99.5]
        assert "date" not in ledger.rows()["2.png"]
    else:
        with editing(ledger.output) as table:
            place = table[0].index("total")
            table[:] = table[:-1] if loss == "row" else [row[:place] + row[place + 1 :] for row in table]

    ledger.run()

    assert corrected(ledger.rows().values()) == {"2.png": ["total"]}
    assert float(ledger.rows()["2.png"]["total"]) == 99.5


def test_another_months_scan_of_the_same_name_gets_no_correction(ledger):
    ledger.type("1.png", total=99.5)
    ledger.inbox = ledger.inbox.with_name("april")
    ledger.inbox.mkdir()
    ledger.put("1.png", bill(9))

    assert [ledger.run().typed, ledger.run().typed] == [0, 0]
    assert float(rows_of(ledger.output.with_stem("ledger.earlier-1"))[1]["total"]) == 99.5


def test_values_typed_into_a_failed_row_stay_once_it_is_answered(ledger):
    ledger.put("3.png", None)
    ledger.run()
    ledger.type("3.png", total=12)
    ledger.run()
    ledger.put("3.png", bill(3))
    ledger.run()
    assert (float(ledger.rows()["3.png"]["total"]), ledger.rows()["3.png"]["number"]) == (12, "003")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda table: table.append(["Sum", None, None, None, 3]), r"Row 5 \(Sum\) is none of the job's rows"),
        (lambda table: table.append(["Call Ann"]), r"Row 5 \(Call Ann\) is none"),
        (lambda table: table.append(table[1]), r"Row 5 \(0.png\) is there once too often"),
        (lambda table: table.insert(0, ["March"]), "the first row has no column 'image'"),
        (lambda table: table.set("1.png", "corrected_cells", "by me"), "corrected_cells in row 3"),
    ],
)
def test_an_edit_that_has_no_place_is_refused_by_name(ledger, edit, cause):
    with editing(ledger.output) as table:
        edit(table)
    refused(ledger, cause)


def test_a_file_that_is_no_table_is_left_alone(office):
    office.output.write_bytes(b"caf\xe9")
    refused(office, "no workbook that can be read|no longer UTF-8")


def test_a_file_that_was_open_during_a_run_and_saved_later_brings_only_its_edits(office):
    opened = office.output.read_bytes()
    office.type("0.png", total=77)
    office.run("Read it better", misread={"number": "new"})
    office.output.write_bytes(opened)
    office.type("1.png", total=99.5)

    office.run("Read it better")

    assert corrected(office.rows().values()) == {"0.png": ["total"], "1.png": ["total"]}
    assert {row["number"] for row in office.rows().values()} == {"new"}


def test_a_save_during_the_run_is_kept_and_one_while_output_is_written_is_not_overwritten(ledger):
    ledger.run("Again", meanwhile=lambda: ledger.type("1.png", total=99.5))
    with (
        mock.patch("os.fsync", side_effect=lambda _: ledger.type("2.png", total=5)),
        pytest.raises(InvalidRequest, match="just now"),
    ):
        ledger.run("Again")
    ledger.run("Again")
    assert corrected(ledger.rows().values()) == {"1.png": ["total"], "2.png": ["total"]}


def test_an_output_of_an_earlier_release_has_no_records_and_keeps_its_corrections(office):
    journal = Path(f"{office.output}.journal")
    journal.write_text("".join(line for line in journal.read_text().splitlines(True) if '"wrote"' not in line))
    with editing(office.output) as table:
        table.set("0.png", "total", 99.5)
        table.set("1.png", "date", "2020-01-02")
        table.turn_over()
    office.put("1.png", bill(8))
    (office.inbox / "0.png").rename(office.inbox / "9.png")

    summary = office.run()

    assert corrected(office.rows().values()) == {"9.png": ["total"], "1.png": ["date"]}
    assert (summary.outdated, office.rows()["1.png"]["number"]) == (1, "008")


def test_a_csv_that_the_first_release_wrote_keeps_its_corrections(tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/0.1.0", tmp_path / "stored")
    for path in (stored / "tiny").iterdir():
        os.utime(path, ns=(WRITTEN_AT_NS, WRITTEN_AT_NS))
    monkeypatch.chdir(stored / "batch")
    with editing(Path("out.csv"), delimiter=";") as table:
        table.set("map.png", "land", "se")
        table.turn_over()
    settings = Settings(model="../tiny", dtype="float32")
    options = {"temperature": 0, "max_tokens": 20, "json_schema": json.loads(Path("schema.json").read_bytes())}

    summary = run(
        Job(Path("in.jsonl"), Path("out.csv"), system="Be brief.", options=options), settings, Engine(settings)
    )

    assert (summary.reused, summary.typed) == (3, 1)
    assert [row["land"] for row in rows_of(Path("out.csv"))] == ["no", "se", "no"]


def test_a_copied_journal_brings_the_corrections_into_another_format(book):
    book.type("1.png", total=99.5, note="seen")
    book.run()
    shutil.copy(f"{book.output}.journal", book.output.with_suffix(".parquet.journal"))
    book.output = book.output.with_suffix(".parquet")
    book.run()
    table = pq.read_table(book.output).to_pydict()
    assert (table["total"], table["note"]) == ([0.375, 99.5, 2.375], [None, "seen", None])


def test_items_are_corrected_added_and_deleted_in_their_sheet(book):
    with editing(book.output, "lines") as table:
        table[2][table[0].index("price")] = 9
        table.append([None, "1.png", "Jam", None, 3])
        del table[5]
        table.turn_over()

    for prompt in ("Read", "Read it better"):
        book.run(prompt)
        book.type("0.png", note=prompt)
    book.run("Read it better")

    tea, jam = {"name": "Tea", "price": 1.5}, {"name": "Jam", "price": 3}
    lists = [[tea, {"name": "Café", "price": 9}], [tea, {"name": "Café", "price": 1.25}, jam], bill(2)["lines"][1:]]
    assert [json.loads(row["lines"]) for row in book.rows().values()] == lists
    lines = read_xlsx(book.output)["lines"]
    assert [(row["row"].value, row["price"].value) for row in lines] == [
        (2, 1.5),
        (2, 9),
        (3, 1.5),
        (3, 1.25),
        (3, 3),
        (4, 2.25),
    ]
    assert [fill_of(row["price"]) for row in lines] == [YELLOW, GREEN, YELLOW, YELLOW, GREEN, YELLOW]
    with pytest.raises(InvalidRequest, match="The sheet 'lines' has your edits"):
        book.run(schema=an_object(number={"type": "string"}))


def test_formulas_comments_and_own_sheets_follow_the_cells_that_they_mean(book):
    workbook = openpyxl.load_workbook(book.output)
    sheet = workbook["results"]
    assert (sheet["J1"].value, sheet.max_column) == ("total", 15)
    sheet["P1"], sheet["P3"], sheet["J4"] = "gross", "=J3*Rates!$A$1", "=1+2"
    sheet["F2"].comment = Comment("Ask Ann", "me")
    workbook.create_sheet("Rates").append(
        [1.19, "=SUM(results!J2:J4)", "=COUNT(results!J:J)", datetime.date(2027, 1, 2)]
    )
    workbook.save(book.output)
    book.put("00.png", bill(7))

    for _ in range(2):
        book.run(confidence=False)
        openpyxl.load_workbook(book.output).save(book.output)

    sheets = read_xlsx(book.output)
    first, _, second, third = sheets["results"]
    assert (second["total"].coordinate, second["gross"].value, third["total"].value) == ("G4", "=G4*Rates!$A$1", "=1+2")
    assert (first["number"].comment.text, first["number"].value) == ("Ask Ann", "000")
    [rates] = openpyxl.load_workbook(book.output)["Rates"].values
    assert rates == (1.19, "=SUM(results!$G$2:$G$1048576)", "=COUNT(results!G:G)", datetime.datetime(2027, 1, 2))
    book.type("0.png", gross="=G3+G2")
    refused(book, "'gross' in row 2 has a formula that refers to G3")


def test_links_stay_with_their_cells(book):
    targets = [
        "https://bank.test/?id=1",
        "file:///home/ann/a.pdf",
        r"file:///C:\a.pdf",
        r"scans\a.pdf",
        "mailto:a@b.test",
    ]
    workbook = openpyxl.load_workbook(book.output)
    sheet, own = workbook["results"], workbook.create_sheet("Links")
    sheet["P1"], sheet["P3"] = "voucher", 17
    sheet["A2"].hyperlink, sheet["P3"].hyperlink, workbook["lines"]["C2"].hyperlink = targets[:3]
    for line, target in enumerate(targets, start=1):
        own.cell(line, 1, "see").hyperlink = target
    workbook.save(book.output)
    book.put("00.png", bill(7))

    for _ in range(2):
        book.run()
        (workbook := openpyxl.load_workbook(book.output)).save(book.output)

    cells = (cell for sheet in workbook for row in sheet for cell in row if cell.hyperlink)
    assert [(cell.coordinate, cell.value, cell.hyperlink.target.replace("File:", "file:")) for cell in cells] == [
        ("A2", "0.png", targets[0]),
        ("P4", 17, targets[1]),
        ("C2", "Tea", targets[2]),
        *((f"A{line}", "see", target) for line, target in enumerate(targets, start=1)),
    ]
    assert corrected(rows_of(book.output)) == {"0.png": ["lines"]}  # as with any edit of a list's sheet


def table_job(folder, suffix, rows, answer, **options):
    write_jsonl(folder / "in.jsonl", rows)
    return run(Job(folder / "in.jsonl", folder / f"out.{suffix}", options=options), Settings(), Dictated(answer))


@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
def test_a_plain_answer_may_be_corrected_to_what_another_row_or_run_got(tmp_path, suffix):
    rows = [{"kind": "mail", "id": n, "prompt": f"Spam? {n}", "link": "http://host.test/?key=SECRET"} for n in range(3)]
    table_job(tmp_path, suffix, rows, lambda _: "yes")
    table_job(tmp_path, suffix, rows, lambda _: "no", temperature=1)
    with editing(tmp_path / f"out.{suffix}") as table:
        table[2][table[0].index("generated_text")] = "yes"
        table[3][table[0].index("id")] = 22
        table.turn_over()

    table_job(tmp_path, suffix, [{"kind": "mail", "id": 9, "prompt": "New"}, *rows], lambda _: "no", temperature=1)

    found = [(int(row["id"]), row["generated_text"]) for row in rows_of(tmp_path / f"out.{suffix}")]
    assert found == [(9, "no"), (0, "no"), (1, "yes"), (22, "no")]
    assert "SECRET" not in (tmp_path / f"out.{suffix}.journal").read_text()


# What the job wrote, and what Excel saves in America and in Germany.
RESAVED = [
    ("007", "7", "7"),
    ("12.50", "12.5", "12,5"),
    ("0.5123456789123456", "0.512345679", "0,512345679"),
    ("4111111111111111111", "4.11111E+18", "4,11111E+18"),
    ("2027-03-04", "3/4/2027", "04.03.2027"),
    ("2027-03-25T09:30:00", "3/25/2027 9:30", "25.03.2027 09:30"),
    ("2027-05-25", "5/25/2027", "25.05.2027"),
    ("true", "TRUE", "WAHR"),
    ("1-2", "02-Jan", "01. Feb"),
    ("+49301234", "49301234", "49301234"),
    ("=1+1", "'=1+1", "'=1+1"),
    ("Łódź", "?ód?", "?ód?"),
    ("Café", "CafÃ©", "Café"),
    ("a\nb", "a\r\nb", "a\r\nb"),
]


@pytest.mark.parametrize(
    ("country", "dialect"), [(1, {}), (2, {"delimiter": ";"}), (2, {"delimiter": "\t", "encoding": "utf-16"})]
)
def test_what_excel_does_to_a_csv_is_no_correction(tmp_path, country, dialect):
    rows = [{"id": cells[0], "prompt": cells[0]} for cells in RESAVED]
    rows += [{"id": "x", "prompt": "2027-03-04"}, {"id": "y", "prompt": "3.37193"}]
    job = (tmp_path, "csv", rows, lambda request: request.messages[0].content[0].text)
    table_job(*job)
    written = rows_of(tmp_path / "out.csv")
    typed = [["4/3/2027", "3.37"], ["03.04.2027", "3,37"]][country - 1]
    with editing(tmp_path / "out.csv", **dialect) as table:
        for row, cells in zip(table[1:], RESAVED, strict=False):
            row[:3] = [cells[country]] * 3
        table[-2][1:3], table[-1][2] = [RESAVED[4][country], typed[0]], typed[1]
        table.turn_over()

    assert table_job(*job).typed == 2

    rows = rows_of(tmp_path / "out.csv")
    assert rows[:-2] == [row | {"corrected_cells": None} for row in written[:-2]]
    assert [row["generated_text"] for row in rows[-2:]] == typed


def test_in_a_text_editor_dropping_zeros_is_a_correction_and_a_typed_amount_is_a_number(tmp_path):
    (office := Office(tmp_path, "csv")).run()
    office.type("1.png", number="1", total="1.234,50")
    office.run()
    assert [office.rows()["1.png"][name] for name in ("number", "total")] == ["1", "1234.5"]


ODD = [
    10**15 + 1,
    0.1 + 0.2,
    2.9999999999999996,
    1e-7,
    float("nan"),
    float("inf"),
    True,
    None,
    [],
    " a\r\nb\x07",
    "_x0041_",
    "x " * 20_000,
]


def test_no_kind_of_cell_in_a_resaved_workbook_is_a_correction(tmp_path):
    answer = {"at": "2027-03-01T09:30:00.25+02:00", "sum": "3.371,93 €", "old": "1850-01-02"}
    formats = {"at": "date-time", "sum": "decimal", "old": "date"}
    schema = an_object(**{name: {"type": "string", "format": each} for name, each in formats.items()})
    job = (tmp_path, "xlsx", [{"id": each, "prompt": "Hi"} for each in ODD], lambda _: answer)
    table_job(*job, json_schema=schema)
    openpyxl.load_workbook(tmp_path / "out.xlsx").save(tmp_path / "out.xlsx")

    summary = table_job(*job, json_schema=schema)

    assert (summary.typed, summary.edited.name) == (0, "out.earlier-1.xlsx")
    sheets = read_xlsx(tmp_path / "out.xlsx")
    assert (list(sheets), sheets["results"][0]["sum"].value) == (["results", "long text"], 3371.93)


class Killed(BaseException):
    pass


def killing(at):
    """Before the n-th change that a run makes to the disk, and halfway through it if that is a line of the journal."""
    steps = iter(range(10**6))

    def dying(real):
        def step(*arguments):
            if next(steps) != at:
                return real(*arguments)
            if isinstance(arguments[0], Journal):
                with arguments[0].path.open("a") as file:
                    file.write(json.dumps(arguments[1])[:40])
            raise Killed

        return step

    return (
        mock.patch.object(Journal, "append", dying(Journal.append)),
        mock.patch.object(Path, "replace", dying(Path.replace)),
        mock.patch.object(os, "link", dying(os.link)),
    )


@pytest.mark.parametrize(
    ("suffix", "seed"), [pytest.param("xlsx", 0, marks=pytest.mark.slow), *(("csv", seed) for seed in range(4))]
)
def test_whatever_happens_between_runs_each_typed_cell_stays_and_no_other_is_corrected(tmp_path, suffix, seed):
    draw, office = random.Random(seed), Office(tmp_path, suffix, count=5)
    typed, prompt = {f"{n}.png": {} for n in range(5)}, 0
    office.run()
    for step in range(10, 22):
        with editing(office.output) as table:
            for row in draw.sample(table[1:], 2):
                if row[0] in typed:  # or it has been renamed since
                    column = draw.choice(["total", "number", "note"])
                    typed[row[0]][column] = draw.choice([str(step), None] if column == "number" else [step])
                    table.set(row[0], column, typed[row[0]][column])
            table[1:] = draw.sample(table[1:], len(table) - 1)
        name, event = draw.choice(list(typed)), draw.choice(["add", "change", "rename", "prompt"])
        if event == "rename":
            typed[f"r{step}.png"] = typed.pop(name)
            (office.inbox / name).rename(office.inbox / f"r{step}.png")
        elif event == "prompt":
            prompt = step
        else:
            name = name if event == "change" else f"n{step}.png"
            office.put(name, bill(step))
            typed.setdefault(name, {})
        arguments = {"prompt": f"Read {prompt}", "misread": {"date": f"20{prompt:02}-01-01"}}
        first, second, third = killing(draw.randrange(12))
        with first, second, third, suppress(Killed):
            office.run(**arguments)
        if event in ("rename", "change") or not office.output.exists() or draw.random() < 0.5:
            office.run(**arguments)
    office.run(**arguments)

    rows = office.rows()
    for name, cells in typed.items():
        assert {column: rows[name][column] and str(rows[name][column]) for column in cells} == {
            column: value and str(value) for column, value in cells.items()
        }
        assert set(corrected([rows[name]]).get(name, [])) - {"note"} == cells.keys() - {"note"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice Calc")
def test_a_round_trip_through_libreoffice_adds_no_correction_and_loses_none(office, tmp_path):
    def through_libreoffice():
        text = ["--infilter=CSV:44,34,76,1,,1033,false,true"] if office.output.suffix == ".csv" else []
        kind = "csv:Text - txt - csv (StarCalc):59,34,76" if text else "xlsx"
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        command = ["soffice", profile, "--headless", *text, "--convert-to", kind, "--outdir", "saved", office.output]
        subprocess.run(isolated(command), cwd=tmp_path, check=True, timeout=170, capture_output=True)
        (tmp_path / "saved" / office.output.name).replace(office.output)

    office.type("1.png", total=99.5, note="Zoë" if office.output.suffix == ".csv" else "=J3*2")
    through_libreoffice()
    office.put("00.png", bill(7))
    office.run()
    through_libreoffice()

    assert office.run().typed == 2
    rows = office.rows()
    assert (corrected(rows.values()), rows["0.png"]["number"]) == ({"1.png": ["total"]}, "000")
    assert rows["1.png"]["note"] in ("Zoë", "=J4*2")
