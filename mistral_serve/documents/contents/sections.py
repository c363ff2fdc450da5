"""What each kind of file is turned into, and how its text is laid out: as a PDF's is, with a tab between cells."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

Colour = tuple[int, ...]  # red, green and blue, up to 255

WHITE = (255, 255, 255)
FAINTEST = 16  # of 255 shades, between a text and its ground
SMALLEST = 1.5  # points
ABSENT_PICTURE = "[A picture that is not in the file]"
BREAK = "\0"  # between blocks. `tidy` makes one line end of any number of them

_RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
# Those that show as nothing: what pads a mail's preview, and Unicode's tags, which can spell a whole hidden message.
_UNSEEN = re.compile("[\u00ad\u034f\u200b\u2060\ufeff\U000e0000-\U000e007f]|(?<![^ \xa0])\u200c")


@dataclass
class Section:
    heading: str = ""
    text: str = ""
    pictures: dict[bytes, int] = field(default_factory=dict)  # with their numbers

    def place(self, picture: bytes) -> str:
        """Its mark in the text. The pictures follow the whole text, so that one in a cell leaves its table whole."""
        return f"[Picture {self.pictures.setdefault(picture, len(self.pictures) + 1)}]"


@dataclass(frozen=True)
class Enclosure:
    role: str  # such as "attachment"
    name: str
    data: bytes


def seen(text: str) -> str:
    return _UNSEEN.sub("", text)


def tidy(text: str) -> str:
    """Spaces that are to stay must be unbreakable ones. A line's first tabs stay, since they are empty cells."""
    text = re.sub(" +", " ", seen(text))
    text = re.sub("\n? ?\0[\0 ]*", "\n", text)
    text = "\n".join(line.rstrip().lstrip(" ") for line in text.split("\n"))
    return re.sub("\n{3,}", "\n\n", text).strip("\n")


def finished(text: str) -> str:
    return tidy(text).replace("\xa0", " ")


def table(rows: Iterable[list[str]]) -> str:
    """Mail is laid out by tables within tables, whose cells are no values but blocks. A table of values is known by a
    row with several short cells. In it a long cell keeps its column, or a credit would pass for a debit."""
    filled = [(row, places) for row in rows if (places := [place for place, cell in enumerate(row) if cell.strip()])]
    has_columns = any(len(places) > 1 and not any("\n" in cell for cell in row) for row, places in filled)
    leftmost = min((places[0] for _, places in filled), default=0)

    def line(row: list[str], places: list[int]) -> str:
        if len(places) == 1 and (places == [leftmost] or not has_columns):
            is_layout = bool(re.search("[\t\n]", row[places[0]]))
        else:
            is_layout = not has_columns and any("\n" in cell and "\t" in cell for cell in row)
        return "\n".join(row[place] for place in places) if is_layout else "\t".join(map(on_one_line, row)).rstrip("\t")

    return "\n".join(line(*each) for each in filled)


def on_one_line(cell: str) -> str:
    return "; ".join(filter(None, map(str.strip, re.split("[\r\n]", cell)))).replace("\t", " | ")


def repeated(cell: str) -> str:
    """For each further row that a merged cell covers: a value, but not a whole sidebar."""
    return cell if len(cell) <= 200 else ""


def raised(text: str) -> str:
    return text.translate(_RAISED)


def lowered(text: str) -> str:
    return text.translate(_LOWERED)


def struck(text: str) -> str:
    return f"~~{text}~~" if text.strip() else text


def tick_box(ticked: bool) -> str:
    return "☒" if ticked else "☐"


def hex_colour(digits: str | None) -> Colour | None:
    """Of RRGGBB or AARRGGBB."""
    return tuple(bytes.fromhex(digits[-6:])) if digits and re.fullmatch("([0-9a-fA-F]{2}){3,4}", digits) else None


def blends(colour: Colour | None, ground: Colour | None) -> bool:
    """Either is None where it is not known, as a ground is over a picture. Such text counts as seen."""
    return bool(colour and ground and all(abs(a - b) < FAINTEST for a, b in zip(colour, ground, strict=True)))


def list_number(number: int, style: str) -> str:
    """`style` is HTML's: one of 1, a, A, i and I."""
    if style not in ("a", "A", "i", "I") or not 0 < number < 4000:
        return str(number)
    if style in "aA":
        return chr(ord(style) + (number - 1) % 26) * (1 + (number - 1) // 26)
    text = "m" * (number // 1000)
    for digit, letters in zip(f"{number % 1000:03}", ("cdm", "xlc", "ivx"), strict=True):
        text += "".join(
            letters[int(i)] for i in ("", "0", "00", "000", "01", "1", "10", "100", "1000", "02")[int(digit)]
        )
    return text if style == "i" else text.upper()
