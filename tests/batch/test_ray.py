"""Jobs on Ray, and their faults. Ray calls outside hosts, so it runs in a namespace."""

import contextlib
import json
import os
import shlex
import sys
import tempfile

import psutil
import pytest

from mistral_serve import SetupError
from mistral_serve.batch.cluster import plan_workers
from testbed import pictures
from testbed.documents import filled, pdf
from tests.batch.commands import TOKENS, command, expected_answers, kill_with_children, started
from tests.batch.files import (
    an_object,
    column,
    journaled_rows,
    read_xlsx,
    values,
    wait_until,
    write_jsonl,
    write_prompts,
)
from tests.support import namespace


@pytest.fixture
def environment():
    pytest.importorskip("ray")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # Ray's sockets go there, and their paths have 107 bytes
        yield inherited | {
            "RAY_TMPDIR": short,
            "HOME": short,  # it saves a token there
            "HF_HUB_OFFLINE": "1",
            "RAY_worker_niceness": "0",  # at Ray's own 15, workers starve on a busy machine
        }


def engines(process):
    found = []
    for child in process.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if "MapBatches(Worker)" in " ".join(child.cmdline()) else []
    with contextlib.suppress(psutil.NoSuchProcess):
        return [child for child in found if child.parent() not in found]  # a fork has its parent's title
    return []


@pytest.mark.slow
def test_on_ray_a_killed_worker_loses_and_doubles_no_row(miniature, miniature_llm, batch, tmp_path, environment):
    image, output = pictures.noise(30, 30), tmp_path / "out.jsonl"
    image.save(tmp_path / "a.png")
    (tmp_path / "broken.png").write_text("no picture")
    rows = [{"prompt": f"Question {number}", "image": None if number % 10 else "a.png"} for number in range(60)]
    write_jsonl(tmp_path / "in.jsonl", [*rows, {"prompt": "Hi", "image": "broken.png"}])
    batch("in.jsonl", limit=3, max_tokens=TOKENS)  # begun without Ray
    (tmp_path / "model").symlink_to(miniature)
    arguments = namespace.isolated(command("model", "in.jsonl", "out.jsonl", "--ray", "--workers", "2"))

    def kill_a_busy_one(workers):
        for worker in workers:
            worker.suspend()  # or its task could end between the look and the kill
            if ".submit" in " ".join(worker.cmdline()):  # Ray adds the running method to a worker's title
                worker.kill()
                return True
            worker.resume()
        return False

    with started(arguments, tmp_path, env=environment) as process:
        wait_until(lambda: len(engines(process)) == 2, process)
        workers = engines(process)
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


@pytest.mark.slow
def test_a_job_on_two_nodes_survives_the_loss_of_one(miniature, batch, tmp_path, environment):
    scans, output = tmp_path / "scans", tmp_path / "out.xlsx"
    (scans / "2025").mkdir(parents=True)
    for number in range(30):
        pages = [filled(f"{number / 30} 0 {blue}") for blue in (0, 1)]
        (scans / "2025" / f"{number:02}.pdf").write_bytes(pdf(*pages, box="0 0 600 30"))
    schema = an_object(n={"enum": [1, 2, 3]})
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    flags = "--prompt Total? --json-schema schema.json --confidence --per-page --recursive --ray --workers 2"
    # One CPU each, as with one GPU each: the lost worker has room only once the other has finished.
    node = "start --block --num-cpus 1 --object-store-memory 100000000"
    script = f"""
        ray() {{ exec {shlex.quote(sys.executable)} -m ray.scripts.scripts "$@"; }}
        ready() {{ until grep -q "Ray runtime started" $1; do kill -0 $! || exit 1; sleep 0.2; done; }}
        (ray get-auth-token --generate) > /dev/null
        ray {node} --head --include-dashboard false --disable-usage-stats > head.log 2>&1 &
        ready head.log
        ray {node} --address 127.0.0.1:6379 > other.log 2>&1 &
        ready other.log
        echo $! > other.pid
        RAY_ADDRESS=auto {shlex.join(command(miniature, "scans", "out.xlsx", *flags.split()))}
        echo $? > status; wait
    """

    def is_busy(node):
        return any(".submit" in " ".join(worker.cmdline()) for worker in engines(node))

    with started(namespace.isolated(["sh", "-c", script]), tmp_path, env=environment) as process:
        wait_until(lambda: len(engines(process)) == 2, process)
        other = psutil.Process(int((tmp_path / "other.pid").read_text()))
        wait_until(lambda: journaled_rows(output) and is_busy(other), process)
        kill_with_children(other)
        assert len(journaled_rows(output)) < 60
        wait_until((tmp_path / "status").exists, process)

    assert "60 answered, 0 kept from earlier runs, 0 failed" in (tmp_path / "stderr").read_text()
    assert sorted(journaled_rows(output)) == list(range(1, 61))
    options = {"json_schema": schema, "confidence": True, "max_tokens": TOKENS}
    batch("scans", "alone.xlsx", prompt="Total?", per_page=True, recursive=True, **options)
    on_ray, alone = (values(read_xlsx(path)["results"]) for path in (output, tmp_path / "alone.xlsx"))
    for name in ("image", "page", "generated_text", "n"):
        assert [row[name] for row in on_ray] == [row[name] for row in alone]
    assert [row["confidence"] for row in on_ray] == pytest.approx([row["confidence"] for row in alone], rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise ImportError('libcudart.so is missing')", "ImportError: libcudart.so is missing"),
        ("import os; os.kill(os.getpid(), 9)", "died 3 times in a row"),  # as the kernel does when memory runs out
    ],
    ids=["raises", "is killed"],
)
def test_a_worker_that_cannot_start_ends_the_job_in_one_line(miniature, tmp_path, environment, fault, cause):
    write_prompts(tmp_path / "in.jsonl", ["Hi"])
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/torch.py").write_text(fault)  # only a process that loads the model imports it
    environment["PYTHONPATH"] = os.pathsep.join([str(tmp_path / "broken"), *sys.path])

    run = namespace.run(command(miniature, "in.jsonl", "out.jsonl", "--ray"), cwd=tmp_path, env=environment)

    assert (run.returncode, run.stdout) == (1, ""), run.stderr
    assert "Traceback" not in run.stderr
    assert "DeprecationWarning" not in run.stderr
    [error] = [line for line in run.stderr.splitlines() if line.startswith("error: ")]
    assert cause in error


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
