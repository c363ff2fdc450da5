"""The real command: its exit status, and a SIGKILL."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from mistral_serve.entrypoints.cli import main
from tests.batch.commands import TOKENS, command, expected_answers, started
from tests.batch.files import column, journaled_rows, read_csv, wait_until, write_prompts
from tests.support.sharing import engine_flags, lending


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("gone.csv out.csv", "INPUT: there is no file or folder gone.csv"),
        ("in.jsonl out.txt", "OUTPUT: the name must end in .jsonl, .csv, .parquet or .xlsx"),
        ("in.jsonl gone/out.csv", "OUTPUT: there is no folder gone"),
        ("in.jsonl out.csv --json-schema clash.json", "--json-schema: the field 'prompt' clashes"),
        ("in.jsonl out.csv --max-tokens 0", "--max-tokens: input should be greater than or equal to 1"),
        ("in.jsonl out.csv --json-schema fenced.json", "--json-schema: not valid JSON (it is in a Markdown code fence"),
        ("in.jsonl out.csv --confidence", "--confidence: it scores the fields of a schema"),
        ("in.jsonl out.csv --json-schema own.json --confidence", "--json-schema: the field 'confidence' clashes"),
        ("in.jsonl out.csv --per-page", "--per-page: it is for a folder or a document, and in.jsonl is not one"),
        ("in.jsonl out.csv --recursive", "--recursive: it is for a folder"),
        ("in.jsonl out.csv --sheet March", "--sheet: it is for a workbook"),
        ("in.jsonl out.csv --encoding klingon", "--encoding: klingon is not known"),
        ("in.jsonl out.csv --limit 0", "--limit: it must be 1 or more"),
        ("in.jsonl out.csv --workers 2", "--workers: it must be 1 or more, and goes with --ray"),
    ],
)
def test_a_mistake_is_refused_before_the_model_is_looked_for(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    write_prompts(tmp_path / "in.jsonl", ["Hi"])
    (tmp_path / "clash.json").write_text(json.dumps({"properties": {"prompt": {}}}))
    (tmp_path / "own.json").write_text(json.dumps({"properties": {"confidence": {}}}))
    (tmp_path / "fenced.json").write_text("Here is the schema:\n\n```json\n{}\n```\n")

    assert main(["batch", *arguments.split(), "--model", "./no-such-model"]) == 1
    assert f"error: {cause}" in capsys.readouterr().err


def test_a_failed_row_gives_status_1_and_a_summary_on_stderr(miniature_llm, tmp_path, capsys):
    write_prompts(tmp_path / "in.jsonl", ["Hi", ""])
    arguments = [tmp_path / "in.jsonl", tmp_path / "out.jsonl", "--max-tokens", TOKENS, "--temperature", 0]

    with mock.patch.dict(os.environ), lending(miniature_llm):
        status = main(["batch", *map(str, arguments), *engine_flags(miniature_llm)])

    out, err = capsys.readouterr()
    assert (status, out) == (1, "")
    assert "1 answered, 0 kept from earlier runs, 1 failed" in err
    assert column(tmp_path / "out.jsonl") == [*expected_answers(miniature_llm, ["Hi"]), None]


def test_a_csv_job_imports_no_other_formats_library(tmp_path):
    """Its one row is empty, so no model loads."""
    (tmp_path / "in.csv").write_text("id,prompt\n1,\n")
    code = (
        "import sys; from mistral_serve.entrypoints.cli import main; main(['batch', 'in.csv', 'out.csv']); "
        "print(*{'pyarrow', 'openpyxl', 'xlsxwriter', 'torch'} & set(sys.modules))"
    )

    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)

    assert done.stdout.split() == []
    assert read_csv(tmp_path / "out.csv")[1] == ["1", "", "", "", "prompt: the cell is empty"]


@pytest.mark.slow  # test_resume.py cuts a journal anywhere, in this process
def test_after_a_sigkill_the_same_command_carries_on(miniature, miniature_llm, tmp_path):
    prompts, output = [f"Question {number}" for number in range(40)], tmp_path / "out.jsonl"
    write_prompts(tmp_path / "in.jsonl", [*prompts, ""])
    arguments = command(miniature, "in.jsonl", "out.jsonl")

    with started(arguments, tmp_path) as process:
        wait_until(lambda: len(journaled_rows(output)) >= 5, process)
        process.kill()
    done = len(journaled_rows(output))
    assert done < len(prompts)
    assert not output.exists()
    rerun = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, timeout=400)

    assert (rerun.returncode, rerun.stdout) == (1, ""), rerun.stderr
    assert f"{len(prompts) - done} answered, {done} kept from earlier runs, 1 failed" in rerun.stderr
    assert "rows/s, 00:00 left" in rerun.stderr
    assert sorted(journaled_rows(output)) == list(range(1, len(prompts) + 1))
    assert column(output) == [*expected_answers(miniature_llm, prompts), None]
