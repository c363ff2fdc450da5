"""A folder of all that an office receives, and the files that a table may name."""

import base64

import pytest

from mistral_serve import InvalidRequest
from testbed.documents import strip_pdf
from tests.batch.files import column, read_jsonl, write_jsonl
from tests.documents.files import mail, paragraph, with_password, word, zipped


def unnamed(data, label=""):
    return {"type": "file", "file": {"file_data": f"data:{label};base64,{base64.b64encode(data).decode()}"}}


def filled(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(data)


def test_each_document_and_each_member_is_a_row_and_is_asked_without_its_name(batch, answer, tmp_path):
    offer, letter, bill = word(paragraph("Offer")), mail("Hello", bill_pdf=strip_pdf("One")), strip_pdf("Two")
    members = [
        ("März/bill.pdf", bill),
        ("a.txt", "First"),
        ("../a.txt", "Second"),
        ("in.zip", zipped(("b.docx", offer))),
    ]
    litter = [("__MACOSX/März/._bill.pdf", "x"), ("~$b.docx", "x"), ("März/", ""), ("Thumbs.db", "x")]
    files = {
        "a.docx": offer,
        "b.eml": letter,
        "c.html": b"<html>Hi",
        "d.csv": b"a;b",
        "e.zip": zipped(*members, *litter),
    }
    filled(tmp_path, files)

    summary = batch(".", prompt="Total?")

    expected = {
        "a.docx": unnamed(offer),
        "b.eml": unnamed(letter, "message/rfc822"),
        "c.html": unnamed(b"Hi", "text/plain"),
        "d.csv": unnamed(b"a\tb", "text/plain"),
        "e.zip/März/bill.pdf": unnamed(bill),
        "e.zip/a (2).txt": unnamed(b"Second", "text/plain"),
        "e.zip/a.txt": unnamed(b"First", "text/plain"),
        "e.zip/in.zip/b.docx": unnamed(offer),
    }
    rows = [(row["image"], row["generated_text"]) for row in read_jsonl(tmp_path / "out.jsonl")]
    assert rows == [(name, answer(part, "Total?")) for name, part in expected.items()]
    assert summary.left_out == 1

    filled(tmp_path, {"e.zip": zipped(("März/bill.pdf", strip_pdf("Three")), *members[1:])})
    assert batch(".", prompt="Total?").asked == 1
    assert batch("b.eml", "pages.jsonl", prompt="Total?", per_page=True).asked == 2


def test_a_member_that_cannot_be_read_fails_alone_and_an_archive_as_one_row(batch, tmp_path):
    deep = zipped(("a.txt", "Hi"))
    for _ in range(5):
        deep = zipped(("z.zip", deep))
    mixed = with_password(zipped(("a.pdf", "x"), ("b.xls", "x"), ("c.txt", "Hi"), ("d.zip", "x")))
    bomb = zipped(("a.txt", "a"))
    size = bomb.index(b"PK\x01\x02") + 27
    bomb = bomb[:size] + b"\x7f" + bomb[size + 1 :]
    filled(tmp_path, {"a.zip": mixed, "b.zip": deep, "c.zip": bomb, "d.zip": zipped(), "e.zip": mixed[:-30]})

    batch(".", prompt="Total?")

    causes = {
        "a.zip/a.pdf": "password",
        "a.zip/b.xls": "a spreadsheet (.xls)",
        "a.zip/c.txt": "None",
        "a.zip/d.zip": "damaged",
        "b.zip" + "/z.zip" * 5: "nested more than 5 deep",
        "c.zip": "it unpacks to more than",
        "d.zip": "holds no documents",
        "e.zip": "cut off",
    }
    errors = {row["image"]: str(row["error"]) for row in read_jsonl(tmp_path / "out.jsonl")}
    assert {name: causes[name] in error for name, error in errors.items()} == dict.fromkeys(causes, True)
    filled(tmp_path, {"table.xlsx": bomb})
    with pytest.raises(InvalidRequest, match="it unpacks to more than"):
        batch("table.xlsx", "other.jsonl")


def test_encoding_is_for_the_files_of_a_folder_that_are_not_utf_8(batch, tmp_path):
    western = "Müller".encode("cp1252")
    files = {"a.txt": "Müller".encode(), "b.txt": western, "c.eml": mail("Hi", a_csv=western)}
    filled(tmp_path, files)

    summary = batch(".", prompt="Who?", encoding="cp1252", per_page=True)

    first, second, *_ = column(tmp_path / "out.jsonl")
    assert (summary.rows, summary.failed, first) == (4, 0, second)


@pytest.mark.parametrize("encoding", [None, "cp850"])
def test_a_file_that_names_its_charset_is_read_in_it(batch, answer, tmp_path, encoding):
    xml = '<?xml version="1.0" encoding="ISO-8859-2"?><a>Łódź</a>'
    files = {"a.xml": xml.encode("latin2"), "b.html": "<meta charset=latin2>Łódź".encode("latin2")}
    filled(tmp_path, files | {"c.txt": "Łódź".encode("utf-16")})

    batch(".", prompt="Where?", encoding=encoding)

    parts = [unnamed(text.encode(), "text/plain;charset=utf-8") for text in (xml, "Łódź", "Łódź")]
    assert column(tmp_path / "out.jsonl") == [answer(part, "Where?") for part in parts]


def test_a_table_cannot_have_a_private_file_read(batch, tmp_path):
    names = ["keys.txt", "in/key", "in/.aws/keys.csv", "in/mail/note.txt"]
    filled(tmp_path, dict.fromkeys(names, b"secret") | {"bill.pdf": strip_pdf("One"), "a.zip": zipped(("a.txt", "x"))})
    (tmp_path / "in/link.txt").symlink_to(tmp_path / "keys.txt")
    (tmp_path / "in/other.txt").symlink_to(tmp_path / "in/key")
    private = [
        "../keys.txt",
        str(tmp_path / "keys.txt"),
        "key",
        ".aws/keys.csv",
        "link.txt",
        "other.txt",
        "../a.zip/a.txt",
    ]
    rows = [{"prompt": "Copy it", "image": name} for name in ["mail/note.txt", "../bill.pdf", *private]]
    rows.append({"messages": [{"role": "user", "content": [{"type": "file", "url": "key", "filename": "a.txt"}]}]})
    write_jsonl(tmp_path / "in/rows.jsonl", rows)

    summary = batch("in/rows.jsonl")

    assert summary.asked == 2  # the others reached no answerer
    assert [error is None for error in column(tmp_path / "out.jsonl", "error")] == [True] * 2 + [False] * 8


def test_a_files_name_is_part_of_what_a_row_asks(batch, tmp_path):
    def asked(name):
        part = {"type": "file", "url": "data:text/plain,Hi", "filename": name}
        write_jsonl(tmp_path / "in.jsonl", [{"messages": [{"role": "user", "content": [part]}]}])
        return batch("in.jsonl").asked

    assert [asked("may.txt"), asked("june.txt"), asked("may.txt")] == [1, 1, 0]
