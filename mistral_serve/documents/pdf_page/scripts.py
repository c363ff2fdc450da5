"""What writing systems need: accents on their letters, raised digits, and other directions than left to right."""

import bisect
import re
import statistics
import unicodedata
from itertools import pairwise

from mistral_serve.documents.pdf_page.glyphs import Glyph

_SPACING_ACCENTS = "`´^ˆ~˜¯ˉ˘˙¨˚˝ˇ¸˛"
_COMBINING_ACCENTS = "\u0300\u0301\u0302\u0302\u0303\u0303\u0304\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328"
_AS_MARK = dict(zip(_SPACING_ACCENTS, _COMBINING_ACCENTS, strict=True))
_MARKS = re.compile("[\u0300-\u036f\u0591-\u05bd\u05bf\u05c1\u05c2\u064b-\u065f\u0670]+")
_RAISED = str.maketrans("0123456789+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_MIRRORED = str.maketrans("()[]", ")(][")
_LEFTWARD = re.compile("[\u0590-\u065f\u066e-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_LIGATURES = {unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB1D, 0xFEFD)}
# In a string of directions: Latin words with what lies between them, or a number with its separators and signs.
_RIGHTWARD_RUN = re.compile(r"L([^R]*[L9])?\$*|\$*9+(,9+)*\$*")
_DIRECTIONS = {"L": "L", "R": "R", "AL": "R", "EN": "9", "AN": "9", "CS": ",", "ES": ",", "ET": "$"}


def turn_vertical_writing(glyphs: list[Glyph]) -> None:
    """Chinese and Japanese may run down the page in upright glyphs. Such a line is treated as a turned one."""
    vertical = set()
    for upper, lower in pairwise(glyphs):
        below = abs(upper.x - lower.x) < upper.size / 3 and 0.6 < (upper.y - lower.y) / upper.size < 1.15
        if below and all(unicodedata.east_asian_width(glyph.text[0]) in "WF" for glyph in (upper, lower)):
            vertical |= {upper, lower}
    for glyph in vertical:
        glyph.angle, glyph.width = -90, glyph.size


def with_accents_joined(glyphs: list[Glyph]) -> list[Glyph]:
    """TeX draws an accent by itself, and then the letter under it."""
    letters = sorted((glyph for glyph in glyphs if glyph.text.isalpha()), key=lambda glyph: glyph.left)
    lefts, kept = [glyph.left for glyph in letters], []
    for glyph in glyphs:
        mark = _AS_MARK.get(glyph.text, glyph.text)
        if _MARKS.fullmatch(mark):
            middle = (glyph.ink[0] + glyph.ink[2]) / 2 - glyph.x + glyph.left
            middle = middle if abs(glyph.angle) < 10 else glyph.left + glyph.width / 2
            near = letters[bisect.bisect(lefts, middle - 2 * glyph.size) : bisect.bisect(lefts, middle)]
            under = [
                each
                for each in near
                if middle < each.right and abs(each.base - glyph.base) < each.size / 2 and each.text not in _AS_MARK
            ]
            if under:
                under[-1].text = unicodedata.normalize("NFC", under[-1].text.replace("ı", "i") + mark)
                continue
        kept.append(glyph)
    return kept


def mend_leftward_ligatures(glyphs: list[Glyph]) -> None:
    """pdfium reverses a glyph's letters with the rest of the line, but not always. Unicode lists the usual ones."""
    for glyph in glyphs:
        if len(glyph.text) > 1 and has_leftward(glyph.text):
            usual, usual_in_reverse = glyph.text in _LIGATURES, glyph.text[::-1] in _LIGATURES
            if usual_in_reverse if usual != usual_in_reverse else glyph.is_ligature:
                glyph.text = glyph.text[::-1]


def mark_raised_digits(word: list[Glyph]) -> None:
    """So that a footnote's mark, an exponent or raised cents do not become part of a number."""
    size = max(glyph.size for glyph in word)
    base = statistics.median_low(glyph.base for glyph in word if glyph.size > 0.9 * size)
    for glyph in word:
        rise = (glyph.base - base) / size
        if abs(rise) > (0.1 if glyph.size <= 0.9 * size else 0.25):
            glyph.text = glyph.text.translate(_RAISED if rise > 0 else _LOWERED)


def has_leftward(text: str) -> bool:
    return bool(_LEFTWARD.search(text))


def runs_leftward(text: str) -> bool:
    return 2 * len(_LEFTWARD.findall(text)) > sum(map(str.isalpha, text))


def in_written_order(pieces: list[str], leftward: bool) -> str:
    """From glyphs and spaces as they stand from left to right. Numbers and Latin words run rightward in any line."""
    kinds = "".join(_DIRECTIONS.get(unicodedata.bidirectional(piece[0]), " ") for piece in pieces)
    if "R" not in kinds:
        return "".join(pieces)
    for run in re.finditer(".+" if leftward else "R([^L]*R)?", kinds):
        for inner in _RIGHTWARD_RUN.finditer(kinds, *run.span()):
            pieces[slice(*inner.span())] = pieces[slice(*inner.span())][::-1]
        pieces[slice(*run.span())] = pieces[slice(*run.span())][::-1]
    # Some files name a mirrored bracket by its look and some by its meaning, so only its place tells which it is.
    text = re.sub(r"(?<!\S)[)\]](?=\w)", lambda bracket: bracket[0].translate(_MIRRORED), "".join(pieces))
    return re.sub(r"(?<=\S)[(\[](?!\w)", lambda bracket: bracket[0].translate(_MIRRORED), text)
