"""From a new process to its first token: the tutorial's method beside ours, from the original and prepared weights.

Nothing heavy is imported at the top, since each contender's imports are part of its time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MESSAGES = [{"role": "user", "content": "Give me 5 non-formal ways to say 'See you later' in French."}]


def start_tutorial(folder: str) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True), device_map="auto"
    )
    mark()
    inputs = tokenizer(MESSAGES[0]["content"], return_tensors="pt").to(model.device)
    model.generate(input_ids=inputs["input_ids"], max_new_tokens=1, do_sample=False).tolist()
    mark()


def start_ours(folder: str) -> None:
    from mistral_serve import LLM, Settings

    with LLM(Settings(model=folder)) as llm:
        mark()
        llm.chat(MESSAGES, max_tokens=1, temperature=0)
        mark()


def mark() -> None:
    """Tell the parent the time, and the bytes that this process has had from the disk."""
    import psutil

    print("mark", time.time(), psutil.Process().io_counters().read_bytes, flush=True)


def measure(contender: str, folder: Path) -> tuple[float, float, float]:
    """Seconds until loaded, seconds until the first token, and bytes from the disk."""
    for path in folder.glob("model*.safetensors"):  # a new container has no weights in its page cache
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    program = f"from benchmarks.cold_start import start_{contender} as start; start({str(folder)!r})"
    began = time.time()
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    loaded, answered = (line.split() for line in done.stdout.splitlines() if line.startswith("mark "))
    return float(loaded[1]) - began, float(answered[1]) - began, float(answered[2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder of a model that can see (default: a tenth of the 24B)")
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    args = parser.parse_args()

    from benchmarks import tenth
    from benchmarks.common import hardware_name, print_table
    from mistral_serve import Settings
    from mistral_serve.checkpoint.locate import find_checkpoint
    from mistral_serve.checkpoint.prepared.write import prepare

    settings = Settings(model=args.model or str(tenth.original()))
    original = find_checkpoint(settings, weights=True).folder
    with tempfile.TemporaryDirectory() as scratch:
        contenders = {
            "The tutorial's method": ("tutorial", original),
            "Ours, original weights": ("ours", original),
            "Ours, prepared": ("ours", prepare(settings, Path(scratch)) if args.model else tenth.prepared()),
        }
        # In turns, so that a change in the machine's load meets all alike.
        rounds = [[measure(*contender) for contender in contenders.values()] for _ in range(args.rounds)]
        medians = [list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
        rows = []
        for (name, (_, folder)), (loaded, first, read) in zip(contenders.items(), medians, strict=True):
            size = sum(path.stat().st_size for path in folder.glob("model*.safetensors"))
            ratio = first / medians[0][1]
            rows.append(
                [name, f"{loaded:.1f}", f"{first:.1f}", f"{ratio:.2f}", f"{size / 1e6:,.0f}", f"{read / 1e6:,.0f}"]
            )

    print(f"{args.model or 'A tenth of the 24B model'} on {hardware_name()}, one thread\n")
    header = ["Start", "Loaded, s", "First token, s", "Of the tutorial's time", "Weights, MB", "Read from disk, MB"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
