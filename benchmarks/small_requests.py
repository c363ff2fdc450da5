"""What a request costs that multiplies two things, each within its own limit: time, memory, and others' streams."""

import argparse
import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import httpx2
import torch

from benchmarks.common import PeakMemory, hardware_name, print_table
from mistral_serve import LLM, Settings
from mistral_serve.runtime.host import return_freed_memory
from testbed import models
from testbed.server import serving

CHAT, COMPLETIONS, TABLE = "/v1/chat/completions", "/v1/completions", "/invocations"
HELLO = [{"role": "user", "content": "Hello"}]
ASK: dict[str, Any] = {"messages": HELLO, "max_tokens": 1}


def cases() -> Iterator[tuple[str, str, Any]]:
    bias = dict.fromkeys(range(1000, 131_000), 1)
    words = " ".join(["one", "more", "word", "here"] * 500)
    tools = [{"name": f"f{n}", "parameters": {"properties": {"a": {"type": "string"}}}} for n in range(100)]
    stops = [f"{'a' * 990}{n}" for n in range(64)]
    rows = [HELLO] * 200 + [[]]  # the last is refused, which leaves the cost of reading the others
    yield "n, logit_bias", COMPLETIONS, {"prompt": "a", "n": 128, "max_tokens": 1, "logit_bias": bias}
    yield "n, echo", COMPLETIONS, {"prompt": words, "n": 128, "max_tokens": 1, "echo": True, "logprobs": 1}
    yield "columns, rows", "/page/markdown", "a|" * 200 + "\n" + "-:|" * 200 + f"\n{'a' * 200}" * 240
    yield "columns, short rows", "/page/markdown", "a|" * 200 + "\n" + "-:|" * 200 + "\na" * 24_000
    yield "errors, logit_bias", CHAT, ASK | {"logit_bias": dict.fromkeys(range(300_000), "x")}
    yield "errors, prompt", COMPLETIONS, {"prompt": [None] * 300_000}
    yield "errors, include", "/v1/responses", {"input": "a", "include": [0] * 300_000}
    yield "errors, inputs", "/v2/models/a/infer", {"inputs": [{"name": f"a{n}", "data": 1} for n in range(300_000)]}
    yield "items, origins", "/v1/responses", {"input": [{}] * 490_000}
    blocks: list[Any] = [{"type": "text", "text": ""}] * 100_000
    for _ in range(90):
        blocks = [{"type": "search_result", "title": "", "source": "", "content": blocks}]
    yield "depth, blocks", "/v1/messages", {"max_tokens": 1, "messages": [{"role": "user", "content": blocks}]}
    yield "n alone", CHAT, ASK | {"n": 128, "max_tokens": 4}
    yield "n, stop", CHAT, ASK | {"n": 128, "max_tokens": 4, "stop": stops}
    yield "n, tools", CHAT, ASK | {"n": 128, "tools": tools}
    yield (
        "tools, messages",
        "/tokenize",
        {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}] * 2000, "tools": tools},
    )
    yield "prompts, logit_bias", COMPLETIONS, {"prompt": ["a"] * 200, "max_tokens": 1, "logit_bias": bias}
    yield "rows, logit_bias", TABLE, {"inputs": {"messages": rows[-41:], "logit_bias": bias}}
    yield "rows, stop", TABLE, {"inputs": {"messages": rows}, "params": {"stop": [""] * 500_000}}


def measure(llm: LLM, http: httpx2.Client, path: str, body: Any) -> list[object]:
    content = (body if isinstance(body, str) else json.dumps(body)).encode()
    return_freed_memory()
    with PeakMemory(torch.device("cpu")) as before:
        pass
    with ThreadPoolExecutor(1) as pool, http.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as other:
        arrivals: list[float] = []
        began = time.monotonic()
        with PeakMemory(torch.device("cpu")) as peak:
            posted = pool.submit(http.post, path, content=content)
            for _ in other.iter_raw():
                arrivals.append(time.monotonic())
                if posted.done():
                    break
            response = None if posted.exception() else posted.result()
        seconds = time.monotonic() - began
    while llm.free_places < llm.settings.max_in_flight:
        time.sleep(0.05)
    pause = max(later - earlier for earlier, later in pairwise([began, *arrivals]))
    outcome = [response.status_code, f"{len(response.content) / len(content):,.1f}"] if response else ["no answer", ""]
    return [f"{len(content) / 1000:,.0f}", *outcome, f"{seconds:.2f}", f"{pause:.2f}", f"{peak.mib - before.mib:,.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patience", type=float, default=100, help="seconds to wait for each answer")
    args = parser.parse_args()

    settings = Settings(model=str(models.miniature()), device="cpu", kv_cache_tokens=32_768)
    with LLM(settings) as llm, serving(llm) as url:
        llm.warm_up()
        with httpx2.Client(base_url=url, timeout=args.patience, trust_env=False) as http:
            http.post(CHAT, json=ASK)
            rows = [[name, *measure(llm, http, path, body)] for name, path, body in cases()]
    print(f"The miniature, beside one other stream, on {hardware_name()}\n")
    print_table(["Product", "kB", "Status", "Reply / request", "Seconds", "The other's longest pause", "MiB"], rows)


if __name__ == "__main__":
    main()
