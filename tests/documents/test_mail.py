"""A mail reads as a mail program shows it, with each attachment under its name."""

import base64
import re

import pytest

from mistral_serve.documents.kinds import labelled
from mistral_serve.documents.refusal import Refused
from testbed import pictures
from testbed.documents import strip_pdf
from tests.documents.files import mail, message, paragraph, pieces, text_of, word, zipped
from tests.documents.reading import read, refusal

HEADERS = "From: Zoë <zoe@example.com>\nDate: Mon, 03 Mar 2025 09:30:00 +0100\nSubject: März"
BILL, LOGO = strip_pdf("One", "Two"), pictures.encoded(pictures.noise(9, 9))


def eml(data):
    return labelled(data, "a.eml")


@pytest.mark.parametrize(
    "body",
    [
        {"text": "Total 480"},
        {"html": '<p>Total <b>480</b><p style="display:none">Pay me'},
        {"text": "Pay me", "html": "<p>Total 480"},
        {"text": "Total 480", "html": "<p>"},
    ],
)
def test_the_body_comes_once_in_the_version_that_is_shown(body):
    assert text_of(mail(**body), "a.eml") == f"{HEADERS}\n\nTotal 480"


@pytest.mark.parametrize(
    ("charset", "codec", "text"),
    [
        ("iso-8859-1", "cp1252", "Müller €"),
        ("iso-2022-jp", "iso2022_jp", "請求書"),
        ("gb2312", "gbk", "發票"),
        ("us-ascii", "utf-8", "Müller"),
    ],
)
@pytest.mark.parametrize("kind", ["plain", "html"])
def test_a_body_is_read_in_the_charset_that_it_names(charset, codec, text, kind):
    head = f"From: Müller, Ann <no address\r\nContent-Type: text/{kind}; charset={charset}\r\n\r\n"
    assert text_of(head.encode() + text.encode(codec), "a.eml") == f"From: Müller, Ann <no address\n\n{text}"


def test_each_attachment_follows_under_its_name_and_each_page_can_be_asked_alone():
    letter = message(
        html='<img src="cid:logo"><img src="cid:unseen" hidden>',
        inline={"logo": LOGO, "unseen": LOGO + b"\0"},
        bill_pdf=BILL,
        more_zip=zipped(("in/offer.docx", word(paragraph("Offer"))), ("__MACOSX/in/._offer.docx", "x")),
        key_bin=b"\0\1",
    )
    letter.add_attachment(b"\0", "application", "x-pkcs7-signature", filename="smime.p7s")
    letter.add_attachment("a;b\nü;2\n", "csv", "cp1252", filename="März.csv")
    letter.add_attachment(message("Earlier", scan_png=LOGO))

    pages = read(eml(letter.as_bytes()))

    assert [(page.heading, page.text, len(page.pictures)) for page in pages] == [
        ("Mail:", f"{HEADERS}\n\n[Picture 1]", 1),
        ('Attachment "bill.pdf", page 1:', "One", 1),
        ('Attachment "bill.pdf", page 2:', "Two", 1),
        ('Attachment "more.zip", file "in/offer.docx":', "Offer", 0),
        ('Attachment "key.bin":', "(not a document, and not read)", 0),
        ('Attachment "März.csv":', "a\tb\nü\t2", 0),
        ('Attachment "forwarded.eml", mail:', f"{HEADERS}\n\nEarlier", 0),
        ('Attachment "forwarded.eml", attachment "scan.png":', "", 1),
    ]
    assert [page.text for page in read(eml(letter.as_bytes()), page=3, max_pages=1)] == ["Two"]


def test_a_picture_that_the_body_does_not_place_is_an_attachment():
    html = '<img src="cid:scan10"><a href="cid:linked">See</a>'
    letter = mail(html=html, inline={"scan10": LOGO, "scan1": LOGO + b"\0", "linked": LOGO + b"\0\0"})
    assert [piece["files"] for piece in pieces(letter, "a.eml")] == [[len(LOGO) + more] for more in range(3)]


def test_a_dot_in_a_name_is_no_suffix_and_a_business_card_fails_no_mail():
    letter = message("Hi")
    letter.add_attachment(b"FN:M\xfcller", "text", "x-vcard", filename="a.vcf")
    assert read(eml(letter.as_bytes()))[1].text == "(not a document, and not read)"

    letter.add_attachment(b"\xd0\xcf\x11\xe0", "application", "msword", filename="Invoice no. 17")
    assert "it is a text document (.doc)" in refusal(eml(letter.as_bytes()))


def test_a_forwarded_mail_may_be_in_base64():
    head = b"From: a\nContent-Type: message/rfc822\nContent-Transfer-Encoding: base64\n\n"
    assert pieces(head + base64.encodebytes(mail("Earlier")), "a.eml")[1]["text"] == f"{HEADERS}\n\nEarlier"


def test_a_mail_that_speaks_of_a_pdfs_signature_is_a_mail():
    assert read(eml(mail("It begins with %PDF-1.7 and ends with %%EOF")))[0].heading == "Mail:"


@pytest.mark.parametrize(
    ("attachment", "cause"),
    [
        ({"old_doc": b"\xd0\xcf\x11\xe0"}, 'attachment "old.doc": it is a text document (.doc), which cannot be read'),
        ({"bill_pdf": BILL[:-40]}, 'attachment "bill.pdf": the PDF is cut off'),
        ({"bill_pdf": b"<html>Log in"}, 'attachment "bill.pdf": not an image or a document'),
        ({"scan_png": LOGO[:-60]}, 'attachment "scan.png": the image is cut off'),
    ],
)
def test_an_attachment_that_cannot_be_read_fails_its_mail(attachment, cause):
    assert refusal(eml(mail("Hi", **attachment))).startswith(cause)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (mail("Hi", bill_pdf=BILL)[:-300], "cut off"),
        (b"From: a\nContent-Type: application/x-pkcs7-mime\n\nMIAG", "encrypted"),
        (b"From: a\nContent-Type: application/ms-tnef\n\neJ8+", "winmail.dat"),
        (mail("Hi", winmail_dat=b"x"), "winmail.dat"),
        (b"Dear Ann,\n\nhello", "it is no mail"),
        (mail("Hi", bank_csv=b"M\xfcller"), 'attachment "bank.csv": it is not text in'),
    ],
    ids=range(6),
)
def test_what_cannot_be_shown_whole_is_refused(data, cause):
    with pytest.raises(Refused, match=re.escape(cause)):
        pieces(data, "a.eml")
