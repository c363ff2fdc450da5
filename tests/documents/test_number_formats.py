"""Values as a spreadsheet shows them."""

import datetime

import pytest

from mistral_serve.documents.number_formats import date_parts, shown

ACCOUNTING = r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)'
PHONE = r"[<=9999999]###\-####;\(###\)\ ###\-####"
MOMENT = datetime.datetime(2025, 3, 1, 9, 30)


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (1.1 * 3, "General", "3.3"),
        (-1.5, 'General" kg"', "-1.5 kg"),
        (2134, "00000", "02134"),
        (12345678, "000-00-0000", "012-34-5678"),
        (0.15, "0%", "15%"),
        (15, '0"%"', "15%"),
        (1.005, "0.00", "1.01"),
        (-0.001, "0.00", "0.00"),
        (0.5, "#.0#", ".5"),
        (1250, "[$€-407]#,##0.00", "€1,250.00"),
        (-1234567.891, r'#,##0.00\ "zł"', "-1,234,567.89 zł"),
        (-5, ACCOUNTING, "$(5.00)"),
        (0, ACCOUNTING, "$-"),
        ("text", ACCOUNTING, "text"),
        (-5, "0.00;[Red]0.00", "-5.00"),
        (-5, "0.00;[Red]-0.00", "-5.00"),
        (-1, "[>100]0;0.0;0.00", "-1.0"),
        (5551234, PHONE, "555-1234"),
        (2125551234, PHONE, "(212) 555-1234"),
        (12_500_000, '0.0,,"M"', "12.5M"),
        (99_999, "0.00E+00", "1.00E+05"),
        (0.012345, "##0.0E+0", "12.3E-3"),
        (1.5, "# ?/?", "1 1/2"),
        (0.26, "?/8", "2/8"),
        (4, ";;;", ""),
        (7, "@", "7"),
        ("17", '"No. "@', "No. 17"),
        (True, "0", "TRUE"),
        (MOMENT, "dd.mm.yyyy", "2025-03-01"),
        (MOMENT, "mmm-yy", "2025-03"),
        (MOMENT, "h:mm AM/PM", "09:30:00"),
        (MOMENT, "m/d/yy h:mm", "2025-03-01T09:30:00"),
        (datetime.timedelta(hours=26), "[h]:mm", "26:00:00"),
    ],
)
def test_a_value_is_shown_by_its_format(value, code, text):
    assert shown(value, code) == text


@pytest.mark.parametrize("code", ["General", "0.00 USD", '0" days"', r"0\m", "[Red]0", "[$CHF-807] 0", "0.0E+0", "@"])
def test_letters_in_a_numbers_format_make_no_date(code):
    assert not date_parts(code)
