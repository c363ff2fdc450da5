"""The real command: its exit status, a SIGKILL, and Ray. Ray calls outside hosts, so it runs in a namespace."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

import psutil
import pytest

from mistral_serve import ChatRequest, SetupError
from mistral_serve.entrypoints.batch.cluster import plan_workers
from mistral_serve.entrypoints.cli import main
from tests.batch.files import column, journaled_rows, wait_until, write_jsonl, write_prompts
from tests.support import namespace, pictures

TOKENS = 12
FLAGS = f"--max-tokens {TOKENS} --temperature 0 --device cpu --dtype float32 --quantization none".split()
FLAGS += ["--max-batch-size", "4", "--kv-cache-tokens", "2048"]


def command(model, *arguments):
    return [sys.executable, "-m", "mistral_serve", "batch", *arguments, "--model", str(model), *FLAGS]


def expected_answers(llm, contents):
    requests = [
        ChatRequest(messages=[{"role": "user", "content": content}], max_tokens=TOKENS, temperature=0)
        for content in contents
    ]
    return [reply.text for reply in llm.map(requests)]


@contextlib.contextmanager
def started(arguments, folder, **options):
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = psutil.Popen(arguments, cwd=folder, stdout=stdout, stderr=stderr, **options)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()
        print((folder / "stderr").read_text())  # pytest shows it after a failure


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
        ("in.jsonl out.csv --per-page", "--per-page: it is for a folder, and in.jsonl is not one"),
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


def test_on_ray_a_killed_worker_loses_and_doubles_no_row(miniature, miniature_llm, batch, tmp_path):
    pytest.importorskip("ray")
    image, output = pictures.noise(30, 30), tmp_path / "out.jsonl"
    image.save(tmp_path / "a.png")
    (tmp_path / "broken.png").write_text("no picture")
    rows = [{"prompt": f"Question {number}", "image": None if number % 10 else "a.png"} for number in range(60)]
    write_jsonl(tmp_path / "in.jsonl", [*rows, {"prompt": "Hi", "image": "broken.png"}])
    batch("in.jsonl", limit=3, max_tokens=TOKENS)  # begun without Ray
    (tmp_path / "model").symlink_to(miniature)
    arguments = namespace.isolated(command("model", "in.jsonl", "out.jsonl", "--ray", "--workers", "2"))

    def engines():
        found = []
        for child in process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [child] if "MapBatches(Worker)" in " ".join(child.cmdline()) else []
        with contextlib.suppress(psutil.NoSuchProcess):
            return [child for child in found if child.parent() not in found]  # a fork has its parent's title
        return []

    def kill_a_busy_one(workers):
        for worker in workers:
            worker.suspend()  # or its task could end between the look and the kill
            if ".submit" in " ".join(worker.cmdline()):  # Ray adds the running method to a worker's title
                worker.kill()
                return True
            worker.resume()
        return False

    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Ray's sockets go there, and their paths have 107 bytes
        environment |= {"RAY_TMPDIR": short, "HOME": short, "HF_HUB_OFFLINE": "1"}  # it saves a token in HOME
        environment["RAY_worker_niceness"] = "0"  # at Ray's own 15, workers starve on a busy machine
        with started(arguments, tmp_path, env=environment) as process:
            wait_until(lambda: len(engines()) == 2, process)
            workers = engines()
            assert workers[0].environ()["RAY_USAGE_STATS_ENABLED"] == "0"
            wait_until(lambda: len(journaled_rows(output)) > 3 and kill_a_busy_one(workers), process)
            assert len(journaled_rows(output)) < len(rows)
            assert process.wait(timeout=600) == 1

    assert "57 answered, 3 kept from earlier runs, 1 failed" in (tmp_path / "stderr").read_text()
    assert "died or was killed while executing a task" in (tmp_path / "stderr").read_text()
    assert (tmp_path / "stdout").read_text() == ""
    assert sorted(journaled_rows(output)) == list(range(1, len(rows) + 1))
    contents = [[pictures.image_part(image)] * bool(row["image"]) + [row["prompt"]] for row in rows]
    assert column(output) == [*expected_answers(miniature_llm, contents), None]
    assert column(output, "error")[-1].startswith("image broken.png: not an image")


@pytest.mark.parametrize(
    ("cluster", "device", "workers", "plan"),
    [
        ({"CPU": 64, "GPU": 4}, "auto", None, (4, {"num_gpus": 1, "num_cpus": 1})),
        ({"CPU": 64, "GPU": 4}, "cuda", 4, (4, {"num_gpus": 1, "num_cpus": 1})),
        ({"CPU": 64, "GPU": 4}, "cpu", 6, (6, {"num_gpus": 0, "num_cpus": 1})),
        ({"CPU": 8}, "auto", None, (1, {"num_gpus": 0, "num_cpus": 1})),
        ({"CPU": 2}, "auto", 3, (3, {"num_gpus": 0, "num_cpus": 0.66})),
    ],
)
def test_workers_fit_the_cluster(cluster, device, workers, plan):
    assert plan_workers(cluster, device, workers) == plan


@pytest.mark.parametrize(("cluster", "cause"), [({"CPU": 8}, "has no GPU"), ({"CPU": 8, "GPU": 4}, "has 4")])
def test_workers_that_would_wait_for_ever_are_refused(cluster, cause):
    with pytest.raises(SetupError, match=cause):
        plan_workers(cluster, "cuda", 5)
