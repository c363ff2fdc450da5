"""The docs, held to the code."""

import contextlib
import json
import re
import shlex
from pathlib import Path

import pytest

import mistral_serve
from mistral_serve import ChatRequest, Settings
from mistral_serve.entrypoints.cli import build_parser

ROOT = Path(__file__).parents[1]


def text_of(page):
    return (ROOT / "docs" / page).read_text(encoding="utf-8")


SETTINGS, OPTIONS = text_of("settings.md").split("## Options of a request")
MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_every_setting_is_listed_with_its_default():
    listed = dict(re.findall(r"^\| `(\w+)` \| ?`?(.*?)`? ?\|", SETTINGS, re.MULTILINE))
    defaults = {name: field.default for name, field in Settings.model_fields.items()}
    assert listed == {name: "" if value is None else json.dumps(value).strip('"') for name, value in defaults.items()}


def test_every_public_name_and_option_is_listed():
    assert [name for name in mistral_serve.__all__ if f"`{name}" not in text_of("python.md")] == []
    assert [name for name in ChatRequest.model_fields if f"`{name}`" not in OPTIONS] == ["messages"]


def test_every_command_that_is_shown_parses():
    blocks = re.findall(r"(?s)```sh\n(.*?)```", "".join(page.read_text(encoding="utf-8") for page in MANUAL))
    commands = re.findall(r"(?m)(?:^ *|\| |=auto )mistral-serve ([^>\n]*)", "".join(blocks).replace("\\\n", ""))

    assert len(commands) > 20
    for command in commands:
        build_parser().parse_args(shlex.split(command, comments=True))


@pytest.mark.parametrize("code", re.findall(r"(?s)```python\n(.*?)```", text_of("python.md")), ids=lambda code: "")
def test_the_python_examples_run_as_they_are_written(code, demo_llm, monkeypatch, capsys):
    monkeypatch.setattr(mistral_serve, "LLM", lambda settings: contextlib.nullcontext(demo_llm))  # it is loaded already

    exec(code, {})

    assert "Paris" in capsys.readouterr().out


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for page in MANUAL:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"
