"""OUTPUT as Parquet, with a type for each column."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from mistral_serve.batch.cells import as_text
from mistral_serve.batch.readers.parquet import BATCH_ROWS, ParquetTable
from mistral_serve.batch.writers.columns import Cells
from mistral_serve.batch.writers.result import Result

_ARROW_TYPES = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}


def write_parquet(path: Path, result: Result) -> None:
    table = result.table
    # A Parquet file's own columns are copied as they are, since Python's values have fewer types than Arrow's.
    source = table if isinstance(table, ParquetTable) and not (result.kept and result.kept.rows) else None
    rows = (lambda: map(result.added.cells, result.answers())) if source else result.rows
    added = {name: column.type for name, column in result.added.columns.items()}
    declared = added if source else dict.fromkeys(result.headers()) | added
    types = _arrow_types(declared, rows)
    schema = source.schema if source else pa.schema([])
    for name, kind in types.items():
        schema = schema.append(pa.field(as_text(name), kind))

    with path.open("wb") as file, pq.ParquetWriter(file, schema) as writer:
        stream = rows()
        pieces = _beside(source.batches(), stream) if source else (([], chunk) for chunk in _chunks(stream))
        for copied, chunk in pieces:
            arrays = [_array(chunk, name, kind) for name, kind in types.items()]
            writer.write_batch(pa.record_batch([*copied, *arrays], schema=schema))


def _beside(batches: Iterable[pa.RecordBatch], rows: Iterator[Cells]) -> Iterator[tuple[list[pa.Array], list[Cells]]]:
    for batch in filter(len, batches):
        chunk = list(islice(rows, len(batch)))
        if not chunk:
            return
        yield batch[: len(chunk)].columns, chunk


def _chunks(rows: Iterator[Cells]) -> Iterator[list[Cells]]:
    while chunk := list(islice(rows, BATCH_ROWS)):
        yield chunk


def _array(chunk: list[Cells], name: str, kind: pa.DataType) -> pa.Array:
    values = [row.get(name) for row in chunk]
    if kind == pa.string():
        values = [None if value is None else as_text(value) for value in values]
    return pa.array(values, kind)


def _arrow_types(declared: dict[str, str | None], rows: Callable[[], Iterator[Cells]]) -> dict[str, pa.DataType]:
    """For each column, a type that holds all of its values. JSON has no such promise, so the last resort is text."""
    unfit = (pa.ArrowException, OverflowError, ValueError)
    types = {name: _ARROW_TYPES.get(kind or "", pa.null()) for name, kind in declared.items()}
    for row in rows():
        for name, value in row.items():
            if value is not None and types[name] != pa.string():
                try:
                    both = [pa.schema([("", kind)]) for kind in (types[name], pa.scalar(value).type)]
                    types[name] = pa.unify_schemas(both, promote_options="permissive").field(0).type
                except unfit:
                    types[name] = pa.string()
    # A common type may still not do: a double holds no 64-bit id, and Parquet no `{}`.
    for chunk in _chunks(rows()):
        for name, kind in types.items():
            try:
                if kind != pa.string():
                    pq.write_table(pa.table({"": _array(chunk, name, kind)}), pa.MockOutputStream())
            except unfit:
                types[name] = pa.string()
    return {name: pa.string() if kind == pa.null() else kind for name, kind in types.items()}
