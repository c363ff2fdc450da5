"""Parquet, a batch of rows at a time."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.readers.table import Row, Table
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import Settings

BATCH_ROWS = 256  # read and written at a time


class ParquetTable(Table):
    def __init__(self, job: Job, settings: Settings) -> None:
        super().__init__(job, settings)
        with self._reading(pa.ArrowException), self.path.open("rb") as file:
            self.schema = pq.read_schema(file)
        self.columns = self.schema.names
        if len(set(self.columns)) < len(self.columns):
            raise InvalidRequest("INPUT", f"two columns of {self.path} have the same name; rename one")

    def batches(self) -> Iterator[pa.RecordBatch]:
        with self._reading(pa.ArrowException), self.path.open("rb") as file:
            # Unbuffered, it would read a whole row group at once, which may be the whole file.
            yield from pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(BATCH_ROWS)

    def rows(self) -> Iterator[Row]:
        for batch in self.batches():
            # Python's times end at microseconds.
            columns = [c.cast(pa.string()) if getattr(c.type, "unit", None) == "ns" else c for c in batch.columns]
            yield from map(Row, pa.record_batch(columns, self.columns).to_pylist())
