"""One or two OUTPUTs and the truth, to figures."""

from pathlib import Path

from babel import Locale, UnknownLocaleError

from mistral_serve.batch.corrections.keeper import is_editable
from mistral_serve.batch.journal import is_edited_since
from mistral_serve.batch.scoring.judging import Rules, judge
from mistral_serve.batch.scoring.report import Figures, compare, score
from mistral_serve.batch.scoring.tables import Rows, read_rows, read_truth, whole_answer_in
from mistral_serve.batch.writers.columns import OWN_COLUMNS
from mistral_serve.documents.notation import notation_in
from mistral_serve.errors import InvalidRequest


def evaluate(
    outputs: list[Path],
    truth: Path,
    *,
    key: str | None = None,
    accuracy: float = 0.95,
    locale: str | None = None,
    skip_empty: bool = False,
    sheet: str | None = None,
    encoding: str | None = None,
) -> Figures:
    if not 0 < accuracy <= 1:
        raise InvalidRequest("--accuracy", "it must be above 0 and at most 1, such as 0.99")
    try:
        notation = notation_in(Locale.parse(locale.replace("-", "_"))) if locale else None
    except (UnknownLocaleError, ValueError):
        raise InvalidRequest("--locale", f"{locale} is not known; try en_US, en_GB or de") from None
    tables = [read_rows(path, "OUTPUT", OWN_COLUMNS) for path in outputs]
    for table in tables:
        _require_the_models_answers(table)
    known = read_truth(truth, [*filter(None, [key, *tables[0].columns])], sheet, encoding)
    verdicts = [judge(table, known, Rules(key, notation, skip_empty)) for table in tables]
    first, *second = (score(path, each, accuracy) for path, each in zip(outputs, verdicts, strict=True))
    return first | ({"second": second[0], "comparison": compare(*verdicts)} if second else {})


def _require_the_models_answers(output: Rows) -> None:
    """A field that was corrected is still in the JSON. A plain answer is gone from OUTPUT until a run notes it."""
    is_plain = not any(isinstance(whole_answer_in(row), list | dict) for row in output.rows)
    if is_plain and is_editable(output.path) and is_edited_since(output.path):
        raise InvalidRequest(
            "OUTPUT",
            f"{output.path} was saved since the job wrote it, so your corrections would pass for the model's answers; "
            "run the same batch command again first",
        )
