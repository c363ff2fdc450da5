"""A person's formulas, which must go on meaning the same cells when the job's rows and columns move."""

import re
from collections.abc import Mapping

from openpyxl.formula.tokenizer import Token, Tokenizer, TokenizerError
from openpyxl.utils import get_column_letter, quote_sheetname, range_boundaries

from mistral_serve.batch.corrections.grids import Sheet, unplaced
from mistral_serve.batch.corrections.stored import OWN_ROW, Reference

_LAST_ROW = 1_048_576
_RANGE = re.compile(
    r"(?:('(?:[^']|'')+'|[^!'\[]+)!)?(\$?[A-Z]{1,3}\$?\d+(?::\$?[A-Z]{1,3}\$?\d+)?|\$?[A-Z]{1,3}:\$?[A-Z]{1,3})"
)


def untied(formula: str, sheet: str, line: int, where: str, of_job: Mapping[str, Sheet]) -> list[str | Reference]:
    """`of_job` has the job's sheets by the titles that they now have, and `sheet` is that of the formula."""
    try:
        tokens = Tokenizer(formula.strip("{}") if formula.startswith("{") else formula).items
    except TokenizerError:
        raise unplaced(where, "has a formula that cannot be read; paste its value there") from None

    def piece(token: Token) -> str | Reference:
        if token.subtype != Token.RANGE or token.value.startswith("_xlpm."):  # the second: a name that LET gives
            return str(token.value)
        if match := _RANGE.fullmatch(token.value.upper() if "!" not in token.value else token.value):
            title = re.sub("^'|'$", "", match[1] or "").replace("''", "'") or sheet
            if title not in of_job:
                return str(token.value)
            if reference := _reference(match[2], of_job[title], line if title == sheet else None):
                return reference
        raise unplaced(
            where,
            f"has a formula that refers to {token.value}, which a rerun cannot keep track of; refer only to cells of "
            "the same row, to whole columns or to a sheet of your own, or paste its value there",
        )

    array = formula.startswith("{")
    return ["{=" if array else "=", *map(piece, tokens), "}" * array]


def tied(formula: list[str | Reference], sheet: str, line: int, columns: Mapping[str, list[str]]) -> str:
    """The formula for a cell in that sheet and row. `columns` has those of each of the job's sheets."""

    def address(reference: Reference) -> str:
        names = columns.get(reference.sheet, [])
        if lost := {reference.first, reference.last} - set(names):
            raise unplaced(
                f"A formula in the sheet {sheet!r}", f"needs the column {lost.pop()!r}, which the job no longer has"
            )
        first, last = (get_column_letter(names.index(name) + 1) for name in (reference.first, reference.last))
        if reference.top == OWN_ROW:
            ends = [f"{first}{line}", f"{last}{line}"]
        elif (reference.top, reference.bottom) == (1, _LAST_ROW):
            return f"{first}:{last}"
        else:
            ends = [f"${first}${reference.top}", f"${last}${reference.bottom}"]
        return ":".join(dict.fromkeys(ends))

    def text(piece: str | Reference) -> str:
        if isinstance(piece, str):
            return piece
        title = piece.sheet if piece.sheet.isalpha() else quote_sheetname(piece.sheet)
        return address(piece) if piece.sheet == sheet else f"{title}!{address(piece)}"

    return "".join(map(text, formula))


def _reference(area: str, sheet: Sheet, own_line: int | None) -> Reference | None:
    left, top, right, bottom = range_boundaries(area)
    names = [name for place, name in sheet.columns.items() if left <= place <= right]
    header, lines = sheet.header_line, list(sheet.rows) or [sheet.header_line + 1]
    if top is None:
        top, bottom = 1, _LAST_ROW
    elif top == bottom == own_line:
        top = bottom = OWN_ROW
    elif top == bottom == header:
        top = bottom = 1
    elif top <= lines[0] and bottom >= lines[-1] and ":" in area:  # all rows, and so those that come later too
        top, bottom = 1 if top <= header else 2, _LAST_ROW
    else:
        return None
    return Reference(sheet=sheet.title, first=names[0], last=names[-1], top=top, bottom=bottom) if names else None
