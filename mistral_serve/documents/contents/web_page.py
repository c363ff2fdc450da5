"""A web page's text as a browser shows it. No script is run, and nothing is fetched."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import tinyhtml5
from cssselect2 import ElementWrapper

from mistral_serve.documents.contents import sections
from mistral_serve.documents.contents.css import Look, Style, Styles, columns_of, hides_all
from mistral_serve.documents.contents.sections import BREAK, Section, tidy
from mistral_serve.documents.contents.text import decoded
from mistral_serve.documents.data_urls import is_data_url, read_data_url
from mistral_serve.documents.kinds import stated_charset
from mistral_serve.documents.refusal import Refused

_NEVER_SHOWN = "audio datalist defs desc head iframe metadata noembed noframes rp script style template title video"
_BLOCKS = (
    "address article aside blockquote body caption center dd details div dl dt fieldset figcaption figure footer form "
    "h1 h2 h3 h4 h5 h6 header hr legend li main nav ol p pre section summary table text ul"
)
_DISPLAY = {
    **dict.fromkeys(_NEVER_SHOWN.split(), "none"),
    **dict.fromkeys(_BLOCKS.split(), "block"),
    **dict.fromkeys(["button", "img", "input", "select", "textarea"], "inline-block"),
}


def read_web_page(data: bytes, charset: str) -> Iterator[Section]:
    section = Section()
    section.text = page_text(data, charset, section)
    yield section


def page_text(data: bytes, charset: str, section: Section, in_mail: Mapping[str, bytes] | None = None) -> str:
    """Its pictures go into `section`. `in_mail` has those of its mail, by their Content-ID."""
    root = tinyhtml5.parse(decoded(data, charset or stated_charset(data)), namespace_html_elements=False)
    # A style sheet that is not fetched may give any ground. A mail program does not fetch it either.
    is_styled_elsewhere = in_mail is None and any("stylesheet" in link.get("rel", "") for link in root.iter("link"))
    page = _Page(Styles(root.iter("style")), section, in_mail or {})
    look = Look(ground=None) if is_styled_elsewhere else Look()
    return sections.finished(page.text_of(ElementWrapper.from_html_root(root), look))


class _Page:
    def __init__(self, styles: Styles, section: Section, pictures: Mapping[str, bytes]) -> None:
        self._styles, self._section, self._pictures = styles, section, pictures

    def text_of(self, element: Any, around: Look) -> str:
        if not (shown := self._shown(element, around)):
            return ""
        style, look = shown
        tag = element.local_name
        text = _decorated(self._inside(element, style, look), tag, style)
        display = style.get("display") or _DISPLAY.get(tag, "inline")
        if display == "table-cell":
            return f"{tidy(text)}\t"
        if not display.startswith(("inline", "contents")):
            return BREAK + text + BREAK
        # Or a quantity and the price beside it would read as one number.
        apart = display != "inline" or any(
            re.match("float|position|margin|padding", name) and re.search("[1-9]|left|right|absolute", value)
            for name, value in style.items()
        )
        return f" {text} " if apart else text

    def _shown(self, element: Any, around: Look) -> tuple[Style, Look] | None:
        tag, style = element.local_name, self._styles.of(element)
        is_closed = tag == "dialog" and "open" not in element.etree_element.attrib
        if _DISPLAY.get(tag) == "none" or is_closed or hides_all(style):
            return None
        return style, around.within(tag, style)

    def _inside(self, element: Any, style: Style, look: Look) -> str:
        tag, node = element.local_name, element.etree_element
        if tag == "br":
            return "\n"
        if tag == "img":
            return self._picture(node) if look.visible else ""
        if tag in ("input", "select"):
            return _field_value(node) if look.shows_text else ""
        if tag == "table":
            return self._table(element, look)

        pieces, children, number = [_run(node.text, look)], element.iter_children(), _whole(node.get("start"), 1)
        for child in node:
            text = self.text_of(next(children), look) if isinstance(child.tag, str) else ""  # or it is a comment
            if child.tag == "li" and text:
                number = _whole(child.get("value"), number)
                mark = f"{sections.list_number(number, node.get('type', '1'))}." if tag == "ol" else "-"
                text, number = f"{BREAK}{mark} {tidy(text)}{BREAK}" if tidy(text) else "", number + 1
            pieces += [text, _run(child.tail, look)]
        if re.search("flex|grid", style.get("display", "")):
            return self._laid_out(element, style, pieces)
        before, after = (_run(self._styles.added(element, side), look) for side in ("before", "after"))
        return "".join([before, *pieces, after])

    def _laid_out(self, element: Any, style: Style, pieces: list[str]) -> str:
        """A flex box or a grid, as a table. `pieces` are its own texts, with a child's between each two."""
        styles = {child.etree_element: self._styles.of(child) for child in element.iter_children()}
        takes_room = {node for node, own in styles.items() if _takes_room(node.tag, own)}
        nodes = [None, *(each for node in element.etree_element for each in (node, None))]
        cells = [cell for node, cell in zip(nodes, map(tidy, pieces), strict=True) if cell or node in takes_room]
        width = columns_of(style, styles.values()) or max(len(cells), 1)
        return sections.table(cells[start : start + width] for start in range(0, len(cells), width))

    def _table(self, table: Any, look: Look) -> str:
        rows = []
        for group, group_look in self._children(table, look):
            if group.local_name == "caption":
                rows.append([tidy(self.text_of(group, look))])
                continue
            above: dict[int, tuple[str, int]] = {}  # by column: a merged cell's text, and the last row that it covers
            for row, row_look in self._children(group, group_look):
                cells = {column: text for column, (text, last) in above.items() if row.index <= last}
                column = 0
                lines = {name: value for name, value in self._styles.of(row).items() if "text-decoration" in name}
                for cell, cell_look in self._children(row, row_look):
                    while column in cells:
                        column += 1
                    style, spans = self._styles.of(cell), cell.etree_element.attrib
                    text = tidy(_decorated(self._inside(cell, style, cell_look), "td", lines | style))
                    for _ in range(min(max(_whole(spans.get("colspan"), 1), 1), 1000)):
                        cells[column] = text
                        above[column] = sections.repeated(text), row.index + _whole(spans.get("rowspan"), 1) - 1
                        column, text = column + 1, ""
                rows.append([cells.get(column, "") for column in range(max(cells, default=-1) + 1)])
        return sections.table(rows)

    def _children(self, element: Any, look: Look) -> Iterator[tuple[Any, Look]]:
        return ((child, shown[1]) for child in element.iter_children() if (shown := self._shown(child, look)))

    def _picture(self, node: Any) -> str:
        source = node.get("src", "").strip()
        if min(_whole(node.get(side), 2) for side in ("width", "height")) <= 1:  # a spacer, or a tracker
            return ""
        if is_data_url(source):
            with suppress(Refused):
                return self._section.place(read_data_url(source, len(source)))
        elif source[:4].lower() == "cid:" and (data := self._pictures.get(unquote(source[4:]))):
            return self._section.place(data)
        # Not its alt text, by which a sender could speak unseen. An empty one marks an ornament.
        return "" if node.get("alt") == "" else sections.ABSENT_PICTURE


def _takes_room(tag: str, style: Style) -> bool:
    is_gone = "none" in (_DISPLAY.get(tag), style.get("display"))
    return not is_gone and style.get("position") not in ("absolute", "fixed")


def _run(text: str | None, look: Look) -> str:
    if not text or not look.shows_text:
        return " " * bool(text)
    return text.replace(" ", "\xa0") if look.keeps_lines else re.sub("[ \t\r\n\f]+", " ", text)


def _decorated(text: str, tag: str, style: Style) -> str:
    align = style.get("vertical-align")
    if tag == "sup" or align == "super":
        return sections.raised(text)
    if tag == "sub" or align == "sub":
        return sections.lowered(text)
    lines = style.get("text-decoration", "") + style.get("text-decoration-line", "")
    if tag in ("del", "s", "strike") or "line-through" in lines:
        return sections.struck(text)
    if tag == "blockquote":
        return "\n".join(f"> {line}" for line in tidy(text).splitlines())
    return f"({text})" if tag == "rt" else text


def _field_value(node: Any) -> str:
    if node.tag == "select":
        options = list(node.iter("option"))
        chosen = [option for option in options if "selected" in option.attrib] or options[:1]
        return ", ".join("".join(option.itertext()).strip() for option in chosen)
    kind = node.get("type", "").lower()
    if kind in ("checkbox", "radio"):
        return sections.tick_box("checked" in node.attrib)
    return "" if kind in ("hidden", "password") else node.get("value", "")


def _whole(text: str | None, default: int) -> int:
    found = re.fullmatch(r"\s*(-?\d{1,9})(px)?\s*", text or "")
    return int(found[1]) if found else default
