"""As much of CSS as tells whether a text is seen, on a wide screen with a light theme."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import cssselect2
import tinycss2
from tinycss2.color4 import parse_color

from mistral_serve.documents.contents.sections import SMALLEST, WHITE, Colour, blends, hex_colour

Style = dict[str, str]
Declaration = tuple[bool, str, str]  # whether it is important, the property and its value

SCREEN_PIXELS = 1280
_PIXELS = {"": 1, "px": 1, "pt": 4 / 3, "pc": 16, "in": 96, "cm": 37.8, "mm": 3.78, "rem": 16, "vw": 12.8, "vh": 8}
_LENGTH = re.compile(r"([+-]?\d*\.?\d+)([a-z%]*)")
_CLEAR: Colour = ()
_OWN_LOOK = ("a", "button", "input", "mark", "select", "textarea")  # a browser gives them colours of their own


@dataclass(frozen=True)
class Look:
    """What an element hands down to those within it."""

    colour: Colour | None = (0, 0, 0)
    ground: Colour | None = WHITE
    size: float = 16  # pixels
    visible: bool = True
    keeps_lines: bool = False

    @property
    def shows_text(self) -> bool:
        colour = self.ground if self.colour == _CLEAR else self.colour
        return self.visible and self.size >= SMALLEST * _PIXELS["pt"] and not blends(colour, self.ground)

    def within(self, tag: str, style: Style) -> "Look":
        colour = None if tag in _OWN_LOOK else self.colour
        if "color" in style:
            colour = self.colour if style["color"] == "inherit" else _colour(style["color"])
        ground = _colour(style.get("background-color", "transparent"))
        if ground == _CLEAR:  # a positioned element may lie over anything
            ground = None if style.get("position") in ("absolute", "fixed") else self.ground
        if style.get("background-image", "none") != "none":
            ground = None
        # Without a doctype, as in much mail, a table does not inherit its size.
        size = _length(style.get("font-size", "16" if tag == "table" else "1em"), self.size)
        lines = style.get("white-space", "pre" if self.keeps_lines or tag in ("pre", "textarea") else "")
        visible = style["visibility"] not in ("hidden", "collapse") if "visibility" in style else self.visible
        return Look(colour, ground, 16 if size is None else size, visible, lines.startswith("pre"))


class Styles:
    def __init__(self, sheets: Iterable[Any]) -> None:
        self._matcher, self._adds_signs = cssselect2.Matcher(), False
        for sheet in sheets:
            if _is_for_screen(sheet.get("media", "")):
                self._add(tinycss2.parse_stylesheet(sheet.text or "", skip_comments=True))

    def of(self, element: Any) -> Style:
        attributes = element.etree_element.attrib
        return _cascade([*_implied(attributes), *self._matched(element), *_declarations(attributes.get("style", ""))])

    def added(self, element: Any, side: str) -> str:
        """The sign that a rule puts `before` or `after` its text, such as a minus or a currency."""
        style = _cascade(self._matched(element, side)) if self._adds_signs else {}
        return "" if hides_all(style) else style.get("content", "")

    def _matched(self, element: Any, side: str | None = None) -> list[Declaration]:
        return [each for _, _, pseudo, found in self._matcher.match(element) if pseudo == side for each in found]

    def _add(self, rules: list[Any]) -> None:
        for rule in rules:
            if rule.type == "qualified-rule":
                try:
                    selectors = cssselect2.compile_selector_list(rule.prelude)
                except cssselect2.SelectorError:  # a browser passes over such a rule too
                    continue
                declarations = list(_declarations(rule.content))
                self._adds_signs |= any(name == "content" and value for _, name, value in declarations)
                for selector in selectors:
                    self._matcher.add_selector(selector, declarations)
            elif rule.type == "at-rule" and rule.content:
                kind = rule.lower_at_keyword
                if kind == "layer" or (kind == "media" and _is_for_screen(tinycss2.serialize(rule.prelude))):
                    self._add(tinycss2.parse_rule_list(rule.content, skip_comments=True))


def hides_all(style: Style) -> bool:
    """Whether nothing within the element can show, whatever its own style."""

    def at_most(limit: float, *names: str) -> bool:
        return any(length is not None and length <= limit for length in (_length(style.get(n, ""), 16) for n in names))

    clipped = any(style.get(name) in ("hidden", "clip") for name in ("overflow", "overflow-x", "overflow-y"))
    sizes = [name for name in ("height", "max-height", "width", "max-width") if not style.get(name, "").endswith("%")]
    has_padding = any(re.search("[1-9]", value) for name, value in style.items() if name.startswith("padding"))
    offsets = ("left", "top") if style.get("position") in ("absolute", "fixed", "relative") else ()
    return (
        style.get("display") == "none"
        or (at_most(0.05, "opacity") and "animation" not in style)
        or (clipped and at_most(1, *sizes) and not has_padding)
        or at_most(-999, *offsets, "text-indent", "margin-left", "margin-top")
        or bool(re.fullmatch(r"rect\(([01](px)?[ ,]*){4}\)", style.get("clip", "")))
        or style.get("transform") == "scale(0)"
    )


def columns_of(box: Style, items: Iterable[Style]) -> int:
    """Of a flex box or a grid. It is 0 if they are all in one row, and 1 if it is not known where a row ends."""
    if "flex" in box["display"]:
        return int("column" in box.get("flex-direction", ""))
    tracks = re.sub(r"(minmax|fit-content)\([^()]*\)", "auto", box.get("grid-template-columns", ""))
    tracks = re.sub(r"repeat\(\s*(\d\d?)\s*,([^()]*)\)", lambda found: f" {found[2]} " * int(found[1]), tracks)
    are_placed = any(re.match("grid-(area|column|row)|order", name) for item in items for name in item)
    if are_placed or re.search(r"[(\[]", tracks) or "column" in box.get("grid-auto-flow", ""):
        return 1
    return max(len(tracks.split()), 1)


def _cascade(declarations: list[Declaration]) -> Style:
    return {name: value for _, name, value in sorted(declarations, key=lambda declaration: declaration[0])}


def _implied(attributes: dict[str, str]) -> Iterator[Declaration]:
    """The attributes of old HTML, which mail still uses."""
    if "hidden" in attributes:
        yield False, "display", "none"
    if attributes.get("background"):
        yield False, "background-image", "url"
    for attribute, name in ("bgcolor", "background-color"), ("color", "color"), ("text", "color"):
        if value := attributes.get(attribute, "").strip():
            yield False, name, f"#{value}" if hex_colour(value) else value


def _declarations(source: Any) -> Iterator[Declaration]:
    for each in tinycss2.parse_blocks_contents(source, skip_comments=True):
        if each.type != "declaration":
            continue
        name, value = each.lower_name, tinycss2.serialize(each.value).strip().lower()
        if name == "background":
            parts = [tinycss2.serialize([token]) for token in each.value]
            yield each.important, "background-color", next((p for p in parts if _colour(p)), "transparent")
            is_plain = not re.search(r"(url|gradient|var|lab|lch|mix)\(", value)
            yield each.important, "background-image", "none" if is_plain else value
        elif name == "content":  # only a sign: its look is not worked out, so a sentence could be one that is unseen
            sign = "".join(token.value for token in each.value if token.type == "string")
            yield each.important, name, sign if re.fullmatch(r"\s*([-−+%()$¢£¥€]|[A-Z]{2,3})\s*", sign) else ""
        elif name == "font":
            size = re.search(r"(?<!\S)(0|[\d.]+[a-z%]+)(?![^\s/])", value)
            yield each.important, "font-size", size[1] if size else "medium"
        else:
            yield each.important, name, value


def _is_for_screen(media: str) -> bool:
    def holds(query: str) -> bool:
        for bound, width in re.findall(r"(min|max)-(?:device-)?width\s*:\s*([\w.]+)", query):
            if (bound == "min") != ((_length(width, 16) or 0) <= SCREEN_PIXELS):
                return False
        return not re.search(r"print|dark|speech|portrait", query)

    return any(holds(query) != query.lstrip().startswith("not ") for query in media.lower().split(","))


def _length(value: str, em: float) -> float | None:
    found = _LENGTH.fullmatch(value)
    unit = found and {**_PIXELS, "em": em, "%": em / 100}.get(found[2])
    return float(found[1]) * unit if found and unit is not None else None


def _colour(value: str) -> Colour | None:
    colour = parse_color(value)
    if colour is None or isinstance(colour, str) or colour.space not in ("srgb", "hsl", "hwb"):
        return None
    if colour.alpha < 0.05:
        return _CLEAR
    return tuple(round(255 * (part or 0)) for part in colour.to("srgb").coordinates) if colour.alpha > 0.95 else None
