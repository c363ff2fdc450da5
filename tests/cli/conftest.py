import contextlib
import io
import os
import sys
from unittest import mock

import pytest

from mistral_serve.entrypoints.cli import main, terminal


@pytest.fixture
def cli(request, monkeypatch, capsys):
    """Run a command in this process. It gets the shared model, since loading one takes ten seconds."""

    def run(*arguments, model="miniature_llm", stdin=b""):
        llm = model and request.getfixturevalue(model)
        monkeypatch.setattr(terminal, "load", lambda _: contextlib.nullcontext(llm or pytest.fail("it loaded a model")))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), encoding="utf-8", newline="\n"))
        capsys.readouterr()
        with mock.patch.dict(os.environ):
            return main([str(argument) for argument in arguments]), *capsys.readouterr()

    return run
