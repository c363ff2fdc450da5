"""What a cell's font and fill do to its meaning. They strike out a void invoice, raise a note's mark, or hide it."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, NamedTuple

from openpyxl.utils.escape import unescape

from mistral_serve.documents.contents import sections
from mistral_serve.documents.contents.sections import Colour


class Font(NamedTuple):
    colour: Colour | None = None
    is_struck: bool = False
    position: str = ""  # such as "superscript"

    def marked(self, text: str) -> str:
        if self.position in ("superscript", "subscript"):
            text = sections.raised(text) if self.position == "superscript" else sections.lowered(text)
        return sections.struck(text) if self.is_struck else text


Runs = tuple[tuple[str, Font | None], ...]  # the pieces of a text. One with no font has its cell's


class Look(NamedTuple):
    font: Font = Font()
    ground: Colour | None = None

    def marked(self, runs: Runs) -> str:
        texts = []
        for font, alike in groupby(runs, key=lambda run: run[1] or self.font):
            text = "".join(text for text, _ in alike)
            texts.append(" " if sections.blends(font.colour, self.ground) else font.marked(text))
        return "".join(texts)


def runs_of(string: Any) -> Runs:
    """Of a shared or an inline string. There are none if it is all in its cell's font."""
    return tuple((unescape(run.findtext("{*}t", "")), _font(run.find("{*}rPr"))) for run in string.iterfind("{*}r"))


def looks_of(styles: Iterable[Any], fonts: Iterable[Any], fills: Iterable[Any]) -> dict[int, Look]:
    font_at = {str(index): _font(font) for index, font in enumerate(fonts)}
    ground_at = {str(index): _ground(fill.find("{*}patternFill")) for index, fill in enumerate(fills)}
    return {
        index: Look(font_at.get(style.get("fontId", "0")) or Font(), ground_at.get(style.get("fillId", "0")))
        for index, style in enumerate(styles)
    }


def _font(element: Any) -> Font | None:
    if element is None:
        return None
    settings = {each.tag.rpartition("}")[2]: each.get("val", "1") for each in element}
    is_struck = settings.get("strike") in ("1", "true")
    return Font(_colour(element.find("{*}color")), is_struck, settings.get("vertAlign", ""))


def _ground(pattern: Any) -> Colour | None:
    kind = "gradient" if pattern is None else pattern.get("patternType", "none")
    return sections.WHITE if kind == "none" else _colour(pattern.find("{*}fgColor")) if kind == "solid" else None


def _colour(element: Any) -> Colour | None:
    if element is None or element.get("tint", "0").strip("-0."):
        return None
    is_white = element.get("theme") == "0" or element.get("indexed") in ("1", "9")
    return sections.WHITE if is_white else sections.hex_colour(element.get("rgb"))
