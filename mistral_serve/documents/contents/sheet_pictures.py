"""The pictures that lie in a sheet's cells, and the pictures and text boxes that lie over them."""

from collections.abc import Iterator
from typing import Any

from mistral_serve.documents.contents import drawings
from mistral_serve.documents.workbook import Workbook, relation


def in_cells(book: Workbook) -> dict[str, str]:
    """Their paths, by a cell's `metadata`. It leads to its picture through five lists, each of places in the next."""

    def listed(kind: str, path: str) -> list[Any]:
        elements = [element for _, element in book.elements(book.parts.get(kind))]
        return elements[-1].findall(path) if elements else []

    if not (links := listed("richValueRel", "*")):
        return {}
    targets = book.related(book.parts["richValueRel"])
    blocks = listed("sheetMetadata", "{*}futureMetadata[@name='XLRICHVALUE']//{*}rvb")
    values, structures = listed("rdRichValue", "{*}rv"), listed("rdRichValueStructure", "{*}s")
    paths = {}
    for number, record in enumerate(listed("sheetMetadata", "{*}valueMetadata/{*}bk/{*}rc"), start=1):
        value = values[int(blocks[int(record.get("v"))].get("i"))]
        fields = {
            key.get("n"): each.text
            for key, each in zip(structures[int(value.get("s"))], value.iterfind("{*}v"), strict=False)
        }
        if place := fields.get("_rvRel:LocalImageIdentifier"):
            paths[str(number)] = targets[relation(links[int(place)])].Target
    return paths


def over_cells(book: Workbook, name: str) -> Iterator[tuple[int, str | bytes]]:
    """Each text and picture, with the row in which it begins, or 0. A chart only repeats cells."""
    for drawing in book.related(book.sheet_paths[name]).values():
        if not drawing.Type.endswith("/drawing"):
            continue
        parts = book.related(drawing.Target)
        for tag, anchor in book.elements(drawing.Target):
            if tag.endswith("Anchor"):
                line = int(anchor.findtext("{*}from/{*}row", "-1")) + 1
                yield from ((line, each) for shape in anchor.iter() for each in _shown(shape, book, parts))


def _shown(shape: Any, book: Workbook, parts: dict[str, Any]) -> Iterator[str | bytes]:
    if not shape.tag.endswith(("}sp", "}pic")) or shape.find("{*}*/{*}cNvPr[@hidden='1']") is not None:
        return
    yield drawings.words_in(shape)
    for blip in shape.iterfind("{*}blipFill/{*}blip"):
        part = parts.get(next((value for key, value in blip.items() if key.endswith("}embed")), ""))
        if part and part.TargetMode != "External":
            yield drawings.picture_as_shown(book.read(part.Target), shape)
