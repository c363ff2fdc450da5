"""`mistral-serve serve`, as a process."""

import argparse
import os
import signal
import socket
import ssl
import subprocess
import sys

import pytest
import trustme

from mistral_serve import Settings, SetupError
from mistral_serve.entrypoints.cli import serve
from mistral_serve.entrypoints.http import server
from tests.http.helpers import CHAT, PATIENCE, SHORT, events, http_client


@pytest.fixture
def parse(monkeypatch):
    """Makes the command's arguments. What the command changes in this process is undone afterwards."""
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser.add_subparsers().add_parser("serve"))
    monkeypatch.delenv("PORT", raising=False)
    handler = signal.getsignal(signal.SIGTERM)
    yield lambda *flags: parser.parse_args(["serve", "--model", "./no-such-folder", *flags])
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def authority(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "certificate.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    authority.private_key_pem.write_to_path(tmp_path / "other-key.pem")
    return authority


def test_it_serves_https_with_a_key_and_lets_a_stream_finish_after_sigterm(miniature, authority, tmp_path):
    command = [sys.executable, "-m", "mistral_serve", "serve", "--model", miniature, "--port", "0"]
    command += ["--kv-cache-tokens", "512", "--tls-certificate", "certificate.pem", "--tls-key", "key.pem"]
    environment = os.environ | {"MISTRAL_SERVE_API_KEY": "sesame"}
    trust = ssl.create_default_context()
    authority.configure_trust(trust)

    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving ")).split()[-1]
            assert url.startswith("https://127.0.0.1:")
            with http_client(url, verify=trust) as http:
                assert http.get("/health").status_code == 200
                assert http.post(CHAT, json=SHORT).status_code == 401
                body = SHORT | {"max_tokens": 200, "stream": True, "stream_options": {"include_usage": True}}
                with http.stream("POST", CHAT, json=body, headers={"Authorization": "Bearer sesame"}) as stream:
                    process.send_signal(signal.SIGTERM)
                    stream.read()
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
        log = process.stderr.read()

    *_, last, done = events(stream)
    assert (last["usage"]["completion_tokens"], done) == (200, "[DONE]")
    assert [line.split()[3] for line in log.splitlines() if line.startswith("127.0.0.1 ")] == ["200", "401", "200"]
    assert "sesame" not in log
    assert [line.split()[0] for line in log.splitlines() if line[0].isalpha()] == ["Draining:", "Stopped"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--port", "TAKEN"], "already in use"),
        (["--port", "70000"], "0-65535"),
        (["--tls-key", "key.pem"], "needs --tls-certificate"),
        (["--tls-certificate", "missing.pem"], "No such file"),
        (["--tls-certificate", "certificate.pem", "--tls-key", "other-key.pem"], "matching pair"),
        (["--port", "0", "--api-key", ""], "blank"),
        (["--port", "0", "--keys-file", "missing.json"], "does not exist"),
        (["--port", "0", "--keys-file", "key.pem", "--api-key", "sesame"], "damaged"),
        (["--port", "0", "--keys-file", ""], "keys_file"),
        (["--port", "0", "--api-key", "", "--behind-gateway"], "blank"),
    ],
)
def test_a_mistake_is_found_before_the_model_is_looked_for(parse, authority, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [str(taken.getsockname()[1]) if flag == "TAKEN" else flag for flag in flags]
        with pytest.raises(SetupError, match=cause):
            serve.run(parse(*flags))


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("MISTRAL_SERVE_API_KEY", "", "set but empty"),
        ("mistral_serve_api_key", "", "set but empty"),
        ("MISTRAL_SERVE_KEYS_FILE", "", "set but empty"),
        ("MISTRAL_SERVE_API_KEY", "\n", "blank"),
        ("PORT", "tcp://10.0.0.1:80", "PORT must be a number"),
        ("MISTRAL_SERVE_ALLOWED_ORIGINS", "app.example.com", "'app.example.com' is no origin"),
    ],
)
def test_a_bad_variable_stops_the_server_before_the_model_is_looked_for(parse, monkeypatch, name, value, cause):
    monkeypatch.setenv("PORT", "0")
    monkeypatch.setenv(name, value)

    with pytest.raises(SetupError, match=cause):
        serve.run(parse())


def test_an_empty_key_troubles_only_a_server_that_has_no_other(monkeypatch):
    monkeypatch.setenv("MISTRAL_SERVE_API_KEY", "")

    assert Settings.parse({}).api_key is None
    server.check_key(Settings(api_key="sesame"), "0.0.0.0")


@pytest.mark.parametrize(
    ("flags", "variable", "port"),
    [([], "", 8000), ([], "80", 80), (["--port", "0"], "80", 0), (["serve"], "", 8080), (["serve"], "80", 80)],
)
def test_the_port_is_the_flag_or_the_variable_or_the_usual_one(parse, monkeypatch, flags, variable, port):
    monkeypatch.setenv("PORT", variable)

    assert serve.choose_port(parse(*flags)) == port


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.168.1.5"])
def test_beyond_loopback_it_needs_a_key_or_a_gateway(address):
    with pytest.raises(SetupError, match="set MISTRAL_SERVE_API_KEY"):
        server.check_key(Settings(), address)

    server.check_key(Settings(api_key="sesame"), address)
    server.check_key(Settings(behind_gateway=True), address)
    server.check_key(Settings(), "::1")
