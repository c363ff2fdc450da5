"""Which of INPUT's rows, as it is now, an earlier row has become."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping

from mistral_serve.batch.corrections.stored import TypedRow
from mistral_serve.batch.row_identity import RowId

# From the surest to the least sure. A key of None matches nothing.
_SAME: list[Callable[[RowId], Hashable]] = [
    lambda row: (row.cells, row.document, row.nth) if row.document else None,
    lambda row: (row.cells, row.document) if row.document else None,
    lambda row: (row.name, row.document) if row.document else None,
]
# These hold only where they single one row out. Bytes come before names, since scans are often numbered anew.
_RENAMED: list[Callable[[RowId], Hashable]] = [lambda row: row.document or None]
_CHANGED: list[Callable[[RowId], Hashable]] = [
    lambda row: (row.input, row.cells) if row.cells else None,
    lambda row: (row.input, row.name) if not row.nth else None,
]


def place(earlier: list[TypedRow], rows: list[RowId], claimed: Mapping[int, RowId]) -> dict[int, int]:
    """For each place in `earlier`, that in `rows`. A row that another has `claimed` is no new name for a document."""
    places: dict[int, int] = {}
    for key_of in [*_SAME, *_RENAMED, *_CHANGED]:
        free, taken = defaultdict(list), set(places.values())
        for index, row in enumerate(rows):
            if index not in taken and (key := key_of(row)) is not None:
                free[key].append(index)
        for index, old in enumerate(earlier):
            found = free.get(key_of(old.id), [])
            if index in places or not found or (old.retired and key_of in _CHANGED):
                continue
            if key_of in _SAME or (len(found) == 1 and claimed.get(found[0], old.id).name == old.id.name):
                places[index] = found.pop(0)
    return places
