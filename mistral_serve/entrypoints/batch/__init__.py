"""From a table or a folder of images to a table, resumably. `job.run` is the whole story; begin there."""

from mistral_serve.entrypoints.batch.job import Job, run, run_on

__all__ = ["Job", "run", "run_on"]
