"""Prose in columns is read down each. All else is read across, so that a value stays beside its label."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, pairwise

from mistral_serve.documents.pdf_page.cells import Cell, Row, rows_of

Halves = tuple[Row, Row]  # of a row, left and right of a gutter


def blocks_of(rows: list[Row], leftward: bool) -> Iterator[list[Row]]:
    """In reading order, and each without columns."""
    found = max(_columns(rows), key=lambda found: len(found[1]), default=None)
    if not found:
        yield rows
        return
    start, halves = found
    sides = [rows_of([cell for half in side for cell in half]) for side in zip(*halves, strict=True)]
    for part in rows[:start], *(sides[::-1] if leftward else sides), rows[start + len(halves) :]:
        yield from blocks_of(part, leftward)


def _columns(rows: list[Row]) -> Iterator[tuple[int, list[Halves]]]:
    """Each run of rows that is prose in columns, with the index of its first."""
    edges = Counter(math.floor(cell.left) - 1 for row in rows for cell in row)
    for gutter in (edge for edge, count in edges.items() if count > 1 or len(edges) < 50):
        crossed = [any(cell.left < gutter < cell.right for cell in row) for row in rows]
        for is_crossed, group in groupby(range(len(rows)), crossed.__getitem__):
            indexes = list(group)
            if is_crossed or len(indexes) < 3:
                continue
            run = rows[indexes[0] : indexes[-1] + 1]
            halves = [([c for c in row if c.left < gutter], [c for c in row if c.left >= gutter]) for row in run]
            for start, end in _prose_in(halves):
                yield indexes[start], halves[start:end]


def _prose_in(halves: list[Halves]) -> list[tuple[int, int]]:
    """A table's cells may hold prose too. But they are drawn row by row, and columns one after the other."""
    spans = [
        (start, end)
        for order in (halves, [pair[::-1] for pair in halves])
        for start, end in _drawn_side_by_side(order)
        if end - start >= 3 and _are_columns(halves[start:end])
    ]
    if any(sum(map(all, halves[start:end])) > 1 for start, end in spans):
        return spans
    long = [index for index, (left, right) in enumerate(halves) if any(map(_is_long, left[-1:] + right[:1]))]
    if len(long) >= 4 and all(map(_flows, _beside_the_gutter(halves[long[0] : long[-1] + 1]))):
        return [(long[0], long[-1] + 1)]  # drawn a line at a time, across both columns
    return spans


def _drawn_side_by_side(halves: list[Halves]) -> Iterator[tuple[int, int]]:
    """The runs of rows in which all of one side was drawn before any of the other."""
    start, finished, begun = 0, -math.inf, math.inf
    for index, (first, second) in enumerate(halves):
        finishes = max((cell.last_drawn for cell in first), default=-math.inf)
        begins = min((cell.first_drawn for cell in second), default=math.inf)
        finished, begun = max(finished, finishes), min(begun, begins)
        if finished >= begun:
            yield start, index
            start, finished, begun = index, finishes, begins
    yield start, len(halves)


def _beside_the_gutter(halves: list[Halves]) -> tuple[list[Cell], list[Cell]]:
    return [left[-1] for left, _ in halves if left], [right[0] for _, right in halves if right]


def _are_columns(halves: list[Halves]) -> bool:
    left, right = _beside_the_gutter(halves)
    if not left or not right or any(cell.in_annotation for cell in left + right):
        return False
    if _is_prose(left) and _is_prose(right):
        return True
    closer, wider = sorted([_line_spacing(left), _line_spacing(right)])
    if 1.08 * closer < wider < 1.9 * closer:  # as of an address beside a bill's dates: they have no rows in common
        return True
    if sum(map(all, halves)) > 0.8 * len(halves):  # a value for each line
        return False
    # A margin's notes, or the few lines with which a text ends. Amounts belong to the lines that they stand beside.
    prose, other = (left, right) if _flows(left) else (right, left)
    return _flows(prose) and _is_words("".join(cell.text for cell in other))


def _line_spacing(lines: list[Cell]) -> float:
    """Or 0, if it is uneven."""
    steps = sorted(upper.base - lower.base for upper, lower in pairwise(lines))
    usual = [step for step in steps if math.isclose(step, steps[(len(steps) - 1) // 2], rel_tol=0.04)]
    return usual[0] if len(usual) >= max(2, 0.6 * len(steps)) else 0


def _is_prose(lines: list[Cell]) -> bool:
    """Most of its text is in long lines that fill the column, and that are closer than a table's rows."""
    width = sorted(line.right - line.left for line in lines)[len(lines) * 3 // 4]
    full = [line for line in lines if _is_long(line) and line.right - line.left > 0.7 * width]
    if len(full) < 3 or min((upper.base - lower.base) / upper.size for upper, lower in pairwise(lines)) > 1.75:
        return False
    return 2 * sum(len(line.text) for line in full) > sum(len(line.text) for line in lines)


def _flows(lines: list[Cell]) -> bool:
    """Prose whose sentences run on from line to line, as the labels of a form do not."""
    running_on = sum(line.text[0].isalpha() and not line.text[0].isupper() for line in lines)
    return running_on > max(0.55 * len(lines), 2) and _is_prose(lines)


def _is_long(cell: Cell) -> bool:
    return cell.right - cell.left > 8 * cell.size and _is_words(cell.text)


def _is_words(text: str) -> bool:
    return sum(map(str.isalpha, text)) > 2 * sum(map(str.isdigit, text))
