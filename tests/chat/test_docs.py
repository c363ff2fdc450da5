"""The examples of docs/structured-output.md run as they are written."""

import contextlib
import re
from pathlib import Path

import pytest

import mistral_serve

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "structured-output.md").read_text(encoding="utf-8")
RECEIPT, TOOLS = re.findall(r"(?s)```python\n(.*?)```", PAGE)


@pytest.fixture
def run(demo_llm, monkeypatch, capsys):
    def run(code):
        monkeypatch.setattr(mistral_serve, "LLM", lambda: contextlib.nullcontext(demo_llm))  # it is loaded already
        exec(code, {"__file__": str(ROOT / "examples" / "receipt.py")})
        return capsys.readouterr().out

    return run


def test_the_receipt_gives_the_record_that_the_page_shows(run):
    assert (ROOT / "examples" / "receipt.py").read_text(encoding="utf-8").endswith(RECEIPT)
    assert f"python examples/receipt.py\n{run(RECEIPT)}```" in PAGE


def test_the_tool_is_called(run):
    assert re.match(r'read_thermometer {"room": ?"(hall|kitchen)"}\n.', run(TOOLS))
