import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from mistral_serve.documents.data_urls import data_url
from mistral_serve.entrypoints.cli import main
from testbed import documents, pictures, scripted
from tests.documents.host import hosting
from tests.support.sharing import engine_flags, lending

SHORT = ("--max-tokens", 6, "--temperature", 0)


def expected(llm, *messages):
    return llm.chat(messages, max_tokens=6, temperature=0).text + "\n"


@pytest.mark.slow
def test_the_readmes_first_command_reads_the_sign_with_no_noise():
    arguments = ["ask", "What does the sign say?", "--image", "examples/sign.png", "--model", "demo"]
    done = subprocess.run(
        [sys.executable, "-m", "mistral_serve", *arguments, "--max-tokens", "20", "--temperature", "0"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    assert "welcome" in done.stdout.lower()
    assert done.stdout.count("\n") == 1
    lines = [line for line in done.stderr.splitlines() if line.strip() and not re.search(r"\[\d\d:\d\d", line)]  # bars
    assert [line.split()[0] for line in lines[:-1]] == ["Loading", "Engine:", "Loaded"]
    assert "tokens/s" in lines[-1]


def test_stdout_is_the_answer_to_the_system_prompt_the_images_and_the_text(cli, miniature_llm, tmp_path):
    first, second = pictures.noise(40, 30), pictures.noise(30, 60, seed=1)
    first.save(tmp_path / "first.png")
    with hosting() as host:
        images = "--image", tmp_path / "first.png", "--image", host.serve("/second", pictures.encoded(second))
        status, out, err = cli("ask", "Hi", "--system", "Be brief", *images, *SHORT, "--allow-private-image-hosts")
        assert len(host.requests) == 1
    user = {"role": "user", "content": [pictures.image_part(first), pictures.image_part(second), "Hi"]}
    assert (status, out) == (0, expected(miniature_llm, {"role": "system", "content": "Be brief"}, user))
    assert re.search(r"6 tokens, [\d.]+ tokens/s", err)
    assert "cut short by --max-tokens" in err


def test_ask_and_chat_show_the_model_every_page_of_a_pdf(cli, miniature_llm, tmp_path):
    (path := tmp_path / "bill.pdf").write_bytes(documents.strip_pdf("One", "Two"))
    content = [{"type": "document_url", "document_url": data_url(path.read_bytes())}, "Hi"]
    answer = expected(miniature_llm, {"role": "user", "content": content})
    assert cli("ask", "Hi", "--image", path, *SHORT)[1] == answer
    assert cli("chat", *SHORT, stdin=f"/image {path}\nHi\n".encode())[1] == answer


def test_thinking_goes_to_stderr(reasoner_llm, capsys):
    with mock.patch.dict(os.environ), lending(reasoner_llm):
        assert main(["ask", "Weather?", *engine_flags(reasoner_llm)]) == 0
    out, err = capsys.readouterr()
    assert out == f"{scripted.ANSWER}\n"
    assert f"\n{scripted.THOUGHT}\n[" in err


def test_a_prompt_from_stdin_as_windows_saves_it(cli, miniature_llm):
    _, out, _ = cli("ask", "-", *SHORT, stdin="\ufeffCafé\r\nmenu\r\n".encode())
    assert out == expected(miniature_llm, {"role": "user", "content": "Café\nmenu"})


def test_an_answer_of_one_token_has_no_speed(cli):
    assert "[1 token;" in cli("ask", "Hi", "--max-tokens", 1)[2]


def test_the_answer_fits_a_schema_file(cli, tmp_path):
    (tmp_path / "schema.json").write_text('{"enum": [{"city": "Köln"}]}', encoding="utf-8-sig")
    assert json.loads(cli("ask", "Where?", "--json-schema", tmp_path / "schema.json")[1]) == {"city": "Köln"}
    status, _, err = cli("ask", "Where?", "--json-schema", tmp_path / "schema.json", "--max-tokens", "2")
    assert (status, "error: --max-tokens: the JSON was cut off" in err) == (1, True)


def test_a_file_gets_every_letter_whatever_the_locale(cli, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"const": "Łódź"}))
    with (tmp_path / "out.txt").open("w", encoding="cp1252") as file, contextlib.redirect_stdout(file):
        cli("ask", "Where?", "--json-schema", tmp_path / "schema.json")
    assert (tmp_path / "out.txt").read_bytes() == '"Łódź"\n'.encode()


def test_a_terminal_gets_no_control_characters_and_a_pipe_gets_all(cli, tmp_path, monkeypatch):
    (tmp_path / "schema.json").write_text(json.dumps({"const": "a\x9b2Jb"}))
    assert cli("ask", "Hi", "--json-schema", tmp_path / "schema.json")[1] == '"a\x9b2Jb"\n'
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli("ask", "Hi", "--json-schema", tmp_path / "schema.json")[1] == '"a2Jb"\n'


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ask", " "], "prompt: it is empty"),
        (["ask", "-"], "prompt: stdin is not UTF-8"),
        (["ask", "Hi", "--image", "nothing.png"], "--image: cannot read nothing.png: No such file"),
        (["ask", "Hi", "--image", "good.png", "--image", "cut.png"], "--image 2: the image is cut off"),
        (["ask", "Hi", "--image", "cut.pdf"], "--image: the PDF is cut off"),
        (["ask", "Hi", "--image", "locked.pdf"], "--image: the PDF is protected by a password"),
        (["ask", "Hi", "--image", "two.pdf", "--max-pages", "1"], "--image: the file has 2 pages"),
        (["ask", "Hi", "--image", "list.json"], "--image: not an image"),
        (["ask", "Hi", *["--image", "good.png"] * 2, "--max-images", "1"], "--image 2: that makes 2 images"),
        (["ask", "Hi", "--temperature", "-1"], "--temperature: "),
        (["ask", "Hi", "--temperature", "nan"], "--temperature: "),
        (["ask", "Hi", "--max-tokens", "0"], "--max-tokens: "),
        (["ask", "Hi", "--json-schema", "nothing.json"], "--json-schema: cannot read"),
        (["ask", "Hi", "--json-schema", "list.json"], "--json-schema: "),
        (["ask", "Hi", "--json-schema", "typo.json"], "--json-schema: cannot be enforced"),
        (["ask", "Hi", "--kv-cache-tokens", "many"], "kv_cache_tokens: "),
        (["chat", "--temperature", "-1"], "--temperature: "),
        (["chat", "--json-schema", "typo.json"], "--json-schema: cannot be enforced"),
    ],
)
def test_a_mistake_is_one_line_and_comes_before_the_model_loads(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    picture = pictures.encoded(pictures.noise(30, 30))
    files = {"good.png": picture, "cut.png": picture[:900], "list.json": b"[]", "typo.json": b'{"type": "text"}'}
    two_pages = documents.text_pdf("One", "Two")
    files |= {"two.pdf": two_pages, "cut.pdf": two_pages[:-50], "locked.pdf": documents.encrypted("One", b"key")}
    for name, content in files.items():
        Path(name).write_bytes(content)
    status, out, err = cli(*arguments, stdin=b"\xff")
    assert (status, out, err.count("\n")) == (1, "", 1)  # so it did not say that it was loading
    assert err.startswith(f"error: {message}")


def test_a_mistake_that_only_the_model_shows_names_the_flag(cli):
    status, out, err = cli("ask", "Hi", "--max-tokens", 1_000_000)
    assert (status, out) == (1, "")
    assert re.search(r"\nerror: --max-tokens: .*the prompt takes", err)


def test_the_settings_in_flags_and_variables_reach_the_model(cli, monkeypatch):
    prompt = "word " * 2000
    assert cli("ask", prompt, "--max-tokens", 1)[0] == 0
    assert "10,000 characters" in cli("ask", prompt, "--max-tokens", 1, "--max-chars-per-token", 1)[2]
    monkeypatch.setenv("MISTRAL_SERVE_MAX_PARTS", "1")
    assert "(max_parts)" in cli("ask", "Hi", "--system", "Be brief", "--max-tokens", 1)[2]
