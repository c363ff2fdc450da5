"""A Word document as it reads with its tracked changes accepted.

python-docx opens it. Its own `text` is of no use: it has hidden text, and lacks insertions, form fields, text boxes,
notes and the numbers of lists.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from docx.opc.package import OpcPackage
from docx.oxml import parse_xml

from mistral_serve.documents.contents import drawings, sections
from mistral_serve.documents.contents.sections import BREAK, Colour, Enclosure, Section, hex_colour, tidy
from mistral_serve.documents.contents.word_styles import VALUE, Lists, Styles, W, first, is_on, value
from mistral_serve.documents.kinds import labelled, suffix_of
from mistral_serve.documents.refusal import Refused

_R = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"
_MATH = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
_UNSHOWN = {W + tag for tag in ("del", "moveFrom", "pPr", "rPr", "sdtPr", "sectPr", "tblPr", "tcPr", "trPr")}
_CHARACTERS = {f"{W}tab": "\t", f"{W}ptab": "\t", f"{W}br": "\n", f"{W}cr": "\n", f"{W}noBreakHyphen": "-"}
# Or a half would read 12.
_AROUND = {f"{W}rt": "({})", f"{_MATH}num": "({})/", f"{_MATH}sup": "^({})", f"{_MATH}sub": "_({})"}
_AROUND |= {f"{_MATH}den": "({})", f"{_MATH}d": "({})", f"{_MATH}rad": "√({})", f"{_MATH}deg": "root {}: "}
_NOTE_MARKS = {"footnote": "^{}", "endnote": "^end {}", "comment": "Comment {}"}
# What lies behind text and may give it any ground. A watermark's words do not.
_BACKDROP = "boolean(.//*[@behindDoc='1' or contains(@style, 'z-index:-')][not(.//*[local-name()='textpath'])])"
# The ticks, boxes and signs of fonts that have no Unicode.
_SYMBOLS = {
    "Symbol": {each: each for each in " !#%&()+,-./0123456789:;<=>?[]"}
    | dict(zip("\x2a\x6d\xa0\xa3\xae\xb0\xb1\xb3\xb4\xb7\xb8", "*µ€≤→°±≥×•÷", strict=True)),
    "Wingdings": dict(zip("\x6f\x70\x71\x72\xa8\x78\xfd\xfe\xfb\xfc\xe0\xe8", "☐☐☐☐☐☒☒☑✗✓→→", strict=True)),
    "Wingdings 2": dict(zip("\xa3\x2a\x52\x53\x54\x4f\x50", "☐☐☑☒☒✗✓", strict=True)),
}


@dataclass(frozen=True)
class _Place:
    part: Any  # of the file, whose pictures it may refer to
    ground: Colour | None
    styles: tuple[Any, ...] = ()  # its paragraph's


def read_word(data: bytes) -> Iterator[Section | Enclosure]:
    word = _Word(OpcPackage.open(io.BytesIO(data)))
    word.section.text = sections.finished(word.text())
    yield word.section
    yield from word.enclosures


class _Word:
    def __init__(self, package: Any) -> None:
        try:
            self._main = package.main_document_part
        except KeyError:
            raise Refused("it is in the format Strict Open XML; save it as an ordinary Word document") from None
        self.section = Section()
        self.enclosures: list[Enclosure] = []
        self._root = cache(_xml_of)
        self._styles, self._lists = Styles(self._root(self._part("styles"))), Lists(self._root(self._part("numbering")))
        self._shows_ground = is_on([self._root(self._part("settings"))], "displayBackgroundShape")
        self._notes: dict[str, dict[str, int]] = {kind: {} for kind in _NOTE_MARKS}  # their numbers, by their ids
        self._fields: list[bool] = []  # for each one that is open, whether its instructions are being read
        self._boxes: list[str] = []  # that are anchored in the paragraph being read, and so must wait for its end
        self._has_backdrop = False

    def text(self) -> str:
        headers = list(self._margins("header"))  # first, for a letterhead's backdrop
        body = self._whole(self._main, self._root(self._main))
        return "\n\n".join(filter(None, [*headers, body, *self._notes_texts(), *self._margins("footer")]))

    def _part(self, kind: str) -> Any:
        links = (link for link in self._main.rels.values() if not link.is_external)
        return next((link.target_part for link in links if link.reltype.endswith(f"/{kind}")), None)

    def _whole(self, part: Any, element: Any) -> str:
        page = self._root(self._main).find(f"{W}background") if self._shows_ground else None
        ground = sections.WHITE if page is None else None if len(page) else hex_colour(page.get(f"{W}color"))
        self._has_backdrop |= element.xpath(_BACKDROP)
        self._fields.clear()
        return tidy(self._within(element, _Place(part, None if self._has_backdrop else ground)))

    def _margins(self, kind: str) -> Iterator[str]:
        """Each header or footer once. Word keeps those for first and even pages after they are turned off."""
        body, parts = self._root(self._main), {}
        setups = [each for each in body.iter(f"{W}sectPr") if each.getparent().tag != f"{W}sectPrChange"]
        used = {
            "first": any(is_on([setup], "titlePg") for setup in setups),
            "even": is_on([self._root(self._part("settings"))], "evenAndOddHeaders"),
        }
        for reference in (each for setup in setups for each in setup.findall(f"{W}{kind}Reference")):
            if used.get(reference.get(f"{W}type"), True):
                part = self._main.related_parts[reference.get(f"{_R}id")]
                parts[part] = self._whole(part, self._root(part))
        return (f"{kind.title()}: {text}" for text in dict.fromkeys(parts.values()) if text)

    def _notes_texts(self) -> Iterator[str]:
        for kind, numbers in self._notes.items():
            part = self._part(f"{kind}s")
            notes = {note.get(f"{W}id"): note for note in (self._root(part) if part else ())}
            for name, number in [each for each in numbers.items() if each[0] in notes]:
                author = f" by {notes[name].get(f'{W}author')}" if notes[name].get(f"{W}author") else ""
                yield f"[{_NOTE_MARKS[kind].format(number)}]{author}: {self._whole(part, notes[name])}"

    def _within(self, element: Any, place: _Place) -> str:
        return "".join([self._text_of(child, place) for child in element])

    def _text_of(self, element: Any, place: _Place) -> str:
        if not isinstance(element.tag, str) or element.tag in _UNSHOWN:
            return ""
        if element.tag == f"{W}p":
            return self._paragraph(element, place)
        if element.tag == f"{W}r":
            return self._run(element, place)
        if element.tag == f"{W}tbl":
            return BREAK + self._table(element, place) + BREAK
        if element.tag == f"{_MATH}t":
            return element.text or ""
        if element.tag.endswith("}AlternateContent"):  # the same thing twice, for new and for old versions of Word
            return self._first_that_shows(element, place)
        if not element.tag.startswith((W, _MATH)) or element.tag in (f"{W}txbxContent", f"{W}altChunk"):
            return self._drawn(element, place)
        text = self._within(element, place)
        return text and _AROUND.get(element.tag, "{}").format(text)

    def _first_that_shows(self, choices: Any, place: _Place) -> str:
        boxes = len(self._boxes)
        for choice in choices:
            is_in_a_run = choices.getparent().tag == f"{W}r"
            text = self._run_content(choice, place, True) if is_in_a_run else self._within(choice, place)
            if text or len(self._boxes) > boxes:
                return text
        return ""

    def _paragraph(self, paragraph: Any, place: _Place) -> str:
        styles = self._styles.chain(value([paragraph], "pPr/pStyle"), "paragraph")
        ground = _ground(first([paragraph, *styles], "pPr/shd"), place.ground)
        outer_boxes, self._boxes = self._boxes, []
        text = self._within(paragraph, replace(place, ground=ground, styles=tuple(styles))).replace("~~~~", "")
        boxes, self._boxes = self._boxes, outer_boxes
        end = [first([paragraph], "pPr"), *styles]
        is_gone = not text.strip() and any(is_on(end, f"rPr/{tag}") for tag in ("del", "moveFrom", "vanish"))
        mark = "" if is_gone else self._lists.mark([paragraph, *styles])
        return BREAK.join(["", f"{mark} {text}" if text.strip() else "", *boxes, ""])

    def _run(self, run: Any, place: _Place) -> str:
        own = self._styles.chain(value([run], "rPr/rStyle"), "character")
        holders = [run, *own, *place.styles, self._styles.for_all_runs]
        look = {each.tag.removeprefix(W): each for holder in reversed(holders) for each in _properties(holder)}
        setting = {name: each.get(VALUE, "1") for name, each in look.items()}
        turned_on = {name for name, given in setting.items() if given not in ("0", "false", "off")}

        colour, ground = hex_colour(setting.get("color")), _ground(look.get("shd"), place.ground)
        if (marker := setting.get("highlight", "none")) != "none":
            colour, ground = colour or (0, 0, 0), {"black": (0, 0, 0), "white": sections.WHITE}.get(marker)
        is_tiny = setting.get("sz", "").isdigit() and int(setting["sz"]) / 2 < sections.SMALLEST
        if "vanish" in turned_on:
            for mark in run.findall(f"{W}fldChar"):
                self._field(mark)
            return ""
        text = self._run_content(run, place, is_legible=not (is_tiny or sections.blends(colour, ground)))

        if "rFonts" in look and (font := look["rFonts"].get(f"{W}ascii", "")) in _SYMBOLS:
            text = "".join(
                _symbol(font, ord(each)) if "!" <= each <= "\xff" or each >= "\uf000" else each for each in text
            )
        if not text.startswith("["):  # the mark of a note
            rise = {"superscript": 1, "subscript": -1}.get(setting.get("vertAlign", ""), 0)
            rise += setting.get("position", "").isdigit() and int(setting["position"]) >= 6  # half points
            text = sections.raised(text) if rise > 0 else sections.lowered(text) if rise else text
        return sections.struck(text) if turned_on & {"strike", "dstrike"} else text

    def _run_content(self, run: Any, place: _Place, is_legible: bool) -> str:
        text = ""
        for child in run.iterchildren("{*}*"):
            kind = child.tag.removeprefix(W).removesuffix("Reference")
            if kind == "fldChar":
                text += self._field(child)
            elif any(self._fields):
                continue
            elif kind == "t":
                text += (child.text or "").replace("\n", " ") if is_legible else " "
            elif kind == "sym":
                text += _symbol(child.get(f"{W}font", ""), int(child.get(f"{W}char", "0"), 16)) if is_legible else " "
            elif kind in self._notes:
                number = self._notes[kind].setdefault(child.get(f"{W}id"), len(self._notes[kind]) + 1)
                text += f"[{_NOTE_MARKS[kind].format(number)}]"
            else:
                text += _CHARACTERS.get(child.tag) or self._text_of(child, place)
        return text

    def _field(self, mark: Any) -> str:
        """A field is its instructions and then its result. That of an old form's box or list is in its first mark."""
        kind = mark.get(f"{W}fldCharType")
        if kind != "begin":
            self._fields[-1:] = [False] if kind == "separate" and self._fields else []
            return ""
        self._fields.append(True)
        if (box := first([mark], "ffData/checkBox")) is not None:
            return sections.tick_box(is_on([box], "default" if first([box], "checked") is None else "checked"))
        if (choices := first([mark], "ffData/ddList")) is not None:
            entries = [entry.get(VALUE, "") for entry in choices.findall(f"{W}listEntry")]
            return "".join(entries[int(value([choices], "result") or value([choices], "default", "0")) :][:1])
        return ""

    def _table(self, table: Any, place: _Place) -> str:
        styles = self._styles.chain(value([table], "tblPr/tblStyle"), "table")
        if any(_ground(shade, place.ground) != place.ground for style in styles for shade in style.iter(f"{W}shd")):
            place = replace(place, ground=None)  # it may shade any row or column
        ground, rows = _ground(first([table], "tblPr/shd"), place.ground), [list[str]()]
        for row in _shown_children(table, "tr"):
            if first([row], "trPr/del") is not None:
                continue
            cells = [""] * int(value([row], "trPr/gridBefore", "0"))
            for cell in _shown_children(row, "tc"):
                if value([cell], "tcPr/vMerge") != "restart" and first([cell], "tcPr/vMerge") is not None:
                    text = sections.repeated("".join(rows[-1][len(cells) :][:1]))
                else:
                    text = tidy(self._within(cell, replace(place, ground=_ground(first([cell], "tcPr/shd"), ground))))
                cells += [text] + [""] * (int(value([cell], "tcPr/gridSpan", "1")) - 1)
            rows.append(cells)
        return sections.table(rows)

    def _drawn(self, element: Any, place: _Place) -> str:
        kind = element.tag.rpartition("}")[2]
        if element.xpath("boolean(*[local-name()='docPr'][@hidden='1'])") or "visibility:hidden" in element.get(
            "style", ""
        ):
            return ""
        if kind == "txbxContent":  # its ground is the shape's fill, or whatever it lies over
            self._boxes.append(tidy(self._within(element, replace(place, ground=None))))
            return ""
        if kind == "textpath":  # a watermark
            return element.get("string", "")
        names = {"blip": "embed", "imagedata": "id", "chart": "id", "relIds": "dm", "altChunk": "id"}
        if kind == "OLEObject":  # the picture of it is an EMF, so a table of amounts would be lost
            part = place.part.related_parts.get(element.get(f"{_R}id"))
            return self._inserted(part) if part and suffix_of(part.partname) in (".xlsx", ".xlsm", ".docx") else ""
        if kind not in names:
            return self._within(element, place)
        part = place.part.related_parts.get(element.get(_R + names[kind]))
        if part is None:
            return sections.ABSENT_PICTURE if element.get(f"{_R}link") or element.get(f"{_R}id") else ""
        if kind == "altChunk":  # a whole file, which Word merges in on opening
            return self._inserted(part)
        if kind in ("chart", "relIds"):
            self._boxes.append((drawings.chart_text if kind == "chart" else drawings.words_in)(self._root(part)))
            return ""
        picture = element.getparent().getparent() if kind == "blip" else element
        return self.section.place(drawings.picture_as_shown(part.blob, picture))

    def _inserted(self, part: Any) -> str:
        name = part.partname.filename
        self.enclosures.append(Enclosure("inserted file", name, labelled(part.blob, name, part.content_type)))
        return f"{BREAK}[Inserted file {name}]{BREAK}"


def _xml_of(part: Any) -> Any:
    if part is None:
        return None
    return part.element if hasattr(part, "element") else parse_xml(part.blob)


def _properties(holder: Any) -> Iterator[Any]:
    properties = first([holder], "rPr")
    return iter(()) if properties is None else properties.iterchildren("{*}*")


def _shown_children(element: Any, tag: str) -> Iterator[Any]:
    """A row or a cell may be wrapped in a content control."""
    for child in element:
        if child.tag == W + tag:
            yield child
        elif child.tag not in _UNSHOWN:
            yield from _shown_children(child, tag)


def _ground(shade: Any, behind: Colour | None) -> Colour | None:
    if shade is None or shade.get(VALUE) == "nil":
        return behind
    if shade.get(VALUE, "clear") != "clear":  # a pattern of two colours
        return None
    return hex_colour(shade.get(f"{W}fill")) or behind


def _symbol(font: str, code: int) -> str:
    is_unicode = code > 0xFF and not 0xE000 <= code < 0xF900
    return chr(code) if is_unicode else _SYMBOLS.get(font, {}).get(chr(code & 0xFF), "�")
