"""Writing inputs and reading outputs with the standard library and openpyxl, not with the product's own readers."""

import csv
import json
import time

import openpyxl

OPTIONS = {"max_tokens": 3, "temperature": 0}


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_prompts(path, prompts):
    write_jsonl(path, ({"prompt": prompt} for prompt in prompts))


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def write_xlsx(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)


def read_xlsx(path):
    """For each sheet, its rows of openpyxl's cells by header."""
    sheets = {}
    for sheet in openpyxl.load_workbook(path):
        header, *rows = sheet.iter_rows()
        sheets[sheet.title] = [{name.value: cell for name, cell in zip(header, row, strict=True)} for row in rows]
    return sheets


def values(rows):
    return [{name: cell.value for name, cell in row.items()} for row in rows]


def an_object(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def column(path, name="generated_text"):
    return [row[name] for row in read_jsonl(path)]


def journaled_rows(output):
    """The row number of each whole line in the journal, in the order of finishing."""
    journal = output.with_name(output.name + ".journal")
    lines = journal.read_bytes().split(b"\n")[:-1] if journal.exists() else []
    return [record["row"] for line in lines if line.endswith(b"}") and "row" in (record := json.loads(line))]


def wait_until(condition, process, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, "the command ended first"
        assert time.monotonic() < deadline
        time.sleep(0.02)
