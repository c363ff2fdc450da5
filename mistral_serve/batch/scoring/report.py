"""From verdicts to figures, which `--json` prints as they are, and to the same in words."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mistral_serve.batch.cells import as_text, fold, is_blank, printable
from mistral_serve.batch.scoring.judging import Verdict
from mistral_serve.batch.scoring.statistics import interval, lowest_threshold, sign_test

CHANCE = 0.05
CELLS_SHOWN = 50

Figures = dict[str, Any]


def score(output: Path, verdicts: list[Verdict], accuracy: float) -> Figures:
    by_field = defaultdict(list)
    for verdict in verdicts:
        by_field[verdict.field].append(verdict.right)
    figures = {
        "output": str(output),
        "right": sum(verdict.right for verdict in verdicts),
        "of": len(verdicts),
        "fields": {field: _share(sum(rights), len(rights)) for field, rights in by_field.items()},
        "wrong": [
            {name: value for name, value in vars(verdict).items() if name != "right"}
            for verdict in verdicts
            if not verdict.right
        ],
    }
    if scored := [(verdict.confidence, verdict.right) for verdict in verdicts if verdict.confidence is not None]:
        found = lowest_threshold(scored, accuracy)
        figures["threshold"] = {
            "accuracy": accuracy,
            "confidence": found and found.confidence,
            "to_check": len(verdicts) - (found.of if found else 0),
            "unchecked": found and _share(found.right, found.of),
        }
    return figures


def compare(first: list[Verdict], second: list[Verdict]) -> Figures:
    """Over the cells that both have."""
    others = {(verdict.row, fold(verdict.field)): verdict for verdict in second}
    pairs = [(one, others[key]) for one in first if (key := (one.row, fold(one.field))) in others]
    by_field, by_row = defaultdict(list), Counter[str]()
    for one, other in pairs:
        by_field[one.field].append(one.right - other.right)
        by_row[one.row] += one.right - other.right
    return {
        # By rows, since a row's cells stand and fall together.
        "rows": _split(list(by_row.values())),
        "fields": {field: _split(leads) for field, leads in by_field.items()},
        "differences": [
            {"row": one.row, "field": one.field, "first": one.given, "second": other.given, "known": one.known}
            | {"right": "first" if one.right else "second" if other.right else "neither"}
            for one, other in pairs
            if one.right != other.right or (not one.right and as_text(one.given) != as_text(other.given))
        ],
    }


def in_words(figures: Figures) -> Iterator[str]:
    if "second" not in figures:
        yield from _one_in_words(figures)
        wrong = [
            [cell["row"], cell["field"], cell["failure"] or _shown(cell["given"]), _shown(cell["known"])]
            + ["" if cell["confidence"] is None else f"{cell['confidence']:.3f}"] * ("threshold" in figures)
            for cell in figures["wrong"]
        ]
        yield from _cells(["row", "field", "given", "known", *["confidence"] * ("threshold" in figures)], wrong)
        if any(is_blank(cell["known"]) and not cell["failure"] for cell in figures["wrong"]):
            yield "An empty cell of the truth says that there is no value. If it is only unknown, give --skip-empty."
        return
    yield from [*_one_in_words(figures), "", *_one_in_words(figures["second"]), ""]
    comparison, names = figures["comparison"], [figures["output"], figures["second"]["output"]]
    fields = [[name, each["first"], each["second"], f"{each['p']:.2g}"] for name, each in comparison["fields"].items()]
    yield from _table(["field", *(f"only {name} right" for name in names), "p"], fields)
    cells = [
        [cell["row"], cell["field"], *(_shown(cell[name]) for name in ("first", "second", "known"))]
        for cell in comparison["differences"]
    ]
    yield from _cells(["row", "field", *names, "known"], cells)
    rows = comparison["rows"]
    verdict = "more than chance" if rows["more_than_chance"] else "no more than chance might give"
    yield ""
    yield f"{names[0]} is better in {rows['first']:,} rows and {names[1]} in {rows['second']:,}."
    yield f"That is {verdict} (p = {rows['p']:.2g})."


def _share(right: int, of: int) -> Figures:
    return {"right": right, "of": of, "interval": interval(right, of)}


def _split(leads: list[int]) -> Figures:
    wins, losses = sum(lead > 0 for lead in leads), sum(lead < 0 for lead in leads)
    return {"first": wins, "second": losses, "p": (p := sign_test(wins, losses)), "more_than_chance": p < CHANCE}


def _one_in_words(figures: Figures) -> Iterator[str]:
    def share(each: Figures) -> list[str]:
        low, high = each["interval"]
        return [f"{each['right']:,} of {each['of']:,}", f"{each['right'] / each['of']:.0%}", f"{low:.0%} to {high:.0%}"]

    yield f"{figures['output']}: {figures['right']:,} of {figures['of']:,} values are right."
    fields = [[name, *share(each)] for name, each in figures["fields"].items()]
    yield from _table(["field", "right", "share", "95% interval"], fields)
    if threshold := figures.get("threshold"):
        wanted = f"{threshold['accuracy'] * 100:g}%"
        if not threshold["unchecked"]:
            yield f"No threshold of confidence reaches {wanted}, so all {figures['of']:,} cells are to check."
            return
        right, _, bounds = share(threshold["unchecked"])
        least = math.floor(threshold["confidence"] * 10**6 + 1e-6) / 10**6  # rounded up, it would take in one more
        count = f"{threshold['to_check']:,} of {figures['of']:,}"
        yield f"For {wanted}, check the cells below a confidence of {least:g}: {count}."
        yield f"Of the others, {right} are right ({bounds})."


def _cells(header: list[str], rows: list[list[Any]]) -> Iterator[str]:
    if rows:
        yield from ["", *_table(header, rows[:CELLS_SHOWN])]
    if rows[CELLS_SHOWN:]:
        yield f"There are {len(rows) - CELLS_SHOWN:,} more, which --json lists."


def _table(header: list[str], rows: list[list[Any]]) -> Iterator[str]:
    lines = [[printable(str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _shown(value: Any) -> str:
    text = "(empty)" if is_blank(value) else as_text(value)
    return text if len(text) <= 60 else text[:59] + "…"
