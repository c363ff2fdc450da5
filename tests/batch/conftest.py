import pytest

from mistral_serve.batch import Job, run_on
from tests.batch.files import OPTIONS


@pytest.fixture
def batch(miniature_llm, tmp_path):
    """Runs a job in this process. Files are named within `tmp_path`."""

    def run(input, output="out.jsonl", *, llm=miniature_llm, **arguments):
        of_job = {name: arguments.pop(name) for name in arguments.keys() & Job.__dataclass_fields__}
        return run_on(Job(tmp_path / input, tmp_path / output, options=OPTIONS | arguments, **of_job), llm)

    return run


@pytest.fixture(scope="session")
def answer(miniature_llm):
    """The oracle: what the Python API says to the same question, asked alone."""

    def ask(*content, before=(), **options):
        messages = [*before, {"role": "user", "content": list(content)}]
        return miniature_llm.chat(messages, **OPTIONS | options).text

    return ask
