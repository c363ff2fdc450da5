"""From a row that is being written to the journal's record of it."""

from mistral_serve.batch.corrections.stored import Record, TypedRow
from mistral_serve.batch.row_identity import RowId, noted
from mistral_serve.batch.writers.result import Result, Shown


def record_of(identity: RowId, row: Shown, result: Result, has_sheets: bool) -> Record:
    typed = row.kept.model_copy(update={"id": identity}) if row.kept else TypedRow(id=identity)
    errors = {name: cell.error for name, cell in row.given.in_sheet.items() if cell.error and has_sheets}
    cells = row.cells | {name: row.of_job.get(name) for name in typed.cells} | errors
    texts = {name: noted(cells.get(name)) for name in result.job_columns}
    answer = {name: texts.pop(name) for name in ["generated_text", *result.added.fields]}
    items = {
        title: [{name: noted(value) for name, value in item.items()} for item in result.items_of_job(title, row)]
        for title in (result.lists if has_sheets else ())
    }
    return Record(wrote=typed, answer=answer, around=texts, items=items)
