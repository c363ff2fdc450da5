"""From a table or a folder of documents to a table, resumably. `job.run` is the whole story; begin there."""

from mistral_serve.batch.arguments import Job
from mistral_serve.batch.engine import Engine, run_on
from mistral_serve.batch.job import run

__all__ = ["Engine", "Job", "run", "run_on"]
