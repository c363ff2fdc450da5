"""Invoices as PDFs, in three layouts and the notations of seven countries, with what each one says."""

import datetime
import random
from pathlib import Path
from typing import Any, NamedTuple

from babel.dates import format_date
from babel.numbers import format_currency
from reportlab.pdfgen.canvas import Canvas


class Country(NamedTuple):
    currency: str
    tax_percent: int
    company: str
    labels: str  # of the invoice, its date, its due date, the customer, the net amount, the tax and the total


COUNTRIES = {
    "en_US": Country("USD", 8, "Inc.", "Invoice no.|Invoice date|Due date|Bill to|Subtotal|Sales tax|Total"),
    "en_GB": Country("GBP", 20, "Ltd", "Invoice number|Date|Payment due|Customer|Net amount|VAT|Total due"),
    "de_DE": Country("EUR", 19, "GmbH", "Rechnung Nr.|Rechnungsdatum|Fällig am|Kunde|Nettobetrag|MwSt.|Gesamtbetrag"),
    "fr_FR": Country("EUR", 20, "SARL", "Facture n°|Date de facture|Échéance|Client|Total HT|TVA|Total TTC"),
    "es_ES": Country("EUR", 21, "S.L.", "Factura n.º|Fecha|Vencimiento|Cliente|Base imponible|IVA|Total"),
    "nl_NL": Country("EUR", 21, "B.V.", "Factuurnummer|Factuurdatum|Vervaldatum|Klant|Subtotaal|BTW|Totaal"),
    "it_IT": Country("EUR", 22, "S.r.l.", "Fattura n.|Data|Scadenza|Cliente|Imponibile|IVA|Totale"),
}
NAMES = ["Alder", "Brandt", "Corvina", "Dunmore", "Eriksen", "Falco", "Girard", "Helios", "Iberia", "Jansen"]
TRADES = ["Logistics", "Optics", "Marine", "Print", "Electro", "Textil"]
GOODS = ["Toner", "Monitor", "Router", "Scanner", "Laptop", "Adapter"]

Line = list[str]  # its cells


def draw_invoices(folder: Path, count: int, seed: int) -> list[dict[str, Any]]:
    """The same seed gives the same bytes, so that a job on them carries on."""
    draw, truth = random.Random(seed), []
    for number in range(count):
        path = folder / f"invoice-{number:02}.pdf"
        pages, values = _invoice(list(COUNTRIES)[number % len(COUNTRIES)], number % 3, draw)
        _save(path, pages)
        truth.append({"image": path.name, **values})
    return truth


def _invoice(locale: str, layout: int, draw: random.Random) -> tuple[list[list[Line]], dict[str, Any]]:
    country = COUNTRIES[locale]
    vendor, customer = (f"{name} {draw.choice(TRADES)} {country.company}" for name in draw.sample(NAMES, 2))
    date = datetime.date(2027, 1, 1) + datetime.timedelta(draw.randrange(330))
    due = date + datetime.timedelta(draw.choice([14, 30]))
    number = draw.choice(["INV-{}", "2027-{}", "R{}", "F27/{}"]).format(draw.randrange(1000, 9999))
    items = [(name, draw.randint(1, 4), draw.randrange(900, 90000)) for name in draw.sample(GOODS, draw.randint(1, 3))]
    net = sum(quantity * cents for _, quantity, cents in items)
    tax = net * country.tax_percent // 100

    def money(cents: int) -> str:
        return format_currency(cents / 100, country.currency, locale=locale)

    style = draw.choice(["short", "medium", "long"])
    dates = [format_date(each, style, locale) for each in (date, due)]
    labels = country.labels.split("|")
    labels[5] += f" {country.tax_percent}%"
    facts = [*map(list, zip(labels, [number, *dates, customer, *map(money, [net, tax, net + tax])], strict=True))]
    head, sums = facts[:4], facts[4:]
    goods = [[name, str(quantity), money(cents), money(quantity * cents)] for name, quantity, cents in items]
    layouts = [
        [[[vendor], *([": ".join(fact)] for fact in head), *goods, *sums]],  # a letter
        [[[vendor], *map(list, zip(*head, strict=True)), *goods, *sums]],  # a form, with labels above their values
        [[[vendor], *head, *goods], sums],  # with the sums overleaf
    ]
    values = {"vendor": vendor, "number": number, "date": str(date), "due_date": str(due)}
    return layouts[layout], values | {"net": net / 100, "total": (net + tax) / 100}


def _save(path: Path, pages: list[list[Line]]) -> None:
    canvas = Canvas(str(path), invariant=True)
    for lines in pages:
        canvas.setFont("Helvetica", 10)
        for row, cells in enumerate(lines):
            for column, text in enumerate(cells):
                # Helvetica has no narrow space.
                canvas.drawString(40 + 135 * column, 780 - 22 * row, text.replace("\u202f", " "))
        canvas.showPage()
    canvas.save()
