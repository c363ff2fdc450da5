"""What the commands that talk to a person share. Only answers go to stdout."""

import argparse
import io
import logging
import os
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TextIO

from mistral_serve.documents.limits import Limits, blaming
from mistral_serve.entrypoints.cli import responders
from mistral_serve.entrypoints.cli.options import read_endpoint, read_request_options, read_settings
from mistral_serve.errors import InvalidRequest, errors_renamed
from mistral_serve.protocols.flags import FLAGS
from mistral_serve.runtime.blocking import wait_for
from mistral_serve.schemas import ChatRequest, Part, Reply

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


class Conversation:
    """The turns of `chat`, or the one of `ask`. Loading takes minutes, so it finds what mistakes it can without."""

    def __init__(self, args: argparse.Namespace) -> None:
        quiet_libraries()
        from mistral_serve.chat.grammar.json_schema import check_schema

        self.settings = read_settings(args)
        self._address = read_endpoint(args, self.settings)
        self._options = read_request_options(args, self.settings)
        self._system = [{"role": "system", "content": args.system}] if args.system else []
        self.clear()
        if (schema := self._request("").json_schema) is not None:
            check_schema(schema, "--json-schema", self.settings.max_json_depth)

    @contextmanager
    def start(self) -> Iterator[responders.Respond]:
        if self._address:
            with responders.remote(self._address, self.settings) as respond:
                yield respond
            return
        started = time.monotonic()
        note(f"Loading {self.settings.model} ...")
        with responders.local(self.settings) as respond:
            note(f"Loaded in {time.monotonic() - started:.1f} s")
            yield respond

    def clear(self) -> None:
        self._history: list[Any] = self._system
        self._files = 0  # with those in the history
        self.attached: list[Part] = []

    def attach(self, path_or_url: str, field: str) -> None:
        """Read or download a file and try its pages, so that a mistake shows at once, and a URL is fetched once."""
        from mistral_serve.documents import fetch, local_files, reading

        if self._files >= (limit := self.settings.max_images):
            raise InvalidRequest(field, f"that makes {self._files + 1} images, and the limit is {limit} (max_images)")
        with errors_renamed(lambda error: error.at(field)), blaming(field):
            source = local_files.read_if_local(path_or_url, self.settings)
            data = wait_for(fetch.fetch_file(source, Limits(self.settings)))
            document = wait_for(reading.read_document(data, Limits(self.settings, 256)))  # any size shows a fault
            wait_for(document.check())
        self.attached.append(Part.file(data))
        self._files += 1

    def say(self, respond: responders.Respond, text: str) -> tuple[ChatRequest, Reply]:
        """A turn that fails or is stopped leaves the history as it was. Its files stay attached for another try."""
        request = self._request(text)
        reply = _answer(respond, request)
        content = [{"type": "thinking", "thinking": reply.reasoning}, reply.text]
        self._history, self.attached = [*request.messages, {"role": "assistant", "content": content}], []
        return request, reply

    def _request(self, text: str) -> ChatRequest:
        turn = {"role": "user", "content": [*self.attached, text]}  # models see best with images first
        with errors_renamed(_as_typed):
            return ChatRequest.parse({"messages": [*self._history, turn], **self._options})


def _answer(respond: responders.Respond, request: ChatRequest) -> Reply:
    """Stream the answer to stdout, and then say how fast it came. A model's thinking goes to stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The locale's encoding may lack a letter of the answer. A file or a pipe must get them all.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
    started, begun, thinking = time.monotonic(), False, False

    def show(reasoning: str, text: str) -> None:
        nonlocal begun, thinking
        begun, thinking = True, thinking or bool(reasoning)
        _show(reasoning, sys.stderr)
        if thinking and text:
            thinking = False
            note("")  # so that the answer starts a line
        _show(text, sys.stdout)

    try:
        with errors_renamed(_as_typed):
            reply, moments = respond(request, show)
    finally:
        if thinking:
            note("")
        if begun:
            print(flush=True)

    if reply.token_ids and moments:  # not every server counts
        _report(reply, moments, started)
    if reply.finish_reason == "length":
        note(f"[cut short by {'--max-tokens' if request.max_tokens else 'the end of the context'}]")
    return reply


def _show(text: str, stream: TextIO) -> None:
    print(text.translate(_CONTROL_CHARACTERS) if stream.isatty() else text, end="", file=stream, flush=True)


def _report(reply: Reply, moments: Sequence[float], started: float) -> None:
    count = len(reply.token_ids)
    first, last = moments[0], moments[-1]
    size = "1 token" if count == 1 else f"{count} tokens"
    speed = f", {(count - 1) / (last - first):.1f} tokens/s" if last > first else ""
    note(f"[{size}{speed}; the first took {first - started:.1f} s, on a prompt of {len(reply.prompt_token_ids):,}]")


def _as_typed(error: InvalidRequest) -> InvalidRequest:
    """Name a field as the person gave it: by its flag, or else as the prompt."""
    return error.at(FLAGS.get(error.path[0], "prompt"))
