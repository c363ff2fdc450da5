"""What the commands that talk to a person share. Only answers go to stdout."""

import argparse
import io
import logging
import os
import sys
import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from mistral_serve.entrypoints.cli.options import read_request_options, read_settings
from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.protocols.flags import FLAGS
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import ChatRequest, Part, Reply
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.llm import LLM

# A terminal would act on these, and a model copies what it reads in a picture or a page.
_CONTROL_CHARACTERS = dict.fromkeys({*range(32), *range(127, 160)} - {ord("\n"), ord("\t")})


def quiet_libraries() -> None:
    """Hide the libraries' advice, which is for their programmers. Call this before they are imported."""
    # A progress bar shows only for work that takes a while, and seldom where each update stays in a log.
    delay, interval = ("1", "0.1") if sys.stderr.isatty() else ("10", "10")
    os.environ.setdefault("TQDM_DELAY", delay)
    os.environ.setdefault("TQDM_MININTERVAL", interval)
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_VERBOSITY"):
        os.environ.setdefault(name, "error")
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def load(settings: Settings) -> "LLM":
    started = time.monotonic()
    note(f"Loading {settings.model} ...")
    from mistral_serve.llm import LLM

    llm = LLM(settings)
    note(f"Loaded in {time.monotonic() - started:.1f} s")
    return llm


def file_part(path_or_url: str, field: str, settings: Settings) -> Part:
    """Read or download a file and try its pages, so that a mistake shows at once, and a URL is fetched only once."""
    from mistral_serve.documents import fetch, limits, local_files, reading

    with errors_renamed(lambda error: error.at(field)), limits.blaming(field):
        data = wait_for(fetch.fetch_file(local_files.read_if_local(path_or_url, settings), limits.Limits(settings)))
        document = wait_for(reading.read_document(data, limits.Limits(settings, 256)))  # any size shows a fault
        wait_for(document.check())
    return Part.file(data)


def check_image_count(count: int, field: str, settings: Settings) -> None:
    if count > settings.max_images:
        raise InvalidRequest(field, f"that makes {count} images, and the limit is {settings.max_images} (max_images)")


def system_turn(text: str | None) -> list[dict[str, Any]]:
    return [{"role": "system", "content": [{"type": "text", "text": text}]}] if text else []


def user_turn(text: str, images: list[Part]) -> dict[str, Any]:
    return {"role": "user", "content": [*images, {"type": "text", "text": text}]}  # models see best with images first


def make_request(messages: list[dict[str, Any]], options: dict[str, Any]) -> ChatRequest:
    with errors_renamed(_as_typed):
        return ChatRequest.parse({"messages": messages, **options})


def read_arguments(args: argparse.Namespace) -> tuple[Settings, dict[str, Any]]:
    """The settings and the request's options. A bad value or schema is refused here, since that needs no model."""
    quiet_libraries()
    from mistral_serve.chat.grammar.json_schema import check_schema

    settings = read_settings(args)
    options = read_request_options(args, settings)
    if (schema := make_request([user_turn("", [])], options).json_schema) is not None:
        check_schema(schema, "--json-schema", settings.max_json_depth)
    return settings, options


def answer(llm: "LLM", request: ChatRequest) -> Reply:
    """Stream the answer to stdout, and then say how fast it came. A model's thinking goes to stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale's encoding may lack a letter of the answer. A file or a pipe must get them all.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    started = time.monotonic()
    with errors_renamed(_as_typed):
        generation = llm.submit(request)
    thinking = False
    try:
        for delta in generation:
            _show(delta.reasoning, sys.stderr)
            thinking = thinking or bool(delta.reasoning)
            if thinking and (delta.text or delta.finish_reason):
                thinking = False
                note("")  # so that the answer starts a line
            _show(delta.text, sys.stdout)
    finally:
        generation.cancel()
        print(flush=True)

    reply = generation.result()
    _report(reply, generation.timings.tokens, started)
    if reply.finish_reason == "length":
        note(f"[cut short by {'--max-tokens' if request.max_tokens else 'the end of the context'}]")
    return reply


def _show(text: str, stream: TextIO) -> None:
    print(text.translate(_CONTROL_CHARACTERS) if stream.isatty() else text, end="", file=stream, flush=True)


def _report(reply: Reply, token_times: Sequence[float], started: float) -> None:
    count = len(token_times)
    first, last = token_times[0], token_times[-1]
    size = "1 token" if count == 1 else f"{count} tokens"
    speed = f", {(count - 1) / (last - first):.1f} tokens/s" if last > first else ""
    note(f"[{size}{speed}; the first took {first - started:.1f} s, on a prompt of {len(reply.prompt_token_ids):,}]")


def _as_typed(error: InvalidRequest) -> InvalidRequest:
    """Name a field as the person gave it: by its flag, or else as the prompt."""
    return error.at(FLAGS.get(error.path[0], "prompt"))
