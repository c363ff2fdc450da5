"""Word files, workbooks, mail and archives, written by other libraries than read them wherever that can be."""

import io
import warnings
import zipfile
from email.message import EmailMessage

import docx
import xlsxwriter
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls

from mistral_serve import Settings
from mistral_serve.documents.contents.unpack import unpack
from mistral_serve.documents.kinds import label_of, labelled

NAMESPACES = (
    f'{nsdecls("w", "m", "wp", "a", "r")} xmlns:v="urn:schemas-microsoft-com:vml" '
    'xmlns:mc="http://schemas.openxmlformats.org/markup-compatibility/2006"'
)


def pieces(data, name="", settings=Settings()):  # noqa: B008
    """What a worker makes of a file, without the time that it takes to start one."""
    limits = settings.max_image_bytes, settings.max_total_image_bytes, settings.max_images
    return unpack(data, label_of(labelled(data, name)), *limits)[0]


def text_of(data, name=""):
    [piece] = pieces(data, name)
    return piece["text"]


def run(text, look=""):
    return f'<w:r><w:rPr>{look}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def paragraph(*content, look=""):
    return f"<w:p><w:pPr>{look}</w:pPr>{''.join(each if each.startswith('<') else run(each) for each in content)}</w:p>"


def elements(xml):
    return list(parse_xml(f"<w:body {NAMESPACES}>{xml}</w:body>"))


def word(*blocks, document=None):
    document = document or docx.Document()
    for block in elements("".join(blocks)):
        document.element.body.sectPr.addprevious(block)
    return saved(document)


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def workbook(fill):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True}) as book:
        fill(book, book.add_worksheet("May"))
    return file.getvalue()


def message(text=None, html=None, inline=None, **attachments):
    """`bill_pdf` is attached as bill.pdf, with the label that Outlook gives to all."""
    letter = EmailMessage()
    letter["From"], letter["Date"], letter["Subject"] = (
        "Zoë <zoe@example.com>",
        "Mon, 03 Mar 2025 09:30:00 +0100",
        "März",
    )
    if text:
        letter.set_content(text)
    if html:
        (letter.add_alternative if text else letter.set_content)(html, subtype="html")
    for name, data in (inline or {}).items():
        letter.get_body().add_related(data, "image", "png", cid=f"<{name}>")
    for name, data in attachments.items():
        letter.add_attachment(data, "application", "octet-stream", filename=name.replace("_", "."))
    return letter


def mail(*arguments, **options):
    return message(*arguments, **options).as_bytes()


def zipped(*members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a name that is there twice
        for name, data in members:
            archive.writestr(name, data)
    return file.getvalue()


def with_password(archive):
    """Its first member is marked as encrypted."""
    flags = archive.index(b"PK\x01\x02") + 8
    return archive[:flags] + b"\x01" + archive[flags + 1 :]
