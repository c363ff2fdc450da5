"""Every page of a PDF or a TIFF reaches the model, or the file is refused by its cause."""

import asyncio
import gc
import io
import re
import tarfile
import tracemalloc

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from mistral_serve import InvalidRequest, Settings
from mistral_serve.batch.earlier_reading import read_differently
from mistral_serve.batch.prompts import Question
from mistral_serve.documents.reading import count_pages
from mistral_serve.documents.worker_process import run_job
from mistral_serve.schemas import Message, Part
from testbed.documents import FONT, assembled, encrypted, filled, pdf, stream, text_pdf, words
from testbed.pictures import encoded, noise
from tests.documents.reading import middle, read, refusal

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)


def tiff(*frames, **options):
    return encoded(frames[0], "TIFF", save_all=True, append_images=frames[1:], **options)


THREE_PAGES = {
    "pdf": pdf(filled("1 0 0"), filled("0 1 0"), filled("0 0 1")),
    "tiff": tiff(*(Image.new("RGB", (8 + n, 12), colour) for n, colour in enumerate([RED, GREEN, BLUE]))),
}
three_pages = pytest.mark.parametrize("data", THREE_PAGES.values(), ids=THREE_PAGES)


@three_pages
def test_every_page_is_seen_in_order(data):
    pages = read(data)
    assert [middle(page) for page in pages] == [RED, GREEN, BLUE]
    assert asyncio.run(count_pages(data, Settings(max_pages=1))) == 3


@three_pages
def test_one_page_can_be_chosen_and_counts_once(data):
    (page,) = read(data, page=2, max_pages=1)
    assert middle(page) == GREEN
    assert "no page 4" in refusal(data, page=4)


@three_pages
def test_requests_for_the_pages_of_one_file_hold_its_bytes_once(data):
    padded = data + bytes(1 << 20)
    tracemalloc.start()
    try:
        pages = [page for number in (1, 2, 3) for page in read(bytes(bytearray(padded)), page=number)]
        gc.collect()
        assert len(padded) < tracemalloc.get_traced_memory()[0] < 3 * len(padded)
    finally:
        tracemalloc.stop()
    assert [middle(page) for page in pages] == [RED, GREEN, BLUE]


@three_pages
def test_the_limit_on_pages_is_for_all_files_together(data):
    assert "the file has 3 pages, and the limit is 2 (max_pages)" in refusal(data, max_pages=2)
    assert "4 pages" in refusal(encoded(noise(4, 4)), data, max_pages=3)
    assert "6 pages" in refusal(data, data, max_pages=5)
    assert len(read(data, data, max_pages=6)) == 6


@pytest.mark.parametrize(
    ("box", "size"), [("0 0 595 842", (1088, 1540)), ("0 0 20 10", (1540, 770)), ("0 0 14400 1", (1540, 1))]
)
def test_a_page_is_drawn_on_white_at_the_models_size(box, size):
    (page,) = read(pdf("", box=box))
    assert (page.pixels.size, middle(page), page.text) == (size, WHITE, "")


def test_the_text_layer_goes_beside_its_page():
    first = words("Total: 12,50 €") + words("Müller", at="50 600") + words("off the page", at="900 900")
    texts = [page.text for page in read(pdf(first, filled("1 0 0"), words("End")))]
    assert texts == ["Total: 12,50 €\nMüller", "", "End"]


@pytest.mark.parametrize("turns", range(4))
def test_a_rotated_page_is_shown_as_a_viewer_shows_it(turns):
    content = filled("0 0 0", "0 742 100 100") + words("Corner", at="500 20")
    upright = read(pdf(content), longest_side=842)[0].pixels.decode()
    (page,) = read(pdf(content, page=f"/Rotate {90 * turns}"), longest_side=842)
    expected = np.rot90(np.asarray(upright), -turns).astype(int)
    assert np.abs(np.asarray(page.pixels.decode()) - expected).mean() < 0.1
    assert page.text.endswith("Corner")


@pytest.mark.parametrize("appearance", ["/AP << /N 5 0 R >>", ""], ids=["saved", "left to the viewer"])
def test_what_was_typed_into_a_form_is_seen_and_read(appearance):
    field = f"<< /Subtype /Widget /FT /Tx /T (sum) /V (417.20) /Rect [100 400 400 440] /F 4 {appearance} >>"
    look = stream(words("417.20", at="2 10"), "/Subtype /Form /BBox [0 0 300 40] /Resources << /Font << /F 3 0 R >> >>")
    form = "/AcroForm << /Fields [4 0 R] /DA (/F 24 Tf 0 g) /DR << /Font << /F 3 0 R >> >> >>"
    (page,) = read(pdf(words("Sum"), page="/Annots [4 0 R]", catalog=form, extra=[field, look]), longest_side=842)
    assert page.text.endswith("Sum\n417.20")
    assert np.asarray(page.pixels.decode())[402:442, 100:400].min() < 50


def test_a_form_that_lost_its_list_of_fields_in_a_merge_looks_the_same():
    def shown(state, catalog):
        box = f"<< /Subtype /Widget /FT /Btn /T (paid) /V /{state} /AS /{state} /Rect [0 0 595 842] /F 4 {looks} >>"
        return middle(read(pdf("", page="/Annots [4 0 R]", catalog=catalog, extra=[box, *drawn]), longest_side=64)[0])

    looks = "/AP << /N << /Yes 5 0 R /Off 6 0 R >> >>"
    drawn = [stream(filled(colour), "/Subtype /Form /BBox [0 0 595 842]") for colour in ("0 1 0", "1 0 0")]
    for catalog in "/AcroForm << /Fields [4 0 R] >>", "/AcroForm << /Fields [] >>", "":
        assert [shown("Yes", catalog), shown("Off", catalog)] == [GREEN, RED]


def test_an_old_answer_to_a_merged_form_with_only_tick_boxes_is_redone(tmp_path):
    def question(catalog):
        box = "<< /Subtype /Widget /FT /Btn /T (paid) /AS /Yes /Rect [0 0 9 9] /F 4 /AP << /N << /Yes 5 0 R >> >> >>"
        tick = stream(filled("0 0 0"), "/Subtype /Form /BBox [0 0 595 842]")
        data = pdf(words("Paid"), page="/Annots [4 0 R]", catalog=catalog, extra=[box, tick])
        return Question([Message(role="user", content=[Part.file(data)])], "prompt")

    asked = {"merged": question(""), "whole": question("/AcroForm << /Fields [4 0 R] >>")}
    assert read_differently(asked.items(), tmp_path, Settings()) == {"merged"}


@pytest.mark.parametrize("page", ["/Rotate 90", "/Annots [4 0 R]", "/Annots [<< /Subtype /Link /Rect [0 0 99 99] >>]"])
def test_reading_a_page_leaves_it_as_it_was_for_the_next_job(page):
    stamp = "<< /Subtype /Stamp /Rect [100 400 400 440] /AP << /N 5 0 R >> >>"
    look = stream(words("PAID", at="2 10"), "/Subtype /Form /BBox [0 0 300 40] /Resources << /Font << /F 3 0 R >> >>")
    data = pdf(words("Bill"), page=page, extra=[stamp, look])
    jobs = [("pdf_tasks:draw", [1, 200, 200]), ("pdf_tasks:describe", [1, 9999])] * 2
    answers = [run_job(task, data, arguments, 120) for task, arguments in jobs]
    assert answers[:2] == answers[2:]


def test_a_stamp_is_read():
    stamp = "<< /Subtype /Stamp /Rect [100 400 400 440] /AP << /N 5 0 R >> >>"
    look = stream(words("PAID", at="2 10"), "/Subtype /Form /BBox [0 0 300 40] /Resources << /Font << /F 3 0 R >> >>")
    assert read(pdf(words("Bill"), page="/Annots [4 0 R]", extra=[stamp, look]))[0].text.endswith("Bill\nPAID")


def test_a_link_costs_no_text_on_a_page_that_inherits_its_size_and_fonts():
    shared = "/MediaBox [0 0 842 595] /Resources << /Font << /F 3 0 R >> >>"
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [4 0 R] /Count 1 {shared} >>",
        FONT.replace("/WinAnsiEncoding", "<< /Differences [1 /Euro] >>"),
        "<< /Type /Page /Parent 2 0 R /Contents 5 0 R /Annots [<< /Subtype /Link /Rect [0 0 50 50] >>] >>",
        stream(words("\1 1234.50", at="540 100")),  # it ends past the width of the default paper
    ]
    assert read(assembled(objects))[0].text == "€ 1234.50"


def test_a_password_is_named_and_a_pdf_that_only_forbids_copying_is_read():
    assert "password" in refusal(encrypted("Secret", b"sesame"))
    assert "no pages" in refusal(pdf())
    assert read(encrypted("Secret", b""))[0].text.endswith("Secret")


def test_a_form_that_only_adobe_shows_is_refused():
    form = "/NeedsRendering true /AcroForm << /Fields [] /XFA 4 0 R >>"
    assert "XFA" in refusal(text_pdf("Please wait...", catalog=form, extra=[stream("<xdp/>")]))


def test_a_portfolio_is_refused_and_a_bill_with_an_attachment_is_read():
    files = "/Names << /EmbeddedFiles << /Names [(a.pdf) << /F (a.pdf) /EF << /F 4 0 R >> >>] >> >>"
    inner = [stream(text_pdf("Inside"))]
    assert "portfolio" in refusal(text_pdf("Cover", catalog=f"{files} /Collection << /View /D >>", extra=inner))
    assert read(text_pdf("Bill", catalog=files, extra=inner))[0].text == "Bill"


def test_a_pdf_that_is_cut_off_anywhere_is_refused():
    data = text_pdf("One", "Two")
    assert {"cut off" in refusal(data[:end]) for end in range(5, len(data) - 1, 7)} == {True}


def test_a_later_change_that_is_cut_off_does_not_bring_the_old_page_back():
    old = text_pdf("Draft")
    change = b"5 0 obj\n%b\nendobj\n" % stream(words("Final"))
    table = re.search(rb"startxref\n(\d+)", old)[1]
    end = b"xref\n5 1\n%010d 00000 n \ntrailer\n<< /Size 6 /Root 1 0 R /Prev %b >>\n" % (len(old), table)
    new = old + change + end + b"startxref\n%d\n%%%%EOF" % len(old + change)
    assert read(new)[0].text.endswith("Final")
    assert {"cut off" in refusal(new[:end]) for end in range(len(old) + 1, len(new))} == {True}


@pytest.mark.parametrize("first_lost", [b"6 0 obj", b"7 0 obj"], ids=["the page", "its content"])
def test_a_page_that_is_lost_from_the_middle_is_named(first_lost):
    data = text_pdf("One", "Two", "Three")
    assert "page 2" in refusal(data[: data.index(first_lost)] + data[data.index(b"8 0 obj") :])


@pytest.mark.parametrize(("count", "cause"), [(b"2", "has 3 pages, and counts 2 of them"), (b"4", "page 4")])
def test_a_wrong_count_of_pages_is_refused(count, cause):
    assert cause in refusal(THREE_PAGES["pdf"].replace(b"/Count 3", b"/Count " + count))


def test_a_wrong_table_of_objects_does_no_harm():
    data = THREE_PAGES["pdf"].replace(b"%PDF-1.7\n", b"%PDF-1.7\n% added by an editor\n")
    assert [middle(page) for page in read(data)] == [RED, GREEN, BLUE]


def test_a_page_of_endless_width_is_refused():
    assert "page 1" in refusal(pdf(words("A"), box=f"0 0 {'9' * 50}.0 5"))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"\xef\xbb\xbf", b""),
        (b"\r\nWarning: x\r\n", b"<html>3 ms</html>"),
        (b"", bytes(5000)),
        (b"\0\x08bill.pdf\x81\xfe".ljust(1024, b"\0"), b""),
    ],
    ids=["byte order mark", "messages", "padding", "a Mac's header"],
)
def test_a_servers_noise_around_a_pdf_does_no_harm(before, after):
    assert [middle(page) for page in read(before + THREE_PAGES["pdf"] + after)] == [RED, GREEN, BLUE]


def test_an_archive_of_pdfs_does_not_pass_for_one_of_them():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("bill.pdf")
        member.size = len(THREE_PAGES["pdf"])
        archive.addfile(member, io.BytesIO(THREE_PAGES["pdf"]))
    assert "known format" in refusal(file.getvalue())


def test_a_picture_that_mentions_pdf_stays_a_picture():
    assert read(encoded(noise(9, 7), "JPEG", comment=b"%PDF-1.4"))[0].pixels.size == (9, 7)


def test_the_limit_on_pixels_holds_inside_a_pdf_and_on_a_later_page():
    small, large = Image.new("RGB", (10, 10)), Image.new("RGB", (101, 100))
    for data in tiff(small, large), encoded(small, "PDF", save_all=True, append_images=[large]):
        assert "101 x 100 pixels" in refusal(data, max_image_pixels=10_000)
        assert len(read(data, max_image_pixels=10_100)) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compression", ["raw", "group4"])
def test_a_tiff_that_is_cut_off_never_loses_a_page_quietly(compression):
    frames = [noise(16, 8, seed).convert("1") for seed in range(3)]
    data = tiff(*frames, compression=compression)
    whole = [frame.convert("RGB").tobytes() for frame in frames]
    for end in range(8, len(data), 3):
        try:
            seen = [page.pixels.decode().tobytes() for page in read(data[:end])]
        except InvalidRequest as error:
            seen = error.cause
        assert seen == whole or "cut off" in seen, end  # the last bytes are padding


def test_a_tiff_that_is_too_slow_to_list_is_refused(monkeypatch):
    data = tiff(*[Image.new("1", (1, 1))] * 100)
    monkeypatch.setattr("mistral_serve.documents.readers.tiff.LISTING_SECONDS", 0.001)
    assert "list the TIFF's pages" in refusal(data)


def test_a_tiffs_preview_is_no_page():
    file = io.BytesIO()
    with TiffImagePlugin.AppendingTiffWriter(file) as writer:
        for colour, kind in (RED, 2), (GREEN, 1), (BLUE, 2):
            Image.new("RGB", (8, 8), colour).save(writer, "TIFF", tiffinfo={254: kind})
            writer.newFrame()
        data = file.getvalue()
    assert [middle(page) for page in read(data)] == [RED, BLUE]


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("dpi", [(204, 98), (204, 391), (408, 391), (408, 98), (300, 600), (300, 300)])
def test_a_fax_is_stretched_to_its_papers_shape(dpi, orientation):
    paper = Image.new("1", (dpi[0], 2 * dpi[1]), 1)  # one inch by two
    (page,) = read(encoded(paper, "TIFF", compression="group3", dpi=dpi, tiffinfo={274: orientation}))
    width, height = page.pixels.size
    assert height / width == pytest.approx(2 if orientation == 1 else 0.5, rel=0.05)
    assert middle(page) == WHITE
