import pytest

from mistral_serve.entrypoints.batch import Job, run_on
from tests.batch.files import OPTIONS


@pytest.fixture
def batch(miniature_llm, tmp_path):
    """Runs a job in this process. Files are named within `tmp_path`."""

    def run(input, output="out.jsonl", *, prompt=None, system=None, limit=None, llm=miniature_llm, **options):
        return run_on(Job(tmp_path / input, tmp_path / output, prompt, system, OPTIONS | options, limit), llm)

    return run


@pytest.fixture(scope="session")
def answer(miniature_llm):
    """The oracle: what the Python API says to the same question, asked alone."""

    def ask(*content, before=(), **options):
        messages = [*before, {"role": "user", "content": list(content)}]
        return miniature_llm.chat(messages, **OPTIONS | options).text

    return ask
