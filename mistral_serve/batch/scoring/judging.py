"""A verdict for each cell that the truth covers."""

import contextlib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from mistral_serve.batch.cells import as_text, fold, is_blank, printable
from mistral_serve.batch.scoring.tables import Rows, answer_in, name_of, notes_in
from mistral_serve.batch.values import Ambiguous, printed, same, structured
from mistral_serve.batch.writers.columns import CORRECTED_CELLS, OWN_COLUMNS, Cells
from mistral_serve.documents.notation import Notation, notation_of
from mistral_serve.errors import InvalidRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Verdict:
    row: str
    field: str  # as OUTPUT spells it
    given: Any
    known: Any
    right: bool
    confidence: float | None = None
    failure: str | None = None  # why the row has no answer


@dataclass(frozen=True)
class Rules:
    key: str | None = None
    notation: Notation | None = None  # of the truth, if it was named
    skip_empty: bool = False


def judge(output: Rows, truth: Rows, rules: Rules) -> list[Verdict]:
    keys = _keys(output, truth, rules.key)
    answers = {id(row): answer_in(row) for row in output.rows}
    in_answers = {name for answer in answers.values() for name in answer}
    fields = _fields(output, truth, keys, in_answers)
    shown = {name: notation_of(filter(None, _printed(truth, name))) for name in fields}
    everywhere = frozenset[str]().union(*shown.values())
    find, verdicts = _finder(output, list(keys.values())), []
    for name, known in _by_name(truth, list(keys)).items():
        row, label = find(name), printable(", ".join(filter(None, name)))
        failure = "the row is missing" if row is None else None if is_blank(_of_job(row, "error")) else "the row failed"
        for column, field in fields.items():
            if column not in known or (rules.skip_empty and is_blank(known[column])):
                continue
            if row is None or failure:
                verdicts.append(Verdict(label, field, None, known[column], False, failure=failure))
                continue
            given = answers[id(row)].get(field) if field in in_answers and answers[id(row)] else _of_job(row, field)
            ours, theirs = (_unquoted(each) if field == "generated_text" else each for each in (given, known[column]))
            try:
                right = _is_right(ours, theirs, [rules.notation or shown[column], rules.notation or everywhere])
            except Ambiguous as error:
                raise InvalidRequest(
                    "--truth",
                    f"{printable(as_text(error.args[0]))} under {column!r} for {label:.100} can be read in two ways; "
                    "say how the file is written, such as with --locale en_US or --locale de",
                ) from None
            verdicts.append(Verdict(label, field, given, known[column], right, _confidence(row, field)))
    if not verdicts:
        raise InvalidRequest("--truth", f"{truth.path} has no values")
    if all(verdict.failure == "the row is missing" for verdict in verdicts):
        log.warning("No row of %s has a name that is in %s; --key chooses the column.", output.path, truth.path)
    return verdicts


def _unquoted(answer: Any) -> Any:
    """Under a schema for one string, such as a category, the whole answer is in JSON's quotes."""
    if isinstance(answer, str) and answer.lstrip().startswith('"'):
        with contextlib.suppress(ValueError):
            return json.loads(answer)
    return answer


def _is_right(given: Any, known: Any, notations: list[Notation]) -> bool:
    """By the first of the notations that settles it."""
    try:
        return same(given, known, notations[0])
    except Ambiguous:
        if not notations[1:]:
            raise
        return _is_right(given, known, notations[1:])


def _printed(truth: Rows, column: str) -> Iterator[Any]:
    def within(value: Any) -> Iterator[Any]:
        if isinstance(value, list | dict):
            for each in value.values() if isinstance(value, dict) else value:
                yield from within(each)
        else:
            yield printed(value)

    return within([structured(row.get(column)) for row in truth.rows])


def _keys(output: Rows, truth: Rows, named: str | None) -> dict[str, str]:
    """The columns that name a row: as the truth spells them, and as OUTPUT does."""
    if named is not None:
        theirs, ours = truth.column(named), output.column(named)
        if theirs is None or ours is None:
            lacking = truth if theirs is None else output
            raise InvalidRequest("--key", f"{lacking.path} has no column {named!r}, only {_listed(lacking.columns)}")
    else:
        theirs = truth.naming_column if truth.is_a_jobs else truth.columns[0]
        ours = output.column(theirs)
        if ours not in output.given_columns and (named := truth.column(output.naming_column)):
            theirs, ours = named, output.naming_column  # the truth begins with a field
        ours = ours or output.naming_column  # it may call that column `file`
    page = truth.column("page")
    return {theirs: ours} | ({page: "page"} if page and output.is_paged(ours) else {})


def _fields(output: Rows, truth: Rows, keys: dict[str, str], in_answers: set[str]) -> dict[str, str]:
    """The columns to score: as the truth spells them, and as OUTPUT does."""

    def is_a_field(name: str) -> bool:
        if name in in_answers or f"{name}_confidence" in output.columns:
            return name not in keys.values()
        stem = re.sub("_(confidence|source)$", "", name)
        own = [*keys.values(), *OWN_COLUMNS, "confidence", "reasoning", CORRECTED_CELLS, *output.given_columns]
        if name in own or (stem != name and stem in output.columns):
            return False
        # One that the model never filled is a field. One that only a person did is a column of their own.
        return not in_answers or all(is_blank(_of_job(row, name)) for row in output.rows)

    ours = {name: output.column(name) for name in truth.columns if name not in keys}
    fields = {name: field for name, field in ours.items() if field is not None and is_a_field(field)}
    if not in_answers and (text := truth.column("generated_text")) and "generated_text" in output.columns:
        fields = {text: "generated_text"} if truth.is_a_jobs else {text: "generated_text", **fields}
    if not fields:
        cause = (
            f"none of its columns ({_listed(truth.columns)}) is a field of {output.path} ({_listed(output.columns)})"
        )
        raise InvalidRequest("--truth", cause)
    if (unknown := [name for name, field in ours.items() if field is None and name]) and not truth.is_a_jobs:
        log.warning("%s has no column for %s, which is not scored.", output.path, _listed(unknown))
    # `vendor` would count `vendor.name` a second time.
    return {
        name: field
        for name, field in fields.items()
        if not any(each.startswith(f"{field}.") for each in fields.values())
    }


def _by_name(truth: Rows, columns: list[str]) -> dict[tuple[str, ...], Cells]:
    rows: dict[tuple[str, ...], Cells] = {}
    for row in truth.rows:
        if not any(name := name_of(row, columns)):
            cells = printable(", ".join(as_text(value) for value in row.values() if not is_blank(value)))
            raise InvalidRequest("--truth", f"a row has nothing under {columns[0]!r}: {cells:.100}")
        if name in rows:
            raise _twice("--truth", truth, name)
        rows[name] = row
    return rows


def _finder(output: Rows, columns: list[str]) -> Callable[[tuple[str, ...]], Cells | None]:
    def loosely(name: tuple[str, ...]) -> tuple[object, ...]:
        """As a spreadsheet or a person may have spelt it: 7 for 007, and in any letter case."""
        return tuple(
            Decimal(each) if re.fullmatch(r"\d+(\.0+)?", each) else fold(each).replace("\\", "/") for each in name
        )

    exact, loose = defaultdict(list), defaultdict(list)
    for row in output.rows:
        exact[name := name_of(row, columns)].append(row)
        loose[loosely(name)].append(row)

    def find(name: tuple[str, ...]) -> Cells | None:
        found = exact.get(name) or loose.get(loosely(name), [])
        if found[1:]:
            raise _twice("OUTPUT", output, name)
        return found[0] if found else None

    return find


def _twice(role: str, rows: Rows, name: tuple[str, ...]) -> InvalidRequest:
    cause = f"{rows.path} has several rows named {printable(', '.join(name)):.100}"
    return InvalidRequest(role, f"{cause}; give --key a column that tells them apart")


def _of_job(row: Cells, column: str) -> Any:
    """What the job gave, also where a person has corrected it."""
    return notes_in(row).get(column, {}).get("was", row.get(column))


def _confidence(row: Cells, field: str) -> float | None:
    score = notes_in(row).get(field, {}).get("confidence", row.get(f"{field}_confidence"))
    try:
        return None if is_blank(score) else float(as_text(score).replace(",", "."))
    except ValueError:  # a person typed over it
        return None


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:20])
