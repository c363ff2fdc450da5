"""A folder of documents: every page is seen, and every file gets a row or is named."""

import base64
import os
import random
import shutil
from pathlib import Path

import psutil
import pytest

from mistral_serve import InvalidRequest
from testbed import pictures
from testbed.documents import encrypted, filled, pdf, stream
from tests.batch.files import column, read_csv, read_jsonl
from tests.support.sharing import variant

SMALL = {"box": "0 0 600 30"}  # a strip, which takes few tokens
PAGES = [pictures.noise(30, 30, seed) for seed in range(2)]
FAX = pictures.encoded(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:])


def strips(*colours):
    return pdf(*map(filled, colours), **SMALL)


def file_part(data):
    return {"type": "file", "file": {"file_data": base64.b64encode(data).decode()}}


@pytest.fixture
def scans(tmp_path):
    folder = tmp_path / "scans"
    folder.mkdir()
    (folder / "bill.PDF").write_bytes(strips("1 0 0", "0 0 1"))
    (folder / "fax.tif").write_bytes(FAX)
    PAGES[0].save(folder / "photo.png")
    (folder / "secret.pdf").write_bytes(encrypted("Total", b"password"))
    return folder


def test_a_folder_is_a_row_for_each_image_sorted_by_name(batch, answer, tmp_path):
    folder, images = tmp_path / "scans", {f"{name}.PNG": pictures.noise(30, 40, ord(name)) for name in "cab"}
    (folder / "nested.png").mkdir(parents=True)
    for name, image in images.items():
        image.save(folder / name, "PNG")
    for name in ("schema.json", "._a.png", "d.jpg"):
        (folder / name).write_text("no picture")

    batch("scans", "scans/out.jsonl", prompt="What is in {image}?")

    rows = read_jsonl(folder / "out.jsonl")
    assert [row["image"] for row in rows] == ["a.PNG", "b.PNG", "c.PNG", "d.jpg"]
    expected = [answer(pictures.image_part(images[name]), f"What is in {name}?") for name in sorted(images)]
    assert [row["generated_text"] for row in rows] == [*expected, None]
    assert rows[3]["error"].startswith("image d.jpg: not an image")
    with pytest.raises(InvalidRequest, match="--prompt: a folder or a document needs one"):
        batch("scans")
    with pytest.raises(InvalidRequest, match="no documents or pictures"):
        batch("scans/nested.png", prompt="Hi")


def test_a_document_is_one_row_and_the_model_sees_all_its_pages(batch, answer, scans, tmp_path):
    batch("scans", prompt="Total?")

    first, second = map(pictures.image_part, PAGES)
    expected = [
        answer(file_part(strips("1 0 0")), file_part(strips("0 0 1")), "Total?"),
        answer(first, second, "Total?"),
        answer(first, "Total?"),
    ]
    assert len(set(expected)) == 3
    assert column(tmp_path / "out.jsonl") == [*expected, None]
    error = column(tmp_path / "out.jsonl", "error")[3]
    assert error.startswith("image secret.pdf: ")
    assert "password" in error


def test_per_page_gives_a_row_for_each_page_of_any_number(batch, answer, scans, miniature_llm, tmp_path):
    llm = variant(miniature_llm, max_pages=1)
    batch("scans", prompt="Total?", llm=llm)
    assert "has 2 pages, and the limit is 1" in column(tmp_path / "out.jsonl", "error")[0]

    summary = batch("scans", prompt="Total?", llm=llm, per_page=True)

    rows = read_jsonl(tmp_path / "out.jsonl")
    places = [("bill.PDF", 1), ("bill.PDF", 2), ("fax.tif", 1), ("fax.tif", 2), ("photo.png", 1), ("secret.pdf", None)]
    assert [(row["image"], row["page"]) for row in rows] == places
    seen = [file_part(strips("1 0 0")), file_part(strips("0 0 1")), *map(pictures.image_part, [*PAGES, PAGES[0]])]
    assert [row["generated_text"] for row in rows] == [*(answer(page, "Total?") for page in seen), None]
    assert "password" in rows[-1]["error"]
    assert summary.reused == 1  # the photo asks the same either way


def test_a_document_is_not_gone_through_again_for_each_of_its_pages(batch, tmp_path):
    """By the bytes that this process writes, which include those sent to pdfium."""

    def written(pages):
        ballast = stream(random.Random(0).randbytes(2 << 20))
        (tmp_path / "a.pdf").write_bytes(pdf(*[filled("1 0 0")] * pages, extra=[ballast], box="0 0 600 1"))
        before = psutil.Process().io_counters()
        assert batch("a.pdf", f"{pages}.jsonl", prompt="?", per_page=True, max_tokens=1).asked == pages
        after = psutil.Process().io_counters()
        return after.write_chars - before.write_chars

    assert written(16) < 3 * written(2)


def test_pages_are_resumed_and_those_of_a_replaced_file_are_redone(batch, scans, tmp_path):
    batch("scans", prompt="Page {page}?", per_page=True, limit=3)
    assert batch("scans", prompt="Page {page}?", per_page=True).asked == 2
    before = column(tmp_path / "out.jsonl")
    (scans / "bill.PDF").write_bytes(strips("0 1 0", "0 0 0"))

    assert batch("scans", prompt="Page {page}?", per_page=True).asked == 2
    assert column(tmp_path / "out.jsonl")[2:] == before[2:]


def test_one_document_is_a_folder_of_one(batch, scans, tmp_path):
    batch("scans", prompt="Total?", per_page=True, limit=2)
    batch("scans/bill.PDF", "one.jsonl", prompt="Total?", per_page=True)
    assert read_jsonl(tmp_path / "one.jsonl") == read_jsonl(tmp_path / "out.jsonl")


@pytest.mark.parametrize("per_page", [False, True])
def test_a_document_that_cannot_be_read_is_a_failed_row_and_a_jobs_files_are_none(batch, tmp_path, per_page):
    unread = ["a.DOC", "b.docx", "c.eml", "d.msg", "e.xls", "f.7z"]
    for name in [*unread, "~$b.docx", ".~lock.e.xls#"]:
        (tmp_path / name).write_text("any bytes")
    batch(".", "first.csv", prompt="What?")

    summary = batch(".", prompt="What?", per_page=per_page)

    assert (summary.failed, summary.left_out) == (len(unread), 0)
    assert column(tmp_path / "out.jsonl", "image") == unread
    assert "f.7z: it is an archive (.7z), which cannot be read; unpack" in column(tmp_path / "out.jsonl", "error")[-1]


@pytest.mark.parametrize("per_page", [False, True])
def test_a_pipe_is_a_failed_row(batch, tmp_path, per_page):
    os.mkfifo(tmp_path / "scan.png")
    batch(".", prompt="What?", per_page=per_page)
    assert "it is a pipe" in column(tmp_path / "out.jsonl", "error")[0]


def test_a_heic_photo_gets_its_row(batch, tmp_path):
    shutil.copy(Path(__file__).parents[1] / "documents/sideways.heic", tmp_path / "IMG_1.HEIC")
    summary = batch(".", prompt="What?")
    assert (summary.rows, summary.failed) == (1, 0)


def test_a_name_that_is_not_utf_8_is_read_and_is_named_in_an_error(batch, tmp_path):
    PAGES[0].save(tmp_path / "caf\udce9.png", "PNG")
    (tmp_path / "th\udce9.png").write_text("no picture")

    assert [batch(".", prompt="What?").reused for _ in range(2)] == [0, 1]
    assert column(tmp_path / "out.jsonl", "error")[1].startswith("image th\udce9.png: not an image")


@pytest.mark.parametrize("recursive", [False, True])
def test_each_file_gets_a_row_or_is_named(batch, tmp_path, caplog, recursive):
    caplog.set_level("INFO", "mistral_serve")
    (tmp_path / "2025/März").mkdir(parents=True)
    (tmp_path / "2025/again").symlink_to(tmp_path)
    odd = [" a.png", "data:b.png", "~c.png"]
    for name in ["2025/März/d.png", "2025/e.db", ".f.png", "._g.png", "\x1b[2J.ini", *odd]:
        PAGES[0].save(tmp_path / name, "PNG")
    batch(".", "out.csv", prompt="What?", recursive=recursive)
    caplog.clear()

    summary = batch(".", "out.csv", prompt="What?", recursive=recursive)

    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfimage,")  # or Excel would show MÃ¤rz
    assert {row[0] for row in read_csv(tmp_path / "out.csv")[1:]} == {*odd, *["2025/März/d.png"] * recursive}
    assert summary.failed == 0
    named = [message.partition(":")[0].removeprefix("Left out ") for message in caplog.messages]
    assert named == [" [2J.ini", ".f.png", *(["2025/again", "2025/e.db"] if recursive else ["2025"])]
    assert f"Left out {len(named)} of the folder's entries" in str(summary)
