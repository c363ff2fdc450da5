import io
import os
import sys
from unittest import mock

import pytest
import tenacity

from mistral_serve.endpoint import connection
from mistral_serve.entrypoints.cli import main
from testbed.server import serving
from tests.endpoint.standins import KEY
from tests.support.sharing import variant


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in this process and in `tmp_path`, with the key in its variable and no pause between tries."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(connection, "_BACKOFF", tenacity.wait_fixed(0.005))

    def run(*arguments, key=KEY, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with mock.patch.dict(os.environ, MISTRAL_SERVE_API_KEY=key):
            return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def own_server(miniature_llm):
    with serving(variant(miniature_llm, api_key=KEY, allow_private_image_hosts=False)) as url:
        yield url
