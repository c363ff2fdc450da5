"""From upright glyphs to words, to cells, to rows. A cell is text with no wide gap in it, such as a line of prose."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import combinations, groupby, pairwise, product

from mistral_serve.documents.pdf_page.glyphs import Glyph
from mistral_serve.documents.pdf_page.scripts import has_leftward, in_written_order, mark_raised_digits, runs_leftward

# Gaps, in ems. In what was written as one line they may be wider, since letters may be spaced and lines justified.
WORD_GAP, WORD_GAP_IN_OBJECT = 0.15, 0.45
CELL_GAP, CELL_GAP_BY_NUMBER, CELL_GAP_IN_LINE = 0.75, 0.4, 1.5
_LINE_TO_WRITE_ON = re.compile(r"[_.…]{3,}")


class Word:
    """Or a part of one, since it lies in one object."""

    def __init__(self, glyphs: list[Glyph]) -> None:
        self.glyphs = glyphs
        self.text = "".join(glyph.text for glyph in glyphs)
        self.left, self.right = glyphs[0].left, max(glyph.right for glyph in glyphs)
        self.base, self.size, self.drawn = glyphs[0].base, glyphs[0].size, glyphs[0].drawn


class Cell:
    def __init__(self, words: list[Word]) -> None:
        self.words = sorted(words, key=lambda word: word.left)
        self.left, self.right = self.words[0].left, max(word.right for word in words)
        self.size = statistics.median_high(word.size for word in words)
        self.base = statistics.median(word.base for word in words if word.size >= self.size)
        self.first_drawn, self.last_drawn = min(word.drawn for word in words), max(word.drawn for word in words)
        self.in_annotation = any(word.glyphs[0].field for word in words)

    @cached_property
    def text(self) -> str:
        whole_words = [list(self.words[0].glyphs)]
        for before, after in pairwise(self.words):
            if _are_apart(before.glyphs[-1], after.glyphs[0]):
                whole_words.append([])
            whole_words[-1] += after.glyphs
        pieces = []
        for word in whole_words:
            mark_raised_digits(word)
            pieces += [" ", *(glyph.text for glyph in word)]
        return in_written_order(pieces[1:], runs_leftward("".join(pieces)))


Row = list[Cell]  # from left to right


def cells_of(glyphs: list[Glyph]) -> list[Cell]:
    """Words join in the order of drawing, so that a text that runs into the next cell is not mixed with it."""
    chains: list[list[Word]] = []
    for word in _words(_without_doubles(glyphs)):
        if chains and _continues(chains[-1][-1], word):
            chains[-1].append(word)
        else:
            chains.append([word])
    return list(map(Cell, chains))


def rows_of(cells: list[Cell]) -> list[Row]:
    """From the top. The cells are parted where their baselines differ the most, until each part is one row."""
    rows, parts = [], [sorted(cells, key=lambda cell: -cell.base)] if cells else []
    while parts:
        part = parts.pop()
        if _is_one_row(part):
            rows.append(_joined(part))
        else:
            steps = [upper.base - lower.base for upper, lower in pairwise(part)]
            cut = steps.index(max(steps)) + 1
            parts += [part[cut:], part[:cut]]
    return rows


def _words(glyphs: list[Glyph]) -> Iterator[Word]:
    for _, group in groupby(glyphs, lambda glyph: glyph.drawn):
        run = list(group)
        if has_leftward("".join(glyph.text for glyph in run)):
            run.sort(key=lambda glyph: glyph.left)
        initials = "".join(glyph.text[0] for glyph in run)
        cuts = {0, len(run), *(end for line in _LINE_TO_WRITE_ON.finditer(initials) for end in line.span())}
        cuts.update(index for index, pair in enumerate(pairwise(run), start=1) if _are_apart(*pair))
        yield from (Word(run[start:end]) for start, end in pairwise(sorted(cuts)))


def _are_apart(before: Glyph, after: Glyph) -> bool:
    gap = (after.left - before.right) / max(before.size, after.size)
    if before.word != after.word and abs(gap) > 0.02:
        return True
    if before.drawn == after.drawn:
        return not -1.5 < gap < WORD_GAP_IN_OBJECT
    return not -0.4 < gap < WORD_GAP


def _without_doubles(glyphs: list[Glyph]) -> list[Glyph]:
    """A shadow, or bold that is made by drawing twice. Two different numbers in one place each keep their digits."""
    kept: list[Glyph] = []
    places: dict[tuple[str, int], list[tuple[Glyph, Word]]] = defaultdict(list)
    for word in _words(glyphs):
        twins = {
            glyph: other_word
            for glyph in word.glyphs
            for line in {int((glyph.base + glyph.size / 4) // 10), int((glyph.base - glyph.size / 4) // 10)}
            for other, other_word in places[glyph.text, line]
            if abs(other.left - glyph.left) <= min(glyph.width / 2, glyph.size / 5)
            and abs(other.base - glyph.base) < glyph.size / 5
        }
        others = [(glyph.left + glyph.right) / 2 for glyph in word.glyphs if glyph not in twins]
        differs = any(twin.left < middle < twin.right for twin in twins.values() for middle in others)
        for glyph in word.glyphs:
            if differs or glyph not in twins:
                places[glyph.text, int(glyph.base // 10)].append((glyph, word))
                kept.append(glyph)
    return kept


def _continues(before: Word, after: Word) -> bool:
    level = abs(before.base - after.base) < 0.55 * max(before.size, after.size)
    return level and before.left < after.left and _is_near(before, after) and not _clash(before, after)


def _is_near(before: Word, after: Word) -> bool:
    if before.drawn == after.drawn or (after.glyphs[0].after_space and after.drawn - before.drawn <= 2):
        widest = CELL_GAP_IN_LINE
    else:
        widest = CELL_GAP_BY_NUMBER if before.text[-1].isdigit() or after.text[0].isdigit() else CELL_GAP
    return after.left - before.right < widest * min(before.size, after.size)


def _clash(one: Word, other: Word) -> bool:
    overlap = min(one.right, other.right) - max(one.left, other.left)
    return overlap > 0.4 * min(one.size, other.size, 1.5 * (one.right - one.left), 1.5 * (other.right - other.left))


def _clashes(one: Cell, other: Cell) -> list[tuple[Word, Word]]:
    if one.right <= other.left or other.right <= one.left:
        return []
    return [pair for pair in product(one.words, other.words) if _clash(*pair)]


def _is_one_row(cells: list[Cell]) -> bool:
    height = cells[0].base - cells[-1].base
    if height > 0.7 * max(cell.size for cell in cells):
        return False
    return height < 0.6 * min(cell.size for cell in cells) or not any(
        upper.base - lower.base > 0.6 * min(upper.size, lower.size) and _clashes(upper, lower)
        for upper, lower in combinations(cells, 2)
    )


def _joined(cells: list[Cell]) -> Row:
    """Cells that were drawn at different times may be one, or a value may lie on the blank that was left for it."""
    row: Row = []
    for cell in sorted(cells, key=lambda cell: cell.left):
        if row and _is_near(row[-1].words[-1], cell.words[0]):
            blanks = [next((w for w in pair if not w.text.strip("_.…")), None) for pair in _clashes(row[-1], cell)]
            if all(blanks):
                cell = Cell([word for word in row.pop().words + cell.words if word not in blanks])
        row.append(cell)
    return row
