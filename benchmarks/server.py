"""Tokens/s of concurrent streams through HTTP, beside the engine's own and beside `transformers serve`.

The default model has the demo model's decoder without its eyes, because `transformers serve` batches only text models.
Every contender has one thread of torch, NF4 weights and float32, and the HTTP client has a process of its own.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import httpx2

from mistral_serve import LLM, Settings
from mistral_serve.checkpoint.locate import find_checkpoint
from testbed.server import serving

Conversation = list[dict[str, str]]


def conversations(streams: int, series: int) -> list[Conversation]:
    """No two start alike, so that our prefix cache saves no more than the template's own opening."""
    numbers = range(1000 + series * streams, 1000 + (series + 1) * streams)
    return [[{"role": "user", "content": f"{str(n)[::-1]}. Write a long story about a lighthouse."}] for n in numbers]


def engine_speed(llm: LLM, batch: list[Conversation], tokens: int) -> float:
    began = time.perf_counter()
    generations = [llm.stream(messages, max_tokens=tokens, temperature=0) for messages in batch]
    return sum(len(generation.result().token_ids) for generation in generations) / (time.perf_counter() - began)


def http_speed(url: str, model: str, batch: list[Conversation], tokens: int) -> float:
    options: dict[str, Any] = {"model": model, "max_tokens": tokens, "temperature": 0, "stream": True}

    def stream(messages: Conversation) -> int:
        body = options | {"messages": messages, "stream_options": {"include_usage": True}}
        with http.stream("POST", f"{url}/v1/chat/completions", json=body) as response:
            lines = response.raise_for_status().iter_lines()
            *_, last = (json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {"))
        if not last.get("usage"):
            raise RuntimeError(f"the stream ended with {last}")
        return last["usage"]["completion_tokens"]

    with httpx2.Client(timeout=None, trust_env=False) as http, ThreadPoolExecutor(len(batch)) as pool:
        began = time.perf_counter()
        return sum(pool.map(stream, batch)) / (time.perf_counter() - began)


@contextlib.contextmanager
def transformers_serve(folder: str, flags: list[str]) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", folder, *flags]
    command += ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    command += ["--dtype", "float32", "--quantization", "bnb-4bit"]
    quiet = dict.fromkeys(["HF_HUB_OFFLINE", "HF_HUB_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_TELEMETRY"], "1")
    environment = os.environ | quiet | {"OMP_NUM_THREADS": "1"}
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            while not _listens(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"transformers serve did not start:\n{log.read()}")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def main() -> None:
    import torch  # here, so that the client's process, which imports this module, stays light

    from benchmarks.common import hardware_name, print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32, help="in each answer")
    parser.add_argument("--rounds", type=int, default=5, help="of ours, in turns; transformers gets one")
    args = parser.parse_args()
    torch.set_num_threads(1)
    settings = Settings(model=args.model, device="cpu", dtype="float32", quantization="nf4")
    folder = str(find_checkpoint(settings, weights=True).folder)
    batches = (conversations(args.streams, series) for series in range(sys.maxsize))

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client:

        def through(url: str, tokens: int) -> float:
            return client.submit(http_speed, url, folder, next(batches), tokens).result()

        with LLM(settings) as llm, serving(llm) as url:
            through(url, 2)  # each contender warms up
            rounds = [
                (engine_speed(llm, next(batches), args.tokens), through(url, args.tokens)) for _ in range(args.rounds)
            ]
        engine, ours = (statistics.median(speeds) for speeds in zip(*rounds, strict=True))
        speeds = {"the engine alone": engine, "`mistral-serve serve`": ours}
        batching = ["--continuous-batching", "--cb-num-blocks", "64", "--cb-max-batch-tokens", "512"]
        for name, flags in {"`transformers serve`": [], "`transformers serve --continuous-batching`": batching}.items():
            with transformers_serve(folder, flags) as url:
                through(url, 2)
                speeds[name] = through(url, args.tokens)

    print(f"{args.model}, {args.streams} streams of {args.tokens} tokens, on {hardware_name()}\n")
    rows = [(name, f"{speed:.1f}", f"{ours / speed:.2f}") for name, speed in speeds.items()]
    print_table(["Through", "Tokens/s", "Ratio of ours through HTTP to this"], rows)


if __name__ == "__main__":
    main()
