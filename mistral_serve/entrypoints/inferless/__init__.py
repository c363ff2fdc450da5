"""What app.py is made of. Importing it needs only pydantic, which is all that Inferless's CLI has."""

from mistral_serve.entrypoints.inferless.flags import read_flags
from mistral_serve.entrypoints.inferless.replica import answer, answer_batch, start_llm

__all__ = ["answer", "answer_batch", "read_flags", "start_llm"]
