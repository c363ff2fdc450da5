"""From a table or a folder of documents to a table, resumably. `job.run` is the whole story; begin there."""

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.job import run, run_on

__all__ = ["Job", "run", "run_on"]
