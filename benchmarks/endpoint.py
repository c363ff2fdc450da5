"""Rows a second of a batch job through our server on loopback, beside the same job in the engine's own process."""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.batch import seconds, write_input
from benchmarks.common import hardware_name, print_table
from mistral_serve import LLM, Settings
from mistral_serve.batch import Job, run, run_on
from mistral_serve.batch.endpoint import Remote
from mistral_serve.endpoint import Address
from testbed import documents, models
from testbed.server import serving


def seconds_through(url: str, job: Job) -> float:
    def work() -> None:
        summary = run(job, settings, Remote(Address.parse(url, settings, None, 60, False), job, settings))
        assert not summary.failed, str(summary)

    settings = Settings()
    return seconds(work)


def write_jobs(folder: Path, rows: int, pages: int, tokens: int) -> dict[str, tuple[int, Job]]:
    options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    write_input(folder / "in.jsonl", rows)
    (folder / "in.pdf").write_bytes(documents.strip_pdf(*(f"Page {page}" for page in range(pages))))
    jobs = {
        "rows of text": (rows, Job(folder / "in.jsonl", folder, options=options)),
        "pages of a PDF": (pages, Job(folder / "in.pdf", folder, "Read it.", options=options, per_page=True)),
    }
    return {name: (count, job) for name, (count, job) in jobs.items() if count}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["miniature", "transplant"], default="transplant")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--pages", type=int, default=6)
    parser.add_argument("--tokens", type=int, default=16, help="in each answer")
    parser.add_argument("--repeats", type=int, default=2)
    args = parser.parse_args()
    torch.set_num_threads(1)
    # With no prefix cache, or a repeat would find its prompts there.
    settings = Settings(model=str(getattr(models, args.model)()), device="cpu", prefix_cache=False)

    table = []
    # The job that calls the server has a process of its own, as it has in use.
    laptop = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with laptop, tempfile.TemporaryDirectory() as name, LLM(settings) as llm, serving(llm) as url:
        for kind, (rows, job) in write_jobs(folder := Path(name), args.rows, args.pages, args.tokens).items():
            runs = []
            for repeat in range(args.repeats + 1):  # in turns, so that a change in the machine's load meets both
                limit = None if repeat else 2  # the first only warms both up
                here, there = (replace(job, output=folder / f"{kind}{repeat}{way}.csv", limit=limit) for way in "ab")
                start = time.process_time()
                local = seconds(partial(run_on, here, llm))
                middle = time.process_time()
                remote = laptop.submit(seconds_through, url, there).result()
                runs.append((rows / local, rows / remote, (time.process_time() - middle) / (middle - start)))
            one, other, cpu = map(statistics.median, zip(*runs[1:], strict=True))
            table.append([f"{rows} {kind}", f"{one:.2f}", f"{other:.2f}", f"{other / one:.0%}", f"{cpu:.0%}"])

    print(f"{hardware_name()}, 1 thread; the {args.model}, {args.tokens} tokens a row, median of {args.repeats}\n")
    print_table(["", "local, rows/s", "through the server", "of local", "the server's CPU time, of local"], table)


if __name__ == "__main__":
    main()
