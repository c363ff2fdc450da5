"""What released versions wrote. Later releases must open it, so add to `stored/` and never edit it.

`stored/0.1.0` is that release's work on `tiny`, a Mistral3 with random weights, and `answer.json` is what it answered.
A logged model there lacks its copy of the package, its requirements and its weights, which were those in `volume`.
The folders that its MLmodel names, and that loading never reads, were renamed.

`stored/c2017e8/jobs` has batch jobs that this commit ran on `tiny`, with each way to name a file. Nothing is fetched
from their URLs.
"""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from mistral_serve import LLM, Settings
from mistral_serve.batch import Engine, Job, journal, run
from mistral_serve.checkpoint.prepared import manifest
from mistral_serve.entrypoints.cli import main
from mistral_serve.entrypoints.inferless import deploy
from mistral_serve.entrypoints.mlflow import stored
from tests.batch.files import journaled_rows
from tests.mlflow.support import loaded

STORED = Path(__file__).with_name("stored") / "0.1.0"
ANSWER = json.loads((STORED / "answer.json").read_bytes())
WRITTEN_AT_NS = 1_700_000_000 * 10**9  # a folder's fingerprint holds its files' times, which git does not keep

# Of the default model, whose fingerprint is its pinned revision.
JOURNAL_1 = (
    '{"format": "mistral-serve batch journal", "version": 1}\n'
    '{"row": 2, "key": "f88ccd9ccfda895b3051d0c8ca0e883d", "generated_text": "Japan", '
    '"finish_reason": "stop", "tokens": 3, "max_tokens": 20}\n'
    '{"row": 1, "key": "607f4cea8a3784c23b5def0b5b759645", "generated_text": "France", '
    '"finish_reason": "stop", "tokens": 3, "max_tokens": 20}\n'
)


@pytest.fixture
def files(tmp_path, monkeypatch):
    folder = shutil.copytree(STORED, tmp_path / "mistral-serve")
    for path in (folder / "tiny").iterdir():
        os.utime(path, ns=(WRITTEN_AT_NS, WRITTEN_AT_NS))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("MISTRAL_SERVE_DEVICE", "cpu")
    monkeypatch.setenv("MISTRAL_SERVE_KV_CACHE_TOKENS", "1024")
    return folder


@pytest.fixture(params=["this release", "one with newer formats"])
def any_reader(request, monkeypatch):
    if request.param != "this release":
        for module in (manifest, journal, stored, deploy):
            monkeypatch.setattr(module, "FORMAT_VERSION", module.FORMAT_VERSION + 1)


def prepared_in(files):
    [folder] = [path for path in (files / "volume").iterdir() if path.is_dir()]
    return folder


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(Engine, "start", lambda _: pytest.fail("a row's key has changed, so its answer was lost"))


def run_here(job, **settings):
    return run(job, Settings(**settings), Engine(Settings(**settings)))


@pytest.mark.usefixtures("any_reader")
def test_a_prepared_folder_gives_the_same_answer(files):
    with LLM(Settings(model=str(prepared_in(files)), dtype="float32")) as llm:
        assert llm.chat(**ANSWER["request"]).text == ANSWER["text"]


def test_a_volume_is_not_prepared_again(files):
    def contents():
        return {path: path.stat().st_mtime_ns for path in prepared_in(files).iterdir()}

    before = contents()
    LLM(Settings(model=str(files / "tiny"), prepared_dir=str(files / "volume"), dtype="bfloat16")).close()

    assert contents() == before


@pytest.mark.usefixtures("any_reader")
def test_a_journal_keeps_its_answers_and_knows_its_output(files, no_model):
    folder = files / "batch"
    options = {"temperature": 0, "max_tokens": 20, "json_schema": json.loads((folder / "schema.json").read_bytes())}
    job = Job(folder / "in.jsonl", folder / "out.csv", system="Be brief.", options=options)

    summary = run_here(job, model=str(files / "tiny"), dtype="float32")

    assert summary.reused == 3
    assert job.output.read_bytes() == (STORED / "batch" / "out.csv").read_bytes()


@pytest.mark.parametrize(
    "arguments",
    [
        "scans files.jsonl --prompt Total?",
        "scans pages.jsonl --prompt Total? --per-page",
        "cells.parquet cells-out.jsonl",
        "requests.jsonl requests-out.jsonl",
        "western.csv western-out.csv --encoding cp1252",
    ],
)
def test_a_journal_keeps_its_answers_however_a_row_names_its_file(files, no_model, monkeypatch, capsys, arguments):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("c2017e8") / "jobs", files / "jobs"))
    output = Path(arguments.split()[1])
    written = output.read_bytes()

    with mock.patch.dict(os.environ):
        assert main(f"batch {arguments} --model ../tiny --dtype float32 --temperature 0 --max-tokens 2".split()) == 0

    assert ": 0 answered" in capsys.readouterr().err
    assert output.read_bytes() == written


@pytest.mark.parametrize(
    ("arguments", "redone"),
    [
        ("sheet.xlsx sheet-out.jsonl", [3, 4]),
        ("inbox inbox.jsonl --prompt Total?", [2, 5, 6]),
        ("links.jsonl links-out.jsonl", [4]),
    ],
    ids=["02134 and 15%", "white letters, a superfine fax and unseen text", "a file's name"],
)
def test_only_what_is_read_differently_is_redone(files, monkeypatch, capsys, arguments, redone):
    monkeypatch.chdir(shutil.copytree(STORED.with_name("c2017e8") / "jobs", files / "jobs"))
    output = Path(arguments.split()[1])
    saved = len(journaled_rows(output))
    command = f"batch {arguments} --model ../tiny --dtype float32 --temperature 0 --max-tokens 2".split()

    with mock.patch.dict(os.environ):
        assert [main(command), main(command)] == [0, 0]

    assert sorted(journaled_rows(output)[saved:]) == redone
    assert capsys.readouterr().err.count(f"Redid {len(redone)} that had a saved answer") == 1


def test_an_answer_from_the_first_page_of_a_longer_tiff_is_redone(files):
    """That release read no further. Its answer for a TIFF of one page stands."""
    job = Job(files / "faxes", files / "faxes" / "out.jsonl", "Total?", options={"temperature": 0, "max_tokens": 2})

    summary = run_here(job, model=str(files / "tiny"), dtype="float32")

    assert (summary.reused, summary.asked, summary.failed) == (1, 1, 0)
    assert journaled_rows(job.output)[2:] == [2]
    assert "at least" in str(summary)  # its lines do not give a prompt's length


def test_a_journal_of_the_default_model_keeps_its_answers(tmp_path, no_model):
    (tmp_path / "in.csv").write_text("city,image\nParis,\nTokyo,map.png\n")
    (tmp_path / "map.png").write_bytes(b"any bytes")
    (tmp_path / "out.jsonl.journal").write_text(JOURNAL_1)
    options = {"temperature": 0, "max_tokens": 20}
    job = Job(tmp_path / "in.csv", tmp_path / "out.jsonl", "Where is {city}?", "Be brief.", options)

    run_here(job)

    assert [json.loads(line)["generated_text"] for line in job.output.read_text().splitlines()] == ["France", "Japan"]


@pytest.mark.usefixtures("any_reader")
def test_logged_models_give_the_same_answer(files, monkeypatch):
    monkeypatch.setenv("MISTRAL_SERVE_DTYPE", "float32")
    for model in (files / "mlflow").iterdir():
        shutil.copytree(prepared_in(files), model / "artifacts" / "weights")
        (model / "code").mkdir()

    with loaded(files / "mlflow" / "table") as table, loaded(files / "mlflow" / "chat") as chat:
        assert table.predict([ANSWER["request"]]) == [ANSWER["text"]]
        assert chat.predict(ANSWER["request"])["choices"][0]["message"]["content"] == ANSWER["text"]


@pytest.mark.usefixtures("any_reader")
def test_a_deployment_is_updated_and_the_same_flags_still_mean_the_same_options(files, capsys):
    written = json.loads((files / "deployments" / "mine.json").read_bytes())
    flags = "--name mine --batch-size 8 --max-replicas 2 --secret hugging-face --volume weights --max-images 4"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MISTRAL_SERVE_KV_CACHE_TOKENS")
        assert main(["deploy", "--dry-run", *flags.split()]) == 0

    assert capsys.readouterr().out.endswith(f"update mine (import-7) to:\n  {' '.join(written['options'])}\n")
    assert deploy.Record.load("mine").model_dump() == written
