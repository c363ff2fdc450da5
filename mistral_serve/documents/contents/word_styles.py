"""What a Word document's styles and lists add to its text: how a run looks, and the number before a paragraph."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from mistral_serve.documents.contents.sections import list_number

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
VALUE = f"{W}val"

_NUMBER_STYLES = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}


def first(holders: Iterable[Any], path: str) -> Any:
    """The element at a path such as `rPr/color`, in the first holder that has one."""
    found = (holder.find(_qualified(path)) for holder in holders if holder is not None)
    return next((element for element in found if element is not None), None)


def value(holders: Iterable[Any], path: str, default: str = "") -> str:
    element = first(holders, path)
    return default if element is None else element.get(VALUE, default)


def is_on(holders: Iterable[Any], path: str) -> bool:
    element = first(holders, path)
    return element is not None and element.get(VALUE) not in ("0", "false", "off")


@cache
def _qualified(path: str) -> str:
    return "/".join(W + step for step in path.split("/"))


class Styles:
    def __init__(self, root: Any) -> None:
        styles = [] if root is None else root.findall(f"{W}style")
        self._by_id = {style.get(f"{W}styleId"): style for style in styles}
        self._usual = {s.get(f"{W}type"): s.get(f"{W}styleId") for s in styles if s.get(f"{W}default") in ("1", "true")}
        self.for_all_runs = first([root], "docDefaults/rPrDefault")

    def chain(self, name: str, kind: str) -> list[Any]:
        """A style, and those that it is based on."""
        chain, style = [], self._by_id.get(name or self._usual.get(kind))
        while style is not None and style not in chain:
            chain.append(style)
            style = self._by_id.get(value([style], "basedOn"))
        return chain


class Lists:
    """Word stores no number, and a contract refers to its clause 4.2. So they are counted here, in reading order."""

    def __init__(self, root: Any) -> None:
        def by_id(tag: str, key: str) -> dict[str, Any]:
            return {} if root is None else {each.get(W + key): each for each in root.findall(W + tag)}

        self._lists, self._patterns = by_id("num", "numId"), by_id("abstractNum", "abstractNumId")
        self._counts: dict[Any, dict[int, int]] = {}  # lists of one pattern go on from each other
        self._begun: set[tuple[str, int]] = set()

    def mark(self, paragraph_and_styles: list[Any]) -> str:
        name, depth = (
            value(paragraph_and_styles, "pPr/numPr/numId"),
            int(value(paragraph_and_styles, "pPr/numPr/ilvl", "0")),
        )
        if name not in self._lists or not (level := self._level(name, depth)):
            return ""
        counts = self._counts.setdefault(self._pattern(name), {})
        if (name, depth) not in self._begun and first(level, "startOverride") is not None:
            counts.pop(depth, None)
        self._begun.add((name, depth))
        for above in range(min(depth, 9)):
            counts.setdefault(above, _start(self._level(name, above)))
        counts[depth] = counts[depth] + 1 if depth in counts else _start(level)
        for deeper in range(depth + 1, 9):
            counts.pop(deeper, None)

        def number(place: re.Match[str]) -> str:
            style = value(self._level(name, index := int(place[1]) - 1), "numFmt")
            if style == "none":
                return ""
            digits = list_number(counts.get(index, 1), "1" if is_on(level, "isLgl") else _NUMBER_STYLES.get(style, "1"))
            return digits.zfill(2) if style == "decimalZero" else digits

        return "-" if value(level, "numFmt") == "bullet" else re.sub("%([1-9])", number, value(level, "lvlText"))

    def _pattern(self, name: str) -> Any:
        pattern = self._patterns.get(value([self._lists[name]], "abstractNumId"))
        if link := value([pattern], "numStyleLink"):
            return next((each for each in self._patterns.values() if value([each], "styleLink") == link), pattern)
        return pattern

    def _level(self, name: str, depth: int) -> list[Any]:
        """What defines it: the list's own changes, and then its pattern."""

        def at_depth(holder: Any, tag: str) -> Iterator[Any]:
            return iter(()) if holder is None else holder.iterfind(f"{W}{tag}[@{W}ilvl='{depth}']")

        changes = list(at_depth(self._lists[name], "lvlOverride"))
        return [*changes, *(lvl for holder in [*changes, self._pattern(name)] for lvl in at_depth(holder, "lvl"))]


def _start(level: list[Any]) -> int:
    return int(value(level, "startOverride") or value(level, "start", "0"))
