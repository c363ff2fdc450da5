"""Running the real command."""

import contextlib
import sys

import psutil

from mistral_serve import ChatRequest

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


def kill_with_children(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


@contextlib.contextmanager
def started(arguments, folder, **options):
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = psutil.Popen(arguments, cwd=folder, stdout=stdout, stderr=stderr, **options)
    try:
        yield process
    finally:
        kill_with_children(process)
        process.wait()
        print((folder / "stderr").read_text())  # pytest shows it after a failure
