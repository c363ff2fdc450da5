"""pdfium runs in other processes, so that a hostile PDF costs only its own request."""

import asyncio
import contextlib
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from mistral_serve.documents import worker_process
from mistral_serve.documents.limits import Refused
from mistral_serve.documents.readers import lanes
from testbed.documents import filled, greedy_pdf, pdf, slow_pdf, text_pdf
from tests.documents.reading import checked_pages, middle, read, refusal

RED_PAGE, ENDLESS = pdf(filled("1 0 0")), slow_pdf(100_000)


def workers(parent=None):
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(psutil.Error):
            if "documents/worker.py" in " ".join(child.cmdline()):
                found.append(child)
    return found


def test_a_page_that_takes_too_long_is_refused_and_the_next_file_is_read(monkeypatch):
    monkeypatch.setattr(lanes, "QUICK_SECONDS", 0.1)
    cause = refusal(ENDLESS, document_seconds=2)
    assert cause == "it takes more than 2 s to draw page 1 of the PDF (document_seconds)"
    assert middle(read(RED_PAGE)[0]) == (255, 0, 0)


def test_a_file_that_fills_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(worker_process, "MEMORY", 200 << 20)
    with ThreadPoolExecutor(1) as thread:  # a new one, whose process gets that limit
        with pytest.raises(Refused, match="more than 200 MiB"):
            thread.submit(worker_process.run_job, "pdf_tasks:describe", greedy_pdf(), [1, 9999], 120).result()
        assert thread.submit(worker_process.run_job, "pdf_tasks:count", RED_PAGE, [], 120).result() == (1, b"")


def test_others_are_read_while_endless_files_hold_the_slow_lane_and_a_crash_ends_only_those():
    async def scenario():
        endless = [asyncio.create_task(checked_pages(ENDLESS, document_seconds=600)) for _ in range(2)]
        await asyncio.sleep(1)  # until they have both threads of the quick lane
        (page,) = await checked_pages(RED_PAGE)
        assert middle(page) == (255, 0, 0)
        assert not any(task.done() for task in endless)
        while not all(task.done() for task in endless):
            for worker in workers():
                worker.kill()
            await asyncio.sleep(0.2)
        return [task.exception().cause for task in endless]

    assert ["damaged" in cause for cause in asyncio.run(scenario())] == [True, True]
    assert middle(read(RED_PAGE)[0]) == (255, 0, 0)


def test_a_slow_page_is_drawn_only_once_and_counts_against_the_requests_bytes(monkeypatch):
    data = slow_pdf(1)
    expected = read(data)[0].pixels.decode()
    monkeypatch.setattr(lanes, "QUICK_SECONDS", 0.02)
    assert "max_total_image_bytes" in refusal(data, max_total_image_bytes=len(data) + 100)
    (page,) = read(data)
    monkeypatch.delattr(lanes, "run_job")
    assert page.pixels.decode() == expected


def test_a_fairly_slow_file_leaves_the_first_lane_and_is_kept_only_if_there_is_room(monkeypatch):
    data, limits = pdf(*["0 0 m 595 842 l S " * 60] * 3), []

    def run_job(task, data, arguments, seconds, cpu_seconds=math.inf):
        limits.append((task, cpu_seconds))
        return worker_process.run_job(task, data, arguments, 120, cpu_seconds if task == "pdf_tasks:draw" else math.inf)

    monkeypatch.setattr(lanes, "run_job", run_job)
    monkeypatch.setattr(lanes, "BRIEF_CPU_SECONDS", 0.001)
    kept = read(data)
    pictures = [page.pixels.decode() for page in kept]
    assert [limit for task, limit in limits if task == "pdf_tasks:draw"] == [0.001, math.inf, math.inf, math.inf]
    assert [page.pixels.decode() for page in read(data, max_total_image_bytes=len(data) + 100)] == pictures


def test_many_threads_each_get_their_own_pages():
    def text_and_colour(number):
        first, second = read(text_pdf(number), pdf(filled(f"{number / 255} 0 0")), longest_side=64)
        return first.text.split()[-1], middle(second)[0]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(text_and_colour, range(40))) == [(str(number), number) for number in range(40)]


def test_no_file_of_the_working_folder_is_run(tmp_path, monkeypatch):
    for module in ("runpy", "contextlib", "pkgutil", "json"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])  # as under the `mistral-serve` command

    with ThreadPoolExecutor(1) as thread:  # a new one, whose process starts there
        assert thread.submit(worker_process.run_job, "pdf_tasks:count", RED_PAGE, [], 120).result() == (1, b"")


SCRIPT = """
import os, sys
sys.path.insert(0, {root!r})  # as MLflow and Ray find the package
from tests.documents.reading import middle, read
from testbed.documents import filled, pdf

print("start", flush=True)
assert middle(read(pdf(filled("1 0 0")))[0]) == (255, 0, 0)
if not os.fork():
    sys.exit(middle(read(pdf(filled("0 1 0")))[0]) != (0, 255, 0))
assert os.wait()[1] == 0
assert middle(read(pdf(filled("0 0 1")))[0]) == (0, 0, 255)
print("pypdfium2" in sys.modules, flush=True)
input()
os._exit(0)  # with no clean-up
"""


def test_a_script_with_no_main_guard_can_fork_never_loads_pdfium_and_leaves_no_process(tmp_path, pytestconfig):
    (tmp_path / "script.py").write_text(SCRIPT.format(root=str(pytestconfig.rootpath)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**os.environ, "PYTHONPATH": ""}
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, env=environment, **pipes) as script:
        assert [script.stdout.readline(), script.stdout.readline()] == ["start\n", "False\n"], script.stderr.read()
        assert workers(script.pid)
        script.communicate("\n", timeout=120)  # they hold its stderr, so this waits until they have ended too
    assert script.returncode == 0
