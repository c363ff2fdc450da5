"""`mistral-serve eval`, on what jobs really wrote."""

import datetime
import json
import os
import re
import shlex
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mistral_serve.batch import Job, run
from mistral_serve.batch.scoring.statistics import interval, lowest_threshold, sign_test
from mistral_serve.batch.values import Ambiguous, same
from mistral_serve.entrypoints.cli import main
from tests.batch.clerk import BILL, GREEN, SETTINGS, Dictated, Office, bill, editing, fill_of
from tests.batch.files import read_xlsx, write_jsonl, write_xlsx
from tests.support.sharing import engine_flags, lending


@pytest.fixture
def scored(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(["eval", *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


def counts(figures):
    return {name: (field["right"], field["of"]) for name, field in figures["fields"].items()}


@pytest.mark.parametrize(
    ("given", "alike", "unlike"),
    [
        (
            3371.93,
            ["3.371,93 €", "EUR 3 371,93", "$3,371.930", "3371,93 zł", "3.37193E+03"],
            ["3371.9", "-3371.93", ""],
        ),
        (-5, ["(5.00)", "−5", "5,00-", -5.0], ["5", "A-5"]),
        (7, ["007", "7,-"], ["R7", "7 of 9", True]),
        ("007", ["007 "], ["7", 7]),
        ("R1042", ["r1042"], ["1042", "R-1042"]),
        ("3.371,93 €", [3371.93], [3.37193]),
        (
            "2027-03-04",
            ["4. März 2027", "04.03.27", "46450", "Thursday, March 4, 2027", datetime.date(2027, 3, 4)],
            ["2027-04-03"],
        ),
        ("2027-03-04T21:30:00+01:00", ["2027-03-04T20:30:00Z", "4 Mar 2027 9:30 PM"], ["2027-03-04T21:30:00Z"]),
        ("Müller GmbH", [" MÜLLER  gmbh"], ["Muller GmbH"]),
        (True, ["TRUE", "yes", 1], ["no", "maybe"]),
        (None, ["", "N/A", " ", [], float("nan")], [0, False]),
        (["tea", "jam", "tea"], ["jam; Tea; tea", '["tea", "tea", "jam"]'], ["tea, jam", "tea, jam, jam"]),
        ([{"a": 1, "b": 2}, {"a": 3}], [[{"A": "3,00"}, {"a": 1}]], [[{"a": 1, "b": 3}, {"a": 3}], [{"a": 1}]]),
    ],
)
def test_values_compare_by_what_they_mean(given, alike, unlike):
    assert [known for known in alike + unlike if same(given, known)] == alike


@pytest.mark.parametrize(("given", "known"), [(1.234, "1.234"), (1234, "1,234"), ("2024-02-01", "01/02/2024")])
def test_a_known_value_with_two_readings_is_not_guessed(given, known):
    with pytest.raises(Ambiguous):
        same(given, known)


@pytest.mark.parametrize(
    ("output", "truth"), [("xlsx", "csv"), ("csv", "xlsx"), ("jsonl", "parquet"), ("parquet", "jsonl")]
)
def test_any_output_is_scored_against_any_table(tmp_path, scored, output, truth):
    office = Office(tmp_path, output)
    office.put("3.png", None)
    office.run()
    header = ["File", "TOTAL", "Date", "lines"]
    lines = json.dumps(bill(1)["lines"][::-1])
    rows = [["1.PNG", "1,375", "2. März 2027", lines], ["2.png", "2,50", "03/03/27", lines]]
    rows += [["3.png", "", "", ""], ["gone.png", "1", "", ""]]
    path, records = tmp_path / f"truth.{truth}", [dict(zip(header, row, strict=True)) for row in rows]
    if truth == "csv":
        path.write_text("Checked in March\n\n" + "\n".join(map(";".join, [header, *rows])), encoding="utf-8")
    elif truth == "xlsx":
        write_xlsx(path, notes=[["By Ann"]], truth=[header, *rows])
    else:
        write_jsonl(path, records) if truth == "jsonl" else pq.write_table(pa.Table.from_pylist(records), path)

    figures = scored(office.output, "--truth", path, "--json")

    assert counts(figures) == {"total": (1, 4), "date": (2, 4), "lines": (1, 4)}
    assert figures["wrong"][0] == {
        "row": "2.png",
        "field": "total",
        "given": 2.375,
        "known": "2,50",
        "failure": None,
        "confidence": pytest.approx(0.5123456789),
    }
    assert counts(scored(office.output, "--truth", path, "--json", "--skip-empty"))["date"] == (2, 2)


@pytest.mark.parametrize("suffix", ["xlsx", "csv"])
def test_a_corrected_output_is_the_truth_for_its_own_answers_before_and_after_a_rerun(tmp_path, scored, suffix):
    office = Office(tmp_path, suffix)
    office.put("3.png", None)
    office.run()
    with editing(office.output) as table:
        table.set("1.png", "total", 99.5)
        table.set("1.png", "note", "seen")
        table[:] = [[tick, *row] for tick, row in zip(["checked", "x", "x", None, None], table, strict=True)]
    if suffix == "xlsx":
        with editing(office.output, "lines") as table:
            table[1][table[0].index("price")] = 9
            table[:] = [
                ["checked" if place == 0 else "x" * (place % 2) or None, *row] for place, row in enumerate(table)
            ]

    for _ in range(2):
        figures = scored(office.output, "--truth", office.output, "--json")
        lines = (2 if suffix == "xlsx" else 3, 3)
        assert counts(figures) == {"number": (3, 3), "date": (3, 3), "total": (2, 3), "paid": (3, 3), "lines": lines}
        assert figures["wrong"][-1]["confidence"] == pytest.approx(0.5123456789)
        office.run()


@pytest.mark.parametrize(("schema", "answer"), [(None, "bill"), ({"enum": ["bill", "letter"]}, '"bill"')])
def test_a_corrected_plain_answer_does_not_pass_for_the_models(tmp_path, scored, schema, answer):
    office = Office(tmp_path, "csv")
    job = Job(office.inbox, office.output, "Sort", options={"json_schema": schema})
    run(job, SETTINGS, Dictated(lambda _: answer))
    (tmp_path / "truth.csv").write_text("image,generated_text\n0.png,Bill\n1.png,letter")
    assert counts(scored(job.output, "--truth", tmp_path / "truth.csv", "--json")) == {"generated_text": (1, 2)}

    office.type("1.png", generated_text="letter")
    assert "run the same batch command again" in scored(job.output, "--truth", job.output, status=1)
    run(job, SETTINGS, Dictated(None))
    assert counts(scored(job.output, "--truth", job.output, "--json")) == {"generated_text": (2, 3)}


def test_an_answer_that_is_a_list_is_corrected_in_its_sheet(tmp_path, scored):
    office = Office(tmp_path, "xlsx")
    job = Job(office.inbox, office.output, "Read", options={"json_schema": BILL["properties"]["lines"]})
    run(job, SETTINGS, Dictated(lambda _: bill(1)["lines"]))
    with editing(job.output, "items") as table:
        table.set("1.png", "price", 9)
    assert counts(scored(job.output, "--truth", job.output, "--json")) == {"generated_text": (2, 3)}


@pytest.mark.parametrize("truth", ["Number;paid\n001;ja\n002;nein", "number;image;paid\n9;1.png;Oui\n9;2.png;non"])
def test_a_field_names_the_rows_of_a_truth_that_has_no_file_names(tmp_path, scored, truth):
    (office := Office(tmp_path, "jsonl")).run()
    (tmp_path / "truth.csv").write_text(truth)
    assert counts(scored(office.output, "--truth", tmp_path / "truth.csv", "--json"))["paid"] == (1, 2)


@pytest.mark.parametrize(
    ("truth", "flags", "cause"),
    [
        ("image,total\n1.png,1.375", "", "1.375 under 'total' for 1.png can be read in two ways"),
        ("image,date\n1.png,02/03/2027", "", "02/03/2027 under 'date' for 1.png can be read in two ways"),
        ("image,total\n1.png,1\n1.png,2", "", "several rows named 1.png"),
        ("image,total\n,1", "", "a row has nothing under 'image'"),
        ("image,sum\n1.png,1", "", "none of its columns ('image', 'sum') is a field"),
        ("image,total\n1.png,1,5", "", "--truth: line 2: the row has 3 cells"),
        ("image,total\n1.png,1", "--key id", "has no column 'id'"),
        ("image,total\n1.png,1", "--locale xx", "--locale: xx is not known"),
        ("image,total\n1.png,1", "--accuracy 95", "--accuracy: it must be"),
    ],
)
def test_an_unclear_truth_is_refused_with_the_cause(tmp_path, scored, truth, flags, cause):
    (office := Office(tmp_path, "jsonl")).run()
    (tmp_path / "truth.csv").write_text(truth)
    assert cause in scored(office.output, "--truth", tmp_path / "truth.csv", *flags.split(), status=1)


def test_a_locale_settles_how_the_truth_is_written_and_a_key_names_the_rows(tmp_path, scored):
    (office := Office(tmp_path, "jsonl")).run()
    (tmp_path / "truth.csv").write_text("total,date,Number\n1.375,02/03/2027,1")
    arguments = [office.output, "--truth", tmp_path / "truth.csv", "--key", "number", "--json", "--locale"]
    found = [counts(scored(*arguments, locale)) for locale in ("en_US", "en-GB", "de")]
    assert [(each["total"][0], each["date"][0]) for each in found] == [(1, 0), (1, 1), (0, 1)]


@pytest.mark.parametrize(
    ("rows", "verdict"), [(5, "no more than chance might give (p = 0.062)"), (6, "is more than chance (p = 0.031)")]
)
def test_two_outputs_are_compared_by_rows_since_a_rows_cells_fail_together(tmp_path, scored, rows, verdict):
    (office := Office(tmp_path, "csv", count=rows)).run()
    first, office.output = office.output, tmp_path / "other.jsonl"
    office.run(misread={"total": 1, "number": "x"})

    text = scored(first, office.output, "--truth", first)

    assert verdict in text
    assert re.search(r"(?m)^1.png +total +1.375 +1 +1.375$", text)


def test_the_statistics_are_those_of_the_textbooks():
    # Newcombe, Statistics in Medicine 17 (1998), table II.
    assert [*interval(81, 263), *interval(0, 20), *interval(1, 29)] == pytest.approx(
        [0.2553, 0.3662, 0, 0.1611, 0.0061, 0.1718], abs=1e-4
    )
    assert [sign_test(0, 0), sign_test(3, 3), sign_test(9, 1), sign_test(0, 5000)] == [1, 1, 22 / 1024, 0]


def test_the_threshold_leaves_the_fewest_cells_to_check_and_splits_no_tie(tmp_path, scored):
    scores = [(0.99, True), (0.9, False), (0.8, True), (0.8, True), (0.5, True), (0.5, False), (0.5, False)]
    assert [lowest_threshold(scores, accuracy) for accuracy in (1, 0.75, 0.5)] == [
        (0.99, 1, 1),
        (0.8, 3, 4),
        (0.5, 4, 7),
    ]
    write_jsonl(
        tmp_path / "out.jsonl",
        [{"id": n, "x": right, "x_confidence": score} for n, (score, right) in enumerate(scores)],
    )
    write_jsonl(tmp_path / "truth.jsonl", [{"id": n, "x": True} for n in range(8)])

    text = scored(tmp_path / "out.jsonl", "--truth", tmp_path / "truth.jsonl", "--accuracy", 0.75)

    assert "For 75%, check the cells below a confidence of 0.8: 4 of 8." in text
    assert re.search(r"(?m)^x +4 of 8 +50% +22% to 78%$", text)
    assert re.search(r"(?m)^7 +x +the row is missing +true$", text)


@pytest.mark.slow
def test_the_manuals_loop_runs_as_it_is_written(demo_llm, pytestconfig, tmp_path, monkeypatch, capsys):
    page = (pytestconfig.rootpath / "docs/documents.md").read_text(encoding="utf-8").replace("\\\n", "")
    first, score, second, compare = (shlex.split(line) for line in re.findall(r"(?m)^mistral-serve (.*)", page))
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(pytestconfig.rootpath / "examples")

    def run(arguments):
        with mock.patch.dict(os.environ), lending(demo_llm):
            assert main(arguments + engine_flags(demo_llm) * (arguments[0] == "batch")) == 0
        return capsys.readouterr()

    run(first)
    with editing(Path("receipts.xlsx")) as table:
        table.set("blurred.jpg", "total", 1234.56)
    assert "0 answered, 4 kept" in run(first).err

    rows = {row["image"].value: row for row in read_xlsx(Path("receipts.xlsx"))["results"]}
    assert (rows["blurred.jpg"]["total"].value, fill_of(rows["blurred.jpg"]["total"])) == (1234.56, GREEN)
    assert re.fullmatch("page 1: .*43.87", rows["invoice.pdf"]["total_source"].value)
    assert rows["photo.png"]["total_source"].value == "the page has no text"
    assert "15 of 16 values are right" in run(score).out
    run(second)
    assert "no more than chance" in run(compare).out
