"""A batch job on PDFs beside the same pages as PNG files; and with --memory, its peak memory as the folder grows."""

import argparse
import asyncio
import statistics
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.common import MiB, hardware_name, in_new_process, print_table
from mistral_serve import LLM, Settings
from mistral_serve.batch import Job, run_on
from mistral_serve.documents.limits import Limits
from mistral_serve.documents.reading import read_document
from mistral_serve.runtime.many import for_each
from testbed import documents, models

OPTIONS = {"max_tokens": 16, "temperature": 0, "ignore_eos": True}
LONGEST_SIDE = 1540


def invoice(number: int) -> bytes:
    lines = [f"Invoice {number}", *(f"Item {row}    {(number * 37 + row * 101) % 9000 / 100:.2f}" for row in range(20))]
    return documents.pdf("".join(documents.words(line, 12, f"60 {780 - 24 * row}") for row, line in enumerate(lines)))


def as_picture(pdf: bytes, settings: Settings) -> Image.Image:
    pixels = asyncio.run(read_document(pdf, Limits(settings, LONGEST_SIDE))).pages[1].pixels
    assert pixels
    return pixels.decode()


def pages_per_second(llm: LLM, kind: str, numbers: range) -> float:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "in")).mkdir()
        for number in numbers:
            if kind == "PDF with a text layer":
                (folder / f"{number}.pdf").write_bytes(invoice(number))
            else:
                suffix = "png" if kind == "PNG" else "pdf"
                as_picture(invoice(number), llm.settings).save(folder / f"{number}.{suffix}")
        started = time.perf_counter()
        summary = run_on(Job(folder, Path(name, "out.csv"), "Total?", options=OPTIONS), llm)
        assert not summary.failed, str(summary)
        return len(numbers) / (time.perf_counter() - started)


def compare_speed(settings: Settings, pages: int, repeats: int) -> None:
    rates: dict[str, list[float]] = {"PNG": [], "scanned PDF": [], "PDF with a text layer": []}
    with LLM(settings) as llm:
        pages_per_second(llm, "scanned PDF", range(2))
        # In turns, so that a change in the machine's load meets all. New pages each time, which no cache has seen.
        for repeat in range(repeats):
            first = 2 + repeat * pages
            for kind, measured in rates.items():
                measured.append(pages_per_second(llm, kind, range(first, first + pages)))
    medians = {kind: statistics.median(measured) for kind, measured in rates.items()}
    print(f"{hardware_name()}; {pages} A4 pages, the median of {repeats}\n")
    print_table(
        ["", "pages/s", "of PNG's"],
        ([kind, f"{rate:.3f}", f"{rate / medians['PNG']:.0%}"] for kind, rate in medians.items()),
    )


def peak_memory(settings: Settings, count: int) -> float:
    """In MiB, with the processes that read PDFs. The pages are strips, so that a CPU gets through a thousand."""
    process, done, sizes = psutil.Process(), threading.Event(), []

    def watch() -> None:
        while not done.wait(0.1):
            with suppress(psutil.Error):
                sizes.append(sum(each.memory_info().rss for each in [process, *process.children()]))

    with LLM(settings) as llm, tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "in")).mkdir()
        for number in range(count):
            padding = bytes(250_000)  # as large as a scan, so that holding files shows
            (folder / f"{number}.pdf").write_bytes(documents.strip_pdf(f"Invoice {number}", "Total") + padding)
        threading.Thread(target=watch, daemon=True).start()
        summary = run_on(Job(folder, Path(name, "out.xlsx"), "Total?", options={"max_tokens": 2}), llm)
        done.set()
    assert not summary.failed, str(summary)
    return max(sizes) / MiB


def compare_memory(settings: Settings, counts: list[int]) -> None:
    peaks = {count: in_new_process(peak_memory, settings, count) for count in counts}
    print(f"{hardware_name()}; PDFs of two pages and 250 kB, to .xlsx\n")
    print_table(
        ["documents", "peak memory, MiB", "ratio"],
        ([f"{count:,}", f"{peak:,.0f}", f"{peak / peaks[counts[0]]:.2f}"] for count, peak in peaks.items()),
    )


def seconds_per_page_job(pages: int) -> float:
    """To read and draw each page of one PDF as --per-page does, with no model."""
    settings, data = Settings(), documents.strip_pdf(*map(str, range(pages)))

    async def read(number: int) -> None:
        await (await read_document(data, Limits(settings, LONGEST_SIDE), only_page=number)).check()

    started = time.perf_counter()
    asyncio.run(for_each(read, range(1, pages + 1), 16))
    return time.perf_counter() - started


def compare_lengths(counts: list[int]) -> None:
    seconds_per_page_job(20)  # starts the workers
    times = {count: seconds_per_page_job(count) for count in counts}
    print(f"{hardware_name()}; one PDF of strips\n")
    print_table(
        ["pages", "seconds", "ratio"],
        ([f"{count:,}", f"{took:.1f}", f"{took / times[counts[0]]:.1f}"] for count, took in times.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", type=int, nargs="*", metavar="DOCUMENTS", help="default: 100 1000")
    parser.add_argument("--per-page", type=int, nargs="*", metavar="PAGES", help="time one PDF; default: 300 3000")
    parser.add_argument("--model", help="default: the miniature, whose speed shows the cost of reading files the most")
    parser.add_argument("--pages", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    settings = Settings(model=args.model or str(models.miniature()), kv_cache_tokens=16384)
    if args.per_page is not None:
        compare_lengths(args.per_page or [300, 3000])
    elif args.memory is None:
        compare_speed(settings, args.pages, args.repeats)
    else:
        compare_memory(settings, args.memory or [100, 1000])


if __name__ == "__main__":
    main()
